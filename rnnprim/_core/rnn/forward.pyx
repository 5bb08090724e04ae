"""Cuts a call into scans and deals them to threads, by a fixed rule from the sizes.

Directions come first and then rows, since neither needs a barrier. Only when those are too few, and
the weights are large, does a team split the units of one scan.
"""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport divide_up, rp_offset, rp_round_up
from rnnprim._core.rnn.layer cimport bytes_of
from rnnprim._core.base.memory cimport Arena, arena_at, borrow, give_back, take, take_rows
from rnnprim._core.rnn.scan cimport (
    Scan, lay_out_frame, run_alone, run_as_member, run_frame, scratch_size,
)
from rnnprim._core.rnn.sequence cimport (
    LOAD, STORE, Batch, Span, channels, move, next_chunk, packed_sequence, row_group, rows_before,
    span_of, zero_padding,
)
from rnnprim._core.base.team cimport (
    DONE, INTERRUPTED, NO_MEMORY, parallel_for, run_team, threads_for,
)

cdef enum:
    # Rows of one scan. More reuse each weight more; fewer keep a step's z in cache.
    GROUP_ROWS = 96
    # A chunk's z should stay in L2, yet have enough rows to pay for fetching the input weights.
    CHUNK_BYTES = 96 << 10
    CHUNK_ROWS = 128
    # Recurrent weights for each member of a team: a step must outlast its barrier many times.
    MEMBER_BYTES = 128 << 10
    # A scan with a row for each this many bytes of recurrent weights beats a team's barriers.
    ROW_BYTES = 512 << 10
    # A step of one row, which waits for the weights, takes as long as one of this many.
    STREAMING_ROWS = 4
    # A layer of this size may not stay in L2 from one single step to the next.
    RETRACE_BYTES = 384 << 10


cdef struct Schedule:
    const Call* call
    int threads, members  # threads that take scans, or members that share each; one of them is 1
    Py_ssize_t groups  # of rows
    Py_ssize_t stride  # layers in each scan
    Scan widest  # has the most rows and input channels
    Py_ssize_t scan_bytes
    char* scans  # scratch for each thread
    rp_rows between  # whole sequences of h, where a scan cannot go straight on
    Py_ssize_t slots  # how many
    Py_ssize_t bottom  # the layer that the current scans start from


