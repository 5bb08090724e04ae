"""The forward time loop.

Time passes in chunks. Each chunk goes through all the scan's layers, so scratch does not grow with
the sequence. For each layer, one product takes the whole chunk's input to z, and then each step
adds the recurrent product and runs the cell. `run_layer` chooses among the ways to do that.
"""

from rnnprim._core.base.kernels cimport (
    RP_DOT_F32, RP_PANEL, copy_rows, rows_at, rp_offset, rp_run, rp_step, rp_view, rp_view_of,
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
from rnnprim._core.rnn.turned cimport gains_by_turning, may_turn, turned_floats


cdef double lay_out_scan(RnnScan* scan, char* scratch) noexcept nogil:
    cdef const Stack* stack = scan.call.stack
    cdef Stepper* s = &scan.stepper
    cdef Arena arena = arena_at(scratch)
    cdef Py_ssize_t rows = scan.span.rows, states = rows * (scan.top - scan.bottom)
    cdef Py_ssize_t chunk = scan.chunk_rows, leaping = 0, level
    if scan.call.batch.steps > 2:
        for level in range(stack.levels):
            if leap_rows(&stack.layers[level * stack.directions], s.members):
                leaping = chunk
    scan.x = take_rows(&arena, chunk, stack.widest)
    scan.attention = rows_at(  # the turned loop reads it in vectors
        <float*>take(&arena, chunk + RP_PANEL if stack.cell.attends else 0, sizeof(float)), 1
    )
    scan.z = take_rows(&arena, chunk, stack.gate_columns)
    scan.hidden = take_rows(&arena, chunk, stack.widest)
    scan.zh = take_rows(&arena, max(rows, leaping) if stack.cell.keeps_zh else 0,
                        stack.gate_columns)
    scan.lower = take_rows(&arena, max(leaping, 1), stack.gate_columns)
    s.middle = take_rows(&arena, rows, stack.hidden)
    scan.h = take_rows(&arena, states, max(stack.outputs, stack.state_size))
    scan.c = take_rows(&arena, states if stack.cell.has_c else 0, stack.hidden)
    s.room = 0
    if stack.narrows:  # a few spare rows keep the members' terms off each other's cache lines
        s.room = chunk + rows * (2 if leaping else 1) + (4 if s.members > 1 else 0)
    s.stack, s.narrowed = stack, take_operand(&arena, s.members * s.room, stack.widest)
    scan.turned = NULL
    if may_turn(stack, rows) and s.members == 1 and scan.call.record.saved.data == NULL:
        scan.turned = <float*>take(&arena, turned_floats(stack, rows), sizeof(float))
    return arena.size


cdef enum:
    # A fused loop forms the product of this many inputs while it waits for h. A GEMM does more.
    FUSED_INPUTS = 16


cdef bint has_fused = False, has_turned = False  # for tests


cdef inline void note_way(bint* taken) noexcept nogil:
    if not taken[0]:  # threads that only read it share its cache line freely
        taken[0] = True


def take_has_turned():
    """For tests: whether rows have been in the lanes since this was last asked."""
    global has_turned
    turned, has_turned = has_turned, False
    return turned


def take_has_fused():
    """For tests: whether a fused loop has run since this was last asked."""
    global has_fused
    fused, has_fused = has_fused, False
    return fused


# One layer's progress through one chunk. The stepper has the arrays of the step in hand.
cdef struct Walk:
    RnnScan* scan
    const Batch* batch
    const Span* chunk
    rp_rows state, saved  # this layer's h between chunks, and its saved gates or NULL
    bint leftwards
    Py_ssize_t onwards  # what a step adds to the time: 1 or -1
    Py_ssize_t time, left  # the step in hand, and how many remain with it
    Py_ssize_t offset  # its first row in the chunk's buffers


cdef Py_ssize_t steps_alike(const Walk* w) noexcept nogil:
    """How many steps, from the one in hand on, have its rows and no further reset."""
    cdef Py_ssize_t count, time = w.time, live = alive_in(w.batch, w.chunk, time)
    if w.batch.lengths or w.batch.resets.view.data:
        for count in range(1, w.left):
            time += w.onwards
            if not continues(w, time, live):
                return count
    return w.left


cdef inline bint continues(const Walk* w, Py_ssize_t time, Py_ssize_t live) noexcept nogil:
    """Whether this step takes just the `live` rows of the one before it, with their states."""
    return (alive_in(w.batch, w.chunk, time) == live
            and not any_reset(w.batch, time, w.chunk.first, live, w.leftwards))


cdef void reset_rows(const Walk* w, Py_ssize_t live) noexcept nogil:
    cdef const Stepper* s = &w.scan.stepper
    cdef Span span = span_of(w.time, w.time + 1, w.chunk.first, live)
    cdef rp_view h = rp_view_of(s.step.h, live, s.layer.state_size)
    zero_reset_rows(w.batch, &span, w.leftwards, s.step.h)
    zero_reset_rows(w.batch, &span, w.leftwards, s.step.c)
    if s.stack.fixed:  # 8 bits may not hold 0 exactly
        s.stack.kernels.requantize(&h, s.stack.fixed)


cdef inline void return_state(const Walk* w) noexcept nogil:
    cdef Stepper* s = &w.scan.stepper
    copy_rows(s.stack.kernels, w.state, s.step.h, s.step.rows, s.layer.outputs)
    s.step.h = w.state


cdef inline void begin_step(Walk* w) noexcept nogil:
    """Points the stepper at the step in hand.

    h is read where the step before left it. It returns to the state when rows end, begin or are
    reset.
    """
    cdef RnnScan* scan = w.scan
    cdef rp_step* step = &scan.stepper.step
    cdef Py_ssize_t live = alive_in(w.batch, w.chunk, w.time)
    cdef bint resets = any_reset(w.batch, w.time, w.chunk.first, live, w.leftwards)
    if step.h.data != w.state.data and (resets or live != step.rows):
        return_state(w)
    if resets:
        reset_rows(w, live)
    if w.leftwards:
        w.offset -= live
    step.rows = live
    step.z, step.out = rp_offset(scan.z, w.offset, 0), rp_offset(scan.hidden, w.offset, 0)
    if scan.stepper.layer.cell.attends:
        step.attention = rp_offset(scan.attention, w.offset, 0)
    if w.saved.data:
        step.saved = rp_offset(w.saved, rows_before(w.batch, w.time), 0)
        scan.stepper.prefetches[0] = prefetch_of(step.saved, live)


cdef inline void end_steps(Walk* w, Py_ssize_t count) noexcept nogil:
    """Moves past this many steps, which had the rows of the one in hand."""
    cdef rp_step* step = &w.scan.stepper.step
    w.offset += w.onwards * step.rows * (count - 1)
    step.h = rp_offset(w.scan.hidden, w.offset, 0)
    if not w.leftwards:
        w.offset += step.rows
    w.time += w.onwards * count
    w.left -= count


cdef inline void walk_by_steps(Walk* w) noexcept nogil:
    """The plain way: a product and the cell's stage for each step."""
    cdef Stepper* s = &w.scan.stepper
    if not s.retraces:
        run_phase(multiply_input, s, s.members)
    while w.left:
        begin_step(w)
        run_step(s)
        end_steps(w, 1)


cdef inline bint has_fused_loop(const Layer* layer, Py_ssize_t rows) noexcept nogil:
    return (layer.is_plain and layer.cell.loop_for != NULL
            and layer.cell.loop_for(rows, layer.hidden) != NULL)


cdef void walk_fused(Walk* w) noexcept nogil:
    """A tiny layer: one loop of cells/fused.h for each run of like steps."""
    cdef Stepper* s = &w.scan.stepper
    cdef const Layer* layer = s.layer
    cdef rp_rows x = rows_at(<float*>s.x.data, s.x.row_stride // 4)
    cdef rp_run run
    cdef bint fuses_input = layer.weights.input.precision == RP_DOT_F32 and (
        layer.inputs <= FUSED_INPUTS or s.x.rows == 1
    )
    note_way(&has_fused)
    if not fuses_input:
        run_phase(multiply_input, s, s.members)
    run.step, run.recurrent, run.late = &s.step, layer.weights.recurrent, layer.weights.late
    run.input = layer.weights.input if fuses_input else NULL
    run.zh_bias = layer.bias + layer.cell.gates * layer.gate_stride
    while w.left:
        begin_step(w)
        run.steps, run.onwards = steps_alike(w), w.onwards * s.step.rows
        run.x = rp_offset(x, w.offset, 0)
        run.start = rows_at(layer.bias, 0) if fuses_input else s.step.z
        layer.cell.loop_for(s.step.rows, layer.hidden)(&run)
        end_steps(w, run.steps)


cdef void walk_turned(Walk* w) noexcept nogil:
    """A small layer with many rows: the loop of gemm/turned.h for each run of like steps."""
    cdef Stepper* s = &w.scan.stepper
    cdef const Layer* layer = s.layer
    cdef rp_rows x = rows_at(<float*>s.x.data, s.x.row_stride // 4)
    cdef bint has_weights = False
    cdef rp_run run
    note_way(&has_turned)
    run.step, run.start, run.prefetches = &s.step, rows_at(layer.bias, 0), s.prefetches
    run.input, run.recurrent = layer.weights.input, layer.weights.recurrent
    run.late, run.zh_bias = layer.weights.late, layer.bias + layer.cell.gates * layer.gate_stride
    while w.left:
        begin_step(w)
        run.steps, run.onwards = steps_alike(w), w.onwards * s.step.rows
        run.x = rp_offset(x, w.offset, 0)
        s.stack.kernels.run_turned(&run, layer.cell, w.scan.turned, has_weights)
        has_weights = True
        end_steps(w, run.steps)


cdef void leap_or_step(const Walk* w, Leap* now, Py_ssize_t most_rows) noexcept nogil:
    """Finishes the step in hand, and begins the next one too if that has the same few rows."""
    cdef RnnScan* scan = w.scan
    cdef Stepper* s = &scan.stepper
    cdef Py_ssize_t live = s.step.rows
    if most_rows:
        s.step.zh = rp_offset(scan.zh, w.offset if s.layer.cell.keeps_zh else 0, 0)
        now.lower = rp_offset(scan.lower, w.offset, 0)
    now.next = 0
    # One product reads both steps' h, so this one's must lie beside the next one's.
    if (live <= most_rows and s.step.h.data != w.state.data and w.left > 1
            and continues(w, w.time + w.onwards, live)):
        now.next = w.onwards * live
    if now.next or now.done != NEITHER:
        leap(now)
    else:
        run_step(s)


cdef void walk_by_leaps(Walk* w, Py_ssize_t most_rows) noexcept nogil:
    """Large weights: steps of few rows share each reading of them, as leap.pyx tells."""
    cdef Stepper* s = &w.scan.stepper
    cdef Leap now
    now.stepper, now.done = s, NEITHER
    run_phase(multiply_input, s, s.members)
    while w.left:
        begin_step(w)
        leap_or_step(w, &now, most_rows)
        end_steps(w, 1)


cdef void walk_alone(Walk* w, Py_ssize_t most_rows) noexcept nogil:
    """Like `walk_by_leaps`, but wherever one row is left it takes the faster loop of alone.pyx."""
    cdef Stepper* s = &w.scan.stepper
    cdef Py_ssize_t count
    cdef Leap now
    now.stepper, now.done = s, NEITHER
    run_phase(multiply_input, s, s.members)
    while w.left:
        begin_step(w)
        count = steps_alike(w) if s.step.rows == 1 else 1
        if count > 1:
            leap_alone(s, w.scan.lower.data, count, w.onwards)
        else:
            leap_or_step(w, &now, most_rows)
        end_steps(w, count)


cdef void walk_in_relay(Walk* w) noexcept nogil:
    """One row with no reset: a thread leaps, while another forms the input product ahead of it."""
    begin_step(w)
    leap_in_relay(&w.scan.stepper, w.scan.lower.data, w.onwards)
    end_steps(w, w.left)


cdef inline void begin_walk(Walk* w, RnnScan* scan, Py_ssize_t level, const Span* chunk,
                            Py_ssize_t rows) noexcept nogil:
    cdef Stepper* s = &scan.stepper
    cdef rp_step* step = &s.step
    cdef Py_ssize_t index = level * s.stack.directions + scan.direction
    cdef Py_ssize_t state_row = (level - scan.bottom) * chunk.rows
    w.scan, w.batch, w.chunk, w.left = scan, &scan.call.batch, chunk, chunk.end - chunk.begin
    w.leftwards = runs_leftwards(s.stack, scan.direction)
    if w.leftwards:
        w.onwards, w.time, w.offset = -1, chunk.end - 1, rows
    else:
        w.onwards, w.time, w.offset = 1, chunk.begin, 0
    w.state = rp_offset(scan.h, state_row, 0)
    w.saved = rp_offset(scan.call.record.saved,
                        index * rows_before(w.batch, w.batch.steps) + chunk.first, 0)

    s.layer = &s.stack.layers[index]
    s.x = rp_view_of(scan.x, rows, s.layer.inputs)
    step.gate_stride, step.activations = s.layer.gate_stride, &s.stack.activations
    step.peephole, step.z, step.zh, step.h = s.layer.peephole, scan.z, scan.zh, w.state
    if s.layer.cell.has_c:
        step.c = rp_offset(scan.c, state_row, 0)


cdef void run_layer(RnnScan* scan, Py_ssize_t level, const Span* chunk,
                    Py_ssize_t rows) noexcept nogil:
    """Takes a chunk of `rows` live rows through one layer, to scan.hidden, by one of the ways."""
    cdef Walk w
    if level != scan.bottom:  # the h of the layer below is this one's x
        scan.x, scan.hidden = scan.hidden, scan.x
    begin_walk(&w, scan, level, chunk, rows)

    cdef const Layer* layer = scan.stepper.layer
    cdef int members = scan.stepper.members
    cdef bint trains = w.saved.data != NULL
    cdef Py_ssize_t most_rows = leap_rows(layer, members) if w.batch.steps > 2 else 0
    if scan.stepper.retraces:
        walk_by_steps(&w)
    elif not trains and has_fused_loop(layer, chunk.rows):
        walk_fused(&w)
    elif scan.turned and gains_by_turning(scan.call.stack, layer, rows // w.left, w.left,
                                          1 if steps_alike(&w) == w.left else w.left):
        walk_turned(&w)
    # In training, rows of other groups would lie between the saved steps of a single one.
    elif goes_alone(layer, members) and (w.batch.rows == 1 or not trains):
        if members > 1 and rows == w.left > 2 and steps_alike(&w) == w.left:
            walk_in_relay(&w)
        else:
            walk_alone(&w, most_rows)
    elif most_rows:
        walk_by_leaps(&w, most_rows)
    else:
        walk_by_steps(&w)
    return_state(&w)


cdef void move_states(const RnnScan* scan, Move how, const Sequence* h,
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


cdef inline void requantize_state(const RnnScan* scan) noexcept nogil:
    cdef const Stack* stack = scan.call.stack
    cdef rp_view h
    if stack.fixed:
        h = rp_view_of(scan.h, (scan.top - scan.bottom) * scan.span.rows, stack.state_size)
        stack.kernels.requantize(&h, stack.fixed)


cdef inline void run_chunk(RnnScan* scan, const Sequence* input, const Span* chunk,
                           Py_ssize_t rows) noexcept nogil:
    cdef const ForwardCall* call = scan.call
    cdef Py_ssize_t level
    move(LOAD, call.stack.kernels, &call.batch, input, chunk, scan.x)
    if call.stack.cell.attends:
        move(LOAD, call.stack.kernels, &call.batch, &call.attention, chunk, scan.attention)
    for level in range(scan.bottom, scan.top):
        run_layer(scan, level, chunk, rows)


cdef void load_states(const RnnScan* scan) noexcept nogil:
    move_states(scan, LOAD, &scan.call.first_h, &scan.call.first_c)
    requantize_state(scan)


cdef void store_states(const RnnScan* scan) noexcept nogil:
    move_states(scan, STORE, &scan.call.last_h, &scan.call.last_c)


cdef bint run_span(RnnScan* scan, int worker) noexcept nogil:
    """Goes on from the scan's states. False if a signal has stopped it."""
    cdef const ForwardCall* call = scan.call
    cdef bint leftwards = runs_leftwards(call.stack, scan.direction)
    cdef Span chunk, ahead = span_of(0, 0, 0, 0)
    cdef Py_ssize_t rows, following, index
    following = next_chunk(&call.batch, &scan.span, &ahead, scan.chunk_rows, leftwards)
    while following:
        if interrupted(call.watch, worker):
            return False
        chunk, rows = ahead, following
        following = next_chunk(&call.batch, &scan.span, &ahead, scan.chunk_rows, leftwards)
        if rows > 1:
            scan.stepper.prefetches[1] = prefetch_for(&call.batch, &scan.outputs[0], &chunk)
            scan.stepper.prefetches[2] = prefetch_for(&call.batch, &scan.outputs[1], &chunk)
            scan.stepper.prefetches[3] = prefetch_for(&call.batch, &scan.input, &ahead)
        run_chunk(scan, &scan.input, &chunk, rows)
        for index in range(2):
            move(STORE, call.stack.kernels, &call.batch, &scan.outputs[index], &chunk, scan.hidden)
    return True


cdef void run_frame(void* context, Py_ssize_t index, int worker) noexcept nogil:
    """A stream's single step, in a scan that was laid out once.

    It updates the call's first state in place, which must be padded f32.
    """
    cdef RnnScan* scan = <RnnScan*>context
    cdef const ForwardCall* call = scan.call
    scan.h = rows_at(<float*>call.first_h.view.data, call.first_h.view.row_stride // 4)
    scan.c = rows_at(<float*>call.first_c.view.data, call.first_c.view.row_stride // 4)
    requantize_state(scan)
    run_chunk(scan, &call.x, &scan.span, scan.span.rows)
    move(STORE, call.stack.kernels, &call.batch, &call.y, &scan.span, scan.hidden)
