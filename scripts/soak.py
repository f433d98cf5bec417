"""Checks what only a long run shows.

`python scripts/soak.py memory`: 2,000 `generate` calls of varying lengths hold memory level.
`python scripts/soak.py exits`: 200 processes exit cleanly, some with executables and threads alive.
"""

import argparse
import ctypes
import gc
import itertools
import os
import random
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

_EXIT = """if True:
    import sys, threading, time, torch, fuselet
    device, kind = sys.argv[1], int(sys.argv[2]) % 10
    fused = fuselet.fuse(lambda x, w: (x.softmax(-1) @ w.T).tanh(), strict=True)
    if kind == 0:
        sys.exit()  # while the launcher may be compiling
    x, w = torch.randn(4, 256, device=device), torch.randn(512, 256, device=device)
    y = fused(x, w)
    if kind % 2:
        fused(x.detach().requires_grad_(), w).sum().backward()
    if kind in (2, 3, 4):
        def work():
            while threading.main_thread().is_alive():
                fused(x, w)
        threading.Thread(target=work).start()
    if kind in (4, 5, 6):
        called = threading.Event()
        threading.Thread(target=lambda: (fused(x, w), called.set(), time.sleep(999)), daemon=True).start()
        called.wait()
    if kind >= 3 and device != "cpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            y = fused(x, w)
        graph.replay()
    if kind == 9:
        from decoders import build, prompt
        fuselet.patch(model := build("Llama", device, num_hidden_layers=1))
        model.generate(**prompt(device, 2), max_new_tokens=8)
"""


def exits(count: int, device: str, jobs: int) -> bool:
    def run(number: int) -> bool:
        command = [sys.executable, "-c", _EXIT, device, str(number)]
        ended = subprocess.run(command, cwd=sys.path[0], capture_output=True, text=True)
        if ended.returncode:
            print(f"process {number} ended with {ended.returncode}\n{ended.stderr[-2000:]}", flush=True)
        return ended.returncode == 0

    with ThreadPoolExecutor(jobs) as pool:
        clean = sum(pool.map(run, range(count)))
    print(f"{clean} of {count} exits were clean")
    return clean == count


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in "arena a b c mapped d e in_use f g".split())


def memory(count: int, device: str) -> bool:
    import torch

    import fuselet
    from decoders import build, prompt

    fuselet.patch(model := build("Llama", device, num_hidden_layers=2))
    rng, levels = random.Random(0), []
    for call in range(1, count + 1):
        inputs = prompt(device, rng.choice([1, 1, 2, 3]), rng.randint(1, 600), padded=call % 2)
        model.generate(**inputs, max_new_tokens=rng.randint(1, 30), do_sample=call % 3 == 0)
        if call % (count // 8) == 0:
            for rows in (1, 2, 3):  # so that the caches which are kept have the same sizes each time
                model.generate(**prompt(device, rows, 600), max_new_tokens=30)
            gc.collect()
            heap = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None)))()
            levels.append(
                (sys.getallocatedblocks(), heap.in_use + heap.mapped + torch.cuda.memory_allocated())
            )
            print(
                f"{call} calls: {levels[-1][0]} blocks, {levels[-1][1]} bytes, {fuselet.stats()}", flush=True
            )
    # A rare size costs one more trace, but a leak shows in every stretch of calls.
    blocks, nbytes = (statistics.median(b - a for a, b in itertools.pairwise(each)) for each in zip(*levels))
    return blocks < count // 8 and nbytes < 256 * count // 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["memory", "exits"])
    parser.add_argument("--count", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.check == "memory":
        return not memory(options.count or 2000, options.device)
    return not exits(options.count or 200, options.device, options.jobs)


if __name__ == "__main__":
    sys.exit(main())
