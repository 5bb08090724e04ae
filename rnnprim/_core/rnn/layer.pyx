"""Turns the Python description of a layer into the structs that the time loops read."""

from rnnprim._core.base.kernels cimport (
    RP_GRU, RP_HARD_SIGMOID, RP_LBR_GRU, RP_LINEAR, RP_LOGISTIC, RP_LSTM, RP_RELU, RP_RNN, RP_TANH,
    rp_activation,
)
from rnnprim._core.product.matrix cimport Matrix

cdef dict CELLS = {
    "rnn": RP_RNN,
    "lstm": RP_LSTM,
    "vanilla_gru": RP_GRU,
    "vanilla_augru": RP_GRU,
    "lbr_gru": RP_LBR_GRU,
    "lbr_augru": RP_LBR_GRU,
}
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


cdef const rp_cell* cell_named(const rp_kernels* kernels, str name) except NULL:
    return kernels.cells[<int>CELLS[name]]
