"""A script that times, in a fresh process, the first call of each benchmark function.

Usage: python probe.py fuselet|torch.compile DEVICE. It prints the seconds as a JSON list, and the first
of them includes importing the compiler. It is run by path because `-m` would import fuselet too early.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch


def _wrap(contender: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    if contender == "torch.compile":
        return torch.compile(fn)
    import fuselet

    return fuselet.fuse(fn, strict=True)


def main(contender: str, device_name: str) -> None:
    functions = importlib.import_module("functions")  # the script's own folder is on the path
    device = torch.device(device_name)
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda device: None
    seconds, outcomes = [], []
    for fn in functions.DETERMINISTIC:
        args = functions.arguments(fn, 128, 1024, torch.float32, device)
        expected = fn(*args)
        synchronize(device)
        start = time.perf_counter()
        result = _wrap(contender, fn)(*args)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        outcomes.append((result, expected))
    # Checked last, because assert_close imports modules that torch.compile would otherwise pay for.
    for result, expected in outcomes:
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
