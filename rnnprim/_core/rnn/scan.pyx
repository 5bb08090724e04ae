"""The forward time loop.

Time passes in chunks. Each chunk goes through all the scan's layers, so scratch does not grow with
the sequence. For each layer, one product takes the whole chunk's input to z, and then each step
adds the recurrent product and runs the cell. A tiny layer takes all its steps in one fused loop.
"""

from rnnprim._core.base.kernels cimport (
    RP_DOT_F32, copy_rows, rows_at, rp_offset, rp_run, rp_step, rp_view, rp_view_of,
)
from rnnprim._core.base.memory cimport Arena, arena_at, take, take_operand, take_rows
from rnnprim._core.base.team cimport interrupted
from rnnprim._core.rnn.alone cimport goes_alone, leap_alone, leap_in_relay
from rnnprim._core.rnn.layer cimport Layer, runs_leftwards
from rnnprim._core.rnn.leap cimport NEITHER, Leap, leap, leap_rows
from rnnprim._core.rnn.sequence cimport (
    LOAD, STORE, Move, alive_in, any_reset, prefetch_for, prefetch_of, move, move_state,
    next_chunk, rows_before, span_of, zero_reset_rows,
)
from rnnprim._core.rnn.step cimport multiply_input, run_phase, run_step


cdef double lay_out_scan(Scan* scan, char* scratch) noexcept nogil:
    cdef const Stack* stack = scan.call.stack
    cdef Stepper* s = &scan.stepper
    cdef Arena arena = arena_at(scratch)
    cdef Py_ssize_t rows = scan.span.rows, states = rows * (scan.top - scan.bottom)
    cdef Py_ssize_t chunk = scan.chunk_rows, leaping = 0, level
    for level in range(stack.levels if scan.call.batch.steps > 2 else 0):
        if leap_rows(&stack.layers[level * stack.directions], s.members):
            leaping = chunk
    scan.x = take_rows(&arena, chunk, stack.widest)
    scan.attention = rows_at(<float*>take(&arena, chunk * stack.cell.attends, sizeof(float)), 1)
    scan.z = take_rows(&arena, chunk, stack.gate_columns)
    scan.hidden = take_rows(&arena, chunk, stack.widest)
    scan.zh = take_rows(&arena, max(rows, leaping) * stack.cell.keeps_zh, stack.gate_columns)
    scan.lower = take_rows(&arena, max(leaping, 1), stack.gate_columns)
    s.middle = take_rows(&arena, rows, stack.hidden)
    scan.h = take_rows(&arena, states, max(stack.outputs, stack.state_size))
    scan.c = take_rows(&arena, states * stack.cell.has_c, stack.hidden)
    # A few spare rows keep the members' terms off each other's cache lines.
    s.room = (chunk + rows * (2 if leaping else 1) + 4 * (s.members > 1)) * stack.narrows
    s.stack, s.narrowed = stack, take_operand(&arena, s.members * s.room, stack.widest)
    return arena.size


cdef enum:
    # A fused loop forms the product of this many inputs while it waits for h. A GEMM does more.
    FUSED_INPUTS = 16


cdef bint has_fused = False  # for tests


def take_has_fused():
    """For tests: whether a fused loop has run since this was last asked."""
    global has_fused
    fused, has_fused = has_fused, False
    return fused


cdef inline bint fuses_input(const Stepper* s) noexcept nogil:
    return s.layer.weights.input.precision == RP_DOT_F32 and (
        s.layer.inputs <= FUSED_INPUTS or s.x.rows == 1
    )


cdef Py_ssize_t steps_alike(const Batch* batch, const Span* chunk, Py_ssize_t time, Py_ssize_t left,
                            bint leftwards) noexcept nogil:
    """How many of the steps that are left, from this one on, have its rows and no further reset."""
    cdef Py_ssize_t count, live = alive_in(batch, chunk, time)
    for count in range(1, left if batch.lengths or batch.resets.view.data else 1):
        time += -1 if leftwards else 1
        if (alive_in(batch, chunk, time) != live
                or any_reset(batch, time, chunk.first, live, leftwards)):
            return count
    return left


