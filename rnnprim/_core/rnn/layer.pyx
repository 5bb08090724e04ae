"""Turns the Python description of a layer into the structs that the time loops read."""

from types import SimpleNamespace

from rnnprim._core.base.kernels cimport (
    RP_HARD_SIGMOID, RP_LINEAR, RP_LOGISTIC, RP_RELU, RP_TANH, rp_activation,
)
from rnnprim._core.base.targets cimport Target
from rnnprim._core.product.matrix cimport Matrix

from rnnprim._core.base.targets import BUILT

cdef dict FUNCTIONS = {
    "logistic": RP_LOGISTIC,
    "tanh": RP_TANH,
    "relu": RP_RELU,
    "hard_sigmoid": RP_HARD_SIGMOID,
    "linear": RP_LINEAR,
}


cdef const rp_matrix* packed(Matrix matrix) noexcept:
    return NULL if matrix is None else &matrix.packed


cdef int read_matrices(tuple matrices, Matrices* to) except -1:
    """From (input, recurrent, late, projection), which the caller keeps alive."""
    input, recurrent, late, projection = matrices
    to.input, to.recurrent = packed(input), packed(recurrent)
    to.late, to.projection = packed(late), packed(projection)
    return 0


cdef int read_activations(list activations, bint standard, rp_activations* to) except -1:
    """From (function, slope) for each of four gates, then for the LSTM's c."""
    cdef rp_activation* activation
    cdef int index
    for index in range(5):
        activation = &to.gate[index] if index < 4 else &to.cell
        name, activation.slope = activations[index]
        activation.function = FUNCTIONS[name]
    to.standard = standard
    return 0


cdef dict describe_cells(const rp_kernels* kernels):
    """`logistic` tells where the cell has a logistic: for each of four gates, then for c."""
    cdef dict described = {}
    cdef const rp_cell* cell
    while kernels.cells[len(described)]:
        cell = kernels.cells[len(described)]
        logistic = [g < cell.gates and cell.usual.gate[g].function == RP_LOGISTIC for g in range(4)]
        described[cell.name.decode()] = SimpleNamespace(
            number=len(described), gates=cell.gates, late_gates=cell.late_gates,
            saved_gates=cell.saved_gates, peepholes=cell.peepholes, has_c=cell.has_c,
            projects=cell.projects, keeps_zh=cell.keeps_zh, reads_h=cell.reads_h,
            logistic=[*logistic, cell.has_c and cell.usual.cell.function == RP_LOGISTIC],
        )
    return described


CELLS = describe_cells((<Target>BUILT[0]).kernels)  # each rp_cell's data, by name


cdef const rp_cell* cell_named(const rp_kernels* kernels, str name) except NULL:
    return kernels.cells[<int>CELLS[name].number]
