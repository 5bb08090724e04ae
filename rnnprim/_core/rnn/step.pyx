"""One forward step of one layer, in a phase for each product that needs all of its operand."""

from rnnprim._core.base.kernels cimport rows_at, rp_view_of
from rnnprim._core.rnn.layer cimport Matrices


cdef inline Tiling tiling_of(const Stepper* s, const rp_gemm* g) noexcept nogil:
    cdef const Matrices* weights = &s.layer.weights
    return RECURRENT if g.b == weights.recurrent else INPUT if g.b == weights.input else SECOND


cdef void multiply_gate(const Stepper* s, Py_ssize_t member, rp_gemm* g, Py_ssize_t gate,
                        Py_ssize_t width) noexcept nogil:
    """The product for this member's units of one gate."""
    g.first = gate * width + share(s, width, member)
    g.last = gate * width + share(s, width, member + 1)
    run_product(s, g, tiling_of(s, g))


cdef void multiply_cut(const Stepper* s, Py_ssize_t member, rp_gemm* g,
                       rp_gemm* input) noexcept nogil:
    """The product for this member's units, by weights that are cut as leap.pyx tells.

    The product of `input`, unless that is NULL, goes first, a few panels at a time.
    """
    cdef Py_ssize_t width = s.layer.gate_stride, block = s.layer.block
    cdef Py_ssize_t first = share(s, width, member), last = share(s, width, member + 1)
    cdef Py_ssize_t low = first // block, high = divide_up(last, block), visit, end
    cdef Py_ssize_t piece = max(block, 8 * RP_PANEL), top = -1
    for visit in range(high - low):
        end = block * (high - visit if s.last_first else low + visit + 1)
        if input and top != (end - 1) & -piece:
            top = (end - 1) & -piece
            multiply_units(s, input, max(first, top), min(last, top + piece), INPUT)
        g.head, g.tail, g.add = 0, max(0, g.b.depth - end), False
        multiply_units(s, g, max(first, end - block), min(last, end), RECURRENT)
        if g.tail:
            g.head, g.tail, g.add = end, 0, True
            multiply_units(s, g, max(first, end - block), min(last, end), RECURRENT)


cdef inline void multiply(const Stepper* s, Py_ssize_t member, rp_gemm* g,
                          Py_ssize_t gates) noexcept nogil:
    """The product for this member's units of each gate."""
    cdef Py_ssize_t visit
    if s.members == 1:
        run_product(s, g, tiling_of(s, g))
        return
    for visit in range(gates):
        multiply_gate(s, member, g, gates - 1 - visit if s.last_first else visit,
                      s.layer.gate_stride if gates > 1 else g.b.columns)


cdef inline void set_input_product(rp_gemm* g, const Stepper* s, Py_ssize_t member) noexcept nogil:
    set_product(g, s, member, s.step.z, rows_at(s.layer.bias, 0), s.x, s.layer.weights.input)


cdef void multiply_input(void* stepper, Py_ssize_t member, int worker) noexcept nogil:
    """z = bias + x · W, for a whole chunk."""
    cdef const Stepper* s = <Stepper*>stepper
    cdef rp_gemm g
    set_input_product(&g, s, member)
    multiply(s, member, &g, s.layer.cell.gates)


cdef void requantize(const Stepper* s, Py_ssize_t member, Py_ssize_t width) noexcept nogil:
    """Static int8 carries h in 8 bits."""
    cdef Py_ssize_t first = share(s, width, member)
    cdef rp_view own = rp_view_of(rp_offset(s.step.out, 0, first), s.step.rows,
                                  share(s, width, member + 1) - first)
    s.stack.kernels.requantize(&own, s.stack.fixed)


cdef void first_phase(void* stepper, Py_ssize_t member, int worker) noexcept nogil:
    """The recurrent product and the first stage. If the step retraces, x goes gate by gate too."""
    cdef const Stepper* s = <Stepper*>stepper
    cdef const Layer* layer = s.layer
    cdef Py_ssize_t gates = layer.cell.gates, early = gates - layer.cell.late_gates
    cdef Py_ssize_t width = layer.gate_stride, visit, gate
    cdef rp_rows sums = s.step.z, start = s.step.z
    cdef rp_gemm g, input
    if layer.cell.keeps_zh:
        sums, start = s.step.zh, rows_at(layer.bias + gates * width, 0)
    set_product(&g, s, member, sums, start, rp_view_of(s.step.h, s.step.rows, layer.state_size),
                layer.weights.recurrent)
    if s.retraces:
        set_input_product(&input, s, member)
    if layer.block:
        multiply_cut(s, member, &g, &input if s.retraces else NULL)
    elif s.retraces:
        for visit in range(gates):
            gate = gates - 1 - visit if s.last_first else visit
            multiply_gate(s, member, &input, gate, width)
            if gate < early:
                multiply_gate(s, member, &g, gate, width)
    else:
        multiply(s, member, &g, early)
    layer.cell.forward[0](&s.step, share(s, width, member), share(s, width, member + 1))
    if s.stack.fixed and s.step.out.data != s.middle.data:
        requantize(s, member, width)


cdef void second_phase(void* stepper, Py_ssize_t member, int worker) noexcept nogil:
    """The product of the late gates and the second stage, or the projection."""
    cdef const Stepper* s = <Stepper*>stepper
    cdef const Layer* layer = s.layer
    cdef Py_ssize_t width = layer.gate_stride
    cdef rp_view middle = rp_view_of(s.middle, s.step.rows, layer.hidden)
    cdef rp_rows sums = rp_offset(s.step.z, 0, (layer.cell.gates - layer.cell.late_gates) * width)
    cdef rp_gemm g
    if layer.weights.late:
        set_product(&g, s, member, sums, sums, middle, layer.weights.late)
        multiply(s, member, &g, layer.cell.late_gates)
        layer.cell.forward[1](&s.step, share(s, width, member), share(s, width, member + 1))
    else:
        set_product(&g, s, member, s.step.out, rows_at(NULL, 0), middle, layer.weights.projection)
        multiply(s, member, &g, 1)
        width = layer.weights.projection.columns
    if s.stack.fixed:
        requantize(s, member, width)


cdef void run_step(Stepper* s) noexcept nogil:
    """From step.h, and the input product in step.z, to the new h in step.out."""
    cdef rp_rows out = s.step.out
    cdef bint has_two = s.layer.weights.late != NULL or s.layer.weights.projection != NULL
    if has_two:
        s.step.out = s.middle
    run_phase(first_phase, s, s.members)
    if has_two:
        s.step.out = out
        run_phase(second_phase, s, s.members)
    s.last_first = not s.last_first
