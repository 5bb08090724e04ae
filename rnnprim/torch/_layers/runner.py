"""Checks any call of a module, and runs it in the way that the rule chooses."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._core.base import targets
from ..._core.pytorch import private
from ..._core.pytorch.in_place import InPlaceStepper
from ..._core.pytorch.shortcut import IN_PLACE, IN_TORCH, KEPT, SHORT, KeptNetwork, ModuleSetup
from ..._core.pytorch.tensors import in_memory, transform_in_force
from ..._core.rnn.network import Network
from .._autograd import needs_gradients, within_torchs_threads
from .._dynamo import is_exporting, outside_graphs
from .._masks import check_lengths
from .._optimizers import watch_fused_optimizers
from . import arguments, compiled, compiled_way, eager_way, in_place, in_torch, packed
from .arguments import LayerArguments, Returned
from .options import (
    ATTRIBUTES,
    GATE_ORDERS,
    CallOptions,
    ModuleOptions,
    Precision,
    RecurrentModule,
    computes_weights,
    options_of,
    plain_call,
)

NOT_CALLED = "no call has reached it"
# The forward of PyTorch's layers calls these, and ours does not.
_HELPERS = (
    *("check_input", "check_forward_args", "check_hidden_size", "permute_hidden"),
    *("get_expected_hidden_size", "get_expected_cell_size", private.UPDATE_FLAT_WEIGHTS),
)
_keys = itertools.count(1)


class Request(NamedTuple):
    """The arguments of a module's `forward`, as they came."""

    input: Any
    hx: Any
    attention: Any = None
    reset: Any = None
    lengths: Any = None


class ModuleRunner:
    """A module's options from `accelerate`, and what it keeps from call to call.

    `reason` says why the last call did not run in rnnprim, and is None if it did.
    """

    def __init__(self, frozen: bool = False, precision: Precision | None = None) -> None:
        self.frozen, self.precision, self.key = frozen, precision, next(_keys)
        self.reason: str | None = NOT_CALLED
        self.setup: ModuleSetup | None = None
        self.kept: KeptNetwork | None = None
        self.trusted: set[int] = set()  # the ids of the frozen weights that were packed
        self.shared: Callable[[], in_place.SharedWeights | None] = lambda: None
        compiled.RUNNERS[self.key] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _new_runner, (self.frozen, self.precision)

    @outside_graphs
    def call(
        self,
        module: RecurrentModule,
        input: object,
        hx: object,
        weights: list[Tensor] | None = None,
        **extras: object,
    ) -> Returned | None:
        """What the module's `forward` returns, or None if PyTorch's own is to run.

        `weights` are the module's, if they have been read already.
        """
        setup = self.setup
        if (
            setup is None
            or not setup.fits(vars(module))
            or setup.options.computes_weights != computes_weights(module)
        ):
            setup = self.setup = _setup_for(module)
            self.kept = None
        request = Request(input, hx, **extras)
        result, self.reason = _call(self, setup, module, request, transform_in_force(), weights)
        return result

    def compiled_call(
        self, module: RecurrentModule, input: object, hx: object, **extras: Any
    ) -> Returned | None:
        """The same, as `torch.compile` traces it."""
        tool = None
        if is_exporting():
            tool = "torch.export"
        elif isinstance(input, PackedSequence):  # its sizes are data, so the graph has to break
            return self.call(module, input, hx, **extras)
        elif private.in_torch_func() or private.forward_mode_level() >= 0:
            tool = "torch.func"
        result, reason = _call(self, None, module, Request(input, hx, **extras), tool, None)
        self._note(reason)
        return result

    @private.while_tracing
    def _note(self, reason: str | None) -> None:
        """Runs while the call is traced, and leaves no side effect in the graph."""
        self.reason = reason

    def kept_network(
        self, call: CallOptions, weights: list[Tensor], sources: list[Tensor] | None = None
    ) -> Network:
        """The packed weights. `sources` are the parameters that they are only views of."""
        sources, kept = sources or weights, self.kept
        if kept is None or not kept.holds(sources, call.dtype):
            are_computed = any(type(weight) is not nn.Parameter for weight in sources)
            network = packed.pack(call, weights, self.precision)
            compares = are_computed or not self.frozen
            kept = self.kept = KeptNetwork(network, call.dtype, sources, self.frozen, compares)
            if self.frozen:
                self.trusted = {*map(id, sources)}
                watch_fused_optimizers(self)
        return kept.network

    def forget(self) -> None:
        self.kept = None

    @within_torchs_threads
    def run_in_place(
        self,
        setup: ModuleSetup,
        trains: bool,
        x: Tensor,
        h: Tensor | None,
        c: Tensor | None,
        weights: list[Tensor],
    ) -> Returned:
        """A call of one step, on the module's own arguments."""
        stepper = setup.stepper
        assert stepper is not None
        if not trains:
            return arguments.joined(setup.options, stepper.forward(x, h, c, weights)[0])
        shared = self.shared()
        if shared is None or not shared.serves(stepper, weights):
            shared = in_place.SharedWeights(setup.options, stepper, weights)
            self.shared = weakref.ref(shared)
        results = in_place.step(shared, shared.token, x, h, c, *weights)
        return arguments.joined(setup.options, results)

    @outside_graphs
    def run_per_call(
        self,
        options: ModuleOptions,
        x: Tensor,
        h: Tensor | None,
        c: Tensor | None,
        weights: list[Tensor],
    ) -> Returned:
        """A plain call in f32, whose weights the shortcut has checked. The core checks the rest."""
        x = x.transpose(0, 1) if options.batch_first else x
        y, *state = packed.run(plain_call(options), None, x, None, h, c, *weights)
        return arguments.joined(options, [y.transpose(0, 1) if options.batch_first else y, *state])


