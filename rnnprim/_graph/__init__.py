"""A small tensor graph, which runs as one list of native steps.

A reader states its model as a Python function of arrays, in NumPy's own functions (arithmetic.py
and indexing.py have the list) and the few below. `Function` calls it with tensors in place of the
arrays, and keeps the plan. An axis that may vary is a `Size`, so one plan serves many shapes.
Whatever reads no tensor is plain NumPy, and folds away. docs/architecture.md has the passes.
"""

from .arithmetic import erf, first_true, integer_power, logistic, matmul, truncate_divide
from .attention import linear_attention
from .branches import branch
from .convolutions import Filtering, Taps, convolution, depthwise, follows_convolution, pool
from .counting import FOR_EVER, steps_until_false
from .function import Function
from .indexing import positions
from .loops import loop
from .primitives import arange, as_half, checked, full, multiply_add, recurrent, scatter
from .rewrite import sealed, simplify
from .shapes import from_sizes, known, nonzero, sizes_of, uniform
from .sizes import Integer, Size, is_fixed, largest, present, roughly, smallest
from .tensor import (
    Tensor,
    Value,
    ancestors,
    constant,
    descendants,
    listed,
    origin,
    placeholder,
    substitute,
)
from .tracing import UnknownError, call

__all__ = [
    "FOR_EVER",
    "Filtering",
    "Function",
    "Integer",
    "Size",
    "Taps",
    "Tensor",
    "UnknownError",
    "Value",
    "ancestors",
    "arange",
    "as_half",
    "branch",
    "call",
    "checked",
    "constant",
    "convolution",
    "depthwise",
    "descendants",
    "erf",
    "first_true",
    "follows_convolution",
    "from_sizes",
    "full",
    "integer_power",
    "is_fixed",
    "known",
    "largest",
    "linear_attention",
    "listed",
    "logistic",
    "loop",
    "matmul",
    "multiply_add",
    "nonzero",
    "origin",
    "placeholder",
    "pool",
    "positions",
    "present",
    "recurrent",
    "roughly",
    "scatter",
    "sealed",
    "simplify",
    "sizes_of",
    "smallest",
    "steps_until_false",
    "substitute",
    "truncate_divide",
    "uniform",
]
