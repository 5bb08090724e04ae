from rnnprim._core.base.kernels cimport (
    RP_PREFETCHES, RP_PANEL, divide_up, operand_of, rp_prefetch, rp_gemm, rp_matrix, rp_offset,
    rp_operand, rp_rows, rp_step, rp_tiling, rp_view,
)
from rnnprim._core.base.team cimport Task, share_out
from rnnprim._core.rnn.layer cimport Layer, Stack


cdef enum Tiling:  # SECOND is for late gates, a projection, or two steps of a leap at once
    INPUT, RECURRENT, SECOND, TILINGS


# The step in hand. The members of a team each take a share of its units, and only read this.
cdef struct Stepper:
    const Stack* stack
    const Layer* layer
    int members
    bint retraces  # the only step forms the input product too, for the next call to retrace
    bint last_first  # flips at each step, to start on the weights that are still in cache
    rp_view x  # the layer's input, for the whole chunk
    rp_rows middle  # the operand of a cell's second product
    rp_operand narrowed  # each member's rows of x, and then of h
    Py_ssize_t room  # rows of that for each member
    rp_step step
    rp_prefetch prefetches[RP_PREFETCHES]
    rp_tiling tilings[<int>TILINGS]  # of the products that one thread forms at every step


cdef inline void run_phase(Task phase, void* context, int members) noexcept nogil:
    """Runs the phase for each member's share, and returns when all are done."""
    if members == 1:
        phase(context, 0, 0)
    else:
        share_out(phase, context, members, members)


cdef inline Py_ssize_t share(const Stepper* s, Py_ssize_t width, Py_ssize_t member) noexcept nogil:
    """Where this member's part of `width` padded units starts."""
    if member == 0 or member == s.members:
        return width if member else 0
    return min(width, <unsigned>(divide_up(width, RP_PANEL) * member) // s.members * RP_PANEL)


cdef inline void set_product(rp_gemm* g, const Stepper* s, Py_ssize_t member, rp_rows c,
                             rp_rows start, rp_view a, const rp_matrix* b) noexcept nogil:
    """Describes c = start + a · b."""
    cdef Py_ssize_t row = member * s.room + (0 if b == s.layer.weights.input else s.x.rows)
    g.a = s.narrowed
    if s.room:
        g.a.rows, g.a.terms = rp_offset(g.a.rows, row, 0), g.a.terms + row
    g.a.coarse = s.layer.leaps_alone and b == s.layer.weights.recurrent
    g.a = operand_of(s.stack.kernels, g.a, a, b.precision, s.stack.fixed)
    g.b, g.start, g.c, g.rows, g.first, g.last = b, start, c, a.rows, 0, b.columns
    g.add, g.integer, g.offsets, g.last_first = False, False, s.stack.fixed != NULL, s.last_first
    g.gates = g.head = g.tail = g.a_step = 0
    g.prefetches = <rp_prefetch*>&s.prefetches[0] if s.members == 1 and a.rows > 1 else NULL


cdef inline void run_product(const Stepper* s, const rp_gemm* g, Tiling tiling) noexcept nogil:
    if s.members == 1:
        s.stack.kernels.gemm_again(g, <rp_tiling*>&s.tilings[<int>tiling])
    else:
        s.stack.kernels.gemm(g)


cdef inline void multiply_units(const Stepper* s, rp_gemm* g, Py_ssize_t first, Py_ssize_t last,
                                Tiling tiling) noexcept nogil:
    """The product for these units of each gate. One tile can hold a single panel of them all."""
    cdef Py_ssize_t gates = s.layer.cell.gates, width = s.layer.gate_stride, visit, gate
    if s.layer.block == RP_PANEL and g.b != s.layer.weights.input:
        g.first, g.last, g.gates, g.gate_stride = first, last, gates, width
        run_product(s, g, tiling)
        return
    for visit in range(gates):
        gate = gates - 1 - visit if g.last_first else visit
        g.first, g.last = gate * width + first, gate * width + last
        run_product(s, g, tiling)


cdef void multiply_input(void* stepper, Py_ssize_t member, int worker) noexcept nogil
cdef void run_step(Stepper* s) noexcept nogil
