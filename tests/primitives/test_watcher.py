"""The watcher reads CPython's own frames, so these tests need no PyTorch, and run on any Python."""

import collections
import contextlib
import sys
import types

import pytest

from rnnprim._core.pytorch.bytecode import guards_a_raise, routine_of
from rnnprim._core.pytorch.watcher import Watcher


class Witness(Watcher):
    """Keeps each report, with whether its first operand was fresh."""

    def __init__(self):
        super().__init__({}, {}, complex)
        self.reports = []

    def read(self, code, variables):
        return routine_of(code, is_trusted=False)

    def __getattr__(self, name):
        if name in ("on_own_variable", "on_with"):
            return lambda *_: None
        if name == "on_iterator":
            return lambda iterator: self.reports.append((name, None, (iterator,), False))
        return lambda detail, *operands: self.reports.append(
            (name, detail, operands, id(operands[0]) in self.fresh)
        )


def watched(function, *arguments):
    (witness := Witness()).watch(function, *arguments)
    return witness.reports


def test_each_kind_of_write_is_reported_with_its_operands():
    box, items, count = types.SimpleNamespace(), [0, 1], 0

    def writes():
        nonlocal count
        global WRITTEN
        for place in range(2):
            with contextlib.nullcontext():
                items[place] = box.value = count = WRITTEN = place
        del items[0]

    reports = [each for each in watched(writes) if each[0] != "on_call" and not each[3]]
    reports = [each for each in reports if not isinstance(each[2][0], contextlib.nullcontext)]
    names = ("on_attribute", "value"), ("on_variable", "count"), ("on_global", "WRITTEN")
    assert [each[:2] for each in reports] == [*2 * [("on_item", True), *names], ("on_item", False)]
    assert reports[4][2] == (items, 1) and reports[5][2][0] is box
    assert reports[6][2][0].cell_contents == count and reports[7][2][0] is globals()


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f(1, 2),
        lambda f: f(1, key=2),
        lambda f: f(*[1], key=2),
        lambda f: [f(each, 2) for each in [1]],
        lambda f: sum(f(each, 2) is None for each in [1]),
    ],
)
def test_a_compiled_function_is_reported_however_it_is_called(call):
    function = "{}".format
    assert sum(each[2][0] is function for each in watched(call, function)) == 1


def test_only_what_the_call_has_made_is_fresh():
    box = types.SimpleNamespace(only_here=[0], table={"row": [0]})

    def writes(given):
        own, kept = [0], box.only_here
        own[0] = 1
        kept[0] = 2
        box.table["row"][0] = 3
        given[0] = 4
        for each in box.table.values():
            each[0] = 5

    fresh = [each[3] for each in watched(writes, [0]) if each[0] == "on_item"]
    assert fresh == [True, False, False, False, False]


def test_an_iterator_from_outside_is_reported_and_one_of_its_own_is_not():
    def first(items):
        for each in items:
            return each

    ticks = iter(range(9))
    assert {each[2] for each in watched(first, ticks)} == {(ticks,)}
    assert watched(first, [1, 2]) == watched(first, range(3)) == []


def test_a_read_that_runs_compiled_code_of_the_users_is_reported():
    table, holder = collections.defaultdict(int), type("Holder", (), {"size": property(id)})()
    reports = watched(lambda: (table["key"], {0: 1}[0], holder.size, holder.__class__))
    assert [each[::2] for each in reports] == [
        ("on_lookup", (table, "key")),
        ("on_call", (id, holder)),
    ]


def test_a_branch_that_only_raises_is_told_from_any_other():
    class Asked:
        def __bool__(self):
            frame = sys._getframe(1)
            answers.append(guards_a_raise(frame.f_code, frame.f_lasti))
            return True

    answers = []
    for _ in range(100):  # the interpreter changes its instructions once they are warm
        if not Asked():
            raise ValueError(f"after {len(answers)} answers")
        if Asked():
            answers.append(None)
    assert answers == 100 * [True, False, None]
