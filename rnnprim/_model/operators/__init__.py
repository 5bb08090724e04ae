"""ONNX's operators, each a small function in NumPy's terms. table.py says how one is written."""

from . import (
    control,
    elementwise,
    indexing,
    products,
    quantized,
    quantized_extras,
    recurrent,
    reductions,
    sequences,
    shapes,
    windows,
)
from .table import OPERATORS

__all__ = [
    "OPERATORS",
    "control",
    "elementwise",
    "indexing",
    "products",
    "quantized",
    "quantized_extras",
    "recurrent",
    "reductions",
    "sequences",
    "shapes",
    "windows",
]
