"""A forward call: one scan for each task of the schedule, a few layers at a time."""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport rp_offset
from rnnprim._core.base.memory cimport Arena, arena_at, borrow, give_back, take, take_rows
from rnnprim._core.base.team cimport BRIEF_WORK, DONE, INTERRUPTED, NO_MEMORY, share_out
from rnnprim._core.rnn.layer cimport bytes_of
from rnnprim._core.rnn.pipeline cimport run_pipeline
from rnnprim._core.rnn.scan cimport lay_out_scan, load_states, run_frame, run_span, store_states
from rnnprim._core.rnn.schedule cimport (
    Schedule, members_for, piece_steps_for, row_group, schedule_for, threads_of, work_of,
)
from rnnprim._core.rnn.sequence cimport (
    LOAD, STORE, Batch, Span, channels, move, next_chunk, packed_sequence, rows_before, span_of,
    zero_padding,
)
from rnnprim._core.rnn.turned cimport TURNED_STEPS, gains_by_turning, may_turn

cdef enum:
    # A chunk's z should stay in L2, yet have enough rows to pay for fetching the input weights.
    CHUNK_BYTES = 96 << 10
    CHUNK_ROWS = 128
    # A layer of this size may not stay in L2 from one single step to the next.
    RETRACE_BYTES = 384 << 10
    STEP_WORK = 5000  # even the smallest step takes as long as this many f32 operations


cdef struct ForwardJob:
    const ForwardCall* call
    Schedule schedule
    RnnScan tallest  # has the most rows, and the layers that the tasks in hand take
    Py_ssize_t scan_bytes
    char* scans  # scratch for each thread
    rp_rows between  # whole sequences of h, where a scan cannot go straight on
    Py_ssize_t slots  # how many


cdef void prepare(ForwardJob* job, const ForwardCall* call, int threads) noexcept nogil:
    cdef const Stack* stack = call.stack
    cdef const Batch* batch = &call.batch
    cdef Py_ssize_t rows = 0, index
    cdef int members = members_for(stack, batch, threads) if threads > 1 else 1
    job.call, job.schedule = call, schedule_for(batch.rows, stack.directions, threads, members)
    for index in range(job.schedule.groups if batch.lengths else 1):
        rows = max(rows, row_group(batch, index, job.schedule.groups).rows)

    cdef bint joins = stack.directions == 2 and not stack.separate
    cdef Py_ssize_t meetings = stack.levels - 1 if joins else 0  # of the two directions
    if stack.adds_directions and call.y.view.data:
        meetings += 1
    job.slots = 0 if call.record.saved.data else min(2, meetings)

    cdef RnnScan* scan = &job.tallest
    memset(scan, 0, sizeof(RnnScan))
    scan.call, scan.top = call, 1 if joins or call.record.saved.data else stack.levels
    scan.span.rows, scan.chunk_rows, scan.stepper.members = rows, rows, members
    if batch.steps > 1:
        scan.chunk_rows = min(rows * batch.steps,
                              max(rows * fewest_steps(call, rows), chunk_rows_for(stack)))
    else:
        scan.stepper.retraces = (bytes_of(stack.layers[0].weights.input)
                                 + bytes_of(stack.layers[0].weights.recurrent) > RETRACE_BYTES)


cdef Py_ssize_t fewest_steps(const ForwardCall* call, Py_ssize_t rows) noexcept nogil:
    cdef const Stack* stack = call.stack
    if call.record.saved.data or not may_turn(stack, rows):
        return 1
    return TURNED_STEPS if gains_by_turning(stack, stack.layers, rows, TURNED_STEPS, 1) else 1


