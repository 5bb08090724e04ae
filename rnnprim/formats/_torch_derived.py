"""Weights that PyTorch computes from stored tensors: pruned, weight-normalized or spectral."""

import numpy as np

from .._runtime.checks import Array
from .._storage.tensors import Tensors
from ._recipe import check_weight


class LayerKeys:
    """Reads the weights under one key prefix, and keeps track of the keys that went into them."""

    def __init__(self, prefix: str, tensors: Tensors) -> None:
        self.prefix = prefix
        self.used: set[str] = set()
        self._tensors = tensors

    def weight(self, name: str) -> Array:
        """What the module's attribute `name` is in evaluation mode."""
        key, listed = self.prefix + name, f"{self.prefix}parametrizations.{name}."
        if key in self._tensors:
            return self._take(key)
        if self._has(name, "_orig", "_mask"):
            stored = self._matrix(f"{name}_orig")
            mask = self._take(f"{key}_mask").astype(np.float32)
            return np.asarray(stored * check_weight(f"{key}_mask", mask, stored.shape))
        if self._has(name, "_orig", "_u", "_v"):
            return self._spectral(self._matrix(f"{name}_orig"), key)
        if self._has(name, "_g", "_v"):
            return _normalized(key, self._matrix(f"{name}_g"), self._matrix(f"{name}_v"))
        inner = listed.removeprefix(self.prefix)
        if self._has(inner, "original0", "original1"):
            return _normalized(key, *(self._matrix(f"{inner}original{i}") for i in (0, 1)))
        if self._has(inner, "original", "0._u", "0._v"):
            return self._spectral(self._matrix(f"{inner}original"), f"{listed}0.")
        if found := [other for other in self._tensors if other.startswith(listed)]:
            raise ValueError(
                f"{key} is under a parametrization that its keys {found} do not determine; give "
                "from_torch the live module, or call remove_parametrizations before saving"
            )
        found = [
            other
            for other in self._tensors
            if other.startswith((f"{key}_", f"{key}.")) and not other.startswith(f"{key}_reverse")
        ]
        advice = f", and {found} do not determine it; store the weight itself under that key"
        raise ValueError(f"the key {key!r} is missing{advice if found else ''}")

    def _has(self, name: str, *suffixes: str) -> bool:
        """Whether all these parts are stored, each as it is or pruned."""
        keys = (self.prefix + name + suffix for suffix in suffixes)
        return all(key in self._tensors or f"{key}_mask" in self._tensors for key in keys)

    def _take(self, key: str) -> Array:
        self.used.add(key)
        return self._tensors[key]()

    def _matrix(self, name: str) -> Array:
        array = self.weight(name)
        check_weight(self.prefix + name, array, (None,) * array.ndim)
        return array.astype(np.float32, copy=False)

    def _spectral(self, weight: Array, stem: str) -> Array:
        """W / (uᵀ W v), or with Wᵀ in the product if the norm was taken with `dim=1`."""
        u, v = (
            check_weight(stem + part, self._take(stem + part), (None,)) for part in ("_u", "_v")
        )
        matrix = weight.reshape(len(weight), -1).astype(np.float64)
        if matrix.shape == (len(v), len(u)):
            # A square matrix fits both ways, but power iteration has left u along only one.
            image = v @ matrix
            if len(u) != len(v) or u @ image > max(0.99 * np.linalg.norm(image), u @ matrix @ v):
                matrix = matrix.T
        check_weight(f"the matrix of {stem}_u and {stem}_v", matrix, (len(u), len(v)))
        with np.errstate(all="ignore"):  # RNN refuses what is not finite
            return np.asarray(weight / np.float32(u @ matrix @ v))


def _normalized(key: str, gain: Array, direction: Array) -> Array:
    """g·v / ‖v‖. The gain has an extent of 1 on the axes of the norm, or is a scalar."""
    shape = gain.shape or (1,) * direction.ndim
    axes = tuple(axis for axis, extent in enumerate(shape) if extent == 1)
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(direction.shape))
    if shape != kept or len(shape) - len(axes) > 1:
        raise ValueError(
            f"{key} is stored as tensors of shapes {gain.shape} and {direction.shape}, which is "
            "not weight normalization; give from_torch the live module"
        )
    norm = np.sqrt(np.square(direction).sum(axes, np.float64, keepdims=True))
    with np.errstate(all="ignore"):
        return np.asarray(direction * (gain / norm).astype(np.float32))
