from rnnprim._core.base.kernels cimport rp_prefetch, rp_kernels, rp_rows, rp_view


# A vector for each step and row. A state is one too, with a step for each layer and direction.
cdef struct Sequence:
    rp_view view  # of step 0; absent if its data is NULL
    Py_ssize_t step_stride
    bint packed  # each step has only its live rows, in the engine's order, after the step before
    const Py_ssize_t* index  # the array's row for each of the engine's; NULL for the batch's order
    Py_ssize_t addend  # if not 0, reading adds the vector that lies this many bytes further on


# The engine numbers rows longest first, so that those alive at any step are the first ones.
cdef struct Batch:
    Py_ssize_t steps, rows
    const Py_ssize_t* lengths  # of each row; NULL if all have `steps`
    const Py_ssize_t* rest  # rest[i] is the sum of lengths[i:]
    const Py_ssize_t* order  # the caller's number for each row; NULL if it is the same
    Sequence resets  # a byte that is not 0 where a step starts a new sequence; may be absent


# Steps begin to end of some rows. A buffer holds their live rows packed, step after step.
cdef struct Span:
    Py_ssize_t begin, end, first, rows


cdef enum Move:
    LOAD, LOAD_ADD, STORE, STORE_ADD


cdef inline Py_ssize_t alive(const Batch* batch, Py_ssize_t step) noexcept nogil:
    """How many rows reach this step."""
    cdef Py_ssize_t low = 0, high = batch.rows, middle
    if batch.lengths == NULL:
        return batch.rows if step < batch.steps else 0
    while low < high:
        middle = (low + high) >> 1
        if batch.lengths[middle] > step:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline Py_ssize_t alive_in(const Batch* batch, const Span* span,
                                Py_ssize_t step) noexcept nogil:
    return max(0, min(span.rows, alive(batch, step) - span.first))


cdef inline Py_ssize_t rows_before(const Batch* batch, Py_ssize_t step) noexcept nogil:
    """The live rows of all earlier steps: where this one starts in a packed sequence."""
    if batch.lengths == NULL:
        return step * batch.rows
    cdef Py_ssize_t count = alive(batch, step)
    return count * step + batch.rest[count]


cdef inline char* address_of(const Batch* batch, const Sequence* sequence, Py_ssize_t step,
                             Py_ssize_t row) noexcept nogil:
    """Where the vector of one of the engine's rows is. Every gather and scatter goes by this."""
    cdef const Py_ssize_t* index = sequence.index if sequence.index else batch.order
    if sequence.packed:
        return sequence.view.data + (rows_before(batch, step) + row) * sequence.view.row_stride
    return (sequence.view.data + step * sequence.step_stride
            + (index[row] if index else row) * sequence.view.row_stride)


cdef inline bint is_reset(const Batch* batch, Py_ssize_t step, Py_ssize_t row,
                          bint leftwards) noexcept nogil:
    """Whether a live row meets this step with a state of zero. The batch has resets.

    From the right, a new sequence is met at the step before the one that is marked.
    """
    if leftwards and step + 1 == (batch.lengths[row] if batch.lengths else batch.steps):
        return False
    return address_of(batch, &batch.resets, step + 1 if leftwards else step, row)[0] != 0


cdef inline bint any_reset(const Batch* batch, Py_ssize_t step, Py_ssize_t first, Py_ssize_t rows,
                           bint leftwards) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(first, first + rows if batch.resets.view.data else first):
        if is_reset(batch, step, row, leftwards):
            return True
    return False


cdef inline rp_prefetch prefetch_of(rp_rows values, Py_ssize_t rows) noexcept nogil:
    return rp_prefetch(<size_t>values.data, 1, 4 * rows * values.stride, 0, 0)


cdef inline Span span_of(Py_ssize_t begin, Py_ssize_t end, Py_ssize_t first,
                         Py_ssize_t rows) noexcept nogil:
    cdef Span span
    span.begin, span.end, span.first, span.rows = begin, end, first, rows
    return span


cdef void sort_rows(Batch* batch, const Py_ssize_t* lengths, Py_ssize_t* tables) noexcept nogil
cdef Sequence packed_sequence(rp_rows rows, Py_ssize_t width) noexcept nogil
cdef Sequence channels(Sequence sequence, Py_ssize_t first, Py_ssize_t count) noexcept nogil
cdef Py_ssize_t next_chunk(const Batch* batch, const Span* whole, Span* chunk,
                           Py_ssize_t capacity, bint leftwards) noexcept nogil
cdef rp_prefetch prefetch_for(const Batch* batch, const Sequence* sequence,
                              const Span* span) noexcept nogil
cdef void move(Move how, const rp_kernels* kernels, const Batch* batch, const Sequence* sequence,
               const Span* span, rp_rows buffer) noexcept nogil
cdef void move_state(Move how, const rp_kernels* kernels, const Batch* batch, const Sequence* state,
                     Py_ssize_t index, const Span* span, rp_rows buffer) noexcept nogil
cdef void zero_reset_rows(const Batch* batch, const Span* span, bint leftwards,
                          rp_rows buffer) noexcept nogil
cdef void zero_padding(const rp_kernels* kernels, const Batch* batch,
                       const Sequence* sequence) noexcept nogil
