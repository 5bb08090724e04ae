"""Changes of type and layout for data and weights, by the code that builds networks.

Sources may have any strides. The name of a layout lists its axes from slowest to fastest: layers,
directions, inputs, gates and outputs. Projection weights have no gates.
"""

from __future__ import annotations

import typing as _typing

import numpy as _np

from ._core.base import arrays as _arrays
from ._core.base import targets as _targets
from ._core.product import linear as _linear
from ._core.product import matrix as _matrix
from ._core.product import reorder as _native
from ._network import packing as _packing
from ._network import quantization as _quantization
from ._network import settings as _settings
from ._runtime import checks as _checks

if _typing.TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import ArrayLike

    from ._runtime.checks import Array

__all__ = [
    "PackedWeights",
    "block_weights",
    "convert",
    "dequantize",
    "quantize",
    "quantize_weights",
]

_BYTES = {"u8": _np.uint8, "s8": _np.int8}
_FLOATS = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_BLOCKS = {"ldgOI32o4i": 32, "ldgOI64o4i": 64, "ldOI32o4i": 32}


def quantize(
    x: ArrayLike,
    multiplier: float,
    shift: float = 0.0,
    *,
    dtype: str = "u8",
    out: Array | None = None,
) -> Array:
    """round(x * multiplier + shift) as "u8" or "s8": ties to even, saturated, and 0 for NaN."""
    source, wanted = _floats("x", x), _np.dtype(_BYTES[_checks.choice("dtype", dtype, _BYTES)])
    out = _output(out, source, "x", wanted, [wanted.name])
    _native.convert(out, source, *_data_format(multiplier, shift))
    return out


def dequantize(
    q: ArrayLike, multiplier: float, shift: float = 0.0, *, out: Array | None = None
) -> Array:
    """(q - shift) / multiplier of u8 or s8 values, as f32 or in the type of `out`."""
    source = _arrays.as_array(q, "q")
    if source.itemsize != 1:
        raise TypeError(f"q has dtype {_np.asarray(q).dtype}; expected uint8 or int8")
    out = _output(out, source, "q", _np.dtype(_np.float32), list(_FLOATS.values()))
    _native.convert(out, source, *_data_format(multiplier, shift))
    return out


def convert(x: ArrayLike, dtype: str, *, out: Array | None = None) -> Array:
    """A C-contiguous copy in "f32", "bf16" or "f16", rounded to nearest; `x.T` transposes.

    A bf16 result needs ml_dtypes, or an `out` of uint16, which takes the bits.
    """
    source, name = _arrays.as_array(x, "x"), _FLOATS[_checks.choice("dtype", dtype, _FLOATS)]
    if dtype == "bf16":
        wanted = _bfloat16() if out is None else _arrays.BF16
        out = _output(out, source, "x", wanted, [name, "uint16"])
    else:
        out = _output(out, source, "x", _np.dtype(name), [name])
    _native.convert(out.view(_arrays.BF16) if dtype == "bf16" else out, source)
    return out


def quantize_weights(
    weights: ArrayLike, multipliers: ArrayLike | None = None, *, layout: str | None = None
) -> tuple[Array, Array]:
    """Dense s8 weights, ldigo or ldio, and their compensation: the f32 sums over the inputs.

    Floats become round(weights * multipliers), saturated, with one multiplier or one for each
    output channel. s8 weights are taken as they are. `layout` names the axes of `weights`: "ldigo"
    or "ldio", the defaults, "ldgoi" or "ldoi".
    """
    source, gated = _as_ldigo(weights, layout)
    values = _native.aligned_bytes(source.size).reshape(source.shape)
    sums = _write_s8(values.reshape(-1), source, multipliers, 0)
    return (values, sums) if gated else (values[:, :, :, 0], sums[:, :, 0])


def block_weights(
    weights: ArrayLike,
    target: str,
    multipliers: ArrayLike | None = None,
    *,
    layout: str | None = None,
    data: str = "u8",
) -> Array:
    """The bytes of oneDNN's s8 layout `target`: "ldgOI32o4i", "ldgOI64o4i" or "ldOI32o4i".

    The weights are quantized as by `quantize_weights`. For "u8" `data` their compensation follows
    them; for "s8" there is none.
    """
    block = _BLOCKS[_checks.choice("target", target, _BLOCKS)]
    source, gated = _as_ldigo(weights, layout)
    if gated != ("g" in target):
        raise ValueError(
            f"weights has {4 + gated} axes; target {target!r} expects {5 - gated}, "
            f"{'without' if gated else 'with'} gates"
        )
    layers, directions, inputs, gates, units = source.shape
    inputs, units = inputs + -inputs % 4, units + -units % block
    size, reserved = layers * directions * gates * inputs * units, 0
    if _checks.choice("data", data, _BYTES) == "u8" and size:  # oneDNN reserves more than it fills
        reserved = 4 * layers * units * (directions * gates if gated else max(inputs, directions))
    result = _native.aligned_bytes(size + reserved)
    sums = _write_s8(result, source, multipliers, block)
    if reserved:
        result[size + sums.nbytes :] = 0
        result[size : size + sums.nbytes].view(_np.float32)[:] = sums.reshape(-1)
    return result


