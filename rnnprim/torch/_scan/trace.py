"""One step of a cell, forward and backward, as a function of graph tensors at any batch size."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import pickle
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import _graph
from .lookout import Lookout
from .nests import Form, build, split
from .noise import Draw
from .operators import OPERATORS
from .recorder import CellError, Operation, Recorder, Slot, UntraceableError, obstacle
from .rows import check_rows
from .snapshot import Snapshot

# A number is a multiple of the batch size if it is the same multiple in traces at both of these.
_PROBES = 11, 13

Tensors = list[_graph.Tensor]


class Rows(NamedTuple):
    """A multiple of the batch size."""

    factor: int


class Step(NamedTuple):
    """Its `inputs` are a frame with the `draws` after it, a state, the cell's tensors that are
    `used` and, if it has a backward part, the gradients of y and of the new state.
    """

    operations: tuple[Operation, ...]
    inputs: tuple[tuple[Slot, ...], ...]
    used: tuple[int, ...]  # places among a snapshot's tensors
    y_form: Form
    state_form: Form
    y: tuple[Slot, ...]
    state: tuple[Slot, ...]
    gradients: tuple[Slot | None, ...]  # of the first three groups of inputs
    draws: tuple[Draw, ...]
    fewest_rows: int  # for which it holds

    def replay(self, rows: int) -> tuple[list[Tensors], Tensors, Tensors, Tensors]:
        """New placeholders for its inputs, and in terms of them y, the state and the gradients."""
        values: list[Any] = []

        def fill(value: Any) -> Any:
            if type(value) is Slot:
                return values[value.number]
            if type(value) is Rows:
                return value.factor * rows
            return tuple(map(fill, value)) if type(value) is tuple else value

        for name, args, keywords, results in self.operations:
            forms = fill(results)
            if name == "input":
                values.append(_graph.placeholder("", *forms[0]))
                continue
            with _graph.origin(name):
                found = OPERATORS[name](forms[0][0], *fill(args), **dict(fill(keywords)))
                found = found if isinstance(found, list | tuple) else [found]
                for value, (shape, dtype) in zip(found, forms, strict=True):
                    value = value if type(value) is _graph.Tensor else np.asarray(value, dtype)
                    values.append(np.broadcast_to(_graph.constant(value).astype(dtype), shape))
        inputs = [list(group) for group in fill(self.inputs)]
        pairs = zip(fill(self.gradients), itertools.chain(*inputs), strict=False)
        gradients = [_graph.full(of.shape, 0) if g is None else g for g, of in pairs]
        return inputs, list(fill(self.y)), list(fill(self.state)), gradients


class Example(NamedTuple):
    """What a step is traced on: one row of a frame and of the state."""

    snapshot: Snapshot
    x_form: Form
    x: Sequence[Tensor]
    state_form: Form
    state: Sequence[Tensor]
    trains: bool


def trace(example: Example, rows: int | None) -> Step | None:
    """The step for this batch size or, without one, for all. None if no one step serves all."""
    if rows is not None:
        return _checked(_record(example, rows)[0], rows)
    try:
        (first, uses), (second, uses_too) = (_record(example, n) for n in _PROBES)
    except CellError:  # it may hold a tensor that has the batch size
        return None
    try:
        fewest = min(first.fewest_rows, second.fewest_rows)
        merged = Step._make([*_merge(first[:-1], second[:-1]), fewest])
    except ValueError:
        return None
    return None if uses and uses_too else _checked(merged, _PROBES[0])


def _checked(step: Step, rows: int) -> Step:
    try:
        inputs, y, state, _ = step.replay(rows)
    except (TypeError, ValueError) as error:
        raise UntraceableError(f"the engine cannot run an operator of the cell: {error}") from error
    check_rows(inputs[0] + inputs[1], y + state)
    return step


def _merge(first: Any, second: Any) -> Any:
    if type(first) is type(second) and type(first) in (tuple, Operation):
        items = [_merge(*pair) for pair in zip(first, second, strict=True)]
        return Operation(*items) if type(first) is Operation else tuple(items)
    if first == second or (first != first and second != second):
        return first
    if type(first) is type(second) is int and first * _PROBES[1] == second * _PROBES[0]:
        return Rows(first // _PROBES[0])
    raise ValueError("the traces differ")


def _state_of(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """The functions that get and set the state of a generator of random numbers."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if isinstance(generator, random.SystemRandom):
        raise UntraceableError("the cell can draw random numbers, from a SystemRandom")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """Then `nn.LSTM` is made of plain operators. `mkldnn.flags` would set other flags too."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


@contextlib.contextmanager
def _undisturbed(trains: bool, own_generators: list[Any]) -> Iterator[None]:
    """Keeps the caller's modes, such as a checkpoint's hooks, out of a trace."""
    generators = [*map(_state_of, [random, np.random, *own_generators])]
    before = [get() for get, _ in generators]
    with (
        torch.inference_mode(False),  # which also lets autograd work inside a custom operator
        torch.set_grad_enabled(trains),
        torch.autograd.set_detect_anomaly(False),
        sdpa_kernel(SDPBackend.MATH),  # attention as products and a softmax
        _without_onednn(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        try:
            yield
        finally:
            after = [get() for get, _ in generators]
            for (_, put), state in zip(generators, before, strict=True):
                put(state)
    if pickle.dumps(before) != pickle.dumps(after):
        raise UntraceableError("the cell draws random numbers, in Python or NumPy")


def _record(example: Example, rows: int) -> tuple[Step, bool]:
    """Also tells whether the cell used the batch size as a number, and not only as a size."""
    recorder = Recorder(rows)
    lookout = Lookout(recorder)
    try:
        with _undisturbed(example.trains, example.snapshot.generators):
            step = _run(example, recorder, lookout)
    except UntraceableError:
        raise
    except Exception as error:
        if recorder.failure is None:
            raise CellError(f"the cell raised {type(error).__name__}: {error}") from error
    if recorder.failure is not None:
        raise UntraceableError(recorder.failure)
    if _any_escaped(recorder.seen, example.snapshot.tensors):
        raise UntraceableError("the cell has a side effect: it keeps a tensor of the step")
    return step, lookout.uses_rows


def _any_escaped(seen: list[Tensor], held: list[Tensor]) -> bool:
    """Empties `seen`, and tells whether any of it but the `held` tensors lives on."""
    own = set(map(id, held))
    made = [weakref.ref(tensor) for tensor in seen if id(tensor) not in own]
    seen.clear()
    if any(each() is not None for each in made):
        gc.collect()
    return any(each() is not None for each in made)


def _run(example: Example, recorder: Recorder, lookout: Lookout) -> Step:
    snapshot, trains, rows = example.snapshot, example.trains, lookout.rows

    def batch_of(row: Tensor) -> Tensor:
        batch = row.detach().expand(rows, *row.shape).clone(memory_format=torch.contiguous_format)
        return batch.requires_grad_(trains and row.is_floating_point())

    x, state = [*map(batch_of, example.x)], [*map(batch_of, example.state)]
    # Stand-ins have neither the hooks nor the history of the cell's own tensors.
    held = {place: t for place, t in enumerate(snapshot.tensors) if not obstacle(t)}
    stand_ins = {
        id(t): nn.Parameter(t.detach()) if type(t) is nn.Parameter else t.detach().requires_grad_()
        for t in held.values()
        if trains and t.requires_grad
    }
    held = {place: stand_ins.get(id(t), t) for place, t in held.items()}
    recorder.replaced.update(stand_ins)
    groups = ("x", x), ("the state", state), ("a tensor of its own", held.values())
    inputs = [tuple(recorder.add_input(t, name) for t in tensors) for name, tensors in groups]

    with snapshot.installed(stand_ins) as changed:
        with recorder, lookout:
            result = snapshot.cell(build(example.x_form, x), build(example.state_form, state))
        y_form, y, state_form, new = split(result, example.state_form)
        _check_results(y, new, state)
        results = tuple(map(recorder.slot_of, y)), tuple(map(recorder.slot_of, new))
        draws = recorder.draws.copy()
        slopes = [torch.zeros(t.shape, dtype=t.dtype, device="cpu") for t in y + new if trains]
        inputs.append(tuple(recorder.add_input(slope, "a gradient") for slope in slopes))
        found = _differentiate(lookout, y + new, slopes, [*x, *state, *held.values()])
    if changed:
        raise UntraceableError(f"the cell has a side effect: it changes {changed[0]}")
    if draws != recorder.draws:
        raise UntraceableError("the cell draws random numbers in its backward pass")
    inputs[0] += tuple(draws)
    found[len(x) : len(x)] = [None] * len(draws)
    count, is_used = len(x + state) + len(draws), [slot in recorder.read for slot in inputs[2]]
    inputs[2] = tuple(itertools.compress(inputs[2], is_used))
    used = tuple(itertools.compress(held, is_used))
    gradients = (*found[:count], *itertools.compress(found[count:], is_used))
    operations, rest = (
        tuple(recorder.operations),
        (tuple(draws.values()), 1 + lookout.squeezes_rows),
    )
    return Step(operations, tuple(inputs), used, y_form, state_form, *results, gradients, *rest)


def _check_results(y: list[Tensor], new: list[Tensor], old: list[Tensor]) -> None:
    for after, before in zip(new, old, strict=True):
        if (after.shape, after.dtype) != (before.shape, before.dtype):
            raise CellError(
                f"the cell turns a state of {before.dtype} with rows of shape "
                f"{tuple(before.shape[1:])} into one of another shape or type"
            )
    if any(part.shape[:1] != old[0].shape[:1] for part in y):
        raise CellError("the cell's y does not have a row for each row of the batch")


def _differentiate(
    lookout: Lookout, results: list[Tensor], slopes: list[Tensor], inputs: list[Tensor]
) -> list[Slot | None]:
    pairs = [pair for pair in zip(results, slopes, strict=False) if pair[0].requires_grad]
    sources = tuple(tensor for tensor in inputs if tensor.requires_grad)
    if not (pairs and sources):
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    # `torch.autograd.grad` would do, but it imports SymPy to compare the shapes.
    run = torch.autograd.Variable._execution_engine.run_backward
    with lookout.recorder, lookout:  # a custom function's backward is the user's Python too
        found = iter(run(roots, seeds, False, False, sources, True, accumulate_grad=False))
    gradients = [next(found) if tensor.requires_grad else None for tensor in inputs]
    return [None if each is None else lookout.recorder.slot_of(each) for each in gradients]