def _new_runner(frozen: bool, precision: Precision | None) -> ModuleRunner:
    """For the pickle of a frozen module."""
    return ModuleRunner(frozen, precision)


def _setup_for(module: RecurrentModule) -> ModuleSetup:
    options, stepper = options_of(module), None
    settings = options.settings
    is_simple = settings.directions == 1 and not (options.projected or options.dropout)
    if is_simple and settings.cell != "lbr_augru" and settings.activation in ("tanh", "relu"):
        stepper = InPlaceStepper(targets.active(), options, GATE_ORDERS[settings.cell])
    drops = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
    return ModuleSetup(module, (*ATTRIBUTES, "training") if drops else ATTRIBUTES, options, stepper)


def _obstacle_in_module(module: RecurrentModule, options: ModuleOptions) -> str | None:
    if not options.is_cell:
        return _overridden_helper(type(module))
    if options.settings.activation not in ("tanh", "relu"):
        return "its nonlinearity is unknown"
    return None


@private.while_tracing
def _overridden_helper(kind: type) -> str | None:
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "rnnprim.")):
            for name in vars(base).keys() & _HELPERS:
                return f"its class overrides {name}, which only PyTorch's forward calls"
    return None


def _call(
    runner: ModuleRunner,
    setup: ModuleSetup | None,
    module: RecurrentModule,
    request: Request,
    tool: str | None,
    weights: list[Tensor] | None,
) -> tuple[Returned | None, str | None]:
    """Gives the result, and why it did not run in rnnprim.

    The result is None if PyTorch's own forward is to take the call, and to give its errors too.
    `setup` is None under `torch.compile`, and `tool` names any other tracer.
    """
    options = options_of(module) if setup is None else setup.options
    input, hx, attention, reset, lengths = request
    torch_takes_it = attention is None and reset is None and lengths is None
    x = input.data if isinstance(input, PackedSequence) else input
    reason = f"it ran under {tool}" if tool else arguments.obstacle("input", x)
    reason = reason or _obstacle_in_module(module, options)
    if reason and torch_takes_it:
        return None, reason
    try:
        given = arguments.read(options, input, hx, attention, reset, lengths)
    except (TypeError, ValueError):
        if torch_takes_it:
            return None, "an argument has the wrong type or shape"
        raise

    def way_for(weights: Iterable[Tensor]) -> int:
        trains = needs_gradients(itertools.chain([x, attention], given.state, weights))
        if setup is None:
            return compiled_way(runner, options, given, trains)
        return eager_way(runner, setup, given, trains)

    if torch_takes_it and way_for(module.parameters()) == IN_TORCH:
        return None, SHORT
    weights = weights or options.weights_of(module)
    if mistake := arguments.mistake_in(weights, options, x):
        if torch_takes_it:
            return None, mistake
        raise ValueError(mistake)
    if options.dropout and runner.precision is not None:
        raise ValueError("precision= is for inference, but this layer's dropout is on: call eval()")
    reason = reason or arguments.obstacle_beside_input(given, weights)
    if reason and torch_takes_it:
        return None, reason

    call, way = arguments.call_options(options, given), IN_TORCH if reason else way_for(weights)
    if setup is not None and way == IN_PLACE:
        h, c = hx if len(given.state) == 2 else (hx, None)
        dense: list[Any] = [in_memory(each) for each in (x, h, c, *weights)]
        x, h, c, *weights = dense
        return runner.run_in_place(setup, needs_gradients(dense), x, h, c, weights), None
    run: Callable[..., Sequence[Tensor]]
    if way == IN_TORCH:
        if setup is not None and not tool and not given.packed:
            check_lengths(given.lengths, given.x.shape[0])
        run, reason = functools.partial(in_torch.run, call), reason or SHORT
    elif setup is None:
        run = functools.partial(compiled.run, call, runner.key if way == KEPT else 0)
    else:
        kept = runner.kept_network(call, weights) if way == KEPT else None
        run = functools.partial(packed.run, call, kept)
    if options.dropout:
        results = _run_with_dropout(run, options, given, weights)
    else:
        results = run(given.x, given.attention, *arguments.h_and_c(given.state), *weights)
    return arguments.returned(options, input, given, results), reason


def _run_with_dropout(
    run: Callable[..., Sequence[Tensor]],
    options: ModuleOptions,
    given: LayerArguments,
    weights: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Level by level, with the masks that torch.nn draws from the same seed."""
    count, directions = len(weights) // options.levels, options.settings.directions
    x, finals = given.x, []
    for level in range(options.levels):
        if level:
            x = torch.dropout(x, options.dropout, True)
        first = [part[level * directions : (level + 1) * directions] for part in given.state]
        own = weights[level * count : (level + 1) * count]
        x, *final = run(x, given.attention, *arguments.h_and_c(first), *own)
        finals.append(final)
    return [x, *(torch.cat(parts) for parts in zip(*finals, strict=True))]
