"""The graph's one type of node, and walks over graphs of them."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._runtime.checks import Array

Shape = tuple[int, ...]
F32, BOOL, INT64 = np.dtype(np.float32), np.dtype(np.bool_), np.dtype(np.int64)
# The engine computes in f32 alone, which holds every integer up to this one.
MAX_INTEGER = 2**24 - 1
MAX_VIEW = 2**48  # elements of any tensor, so that no offset overflows
VIEWS = frozenset({"reshape", "permute", "expand", "select"})
_REARRANGING = VIEWS | {"concat"}
_FOLDABLE = _REARRANGING | {"map", "reduce", "product"}
_SMALL_BYTES = 1024  # arrays up to this size are told apart by value, and larger ones by address

_origin: ContextVar[str] = ContextVar("origin", default="")
_is_constant, _serial = operator.attrgetter("is_constant"), operator.attrgetter("serial")
_pieces = operator.attrgetter("pieces")
_serials = itertools.count()
# Threads that race here make twins, which costs only the sharing.
_interned: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


class Tensor(NDArrayOperatorsMixin):
    """An array that a plan will compute. NumPy's functions and operators on it build the graph.

    It is the result of the primitive `kind`, with the settings `params`, on the tensors `args`.
    Equal computations are one object, so they run once, and plans share their packed weights.
    """

    __slots__ = (
        "args", "dtype", "is_constant", "kept", "kind", "ndim", "origin", "params", "pieces",
        "serial", "shape", "size",
        # NumPy 1.24's mixin has no slots, and so has this one already.
        *["__weakref__"] * (not hasattr(NDArrayOperatorsMixin, "__weakref__")),
    )  # fmt: skip
    functions: ClassVar[dict[Any, Callable[..., Any]]] = {}  # what each NumPy function does here

    def __init__(
        self, kind: str, params: Any, args: Sequence[Tensor], shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        self.kind, self.params, self.args = kind, params, tuple(args)
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)
        if self.size > MAX_VIEW:
            raise ValueError(f"an array of shape {shape} is too large")
        self.serial, self.origin = next(_serials), _origin.get()
        self.is_constant = kind == "constant" or (
            kind in _FOLDABLE and all(map(_is_constant, args))
        )
        # How many views and joins lie between it and what is computed, counted along every path.
        self.pieces: int = 1 + sum(map(_pieces, args)) if kind in _REARRANGING else 0
        self.kept: dict[Any, Any] = {}  # of a constant: its value, and its forms for the kernels

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Tensor({self.kind}, {self.shape}, {self.dtype})"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value yet; `known` asks for it")

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("a tensor has no value yet; `known` asks for it")

    def __array_function__(self, function: Any, _: Any, args: Any, keywords: Any) -> Any:
        if function not in self.functions:
            raise TypeError(f"the graph engine has no {function.__name__}")
        return self.functions[function](*args, **keywords)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        keywords.pop("out", None)  # `a += b` gives a new tensor
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.__array_function__(function, None, args, keywords)

    def __getitem__(self, index: Any) -> Tensor:
        return self._call("getitem", index)

    def astype(self, dtype: Any) -> Tensor:
        return self._call("astype", dtype)

    def reshape(self, *shape: Any) -> Tensor:
        return self._call(np.reshape, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *order: Any) -> Tensor:
        return self._call(np.transpose, (order[0] if len(order) == 1 else order or None))

    def swapaxes(self, first: int, second: int) -> Tensor:
        return self._call(np.swapaxes, first, second)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def _call(self, function: Any, *args: Any) -> Tensor:
        result: Tensor = self.functions[function](self, *args)
        return result


Value = Tensor | Array  # what readers compute with: an array wherever the values are known


def node(kind: str, params: Any, args: Sequence[Tensor], shape: Shape, dtype: Any) -> Tensor:
    key = kind, params, shape, dtype, *map(id, args)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Tensor(kind, params, args, shape, dtype)
    return found


def placeholder(name: str, shape: Sequence[int], dtype: Any = F32) -> Tensor:
    """An input of a plan, or of a loop's body."""
    return Tensor("input", name, (), tuple(shape), engine_type(dtype))


def engine_type(dtype: Any) -> np.dtype[Any]:
    given: np.dtype[Any] = np.dtype(dtype)
    return given if given.kind in "biu" else F32


def constant(value: Any) -> Tensor:
    """An array as a tensor, uncopied: it must never change. A tensor passes as it is.

    What is computed from constant tensors alone is folded when a plan needs it, and packed once
    for all plans, whereas a copy that NumPy makes during a trace is new to each plan.
    """
    if type(value) is Tensor:
        return value
    array = np.asarray(value)
    dtype = engine_type(array.dtype)
    if 0 in array.strides and array.size > 1:
        core = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if core.size < array.size:
            return node("expand", None, [constant(core)], array.shape, dtype)
    if array.nbytes <= _SMALL_BYTES:
        key: Any = array.dtype, array.shape, array.tobytes()
        array = array.copy()  # other graphs will share it, which never promised to keep this one
    else:
        key = array.dtype, array.shape, array.strides, array.__array_interface__["data"][0]
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Tensor("constant", array, (), array.shape, dtype)
    return found


@contextlib.contextmanager
def origin(name: str) -> Iterator[None]:
    """Tensors made inside the block bear this name in profiles and errors."""
    token = _origin.set(name)
    try:
        yield
    finally:
        _origin.reset(token)


def ancestors(
    results: Iterable[Tensor], stop: Callable[[Tensor], bool] | None = None
) -> list[Tensor]:
    """The results and all that they read, each after its arguments, not looking past `stop`."""
    seen: dict[Tensor, None] = {}
    pending = list(results)
    while pending:
        tensor = pending.pop()
        if tensor not in seen:
            seen[tensor] = None
            if stop is None or not stop(tensor):
                pending += tensor.args
    return sorted(seen, key=_serial)


def descendants(sources: Iterable[Tensor], tensors: Iterable[Tensor]) -> set[Tensor]:
    """The sources, and those of `tensors`, in the order of `ancestors`, that depend on them."""
    found = set(sources)
    for tensor in tensors:
        if not found.isdisjoint(tensor.args):
            found.add(tensor)
    return found


def with_args(tensor: Tensor, args: Sequence[Tensor]) -> Tensor:
    """The same primitive on other arguments of the same shapes."""
    if all(map(operator.is_, args, tensor.args)):
        return tensor
    made = node(tensor.kind, tensor.params, args, tensor.shape, tensor.dtype)
    made.origin = tensor.origin
    return made


def substitute(results: Sequence[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The results, computed with some tensors replaced by others of the same shapes."""
    new = dict(replacements)
    oldest = min((tensor.serial for tensor in new), default=math.inf)
    for tensor in ancestors(results, lambda tensor: tensor in new or tensor.serial < oldest):
        if tensor not in new:
            new[tensor] = with_args(tensor, [new.get(arg, arg) for arg in tensor.args])
    return [new[result] for result in results]
