"""Forward steps that read only half of the recurrent weights each.

With few rows, a step waits for weights that L1 cannot hold. But a block of the new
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
The members of a team share each block, in one phase. A row on its own has a faster loop: alone.pyx.
"""

from rnnprim._core.base.kernels cimport (
    RP_PANEL, divide_up, rows_at, rp_dots, rp_gemm, rp_group_at, rp_matrix, rp_offset,
    rp_view, rp_view_of,
)
from rnnprim._core.rnn.step cimport RECURRENT, SECOND, multiply_units, run_phase, set_product, share

cdef bint has_leapt = False  # for tests


def take_has_leapt():
    """For tests: whether a step has read only half of its weights since this was last asked."""
    global has_leapt
    leapt, has_leapt = has_leapt, False
    return leapt


cdef void note_leap() noexcept nogil:
    global has_leapt
    if not has_leapt:  # threads that only read it share its cache line freely
        has_leapt = True


cdef void choose_leaps(Layer* layer, bint requantizes) noexcept nogil:
    """Sets the layer's `block` and `leaps_alone`. A layer that `requantizes` h never leaps.

    With floats, the sum of a unit in a block is one chain over h up to the block's end, plus
    another over the rest. That order holds on every path, whether or not its steps leap.
    """
    cdef const rp_matrix* b = layer.weights.recurrent
    cdef bint has_panels = layer.cell.gates > 2 and layer.gate_stride % RP_PANEL == 0
    cdef double size = bytes_of(b)
    layer.block, layer.leaps_alone = 0, False
    if (size <= (ALONE_BYTES if has_panels else CUT_BYTES) or requantizes
            or layer.weights.late or layer.weights.projection or layer.state_size != layer.hidden):
        return
    if rp_dots[<int>b.precision].scaled:
        layer.leaps_alone = has_panels
    elif has_panels and size < SHARED_BYTES:
        layer.leaps_alone, layer.block = True, RP_PANEL
    else:
        layer.block = FAR_BLOCK_UNITS if size >= FAR_BYTES else BLOCK_UNITS
        layer.block *= 2 if layer.cell.gates == 1 else 1


cdef struct Share:  # one member's units of one block
    const Stepper* stepper
    Py_ssize_t member, first, last, top, bottom


cdef inline Share share_of(const Stepper* s, Py_ssize_t member, Py_ssize_t top) noexcept nogil:
    cdef Py_ssize_t width = min(s.layer.block, s.layer.gate_stride - top)
    return Share(s, member, top + share(s, width, member), top + share(s, width, member + 1), top,
                 min(top + s.layer.block, s.layer.hidden))


cdef void multiply_part(const Share* u, rp_rows c, rp_rows start, Py_ssize_t offset,
                        Py_ssize_t rows, Py_ssize_t top, Py_ssize_t bottom) noexcept nogil:
    """c = start + h[top:bottom] · U[top:bottom] for the share's units, from `offset` rows on."""
    cdef const Stepper* s = u.stepper
    cdef rp_matrix part = s.layer.weights.recurrent[0]
    cdef rp_gemm g
    part.data, part.depth = rp_group_at(&part, top, 0), bottom - top
    set_product(&g, s, u.member, rp_offset(c, offset, 0), rp_offset(start, offset, 0),
                rp_view_of(rp_offset(s.step.h, offset, top), rows, bottom - top), &part)
    multiply_units(s, &g, u.first, u.last, RECURRENT if rows == s.step.rows else SECOND)


cdef void add_lower(const Share* u, rp_rows sums, rp_rows lower) noexcept nogil:
    cdef const Stepper* s = u.stepper
    cdef Py_ssize_t gate, column, units = u.last - u.first
    cdef rp_view to, source
    for gate in range(s.layer.cell.gates if units else 0):
        column = gate * s.step.gate_stride + u.first
        to = rp_view_of(rp_offset(sums, 0, column), s.step.rows, units)
        source = rp_view_of(rp_offset(lower, 0, column), s.step.rows, units)
        s.stack.kernels.accumulate(&to, &source)


cdef void run_block(void* context, Py_ssize_t member, int worker) noexcept nogil:
    cdef const Leap* now = <Leap*>context
    cdef const Stepper* s = now.stepper
    cdef const Layer* layer = s.layer
    cdef Py_ssize_t rows = s.step.rows, units = layer.hidden
    cdef Py_ssize_t offset = min(now.next, 0), both = 2 * rows if now.next else rows
    cdef rp_rows sums = s.step.z, start = s.step.z, zero = rows_at(NULL, 0)
    cdef Share u
    if layer.cell.keeps_zh:
        sums, start = s.step.zh, rows_at(layer.bias + layer.cell.gates * layer.gate_stride, 0)

    if now.done != UPPER and now.next and now.top:  # the last phase made a block of the next h
        u = share_of(s, member, now.top - layer.block)
        multiply_part(&u, sums, sums if u.top else start, now.next, rows, u.top, u.bottom)
    u = share_of(s, member, now.top)
    if now.done == UPPER and u.bottom < units:
        multiply_part(&u, now.lower, zero, offset, both, u.bottom, units)
    elif now.done == NEITHER and u.bottom < units:
        multiply_part(&u, now.lower, zero, 0, rows, u.bottom, units)
    if now.done != UPPER and u.top:
        multiply_part(&u, sums, start, offset, both, 0, u.top)
    if now.done != UPPER or u.bottom == units:  # the step before left one diagonal block
        multiply_part(&u, sums, sums if u.top else start, 0, rows, u.top, u.bottom)
    if u.bottom < units:
        add_lower(&u, sums, now.lower)
    layer.cell.forward[0](&s.step, u.first, u.last)


cdef void leap(Leap* now) noexcept nogil:
    """Finishes a step, like `run_step`, and notes what it has done of the next one."""
    if now.done != NEITHER:
        note_leap()
    cdef Py_ssize_t block = now.stepper.layer.block, visit
    cdef Py_ssize_t blocks = divide_up(now.stepper.layer.hidden, block)
    for visit in range(blocks):
        now.top = block * (blocks - 1 - visit if now.done == UPPER else visit)
        run_phase(run_block, now, now.stepper.members)
    now.done = NEITHER if now.next == 0 else LOWER if now.done == UPPER else UPPER
