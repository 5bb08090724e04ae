"""`scan` runs any step over time: it records the first steps, and hands the loop to the engine.

| Files | NativeJob |
|---|---|
| function, module, cells, arguments | The two ways in, and their arguments |
| running, learning, reports | Choose how a call runs, and tell the user |
| known, frozen | Know a step again without recording it |
| loop, masks, nests | The Python loop |
| probe, matching | Take real steps until one stands for all, and match the earlier ones with it |
| recorder, catalog, drawing, functions, step | Record a step's operators |
| effects, purity, locations | Watch what else its Python does |
| interpreter, fed, variables, operators/ | State a record in the graph, with its derivatives |
| body, storing, plans, backward | Build the two native loops |
| launch, native, noise, replay | NativeRun them, or the record in PyTorch for a second derivative |
| compiled, export | Show a call to `torch.compile` and to the exporters |
"""

from .function import scan
from .module import Scan

__all__ = ["Scan", "scan"]
