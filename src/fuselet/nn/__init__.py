"""Modules that stand in for torch's."""

__all__: list[str] = []
