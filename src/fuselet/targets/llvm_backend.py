"""LLVM's code generators, which both targets use. Importing this loads LLVM, which takes a while."""

from __future__ import annotations

import ctypes
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


class Backend:
    def __init__(self, triple: str, processor: str, features: str, **options: Any) -> None:
        self.triple = triple
        if triple.split("-")[0] != llvm.get_process_triple().split("-")[0]:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(triple)
        self.machine = target.create_target_machine(processor, features, **{"opt": 2, **options})
        self._header = f'target triple = "{triple}"\ntarget datalayout = "{self.machine.target_data}"\n'

    def object_code(self, module: object) -> bytes:
        """Threads that each have their own `Backend` compile at once."""
        # llvmlite's `emit_object` holds one lock for the process. LLVM needs none between contexts.
        emit = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
        with self._parse(module) as parsed, ffi.OutputString() as error:
            if emit is None:
                return bytes(self.machine.emit_object(parsed))
            if not (buffer := emit(self.machine, parsed, True, error)):
                raise RuntimeError(str(error))
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code

    def assembly(self, module: object) -> str:
        with self._parse(module) as parsed:
            return str(self.machine.emit_assembly(parsed))

    def _parse(self, module: object) -> Any:
        # A context of its own, since the shared one never frees a constant.
        parsed = llvm.parse_assembly(self._header + str(module), llvm.create_context())
        # The code generator ends the process on malformed IR; the verifier raises.
        parsed.verify()
        return parsed
