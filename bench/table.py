"""How every benchmark here prints: a row as soon as it is measured, and then a summary."""

from __future__ import annotations

import statistics
from collections.abc import Collection

_NAME_WIDTH, _NARROWEST = 28, 9


class Table:
    """Prints its heading when it is made. A column is a title and the format of its numbers."""

    def __init__(self, title: str, *columns: tuple[str, str]) -> None:
        self._columns = columns
        self.row(title, *(name for name, _ in columns))

    def row(self, name: str, *values: float | str | None, note: str = "") -> None:
        """Text is shown as it is, and None as a dash."""
        cells = [f"{name:{_NAME_WIDTH}}"]
        for (title, form), value in zip(self._columns, values, strict=True):
            text = "-" if value is None else value if isinstance(value, str) else f"{value:{form}}"
            cells.append(text.rjust(max(len(title), _NARROWEST)))
        print("  ".join([*cells, note]).rstrip(), flush=True)


def summary(ratios: Collection[float]) -> str:
    if not ratios:
        return "nothing to compare with"
    return f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}"