cdef int team_for(const Stack* stack, const Batch* batch, int threads) noexcept nogil:
    cdef double size = bytes_of(stack.layers[0].weights.recurrent)
    cdef Py_ssize_t rows = <Py_ssize_t>min(max(size / ROW_BYTES, 1.0), 2.0 * STREAMING_ROWS)
    cdef Py_ssize_t scans = stack.directions * max(1, batch.rows // rows)
    cdef int members = <int>min(<double>threads, size * min(batch.rows, 2) / MEMBER_BYTES)
    if batch.steps == 1 and size <= 2 * MEMBER_BYTES:
        return 1  # a small stream's frames would only wake the team and leave it spinning
    return members if 2 * members > 3 * scans else 1


cdef inline int threads_of(const Call* call) noexcept nogil:
    cdef double steps = call.batch.steps, rows = rows_before(&call.batch, call.batch.steps)
    if call.serial:
        return 1
    return threads_for(2 * call.stack.weights * max(rows, STREAMING_ROWS * steps))


cdef Schedule schedule_for(const Call* call) noexcept nogil:
    cdef const Stack* stack = call.stack
    cdef const Batch* batch = &call.batch
    cdef Py_ssize_t rows = 0, index
    cdef Schedule s
    s.call, s.threads, s.members, s.groups = call, threads_of(call), 1, 1
    if s.threads > 1:
        s.members = team_for(stack, batch, s.threads)
    if s.members > 1:
        s.threads = 1
    if batch.rows > 1:
        s.groups = min(batch.rows, rp_round_up(
            divide_up(batch.rows, GROUP_ROWS), divide_up(s.threads, stack.directions)
        ))
    s.threads = min(s.threads, s.groups * stack.directions)
    for index in range(s.groups if batch.lengths else 1):
        rows = max(rows, row_group(batch, index, s.groups).rows)

    cdef bint joins = stack.directions == 2 and not stack.separate
    s.stride = 1 if joins or call.record.saved.data else stack.levels
    s.slots = 0
    if not call.record.saved.data:
        s.slots = min(2, (stack.levels - 1) * joins
                      + (stack.adds_directions and call.y.view.data != NULL))

    cdef Scan* scan = &s.widest
    memset(scan, 0, sizeof(Scan))
    scan.call, scan.top, scan.members = call, s.stride, s.members
    scan.span.rows, scan.input.view.columns, scan.chunk_rows = rows, stack.widest, rows
    if batch.steps > 1:
        scan.chunk_rows = min(rows * batch.steps, max(rows, chunk_rows_for(stack)))
    else:
        scan.retraces = (bytes_of(stack.layers[0].weights.input)
                         + bytes_of(stack.layers[0].weights.recurrent) > RETRACE_BYTES)
    return s


cdef Py_ssize_t chunk_rows_for(const Stack* stack) noexcept nogil:
    cdef Py_ssize_t row_bytes = 4 * stack.cell.gates * stack.gate_stride
    return max(CHUNK_BYTES // row_bytes, min(<Py_ssize_t>CHUNK_ROWS, stack.widest))


cdef double lay_out(Schedule* s, char* scratch) noexcept nogil:
    cdef const Call* call = s.call
    cdef Arena arena = arena_at(scratch)
    cdef double size = scratch_size(&s.widest)
    s.scan_bytes = <Py_ssize_t>min(size, 2.0 ** 60)
    s.scans = <char*>take(&arena, s.threads, s.scan_bytes)
    s.between = call.record.outputs
    if s.slots:
        s.between = take_rows(&arena, s.slots * rows_before(&call.batch, call.batch.steps),
                              2 * call.stack.outputs)
    return arena.size


cdef double scratch_for(const Call* call) noexcept nogil:
    cdef Schedule s = schedule_for(call)
    return lay_out(&s, NULL)


cdef rp_rows outputs_of(const Schedule* s, Py_ssize_t layer) noexcept nogil:
    cdef const Batch* batch = &s.call.batch
    cdef Py_ssize_t slot = layer % s.slots if s.slots else layer
    return rp_offset(s.between, slot * rows_before(batch, batch.steps), 0)


cdef Sequence input_above(const Stack* stack, rp_rows outputs, Py_ssize_t direction) noexcept nogil:
    """What one direction of the next layer reads of a layer's outputs."""
    cdef Sequence both = packed_sequence(outputs, stack.directions * stack.outputs)
    if stack.separate:
        return channels(both, direction * stack.outputs, stack.outputs)
    return summed(stack, outputs) if stack.adds_directions else both


cdef Sequence summed(const Stack* stack, rp_rows outputs) noexcept nogil:
    cdef Sequence sequence = packed_sequence(outputs, stack.outputs)
    sequence.addend = stack.outputs * sizeof(float)
    return sequence


cdef void run_scan(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Schedule* s = <Schedule*>context
    cdef const Call* call = s.call
    cdef const Stack* stack = call.stack
    cdef Scan scan = s.widest
    scan.bottom, scan.top = s.bottom, s.bottom + s.stride
    scan.direction = index & (stack.directions - 1)
    scan.span = row_group(&call.batch, index >> (stack.directions - 1), s.groups)
    scan.scratch = s.scans + worker * s.scan_bytes
    scan.input = call.x
    if scan.bottom:
        scan.input = input_above(stack, outputs_of(s, scan.bottom - 1), scan.direction)

    cdef Py_ssize_t width = stack.outputs, first = scan.direction * width
    cdef bint is_top = scan.top == stack.levels
    if is_top and not stack.adds_directions:
        scan.outputs[0] = channels(call.y, first, width)
    if not is_top or call.record.saved.data or (stack.adds_directions and call.y.view.data):
        scan.outputs[1] = packed_sequence(
            rp_offset(outputs_of(s, scan.top - 1), 0, first), width
        )

    if s.members > 1:
        run_team(run_as_member, &scan, s.members)
    else:
        run_alone(&scan, worker)


cdef void finish_rows(void* context, Py_ssize_t index, int worker) noexcept nogil:
    """Adds the top layer's directions into y, through the room of a scan's input."""
    cdef const Schedule* s = <Schedule*>context
    cdef const Call* call = s.call
    cdef const Stack* stack = call.stack
    cdef Arena arena = arena_at(s.scans + worker * s.scan_bytes)
    cdef rp_rows buffer = take_rows(&arena, s.widest.chunk_rows, stack.outputs)
    cdef Sequence top = summed(stack, outputs_of(s, stack.levels - 1))
    cdef Span span = row_group(&call.batch, index, s.groups), chunk = span_of(0, 0, 0, 0)
    while next_chunk(&call.batch, &span, &chunk, s.widest.chunk_rows, False):
        move(LOAD, stack.kernels, &call.batch, &top, &chunk, buffer)
        move(STORE, stack.kernels, &call.batch, &call.y, &chunk, buffer)


cdef inline void take_turn(Scan* scan) noexcept nogil:
    if scan.retraces:
        scan.turn = (<Stack*>scan.call.stack).turn = not scan.call.stack.turn


cdef bint prepare_frame(Frame* frame, const Call* call) noexcept nogil:
    """For a serial call of one step that has its scratch. False if it takes several scans."""
    cdef Schedule s = schedule_for(call)
    frame.scan = s.widest
    frame.scan.span, frame.scan.scratch = row_group(&call.batch, 0, 1), call.scratch
    if s.groups == 1:
        lay_out_frame(frame)
    return s.groups == 1


cdef bint forward_frame(const Call* call) noexcept nogil:
    """Runs a stream's call in its frame, if that is all it needs."""
    if call.frame == NULL or call.batch.steps != 1 or threads_of(call) > 1:
        return False
    take_turn(&(<Frame*>call.frame).scan)
    parallel_for(run_frame, call.frame, 1, 1)
    return True


cdef Status forward(const Call* call) noexcept nogil:
    cdef const Stack* stack = call.stack
    if call.batch.rows == 0:
        return DONE
    cdef Schedule s = schedule_for(call)
    cdef double size = lay_out(&s, NULL)
    cdef char* scratch = call.scratch if size <= call.scratch_size else <char*>borrow(size)
    if scratch == NULL:
        return NO_MEMORY
    lay_out(&s, scratch)

    take_turn(&s.widest)
    cdef bint stopped = False
    s.bottom = 0
    while s.bottom < stack.levels and not stopped:
        parallel_for(run_scan, &s, s.groups * stack.directions, s.threads)
        s.bottom += s.stride
        stopped = call.watch != NULL and call.watch.stopped
    if stack.adds_directions and call.y.view.data and not stopped:
        parallel_for(finish_rows, &s, s.groups, s.threads)
    zero_padding(stack.kernels, &call.batch, &call.y)
    if scratch != call.scratch:
        give_back(scratch)
    return INTERRUPTED if stopped else DONE
