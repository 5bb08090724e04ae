"""PyTorch's operators, with their derivatives, on variables. PyTorch decomposes others into these.

Each takes the operator's own arguments, with variables for tensors and for scalars. The caller
gives the results their types. To those in `PROMOTING` it gives arguments of the result's type.
"""

from collections.abc import Callable
from typing import Any

from . import elementwise, indexing, layers, linalg, moves, reductions

_TABLES = elementwise, moves, indexing, reductions, layers, linalg
OPERATORS: dict[str, Callable[..., Any]] = {
    name: function
    for module in _TABLES
    for names, function in module.TABLE.items()
    for name in names.split()
}
PROMOTING = frozenset(
    [name for names in elementwise.ARITHMETIC for name in names.split()]
    + ["sum", "mean", "prod", "cumsum", "cumprod", "cat", "stack", "logsumexp"]
)
