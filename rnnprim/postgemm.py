"""The elementwise stages of each cell, for callers who form the products themselves.

Arrays are (batch, width), with any strides. A product z holds its gates side by side, in the order
of `rnnprim.RNN`, without the bias. Results are f32, or in the floating-point type of `out`. With a
`Quantization`, products are int32 and h is 8-bit.

For backward, give forward `saved`, an f32 array (batch, saved_size) that it fills.
"""

from __future__ import annotations

import typing as _typing

import numpy as _np

from ._core.rnn.layer import CELLS as _CELLS
from ._core.rnn.postgemm import Kind as _Kind
from ._core.rnn.postgemm import Slot as _Slot
from ._core.rnn.postgemm import Stages as _Stages
from ._network import quantization as _quantization
from ._network import settings as _settings
from ._runtime import checks as _checks

if _typing.TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import ArrayLike

    from ._runtime.checks import Array

    _Port = tuple[str, object, _Slot, _Kind, int, int]

__all__ = ["LSTM", "RNN", "LbrGRU", "Projection", "Quantization", "VanillaGRU"]


class Quantization(_typing.NamedTuple):
    """The static int8 arithmetic of `rnnprim.RNN.quantize`, for one layer and direction.

    `compensation` has an array for each product, as `reorder.quantize_weights` gives them: those of
    `weights_layer` and `weights_iter`, or that of a projection. Only a `data_shift` needs it.
    """

    data_multiplier: float
    weights_multipliers: ArrayLike
    data_shift: float = 0.0
    compensation: Sequence[ArrayLike] | None = None
    data: str = "u8"


def _port(
    name: str,
    value: object,
    slot: _Slot,
    kind: _Kind = _Kind.FLOATS,
    gates: int = 1,
    first: int = 0,
) -> _Port:
    """Ties an array to some gates of the kernels' rows. An output of None is made."""
    return name, value, slot, kind, first, gates


def _rows(name: str, value: ArrayLike, rows: int, units: int) -> Array:
    array = _checks.floats(name, value)
    if array.shape not in ((rows, units), (rows * units,)):
        raise ValueError(
            f"{name} has shape {array.shape}; expected ({rows}, {units}) or ({rows * units},)"
        )
    return array.reshape(rows, units)


def _read_quantization(
    given: Quantization, products: int, gates: int, units: int
) -> tuple[tuple[str, float, float], Array, Array]:
    """The data's format, the value of a sum's step, and what the shift adds to each product."""
    if not isinstance(given, Quantization):
        raise TypeError(f"quantization must be a postgemm.Quantization; got {given!r:.80}")
    fixed = _quantization.Quantization(
        given.data,
        given.data_multiplier,
        given.data_shift,
        _checks.floats("weights_multipliers", given.weights_multipliers),
        None,
    ).checked({"weights_layer": (1, 1, gates, units)})
    sums = given.compensation
    if sums is None:
        if fixed.data_shift:
            raise ValueError("compensation is missing; a data_shift other than 0 needs it")
        sums = [_np.zeros((gates, units))] * products
    if not isinstance(sums, tuple | list) or len(sums) != products:
        raise ValueError(
            f"compensation must be a tuple of {products} arrays, one for each product; "
            f"got {sums!r:.80}"
        )
    compensation = _np.stack([_rows("compensation", each, gates, units) for each in sums])
    if not _np.isfinite(compensation).all():
        raise ValueError("compensation holds a value that is not finite; expected sums of int8")
    scales = 1 / (fixed.weights_multipliers.astype(_np.float64) * fixed.data_multiplier)
    data = fixed.data, fixed.data_multiplier, fixed.data_shift
    return data, scales, compensation * scales * fixed.data_shift