cdef void run_fused(const Stepper* s, Py_ssize_t offset, Py_ssize_t steps,
                    Py_ssize_t onwards) noexcept nogil:
    """Runs the step in hand, which starts at this row of the chunk, and those that follow it."""
    cdef const Layer* layer = s.layer
    cdef rp_run run
    global has_fused
    if not has_fused:  # threads that only read it share its cache line freely
        has_fused = True
    run.step, run.steps, run.onwards = &s.step, steps, onwards
    run.x = rp_offset(rows_at(<float*>s.x.data, s.x.row_stride // 4), offset, 0)
    run.input, run.start = NULL, s.step.z
    if fuses_input(s):
        run.input, run.start = layer.weights.input, rows_at(layer.bias, 0)
    run.recurrent, run.late = layer.weights.recurrent, layer.weights.late
    run.zh_bias = layer.bias + layer.cell.gates * layer.gate_stride
    layer.cell.loop_for(s.step.rows, layer.hidden)(&run)


cdef void reset_rows(const Scan* scan, Span span, bint leftwards) noexcept nogil:
    cdef const Stepper* s = &scan.stepper
    cdef rp_view h = rp_view_of(s.step.h, span.rows, s.layer.state_size)
    zero_reset_rows(&scan.call.batch, &span, leftwards, s.step.h)
    zero_reset_rows(&scan.call.batch, &span, leftwards, s.step.c)
    if s.stack.fixed:  # 8 bits may not hold 0 exactly
        s.stack.kernels.requantize(&h, s.stack.fixed)


cdef void run_layer(Scan* scan, Py_ssize_t level, const Span* chunk,
                    Py_ssize_t rows) noexcept nogil:
    """Takes a chunk of `rows` live rows through one layer, to scan.hidden."""
    cdef Stepper* s = &scan.stepper
    cdef const Stack* stack = s.stack
    cdef const Batch* batch = &scan.call.batch
    cdef Py_ssize_t index = level * stack.directions + scan.direction
    cdef const Layer* layer = &stack.layers[index]
    cdef bint leftwards = runs_leftwards(stack, scan.direction)
    cdef Py_ssize_t leaps = leap_rows(layer, s.members) if batch.steps > 2 else 0
    cdef Py_ssize_t steps = chunk.end - chunk.begin, onwards = -1 if leftwards else 1
    cdef Py_ssize_t first = chunk.end - 1 if leftwards else chunk.begin
    # Rows of other groups would lie between the saved steps of a single one.
    cdef bint alone = goes_alone(layer, s.members) and (
        batch.rows == 1 or scan.call.record.saved.data == NULL
    )
    cdef bint relays = (alone and s.members > 1 and rows == steps > 2
                        and steps_alike(batch, chunk, first, steps, leftwards) == steps)
    cdef bint resets, fuses = (layer.fuses and not (s.retraces or scan.call.record.saved.data)
                               and layer.cell.loop_for(chunk.rows, layer.hidden) != NULL)
    cdef rp_step* step = &s.step
    if level != scan.bottom:  # the h of the layer below is this one's x
        scan.x, scan.hidden = scan.hidden, scan.x
    s.layer, s.x, step.z = layer, rp_view_of(scan.x, rows, layer.inputs), scan.z
    if not (s.retraces or relays or fuses and fuses_input(s)):
        run_phase(multiply_input, s, s.members)

    cdef rp_rows state = rp_offset(scan.h, (level - scan.bottom) * chunk.rows, 0)
    cdef rp_rows saved = scan.call.record.saved
    saved = rp_offset(saved, index * rows_before(batch, batch.steps) + chunk.first, 0)
    step.gate_stride, step.activations = layer.gate_stride, &stack.activations
    step.peephole, step.zh, step.h = layer.peephole, scan.zh, state
    if layer.cell.has_c:
        step.c = rp_offset(scan.c, (level - scan.bottom) * chunk.rows, 0)

    # h is read where the step before left it. It returns to the state when rows end, begin
    # or are reset.
    cdef Py_ssize_t visit = 0, count = 1, time, live, offset = rows if leftwards else 0
    cdef Leap now
    now.stepper, now.done, now.next = s, NEITHER, 0
    while visit < steps:
        time = first + onwards * visit
        live = alive_in(batch, chunk, time)
        resets = any_reset(batch, time, chunk.first, live, leftwards)
        if visit and (resets or live != step.rows):
            copy_rows(stack.kernels, state, step.h, step.rows, layer.outputs)
            step.h = state
        if resets:
            reset_rows(scan, span_of(time, time + 1, chunk.first, live), leftwards)
        if leftwards:
            offset -= live
        step.rows, step.z = live, rp_offset(scan.z, offset, 0)
        step.out = rp_offset(scan.hidden, offset, 0)
        if layer.cell.attends:
            step.attention = rp_offset(scan.attention, offset, 0)
        if saved.data:
            step.saved = rp_offset(saved, rows_before(batch, time), 0)
            s.prefetches[0] = prefetch_of(step.saved, live)
        if leaps:
            step.zh = rp_offset(scan.zh, offset * layer.cell.keeps_zh, 0)
            now.lower = rp_offset(scan.lower, offset, 0)
            now.next = onwards * live * (
                live <= leaps and step.h.data != state.data and visit + 1 < steps
                and alive_in(batch, chunk, time + onwards) == live
                and not any_reset(batch, time + onwards, chunk.first, live, leftwards)
            )
        count = 1
        if fuses or alone and live == 1:
            count = steps_alike(batch, chunk, time, steps - visit, leftwards)
        if fuses:
            run_fused(s, offset, count, onwards * live)
        elif relays:
            leap_in_relay(s, scan.lower.data, onwards)
        elif count > 1:
            leap_alone(s, scan.lower.data, count, onwards)
        elif now.next or now.done != NEITHER:
            leap(&now)
        else:
            run_step(s)
        offset += onwards * live * (count - 1)
        step.h = rp_offset(scan.hidden, offset, 0)
        visit += count
        if not leftwards:
            offset += live
    copy_rows(stack.kernels, state, step.h, step.rows, layer.outputs)


cdef void move_states(const Scan* scan, Move how, const Sequence* h,
                      const Sequence* c) noexcept nogil:
    cdef const Stack* stack = scan.call.stack
    cdef const Batch* batch = &scan.call.batch
    cdef Py_ssize_t level, index, row
    for level in range(scan.bottom, scan.top):
        index = level * stack.directions + scan.direction
        row = (level - scan.bottom) * scan.span.rows
        move_state(how, stack.kernels, batch, h, index, &scan.span, rp_offset(scan.h, row, 0))
        if stack.cell.has_c:
            move_state(how, stack.kernels, batch, c, index, &scan.span, rp_offset(scan.c, row, 0))


cdef inline void requantize_state(const Scan* scan) noexcept nogil:
    cdef const Stack* stack = scan.call.stack
    cdef rp_view h
    if stack.fixed:
        h = rp_view_of(scan.h, (scan.top - scan.bottom) * scan.span.rows, stack.state_size)
        stack.kernels.requantize(&h, stack.fixed)


cdef inline void run_chunk(Scan* scan, const Sequence* input, const Span* chunk,
                           Py_ssize_t rows) noexcept nogil:
    cdef const ForwardCall* call = scan.call
    cdef Py_ssize_t level
    move(LOAD, call.stack.kernels, &call.batch, input, chunk, scan.x)
    if call.stack.cell.attends:
        move(LOAD, call.stack.kernels, &call.batch, &call.attention, chunk, scan.attention)
    for level in range(scan.bottom, scan.top):
        run_layer(scan, level, chunk, rows)


cdef void run_scan(Scan* scan, int worker) noexcept nogil:
    cdef const ForwardCall* call = scan.call
    cdef bint leftwards = runs_leftwards(call.stack, scan.direction)
    cdef Span chunk, ahead = span_of(0, 0, 0, 0)
    cdef Py_ssize_t rows, following, index
    move_states(scan, LOAD, &call.first_h, &call.first_c)
    requantize_state(scan)
    following = next_chunk(&call.batch, &scan.span, &ahead, scan.chunk_rows, leftwards)
    while following:
        if interrupted(call.watch, worker):
            return
        chunk, rows = ahead, following
        following = next_chunk(&call.batch, &scan.span, &ahead, scan.chunk_rows, leftwards)
        if rows > 1:
            scan.stepper.prefetches[1] = prefetch_for(&call.batch, &scan.outputs[0], &chunk)
            scan.stepper.prefetches[2] = prefetch_for(&call.batch, &scan.outputs[1], &chunk)
            scan.stepper.prefetches[3] = prefetch_for(&call.batch, &scan.input, &ahead)
        run_chunk(scan, &scan.input, &chunk, rows)
        for index in range(2):
            move(STORE, call.stack.kernels, &call.batch, &scan.outputs[index], &chunk, scan.hidden)
    move_states(scan, STORE, &call.last_h, &call.last_c)


cdef void run_frame(void* context, Py_ssize_t index, int worker) noexcept nogil:
    """A stream's single step, in a scan that was laid out once.

    It updates the call's first state in place, which must be padded f32.
    """
    cdef Scan* scan = <Scan*>context
    cdef const ForwardCall* call = scan.call
    scan.h = rows_at(<float*>call.first_h.view.data, call.first_h.view.row_stride // 4)
    scan.c = rows_at(<float*>call.first_c.view.data, call.first_c.view.row_stride // 4)
    requantize_state(scan)
    run_chunk(scan, &call.x, &scan.span, scan.span.rows)
    move(STORE, call.stack.kernels, &call.batch, &call.y, &scan.span, scan.hidden)
