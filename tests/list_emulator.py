"""Runs the CUDA target's list kernels on CPU tensors, through `gpu_emulator`."""

from contextlib import contextmanager
from unittest import mock

import gpu_emulator
from fuselet.runtime import effects
from fuselet.runtime.lists import queues
from fuselet.targets.cuda.kernels import lists


class EmulatedQueue(queues.Queue):
    piece, table_size = lists.PIECE, lists.most_words(gpu_emulator.FEATURES)

    def _kernel(self, plan, stage, features):
        code = lists.list_kernel(plan, stage, gpu_emulator.FEATURES)
        # The table goes by its address.
        text = str(code.kernel.emit()).replace(f"byval([{self.table_size} x i64])", "")
        return code._replace(kernel=gpu_emulator.on_cpu(code.kernel._replace(emit=lambda: text)))

    def _launch(self, stages, table, work):
        assert len(table) == self.table_size
        for stage, code, entry in stages:
            effects.launch_cpu(1, entry, work.units(stage), code.threads, table.buffer_info()[0])


@contextmanager
def emulated():
    with gpu_emulator.emulated(), mock.patch.object(queues, "CpuQueue", EmulatedQueue):
        yield
