"""Instrumented code means what the original does."""

import ast
import collections
import contextlib
import dataclasses
import difflib
import fractions
import heapq
import inspect
import ipaddress
import pprint
import shlex
import statistics
import sys
import textwrap
import traceback
import types
import warnings

import pytest
import torch

import fuselet
from fuselet.capture.python.instrument import instrumented

pytestmark = pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")

LAST = None


def operators(n):
    a = [n + 1, n - 1, n * 3, n / 2, n // 2, n % 2, n**2, n << 1, n >> 1, n & 6, n | 8, n ^ 5, -n, +n, ~n]
    a += [not n, 1 < n <= 9, n and 0, n or 1, n if n > 1 else 0, n in (1, 3), n not in {2}, n is n]
    a[1:3], a[0] = a[::-2][:2], a[-1]
    del a[2], a[:1]
    a *= 2
    return a, {n: 1, **{2: n}}, {n, *a[:2]}, f"{n!r:>{n}}|{n}|{n / 3:.2f}|{'é'!a}", "%d%s" % (n, a[:1])  # noqa: UP031


def calls(n):
    def inner(a, /, b=2, *rest, c, d=4, **more):
        return a, b, rest, c, d, more

    first, *middle, last = range(n + 2)
    return inner(1, c=n), inner(*middle, last, c=first, **{"e": n}), (lambda *, k=n: k)(), sorted(locals())


def scopes(n):
    global LAST
    total = 0

    def add(k):
        nonlocal total
        total += k
        return total

    LAST = [add(k) for k in range(n) if k != 1], {k: {j for j in range(k)} for k in range(n)}  # noqa: C416
    result, LAST = LAST, None
    return result, (seen := total), seen


def generators(n):
    def inner():
        try:
            got = yield 1
            yield got
        except KeyError:
            yield "caught"
        return n

    def outer():
        yield (yield from inner())

    g, h = outer(), outer()
    return next(g), g.send(n), next(g), next(g, None), next(h), h.throw(KeyError()), h.close()


def errors(n):
    log = []

    @contextlib.contextmanager
    def noted(name):
        try:
            yield name
        finally:
            log.append(name)

    for kind in (KeyError, ValueError, None):
        try:
            with noted("a") as a, contextlib.suppress(KeyError), noted(a * 2):
                assert kind, f"message {n}"
                raise kind from None
        except (ValueError, AssertionError) as error:
            log.append(str(error).partition("\n")[0])
        else:
            continue
        finally:
            log.append(kind)
    return log


Point = collections.namedtuple("Point", "x y")


def patterns(n):
    def kind(value):
        match value:
            case 0 | None:
                return "nothing"
            case int(k) if k > 1:
                return k
            case Point(x, y=0):
                return x
            case [first, *rest]:
                return first, rest
            case {"a": a, **rest}:
                return a, rest
            case str():
                return "text"

    return [kind(v) for v in (0, n, Point(n, 0), Point(1, 1), {"a": n, "b": 2}, {}, "s", 1.5)]


class Base:
    def name(self):
        return "base"


@dataclasses.dataclass(order=True, frozen=True)
class Derived(Base):
    n: int

    def name(self):
        return super().name() + str(self.n)


def classes(n):
    from os import path

    return Derived(n).name(), min(Derived(n), Derived(1)), repr(Derived(n)), path.join("a", str(n)), type(n)


def library(n):
    text = "the quick brown fox " * n
    table = {k: [fractions.Fraction(k, n + 1), text[:k]] for k in range(9)}
    return (
        textwrap.fill(text, 17),
        pprint.pformat(table, width=30),
        list(difflib.unified_diff(text.split(), text.upper().split()[1:] + text.split())),
        statistics.pvariance([n, 2, 9]),
        heapq.nsmallest(2, table, key=lambda k: -k),
        shlex.split("a 'b c'"),
        ast.unparse(ast.parse("f(a + 1, *b)")),
        ipaddress.ip_network("192.0.2.0/30").num_addresses,
        collections.Counter(text).most_common(2),
    )


@pytest.mark.parametrize("fn", [operators, calls, scopes, generators, errors, patterns, classes, library])
def test_results_are_pythons(fn):
    fused = fuselet.fuse(fn)
    for n in (3, 3, 4, 3):
        assert repr(fused(n)) == repr(fn(n))


@pytest.mark.parametrize("fn", [operators, calls, generators, patterns])
def test_the_language_itself_is_replayed(fn):
    assert fuselet.explain(lambda n: len(fn(n)))(3).fallback is None


@pytest.mark.parametrize(
    "expression",
    """undefined; n.missing; torch.missing; Base.missing; Base().missing; n(); n[0]; [][n]; {}[n];
    n + ""; [] < n;
    len(n); iter(n); next(n); [*n]; {**n}; {[]: n}; Base(n); Base() + n; -Base(); int("x"); n in n; n / 0;
    max([]); isinstance(n, n); operators(); operators(n, n); [].missing(); setattr(Derived(n), "n", 0);
    "{1}".format(n); sum("ab", ""); vars(n); getattr(n, n); Point(n); (lambda **k: 0)(**{n: n})""".split(";"),
)
def test_errors_are_pythons(expression):
    fn = eval(f"lambda n: {expression.strip()}")
    with pytest.raises(Exception) as plain:
        fn(3)
    with pytest.raises(plain.type) as fused:
        fuselet.fuse(fn)(3)
    assert fused.type is plain.type


def test_tracebacks_and_warnings_name_the_users_line():
    def fn(x):
        warnings.warn("here", stacklevel=1)
        return x.view(7)

    first = fn.__code__.co_firstlineno
    with pytest.raises(RuntimeError) as error, pytest.warns(UserWarning, match="here") as caught:
        fuselet.fuse(fn)(torch.ones(2))
    assert (caught[0].filename, caught[0].lineno) == (__file__, first + 1)
    assert ("fn", first + 2) in [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.tb)]


def test_recursion_as_deep_as_pythons():
    def down(x, n):
        return down(x, n - 1) if n else x + 1

    x, deepest = torch.ones(1), sys.getrecursionlimit() - len(inspect.stack()) - 50
    assert fuselet.fuse(lambda x: down(x, 300), strict=True)(x).item() == 2
    assert fuselet.fuse(lambda x: down(x, deepest))(x).item() == 2


def test_every_function_of_some_modules_can_be_instrumented():
    pending = [
        compile(inspect.getsource(module), module.__file__, "exec")
        for module in (dataclasses, statistics, textwrap, torch.nn.modules.container)
    ]
    while pending:
        code = pending.pop()
        pending += [part for part in code.co_consts if isinstance(part, types.CodeType)]
        if code.co_flags & inspect.CO_OPTIMIZED and "__annotate__" not in code.co_name:
            assert instrumented(code) is not None, code
