"""Matrix products."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._graph import constant, matmul
from ..._graph.views import broadcast
from ..scope import Value
from .table import Flag, define


@define()
def MatMul(a: Value, b: Value, /, *, precision: str) -> Value:
    return matmul(a, b, precision)


@define(since=7)
def Gemm(
    a: Value,
    b: Value,
    c: Value = None,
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
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        np.broadcast_to(constant(c), y.shape)  # raises unless c fits
        y = y + (c if beta == 1 else c * beta)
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
        result = "." * ("." in left) + "".join(once)
    is_plain = all(re.fullmatch("[a-zA-Z.]*", t) and len({*t}) == len(t) for t in [*terms, result])
    if len(terms) > 2 or not is_plain or not {*result} <= {*left, "."}:
        raise ValueError(f"equation={equation!r} has a diagonal, a stray letter or three operands")
    return terms, result


@define(check=_terms)
def Einsum(a: Value, b: Value = None, /, *, equation: str, precision: str) -> Value:
    terms, result = _terms({"equation": equation})
    operands = [constant(x) for x in (a, b) if x is not None]
    spare = [x.ndim - len(term) + 1 for x, term in zip(operands, terms, strict=True)]
    most = max((n for n, term in zip(spare, terms, strict=True) if "." in term), default=0)
    digits = "0123456789!#$%&*"[:most]  # letters for the axes of an ellipsis
    terms = [term.replace(".", digits[most - n :]) for n, term in zip(spare, terms, strict=True)]
    result = result.replace(".", digits)

    def arranged(x: Value, term: str, *groups: str) -> Value:
        """x with its axes in these groups, and summed over the others."""
        kept = [term.index(letter) for group in groups for letter in group]
        others = [axis for axis in range(len(term)) if axis not in kept]
        return np.sum(x.transpose(kept + others), tuple(range(len(kept), len(term))))

    if b is None:
        return arranged(operands[0], terms[0], result)
    left, right = terms
    batch = "".join(letter for letter in result if letter in left and letter in right)
    rows, columns = ("".join(c for c in t if c in result and c not in batch) for t in terms)
    depth = "".join(letter for letter in left if letter in right and letter not in result)
    a = arranged(operands[0], left, batch, rows, depth)
    b = arranged(operands[1], right, batch, depth, columns)
    n, depths = (
        len(batch),
        broadcast(a.shape[a.ndim - len(depth) :], b.shape[len(batch) :][: len(depth)]),
    )
    a = np.broadcast_to(a, (*a.shape[: n + len(rows)], *depths))
    b = np.broadcast_to(b, (*b.shape[:n], *depths, *b.shape[n + len(depth) :]))
    tall, wide = a.shape[n : n + len(rows)], b.shape[n + len(depth) :]
    a = a.reshape(*a.shape[:n], math.prod(tall), math.prod(a.shape[n + len(rows) :]))
    b = b.reshape(*b.shape[:n], math.prod(b.shape[n : n + len(depth)]), math.prod(wide))
    y = matmul(a, b, precision)
    return arranged(y.reshape((*y.shape[:n], *tall, *wide)), batch + rows + columns, result)
