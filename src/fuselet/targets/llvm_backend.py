"""LLVM's code generators, which both targets use. Importing this loads LLVM, which takes a while."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


class Backend:
    def __init__(self, triple: str, processor: str, features: str, **options: Any) -> None:
        self.triple = triple
        target = llvm.Target.from_triple(triple)
        self.machine = target.create_target_machine(processor, features, **{"opt": 2, **options})
        self._header = f'target triple = "{triple}"\ntarget datalayout = "{self.machine.target_data}"\n'

    def object_code(self, module: object) -> bytes:
        with self._parse(module) as parsed:
            return bytes(self.machine.emit_object(parsed))

    def assembly(self, module: object) -> str:
        with self._parse(module) as parsed:
            return str(self.machine.emit_assembly(parsed))

    def _parse(self, module: object) -> Any:
        # A context of its own, since the shared one never frees a constant.
        parsed = llvm.parse_assembly(self._header + str(module), llvm.create_context())
        # The code generator ends the process on malformed IR; the verifier raises.
        parsed.verify()
        return parsed
