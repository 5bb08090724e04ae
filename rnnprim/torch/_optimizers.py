"""A fused optimizer does not count its writes, so whatever has frozen weights would miss them."""

from __future__ import annotations

import functools
import weakref
from typing import Protocol

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook


class FrozenWeights(Protocol):
    trusted: set[int]  # the ids of the weights that it has packed

    def forget(self) -> None: ...


_holders: weakref.WeakSet[FrozenWeights] = weakref.WeakSet()


def _after_step(optimizer: Optimizer, *_: object) -> None:
    groups = [group["params"] for group in optimizer.param_groups if group.get("fused")]
    if changed := {id(weight) for group in groups for weight in group}:
        for holder in [*_holders]:
            if holder.trusted & changed:
                holder.forget()


@functools.cache
def _register() -> None:
    register_optimizer_step_post_hook(_after_step)


def watch_fused_optimizers(holder: FrozenWeights) -> None:
    _register()
    _holders.add(holder)
