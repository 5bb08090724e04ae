"""Runs any call of a module, in the core where it can, and else in PyTorch."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.base import targets
from .._core.pytorch import private
from .._core.pytorch.shortcut import IN_PLACE, IN_TORCH, KEPT, SHORT, Kept, Setup
from .._core.pytorch.step import Stepper
from .._core.pytorch.tensors import in_memory, transform_in_force
from .._core.rnn.network import Network
from . import _arguments, _engine, _operator, _steps, _unfused, _ways
from ._autograd import needs_gradients, within_torchs_threads
from ._dynamo import is_exporting, outside_graphs
from ._optimizers import watch_fused_optimizers
from ._plan import ATTRIBUTES, GATE_ORDERS, Form, Plan, computes_weights, form_of

NOT_CALLED = "no call has reached it"
# The forward of PyTorch's layers calls these, and ours does not.
_HELPERS = (
    *("check_input", "check_forward_args", "check_hidden_size", "permute_hidden"),
    *("get_expected_hidden_size", "get_expected_cell_size", private.UPDATE_FLAT_WEIGHTS),
)
_keys = itertools.count(1)


class Runner:
    """A module's options from `accelerate`, and what it keeps from call to call.

    `reason` says why the last call did not run in rnnprim, and is None if it did.
    """

    def __init__(self, frozen: bool = False, precision: Any = None) -> None:
        self.frozen, self.precision, self.key = frozen, precision, next(_keys)
        self.reason: str | None = NOT_CALLED
        self.setup: Setup | None = None
        self.kept: Kept | None = None
        self.trusted: set[int] = set()  # the ids of the frozen weights that were packed
        self.pool: Callable[[], _steps.Pool | None] = lambda: None
        _operator.RUNNERS[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_runner, (self.frozen, self.precision)

    def network(
        self, plan: Plan, weights: list[Tensor], sources: list[Tensor] | None = None
    ) -> Network:
        """The packed weights. `sources` are the parameters that they are only views of."""
        sources, kept = sources or weights, self.kept
        if kept is None or not kept.holds(sources, plan.dtype):
            are_computed = any(type(weight) is not nn.Parameter for weight in sources)
            net = _engine.pack(plan, weights, self.precision)
            kept = Kept(net, plan.dtype, sources, self.frozen, are_computed or not self.frozen)
            self.kept = kept
            if self.frozen:
                self.trusted = {*map(id, sources)}
                watch_fused_optimizers(self)
        return kept.network  # type: ignore[no-any-return]

    def forget(self) -> None:
        self.kept = None

    @within_torchs_threads
    def step(
        self, setup: Setup, trains: bool, x: Tensor, h: Any, c: Any, weights: list[Tensor]
    ) -> Any:
        """A call of one step, on the module's own arguments."""
        if not trains:
            return _arguments.joined(setup.form, setup.stepper.forward(x, h, c, weights)[0])
        pool = self.pool()
        if pool is None or not pool.serves(setup, weights):
            pool = _steps.Pool(setup, weights)
            self.pool = weakref.ref(pool)
        return _arguments.joined(setup.form, _steps.step(pool, pool.token, x, h, c, *weights))

    @outside_graphs
    def sequence(self, form: Form, x: Tensor, h: Any, c: Any, weights: list[Tensor]) -> Any:
        """A plain call in f32, whose weights the shortcut has checked. The core checks the rest."""
        plan = Plan(form.settings, GATE_ORDERS[form.settings.cell], form.biased, form.projected > 0)
        x = x.transpose(0, 1) if form.batch_first else x
        y, *state = _engine.run(plan, None, x, None, h, c, *weights)
        return _arguments.joined(form, [y.transpose(0, 1) if form.batch_first else y, *state])

    @outside_graphs
    def call(self, module: Any, input: Any, hx: Any, **extras: Any) -> Any:
        """What the module's `forward` returns, or None if PyTorch's own is to run."""
        setup = self.setup
        if (
            setup is None
            or not setup.fits(vars(module))
            or setup.form.computes != computes_weights(module)
        ):
            setup = self.setup = _setup_for(module)
            self.kept = None
        result, self.reason = _call(self, setup, module, input, hx, transform_in_force(), **extras)
        return result

    def compiled_call(self, module: Any, input: Any, hx: Any, **extras: Any) -> Any:
        """The same, as `torch.compile` traces it."""
        tool = None
        if is_exporting():
            tool = "torch.export"
        elif isinstance(input, PackedSequence):  # its sizes are data, so the graph has to break
            return self.call(module, input, hx, **extras)
        elif private.in_torch_func() or private.forward_mode_level() >= 0:
            tool = "torch.func"
        result, reason = _call(self, None, module, input, hx, tool, **extras)
        _note(self, reason)
        return result


def _new_runner(frozen: bool, precision: Any) -> Runner:
    """For the pickle of a frozen module."""
    return Runner(frozen, precision)


@private.while_tracing
def _note(runner: Runner, reason: str | None) -> None:
    """Runs while the call is traced, and leaves no side effect in the graph."""
    runner.reason = reason


