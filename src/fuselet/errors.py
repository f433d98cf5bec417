"""The exceptions and warnings that fuselet raises."""


class NotFusable(RuntimeError):
    """A function fused with `strict=True` would have left some computation to torch."""


class FallbackWarning(UserWarning):
    """A fused function runs as plain torch, or is traced again and again."""


class Unsupported(Exception):
    """Internal: this call cannot become part of a graph, for the reason given. Torch runs it instead."""


class DeviceFull(RuntimeError):
    """Internal: the CUDA driver has no memory left for a kernel."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
