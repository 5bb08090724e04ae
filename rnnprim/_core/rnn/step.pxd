from rnnprim._core.base.kernels cimport (
    RP_DOT_INT8, RP_PANEL, divide_up, operand_of, rp_gemm, rp_matrix, rp_operand, rp_rows, rp_step,
    rp_view,
)
from rnnprim._core.rnn.layer cimport Layer, Stack, bytes_of
from rnnprim._core.base.team cimport barrier


cdef enum:
    # Recurrent weights of this size, twice a common L2 cache, are cut along their diagonal.
    CUT_BYTES = 2 << 20
    # Units of a block of them, and twice as many with one gate: a diagonal block must stay in L2.
    BLOCK_UNITS = 128


# One thread's view of a scan.
cdef struct Worker:
    const Stack* stack
    int member, size  # of the team
    rp_rows middle  # the operand of a cell's second product
    rp_operand narrowed_x, narrowed_h  # this member's own
    bint last_first  # flips at each step, to start on the weights that are still in cache


cdef inline void meet(const Worker* w) noexcept nogil:
    if w.size > 1:
        barrier()


cdef inline Py_ssize_t share(const Worker* w, Py_ssize_t width, int member) noexcept nogil:
    """Where this member's part of `width` padded units starts."""
    if member == 0 or member == w.size:
        return width if member else 0
    return min(width, <unsigned>(divide_up(width, RP_PANEL) * member) // w.size * RP_PANEL)


cdef inline Py_ssize_t block_of(const Stack* stack, const Layer* layer) noexcept nogil:
    """The units in each block of recurrent weights that are cut along their diagonal, else 0.

    The sum of a unit in such a block is one chain over h up to the block's end, plus another over
    the rest. That order holds on every path, and lets `leap` take two steps for one reading.
    """
    if (bytes_of(layer.weights.recurrent) < CUT_BYTES or layer.precision == RP_DOT_INT8
            or layer.weights.late or layer.weights.projection or stack.state_size != stack.hidden):
        return 0
    return BLOCK_UNITS * (2 if stack.cell.gates == 1 else 1)


cdef inline void set_product(rp_gemm* g, const Worker* w, rp_rows c, rp_rows start, rp_view a,
                             const rp_matrix* b, rp_operand narrowed) noexcept nogil:
    """Describes c = start + a · b."""
    g.a = operand_of(w.stack.kernels, narrowed, a, b.precision, w.stack.fixed)
    g.b, g.start, g.c, g.rows, g.first, g.last = b, start, c, a.rows, 0, b.columns
    g.add, g.integer, g.offsets, g.last_first = False, False, w.stack.fixed != NULL, w.last_first
    g.head = g.tail = g.a_step = 0


cdef void multiply(const Worker* w, rp_gemm* g, Py_ssize_t gates) noexcept nogil
cdef void run_step(Worker* w, const Layer* layer, rp_step* step, rp_gemm* input) noexcept nogil
