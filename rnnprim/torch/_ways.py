"""The fixed rule by which a call's sizes decide how it runs. `shortcut` lists the ways."""

from __future__ import annotations

import math
from typing import Protocol

import torch

from .._core.pytorch.shortcut import IN_PLACE, IN_TORCH, KEPT, PACKED_ANEW, Setup
from ._arguments import Arguments
from ._plan import Form

# Comparing this many weights with a copy takes about as long as PyTorch's overhead for one step of
# one layer.
_COMPARED_WEIGHTS = 48 << 10
# With more vectors than this, packing is a small part of a call, and not worth a copy's memory.
_KEPT_VECTORS = 128
# PyTorch's unfused loop reads the weights where they lie. Packing them first pays off with more
# vectors than this, or after a step for every so many units, or after so many steps at most.
_SHORT_VECTORS, _UNITS_PER_STEP, _SHORT_STEPS = 32, 96, 4
# Its overhead grows with the steps times the gates, and passes that of packing at about this.
_FEWEST_GATE_STEPS = 6
# It takes a plain RNN cell through a step in four operators. In training, only a product of this
# many multiply-adds leaves something to gain.
_PLAIN_STEP_WORK = 1 << 19
_REMEMBERED_SIZES = 256


class Options(Protocol):
    frozen: bool
    precision: object


def _is_short(form: Form, steps: int, rows: int) -> bool:
    """Whether PyTorch finishes such a call in less time than packing the weights would take."""
    if form.is_cell:
        return True
    if form.settings.cell == "lstm" and not form.projected:  # its fused LSTM packs them too
        return False
    return steps * rows <= _SHORT_VECTORS and (
        steps <= min(form.hidden // _UNITS_PER_STEP, _SHORT_STEPS)
        or steps * form.settings.gates < _FEWEST_GATE_STEPS
    )


def _stays_packed(options: Options, form: Form, trains: bool) -> bool:
    if options.precision is not None:
        return True
    return options.frozen and not (trains or form.dropout or form.computes)


def _way(options: Options, form: Form, can_step: bool, steps: int, rows: int, trains: bool) -> int:
    if _stays_packed(options, form, trains):
        return KEPT
    weights, cells = (
        sum(map(math.prod, form.weight_shapes())),
        form.levels * form.settings.directions,
    )
    may_keep = not (trains or form.dropout) and steps * rows <= _KEPT_VECTORS
    if may_keep and weights <= _COMPARED_WEIGHTS * steps * cells:
        return KEPT
    if steps == 1 and can_step:
        is_plain = form.settings.gates == 1 and form.is_cell and trains
        gains = not is_plain or weights * rows >= _PLAIN_STEP_WORK
        return IN_PLACE if gains else IN_TORCH
    if _is_short(form, steps, rows):
        return IN_TORCH
    return KEPT if may_keep else PACKED_ANEW


def eager(options: Options, setup: Setup, given: Arguments, trains: bool) -> int:
    """Also leaves the way of a usual call in `setup.ways`, where the shortcut finds it."""
    form, sizes = setup.form, (len(given.x), 1 if given.packed else given.x.shape[1], trains)
    is_f32 = given.x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    if form.is_cell and not (is_f32 or options.frozen):
        return IN_TORCH
    if given.has_extras or not is_f32:
        way = _way(options, form, False, *sizes)
        return PACKED_ANEW if way == IN_TORCH and not form.is_cell else way
    if (way := setup.ways.get(sizes, -1)) < 0:
        if len(setup.ways) >= _REMEMBERED_SIZES:
            setup.ways.clear()
        way = setup.ways[sizes] = _way(options, form, setup.stepper is not None, *sizes)
    return way


def compiled(options: Options, form: Form, given: Arguments, trains: bool) -> int:
    """`torch.compile` fuses the operators of a short call, and that beats calling ours."""
    if _stays_packed(options, form, trains) and (options.precision is not None or not form.is_cell):
        return KEPT
    is_short = not given.has_extras and _is_short(form, given.x.shape[0], given.x.shape[1])
    return IN_TORCH if is_short else PACKED_ANEW