cdef Py_ssize_t chunk_rows_for(const Stack* stack) noexcept nogil:
    return max(CHUNK_BYTES // (4 * stack.gate_columns), min(<Py_ssize_t>CHUNK_ROWS, stack.widest))


cdef double lay_out(ForwardJob* job, char* scratch) noexcept nogil:
    cdef const ForwardCall* call = job.call
    cdef Arena arena = arena_at(scratch)
    if scratch == NULL:
        job.scan_bytes = <Py_ssize_t>min(lay_out_scan(&job.tallest, NULL), 2.0 ** 60)
    job.scans = <char*>take(&arena, job.schedule.threads, job.scan_bytes)
    job.between = call.record.outputs
    if job.slots:
        job.between = take_rows(&arena, job.slots * rows_before(&call.batch, call.batch.steps),
                                2 * call.stack.outputs)
    return arena.size


cdef double scratch_for(const ForwardCall* call) noexcept nogil:
    """The bytes that the call needs on one thread."""
    cdef ForwardJob job
    prepare(&job, call, 1)
    return lay_out(&job, NULL)


cdef rp_rows outputs_of(const ForwardJob* job, Py_ssize_t level) noexcept nogil:
    cdef const Batch* batch = &job.call.batch
    cdef Py_ssize_t slot = level % job.slots if job.slots else level
    return rp_offset(job.between, slot * rows_before(batch, batch.steps), 0)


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


cdef void run_task(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const ForwardJob* job = <ForwardJob*>context
    cdef const ForwardCall* call = job.call
    cdef const Stack* stack = call.stack
    cdef RnnScan scan = job.tallest
    scan.direction = index & (stack.directions - 1)
    scan.span = row_group(&call.batch, index >> (stack.directions - 1), job.schedule.groups)
    scan.input = call.x
    if scan.bottom:
        scan.input = input_above(stack, outputs_of(job, scan.bottom - 1), scan.direction)

    cdef Py_ssize_t width = stack.outputs, first = scan.direction * width
    cdef bint is_top = scan.top == stack.levels
    if is_top and not stack.adds_directions:
        scan.outputs[0] = channels(call.y, first, width)
    if not is_top or call.record.saved.data or (stack.adds_directions and call.y.view.data):
        scan.outputs[1] = packed_sequence(rp_offset(outputs_of(job, scan.top - 1), 0, first), width)
    lay_out_scan(&scan, job.scans + worker * job.scan_bytes)
    load_states(&scan)
    if run_span(&scan, worker):
        store_states(&scan)


cdef void add_directions(void* context, Py_ssize_t index, int worker) noexcept nogil:
    """Adds the top layer's directions into y, through the room of a scan's input."""
    cdef const ForwardJob* job = <ForwardJob*>context
    cdef const ForwardCall* call = job.call
    cdef const Stack* stack = call.stack
    cdef Arena arena = arena_at(job.scans + worker * job.scan_bytes)
    cdef rp_rows buffer = take_rows(&arena, job.tallest.chunk_rows, stack.outputs)
    cdef Sequence top = summed(stack, outputs_of(job, stack.levels - 1))
    cdef Span span = row_group(&call.batch, index, job.schedule.groups), chunk = span_of(0, 0, 0, 0)
    while next_chunk(&call.batch, &span, &chunk, job.tallest.chunk_rows, False):
        move(LOAD, stack.kernels, &call.batch, &top, &chunk, buffer)
        move(STORE, stack.kernels, &call.batch, &call.y, &chunk, buffer)


cdef inline void take_turn(RnnScan* scan) noexcept nogil:
    if scan.stepper.retraces:
        scan.stepper.last_first = (<Stack*>scan.call.stack).turn = not scan.call.stack.turn


cdef bint is_brief(const ForwardCall* call) noexcept nogil:
    """Whether the call should keep the GIL."""
    return work_of(call.stack, &call.batch) + STEP_WORK * <double>call.batch.steps < BRIEF_WORK


cdef int threads_for_call(const ForwardCall* call) noexcept nogil:
    return 1 if call.serial else threads_of(call.stack, &call.batch, 1)


cdef bint prepare_frame(RnnScan* frame, const ForwardCall* call) noexcept nogil:
    """For a call of one step that has its scratch. False if it takes several scans."""
    cdef ForwardJob job
    prepare(&job, call, 1)
    frame[0] = job.tallest
    frame.span = row_group(&call.batch, 0, 1)
    if job.schedule.tasks == 1:
        lay_out_scan(frame, call.scratch)
    return job.schedule.tasks == 1


cdef void forward_frame(RnnScan* frame) noexcept nogil:
    take_turn(frame)
    share_out(run_frame, frame, 1, 1)


cdef Status forward(const ForwardCall* call) noexcept nogil:
    return forward_on(call, threads_for_call(call))


cdef Status forward_on(const ForwardCall* call, int threads) noexcept nogil:
    cdef const Stack* stack = call.stack
    if call.batch.rows == 0:
        return DONE
    cdef Py_ssize_t piece_steps = 0
    if threads > 1 and call.record.saved.data == NULL:
        piece_steps = piece_steps_for(stack, &call.batch, threads)
    if piece_steps:
        return run_pipeline(call, piece_steps, chunk_rows_for(stack), threads)
    cdef ForwardJob job
    prepare(&job, call, threads)
    cdef double size = lay_out(&job, NULL)
    cdef char* scratch = call.scratch if size <= call.scratch_size else <char*>borrow(size)
    if scratch == NULL:
        return NO_MEMORY
    lay_out(&job, scratch)

    cdef RnnScan* scan = &job.tallest
    cdef bint stopped = False
    take_turn(scan)
    while scan.bottom < stack.levels and not stopped:
        share_out(run_task, &job, job.schedule.tasks, job.schedule.threads)
        scan.bottom, scan.top = scan.top, 2 * scan.top - scan.bottom
        stopped = call.watch != NULL and call.watch.stopped
    if stack.adds_directions and call.y.view.data and not stopped:
        share_out(add_directions, &job, job.schedule.groups, job.schedule.threads)
    zero_padding(stack.kernels, &call.batch, &call.y)
    if scratch != call.scratch:
        give_back(scratch)
    return INTERRUPTED if stopped else DONE
