"""Keeps out of memory a map over all pairs of rows, if a product or a reduction shrinks it again.

Additive attention and tables of distances are such. They go one row at a time, with the same bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from . import views
from .bodies import each_row
from .sizes import Shape, present, roughly, same_shape
from .tensor import Tensor, ancestors, count_uses, node, origin

_LARGE = 1 << 17  # elements of a map that would not stay in L2
_LONG_ROW = 1 << 12  # repays a step of a loop
_SHRINKING = 8  # from the map to its operands, and to the result


def by_rows(tensors: Sequence[Tensor], wanted: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Loops in place of some of these tensors. The `wanted` must be in memory."""
    if not (shrinking := [*filter(_shrinks_a_map, tensors)]):
        return {}
    uses, made = count_uses(tensors) | dict.fromkeys(wanted, 0), {}
    for tensor in shrinking:
        with origin(tensor.origin):
            made[tensor] = _looped(tensor, uses)
    return {tensor: loop for tensor, loop in made.items() if loop is not None}


def _shrinks_a_map(tensor: Tensor) -> bool:
    if tensor.kind not in ("product", "reduce") or tensor.args[0].kind != "map":
        return False
    wide, *others = tensor.args
    is_large = present(wide.size) > max(_LARGE, _SHRINKING * present(tensor.size))
    is_plain = all(each.ndim < 3 and each.is_constant for each in others)
    return is_large and is_plain and wide.ndim > 2 and not wide.is_constant


def _looped(tensor: Tensor, uses: Mapping[Tensor, int]) -> Tensor | None:
    """The same values by a loop, if the map's operands are small and nothing else reads it."""
    wide = tensor.args[0]

    def is_operand(x: Tensor) -> bool:
        return x.kind != "map" or not same_shape(x.shape, wide.shape)

    def without(shape: Shape) -> Shape:
        return (*shape[:axis], *shape[axis + 1 :])

    found = ancestors([wide], is_operand)
    maps, operands = [x for x in found if not is_operand(x)], [*filter(is_operand, found)]
    axis = max(range(wide.ndim - 2), key=lambda each: roughly(wide.shape[each]))
    size, rows, inside = roughly(wide.size), roughly(wide.shape[axis]), count_uses([*maps, tensor])
    is_spread = _SHRINKING * sum(roughly(x.size) for x in operands) < size
    if not (
        is_spread and 1 < rows <= size // _LONG_ROW and all(uses[x] == inside[x] for x in maps)
    ):
        return None
    ranked = {x: views.with_rank(x, wide.ndim) for x in operands}
    moving = {x: y for x, y in ranked.items() if y.shape[axis] != 1}
    still = {x: views.reshape(y, without(y.shape)) for x, y in ranked.items() if x not in moving}

    def body(items: Sequence[Tensor]) -> list[Tensor]:
        own = still | dict(zip(moving, items, strict=True))
        for x in *maps, tensor:
            args = [own.get(arg, arg) for arg in x.args[: 1 if x is tensor else None]]
            own[x] = node(
                x.kind, x.params, [*args, *x.args[len(args) :]], without(x.shape), x.dtype
            )
        return [own[tensor]]

    order = (axis, *without(tuple(range(wide.ndim))))
    (y,) = each_row(body, [views.permute(x, order) for x in moving.values()])
    return views.permute(y, views.inverse(order[: y.ndim]))