class _Postgemm:
    _NAME: str

    def __init__(
        self,
        units: int,
        bias: ArrayLike | None = None,
        *,
        activation: str = "tanh",
        alpha: float = 0.0,
        gate_activation: str = "logistic",
        quantization: Quantization | None = None,
    ) -> None:
        self._set_up(units, bias, None, (activation, alpha, gate_activation), quantization)

    def _set_up(
        self,
        units: int,
        bias: ArrayLike | None,
        peephole: ArrayLike | None,
        activations: tuple[str, float, str],
        quantization: Quantization | None,
    ) -> None:
        settings = _settings.Settings(self._NAME, "left2right", "joined", *activations)
        settings = _settings.checked(settings)
        units, gates = _checks.integer("units", units, 1, 2**31 - 1), settings.gates
        self._units, self._quantized = units, quantization is not None
        self._peeps = peephole is not None
        scales, data = _np.ones((gates, units)), None
        offsets = _np.zeros((2, gates, units))  # of z and of zh
        if bias is not None:
            bias = _rows("bias", bias, settings.bias_rows, units)
            offsets[0], offsets[1, -1] = bias[:gates], bias[gates:].sum(axis=0)
        if quantization is not None:
            data, scales, shifts = _read_quantization(quantization, 2, gates, units)
            offsets -= shifts
        if not _CELLS[self._NAME].keeps_zh:  # the others take both products in z
            offsets = offsets.sum(axis=0, keepdims=True)
        with _np.errstate(over="ignore"):
            self._stages = _Stages(
                settings,
                units,
                _np.tile(scales, (len(offsets), 1)),
                None if bias is None and data is None else offsets.reshape(-1, units),
                None if peephole is None else _rows("peephole", peephole, 3, units),
                data,
            )

    @property
    def units(self) -> int:
        return self._units

    @property
    def saved_size(self) -> int:
        """The width of `saved`, whose contents are private."""
        return _CELLS[self._NAME].saved_gates * self._units

    def _saved(self, saved: object, kind: _Kind = _Kind.EXACT) -> _Port:
        if self._quantized:
            raise ValueError("saved serves backward, which a quantized cell does not have")
        return _port("saved", saved, _Slot.SAVED, kind, _CELLS[self._NAME].saved_gates)

    def _forward(
        self, inputs: list[_Port], outputs: list[_Port], saved: Array | None, index: int = 0
    ) -> list[Array]:
        if saved is not None:
            outputs.append(self._saved(saved, _Kind.KEPT if index else _Kind.EXACT))
        return self._stages.run(False, index, inputs, outputs)

    def _backward(
        self, saved: ArrayLike, inputs: list[_Port], outputs: list[_Port], index: int = 0
    ) -> list[Array]:
        return self._stages.run(True, index, [self._saved(saved), *inputs], outputs)

    def __repr__(self) -> str:
        return f"postgemm.{type(self).__name__}(units={self._units})"


def _attention(attention: ArrayLike | None) -> list[_Port]:
    return [] if attention is None else [_port("attention", attention, _Slot.ATTENTION)]


def _dattention(attention: ArrayLike | None) -> list[_Port]:
    return [] if attention is None else [_port("dattention", None, _Slot.DATTENTION)]


class RNN(_Postgemm):
    """h' = activation(z + bias), with z = x·W + h·U."""

    _NAME = "rnn"

    def forward(
        self, z: ArrayLike, *, saved: Array | None = None, out: Array | None = None
    ) -> Array:
        """Gives h'."""
        inputs = [_port("z", z, _Slot.Z, _Kind.SUMS)]
        return self._forward(inputs, [_port("out", out, _Slot.OUT, _Kind.DATA)], saved)[0]

    def backward(self, saved: ArrayLike, dh: ArrayLike) -> Array:
        """From the gradient of h' to that of z."""
        return self._backward(saved, [_port("dh", dh, _Slot.DH)], [_port("dz", None, _Slot.Z)])[0]


class LSTM(_Postgemm):
    """The gates input, forget, candidate and output of z = x·W + h·U. `peephole` is (3, units)."""

    _NAME = "lstm"

    def __init__(
        self,
        units: int,
        bias: ArrayLike | None = None,
        *,
        peephole: ArrayLike | None = None,
        activation: str = "tanh",
        alpha: float = 0.0,
        gate_activation: str = "logistic",
        quantization: Quantization | None = None,
    ) -> None:
        self._set_up(units, bias, peephole, (activation, alpha, gate_activation), quantization)

    def forward(
        self, z: ArrayLike, c: ArrayLike, *, saved: Array | None = None, out: Array | None = None
    ) -> tuple[Array, Array]:
        """Gives (h', c'), with h' before any projection."""
        inputs = [_port("z", z, _Slot.Z, _Kind.SUMS, 4), _port("c", c, _Slot.C)]
        outputs = [_port("out", out, _Slot.OUT, _Kind.DATA), _port("new c", None, _Slot.C)]
        h, new_c, *_ = self._forward(inputs, outputs, saved)
        return h, new_c

    def backward(
        self, saved: ArrayLike, dh: ArrayLike, dc: ArrayLike
    ) -> tuple[Array, Array, Array | None]:
        """From the gradients of h' and c' to those of z, c and, if there is one, the peephole."""
        inputs = [_port("dh", dh, _Slot.DH), _port("dc", dc, _Slot.C)]
        outputs = [_port("dz", None, _Slot.Z, gates=4), _port("old dc", None, _Slot.C)]
        if self._peeps:
            outputs.append(_port("dpeephole", None, _Slot.Z, gates=3, first=4))
        dz, old_dc, *terms = self._backward(saved, inputs, outputs)
        return dz, old_dc, terms[0].sum(axis=0).reshape(3, -1) if terms else None


