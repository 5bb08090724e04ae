"""`Scan` runs any cell over time: it traces one step, and hands the loop to the graph engine.

| File | Job |
|---|---|
| module, nests | Check a call, and choose how it runs |
| snapshot, variables, cache | Tell whether a trace still holds, and keep the traces and plans |
| recorder, lookout, trace, rows | Record a step and its backward step, for any batch size |
| functions, operators, moves | State PyTorch's functions and operators in the graph |
| body, plans | Choose what to store, and build the two loops |
| native, noise, loop | Run a call in the engine, or in Python |
| compiled, export | Show a call to `torch.compile` and to the exporters |
"""

from .module import Scan

__all__ = ["Scan"]
