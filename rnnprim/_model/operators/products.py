"""Matrix products."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._graph import constant, matmul
from ..._graph.views import broadcast
from ..scope import Value
from .table import Flag, define

_MOST_OPERANDS = 16  # of an Einsum


@define()
def MatMul(a: Value, b: Value, /, *, precision: str) -> Value:
    return matmul(a, b, precision)


def _scaled(x: Value, factor: float) -> Value:
    """Integers stay exact if the factor is whole."""
    is_exact = x.dtype.kind != "f" and factor.is_integer() and abs(factor) < 2**63
    return x if factor == 1 else constant(x) * (int(factor) if is_exact else factor)


@define(since=7)
def Gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    precision: str,
) -> Value:
    if not a.ndim or b.ndim != 2:
        raise ValueError(f"it multiplies matrices, not shapes {a.shape} and {b.shape}")
    a = a.swapaxes(-1, -2) if transA and a.ndim > 1 else a
    y = matmul(a, constant(b).T if transB else b, precision)
    y = _scaled(y, alpha)
    if c is not None and beta:
        np.broadcast_to(constant(c), y.shape)  # raises unless c fits
        y = y + _scaled(c, beta)
    return y.astype(a.dtype)


def _terms(attributes: Mapping[str, Any]) -> tuple[list[str], str]:
    """The letters of an equation's operands, and of its result. "." stands for an ellipsis."""
    equation = attributes["equation"]
    left, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if not arrow:
        once = sorted(
            letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1
        )
        result = ("." if "." in left else "") + "".join(once)
    is_plain = all(re.fullmatch(r"[a-zA-Z]*\.?[a-zA-Z]*", term) for term in [*terms, result])
    if not is_plain or len({*result}) < len(result) or not {*result} <= {*left, "."}:
        raise ValueError(f"equation={equation!r} has a stray letter")
    return terms, result


class _Operand(NamedTuple):
    """An array with a letter for each axis."""

    x: Value
    term: str

    def diagonal(self) -> "_Operand":
        """With one axis for each letter that it repeats."""
        x, term = self
        if x.ndim != len(term):
            raise ValueError(f"an array of shape {x.shape} does not have {len(term)} axes")
        while letter := next((each for each in term if term.count(each) > 1), ""):
            x = np.moveaxis(x, (term.index(letter), term.rindex(letter)), (-2, -1))
            *lead, rows, columns = x.shape
            if rows != columns:
                raise ValueError(f"{letter!r} stands for axes of {rows} and of {columns}")
            x = x.reshape(*lead, rows * rows)[..., :: rows + 1]
            term = "".join(term.replace(letter, "", 1).rsplit(letter, 1)) + letter
        return _Operand(x, term)

    def arranged(self, letters: str) -> Value:
        """With these axes, and summed over the others."""
        kept = [*map(self.term.index, letters)]
        others = [axis for axis in range(self.x.ndim) if axis not in kept]
        return np.sum(self.x.transpose(kept + others), tuple(range(len(kept), self.x.ndim)))


def _contract(left: _Operand, right: _Operand, wanted: str, precision: str) -> _Operand:
    """One matrix product, which sums over the letters that are not wanted."""
    batch = "".join(c for c in dict.fromkeys(wanted) if c in left.term and c in right.term)
    rows = "".join(c for c in left.term if c in wanted and c not in batch)
    columns = "".join(c for c in right.term if c in wanted and c not in batch)
    depth = "".join(c for c in left.term if c in right.term and c not in wanted)
    a, b, n = (
        left.arranged(batch + rows + depth),
        right.arranged(batch + depth + columns),
        len(batch),
    )
    tall, wide = a.shape[n : n + len(rows)], b.shape[n + len(depth) :]
    deep = broadcast(a.shape[n + len(rows) :], b.shape[n : n + len(depth)])
    a = np.broadcast_to(a, (*a.shape[:n], *tall, *deep))
    b = np.broadcast_to(b, (*b.shape[:n], *deep, *wide))
    a = a.reshape(*a.shape[:n], math.prod(tall), math.prod(deep))
    b = b.reshape(*b.shape[:n], math.prod(deep), math.prod(wide))
    y = matmul(a, b, precision)
    return _Operand(y.reshape((*y.shape[:n], *tall, *wide)), batch + rows + columns)


@define(inputs=_MOST_OPERANDS, check=_terms)
def Einsum(first: Value, /, *rest: Value, equation: str, precision: str) -> Value:
    """The operands are multiplied from left to right."""
    terms, result = _terms({"equation": equation})
    arrays = [*map(constant, (first, *rest))]
    spare = [x.ndim - len(term) + 1 for x, term in zip(arrays, terms, strict=True)]
    most = max((n for n, term in zip(spare, terms, strict=True) if "." in term), default=0)
    digits = "0123456789!#$%&*"[:most]  # letters for the axes of an ellipsis
    terms = [term.replace(".", digits[most - n :]) for n, term in zip(spare, terms, strict=True)]
    result = result.replace(".", digits)
    made, *others = (_Operand(*pair).diagonal() for pair in zip(arrays, terms, strict=True))
    for done, other in enumerate(others, 2):
        made = _contract(made, other, result + "".join(terms[done:]), precision)
    return made.arranged(result)
