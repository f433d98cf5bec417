"""The compiler's records behave as `typing.NamedTuple`'s do."""

from __future__ import annotations

import copy
import pickle
import typing
from pathlib import Path

import pytest

from fuselet import records


class Span(records.NamedTuple):
    start: int
    stop: int = 8
    label: str = "rows"

    @property
    def length(self):
        return self.stop - self.start


class Other(records.NamedTuple):
    stop: int
    start: int
    step: int


def test_a_record_is_a_named_tuple():
    span, usual = Span(2, label="a"), typing.NamedTuple("Span", list(Span.__annotations__.items()))(2, 8, "a")
    assert (span, hash(span), repr(span), span._asdict()) == (
        usual,
        hash(usual),
        repr(usual),
        usual._asdict(),
    )
    assert (span.start, span.length, Other(1, 2, 3).start) == (2, 6, 2)
    for made in (span._replace(), Span._make(usual), copy.deepcopy(span), pickle.loads(pickle.dumps(span))):
        assert type(made) is Span and made == span
    assert span._replace(stop=3) == (2, 3, "a")
    assert not isinstance(span, Other) and not hasattr(span, "__dict__")
    match span:
        case Span(start, stop):
            assert (start, stop) == (2, 8)


@pytest.mark.parametrize("misuse", [Span, lambda: Span(1, step=2), lambda: Span(1)._replace(step=2)])
def test_a_missing_or_unknown_field_is_named(misuse):
    with pytest.raises(TypeError, match=r"Span.*(start|step)"):
        misuse()


def test_modules_with_records_keep_their_annotations_as_text():
    """From Python 3.14 on, a class's body has no `__annotations__` otherwise."""
    sources = {path: path.read_text() for path in Path(records.__file__).parent.rglob("*.py")}
    users = [path for path, text in sources.items() if "fuselet.records import" in text]
    assert users and not [path for path in users if "from __future__ import annotations" not in sources[path]]
