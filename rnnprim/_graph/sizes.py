"""Sizes that are values of a plan, and not constants in it.

A `Size` has its value in the call that is being planned. Arithmetic on it gives another Size. A
comparison gives a plain bool, and records the *condition* under which it keeps that answer. `int`
pins it to its value, so code that knows nothing of sizes is slow and never wrong. tape.py turns all
of this into the few instructions that each call evaluates.

A size is kept as a sum of integer multiples of products of *atoms*, and equal sums are one object.
So most identities, such as that one stride continues another, need no condition.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Integer: TypeAlias = "int | Size"
Shape = tuple[Any, ...]  # of Integers
_Terms = dict[tuple[int, ...], int]  # a factor for each product of atoms; () has the constant

LARGEST = 2**63 - 1
_MOST_FACTORS = 32  # atoms of one product, which bounds the work of a chain of squares
_LEEWAY = 16  # choices that were tuned for an axis serve lengths within this factor of it


class Atom(NamedTuple):
    """What no sum of products can state."""

    operation: str  # "read", "sum", "floor_divide", "minimum" or "maximum"
    operands: tuple[Integer, ...]
    size: Size  # that has its value and bounds. For a sum, this is the sum


class Sizes:
    """All the sizes of one plan."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.reads: list[list[Size]] = []  # the values that each stage of a call starts from
        self.bounded: dict[Size, None] = {}  # those whose bounds are conditions
        self.excluded: dict[tuple[Size, int], None] = {}  # values that they must not have
        self.results: dict[tuple[Any, ...], Any] = {}  # quotients and extremes, by their operands
        self.untuned: list[Size] = []  # axes on whose length no choice has relied yet
        self._sums: dict[frozenset[tuple[tuple[int, ...], int]], Size] = {}
        self._open: dict[int, Size] = {}  # by their value

    def read(self, values: Sequence[int], is_axis: Sequence[bool] | None = None) -> list[Integer]:
        """Starts a stage. With `is_axis`, only those values may vary, and not to 0 or 1.

        Values that are equal now share a size. The plan for a call in which they differ serves both
        kinds of call.
        """
        self.reads.append([])
        found: list[Integer] = []
        for index, value in enumerate(values):
            size = self.atom("read", (), value, (-LARGEST - 1, LARGEST), len(self.reads) - 1)
            self.reads[-1].append(size)
            if is_axis is not None and not (is_axis[index] and size > 1):
                found.append(int(size))
            elif value in self._open and size == self._open[value]:
                found.append(self._open[value])
            else:
                found.append(size)
                if value > 1:
                    self._open[value] = size
                if is_axis is not None:
                    self.untuned.append(size)
        return found

    def atom(
        self, operation: str, operands: Shape, value: int, bounds: tuple[int, int], stage: int = 0
    ) -> Size:
        terms: _Terms = {(len(self.atoms),): 1}
        stage = max([stage, *(each.stage for each in operands if type(each) is Size)])
        size = self._sums[frozenset(terms.items())] = Size(self, terms, value, *bounds, stage)
        self.atoms.append(Atom(operation, operands, size))
        return size

    def sum(self, terms: _Terms) -> Any:
        if 0 in terms.values():
            terms = {atoms: factor for atoms, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        if (found := self._sums.get(key := frozenset(terms.items()))) is not None:
            return found
        value = low = high = stage = 0
        for atoms, factor in terms.items():
            least = most = product = 1
            for number in atoms:
                operation, _, each = self.atoms[number]
                if operation == "sum" and len(atoms) == 1:
                    return self.sum(terms | {atoms: 0}) + each * factor
                if least >= 0 and each.low >= 0:
                    least, most = least * each.low, most * each.high
                else:
                    ends = least * each.low, least * each.high, most * each.low, most * each.high
                    least, most = min(ends), max(ends)
                product, stage = product * each.value, each.stage if each.stage > stage else stage
            least, most = (least, most) if factor > 0 else (most, least)
            value, low, high = value + factor * product, low + factor * least, high + factor * most
        if low == high:
            return value
        if abs(value) > LARGEST or max(map(abs, terms.values())) > LARGEST:
            for atoms in terms:  # no register holds it, so it becomes a constant
                for number in atoms:
                    int(self.atoms[number].size)
            return value
        size = self._sums[key] = Size(self, terms, value, low, high, stage)
        return size


class Size:
    """An integer that each call computes anew. It hashes by identity."""

    __hash__ = object.__hash__
    __array_ufunc__: Callable[..., Any]  # beside an array it is a scalar tensor: see arithmetic.py

    def __init__(
        self, sizes: Sizes, terms: _Terms, value: int, low: int, high: int, stage: int
    ) -> None:
        self.sizes, self.terms, self.value, self.stage = sizes, terms, value, stage
        self.low, self.high = low, high  # in every call that meets the conditions so far
        self._sums: dict[Integer, Integer] = {}  # with others, as far as they were asked for
        self._products: dict[Integer, Integer] = {}
        self._core: tuple[int, Size, int] | None = None
        self._product: tuple[tuple[int, ...], int] | None = None

    def __repr__(self) -> str:
        return str(self.value)

    def __index__(self) -> int:
        self._keep_within(self.value, self.value)
        return self.value

    def __float__(self) -> float:
        return float(int(self))

    # Conditions

    def _as_multiple(self) -> tuple[int, Size, int]:
        """(scale, core, offset). All sizes that differ in the other two share the core's bounds."""
        if self._core is None:
            moving = {atoms: factor for atoms, factor in self.terms.items() if atoms}
            scale = _common_factor(moving)
            core = self.sizes.sum({atoms: factor // scale for atoms, factor in moving.items()})
            self._core = (
                (scale, core, self.terms.get((), 0)) if type(core) is Size else (1, self, 0)
            )
        return self._core

    def _keep_within(self, low: int, high: int) -> None:
        low, high = max(low, self.low), min(high, self.high)
        if (low, high) == (self.low, self.high):
            return
        scale, core, offset = self._as_multiple()
        first, last = (low - offset, high - offset) if scale > 0 else (offset - high, offset - low)
        first, last = -(-first // abs(scale)), last // abs(scale)
        if first > core.low or last < core.high:
            core.low, core.high = max(first, core.low), min(last, core.high)
            self.sizes.bounded[core] = None
        if core is not self:
            self.low, self.high = low, high

    def __ge__(self, other: Any) -> bool:
        if type(other) is not int:
            return _compared(operator.ge, self, other)
        if self.value >= other:
            if self.low < other:
                self._keep_within(other, self.high)
            return True
        if self.high >= other:
            self._keep_within(self.low, other - 1)
        return False

    def __gt__(self, other: Any) -> bool:
        return self >= other + 1 if type(other) is int else _compared(operator.gt, self, other)

    def __lt__(self, other: Any) -> bool:
        return not self >= other if type(other) is int else _compared(operator.lt, self, other)

    def __le__(self, other: Any) -> bool:
        return not self >= other + 1 if type(other) is int else _compared(operator.le, self, other)

    def __eq__(self, other: Any) -> bool:
        if type(other) is not int:
            return self is other or _compared(operator.eq, self, other)
        if other < self.low or other > self.high:
            return False
        if other == self.value:
            return int(self) == other
        if other in (0, 1) and self.value > 1:  # as a length, which is what most such sizes are
            return not self > other
        scale, core, offset = self._as_multiple()
        avoided, rest = divmod(other - offset, scale)
        if not rest and core.low <= avoided <= core.high:
            self.sizes.excluded[core, avoided] = None
        return False

    def __ne__(self, other: Any) -> bool:
        if type(other) is int and other < self.low:
            return True
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else not is_equal

    def __bool__(self) -> bool:
        return self != 0

    # Arithmetic

    def __add__(self, other: Any) -> Any:
        if type(other) is int:
            if not other:
                return self
        elif type(other) is not Size:
            return _beside(operator.add, self, other)
        if (found := self._sums.get(other)) is None:
            found = self._sums[other] = self._plus(other, 1)
        return found

    def _plus(self, other: Integer, sign: int) -> Any:
        terms = dict(self.terms)
        for atoms, factor in _terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) + sign * factor
        return self.sizes.sum(terms)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            if other in (0, 1):
                return self if other else 0
        elif type(other) is not Size:
            return _beside(operator.mul, self, other)
        if (found := self._products.get(other)) is None:
            found = self._products[other] = self._times(other)
        return found

    __radd__, __rmul__ = __add__, __mul__

    def _times(self, other: Integer) -> Any:
        if isinstance(other, int):
            return self.sizes.sum({atoms: factor * other for atoms, factor in self.terms.items()})
        (atoms, factor), (more, other_factor) = self._as_product(), other._as_product()
        if len(atoms) + len(more) > _MOST_FACTORS:
            return int(self) * int(other)
        return self.sizes.sum({tuple(sorted(atoms + more)): factor * other_factor})

    def _as_product(self) -> tuple[tuple[int, ...], int]:
        """Its one term. A sum becomes an atom, since multiplied out it might have very many."""
        if self._product is None:
            if len(self.terms) == 1:
                (self._product,) = self.terms.items()
            elif (scale := _common_factor(self.terms)) != 1:
                part = self.sizes.sum({a: f // scale for a, f in self.terms.items()})
                atoms, factor = ((), part) if isinstance(part, int) else part._as_product()
                self._product = atoms, factor * scale
            else:
                self._product = (len(self.sizes.atoms),), 1
                self.sizes.atoms.append(Atom("sum", (self,), self))
        return self._product

    def __floordiv__(self, other: Any) -> Any:
        if type(other) not in (int, Size):
            return _beside(operator.floordiv, self, other)
        return _floor_divide(self.sizes, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(self.sizes, other, self) if type(other) is int else other // int(self)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return largest(self, -self)

    def __sub__(self, other: Any) -> Any:
        if type(other) is Size:
            return 0 if other is self else self._plus(other, -1)
        return self + -other if type(other) is int else _beside(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other if isinstance(other, int | float | Size) else NotImplemented

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)


def _beside(function: Callable[[Any, Any], Any], size: Size, other: Any) -> Any:
    """An operator whose other operand is no plain int."""
    if isinstance(other, int | np.integer):
        return function(size, int(other))
    return function(int(size), other) if isinstance(other, float | np.floating) else NotImplemented


def _compared(function: Callable[[Any, Any], Any], size: Size, other: Any) -> bool:
    is_size = type(other) is Size
    answer: bool = function(size - other, 0) if is_size else _beside(function, size, other)
    return answer


def _terms_of(x: Integer) -> _Terms:
    return {(): x} if isinstance(x, int) else x.terms


def _common_factor(terms: _Terms) -> int:
    """With the sign that makes the first product's factor positive."""
    return math.gcd(*terms.values()) * (1 if terms[max(terms)] > 0 else -1)


def _exact_quotient(a: Integer, b: Size) -> Any:
    """None unless b is a factor of a, or of each of its terms."""
    divisors, divisor = b._as_product()
    for terms in _terms_of(a), *([dict([a._as_product()])] if isinstance(a, Size) else []):
        quotient: _Terms = {}
        for atoms, factor in terms.items():
            rest = list(atoms)
            for number in filter(rest.__contains__, divisors):
                rest.remove(number)
            if factor % divisor or len(rest) != len(atoms) - len(divisors):
                break
            quotient[tuple(rest)] = factor // divisor
        else:
            return b.sizes.sum(quotient)
    return None


def _floor_divide(sizes: Sizes, a: Integer, b: Integer) -> Any:
    if b <= 0:
        return -a // -b if b else present(a) // 0
    if (found := sizes.results.get(key := ("floor_divide", a, b))) is not None:
        return found
    whole: Integer = 0
    if isinstance(b, int):  # multiples of b come out
        terms = _terms_of(a)
        whole = sizes.sum({atoms: factor // b for atoms, factor in terms.items()})
        a = sizes.sum({atoms: factor % b for atoms, factor in terms.items()})
    elif (exact := _exact_quotient(a, b)) is not None:
        whole, a = exact, 0
    if (rest := sizes.results.get(("floor_divide", a, b))) is None:
        ends = [top // bottom for top in bounds(a) for bottom in bounds(b) if bottom > 0]
        ends += bounds(a) if bounds(b)[0] <= 0 else ()
        rest = min(ends)
        if rest < max(ends):
            rest = sizes.atom("floor_divide", (a, b), present(a) // present(b), (rest, max(ends)))
        sizes.results["floor_divide", a, b] = rest
    sizes.results[key] = whole + rest
    return sizes.results[key]


def _extreme(operation: str, pick: Callable[..., int], a: Integer, b: Integer) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return pick(a, b)
    for smaller, larger in (a, b), (b, a):
        if bounds(smaller)[1] <= bounds(larger)[0]:
            return larger if pick is max else smaller
    if all(type(each) is Size for each in (a, b)):
        low, high = bounds(a - b)
        if low >= 0 or high <= 0:
            return a if (low >= 0) == (pick is max) else b
    sizes = next(each.sizes for each in (a, b) if isinstance(each, Size))
    if (key := (operation, a, b)) not in sizes.results:
        low, high = map(pick, bounds(a), bounds(b))
        sizes.results[key] = sizes.atom(
            operation, (a, b), pick(present(a), present(b)), (low, high)
        )
    return sizes.results[key]


def largest(a: Integer, b: Integer) -> Any:
    """`max`, without a condition on which it is."""
    return _extreme("maximum", max, a, b)


def smallest(a: Integer, b: Integer) -> Any:
    return _extreme("minimum", min, a, b)


def bounds(x: Integer) -> tuple[int, int]:
    return (x.low, x.high) if isinstance(x, Size) else (x, x)


def present(x: Integer) -> int:
    """Its value in this call. Nothing may rely on it in another."""
    return x.value if isinstance(x, Size) else x


def roughly(x: Integer) -> int:
    """Its value in this call, for a choice that changes only the speed.

    The plan then serves axes within a factor of their present lengths.
    """
    if not isinstance(x, Size):
        return x
    while x.sizes.untuned:
        axis = x.sizes.untuned.pop()
        axis._keep_within(axis.value // _LEEWAY, axis.value * _LEEWAY)
    return x.value


def same(a: Integer, b: Integer) -> bool:
    """`==` for a shortcut that is free to miss. It holds only if it needs no new condition."""
    if a is b or (isinstance(a, int) and isinstance(b, int)):
        return a is b or a == b
    if present(a) != present(b):
        return False
    difference = a - b
    if isinstance(difference, int):
        return True
    core = difference._as_multiple()[1]
    return bool(core.low == core.high)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))


def divides(divisor: Integer, x: Integer) -> bool:
    """For a shortcut that is free to miss, like `same`."""
    return present(x) % present(divisor) == 0 and x % divisor == 0


def is_fixed(values: Sequence[Any]) -> bool:
    """Whether none of them is a Size."""
    return Size not in map(type, values)


def round_up(count: Integer, unit: int) -> Any:
    return (count + (unit - 1)) // unit * unit
