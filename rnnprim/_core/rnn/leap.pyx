"""Forward steps that read only half of the recurrent weights each.

With few rows, a step waits for weights that no cache near the core can hold. But a block of the new
h is ready as soon as its own columns are summed. So cut the weights U into square blocks:

            units of h'            Going right, column j needs h·U[:j, j], and h'[:j] is ready: one
          ┌───┬───┬───┐            reading of the upper triangle serves this step and the next.
          │ d │ upper │
        h ├───┼───┐   │            The next step then lacks only the lower triangle. Going left,
          │   │ d │   │            column j needs h'·U[j+1:, j], and h''[j+1:] is ready: that
          │   └───┼───┤            reading serves two steps as well.
          │ lower │ d │
          └───────┴───┘            A diagonal block d is read twice in a row, so once from afar.

Consecutive steps lie side by side in each buffer, so the two make one product of twice the rows.
A team splits each block, and meets once for it.
"""

from rnnprim._core.base.kernels cimport (
    divide_up, rows_at, rp_gemm, rp_group_at, rp_matrix, rp_offset, rp_view, rp_view_of,
)
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.step cimport block_of, meet, set_product, share


cdef void multiply_part(const Worker* w, const rp_step* step, const rp_matrix* b, rp_rows c,
                        rp_rows start, Py_ssize_t offset, Py_ssize_t rows, Py_ssize_t top,
                        Py_ssize_t bottom) noexcept nogil:
    """c = start + h[top:bottom] · b[top:bottom] for the step's units, from `offset` rows on."""
    cdef rp_matrix part = b[0]
    cdef Py_ssize_t gate
    cdef rp_gemm g
    part.data, part.depth = rp_group_at(b, top, 0), bottom - top
    set_product(&g, w, rp_offset(c, offset, 0), rp_offset(start, offset, 0),
                rp_view_of(rp_offset(step.h, offset, top), rows, bottom - top), &part, w.narrowed_h)
    for gate in range(w.stack.cell.gates):
        g.first, g.last = gate * step.gate_stride + step.first, gate * step.gate_stride + step.last
        w.stack.kernels.gemm(&g)


cdef void add_lower(const Stack* stack, const rp_step* step, rp_rows sums,
                    rp_rows lower) noexcept nogil:
    cdef Py_ssize_t gate, column, units = step.last - step.first
    cdef rp_view to, source
    for gate in range(stack.cell.gates if units else 0):
        column = gate * step.gate_stride + step.first
        to = rp_view_of(rp_offset(sums, 0, column), step.rows, units)
        source = rp_view_of(rp_offset(lower, 0, column), step.rows, units)
        stack.kernels.accumulate(&to, &source)


cdef Triangle leap(const Worker* w, const Layer* layer, rp_step* step, Leap l) noexcept nogil:
    """Finishes a step, like `run_step`. Returns what it has done of the next one."""
    cdef const Stack* stack = w.stack
    cdef const rp_matrix* b = layer.weights.recurrent
    cdef Py_ssize_t block = block_of(stack, layer), blocks = divide_up(b.depth, block)
    cdef Py_ssize_t rows = step.rows, visit, top, bottom, width
    cdef Py_ssize_t offset = min(l.next, 0), both = 2 * rows if l.next else rows
    cdef rp_rows sums = step.z, start = step.z, zero = rows_at(NULL, 0)
    if stack.cell.keeps_zh:
        sums, start = step.zh, rows_at(layer.bias + stack.cell.gates * step.gate_stride, 0)

    for visit in range(blocks):
        top = block * (blocks - 1 - visit if l.done == UPPER else visit)
        bottom, width = min(top + block, b.depth), min(block, step.gate_stride - top)
        step.first, step.last = top + share(w, width, w.member), top + share(w, width, w.member + 1)
        if l.done == UPPER:
            if bottom < b.depth:
                multiply_part(w, step, b, l.lower, zero, offset, both, bottom, b.depth)
        else:
            if l.done == NEITHER and bottom < b.depth:
                multiply_part(w, step, b, l.lower, zero, 0, rows, bottom, b.depth)
            if top:
                multiply_part(w, step, b, sums, start, offset, both, 0, top)
            multiply_part(w, step, b, sums, sums if top else start, 0, rows, top, bottom)
        if bottom < b.depth:
            add_lower(stack, step, sums, l.lower)
        stack.cell.forward[0](step)
        meet(w)
        if l.done != UPPER and l.next:
            multiply_part(w, step, b, sums, sums if top else start, l.next, rows, top, bottom)
    return NEITHER if l.next == 0 else LOWER if l.done == UPPER else UPPER
