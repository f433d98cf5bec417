"""Opens the fused functions and modules that release 0.1.0 pickled, whose classes have moved since."""

import importlib
import sys
import types
from typing import Any

_CLASSES = {"Fused": "FusedCallable", "FusedFunction": "FusedFunction", "Foreach": "Foreach"}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _CLASSES:
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__.replace(".capture.", ".api.")), _CLASSES[name])


sys.modules.update({name: _Moved(name) for name in ("fuselet.capture.fuse", "fuselet.capture.foreach")})
