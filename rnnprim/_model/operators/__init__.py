"""ONNX's operators, each a small function in NumPy's terms.

table.py says how one is written, and lists the modules that hold them in `FAMILIES`.
"""

from .table import OPERATORS

__all__ = ["OPERATORS"]
