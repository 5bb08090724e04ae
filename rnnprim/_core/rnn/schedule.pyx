"""Cuts the steps of either pass into tasks for threads, by a fixed rule from the sizes.

Directions come first, and then rows or levels, since none of those waits for the others at each
step. Only when they are too few, and the weights are large, does a team split a forward step.
"""

from libc.math cimport sqrt

from rnnprim._core.base.kernels cimport divide_up, rp_round_up
from rnnprim._core.base.team cimport threads_for
from rnnprim._core.rnn.layer cimport bytes_of
from rnnprim._core.rnn.sequence cimport rows_before, span_of

cdef enum:
    # Recurrent weights for each member of a team: a step must outlast its hand-over many times.
    MEMBER_BYTES = 128 << 10
    # A task with a row for each this many bytes of recurrent weights beats a team.
    ROW_BYTES = 512 << 10
    # A pipeline's piece repays fetching its weights, and in f32 operations the threads' meeting.
    PIECE_STEPS = 8
    PIECE_WORK = 2_000_000
    # A team's steps through recurrent weights of this size are long, and its caches hold them best.
    TEAM_ONLY_BYTES = 2 << 20

cdef Schedule last_shared  # for tests


def take_last_shared():
    """For tests: the last schedule for several threads, or None if there was none since."""
    last = last_shared if last_shared.tasks else None
    last_shared.tasks = 0
    return last


cdef double work_of(const Stack* stack, const Batch* batch) noexcept nogil:
    """Of a forward call, in f32 operations."""
    cdef double steps = batch.steps, rows = rows_before(batch, batch.steps)
    return 2 * stack.weights * max(rows, STREAMING_ROWS * steps)


cdef int threads_of(const Stack* stack, const Batch* batch, int products) noexcept nogil:
    """For a whole call, in which each weight takes part in so many products for each step."""
    return threads_for(products * work_of(stack, batch))


cdef int members_for(const Stack* stack, const Batch* batch, int threads) noexcept nogil:
    cdef double size = bytes_of(stack.layers[0].weights.recurrent)
    cdef Py_ssize_t rows = <Py_ssize_t>min(max(size / ROW_BYTES, 1.0), 2.0 * STREAMING_ROWS)
    cdef Py_ssize_t tasks = stack.directions * max(1, batch.rows // rows)
    cdef int members = <int>min(<double>threads, size * min(batch.rows, 2) / MEMBER_BYTES)
    if batch.steps == 1 and size <= 2 * MEMBER_BYTES:
        return 1  # a small stream's frames would only wake the team and leave it spinning
    return members if 2 * members > 3 * tasks else 1


cdef Py_ssize_t piece_steps_for(const Stack* stack, const Batch* batch, int threads) noexcept nogil:
    """For a pipeline of the levels, or 0 where rows or a team serve better.

    Longer pieces fetch the weights less often, but leave threads idle at the start and the end.
    """
    global last_shared
    cdef Py_ssize_t steps = batch.lengths[0] if batch.lengths else batch.steps
    cdef Py_ssize_t others = max(batch.rows, <Py_ssize_t>members_for(stack, batch, threads))
    if (stack.directions > 1 or steps == 0 or batch.rows >= STREAMING_ROWS * threads
            or stack.levels < max(2, min(others, <Py_ssize_t>threads))
            or bytes_of(stack.layers[0].weights.recurrent) >= TEAM_ONLY_BYTES):
        return 0
    cdef double step_work = work_of(stack, batch) / (stack.levels * steps)
    cdef double piece = min(sqrt(stack.levels * steps), <double>GROUP_ROWS)
    piece = max(piece, <double>PIECE_STEPS, PIECE_WORK / step_work)
    if 3 * piece > steps:
        return 0
    last_shared = Schedule(1, 1, stack.levels, <int>min(<Py_ssize_t>threads, stack.levels), 1)
    return divide_up(steps, divide_up(steps, <Py_ssize_t>piece))


cdef Schedule schedule_for(Py_ssize_t rows, Py_ssize_t directions, int threads,
                           int members) noexcept nogil:
    global last_shared
    cdef Schedule s
    s.directions, s.groups, s.members = directions, 1, members
    if members > 1:
        threads = 1
    if rows > 1:
        s.groups = rp_round_up(divide_up(rows, GROUP_ROWS), divide_up(threads, directions))
        s.groups = min(rows, s.groups)
    s.tasks = s.groups * directions
    s.threads = <int>min(<Py_ssize_t>threads, s.tasks)
    if s.threads * s.members > 1:
        last_shared = s
    return s


cdef Py_ssize_t group_start(const Batch* batch, Py_ssize_t index, Py_ssize_t groups) noexcept nogil:
    cdef Py_ssize_t low = 0, high = batch.rows, middle
    if index == 0 or index == groups:
        return batch.rows if index else 0
    if batch.lengths == NULL:
        return batch.rows // groups * index + min(index, batch.rows % groups)
    # Each row counts one step more than it has, so that empty rows are dealt out too.
    cdef double rest = <double>(batch.rest[0] + batch.rows) * (groups - index) / groups
    while low < high:
        middle = (low + high) >> 1
        if batch.rest[middle] + batch.rows - middle - 0.5 * batch.lengths[middle] > rest:
            low = middle + 1
        else:
            high = middle
    return low


cdef Span row_group(const Batch* batch, Py_ssize_t index, Py_ssize_t groups) noexcept nogil:
    """One of `groups` runs of rows with about equal work, over all its steps. It may be empty."""
    cdef Py_ssize_t first = group_start(batch, index, groups)
    cdef Py_ssize_t rows = group_start(batch, index + 1, groups) - first
    if rows == 0:
        return span_of(0, 0, first, 0)
    return span_of(0, batch.lengths[first] if batch.lengths else batch.steps, first, rows)
