"""When a small layer runs with its rows in the lanes, by the loop of gemm/turned.h."""

from rnnprim._core.base.kernels cimport RP_DOT_F32, RP_PANEL, rp_round_up, rp_turned_stride
from rnnprim._core.rnn.layer cimport Layer, Stack

cdef enum:
    TURNED_UNITS = 64  # wider layers lose little to padding, and their transposes leave L1
    TURNED_INPUTS = 128
    TURNED_STEPS = 8  # of a chunk, to repay turning the weights and the state
    # What a vector costs, in multiply-adds of vectors: to turn it, to take it through a gate, to
    # load and store it as a sum, and to copy it as a weight.
    TURN_COST = 5
    GATE_COST = 14
    SUM_COST = 3
    COPY_COST = 4


cdef inline bint may_turn(const Stack* stack, Py_ssize_t rows) noexcept nogil:
    return (stack.hidden <= TURNED_UNITS and stack.widest <= TURNED_INPUTS and not stack.narrows
            and rows >= stack.kernels.granule)


cdef inline Py_ssize_t turned_floats(const Stack* stack, Py_ssize_t rows) noexcept nogil:
    """The weights; x and h; c; z and zh."""
    cdef Py_ssize_t depth = 2 + stack.widest + stack.hidden, gates = stack.cell.gates * stack.hidden
    return (depth * rp_turned_stride(gates)
            + (depth + stack.hidden + 2 * gates) * rp_round_up(rows, RP_PANEL))


cdef inline bint gains_by_turning(const Stack* stack, const Layer* layer, Py_ssize_t rows,
                                  Py_ssize_t steps, Py_ssize_t runs) noexcept nogil:
    """For a chunk with so many rows in each step, in so many runs of like steps."""
    if not layer.is_plain or layer.weights.input.precision != RP_DOT_F32 or layer.block:
        return False
    cdef Py_ssize_t granule = stack.kernels.granule, gates = layer.cell.gates
    cdef Py_ssize_t depth = layer.inputs + layer.hidden, width = layer.gate_stride
    cdef Py_ssize_t sums = gates * layer.hidden * (depth + 2 + GATE_COST + SUM_COST // 2)
    cdef Py_ssize_t turns = steps * (rp_round_up(layer.inputs, granule) + width) + 3 * runs * width
    cdef Py_ssize_t turned = (rp_round_up(rows, granule) * (steps * sums + TURN_COST * turns)
                              + COPY_COST * depth * gates * width)
    return turned < steps * rows * gates * width * (depth + GATE_COST + 2 * SUM_COST)
