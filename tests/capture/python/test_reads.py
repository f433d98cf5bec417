"""Every way of reading Python's state: a change is seen, whether or not the function can be replayed.

A case is some set-up, an expression for a number, and a statement that changes that number.
"""

import textwrap
import warnings

import pytest
import torch

import fuselet
from checks import traces

PRELUDE = """
import abc, array, bisect, collections, contextlib, contextvars, copy, dataclasses, enum, fractions, functools
import heapq, inspect, io, itertools, json, math, operator, os, pickle, re, statistics, string, sys, threading
import types, typing, weakref
import numpy as np, torch
from torch import nn
from types import SimpleNamespace as NS

class Box:
    def __init__(self, **fields):
        vars(self).update(fields)

o, d, xs = Box(k=1), {"k": 1}, [1, 2]
"""
SET_K, SET_D, SET_XS = "o.k = 5", "d['k'] = 5", "xs[0] = 5"


def method(name, body="return o.k", arguments="*args"):
    return f"class C:\n def {name}(self, {arguments}): {body}\nc = C()"


REPLAYED = {
    # Attributes
    "computed name": ("n = 'K'", "getattr(o, n.lower())", SET_K),
    "computed name that appears": ("", "getattr(o, 'j' + '1', 1)", "o.j1 = 5"),
    "hasattr": ("", "hasattr(o, 'j')", "Box.j = 1"),
    "vars": ("", "vars(o)['k']", SET_K),
    "all of __dict__": ("", "sum(o.__dict__.values())", "o.j = 5"),
    "__getattribute__": ("", "o.__getattribute__('k')", SET_K),
    "object.__getattribute__": ("", "object.__getattribute__(o, 'k')", SET_K),
    "attrgetter": ("n = 'k'", "operator.attrgetter(n)(o)", SET_K),
    "stored attrgetter": ("p = Box(o=o); g = operator.attrgetter('o.k', 'o')", "g(p)[0]", SET_K),
    "itemgetter": ("g = operator.itemgetter('k')", "g(d)", SET_D),
    "methodcaller": ("g = operator.methodcaller('get', 'k')", "g(d)", SET_D),
    "getattr in map": ("", "sum(map(getattr, [o], ['k']))", SET_K),
    "partial of getattr": ("g = functools.partial(getattr, o)", "g('k')", SET_K),
    "new data descriptor": ("", "o.k", "Box.k = property(lambda self: 5)"),
    "new __getattribute__": ("", "o.k", "Box.__getattribute__ = lambda self, name: 5"),
    "new __getattr__": ("", "getattr(o, 'j', 1)", "Box.__getattr__ = lambda self, name: 5"),
    "descriptor": (method("__get__") + "\nBox.j = c", "o.j", SET_K),
    "slot": ("class S: __slots__ = 'k'\ns = S(); s.k = 1", "s.k", "s.k = 5"),
    "empty slot": ("class S: __slots__ = 'k'\ns = S()", "getattr(s, 'k', 1)", "s.k = 5"),
    "swapped class": (method("f") + "\nclass D:\n def f(self): return 5", "c.f()", "c.__class__ = D"),
    "swapped bases": ("class A: k = 1\nclass B: k = 5\nclass C(A): pass", "C.k", "C.__bases__ = (B,)"),
    "isinstance after new bases": (
        "class A: pass\nclass B: pass\nclass C(A): pass\nc = C()",
        "isinstance(c, B)",
        "C.__bases__ = (B,)",
    ),
    "shadowed method": (method("f"), "c.f()", "c.f = lambda: 5"),
    "replaced __dict__": ("", "o.k", "o.__dict__ = {'k': 5}"),
    "class __dict__": ("Box.j = 1", "Box.__dict__['j']", "Box.j = 5"),
    "class name": ("", "len(type(o).__name__)", "Box.__name__ = 'Longer'"),
    "cached_property": (
        "Box.j = functools.cached_property(lambda s: s.k); Box.j.__set_name__(Box, 'j')",
        "o.j",
        "o.j = 5",
    ),
    "thread-local": ("t = threading.local(); t.k = 1", "t.k", "t.k = 5"),
    "module __getattr__": ("m = types.ModuleType('m'); m.__getattr__ = lambda name: 1", "m.k", "m.k = 5"),
    "weak reference": ("w = weakref.ref(o)", "w().k", SET_K),
    "dead weak reference": ("p = Box(); w = weakref.ref(p)", "w() is None", "del p"),
    "exception's argument": ("e = ValueError(1)", "e.args[0]", "e.args = (5,)"),
    "tensor's attribute": ("t = torch.ones(1); t.k = 1", "t.k", "t.k = 5"),
    "shadowed parameter": ("m = nn.Linear(1, 1)", "m.bias is None", "vars(m)['bias'] = None"),
    "Module.__getattr__": (
        "m = nn.Sequential(nn.Dropout(1))",
        "m.__getattr__('0').p",
        "m[0] = nn.Dropout(0)",
    ),
    "children": ("m = nn.Sequential(nn.ReLU())", "len(list(m.modules()))", "m.append(nn.ReLU())"),
    "parameters": ("m = nn.Linear(1, 1)", "next(m.parameters()).element_size()", "m.double()"),
    # Functions
    "function's name": ("def g(): pass", "len(g.__name__)", "g.__name__ = 'longer'"),
    "function's doc": ("def g(): 'a'", "len(g.__doc__)", "g.__doc__ = 'longer'"),
    "function's annotations": ("def g(a: 1): pass", "g.__annotations__['a']", "g.__annotations__['a'] = 5"),
    "signature": (
        "def g(a=1): pass",
        "inspect.signature(g).parameters['a'].default",
        "g.__defaults__ = (5,)",
    ),
    "mutable default": ("def g(a=d): return a['k']", "g()", SET_D),
    "cell": ("g = (lambda k: lambda: k)(1)", "g()", "g.__closure__[0].cell_contents = 5"),
    "cell read directly": ("c = types.CellType(1)", "c.cell_contents", "c.cell_contents = 5"),
    "globals()": ("k = 1", "globals()['k']", "k = 5"),
    "shadowed builtin": ("", "abs(-1)", "abs = lambda n: 5"),
    "import": ("sys.modules['probe'] = Box(k=1)", "__import__('probe').k", "sys.modules['probe'] = Box(k=5)"),
    "environment": ("os.environ['PROBE'] = '1'", "int(os.environ.get('PROBE'))", "os.environ['PROBE'] = '5'"),
    "getenv": ("os.environ.pop('PROBE', 0)", "int(os.getenv('PROBE', '1'))", "os.environ['PROBE'] = '5'"),
    "partial's keyword": (
        "g = functools.partial(max, 0, 1, key=abs)",
        "g()",
        "g.keywords['key'] = operator.neg",
    ),
    "partialmethod": ("Box.f = functools.partialmethod(getattr, 'k')", "o.f()", SET_K),
    # Containers
    "bound get": ("g = d.get", "g('k')", SET_D),
    "bound __getitem__": ("g = xs.__getitem__", "g(0)", SET_XS),
    "bound __len__": ("g = xs.__len__", "g()", "xs.append(1)"),
    "bound count": ("g = xs.count", "g(5)", SET_XS),
    "bound __contains__": ("s = {1}; g = s.__contains__", "g(5)", "s.add(5)"),
    "bound values": ("g = d.values", "sum(g())", SET_D),
    "stored view": ("v = d.values()", "sum(v)", SET_D),
    "stored keys": ("v = d.keys()", "len(v) + ('j' in v)", "d['j'] = 1"),
    "mapping proxy": ("v = types.MappingProxyType(d)", "v['k']", SET_D),
    "unpacking": ("def g(a, b): return a", "g(*xs)", SET_XS),
    "keyword unpacking": ("def g(k): return k", "g(**d)", SET_D),
    "merged dict": ("", "{**d}['k'] + (d | {})['k'] + dict(d)['k'] + d.copy()['k']", SET_D),
    "joined list": ("", "([*xs] + xs * 2)[2]", SET_XS),
    "slice of a list": ("", "xs[:1][0]", SET_XS),
    "last item": ("", "xs[-1]", "xs.append(5)"),
    "reversed": ("", "next(reversed(xs))", "xs.append(5)"),
    "truth": ("e = []", "not e", "e.append(1)"),
    "emptied": ("", "1 if xs else 5", "xs.clear()"),
    "or": ("e = {}", "(e or d)['k']", "e['k'] = 5"),
    "sorted": ("", "sorted(xs)[0]", SET_XS),
    "max by key": ("", "max(['k', 'j'], key=lambda n: d.get(n, 2)) == 'k'", SET_D),
    "order of keys": ("e = {1: 0, 5: 0}", "next(iter(e))", "e[1] = e.pop(1)"),
    "OrderedDict's order": ("e = collections.OrderedDict({1: 0, 5: 0})", "next(iter(e))", "e.move_to_end(1)"),
    "nested equality": ("", "[xs] == [[1, 2]]", SET_XS),
    "namespace equality": ("a, b = NS(k=1), NS(k=1)", "a == b", "a.k = 5"),
    "namespace repr": ("a = NS(k=1)", "len(repr(a))", "a.k = 500"),
    "list in a string": ("", "len(f'{xs}' + str(xs) + '%s' % (xs,))", "xs[0] = 500"),
    "percent format": ("", "int('%(k)d' % d)", SET_D),
    "format_map": ("", "int('{k}'.format_map(d))", SET_D),
    "format's index": ("", "int('{0[0]}'.format(xs))", SET_XS),
    "join": ("e = ['a']", "len(''.join(e))", "e.append('b')"),
    "json": ("", "len(json.dumps(d))", "d['k'] = 500"),
    "deque": ("q = collections.deque([1])", "q[0]", "q.appendleft(5)"),
    "deque's limit": ("q = collections.deque([], 1)", "q.maxlen", "q.__init__([], 5)"),
    "defaultdict": (
        "e = collections.defaultdict(lambda: 1)",
        "e.copy()['k']",
        "e.default_factory = lambda: 5",
    ),
    "Counter": ("e = collections.Counter()", "e['k']", "e['k'] = 5"),
    "ChainMap": ("e = collections.ChainMap({}, d)", "e['k']", "e.maps[0]['k'] = 5"),
    "UserList": ("e = collections.UserList([1])", "e[0]", "e[0] = 5"),
    "named tuple of a list": ("e = collections.namedtuple('T', 'a')(xs)", "e.a[0]", SET_XS),
    "long tuple": ("e = (xs, *range(99))", "e[0][0] + e[1]", SET_XS),
    "set algebra": ("s = {1}", "len(s & {1, 5}) + len({5} - s) * 7", "s.add(5)"),
    "set of objects": ("s = set()", "o in s", "s.add(o)"),
    "list of objects": ("e = [Box()]", "o in e", "e[0] = o"),
    "index of an object": ("e = [Box(), o]", "e.index(o)", "e.reverse()"),
    "objects as own keys": ("p = Box()", "len({o, p})", "p = o"),
    "keyed by an object": ("e = {o: 1}", "e[o]", "e[o] = 5"),
    "keyed by a pair": ("e = {(o, 0): 1}", "e[o, 0]", "e[o, 0] = 5"),
    "missing key": ("def g():\n try: return d['j']\n except KeyError: return 1", "g()", "d['j'] = 5"),
    "setdefault": ("", "d.setdefault('k', 0)", SET_D),
    "zip": ("", "sum(a * b for a, b in zip(xs, range(1, 9)))", SET_XS),
    "itertools": ("", "next(itertools.accumulate(itertools.chain.from_iterable([xs])))", SET_XS),
    "reduce": ("", "functools.reduce(operator.mul, xs) + math.prod(xs)", SET_XS),
    "numpy of a list": ("", "int(np.sum(xs))", SET_XS),
    "copy of a list": ("", "copy.copy(xs)[0]", SET_XS),
    # Special methods
    **{
        name: (method(name), use, SET_K)
        for name, use in {
            "__call__": "c()",
            "__getitem__": "c[0] + next(iter(c))",
            "__len__": "len(c)",
            "__add__": "c + 1",
            "__radd__": "[1] + c",
            "__neg__": "-c",
            "__abs__": "abs(c)",
            "__int__": "int(c)",
            "__round__": "round(c)",
            "__eq__": "c == 0",
            "__gt__": "0 < c",
            "__getattr__": "c.anything",
        }.items()
    },
    "__bool__": (method("__bool__", "return o.k > 1"), "bool(c)", SET_K),
    "__ne__": (method("__eq__", "return o.k > 1"), "c != 0", SET_K),
    "__contains__": (method("__contains__", "return o.k > 1"), "0 in c", SET_K),
    "__iter__": (method("__iter__", "yield o.k"), "sum(c)", SET_K),
    "__lt__ in sorted": (method("__lt__", "return o.k > 1"), "sorted([c, C()])[0] is c", SET_K),
    "__eq__ in a list": (method("__eq__", "return o.k > 1"), "0 in [c]", SET_K),
    "__str__": (method("__str__", "return str(o.k)"), "int(f'{c}')", SET_K),
    "__init__": (method("__init__", "self.k = o.k"), "C().k", SET_K),
    "__missing__": ("class C(dict):\n def __missing__(self, k): return o.k\nc = C()", "c[0]", SET_K),
    "__enter__": (
        method("__enter__") + "\nC.__exit__ = lambda *args: None\ndef g():\n with c as k: return k",
        "g()",
        SET_K,
    ),
    "contextmanager": (
        "@contextlib.contextmanager\ndef c(): yield o.k\ndef g():\n with c() as k: return k",
        "g()",
        SET_K,
    ),
    "exception's __init__": (
        "class E(Exception):\n def __init__(self): self.k = o.k\n"
        "def g():\n try: raise E\n except E as e: return e.k",
        "g()",
        SET_K,
    ),
    "metaclass": ("class M(type):\n def __call__(cls): return o.k\nclass C(metaclass=M): pass", "C()", SET_K),
    "dataclass equality": ("D = dataclasses.make_dataclass('D', 'k'); a = D(1)", "a == D(1)", "a.k = 5"),
    "replace": (
        "D = dataclasses.make_dataclass('D', 'kj'); a = D(1, 1)",
        "dataclasses.replace(a, j=0).k",
        "a.k = 5",
    ),
    # Types and patterns
    "ABC.register": ("class A(abc.ABC): pass", "isinstance(o, A)", "A.register(Box)"),
    "issubclass of an ABC": (
        "",
        "issubclass(Box, collections.abc.Sized)",
        "collections.abc.Sized.register(Box)",
    ),
    "protocol": (
        "@typing.runtime_checkable\nclass P(typing.Protocol): j: int",
        "isinstance(o, P)",
        "o.j = 1",
    ),
    "__instancecheck__": (
        "class M(type):\n def __instancecheck__(cls, x): return o.k > 1\nC = M('C', (), {})",
        "isinstance(0, C)",
        SET_K,
    ),
    "callable": ("", "callable(o)", "Box.__call__ = print"),
    "positional pattern": (
        "Box.__match_args__ = ('k',)\ndef g():\n match o:\n  case Box(k): return k",
        "g()",
        SET_K,
    ),
    "__match_args__": (
        "o.j = 5; Box.__match_args__ = ('k',)\ndef g():\n match o:\n  case Box(k): return k",
        "g()",
        "Box.__match_args__ = ('j',)",
    ),
    "mapping pattern": (
        "def g():\n match d:\n  case {'j': j}: return j\n  case {**rest}: return rest['k']",
        "g()",
        "d['j'] = 5",
    ),
    "sequence pattern": (
        "def g():\n match xs:\n  case [a, b]: return a\n  case [*_, z]: return z",
        "g()",
        "xs.append(5)",
    ),
    "enum by name": ("E = enum.Enum('E', {'A': d}); n = 'A'", "E[n].value['k']", SET_D),
    "enum by value": ("E = enum.Enum('E', 'A'); E.A.k = 1", "E(1).k", "E.A.k = 5"),
    "enum's members": ("E = enum.Enum('E', {'A': d})", "sum(m.value['k'] for m in E)", SET_D),
    # ThreadModes that C keeps
    "context's default": ("v = contextvars.ContextVar('v', default=d)", "v.get()['k']", SET_D),
    "context's value": ("v = contextvars.ContextVar('v')", "v.get(1)", "v.set(5)"),
    "cached object": ("g = functools.cache(lambda: d)", "g()['k']", SET_D),
    "cleared cache": ("g = functools.lru_cache(lambda n: o.k)", "g(0)", "o.k = 5; g.cache_clear()"),
    "evicted entry": ("g = functools.lru_cache(1)(lambda n: o.k)", "g(0)", "o.k = 5; g(1)"),
    "torch's setting": (
        "",
        "len(torch.get_float32_matmul_precision())",
        "torch.set_float32_matmul_precision('high')",
    ),
    "stored grad mode": (
        "m = torch.set_grad_enabled(True)\ndef g():\n with m: return torch.is_grad_enabled()",
        "g()",
        "m.mode = False",
    ),
    "a store that is undone": ("def g():\n k, o.k = o.k, 7\n n = o.k; o.k = k\n return n + k", "g()", SET_K),
    "a context that is reset": (
        "v = contextvars.ContextVar('v', default=0)\n"
        "def g():\n t = v.set(o.k); k = v.get(); v.reset(t)\n return k",
        "g()",
        SET_K,
    ),
}

