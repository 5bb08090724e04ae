"""Linear attention as a primitive, and the native step that it becomes."""

from __future__ import annotations

from typing import Any

from .layout import Place
from .planner import NOWHERE, Scope
from .primitives import full, outputs_of
from .sizes import Integer
from .tensor import F32, Tensor, constant, node

_ABSENT = Place(NOWHERE, 0, (0, 0, 0, 0), (0, 0, 0, 0))


def linear_attention(
    q: Any, k: Any, v: Any, decay: Any, beta: Any, first: Any, scale: float, trail: Integer = 0
) -> list[Tensor]:
    """[o, the last state, the states after each of the last `trail` steps].

    q, k, v, decay and beta are (rows, steps, heads, width), and the first state is (rows, heads,
    keys, columns). The last three may be None. k's heads divide v's, and q's do or are a multiple.
    """
    given = [None if x is None else constant(x) for x in (q, k, v, decay, beta, first)]
    (rows, steps, heads, columns), (q_heads, keys) = v.shape, q.shape[2:]
    o, state = (rows, steps, max(heads, q_heads), columns), (rows, heads, keys, columns)
    states = rows, trail, *state[1:]
    if rows == 0 or steps == 0:
        return [full(o, 0), full(state, 0) if first is None else constant(first), full(states, 0)]
    params = scale, tuple(x is not None for x in given), trail
    step = node("attention", params, [x for x in given if x is not None], (), F32)
    results = outputs_of(step, [(shape, F32) for shape in (o, state, states)])
    return [*results[:2], full(states, 0) if trail == 0 else results[2]]


def lower_attention(scope: Scope, tensor: Tensor) -> None:
    from .._core.graph.attention import LinearAttention  # loaded on first need, for a quick start

    (scale, given, trail), args = tensor.params, map(scope.place, tensor.args)
    places = [*(next(args) if is_given else _ABSENT for is_given in given), *[_ABSENT] * 3]
    for output in scope.readers.get(tensor, ()):
        is_trail = output.params == 2  # its steps and heads become one axis, so it must be dense
        place = scope.planner.room_for(output) if is_trail else scope.settle(output, None)
        scope.places[output] = places[len(given) + output.params] = place
    q, k, v, decay, beta, first, o, last, states = places
    by_head = [x.permuted((0, 2, 1, 3)).strides for x in (q, k, v, decay, beta, o)]
    (rows, steps, heads, columns), keys = v.shape, q.shape[3]
    scope.emit(
        LinearAttention,
        [rows, heads, steps, columns],
        places,
        [*by_head[:5], first.strides, by_head[5], last.strides, _by_step_and_head(states)],
        [place is not _ABSENT for place in places],
        scale,
        decay is not _ABSENT and decay.shape[3] != 1,
        numbers=[keys, q.shape[2], k.shape[2], 0 if states is _ABSENT else trail],
        name=f"linear attention {v.shape} by {keys}",
    )


def _by_step_and_head(states: Place) -> tuple[Integer, ...]:
    keys, columns = states.shape[-2:]
    return states.strides[0], keys * columns, columns, 1
