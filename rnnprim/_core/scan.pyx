"""The forward time loop.

Time passes in chunks. Each chunk goes through all the scan's layers, so scratch does not grow with
the sequence. For each layer, one product takes the whole chunk's input to z, and then each step
adds the recurrent product and runs the cell.

A team splits the units of every gate among its members, and meets once for each product.
"""

from libc.string cimport memset

from rnnprim._core.kernels cimport (
    RP_PANEL, copy_rows, divide_up, operand_of, rows_at, rp_gemm, rp_matrix, rp_offset, rp_operand,
    rp_step, rp_view, rp_view_of,
)
from rnnprim._core.layer cimport Layer, runs_backwards
from rnnprim._core.memory cimport Arena, arena_at, take, take_operand, take_rows
from rnnprim._core.sequence cimport (
    LOAD, STORE, Move, alive_in, move, move_state, next_chunk, rows_before, span_of,
)
from rnnprim._core.team cimport barrier, interrupted


cdef struct Worker:
    const Scan* scan
    const Stack* stack
    int member, size
    rp_rows input, attention, z, hidden  # a row for each row of the chunk
    rp_rows zh, middle  # a row for each row of the span
    rp_rows h, c  # the span's states, layer after layer
    rp_operand narrowed  # this member's own
    bint backwards  # flips at each step, to start on the weights that are still in cache


cdef double lay_out(Worker* w, const Scan* scan, char* scratch, int member) noexcept nogil:
    cdef const Stack* stack = scan.call.stack
    cdef Arena arena = arena_at(scratch)
    cdef Py_ssize_t rows = scan.span.rows, states = rows * (scan.top - scan.bottom)
    cdef Py_ssize_t gates = stack.cell.gates * stack.gate_stride
    cdef rp_operand narrowed
    cdef int index
    w.input = take_rows(&arena, scan.chunk_rows, scan.input.view.columns)
    w.attention = rows_at(<float*>take(&arena, scan.chunk_rows * stack.attends, sizeof(float)), 1)
    w.z = take_rows(&arena, scan.chunk_rows, gates)
    w.hidden = take_rows(&arena, scan.chunk_rows, stack.outputs)
    w.zh = take_rows(&arena, rows * stack.cell.keeps_zh, gates)
    w.middle = take_rows(&arena, rows, stack.hidden)
    w.h = take_rows(&arena, states, max(stack.outputs, stack.state_size))
    w.c = take_rows(&arena, states * stack.cell.has_c, stack.hidden)
    for index in range(scan.members):
        narrowed = take_operand(&arena, scan.chunk_rows * stack.narrows, stack.widest)
        if index == member:
            w.narrowed = narrowed
    return arena.size


cdef double scratch_size(const Scan* scan) noexcept nogil:
    cdef Worker w
    return lay_out(&w, scan, NULL, 0)


cdef inline void meet(const Worker* w) noexcept nogil:
    if w.size > 1:
        barrier()