NOT_REPLAYED = {
    "array": ("a = np.ones(1)", "float(a[0])", "a[0] = 5"),
    "numpy function": ("a = np.ones(1)", "float(np.sum(a))", "a[0] = 5"),
    "array.array": ("a = array.array('i', [1])", "a[0]", "a[0] = 5"),
    "bytearray": ("a = bytearray([1])", "sum(a)", "a[0] = 5"),
    "memoryview": ("a = bytearray([1]); v = memoryview(a)", "v[0]", "a[0] = 5"),
    "file": ("f = io.StringIO('1')", "int(f.getvalue())", "f.write('5')"),
    "lock": ("k = threading.Lock()", "k.locked()", "k.acquire()"),
    "weak proxy": ("w = weakref.proxy(o)", "w.k", SET_K),
    "weak keys": ("w = weakref.WeakKeyDictionary({o: 1})", "w[o]", "w[o] = 5"),
    "eval": ("", "eval('o.k')", SET_K),
    "frame": ("k = 1", "sys._getframe().f_globals['k']", "k = 5"),
    "dir": ("", "len(dir(o))", "o.j = 1"),
    "subclasses": ("", "len(Box.__subclasses__())", "class C(Box): pass"),
    "class body": ("def g():\n class C: k = o.k\n return C.k", "g()", SET_K),
    "pickle": ("", "pickle.loads(pickle.dumps(xs))[0]", SET_XS),
    "copy of an object": ("a = NS(k=1)", "copy.deepcopy(a).k", "a.k = 5"),
    "bisect": ("", "bisect.bisect(xs, 3)", "xs[:] = [4, 5]"),
    "callback of C": ("", "int(re.sub('a', lambda m: str(o.k), 'a'))", SET_K),
    "__hash__ in C": (method("__hash__") + "\nC.__eq__ = lambda *args: True", "len({c, 1})", SET_K),
    "__repr__ in C": (method("__repr__", "return 'a' * o.k"), "len(repr([c]))", SET_K),
    "__index__ in C": (method("__index__"), "len(range(c))", SET_K),
    "__eq__ in C": (method("__eq__", "return o.k > 1"), "[c] == [0]", SET_K),
    "cache's statistics": ("g = functools.cache(abs)", "g.cache_info().misses", "g(1)"),
    "endless generator": ("g = (o.k for _ in itertools.count())", "next(g)", SET_K),
    "generator in a loop": ("g = (o.k for _ in itertools.count())", "[k for k, _ in zip(g, 'a')][0]", SET_K),
    "coroutine": (
        "async def c(): return o.k\n"
        "def g():\n try: c().send(None)\n except StopIteration as e: return e.value",
        "g()",
        SET_K,
    ),
    "context's copy": (
        "v = contextvars.ContextVar('v'); v.set(1)",
        "contextvars.copy_context()[v]",
        "v.set(5)",
    ),
}

