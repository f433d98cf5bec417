# Each target sets up what it needs in a virtual environment.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
ELSEWHERE ?= $(or $(TMPDIR),/tmp)/fuselet-versions

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint check-install check-versions bench ops fuzz

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py $(ARGS)

test: $(INSTALLED)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install:
	$(PYTHON) scripts/check_install.py '$(TORCH)'

# The tests on the oldest and the newest supported versions, and then on the slower paths.
check-versions:
	$(MAKE) test VENV=$(ELSEWHERE)/oldest PYTHON=python3.10 TORCH='torch==2.6.*'
	$(MAKE) test VENV=$(ELSEWHERE)/newest PYTHON=python3.13 TORCH=torch
	FUSELET_LAUNCHER=python FUSELET_CPU=avx2 $(MAKE) test

bench: $(INSTALLED)
	$(BIN)/fuselet bench $(ARGS)

fuzz: $(INSTALLED)
	$(BIN)/python scripts/fuzz.py --programs 50000 --jobs $(shell getconf _NPROCESSORS_ONLN) $(ARGS)

ops: $(INSTALLED)
	$(BIN)/python tests/support/opinfo.py $(ARGS)

# torch goes in first, or the packages that depend on it would choose its version.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@