def _setup_for(module: Any) -> Setup:
    form, stepper = form_of(module), None
    settings = form.settings
    is_simple = settings.directions == 1 and not (form.projected or form.dropout)
    if is_simple and settings.cell != "lbr_augru" and settings.activation in ("tanh", "relu"):
        stepper = Stepper(targets.active(), form, GATE_ORDERS[settings.cell])
    drops = not form.is_cell and module.dropout and module.num_layers > 1
    return Setup(module, (*ATTRIBUTES, "training") if drops else ATTRIBUTES, form, stepper)


def _override(module: Any, form: Form) -> str | None:
    if form.is_cell:
        return (
            None if form.settings.activation in ("tanh", "relu") else "its nonlinearity is unknown"
        )
    return _overridden_helper(type(module))


@private.while_tracing
def _overridden_helper(kind: type) -> str | None:
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "rnnprim.")):
            for name in vars(base).keys() & _HELPERS:
                return f"its class overrides {name}, which only PyTorch's forward calls"
    return None


def _hindrance(given: _arguments.Arguments, weights: list[Any]) -> str | None:
    """Why the core cannot take the tensors besides x, if it cannot."""
    dtype = None if torch.is_autocast_enabled("cpu") else given.x.dtype
    attention = [] if given.attention is None else [given.attention]
    for name, tensors in ("attention", attention), ("hx", given.state), ("a weight", weights):
        for tensor in tensors:
            if reason := _arguments.obstacle(name, tensor, dtype):
                return reason
    for name, table in ("reset", given.reset), ("lengths", given.lengths):
        if table is not None and table.device.type != "cpu":
            return f"{name} is not on the CPU"
    return None


def _call(
    runner: Runner,
    setup: Setup | None,
    module: Any,
    input: Any,
    hx: Any,
    tool: str | None,
    attention: Any = None,
    reset: Any = None,
    lengths: Any = None,
    weights: list[Any] | None = None,
) -> tuple[Any, str | None]:
    """Gives the result, and why it did not run in rnnprim.

    The result is None if PyTorch's own forward is to take the call, and to give its errors too.
    `setup` is None under `torch.compile`, and `tool` names any other tracer. `weights` are
    the module's, if they have been read already.
    """
    form: Form = form_of(module) if setup is None else setup.form
    is_torchs = attention is None and reset is None and lengths is None
    x = input.data if isinstance(input, PackedSequence) else input
    reason = f"it ran under {tool}" if tool else _arguments.obstacle("input", x)
    reason = reason or _override(module, form)
    if reason and is_torchs:
        return None, reason
    try:
        given = _arguments.read(form, input, hx, attention, reset, lengths)
    except (TypeError, ValueError):
        if is_torchs:
            return None, "an argument has the wrong type or shape"
        raise

    def way_for(weights: Iterable[Tensor]) -> int:
        trains = needs_gradients(itertools.chain([x, attention], given.state, weights))
        if setup is None:
            return _ways.compiled(runner, form, given, trains)
        return _ways.eager(runner, setup, given, trains)

    if is_torchs and way_for(module.parameters()) == IN_TORCH:
        return None, SHORT
    weights = weights or form.weights_of(module)
    if mistake := _arguments.mistake_in(weights, form, x):
        if is_torchs:
            return None, mistake
        raise ValueError(mistake)
    if form.dropout and runner.precision is not None:
        raise ValueError("precision= is for inference, but this layer's dropout is on: call eval()")
    reason = reason or _hindrance(given, weights)
    if reason and is_torchs:
        return None, reason

    plan, way = _arguments.plan_for(form, given), IN_TORCH if reason else way_for(weights)
    if setup is not None and way == IN_PLACE:
        h, c = hx if len(given.state) == 2 else (hx, None)
        tensors: list[Any] = [in_memory(each) for each in (x, h, c, *weights)]
        x, h, c, *dense = tensors
        return runner.step(setup, needs_gradients([x, h, c, *dense]), x, h, c, dense), None
    run: Callable[..., Sequence[Tensor]]
    if way == IN_TORCH:
        if setup is not None and not tool and not given.packed:
            _arguments.check_lengths(given.lengths, given.x.shape[0])
        run, reason = functools.partial(_unfused.run, plan), reason or SHORT
    elif setup is None:
        run = functools.partial(_operator.run, plan, runner.key if way == KEPT else 0)
    else:
        net = runner.network(plan, weights) if way == KEPT else None
        run = functools.partial(_engine.run, plan, net)
    if form.dropout:
        results = _run_with_dropout(run, form, given, weights)
    else:
        first: list[Any] = [*given.state, None, None]
        results = run(given.x, given.attention, *first[:2], *weights)
    return _arguments.returned(form, input, given, results), reason


def _run_with_dropout(
    run: Callable[..., Sequence[Tensor]],
    form: Form,
    given: _arguments.Arguments,
    weights: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Layer by layer, with the masks that torch.nn draws from the same seed."""
    count, directions = len(weights) // form.levels, form.settings.directions
    x, finals = given.x, []
    for level in range(form.levels):
        if level:
            x = torch.dropout(x, form.dropout, True)
        first = [part[level * directions : (level + 1) * directions] for part in given.state]
        own = weights[level * count : (level + 1) * count]
        x, *final = run(x, given.attention, *(*first, None, None)[:2], *own)
        finals.append(final)
    return [x, *(torch.cat(parts) for parts in zip(*finals, strict=True))]
