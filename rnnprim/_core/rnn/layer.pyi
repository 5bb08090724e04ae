class _CellForm:
    gates: int
    late_gates: int
    saved_gates: int
    peepholes: int
    has_c: bool
    projects: bool
    keeps_zh: bool
    reads_h: bool
    logistic: list[bool]

CELLS: dict[str, _CellForm]
