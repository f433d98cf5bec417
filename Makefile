# Each target sets up what it needs in a virtual environment.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# Versions of transformers and PEFT, if not the newest.
MODELS ?=
ELSEWHERE ?= $(or $(TMPDIR),/tmp)/fuselet-versions
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint check-install check-versions check-arm bench ops fuzz soak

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
	$(MAKE) test VENV=$(ELSEWHERE)/oldest PYTHON=python3.10 TORCH='torch==2.6.*' MODELS='transformers==5.17.0'
	$(MAKE) test VENV=$(ELSEWHERE)/newest PYTHON=python3.14 TORCH=torch
	$(MAKE) test VENV=$(ELSEWHERE)/oldest-models MODELS='transformers==4.57.6 peft==0.16.0' \
		ARGS='$(addprefix tests/integrations/test_,patch.py peft.py losses.py)'
	FUSELET_LAUNCHER=python FUSELET_CPU=avx2 $(MAKE) test

check-arm: $(INSTALLED)
	$(BIN)/python scripts/check_arm.py $(ELSEWHERE)/arm $(ARGS)

bench: $(INSTALLED)
	$(BIN)/fuselet bench $(ARGS)

fuzz: $(INSTALLED)
	$(BIN)/python scripts/fuzz.py --programs 50000 --jobs $(JOBS) $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python scripts/soak.py memory $(ARGS)
	$(BIN)/python scripts/soak.py exits $(ARGS)

ops: $(INSTALLED)
	$(BIN)/python tests/support/opinfo.py --jobs $(JOBS) $(ARGS)

# torch goes in first, or the packages that depend on it would choose its version.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]' $(MODELS)
	$(BIN)/python -m compileall -q src
	touch $@
