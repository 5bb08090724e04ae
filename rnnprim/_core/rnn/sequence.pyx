"""Moves pieces of strided, ragged sequences to and from the engine's dense f32 buffers."""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport rows_at, rp_block, rp_offset, rp_view_of

cdef enum:
    ZEROS = 1024

cdef float zeros[ZEROS]


cdef inline bint precedes(const Py_ssize_t* lengths, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return lengths[a] > lengths[b] or lengths[a] == lengths[b] and a < b


cdef void sort_rows(Batch* batch, const Py_ssize_t* lengths, Py_ssize_t* tables) noexcept nogil:
    """Gives a batch whose steps and rows are set these lengths, each from 0 to its steps.

    The batch then points into `tables`, which has room for 3 * rows + 1 numbers.
    """
    cdef Py_ssize_t rows = batch.rows, gap = rows, row, place, moved
    cdef Py_ssize_t* order = tables
    cdef Py_ssize_t* rest = tables + 2 * rows
    cdef bint ordered = True
    for row in range(rows):
        order[row] = row
    while gap > 1:  # Shell's sort, which needs no memory of its own
        gap = max(1, gap * 5 // 11)
        for row in range(gap, rows):
            place, moved = row, order[row]
            while place >= gap and precedes(lengths, moved, order[place - gap]):
                order[place], place, ordered = order[place - gap], place - gap, False
            order[place] = moved
    rest[rows] = 0
    for row in reversed(range(rows)):
        tables[rows + row] = lengths[order[row]]
        rest[row] = rest[row + 1] + lengths[order[row]]
    batch.lengths = NULL if rest[0] == rows * batch.steps else tables + rows
    batch.order, batch.rest = NULL if ordered else order, rest


cdef Sequence packed_sequence(rp_rows rows, Py_ssize_t width) noexcept nogil:
    cdef Sequence sequence
    sequence.view = rp_view_of(rows, 0, width)
    sequence.step_stride, sequence.packed, sequence.addend, sequence.index = 0, True, 0, NULL
    return sequence


cdef Sequence channels(Sequence sequence, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    if sequence.view.data:
        sequence.view = rp_block(&sequence.view, 0, first, 0, count)
    return sequence


cdef Py_ssize_t next_chunk(const Batch* batch, const Span* whole, Span* chunk,
                           Py_ssize_t capacity, bint leftwards) noexcept nogil:
    """Advances `chunk`, which starts empty, over as many steps as fit. Returns its live rows."""
    cdef Py_ssize_t edge, steps = 0, total = 0, rows
    if chunk.begin == chunk.end:
        edge = whole.end if leftwards else whole.begin
    else:
        edge = chunk.begin if leftwards else chunk.end
    cdef Py_ssize_t left = edge - whole.begin if leftwards else whole.end - edge
    if batch.lengths == NULL and left:
        steps = left if left * whole.rows <= capacity else capacity // whole.rows
        total = steps * whole.rows
    while steps < left:
        rows = alive_in(batch, whole, edge - steps - 1 if leftwards else edge + steps)
        if total + rows > capacity:
            break
        total += rows
        steps += 1
    if leftwards:
        chunk[0] = span_of(edge - steps, edge, whole.first, whole.rows)
    else:
        chunk[0] = span_of(edge, edge + steps, whole.first, whole.rows)
    return total


cdef inline void move_view(Move how, const rp_kernels* kernels, rp_view* outer,
                           Py_ssize_t addend, rp_rows buffer) noexcept nogil:
    cdef rp_view inner = rp_view_of(buffer, outer.rows, outer.columns)
    if how == LOAD:
        kernels.convert(&inner, outer)
    elif how == LOAD_ADD:
        kernels.accumulate(&inner, outer)
    elif how == STORE:
        kernels.convert(outer, &inner)
    else:
        kernels.accumulate(outer, &inner)
    if addend:
        outer.data += addend
        kernels.accumulate(&inner, outer)


cdef void move_step(Move how, const rp_kernels* kernels, const Batch* batch,
                    const Sequence* sequence, Py_ssize_t step, Py_ssize_t first, Py_ssize_t rows,
                    rp_rows buffer) noexcept nogil:
    cdef rp_view view = sequence.view
    cdef bint in_order = sequence.packed or not (sequence.index or batch.order)
    cdef Py_ssize_t row
    view.rows = rows if in_order else 1
    for row in range(min(rows, 1) if in_order else rows):
        view.data = address_of(batch, sequence, step, first + row)
        move_view(how, kernels, &view, sequence.addend, rp_offset(buffer, row, 0))


cdef rp_prefetch prefetch_for(const Batch* batch, const Sequence* sequence,
                              const Span* span) noexcept nogil:
    """The memory that moving this span will touch, or none if it is too scattered to list."""
    cdef const rp_view* view = &sequence.view
    cdef Py_ssize_t steps = span.end - span.begin, width = view.columns * view.column_stride
    cdef Py_ssize_t step_stride = sequence.step_stride, offset = span.begin * step_stride
    cdef rp_prefetch prefetch = rp_prefetch(0, 0, 0, 0, 0)
    if view.data == NULL or steps <= 0 or not 0 < view.column_stride <= 4:
        return prefetch
    if sequence.packed:
        step_stride = alive(batch, span.begin) * view.row_stride
        offset = rows_before(batch, span.begin) * view.row_stride
    elif batch.order and span.rows < batch.rows:
        return prefetch
    prefetch.start = <size_t>view.data + offset + span.first * view.row_stride
    if view.row_stride == width:
        prefetch.runs, prefetch.bytes, prefetch.stride = steps, span.rows * width, step_stride
    elif step_stride == width or steps == 1:
        prefetch.runs, prefetch.bytes, prefetch.stride = span.rows, steps * width, view.row_stride
    elif step_stride == span.rows * view.row_stride:
        prefetch.runs, prefetch.bytes, prefetch.stride = steps * span.rows, width, view.row_stride
    return prefetch


cdef void move(Move how, const rp_kernels* kernels, const Batch* batch, const Sequence* sequence,
               const Span* span, rp_rows buffer) noexcept nogil:
    """Loads a span of the sequence into the buffer, or stores it, in as few copies as can be."""
    cdef rp_view view = sequence.view
    cdef Py_ssize_t step, row, rows, steps = span.end - span.begin
    if view.data == NULL:
        return
    if batch.lengths == NULL and span.rows < steps:  # one copy for each row
        view.rows = steps
        view.row_stride = batch.rows * view.row_stride if sequence.packed else sequence.step_stride
        for row in range(span.rows):
            view.data = address_of(batch, sequence, span.begin, span.first + row)
            move_view(how, kernels, &view, sequence.addend,
                      rows_at(buffer.data + row * buffer.stride, span.rows * buffer.stride))
        return
    for step in range(span.begin, span.end):
        rows = alive_in(batch, span, step)
        move_step(how, kernels, batch, sequence, step, span.first, rows, buffer)
        buffer = rp_offset(buffer, rows, 0)


cdef void move_state(Move how, const rp_kernels* kernels, const Batch* batch, const Sequence* state,
                     Py_ssize_t index, const Span* span, rp_rows buffer) noexcept nogil:
    """Loads or stores the span's rows of one layer's state. Padding, or an absent state, is 0."""
    if how == LOAD:
        memset(buffer.data, 0, span.rows * buffer.stride * sizeof(float))
    if state.view.data:
        move_step(how, kernels, batch, state, index, span.first, span.rows, buffer)


cdef void zero_reset_rows(const Batch* batch, const Span* span, bint leftwards,
                          rp_rows buffer) noexcept nogil:
    """Zeroes those of the span's rows, all live, that are reset at its first step."""
    cdef Py_ssize_t row
    for row in range(span.rows if buffer.data else 0):
        if is_reset(batch, span.begin, span.first + row, leftwards):
            memset(rp_offset(buffer, row, 0).data, 0, buffer.stride * sizeof(float))


cdef void zero_padding(const rp_kernels* kernels, const Batch* batch,
                       const Sequence* sequence) noexcept nogil:
    """Writes 0 past each row's length."""
    cdef rp_view view = sequence.view, tail
    cdef Py_ssize_t row, column, length
    if batch.lengths == NULL or sequence.packed or view.data == NULL:
        return
    view.row_stride = sequence.step_stride
    for row in range(batch.rows):
        length, column = batch.lengths[row], 0
        view.data = address_of(batch, sequence, 0, row)
        while length < batch.steps and column < view.columns:
            tail = rp_block(&view, length, column, batch.steps - length,
                            min(<Py_ssize_t>ZEROS, view.columns - column))
            move_view(STORE, kernels, &tail, 0, rows_at(zeros, 0))
            column += ZEROS