# Each gives another number on every call.
EFFECTS = {
    "bound popleft": ("g = collections.deque(range(99)).popleft", "g()"),
    "bound append": ("g = xs.append", "g(0) or len(xs)"),
    "counter": ("c = itertools.count()", "next(c)"),
    "iterator in a loop": ("c = iter(range(99))", "[k for k, _ in zip(c, 'a')][0]"),
    "iterator in C": ("c = itertools.count()", "sum(itertools.islice(c, 1))"),
    "pop in map": ("e = list(range(99))", "sum(map(list.pop, [e]))"),
    "heap": ("e = list(range(99))", "heapq.heappop(e)"),
    "in-place operator": ("", "len(operator.iadd(xs, [0]))"),
    "defaultdict": ("e = collections.defaultdict(int)", "e[len(e)] + len(e)"),
    "update": ("", "d.update(k=d['k'] + 1) or d['k']"),
    "through __dict__": ("", "vars(o).__setitem__('k', o.k + 1) or o.k"),
    "class attribute": ("Box.n = 0", "setattr(Box, 'n', Box.n + 1) or Box.n"),
    "global": ("n = 0\ndef g():\n global n; n += 1; return n", "g()"),
    "nonlocal": ("def make(n=0):\n def g():\n  nonlocal n; n += 1; return n\n return g\ng = make()", "g()"),
    "context variable": ("v = contextvars.ContextVar('v', default=0)", "v.set(v.get() + 1) and v.get()"),
    "finalizer": ("class C:\n def __del__(self): o.k += 1", "(C() and 0) + o.k"),
    "unbounded cache": ("g = functools.lru_cache(0)(itertools.count().__next__)", "g()"),
    "custom function": (
        "class F(torch.autograd.Function):\n @staticmethod\n def forward(ctx, x):\n  o.k += 1; return x * 1",
        "F.apply(torch.ones(1)).dim() + o.k",
    ),
    "custom function's list": (
        "class F(torch.autograd.Function):\n @staticmethod\n def forward(ctx, x):\n"
        "  xs.append(0); return x * 1",
        "F.apply(torch.ones(1)).dim() + len(xs)",
    ),
}


