"""Runs some of the tests on AArch64 under qemu-user, and compares results' bits with this machine's.

Usage: python scripts/check_arm.py FOLDER [PYTEST ARGUMENTS]. It needs Debian's `qemu-user` and `mmdebstrap`.
FOLDER gets Debian's arm64 Python and PyPI's wheels, once.
"""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]

# pip reads a wheel's requirements as if for this machine, so torch's are listed here.
TORCH = "torch==2.9.1"
PACKAGES = (
    "llvmlite bytecode numpy pytest mpmath sympy networkx jinja2 filelock fsspec transformers gguf".split()
)

# Each file, and the tests in it that run, without their prefix. Emulation is some twenty times slower.
TESTS = {
    "runtime/test_launcher.py": "the_first_program_makes_calls_native threads_add_and_call_at_once",
    "codegen/test_elementwise.py": "casts_match_eager extrema_pass_nan_on_and_order_zeros "
    "integer_division_never_traps floats_out_of_range_convert_as_on_x86",
    "codegen/test_math.py": "results_that_users_expect_to_be_exact",
    "codegen/test_random.py": "known_answers_of_philox",
    "codegen/test_float8.py": "casts_give_eagers_bits",
    "targets/test_reductions.py": "extremes_of_special_values rows_and_the_column_sums_that_they_carry",
    "schedule/test_products.py": "a_feed_forward_block_is_two_kernels no_access_leaves_a_tensor",
    "ops/test_packed_products.py": "values_rows_and_products the_largest_sums_do_not_overflow",
    "capture/rules/test_attention.py": "every_mask_and_head_size",
    "capture/rules/test_scans.py": "infinities_nans_and_ties a_linear_scan_and_its_gradients",
    "capture/rules/indexing/test_gathers_and_scatters.py": "an_index_is_refused_or_wraps_as_in_eager "
    "rows_that_no_index_names_get_zeros_in_any_layout",
    "integrations/decoding/test_families.py": "gives_the_unpatched_tokens_and_cache[cpu-Llama]",
    "runtime/test_program.py": "",
}

_PYTHON = """#!/bin/sh
export PYTHONPATH="{source}:{folder}/site" PYTHONPYCACHEPREFIX="{folder}/bytecode" PYTHONDONTWRITEBYTECODE=
exec qemu-aarch64 -cpu neoverse-n1 -L "{folder}/root" -0 "$0" "{folder}/root/usr/bin/python3.11" "$@"
"""


def install(folder: Path) -> Path:
    """Gives a program that runs the emulated Python."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (python := folder / "python").exists():
        debian = "--variant=extract --architectures=arm64 --include=python3,libstdc++6 bookworm".split()
        subprocess.run(["mmdebstrap", "--skip=check/empty", *debian, folder / "root"], check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
        pip += ["--python-version=3.11", f"--target={folder}/site", "--upgrade"]
        pip += [f"--platform=manylinux{version}_aarch64" for version in ("2014", "_2_27", "_2_28")]
        subprocess.run([*pip, "--no-deps", TORCH], check=True)
        subprocess.run([*pip, *PACKAGES], check=True)
    python.write_text(_PYTHON.format(folder=folder, source=REPOSITORY / "src"))
    python.chmod(0o755)
    return python


def main(folder: str, *arguments: str) -> int:
    python = install(Path(folder).resolve())
    os.chdir(REPOSITORY)
    os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "FUSELET_CACHE_DIR": str(python.parent / "cache")}
    here, there = (
        subprocess.check_output([each, "tests/support/result_bits.py"], text=True).splitlines()
        for each in (sys.executable, python)
    )
    different = [ours for ours, theirs in zip(here, there, strict=True) if ours != theirs]
    print(
        f"check_arm: {len(different)} of {len(here)} results have other bits",
        *different,
        sep="\n",
        flush=True,
    )
    tests = [
        f"tests/{path}{name and '::test_'}{name}"
        for path, names in TESTS.items()
        for name in names.split(" ")
    ]
    command = [python, "-m", "pytest", "-q", "-k", "not emulat and not cuda", *(arguments or tests)]
    return subprocess.run(command).returncode or bool(different)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
