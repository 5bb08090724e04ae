"""A small tensor graph, which runs as one list of native steps.

A reader states its model as a Python function of arrays, in NumPy's own functions (arithmetic.py
and indexing.pyx have the list) and the few below. `Function` calls it with tensors in place of the
arrays, once for each set of shapes, and keeps the plan. Whatever reads no tensor is plain NumPy, so
shape arithmetic folds away by itself. docs/graph-engine.md has the passes.
"""

from .arithmetic import erf, logistic, matmul
from .function import Function, UnknownError, known
from .loops import loop
from .primitives import checked, depthwise, full, recurrent, scatter
from .rewrite import sealed, simplify
from .tensor import (
    MAX_INTEGER,
    Tensor,
    Value,
    ancestors,
    constant,
    descendants,
    origin,
    placeholder,
    substitute,
)

__all__ = [
    "MAX_INTEGER",
    "Function",
    "Tensor",
    "UnknownError",
    "Value",
    "ancestors",
    "checked",
    "constant",
    "depthwise",
    "descendants",
    "erf",
    "full",
    "known",
    "logistic",
    "loop",
    "matmul",
    "origin",
    "placeholder",
    "recurrent",
    "scatter",
    "sealed",
    "simplify",
    "substitute",
]
