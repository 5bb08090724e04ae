"""The table of operators. A function's signature is all that the reader knows about it.

Positional parameters are its inputs, and keywords are its attributes, whose annotations say which
values it takes. A parameter that can be both is `Given`. An input may be left out if it admits
None. Several outputs come as a list.

These keywords are not attributes, and are given to a function that asks for them:

    opset      the model's                 precision  of the node's products
    outputs    how many the node has       cache      a dict that lasts as long as the model
    scope      in which to run a body
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from ..._graph import Integer, Tensor, constant, sizes_of
from ..scope import Value

# The modules that define operators, the most used first.
FAMILIES = (
    *("shapes", "elementwise", "indexing", "products", "convolutions", "reductions", "control"),
    *("recurrent", "pools", "linear", "sequences", "quantized", "quantized_extras"),
    *("functions", "resizing", "signals", "fused", "attention"),
)
Ints = Sequence[int]
Given = Value | float | Ints | None  # an input that is an attribute in some opsets
Flag = Literal[0, 1]
ANY_NUMBER = sys.maxsize
_CONTEXT = {"opset", "outputs", "precision", "cache", "scope"}
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Check = Callable[[Mapping[str, Any]], object]


class Operator:
    """It has so many `inputs` and `outputs` at most. `since` is the first opset with this meaning,
    and `check` refuses combinations of attributes.

    A product starts in `precision`, if the input numbered `weights`, or the first, is a constant.
    `attributes` has those whose names would otherwise ask for the context.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        inputs: int = ANY_NUMBER,
        outputs: int = 1,
        since: int = 1,
        check: _Check | None = None,
        precision: str = "f32",
        weights: int = 1,
        attributes: Sequence[str] = (),
    ) -> None:
        self.precision, self.weights = precision, weights
        most, context = inputs, _CONTEXT.difference(attributes)
        self.function, self.most_outputs, self.since, self.check = function, outputs, since, check
        parameters = inspect.signature(function).parameters.values()
        given = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        keywords = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        has_rest = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.least_inputs = sum(p.kind == p.POSITIONAL_ONLY and p.default is p.empty for p in given)
        self.required = [  # the places of the inputs that cannot be left out
            place
            for place, p in enumerate(given[: self.least_inputs])
            if type(None) not in get_args(p.annotation)
        ]
        self.most_inputs = most if has_rest else min(len(given), most)
        self.is_variadic = has_rest and self.least_inputs == len(given)
        self.context = context.intersection(p.name for p in keywords)
        self.attributes = {p.name: p.annotation for p in keywords if p.name not in context}
        required = {p.name for p in keywords if p.kind == p.KEYWORD_ONLY and p.default is p.empty}
        self.needs = required - context


class _Table(Mapping[str, Operator]):
    """A model uses few operators, so a family is imported, and a signature read, on first need."""

    def __init__(self) -> None:
        self.definitions: dict[str, Callable[[], Operator]] = {}
        self._made: dict[str, Operator] = {}

    def _import_until(self, name: str | None) -> None:
        for family in FAMILIES:
            if name in self.definitions:
                return
            importlib.import_module(f".{family}", __package__)

    def __getitem__(self, name: str) -> Operator:
        if name not in self._made:
            self._import_until(name)
            self._made[name] = self.definitions[name]()
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        self._import_until(None)
        return iter(self.definitions)

    def __len__(self) -> int:
        self._import_until(None)
        return len(self.definitions)


OPERATORS = _Table()


def define(name: str = "", **settings: Any) -> Callable[[_Function], _Function]:
    """Makes a function the operator of this name, or of its own. The settings are `Operator`'s."""

    def register(function: _Function) -> _Function:
        make = functools.partial(Operator, function, **settings)
        OPERATORS.definitions[name or function.__name__] = make
        return function

    return register


def integers(value: Given, most: int = 64) -> list[Any]:
    """Sizes, axes or bounds, from an input or an attribute. Those that may vary are `Size`s."""
    if value is None:
        return []
    if type(value) is not Tensor:
        value = np.asarray(value, np.int64 if type(value) is list else None)
    if value.size > most:
        raise ValueError(f"it is given {value.size} integers where it takes {most} at most")
    if value.dtype.kind not in "biu":
        raise ValueError(f"it is given {value.dtype} where it takes integers")
    return sizes_of(value) if type(value) is Tensor else list(value.ravel().tolist())


def integer(value: Given) -> Any:
    (number,) = integers(value, 1)
    return number


def as_float(size: Integer) -> Tensor:
    """A scalar tensor. Unlike `float`, it does not pin an open axis."""
    return constant(size).astype(np.float32)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= (axis := int(axis)) < rank:
        raise ValueError(f"axis {axis} does not fit an array of {rank} axes")
    return axis % rank


def lowest(dtype: Any) -> Any:
    """The least finite number. A pool gives no less, as in ONNX Runtime."""
    return np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


def per_channel(vector: Value, rank: int) -> Value:
    """A vector, laid along axis 1 of an array of this rank."""
    return vector.reshape(-1, *[1] * (rank - 2))


total = functools.partial(functools.reduce, np.add)
