"""The network: an unchanging stack of packed layers."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.base import targets
from .._core.product.matrix import DOTS
from .._core.rnn.layer import CELLS
from .._core.rnn.network import Network
from .._core.rnn.stream import Stream
from .._runtime.checks import Array, integer
from .._runtime.isas import target_named
from . import snapshot as _snapshot
from .packing import PackedCell, pack_layer, repacking, transposed, unpack_layer
from .quantization import Quantization
from .settings import LayerPrecision, Settings, checked, layer_precision, precision_entries
from .training import GivenState, State, Tape
from .weights import AXES, LayerWeights, checked_layers

Weights = Sequence[ArrayLike] | Array


class RNN(Network):
    """A stack of recurrent layers. It packs its weights once and never changes afterwards.

    `cell` is "rnn", "lstm", "lbr_gru" (the GRU of PyTorch and Keras), "vanilla_gru", "lbr_augru"
    or "vanilla_augru". Each weight argument has one array for each layer. With D directions, I
    inputs, G gates, H hidden units and P outputs (H unless projected):

        weights_layer (D, I, G, H)    bias (D, G, H), or (D, 4, H) for the lbr cells
        weights_iter  (D, P, G, H)    weights_peephole (D, 3, H)    weights_projection (D, H, P)

    Gates are ordered input, forget, candidate, output in the LSTM, and update, reset, candidate in
    the GRUs. `direction` is "left2right", "right2left", "concat" or "sum"; two directions merge
    after every layer if `stacking` is "joined", and only at the top if it is "separate".
    `activation` ("tanh", "logistic", or "relu" with slope `alpha`) replaces every tanh, and
    `gate_activation` ("hard_sigmoid_0.2", "hard_sigmoid_1/6") every logistic. `state_size` lets a
    network that only ever takes one step read an h of another width than P.

    Any number of threads may call one network at once.
    """

    def __init__(
        self,
        cell: str,
        weights_layer: Weights,
        weights_iter: Weights,
        bias: Weights | None = None,
        *,
        weights_peephole: Weights | None = None,
        weights_projection: Weights | None = None,
        direction: str = "left2right",
        stacking: str = "joined",
        activation: str = "tanh",
        alpha: float = 0.0,
        gate_activation: str = "logistic",
        batch_first: bool = False,
        state_size: int | None = None,
    ) -> None:
        settings = checked(
            Settings(cell, direction, stacking, activation, alpha, gate_activation, batch_first)
        )
        if state_size is not None:
            state_size = integer("state_size", state_size, 1, 2**31)
        arguments = weights_layer, weights_iter, bias, weights_peephole, weights_projection
        layers = checked_layers(settings, dict(zip(AXES, arguments, strict=True)), state_size)
        self._pack(settings, layers, [("f32", "f32")] * len(layers), targets.active())

    def _pack(
        self,
        settings: Settings,
        layers: Iterable[LayerWeights | list[PackedCell]],
        precisions: Sequence[LayerPrecision],
        target: targets.Target,
    ) -> RNN:
        """A layer that is a list of cells is packed already, and is shared."""
        packed = [
            layer if isinstance(layer, list) else pack_layer(settings, k, layer, precision, target)
            for k, (layer, precision) in enumerate(zip(layers, precisions, strict=True))
        ]
        self._set_up(settings, [(*cell,) for cells in packed for cell in cells])
        self._settings, self._layers, self._target = settings, packed, target
        self._precisions = tuple(precisions)
        return self

    @staticmethod
    def _blank() -> RNN:
        return RNN.__new__(RNN)

    def _stored(self) -> Iterable[LayerWeights]:
        return map(unpack_layer, self._layers, self._precisions)

    @property
    def cell(self) -> str:
        return self._settings.cell

    @property
    def direction(self) -> str:
        return self._settings.direction

    @property
    def stacking(self) -> str:
        return self._settings.stacking

    @property
    def activation(self) -> str:
        return self._settings.activation

    @property
    def alpha(self) -> float:
        return self._settings.alpha

    @property
    def gate_activation(self) -> str:
        return self._settings.gate_activation

    @property
    def batch_first(self) -> bool:
        return self._settings.batch_first

    @property
    def num_layers(self) -> int:
        return len(self._layers)

    @property
    def input_size(self) -> int:
        return self._layers[0][0].matrices[0].rows

    @property
    def hidden_size(self) -> int:
        """The units of each gate, which is the width of c."""
        return self._layers[0][0].matrices[0].columns

    @property
    def output_size(self) -> int:
        """The channels of y."""
        width = self._state_widths[0]
        return 2 * width if self.direction == "concat" else width

    @property
    def _state_widths(self) -> tuple[int, ...]:
        """Those of the h that one direction gives, and of an LSTM's c."""
        input_, _, _, projection = self._layers[0][0].matrices
        width = (projection or input_).columns
        return (width, self.hidden_size) if self.cell == "lstm" else (width,)

    @property
    def precision(self) -> str | tuple[str | LayerPrecision, ...]:
        """One name, or what `astype` takes for each layer where the matrices differ."""
        names = {name for pair in self._precisions for name in pair}
        return precision_entries(self._precisions) if len(names) > 1 else names.pop()

    @property
    def isa(self) -> str:
        return self._target.name

    @property
    def layer_nbytes(self) -> tuple[int, ...]:
        """The memory of each layer's packed matrices."""
        return tuple(
            sum(matrix.nbytes for cell in cells for matrix in cell.matrices if matrix is not None)
            for cells in self._layers
        )

    @property
    def nbytes(self) -> int:
        return sum(self.layer_nbytes)

    @property
    def weights(self) -> dict[str, list[Array]]:
        """Copies in f32 of the weight arguments that the network has, rounded as it stores them."""
        layers = [unpack_layer(cells) for cells in self._layers]
        return {name: [layer[name] for layer in layers] for name in AXES if name in layers[0]}

    def __repr__(self) -> str:
        names = "cell direction num_layers input_size hidden_size output_size precision isa"
        shown = {name: getattr(self, name) for name in names.split()}
        for name, default in Settings._field_defaults.items():
            value = getattr(self._settings, name)
            if value != default:
                shown[name] = value.data if isinstance(value, Quantization) else value
        return f"RNN({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def stream(self, batch: int = 1) -> Stream:
        """A running state for `batch` rows, to feed frames or chunks to; left-to-right only."""
        return Stream(self, batch)

    def forward_train(
        self,
        x: ArrayLike,
        state: GivenState = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[Array, State, Tape]:
        """Gives the y and state of a call, and the tape whose `backward` gives the gradients."""
        if scaled := [name for pair in self._precisions for name in pair if DOTS[name].scaled]:
            raise ValueError(
                f"forward_train needs f32, bf16 or f16, but precision is {self.precision!r}: "
                f"there is no {scaled[0]} training"
            )
        y, final, recording = self._run(
            x, state, lengths=lengths, attention=attention, reset=reset, trains=True
        )
        parts: Any = (state or (None, None)) if CELLS[self.cell].has_c else (state,)
        shapes = [None if part is None else np.shape(part) for part in parts]
        return y, final, Tape(recording, lambda: self._transposed, self._shapes, shapes)

    @functools.cached_property
    def _transposed(self) -> list[Any]:
        """The matrices of backward, packed by its first call."""
        return [
            tuple(
                matrix and transposed(matrix, precision[1] if k else precision[0])
                for k, matrix in enumerate(cell.matrices)
            )
            for cells, precision in zip(self._layers, self._precisions, strict=True)
            for cell in cells
        ]

    @functools.cached_property
    def _shapes(self) -> dict[str, list[tuple[int, ...]]]:
        shapes: dict[str, list[tuple[int, ...]]] = {}
        for cells in self._layers:
            (input_, recurrent, _, projection), bias, peephole = cells[0]
            sizes: dict[str, tuple[int, ...] | None] = {
                "weights_layer": (input_.rows, input_.gates, input_.columns),
                "weights_iter": (recurrent.rows, input_.gates, input_.columns),
                "bias": None if bias is None else bias.shape,
                "weights_peephole": None if peephole is None else peephole.shape,
                "weights_projection": (projection.rows, projection.columns) if projection else None,
            }
            for name, size in sizes.items():
                if size:
                    shapes.setdefault(name, []).append((len(cells), *size))
        return shapes

    def with_weights(self, **weights: Weights | None) -> RNN:
        """A network like this one with some weight arguments replaced; None removes one."""
        if unknown := sorted(weights.keys() - AXES.keys()):
            raise TypeError(f"with_weights got {unknown[0]!r}; expected any of {', '.join(AXES)}")
        whole = weights.keys() >= self._shapes.keys()
        kept: list[LayerWeights] = [{} for _ in self._layers] if whole else list(self._stored())
        arguments = {name: [layer[name] for layer in kept] for name in AXES if name in kept[0]}
        state_size = self._shapes["weights_iter"][0][1]
        width = self._state_widths[0]
        layers = checked_layers(
            self._settings, {**arguments, **weights}, None if state_size == width else state_size
        )
        if len(layers) != self.num_layers:
            raise ValueError(f"weights_layer has {len(layers)} layers; expected {self.num_layers}")
        for layer, old in zip(layers, kept, strict=True):
            layer |= {k: v for k, v in old.items() if "." in k and k.split(".")[0] not in weights}
        if fixed := self._settings.quantization:
            fixed.checked({name: array.shape for name, array in layers[0].items()})
        return self._blank()._pack(self._settings, layers, self._precisions, self._target)

    def astype(self, precision: str | Sequence[str | Sequence[str]]) -> RNN:
        """A network in "f32", "bf16", "f16", "int16" or dynamic "int8", or one for each layer.

        A layer's entry may be a pair: that of its input matrix, then that of its recurrent and
        projection matrices.
        """
        if isinstance(precision, list | tuple):
            if len(precision) != self.num_layers:
                raise ValueError(
                    f"precision has {len(precision)} names; expected one for each of the "
                    f"{self.num_layers} layers"
                )
            precisions = [layer_precision(entry) for entry in precision]
        else:
            precisions = [layer_precision(precision)] * self.num_layers
        layers = (
            unpack_layer(cells) if self._settings.quantization else repacking(cells, old, new)
            for cells, old, new in zip(self._layers, self._precisions, precisions, strict=True)
        )
        settings = self._settings._replace(quantization=None)
        return self._blank()._pack(settings, layers, precisions, self._target)

    def quantize(
        self,
        *,
        data_multiplier: float,
        data_shift: float = 0.0,
        weights_multipliers: ArrayLike,
        projection_multipliers: ArrayLike | None = None,
        data: str = "u8",
    ) -> RNN:
        """A network in static int8, with oneDNN's arithmetic.

        Every x, h and y is round(value * data_multiplier + data_shift) in "u8" or "s8". Weights
        are round(weight * multiplier) in s8, with one multiplier or one for each gate and unit,
        shared by both matrices of all layers; the projection has its own.
        """
        given: tuple[Any, Any] = weights_multipliers, projection_multipliers
        fixed = Quantization(data, data_multiplier, data_shift, *given).checked(
            {name: shapes[0] for name, shapes in self._shapes.items()}
        )
        settings = self._settings._replace(quantization=fixed)
        layers = map(unpack_layer, self._layers)
        return self._blank()._pack(
            settings, layers, [("int8", "int8")] * self.num_layers, self._target
        )

    def linearized(self, gate_scales: ArrayLike, cell_scale: float = 1.0) -> RNN:
        """A network in test mode: each gate's activation, and the LSTM's tanh of c, is a line."""
        settings = self._settings.linearized(gate_scales, cell_scale)
        return self._blank()._pack(settings, self._layers, self._precisions, self._target)

    def to_isa(self, name: str) -> RNN:
        """A network with the same stored weights, packed for another ISA."""
        return self._blank()._pack(
            self._settings, self._stored(), self._precisions, target_named(name)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file that `rnnprim.load` opens on any ISA and byte order."""
        from .._storage import saved

        saved.save(path, *self._export())

    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return _snapshot.export(self._settings, self._stored(), self._precisions)

    @staticmethod
    def _restore(settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> RNN:
        return RNN._blank()._pack(*_snapshot.restore(settings, arrays), targets.active())

    def __reduce__(self) -> tuple[Any, ...]:
        from .._storage import saved

        return RNN._unpickle, (saved.dumps(*self._export()),)

    @staticmethod
    def _unpickle(data: bytes) -> RNN:
        """Pickles call it by this name."""
        from .._storage import files, saved

        with files.blame("the saved network"):
            return RNN._restore(*saved.loads(data))

    def __copy__(self) -> RNN:
        return self

    def __deepcopy__(self, memo: object) -> RNN:
        return self


RNN.__module__ = "rnnprim"  # so that pickles hold only the public name
