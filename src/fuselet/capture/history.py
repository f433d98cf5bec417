"""What the earlier traces of one function have shown."""

from __future__ import annotations

_MOST_REMEMBERED = 10_000


class History:
    def __init__(self) -> None:
        self._last: dict[int, float | None] = {}
        self.forbids_guesses = False
        """Set once a result has not had the shape that it was expected to have."""
        self.calls_change_state = False
        """Set once a custom function or operator has changed something that the function read after it."""
        self.exposes_gradients = False
        """Set once the function has asked autograd about its own intermediate values."""

    def varies(self, path: int, number: float) -> bool:
        """Whether the read with this `Source.path` has given more than one number."""
        if path not in self._last and len(self._last) >= _MOST_REMEMBERED:
            return False
        if self._last.setdefault(path, number) != number:
            self._last[path] = None
        return self._last[path] is None
