"""The forward time loop.

Time passes in chunks. Each chunk goes through all the scan's layers, so scratch does not grow with
the sequence. For each layer, one product takes the whole chunk's input to z, and then each step
adds the recurrent product and runs the cell.
"""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport (
    copy_rows, rows_at, rp_gemm, rp_offset, rp_operand, rp_step, rp_view, rp_view_of,
)
from rnnprim._core.rnn.layer cimport Layer, bytes_of, runs_leftwards
from rnnprim._core.rnn.leap cimport NEITHER, Leap, leap
from rnnprim._core.base.memory cimport Arena, arena_at, take, take_operand, take_rows
from rnnprim._core.rnn.sequence cimport (
    LOAD, STORE, Move, alive_in, move, move_state, next_chunk, rows_before, span_of,
)
from rnnprim._core.rnn.step cimport CUT_BYTES, block_of, meet, multiply, run_step, set_product
from rnnprim._core.base.team cimport interrupted

cdef enum:
    # Up to this many rows, steps wait more for large weights than for arithmetic.
    LEAP_ROWS = 32


cdef inline bint may_leap(const Scan* scan, const Layer* layer) noexcept nogil:
    return (scan.call.batch.steps > 2 and block_of(scan.call.stack, layer)
            and bytes_of(layer.weights.recurrent) >= <double>CUT_BYTES * scan.members)


cdef double lay_out(Buffers* b, Worker* w, const Scan* scan, char* scratch) noexcept nogil:
    cdef const Stack* stack = scan.call.stack
    cdef Arena arena = arena_at(scratch)
    cdef Py_ssize_t rows = scan.span.rows, states = rows * (scan.top - scan.bottom), index
    cdef Py_ssize_t gates = stack.cell.gates * stack.gate_stride, leaping = 0
    for index in range(stack.levels):
        if may_leap(scan, &stack.layers[index * stack.directions]):
            leaping = scan.chunk_rows
    b.input = take_rows(&arena, scan.chunk_rows, scan.input.view.columns)
    b.attention = rows_at(<float*>take(&arena, scan.chunk_rows * stack.attends, sizeof(float)), 1)
    b.z = take_rows(&arena, scan.chunk_rows, gates)
    b.hidden = take_rows(&arena, scan.chunk_rows, stack.outputs)
    b.zh = take_rows(&arena, max(rows, leaping) * stack.cell.keeps_zh, gates)
    b.lower = take_rows(&arena, leaping, gates)
    w.middle = take_rows(&arena, rows, stack.hidden)
    b.h = take_rows(&arena, states, max(stack.outputs, stack.state_size))
    b.c = take_rows(&arena, states * stack.cell.has_c, stack.hidden)
    cdef rp_operand x, h
    for index in range(scan.members * stack.narrows):
        x = take_operand(&arena, scan.chunk_rows, stack.widest)
        h = take_operand(&arena, rows * (2 if leaping else 1), stack.widest)
        if index == w.member:
            w.narrowed_x, w.narrowed_h = x, h
    return arena.size


cdef double scratch_size(const Scan* scan) noexcept nogil:
    cdef Buffers buffers
    cdef Worker worker
    worker.member = 0
    return lay_out(&buffers, &worker, scan, NULL)


cdef void run_layer(const Buffers* b, Worker* w, Py_ssize_t level, const Span* chunk,
                    Py_ssize_t rows) noexcept nogil:
    """Takes a chunk of `rows` live rows through one layer, to b.hidden."""
    cdef const Scan* scan = b.scan
    cdef const Stack* stack = w.stack
    cdef const Batch* batch = &scan.call.batch
    cdef Py_ssize_t index = level * stack.directions + scan.direction
    cdef const Layer* layer = &stack.layers[index]
    cdef bint leftwards = runs_leftwards(stack, scan.direction), leaps = may_leap(scan, layer)

    cdef rp_gemm input
    set_product(&input, w, b.z, rows_at(layer.bias, 0),
                rp_view_of(b.input if level == scan.bottom else b.hidden, rows, layer.inputs),
                layer.weights.input, w.narrowed_x)
    if not scan.retraces:
        multiply(w, &input, stack.cell.gates)
        if level != scan.bottom:
            meet(w)

    cdef rp_rows state = rp_offset(b.h, (level - scan.bottom) * chunk.rows, 0)
    cdef rp_rows saved = scan.call.record.saved
    saved = rp_offset(saved, index * rows_before(batch, batch.steps) + chunk.first, 0)
    cdef rp_step step
    memset(&step, 0, sizeof(step))
    step.gate_stride, step.activations = stack.gate_stride, &stack.activations
    step.peephole, step.zh, step.h = layer.peephole, b.zh, state
    if stack.cell.has_c:
        step.c = rp_offset(b.c, (level - scan.bottom) * chunk.rows, 0)

    # h is read where the step before left it. It returns to the state when rows end or begin.
    cdef Py_ssize_t visit, time, live, offset = rows if leftwards else 0
    cdef Py_ssize_t steps = chunk.end - chunk.begin, onwards = -1 if leftwards else 1
    cdef Leap l
    l.done, l.next = NEITHER, 0
    for visit in range(steps):
        time = chunk.end - 1 - visit if leftwards else chunk.begin + visit
        live = alive_in(batch, chunk, time)
        if visit and live != step.rows:
            if w.member == 0:
                copy_rows(stack.kernels, state, step.h, step.rows, stack.outputs)
            step.h = state
            meet(w)
        if leftwards:
            offset -= live
        step.rows, step.z = live, rp_offset(b.z, offset, 0)
        step.out = rp_offset(b.hidden, offset, 0)
        if stack.attends:
            step.attention = rp_offset(b.attention, offset, 0)
        if saved.data:
            step.saved = rp_offset(saved, rows_before(batch, time), 0)
        if leaps:
            step.zh = rp_offset(b.zh, offset * stack.cell.keeps_zh, 0)
            l.lower = rp_offset(b.lower, offset, 0)
            l.next = onwards * live * (
                live <= LEAP_ROWS and step.h.data != state.data and visit + 1 < steps
                and alive_in(batch, chunk, time + onwards) == live
            )
        if l.next or l.done != NEITHER:
            l.done = leap(w, layer, &step, l)
        else:
            run_step(w, layer, &step, &input if scan.retraces else NULL)
        step.h = step.out
        if not leftwards:
            offset += live
    if w.member == 0:
        copy_rows(stack.kernels, state, step.h, step.rows, stack.outputs)