class PackedWeights:
    """A snapshot of weights in the panels that the active ISA's GEMM reads.

    There is one matrix, inputs by gates and outputs, for each layer, direction and part. `parts`
    counts the gates of each part, such as (2, 1) for a vanilla GRU's `weights_iter`. `transposed`
    packs the matrices that backward multiplies by. `precision` is "f32", "bf16", "f16", "int16" or
    "int8". int8 takes `multipliers`; by default each channel of each matrix fills the range. With
    s8 weights they say what the values mean, and default to 1.
    """

    def __init__(
        self,
        weights: ArrayLike,
        precision: str = "f32",
        multipliers: ArrayLike | None = None,
        *,
        layout: str | None = None,
        parts: Sequence[int] | None = None,
        transposed: bool = False,
    ) -> None:
        source, self._gated = _as_ldigo(weights, layout)
        self._precision = _checks.choice("precision", precision, _settings.PRECISIONS)
        self._transposed, self._shape = _checks.flag("transposed", transposed), source.shape
        layers, directions, inputs, gates, units = source.shape
        self._parts, self._target = _checked_parts(parts, gates), _targets.active()
        if precision != "int8" and multipliers is not None:
            raise ValueError(f"multipliers was given, but precision is {precision!r}, not 'int8'")
        if precision != "int8" and source.itemsize == 1:
            raise TypeError(f"weights has dtype int8; precision {precision!r} expects floats")
        if _matrix.DOTS[precision].scaled and transposed:
            raise ValueError(f"transposed weights serve backward, which {precision} does not have")
        factors = None
        if multipliers is not None or source.itemsize == 1:
            given = 1 if multipliers is None else multipliers
            factors = _quantization.multipliers("multipliers", given, gates, units).reshape(1, -1)

        self._products: dict[tuple[int, ...], _linear.PackedLinear] = {}
        for index in _np.ndindex(layers, directions, len(self._parts)) if source.size else ():
            matrix = source[index[:2]][:, self._gates(index[2])].reshape(inputs, -1)
            own = None if factors is None else factors[:, self._gates(index[2], units)]
            (packed,) = _packing.pack_parts(
                "weights",
                (matrix.T if transposed else matrix)[:, None],
                [1],
                precision,
                self._target,
                multipliers=own,
                scales=1 / own if own is not None and source.itemsize == 1 else None,
            )
            self._products[index] = _linear.PackedLinear()
            self._products[index]._set(packed, None)

    def _gates(self, part: int, width: int = 1) -> slice:
        return slice(sum(self._parts[:part]) * width, sum(self._parts[: part + 1]) * width)

    def _channels(self, name: str) -> Array:
        """An attribute that the matrices have for each output channel, as ldgo or ldo."""
        layers, directions, _, gates, units = self._shape
        values = _np.zeros((layers, directions, gates * units), _np.float32)
        for (*cell, part), product in self._products.items():
            values[(*cell,)][self._gates(part, units)] = getattr(product._matrix, name)[0]
        return values.reshape(layers, directions, gates, units) if self._gated else values

    @property
    def precision(self) -> str:
        return self._precision

    @property
    def parts(self) -> tuple[int, ...]:
        return self._parts

    @property
    def isa(self) -> str:
        """The ISA that packed the weights, and multiplies by them."""
        return self._target.name

    @property
    def nbytes(self) -> int:
        return sum(product._matrix.nbytes for product in self._products.values())

    @property
    def scales(self) -> Array | None:
        """The value of one step in each output channel; None in a float precision."""
        return self._channels("scales") if _matrix.DOTS[self._precision].scaled else None

    @property
    def compensation(self) -> Array | None:
        """The f32 sums of the int8 values over the inputs; None in other precisions."""
        return self._channels("column_sums") if self._precision == "int8" else None

    def unpack(self) -> Array:
        """The stored values as ldigo or ldio: s8 for int8, s16 for int16, and otherwise f32."""
        values = _np.empty(
            self._shape,
            _packing.STORED_TYPES[self._precision]
            if _matrix.DOTS[self._precision].scaled
            else _np.float32,
        )
        for (*cell, part), product in self._products.items():
            matrix = values[(*cell,)].reshape(self._shape[2], -1)
            matrix = matrix[:, self._gates(part, self._shape[4])]
            _packing.unpack_parts(
                [product._matrix], (matrix.T if self._transposed else matrix)[:, None]
            )
        return values if self._gated else values[:, :, :, 0]

    def multiply(
        self,
        x: ArrayLike,
        layer: int = 0,
        direction: int = 0,
        part: int = 0,
        *,
        out: Array | None = None,
    ) -> Array:
        """x times one matrix, over the last axis of x, as a `Linear` of this precision forms it."""
        if not self._products:
            raise ValueError("the weights are empty; there is no matrix to multiply by")
        index = (
            _checks.integer("layer", layer, 0, self._shape[0] - 1),
            _checks.integer("direction", direction, 0, self._shape[1] - 1),
            _checks.integer("part", part, 0, len(self._parts) - 1),
        )
        return self._products[index](x, out=out)

    def __repr__(self) -> str:
        shape = self._shape if self._gated else self._shape[:3] + self._shape[4:]
        return (
            f"PackedWeights(shape={shape}, precision={self._precision!r}, parts={self._parts}, "
            f"transposed={self._transposed}, isa={self.isa!r})"
        )


