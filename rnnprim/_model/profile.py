"""Where the time of a call goes."""

from __future__ import annotations

from typing import NamedTuple

_NAMES_WIDTH = 100  # characters of a row's node names that are printed


class Row(NamedTuple):
    step: str
    nodes: tuple[str, ...]
    seconds: float
    share: float  # of the sum of all rows


class Profile(tuple[Row, ...]):
    """A row for each native step, in the order in which they run. It prints as a table."""

    __slots__ = ()

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self)

    def __repr__(self) -> str:
        width = max([4, *(len(row.step) for row in self)])
        lines = [f"{'share':>6} {'microseconds':>12}  {'step':{width}}  nodes"]
        for step, nodes, seconds, share in self:
            names = ", ".join(nodes)
            names = names if len(names) <= _NAMES_WIDTH else f"{names[: _NAMES_WIDTH - 3]}..."
            lines.append(f"{share:6.1%} {seconds * 1e6:12.1f}  {step:{width}}  {names}".rstrip())
        return "\n".join([*lines, f"{'':6} {self.seconds * 1e6:12.1f}  {len(self)} steps"])