cdef inline Py_ssize_t share(const Worker* w, Py_ssize_t width, int member) noexcept nogil:
    """Where this member's part of `width` padded units starts."""
    if member == 0 or member == w.size:
        return width if member else 0
    return min(width, divide_up(width, RP_PANEL) * member // w.size * RP_PANEL)


cdef void multiply(const Worker* w, rp_rows c, rp_rows start, rp_view a, const rp_matrix* b,
                   Py_ssize_t gates) noexcept nogil:
    """c = start + a · b, for this member's units of each of b's gates."""
    cdef const Stack* stack = w.stack
    cdef Py_ssize_t visit, gate, width
    cdef rp_gemm g
    g.a = operand_of(stack.kernels, w.narrowed, a, b.precision, stack.fixed)
    g.b, g.start, g.c, g.rows, g.first, g.last = b, start, c, a.rows, 0, b.columns
    g.add, g.integer, g.offsets, g.backwards = False, False, stack.fixed != NULL, w.backwards
    if w.size == 1:
        stack.kernels.gemm(&g)
        return
    width = b.columns // gates
    for visit in range(gates):
        gate = gates - 1 - visit if w.backwards else visit
        g.first = gate * width + share(w, width, w.member)
        g.last = gate * width + share(w, width, w.member + 1)
        stack.kernels.gemm(&g)


cdef void requantize(const Worker* w, rp_rows h, Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    """Static int8 carries h in 8 bits."""
    cdef Py_ssize_t first = share(w, width, w.member)
    cdef rp_view own = rp_view_of(rp_offset(h, 0, first), rows,
                                  share(w, width, w.member + 1) - first)
    w.stack.kernels.requantize(&own, w.stack.fixed)


cdef void run_step(Worker* w, const Layer* layer, rp_step* step, rp_rows out) noexcept nogil:
    """From step.z, which holds the input product, and step.h to the new h in `out`."""
    cdef const Stack* stack = w.stack
    cdef Py_ssize_t gates = stack.cell.gates - stack.cell.late_gates, width = stack.gate_stride
    cdef rp_view h = rp_view_of(step.h, step.rows, stack.state_size)
    cdef rp_view middle = rp_view_of(w.middle, step.rows, stack.hidden)
    cdef rp_rows late
    if stack.cell.keeps_zh:
        multiply(w, step.zh, rows_at(layer.bias + gates * width, 0), h, layer.weights.recurrent,
                 gates)
    else:
        multiply(w, step.z, step.z, h, layer.weights.recurrent, gates)
    step.out = w.middle if layer.weights.late or layer.weights.projection else out
    stack.cell.forward[0](step)

    if layer.weights.late:
        meet(w)
        late = rp_offset(step.z, 0, gates * width)
        multiply(w, late, late, middle, layer.weights.late, stack.cell.late_gates)
        step.out = out
        stack.cell.forward[1](step)
    elif layer.weights.projection:
        meet(w)
        multiply(w, out, rows_at(NULL, 0), middle, layer.weights.projection, 1)
        width = layer.weights.projection.columns
    if stack.fixed:
        requantize(w, out, step.rows, width)
    w.backwards = not w.backwards
    meet(w)


cdef void run_layer(Worker* w, Py_ssize_t level, const Span* chunk, Py_ssize_t rows) noexcept nogil:
    """Takes a chunk of `rows` live rows through one layer, to w.hidden."""
    cdef const Scan* scan = w.scan
    cdef const Stack* stack = w.stack
    cdef const Batch* batch = &scan.call.batch
    cdef Py_ssize_t index = level * stack.directions + scan.direction
    cdef const Layer* layer = &stack.layers[index]
    cdef bint backwards = runs_backwards(stack, scan.direction)

    cdef rp_rows input = w.input if level == scan.bottom else w.hidden
    multiply(w, w.z, rows_at(layer.bias, 0), rp_view_of(input, rows, layer.inputs),
             layer.weights.input, stack.cell.gates)
    if level != scan.bottom:
        meet(w)

    cdef rp_rows state = rp_offset(w.h, (level - scan.bottom) * chunk.rows, 0), out
    cdef rp_rows saved = scan.call.record.saved
    saved = rp_offset(saved, index * rows_before(batch, batch.steps) + chunk.first, 0)
    cdef rp_step step
    memset(&step, 0, sizeof(step))
    step.first = share(w, stack.gate_stride, w.member)
    step.last = share(w, stack.gate_stride, w.member + 1)
    step.gate_stride, step.activations = stack.gate_stride, &stack.activations
    step.peephole, step.zh, step.h = layer.peephole, w.zh, state
    if stack.cell.has_c:
        step.c = rp_offset(w.c, (level - scan.bottom) * chunk.rows, 0)

    # h is read where the step before left it. It returns to the state when rows end or begin.
    cdef Py_ssize_t visit, time, live, offset = rows if backwards else 0
    for visit in range(chunk.end - chunk.begin):
        time = chunk.end - 1 - visit if backwards else chunk.begin + visit
        live = alive_in(batch, chunk, time)
        if visit and live != step.rows:
            if w.member == 0:
                copy_rows(stack.kernels, state, step.h, step.rows, stack.outputs)
            step.h = state
            meet(w)
        if backwards:
            offset -= live
        step.rows, step.z, out = live, rp_offset(w.z, offset, 0), rp_offset(w.hidden, offset, 0)
        if stack.attends:
            step.attention = rp_offset(w.attention, offset, 0)
        if saved.data:
            step.saved = rp_offset(saved, rows_before(batch, time), 0)
        run_step(w, layer, &step, out)
        step.h = out
        if not backwards:
            offset += live
    if w.member == 0:
        copy_rows(stack.kernels, state, step.h, step.rows, stack.outputs)


cdef void move_states(const Worker* w, Move how) noexcept nogil:
    cdef const Scan* scan = w.scan
    cdef const Call* call = scan.call
    cdef const Stack* stack = w.stack
    cdef Py_ssize_t level, index, row
    cdef rp_view h
    for level in range(scan.bottom, scan.top):
        index = level * stack.directions + scan.direction
        row = (level - scan.bottom) * scan.span.rows
        move_state(how, stack.kernels, &call.batch, &call.first_h if how == LOAD else &call.last_h,
                   index, &scan.span, rp_offset(w.h, row, 0))
        if stack.cell.has_c:
            move_state(how, stack.kernels, &call.batch,
                       &call.first_c if how == LOAD else &call.last_c, index, &scan.span,
                       rp_offset(w.c, row, 0))
    if how == LOAD and stack.fixed:
        h = rp_view_of(w.h, (scan.top - scan.bottom) * scan.span.rows, stack.state_size)
        stack.kernels.requantize(&h, stack.fixed)


cdef void run(Scan* scan, int worker, int member, int size) noexcept nogil:
    """Member 0 moves the data in and out, and decides for all whether to stop."""
    cdef const Call* call = scan.call
    cdef const Stack* stack = call.stack
    cdef bint backwards = runs_backwards(stack, scan.direction)
    cdef Span chunk = span_of(0, 0, 0, 0)
    cdef Py_ssize_t rows, level, index
    cdef Worker w
    w.scan, w.stack, w.member, w.size, w.backwards = scan, stack, member, size, False
    lay_out(&w, scan, scan.scratch, member)
    if member == 0:
        move_states(&w, LOAD)
    while True:
        rows = next_chunk(&call.batch, &scan.span, &chunk, scan.chunk_rows, backwards)
        if rows == 0:
            break
        if member == 0:
            scan.stopped = interrupted(call.watch, worker)
            move(LOAD, stack.kernels, &call.batch, &scan.input, &chunk, w.input)
            move(LOAD, stack.kernels, &call.batch, &call.attention, &chunk, w.attention)
        meet(&w)
        if scan.stopped:
            return
        for level in range(scan.bottom, scan.top):
            run_layer(&w, level, &chunk, rows)
        if member == 0:
            for index in range(2):
                move(STORE, stack.kernels, &call.batch, &scan.outputs[index], &chunk, w.hidden)
    if member == 0:
        move_states(&w, STORE)


cdef void run_alone(Scan* scan, int worker) noexcept nogil:
    run(scan, worker, 0, 1)


cdef void run_as_member(void* scan, int member, int size) noexcept nogil:
    run(<Scan*>scan, member, member, size)