def _floats(name: str, value: ArrayLike) -> Array:
    array = _arrays.as_array(value, name)
    if array.itemsize == 1:
        raise TypeError(f"{name} has dtype {array.dtype}; expected floating-point values")
    return array


def _bfloat16() -> _np.dtype[_typing.Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise ImportError(
            "a bf16 array needs the package ml_dtypes; without it, pass an `out` of uint16"
        ) from None
    dtype: _np.dtype[_typing.Any] = _np.dtype(ml_dtypes.bfloat16)
    return dtype


def _data_format(multiplier: float, shift: float) -> tuple[float, float]:
    return _quantization.multiplier("multiplier", multiplier), _checks.real("shift", shift)


def _output(
    out: Array | None,
    source: Array,
    name: str,
    dtype: _np.dtype[_typing.Any],
    accepted: list[str],
) -> Array:
    """A new array of `dtype`, or `out` if its type has an accepted name."""
    if out is None:
        return _native.aligned_bytes(source.size * dtype.itemsize).view(dtype).reshape(source.shape)
    _arrays.check_output(out, "out", source.shape, {name: source})
    if out.dtype.type.__name__ not in accepted or not out.dtype.isnative:
        raise TypeError(f"out has dtype {out.dtype}; expected {' or '.join(accepted)}")
    return out


def _as_ldigo(weights: ArrayLike, layout: str | None) -> tuple[Array, bool]:
    """A view with five axes, and whether the weights have gates."""
    array = _arrays.as_array(weights, "weights")
    if array.dtype == _np.uint8:
        raise TypeError("weights has dtype uint8; expected floating-point values or int8")
    if layout is not None:
        layout = _checks.choice("layout", layout, ("ldigo", "ldgoi", "ldio", "ldoi"))
    axes = layout or ("ldio" if array.ndim == 4 else "ldigo")
    if array.ndim != len(axes):
        raise ValueError(
            f"weights has shape {array.shape}; expected the axes {layout or 'ldigo or ldio'}"
        )
    array = array.transpose([axes.index(axis) for axis in "ldigo" if axis in axes])
    return (array, True) if "g" in axes else (array[:, :, :, None], False)


def _write_s8(to: Array, source: Array, multipliers: ArrayLike | None, block: int) -> Array:
    """Gives the compensation, ldgo."""
    factors = None
    if source.itemsize > 1:
        if multipliers is None:
            raise ValueError("multipliers is missing; floating-point weights need them")
        factors = _quantization.multipliers("multipliers", multipliers, *source.shape[3:])
    elif multipliers is not None:
        raise ValueError("multipliers was given, but the weights are int8 already")
    sums, peak = _native.write_s8(to, source, factors, block)
    if not peak <= _checks.F32_MAX:
        raise ValueError(f"weights holds {peak}; int8 needs finite weights")
    return sums.astype(_np.float32)


def _checked_parts(parts: Sequence[int] | None, gates: int) -> tuple[int, ...]:
    if parts is None:
        return (gates,)
    if not isinstance(parts, tuple | list):
        raise TypeError(f"parts must be a tuple of gate counts; got {parts!r:.80}")
    counts = tuple(_checks.integer("each of parts", count, 1, gates) for count in parts)
    if sum(counts) != gates:
        raise ValueError(f"parts is {counts}; expected counts that add up to the {gates} gates")
    return counts
