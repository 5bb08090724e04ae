"""The discrete Fourier transform, as products with small matrices.

A short one is a single product. A long one is split by its factors. One whose length is a large
prime, or varies from call to call, becomes a convolution of a length that splits well.
"""

import math
from typing import Any

import numpy as np

from ..._graph import Integer, constant, full, matmul, positions
from ..scope import Value
from .table import as_float

_DIRECT = 256  # points up to which one product is quicker than the passes of a split
_PRIME = 512  # and than a convolution, for a length with no factors
_RADIX = 64  # points of each product of a split, at most
_Complex = tuple[Value, Any]  # the real part, and the imaginary part or None; each (rows, points)


def turned(steps: Value, period: Integer) -> _Complex:
    """exp(-2 pi i steps / period). Angles are reduced as integers, so each zero is exact."""

    def sine(quarters: Value) -> Value:
        folded = np.abs((quarters - period) % (4 * period) - 2 * period) - period
        return np.sin(folded.astype(np.float32) / as_float(period) * (math.pi / 2))

    return sine(4 * steps + period), sine(-4 * steps)


def _table(rows: int, columns: int, period: int) -> _Complex:
    return turned(positions(rows)[:, None] * positions(columns), period)


def _times(a: _Complex, b: _Complex) -> _Complex:
    if a[1] is None:
        return a[0] * b[0], a[0] * b[1]
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _each(x: _Complex, function: Any) -> _Complex:
    return function(x[0]), None if x[1] is None else function(x[1])


def _by_matrix(x: _Complex, points: int) -> _Complex:
    cosines, sines = _table(points, points, points)
    if x[1] is None:
        return matmul(x[0], cosines), matmul(x[0], sines)
    return matmul(x[0], cosines) + matmul(x[1], -sines), matmul(x[0], sines) + matmul(x[1], cosines)


def _by_factors(x: _Complex, first: int, second: int) -> _Complex:
    """Cooley and Tukey: the points are a matrix, transformed down and then across."""
    rows = x[0].shape[0]

    def swapped(z: _Complex, height: int, width: int, *shape: Integer) -> _Complex:
        return _each(
            z, lambda part: part.reshape(rows, height, width).swapaxes(1, 2).reshape(shape)
        )

    x = _transform(swapped(x, first, second, rows * second, first))
    x = _each(x, lambda part: part.reshape(rows, second, first))
    x = _times(x, _table(second, first, first * second))
    x = _transform(swapped(x, second, first, rows * first, second))
    return swapped(x, first, second, rows, first * second)


def _by_convolution(x: _Complex) -> _Complex:
    """Bluestein: jk = (j² + k² - (k - j)²) / 2. One plan serves lengths within a factor of 2."""
    points, length = x[0].shape[1], _RADIX
    while length < 2 * points - 1:
        length *= 2

    def chirp(places: Value) -> _Complex:
        return turned(places * places % (2 * points), 2 * points)

    places: Any = positions(length)
    cosines, sines = chirp(np.minimum(places, length - places)[None])
    own = cosines[:, :points], sines[:, :points]
    x = _each(_times(x, own), lambda part: np.pad(part, [(0, 0), (0, length - points)]))
    spectrum = _times(_transform(x), _transform((cosines / length, sines / -length)))
    # With the two parts exchanged before and after, a transform is its own inverse.
    return _times(_each(_transform(spectrum[::-1])[::-1], lambda part: part[:, :points]), own)


def _transform(x: _Complex) -> _Complex:
    """The imaginary part of x may be None."""
    points = x[0].shape[1]
    if type(points) is not int:
        return _by_convolution(x)
    factor = max(n for n in range(1, min(math.isqrt(points), _RADIX) + 1) if points % n == 0)
    if points > _RADIX and factor > 1:
        return _by_factors(x, factor, points // factor)
    return _by_matrix(x, points) if points <= _PRIME else _by_convolution(x)


def transform(
    x: Value, bins: Integer, window: Value | None = None, is_inverse: bool = False
) -> Value:
    """The first bins, (..., bins, 2), of x times the window. x is (..., points, 1 or 2 parts)."""
    *outer, points, parts = x.shape
    x = constant(x)
    if not x.size:
        return full((*outer, bins, 2), 0)
    if window is not None and not (window := constant(window)).is_constant:
        x, window = x * window[:, None], None
    if type(points) is int and points <= _DIRECT:
        cosines, sines = _table(points, int(bins), points)
        if is_inverse:
            cosines, sines = cosines / points, sines / -points
        basis = np.stack([np.stack([cosines, sines], -1), np.stack([-sines, cosines], -1)], 1)
        basis = basis if window is None else basis * window.reshape(points, 1, 1, 1)
        basis = basis[:, : int(parts)].reshape(points * int(parts), -1)
        return matmul(x.reshape(*outer, points * parts), basis).reshape(*outer, bins, 2)
    x = (x if window is None else x * window[:, None]).reshape(math.prod(outer), points, parts)
    imaginary = None if parts == 1 else -x[..., 1] if is_inverse else x[..., 1]
    real, imaginary = _each(_transform((x[..., 0], imaginary)), lambda part: part[:, :bins])
    if is_inverse:
        real, imaginary = real / as_float(points), imaginary / -as_float(points)
    return np.stack([real, imaginary], -1).reshape(*outer, bins, 2)
