"""What became of each session."""

from typing import NamedTuple


class SessionRow(NamedTuple):
    source: str  # the path, or the number of bytes
    engine: str  # of the latest call, or before any the one that was chosen
    reason: str | None  # why that is not rnnprim
    calls: int
    seconds: float  # in those calls


class Report(tuple[SessionRow, ...]):
    """It prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        width = max(map(len, ["source", *(row.source for row in self)]))
        lines = [f"{'source':{width}}  {'engine':11}  {'calls':>8}  {'seconds':>9}  reason"]
        lines += [
            f"{source:{width}}  {engine:11}  {calls:8}  {seconds:9.3f}  {reason or ''}".rstrip()
            for source, engine, reason, calls, seconds in self
        ]
        return "\n".join(lines)


class Tally:
    """A session's running row. It outlives the session, so it holds nothing large."""

    __slots__ = "calls", "reason", "seconds", "source"

    def __init__(self, source: str) -> None:
        self.source, self.calls, self.seconds = source, 0, 0.0
        self.reason: str | None = None
        _RECORDS.append(self)

    def add(self, reason: str | None, seconds: float) -> None:
        self.reason = reason
        self.calls += 1
        self.seconds += seconds

    def row(self) -> SessionRow:
        reason = self.reason
        engine = "onnxruntime" if reason else "rnnprim"
        return SessionRow(self.source, engine, reason, self.calls, self.seconds)


_RECORDS: list[Tally] = []


def report() -> Report:
    """A row for each session that this process has opened, in order, even if it is closed."""
    return Report(record.row() for record in _RECORDS)
