"""Long checks in worker processes, which go on after one crashes or spoils its CUDA context."""

import multiprocessing
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait


def outcomes(check, items, jobs):
    """Yields each item with its finished future, in any order. A worker whose check raised is replaced."""
    items, running = iter(items), {}

    def start(worker=None):
        for item in items:
            worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            running[worker.submit(check, item)] = item, worker
            return
        if worker:
            worker.shutdown()

    for _ in range(jobs):
        start()
    while running:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            item, worker = running.pop(future)
            if future.exception():
                worker = worker.shutdown()
            start(worker)
            yield item, future