class VanillaGRU(_Postgemm):
    """The GRU whose reset gate r comes before a second product; with `attention`, the AUGRU."""

    _NAME = "vanilla_gru"

    def forward_gates(
        self, z: ArrayLike, h: ArrayLike, *, saved: Array | None = None
    ) -> tuple[Array, Array]:
        """From the update and reset gates of z = x·W + h·U to (update, r * h)."""
        inputs = [_port("z", z, _Slot.Z, _Kind.SUMS, 2), _port("h", h, _Slot.H, _Kind.DATA)]
        outputs = [_port("update", None, _Slot.Z), _port("r * h", None, _Slot.OUT, _Kind.DATA)]
        update, reset_h, *_ = self._forward(inputs, outputs, saved)
        return update, reset_h

    def forward_output(
        self,
        z: ArrayLike,
        update: ArrayLike,
        h: ArrayLike,
        *,
        attention: ArrayLike | None = None,
        saved: Array | None = None,
        out: Array | None = None,
    ) -> Array:
        """From the candidate gate z = x·W + (r * h)·U to h'. `saved` is that of the first stage."""
        inputs = [
            _port("z", z, _Slot.Z, _Kind.SUMS, first=2),
            _port("update", update, _Slot.Z),
            _port("h", h, _Slot.H, _Kind.DATA),
            *_attention(attention),
        ]
        return self._forward(inputs, [_port("out", out, _Slot.OUT, _Kind.DATA)], saved, 1)[0]

    def backward_output(
        self, saved: ArrayLike, h: ArrayLike, dh: ArrayLike, *, attention: ArrayLike | None = None
    ) -> tuple[Array, Array, Array, Array | None]:
        """From the gradient of h' to (dz of update, dz of the candidate, dh so far, dattention)."""
        inputs = [_port("h", h, _Slot.H), _port("dh", dh, _Slot.DH), *_attention(attention)]
        outputs = [
            _port("dupdate", None, _Slot.Z),
            _port("dcandidate", None, _Slot.Z, first=2),
            _port("old dh", None, _Slot.DH),
            *_dattention(attention),
        ]
        dupdate, dcandidate, old_dh, *rest = self._backward(saved, inputs, outputs)
        return dupdate, dcandidate, old_dh, rest[0] if rest else None

    def backward_gates(
        self, saved: ArrayLike, h: ArrayLike, dh: ArrayLike, dreset_h: ArrayLike
    ) -> tuple[Array, Array]:
        """From dh so far and the gradient of r * h to (dz of reset, dh).

        What reaches h through the product h·U is for the caller to add.
        """
        inputs = [
            _port("h", h, _Slot.H),
            _port("dh", dh, _Slot.DH),
            _port("dreset_h", dreset_h, _Slot.DOUT),
        ]
        outputs = [_port("dreset", None, _Slot.Z, first=1), _port("old dh", None, _Slot.DH)]
        dreset, old_dh = self._backward(saved, inputs, outputs, 1)
        return dreset, old_dh


class LbrGRU(_Postgemm):
    """The GRU of PyTorch and Keras, with four bias rows; with `attention`, its AUGRU."""

    _NAME = "lbr_gru"

    def forward(
        self,
        z: ArrayLike,
        zh: ArrayLike,
        h: ArrayLike,
        *,
        attention: ArrayLike | None = None,
        saved: Array | None = None,
        out: Array | None = None,
    ) -> Array:
        """From the gates update, reset and candidate of z = x·W and of zh = h·U to h'."""
        inputs = [
            _port("z", z, _Slot.Z, _Kind.SUMS, 3),
            _port("zh", zh, _Slot.ZH, _Kind.SUMS, 3),
            _port("h", h, _Slot.H, _Kind.DATA),
            *_attention(attention),
        ]
        return self._forward(inputs, [_port("out", out, _Slot.OUT, _Kind.DATA)], saved)[0]

    def backward(
        self, saved: ArrayLike, h: ArrayLike, dh: ArrayLike, *, attention: ArrayLike | None = None
    ) -> tuple[Array, Array, Array, Array | None]:
        """From the gradient of h' to (dz, dzh, dh, dattention).

        What reaches h through zh is for the caller to add.
        """
        inputs = [_port("h", h, _Slot.H), _port("dh", dh, _Slot.DH), *_attention(attention)]
        outputs = [
            _port("dz", None, _Slot.Z, gates=3),
            _port("dzh", None, _Slot.ZH, gates=3),
            _port("old dh", None, _Slot.DH),
            *_dattention(attention),
        ]
        dz, dzh, old_dh, *rest = self._backward(saved, inputs, outputs)
        return dz, dzh, old_dh, rest[0] if rest else None


class Projection:
    """What follows an LSTM's projection: requantization, or for floats a change of type.

    `units` is the width of the projected h.
    """

    def __init__(self, units: int, *, quantization: Quantization | None = None) -> None:
        self._units = units = _checks.integer("units", units, 1, 2**31 - 1)
        if quantization is None:
            self._stages = _Stages(None, units, None, None, None, None)
            return
        data, scales, shifts = _read_quantization(quantization, 1, 1, units)
        with _np.errstate(over="ignore"):
            self._stages = _Stages(None, units, scales, -shifts[0], None, data)

    @property
    def units(self) -> int:
        return self._units

    def forward(self, z: ArrayLike, *, out: Array | None = None) -> Array:
        """From z = h·P to the new h."""
        inputs = [_port("z", z, _Slot.Z, _Kind.SUMS)]
        return self._stages.run(False, 0, inputs, [_port("out", out, _Slot.Z, _Kind.DATA)])[0]

    def __repr__(self) -> str:
        return f"postgemm.Projection(units={self._units})"
