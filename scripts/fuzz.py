"""Compares many random programs with eager: `python scripts/fuzz.py --programs 50000 --jobs 8`."""

import argparse
import importlib
import os
import random
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

from workers import outcomes

KINDS = {
    "programs": "any few ops on any layouts",
    "layers": "a product, and then attention, a scan, a scatter or a loss",
    "decoding": "a tiny language model that generates and is changed",
}


def check(kinds: list[str], device: str, seed: int) -> None:
    module = importlib.import_module(f"random_{kinds[seed % len(kinds)]}")
    program = module.generate(random.Random(seed))
    try:
        module.check(program, device)
    except Exception:
        raise AssertionError(f"{program}\n{traceback.format_exc(limit=-2)}") from None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=KINDS,
        default=["programs"] * 3 + ["layers"],
        help="drawn in turn; " + "; ".join(f"{kind}: {what}" for kind, what in KINDS.items()),
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    seeds, failures = range(options.first, options.first + options.programs), 0
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FUSELET_CACHE_DIR"] = cache
        os.environ["PYTHONWARNINGS"] = "ignore::UserWarning"  # eager's, about the odd programs
        os.environ["MALLOC_PERTURB_"] = "165"  # so that memory left unwritten is never zero by luck
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        results = outcomes(partial(check, options.kinds, options.device), seeds, options.jobs)
        for done, (seed, result) in enumerate(results, 1):
            if error := result.exception():
                failures += 1
                print(f"--kinds {options.kinds[seed % len(options.kinds)]} --first {seed}\n{error}")
            if error or done % 100 == 0 or done == len(seeds):
                print(f"{done} programs, {failures} failures", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
