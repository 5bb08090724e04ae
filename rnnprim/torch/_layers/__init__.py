"""The ways to run a call of a recurrent layer or cell, and the fixed rule that chooses one.

| Way        | Module     | Weights                     | Is for                                |
|------------|------------|-----------------------------|---------------------------------------|
| `PER_CALL` | `packed`   | Packed for this call        | Sequences, in training and inference  |
| `KEPT`     | `packed`   | Packed once, until changed  | Frozen modules, and short inference   |
| `IN_PLACE` | `in_place` | Read where they lie         | One step, as a decoder takes them     |
| `IN_TORCH` | `in_torch` | PyTorch's own operators     | What the core cannot run, or not gain |

`runner` takes any call: it checks the `arguments`, asks the rule, and goes that way. `options`
describes modules and calls, and `compiled` wraps `packed` as an operator for `torch.compile`.
A plain f32 call of a size that has come before goes its way through `_core/pytorch/shortcut.pyx`,
since the checks take longer in Python than a short call does.
"""

from __future__ import annotations

import math

import torch

from ..._core.pytorch.shortcut import IN_PLACE, IN_TORCH, KEPT, PER_CALL, ModuleSetup
from .arguments import LayerArguments, has_extras
from .options import Freezing, ModuleOptions

# Comparing this many weights with a copy takes about as long as PyTorch's overhead for one step of
# one layer.
_COMPARED_WEIGHTS = 48 << 10
# With more vectors than this, packing is a small part of a call, and not worth a copy's memory.
_KEPT_VECTORS = 128
# PyTorch's unfused loop reads the weights where they lie. Packing large ones first pays off with
# more steps or more vectors than these.
_SHORT_STEPS, _SHORT_VECTORS = 2, 32
_REMEMBERED_SIZES = 256


def way_for_sizes(
    freezing: Freezing, module: ModuleOptions, steps: int, rows: int, trains: bool, can_step: bool
) -> int:
    """The rule. `can_step` says that `in_place` could take this module and these arguments."""
    if _is_frozen(freezing, module, trains):
        return KEPT
    weights = sum(map(math.prod, module.weight_shapes()))
    are_small = weights <= _COMPARED_WEIGHTS * steps * module.levels * module.settings.directions
    may_keep = not (trains or module.dropout) and steps * rows <= _KEPT_VECTORS
    if may_keep and are_small:
        return KEPT
    if steps == 1 and can_step:
        return IN_PLACE
    if module.is_cell or (_is_short(module, steps, rows) and not are_small):
        return IN_TORCH
    return KEPT if may_keep else PER_CALL


def _is_frozen(freezing: Freezing, module: ModuleOptions, trains: bool) -> bool:
    if freezing.precision is not None:
        return True
    return freezing.frozen and not (trains or module.dropout or module.computes_weights)


def _is_short(module: ModuleOptions, steps: int, rows: int) -> bool:
    if module.settings.cell == "lstm" and not module.projected:  # PyTorch packs these weights too
        return False
    return steps <= _SHORT_STEPS and steps * rows <= _SHORT_VECTORS


def eager_way(freezing: Freezing, setup: ModuleSetup, given: LayerArguments, trains: bool) -> int:
    """Also leaves the way of a plain f32 call in `setup.ways`, where the shortcut finds it."""
    module = setup.options
    sizes = len(given.x), (1 if given.packed else given.x.shape[1]), trains
    is_f32 = given.x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    if module.is_cell and not (is_f32 or freezing.frozen):
        return IN_TORCH
    if has_extras(given) or not is_f32:  # PyTorch has no quick way through such a layer
        way = way_for_sizes(freezing, module, *sizes, can_step=False)
        return PER_CALL if way == IN_TORCH and not module.is_cell else way
    if sizes not in setup.ways and len(setup.ways) >= _REMEMBERED_SIZES:
        setup.ways.clear()
    way = way_for_sizes(freezing, module, *sizes, can_step=setup.stepper is not None)
    setup.ways[sizes] = way
    return way


def compiled_way(
    freezing: Freezing, module: ModuleOptions, given: LayerArguments, trains: bool
) -> int:
    """`torch.compile` fuses the operators of a cell or a short call, which beats calling ours."""
    if module.is_cell and freezing.precision is None:
        return IN_TORCH
    if _is_frozen(freezing, module, trains):
        return KEPT
    if not has_extras(given) and _is_short(module, given.x.shape[0], given.x.shape[1]):
        return IN_TORCH
    return PER_CALL
