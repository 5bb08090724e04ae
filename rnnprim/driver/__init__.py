"""A benchdnn-compatible driver, and the float64 reference that it checks against."""

from ._descriptor import Descriptor
from ._options import parse
from ._problem import Problem
from ._runner import main

__all__ = ["Descriptor", "Problem", "main", "parse"]
