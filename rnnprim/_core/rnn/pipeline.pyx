"""Shares the levels of a network among threads, when it has one direction and few rows.

Time is cut into pieces, and a level takes a piece once the level below is done with it. In each
round every thread takes one piece through one level. So threads meet once in many steps and hand
over only h, which pays however far apart their cores are.
"""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport divide_up, rp_offset, rp_rows
from rnnprim._core.base.memory cimport Arena, arena_at, borrow, give_back, take, take_rows
from rnnprim._core.base.team cimport DONE, INTERRUPTED, NO_MEMORY, share_out
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.scan cimport RnnScan, lay_out_scan, load_states, run_span, store_states
from rnnprim._core.rnn.schedule cimport row_group
from rnnprim._core.rnn.sequence cimport Sequence, packed_sequence, rows_before, zero_padding

cdef enum:
    LEAD = 3  # pieces that a level may be ahead of the next, each of which needs room


cdef struct Pipeline:
    RnnScan scan  # of the lowest level, over all steps
    Py_ssize_t piece_steps, pieces, scan_bytes
    char* scans  # scratch for each thread
    rp_rows h, c  # the states, level after level
    rp_rows between  # LEAD pieces of h above each level but the top one
    Py_ssize_t* done  # each level's count of pieces
    Py_ssize_t* chosen  # the levels of this round


cdef double lay_out(Pipeline* line, int threads, char* scratch) noexcept nogil:
    cdef const Stack* stack = line.scan.call.stack
    cdef Py_ssize_t rows = line.scan.span.rows
    cdef Arena arena = arena_at(scratch)
    line.scans = <char*>take(&arena, threads, line.scan_bytes)
    line.h = take_rows(&arena, stack.levels * rows, max(stack.outputs, stack.state_size))
    line.c = take_rows(&arena, stack.levels * rows, stack.hidden)
    line.between = take_rows(&arena, (stack.levels - 1) * LEAD * line.piece_steps * rows,
                             stack.outputs)
    line.done = <Py_ssize_t*>take(&arena, stack.levels, sizeof(Py_ssize_t))
    line.chosen = <Py_ssize_t*>take(&arena, threads, sizeof(Py_ssize_t))
    return arena.size


cdef Sequence above(const Pipeline* line, Py_ssize_t level, const RnnScan* scan) noexcept nogil:
    """A level's h, as a sequence of which only the piece that `scan` has in hand exists."""
    cdef Py_ssize_t slot = level * LEAD + line.done[scan.bottom] % LEAD
    cdef Py_ssize_t row = slot * line.piece_steps * scan.span.rows
    row -= rows_before(&scan.call.batch, scan.span.begin)
    return packed_sequence(rp_offset(line.between, row, 0), scan.call.stack.outputs)


cdef void run_piece(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Pipeline* line = <Pipeline*>context
    cdef RnnScan scan = line.scan
    cdef const Stack* stack = scan.call.stack
    cdef Py_ssize_t level = line.chosen[index], piece = line.done[level]
    scan.bottom, scan.top = level, level + 1
    scan.span.begin = line.piece_steps * (line.pieces - 1 - piece if stack.reverse else piece)
    scan.span.end = min(scan.span.begin + line.piece_steps, scan.span.end)
    if level:
        scan.input = above(line, level - 1, &scan)
    if scan.top < stack.levels:
        scan.outputs[0] = above(line, level, &scan)
    lay_out_scan(&scan, line.scans + worker * line.scan_bytes)
    scan.h = rp_offset(line.h, level * scan.span.rows, 0)
    scan.c = rp_offset(line.c, level * scan.span.rows, 0)
    if piece == 0:
        load_states(&scan)
    if run_span(&scan, worker) and piece == line.pieces - 1:
        store_states(&scan)


cdef int choose_levels(Pipeline* line, int threads) noexcept nogil:
    """Of those that can go on, the ones with the longest way to the end. Gives their count."""
    cdef Py_ssize_t levels = line.scan.call.stack.levels, level, place
    cdef const Py_ssize_t* done = line.done
    cdef int count = 0
    for level in range(levels):
        if (done[level] == (done[level - 1] if level else line.pieces)
                or level + 1 < levels and done[level] - done[level + 1] == LEAD):
            continue
        place = count
        while place and done[line.chosen[place - 1]] + line.chosen[place - 1] > done[level] + level:
            if place < threads:
                line.chosen[place] = line.chosen[place - 1]
            place -= 1
        if place < threads:
            line.chosen[place] = level
        count = min(count + 1, threads)
    return count


cdef Status run_pipeline(const ForwardCall* call, Py_ssize_t piece_steps, Py_ssize_t chunk_rows,
                         int threads) noexcept nogil:
    cdef Pipeline line
    memset(&line, 0, sizeof(line))
    cdef RnnScan* scan = &line.scan
    scan.call, scan.top, scan.span = call, 1, row_group(&call.batch, 0, 1)
    scan.input, scan.outputs[0], scan.stepper.members = call.x, call.y, 1
    scan.chunk_rows = max(scan.span.rows, min(chunk_rows, piece_steps * scan.span.rows))
    line.piece_steps, line.pieces = piece_steps, divide_up(scan.span.end, piece_steps)
    line.scan_bytes = <Py_ssize_t>min(lay_out_scan(scan, NULL), 2.0 ** 60)
    cdef char* scratch = <char*>borrow(lay_out(&line, threads, NULL))
    if scratch == NULL:
        return NO_MEMORY
    lay_out(&line, threads, scratch)
    memset(line.done, 0, call.stack.levels * sizeof(Py_ssize_t))

    cdef int index, count = choose_levels(&line, threads)
    while count and not (call.watch and call.watch.stopped):
        share_out(run_piece, &line, count, count)
        for index in range(count):
            line.done[line.chosen[index]] += 1
        count = choose_levels(&line, threads)
    zero_padding(call.stack.kernels, &call.batch, &call.y)
    give_back(scratch)
    return INTERRUPTED if call.watch and call.watch.stopped else DONE
