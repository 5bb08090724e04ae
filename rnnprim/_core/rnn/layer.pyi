from types import SimpleNamespace

CELLS: dict[str, SimpleNamespace]
