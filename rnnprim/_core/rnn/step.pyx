"""One forward step of one layer.

A team splits the units of every gate among its members, and meets once for each product.
"""

from rnnprim._core.base.kernels cimport rows_at, rp_offset, rp_view_of


cdef void multiply_gate(const Worker* w, rp_gemm* g, Py_ssize_t gate, Py_ssize_t width,
                        Py_ssize_t block) noexcept nogil:
    """The product for this member's units of one gate. `block` is as `block_of` gives it."""
    cdef Py_ssize_t first = share(w, width, w.member), last = share(w, width, w.member + 1)
    cdef Py_ssize_t visit, index, end
    if block == 0:
        g.first, g.last = gate * width + first, gate * width + last
        w.stack.kernels.gemm(g)
        return
    cdef Py_ssize_t low = first // block, high = divide_up(last, block)
    for visit in range(high - low):
        index = high - 1 - visit if w.last_first else low + visit
        end = (index + 1) * block
        g.first, g.last = gate * width + max(first, end - block), gate * width + min(last, end)
        g.head, g.tail, g.add = 0, max(0, g.b.depth - end), False
        w.stack.kernels.gemm(g)
        if g.tail:
            g.head, g.tail, g.add = end, 0, True
            w.stack.kernels.gemm(g)


cdef void multiply(const Worker* w, rp_gemm* g, Py_ssize_t gates) noexcept nogil:
    """The product for this member's units of each gate."""
    cdef Py_ssize_t visit
    if w.size == 1:
        w.stack.kernels.gemm(g)
        return
    for visit in range(gates):
        multiply_gate(w, g, gates - 1 - visit if w.last_first else visit,
                      w.stack.gate_stride if gates > 1 else g.b.columns, 0)


cdef void requantize(const Worker* w, rp_rows h, Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    """Static int8 carries h in 8 bits."""
    cdef Py_ssize_t first = share(w, width, w.member)
    cdef rp_view own = rp_view_of(rp_offset(h, 0, first), rows,
                                  share(w, width, w.member + 1) - first)
    w.stack.kernels.requantize(&own, w.stack.fixed)


cdef void run_step(Worker* w, const Layer* layer, rp_step* step, rp_gemm* input) noexcept nogil:
    """From step.h, and the input product in step.z, to the new h in step.out.

    If that product is still to do, it is `input`. The two then go gate by gate, so that the next
    step can retrace both.
    """
    cdef const Stack* stack = w.stack
    cdef Py_ssize_t early = stack.cell.gates - stack.cell.late_gates, width = stack.gate_stride
    cdef Py_ssize_t block = block_of(stack, layer), visit, gate
    cdef rp_rows sums = step.z, start = step.z, out = step.out
    cdef rp_gemm g
    if stack.cell.keeps_zh:
        sums, start = step.zh, rows_at(layer.bias + early * width, 0)
    set_product(&g, w, sums, start, rp_view_of(step.h, step.rows, stack.state_size),
                layer.weights.recurrent, w.narrowed_h)
    if input == NULL and block == 0:
        multiply(w, &g, early)
    else:
        for visit in range(stack.cell.gates):
            gate = stack.cell.gates - 1 - visit if w.last_first else visit
            if input:
                multiply_gate(w, input, gate, width, 0)
            if gate < early:
                multiply_gate(w, &g, gate, width, block)
        if input:
            meet(w)  # the input may lie where the new h goes

    cdef rp_view middle = rp_view_of(w.middle, step.rows, stack.hidden)
    step.first, step.last = share(w, width, w.member), share(w, width, w.member + 1)
    if layer.weights.late or layer.weights.projection:
        step.out = w.middle
    stack.cell.forward[0](step)
    step.out = out
    if layer.weights.late:
        meet(w)
        sums = rp_offset(step.z, 0, early * width)
        set_product(&g, w, sums, sums, middle, layer.weights.late, w.narrowed_h)
        multiply(w, &g, stack.cell.late_gates)
        stack.cell.forward[1](step)
    elif layer.weights.projection:
        meet(w)
        set_product(&g, w, out, rows_at(NULL, 0), middle, layer.weights.projection, w.narrowed_h)
        multiply(w, &g, 1)
        width = layer.weights.projection.columns
    if stack.fixed:
        requantize(w, out, step.rows, width)
    w.last_first = not w.last_first
    meet(w)
