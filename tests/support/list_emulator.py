"""Runs the CUDA target's list kernels on CPU tensors, through `gpu_emulator`."""

from contextlib import contextmanager
from unittest import mock

import gpu_emulator
from fuselet.runtime import launching
from fuselet.runtime.lists.launches import Queue


class EmulatedQueue(Queue):
    def __init__(self, device):
        super().__init__(device)
        self.piece, self.table_size = gpu_emulator.TARGET.list_limits()

    def load(self, plan):
        with mock.patch.object(self._target, "list_kernel", self._kernel):
            return super().load(plan)

    def _kernel(self, plan, stage):
        code = gpu_emulator.TARGET.list_kernel(plan, stage)
        # The table goes by its address.
        text = str(code.kernel.emit()).replace(f"byval([{self.table_size} x i64])", "")
        return code._replace(kernel=gpu_emulator.on_cpu(code.kernel._replace(emit=lambda: text)))

    def _launch(self, stages, table, work):
        assert len(table) == self.table_size
        for stage, code, entry in stages:
            launching.launch_cpu(1, entry, work.units(stage), code.threads, table.buffer_info()[0])


@contextmanager
def emulated():
    with gpu_emulator.emulated(), mock.patch("fuselet.runtime.lists.launches.CpuQueue", EmulatedQueue):
        yield
