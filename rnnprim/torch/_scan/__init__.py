"""`Scan` runs any cell over time: it traces one step, and hands the loop to the graph engine.

| File | Job |
|---|---|
| snapshot, cache | Tell whether a trace still holds, and keep the traces and plans |
| recorder, trace, rows | Record a step and its backward step, for any batch size |
| operators | State PyTorch's operators in the graph |
| body, plans | Choose what to store, and build the two loops |
| native, loop | Run a call in the engine, or in Python |
"""

from .module import Scan

__all__ = ["Scan"]