@pytest.fixture(autouse=True)
def _restore(monkeypatch):
    monkeypatch.setenv("PROBE", "")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fuselet.FallbackWarning)
        yield
    torch.set_float32_matmul_precision("highest")


def scene(setup, expression):
    namespace = {"__name__": "scene"}
    exec(f"{PRELUDE}\n{textwrap.dedent(setup)}\nfn = lambda x: x * ({expression})", namespace)
    return namespace


@pytest.mark.parametrize("name", [*REPLAYED, *NOT_REPLAYED])
def test_a_change_is_seen(name):
    setup, expression, change = (REPLAYED | NOT_REPLAYED)[name]
    namespace, x = scene(setup, expression), torch.ones(2)
    fn, fused, results = namespace["fn"], fuselet.fuse(namespace["fn"]), []
    for statement in ("", change):
        exec(statement, namespace)
        for _ in range(3):
            assert torch.equal(fused(x), fn(x))
        fallbacks = fuselet.stats().fallbacks
        with traces() as count:
            results.append(fused(x).tolist())
        if name in REPLAYED:
            assert (count(), fuselet.stats().fallbacks) == (0, fallbacks), fuselet.explain(fn)(x).fallback
    assert results[0] != results[1]


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_on_every_call(name):
    plain, fused = scene(*EFFECTS[name])["fn"], fuselet.fuse(scene(*EFFECTS[name])["fn"])
    x = torch.ones(1)
    expected = [plain(x).item() for _ in range(8)]
    assert [fused(x).item() for _ in range(8)] == expected
    assert len(set(expected)) == 8
