"""Reading and checking Python objects, calls, commits and reference counts."""

import gc
import sys
import types
import weakref
from collections import OrderedDict

import pytest
import torch

from fuselet.ir.sizes import Symbol
from fuselet.runtime.program import MISSING


class Thing:
    shared = "from the class"


class Touchy:
    def __eq__(self, other):
        raise RuntimeError("no comparing")

    def __len__(self):
        raise RuntimeError("no measuring")


class Secretive:
    def __getattribute__(self, name):
        raise KeyError(name)


def test_item_reads_tuples_and_lists_only(build):
    second = build(lambda b, x: b.item(x, 1))
    assert [second(x) for x in [(1, 2), [3, 4, 5], torch.Size([6, 7])]] == [2, 4, 7]
    assert all(second(x) is MISSING for x in [(1,), [], "ab", {1: 2}, None])
    assert second() is MISSING


def test_lookup_tells_an_absent_key_from_a_wrong_object(build):
    find = build(lambda b, x: b.tuple([b.lookup(x, "key")]))
    assert find({"key": 3}) == (3,)
    assert find(OrderedDict(key=4)) == (4,)
    assert find({}) == (MISSING,)
    assert find(["key"]) is MISSING


def test_attribute_is_missing_when_absent_and_raises_other_errors(build):
    contents = build(lambda b, x: b.list([b.attribute(x, "cell_contents")]))
    assert contents(types.CellType(5)) == [5]
    assert contents(types.CellType()) == [MISSING]
    assert contents(3) == [MISSING]
    with pytest.raises(KeyError):
        contents(Secretive())


def test_instance_dict_runs_no_user_code(build):
    namespace = build(lambda b, x: b.list([b.own_attribute(x, "__dict__")]))
    thing = Thing()
    assert namespace(thing)[0] is vars(thing)
    assert namespace(Secretive()) == [{}]
    assert namespace(3) == [MISSING]


def test_class_attribute_follows_the_mro_and_sees_changes(build):
    class Child(Thing):
        pass

    shared = build(lambda b, x: b.list([b.class_attribute(x, "shared")]))
    assert shared(Child) == ["from the class"]
    Child.shared = descriptor = property()
    assert shared(Child) == [descriptor]
    assert shared(int) == [MISSING]
    assert shared(Thing()) is MISSING


@pytest.mark.parametrize(
    ("expected", "same", "different"),
    [
        (1, 1, [True, 1.0, 2, None]),
        (10**30, int("1" + "0" * 30), [10**30 + 1]),
        (0.0, 0.0, [-0.0, 0]),
        (float("nan"), float("nan"), [0.0]),
        ("ab", "".join("ab"), ["a", b"ab"]),
        ((1, (2.0,)), (1, (2.0,)), [(1, (2,)), (True, (2.0,)), [1, (2.0,)], (1, (2.0,), 3)]),
        (slice(1, None), slice(1, None), [slice(1.0, None), slice(1, 2)]),
        (0j, 0j, [complex(0.0, -0.0), 0.0]),
        (torch.device("cpu"), torch.device("cpu"), [torch.device("meta"), "cpu"]),
    ],
)
def test_check_equals(build, expected, same, different):
    equals = build(lambda b, x: b.check_equals(x, expected))
    assert equals(same) is True
    assert all(equals(other) is MISSING for other in different)


def test_an_error_in_a_check_is_a_miss(build):
    assert build(lambda b, x: b.check_equals(x, Touchy()))(Touchy()) is MISSING
    assert build(lambda b, x: b.check_length(x, 1))(Touchy()) is MISSING


def test_identity_and_type_checks(build):
    thing = Thing()
    same, exact = build(lambda b, x, y: b.check_is(x, y)), build(lambda b, x: b.check_type(x, int))
    assert same(thing, thing) is True
    assert same(thing, Thing()) is MISSING
    assert exact(3) is True
    assert exact(True) is MISSING


def test_check_keys_sees_order(build):
    keys = build(lambda b, x: b.check_keys(x, ["a", "b"]))
    ordered = OrderedDict(a=1, b=2)
    assert keys({"a": 0, "b": 0}) is keys(ordered) is True
    ordered.move_to_end("a")
    assert all(keys(x) is MISSING for x in [ordered, {"b": 0, "a": 0}, {"a": 0}, {"a": 0, "c": 0}, 3])


@pytest.mark.parametrize("count", [3, 40])
def test_check_distinct(build, count):
    distinct = build(lambda b, x: b.check_distinct([b.item(x, index) for index in range(count)]))
    things = [[] for _ in range(count)]
    assert distinct(things) is True
    assert distinct([*things[:-1], things[0]]) is MISSING


def test_calls_take_keywords_and_build_containers(build):
    def body(b, x, y):
        called = b.call(b.constant(lambda *args, **kwargs: (args, kwargs)), [x], {"p": y, "q": x})
        return b.dict(["called", 2], [called, b.list([b.tuple([]), b.kwargs])])

    assert build(body)(1, 2, z=3) == {"called": ((1,), {"p": 2, "q": 1}), 2: [(), {"z": 3}]}


def test_a_failure_after_a_commit_calls_its_handler(build):
    def body(b, x, y):
        b.check_type(x, int)
        b.commit(lambda args, kwargs: "first")
        made = b.list([x])
        b.check_type(y, int)
        b.commit(lambda args, kwargs, held: (args, held), made)
        b.check_equals(y, 0)

    run = build(body)
    assert [run(1.0, 0), run(1, 0.0), run(1, 2), run(1, 0)] == [MISSING, "first", ((1, 2), [1]), True]


def test_objects_are_released_after_their_last_use(build):
    def body(b):
        b.commit(print)
        made = b.call(b.constant(Thing))
        reference = b.call(b.constant(weakref.ref), [made])
        alive = b.call(b.constant(lambda r: r() is not None), [reference])
        b.keep([made])
        return b.tuple([alive, b.call(reference)])

    assert build(body)() == (True, None)


@pytest.mark.parametrize("ending", [0, "miss", 1, 2])
def test_no_way_out_leaks_or_drops_a_reference(build, ending):
    number = Symbol("n")

    def body(b, x, how):
        packed = b.dict(["k"], [b.list([b.tuple([x, b.attribute(x, "absent")])])])
        b.bind_int(how, number)
        b.commit(lambda args, kwargs, held: held, packed)
        b.call(b.constant([None, None].__getitem__), [b.box(number.size)])
        b.check_equals(how, 0)
        return b.lookup(packed, "k")

    run, thing = build(body), Thing()
    while gc.collect():  # One collection may free what leaves more for the next.
        pass
    before = sys.getrefcount(thing), sys.getrefcount(MISSING)
    for _ in range(50):
        if ending == 2:
            with pytest.raises(IndexError):
                run(thing, ending)
        else:
            run(thing, ending)
    gc.collect()
    assert (sys.getrefcount(thing), sys.getrefcount(MISSING)) == before
