"""What `fuselet info` shows."""

from __future__ import annotations

import platform

import torch

from fuselet import config
from fuselet.runtime import kernels, native
from fuselet.runtime.private import threads


def describe() -> dict[str, str]:
    import llvmlite.binding

    llvm = ".".join(map(str, llvmlite.binding.llvm_version_info))
    fields = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "llvmlite": f"{llvmlite.__version__} (LLVM {llvm})",
        "cpu": _target(torch.device("cpu")),
        "threads": str(torch.get_num_threads()) if threads.parallel.value else "1 (torch has no OpenMP pool)",
    }
    for index in range(torch.cuda.device_count()):
        fields[f"cuda:{index}"] = (
            f"{torch.cuda.get_device_name(index)}, {_target(torch.device('cuda', index))}"
        )
    if not torch.cuda.device_count():
        fields["cuda"] = "no device"
    fields["launcher"] = "native" if native.load() else f"Python ({native.refusal})"
    fields["cache"] = str(config.cache_directory())
    return fields


def _target(device: torch.device) -> str:
    if device.type in config.disabled_devices():
        return "turned off by FUSELET_DISABLE"
    return kernels.unsupported(device) or kernels.target_for(device).name
