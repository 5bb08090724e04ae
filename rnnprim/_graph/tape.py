"""Turns a plan's sizes and conditions into the instructions that a call evaluates."""

from __future__ import annotations

from .._core.graph.stage import INSTRUCTIONS
from .sizes import LARGEST, Integer, Size, Sizes


class SizeTape:
    """Each size gets a register, which the earliest stage that can computes."""

    def __init__(self, sizes: Sizes) -> None:
        self.registers: list[int] = []  # their first values, which are those of the constants
        # For each stage: operation, result and two operands; and a register with its two bounds.
        self.code: list[list[int]] = [[] for _ in sizes.reads]
        self.conditions: list[list[int]] = [[] for _ in sizes.reads]
        self.first_reads: list[int] = []  # where each stage's values go
        self._constants: dict[int, int] = {}
        self._sums: dict[Size, int] = {}
        self._results: dict[tuple[str, int, int], int] = {}
        self._stages: list[int] = []
        for stage, reads in enumerate(sizes.reads):
            self.first_reads.append(len(self.registers))
            self._sums |= {size: self._new(0, stage) for size in reads}
        self._atoms: list[int] = []
        for operation, operands, size in sizes.atoms:
            if len(operands) == 2:
                self._sums[size] = self._emit(operation, *map(self.register, operands))
            self._atoms.append(self.register(size))
        for size in sizes.bounded:
            self._require(self.register(size), max(size.low, -LARGEST - 1), min(size.high, LARGEST))
        for size, value in sizes.excluded:
            if size.low <= value <= size.high and abs(value) <= LARGEST:
                self._require(self._emit("equal", self.register(size), self.register(value)), 0, 0)

    def register(self, x: Integer) -> int:
        if isinstance(x, int):
            if x not in self._constants:
                self._constants[x] = self._new(x, 0)
            return self._constants[x]
        if x not in self._sums:
            total = None
            for atoms, factor in sorted(x.terms.items(), reverse=True):
                factors = [self._atoms[number] for number in atoms]
                term, *others = (
                    factors if factor == 1 and atoms else [*factors, self.register(factor)]
                )
                for other in others:
                    term = self._emit("multiply", term, other)
                total = term if total is None else self._emit("add", total, term)
            assert total is not None
            self._sums[x] = total
        return self._sums[x]

    def _new(self, value: int, stage: int) -> int:
        self.registers.append(value)
        self._stages.append(stage)
        return len(self.registers) - 1

    def _emit(self, operation: str, a: int, b: int) -> int:
        if (key := (operation, a, b)) not in self._results:
            stage = max(self._stages[a], self._stages[b])
            self._results[key] = result = self._new(0, stage)
            self.code[stage] += INSTRUCTIONS[operation], result, a, b
        return self._results[key]

    def _require(self, register: int, low: int, high: int) -> None:
        self.conditions[self._stages[register]] += register, low, high