cdef void move_states(const Buffers* b, Move how) noexcept nogil:
    cdef const Scan* scan = b.scan
    cdef const Call* call = scan.call
    cdef const Stack* stack = call.stack
    cdef Py_ssize_t level, index, row
    for level in range(scan.bottom, scan.top):
        index = level * stack.directions + scan.direction
        row = (level - scan.bottom) * scan.span.rows
        move_state(how, stack.kernels, &call.batch, &call.first_h if how == LOAD else &call.last_h,
                   index, &scan.span, rp_offset(b.h, row, 0))
        if stack.cell.has_c:
            move_state(how, stack.kernels, &call.batch,
                       &call.first_c if how == LOAD else &call.last_c, index, &scan.span,
                       rp_offset(b.c, row, 0))


cdef inline void requantize_state(const Buffers* b) noexcept nogil:
    cdef const Scan* scan = b.scan
    cdef const Stack* stack = scan.call.stack
    cdef rp_view h
    if stack.fixed:
        h = rp_view_of(b.h, (scan.top - scan.bottom) * scan.span.rows, stack.state_size)
        stack.kernels.requantize(&h, stack.fixed)


cdef void run(Scan* scan, int worker, int member, int size) noexcept nogil:
    """Member 0 moves the data in and out, and decides for all whether to stop."""
    cdef const Call* call = scan.call
    cdef const Stack* stack = call.stack
    cdef bint leftwards = runs_leftwards(stack, scan.direction)
    cdef Span chunk = span_of(0, 0, 0, 0)
    cdef Py_ssize_t rows, level, index
    cdef Worker w
    cdef Buffers b
    b.scan, w.stack, w.member, w.size, w.last_first = scan, stack, member, size, scan.turn
    lay_out(&b, &w, scan, scan.scratch)
    if member == 0:
        move_states(&b, LOAD)
        requantize_state(&b)
    while True:
        rows = next_chunk(&call.batch, &scan.span, &chunk, scan.chunk_rows, leftwards)
        if rows == 0:
            break
        if member == 0:
            scan.stopped = interrupted(call.watch, worker)
            move(LOAD, stack.kernels, &call.batch, &scan.input, &chunk, b.input)
            move(LOAD, stack.kernels, &call.batch, &call.attention, &chunk, b.attention)
        meet(&w)
        if scan.stopped:
            return
        for level in range(scan.bottom, scan.top):
            run_layer(&b, &w, level, &chunk, rows)
        if member == 0:
            for index in range(2):
                move(STORE, stack.kernels, &call.batch, &scan.outputs[index], &chunk, b.hidden)
    if member == 0:
        move_states(&b, STORE)


cdef void run_alone(Scan* scan, int worker) noexcept nogil:
    run(scan, worker, 0, 1)


cdef void run_as_member(void* scan, int member, int size) noexcept nogil:
    run(<Scan*>scan, member, member, size)


cdef void lay_out_frame(Frame* f) noexcept nogil:
    f.buffers.scan, f.worker.stack = &f.scan, f.scan.call.stack
    f.worker.member, f.worker.size = 0, 1
    lay_out(&f.buffers, &f.worker, &f.scan, f.scan.scratch)


cdef void run_frame(void* frame, Py_ssize_t index, int worker) noexcept nogil:
    cdef Frame* f = <Frame*>frame
    cdef Buffers* b = &f.buffers
    cdef const Call* call = f.scan.call
    cdef const Span* span = &f.scan.span
    cdef Py_ssize_t level
    b.h = rows_at(<float*>call.first_h.view.data, call.first_h.view.row_stride // 4)
    b.c = rows_at(<float*>call.first_c.view.data, call.first_c.view.row_stride // 4)
    f.worker.last_first = f.scan.turn
    requantize_state(b)
    move(LOAD, call.stack.kernels, &call.batch, &call.x, span, b.input)
    if call.stack.attends:
        move(LOAD, call.stack.kernels, &call.batch, &call.attention, span, b.attention)
    for level in range(call.stack.levels):
        run_layer(b, &f.worker, level, span, span.rows)
    move(STORE, call.stack.kernels, &call.batch, &call.y, span, b.hidden)
