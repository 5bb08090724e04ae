"""The engine for Cython code that runs without the GIL: `cimport rnnprim.api`. See api.pxd."""

from libc.math cimport isfinite
from libc.string cimport memcpy, memset

from rnnprim._core.base cimport team
from rnnprim._core.base.arrays cimport overlap, plain_format
from rnnprim._core.base.claims cimport release, try_claim
from rnnprim._core.base.kernels cimport (
    RP_BF16, RP_F16, RP_F32, RP_S32, RP_S8, RP_U8, rp_size_of, rp_transposed, rp_type, rp_view,
)
from rnnprim._core.base.targets cimport active_kernels
from rnnprim._core.graph.carrier cimport Carrier
from rnnprim._core.graph.steps cimport DOUBTED, FINISHED, OTHER_PLAN, REFUSED, Outcome
from rnnprim._core.product.product cimport IntegerProduct, multiply_floats, multiply_integers
from rnnprim._core.product.reorder cimport convert_matrix
from rnnprim._core.rnn.arguments cimport output_width
from rnnprim._core.rnn.forward cimport forward
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.scan cimport ForwardCall
from rnnprim._core.rnn.sequence cimport Sequence
from rnnprim._core.rnn cimport network as networks, stream as streams

__all__ = []

cdef double MAX_BYTES = 2.0 ** 52  # of any array: far beyond memory, and exact in a double
cdef rp_type[5] TYPES = [RP_F32, RP_BF16, RP_F16, RP_U8, RP_S8]


cdef const Network* network_of(object network) except NULL:
    if not isinstance(network, networks.Network):
        raise TypeError(f"network must be an rnnprim.RNN; got {type(network).__name__}")
    if (<networks.Network>network).stack.layers == NULL:
        raise TypeError("this network was never initialized")
    return <Network*><void*>network


cdef Stream* stream_of(object stream) except NULL:
    if not isinstance(stream, streams.Stream):
        raise TypeError(f"stream must be an rnnprim.Stream; got {type(stream).__name__}")
    return <Stream*><void*>stream


cdef inline const Stack* stack_of(const Network* network) noexcept nogil:
    return &(<networks.Network><void*>network).stack


cdef inline ForwardCall* call_of(const Stream* stream) noexcept nogil:
    return &(<streams.Stream><void*>stream).call


cdef inline bint* busy_flag(const Stream* stream) noexcept nogil:
    return &(<streams.Stream><void*>stream).busy


cdef const char* status_message(int status) noexcept nogil:
    if status >= OK:
        return "no error"
    if status == NULL_POINTER:
        return "a pointer that is needed is NULL"
    if status == BAD_SIZE:
        return "a size or leading dimension is negative, too large, or does not fit the others"
    if status == BAD_VALUE:
        return "a flag, type, offset or factor is out of range, or an argument does not apply"
    if status == OVERLAP:
        return "an output overlaps another array"
    if status == UNSUPPORTED:
        return "a network whose state_size differs from its output runs only from Python"
    if status == BUSY:
        return "the stream is in use; a stream belongs to one thread at a time"
    if status == OUT_OF_MEMORY:
        return "working memory could not be allocated"
    if status == NOT_PLANNED:
        return "a shape or a branch differs from those that the stream was prepared for"
    return "unknown status"


cdef inline int status_of(team.Status status) noexcept nogil:
    return OK if status == team.DONE else OUT_OF_MEMORY


cdef const char* active_isa() noexcept nogil:
    return active_kernels().name


cdef const char* network_isa(const Network* network) noexcept nogil:
    return stack_of(network).kernels.name if network else NULL


# Networks and streams

cdef Py_ssize_t row_size(const Stack* stack, int which) noexcept nogil:
    if which == INPUT_SIZE:
        return stack.layers[0].inputs
    if which == OUTPUT_SIZE:
        return output_width(stack)
    if which == STATE_SIZE:
        return stack.levels * stack.directions * (
            stack.outputs + stack.hidden if stack.cell.has_c else stack.outputs
        )
    if which == ATTENTION_SIZE:
        return 1 if stack.cell.attends else 0
    return BAD_VALUE


cdef Py_ssize_t network_size(const Network* network, int which) noexcept nogil:
    return row_size(stack_of(network), which) if network else <Py_ssize_t>NULL_POINTER


cdef Py_ssize_t stream_size(const Stream* stream, int which) noexcept nogil:
    if stream == NULL:
        return NULL_POINTER
    cdef Py_ssize_t size = row_size(call_of(stream).stack, which)
    return size if size < 0 else size * call_of(stream).batch.rows


cdef bint has_size(Py_ssize_t size, double expected) noexcept nogil:
    return 4 * expected < MAX_BYTES and size == expected


cdef Sequence dense(const float* data, Py_ssize_t steps, Py_ssize_t rows, Py_ssize_t width,
                    bint time_second) noexcept nogil:
    cdef Sequence sequence
    memset(&sequence, 0, sizeof(sequence))
    sequence.view = rp_view(<char*>data, 0, width, 4 * width * (steps if time_second else 1), 4,
                            plain_format(RP_F32))
    sequence.step_stride = 4 * width * (1 if time_second else rows)
    return sequence


cdef int bind(ForwardCall* call, Py_ssize_t steps, const float* x, Py_ssize_t x_size, float* y,
              Py_ssize_t y_size, const float* attention, bint time_second) noexcept nogil:
    """Checks the sequences of a call, and describes them to it."""
    cdef const Stack* stack = call.stack
    cdef Py_ssize_t rows = call.batch.rows, inputs = stack.layers[0].inputs
    cdef double count = <double>steps * rows
    if (x == NULL and x_size) or (y == NULL and y_size):
        return NULL_POINTER
    if not has_size(x_size, count * inputs):
        return BAD_SIZE
    if y and not has_size(y_size, count * output_width(stack)):
        return BAD_SIZE
    if stack.cell.attends and count and attention == NULL:
        return NULL_POINTER
    if attention and not stack.cell.attends:
        return BAD_VALUE
    if overlap(y, 4 * y_size, x, 4 * x_size) or overlap(y, 4 * y_size, attention, 4 * steps * rows):
        return OVERLAP
    call.batch.steps = steps
    call.x = dense(x, steps, rows, inputs, time_second)
    call.y = dense(y, steps, rows, output_width(stack), time_second)
    call.attention = dense(attention, steps, rows, 1, time_second)
    return OK


cdef int run(const Network* network, Py_ssize_t steps, Py_ssize_t batch,
             const float* x, Py_ssize_t x_size, float* y, Py_ssize_t y_size,
             float* state, Py_ssize_t state_size, const float* attention) noexcept nogil:
    return run_with_resets(network, steps, batch, x, x_size, y, y_size, state, state_size,
                           attention, NULL)


cdef int run_with_resets(const Network* network, Py_ssize_t steps, Py_ssize_t batch,
                         const float* x, Py_ssize_t x_size, float* y, Py_ssize_t y_size,
                         float* state, Py_ssize_t state_size, const float* attention,
                         const unsigned char* resets) noexcept nogil:
    if network == NULL or (state == NULL and state_size):
        return NULL_POINTER
    cdef const Stack* stack = stack_of(network)
    if stack.state_size != stack.outputs:
        return UNSUPPORTED
    if not (0 <= steps < MAX_BYTES and 0 <= batch < MAX_BYTES):
        return BAD_SIZE
    if state and not has_size(state_size, <double>batch * row_size(stack, STATE_SIZE)):
        return BAD_SIZE
    cdef ForwardCall call
    memset(&call, 0, sizeof(call))
    call.stack, call.batch.rows = stack, batch
    cdef bint time_second = (<networks.Network><void*>network).time_second
    cdef int status = bind(&call, steps, x, x_size, y, y_size, attention, time_second)
    if status != OK:
        return status
    if y == NULL and state == NULL:
        return NULL_POINTER if x_size else OK
    if (overlap(state, 4 * state_size, x, 4 * x_size)
            or overlap(state, 4 * state_size, y, 4 * y_size)
            or overlap(state, 4 * state_size, attention, 4 * steps * batch)
            or overlap(state, 4 * state_size, resets, steps * batch)
            or overlap(y, 4 * y_size, resets, steps * batch)):
        return OVERLAP
    call.batch.resets.view.data = <char*>resets
    call.batch.resets.view.row_stride = steps if time_second else 1
    call.batch.resets.step_stride = 1 if time_second else batch
    # A scan reads its own part of the state before it writes it, so one array serves as both.
    cdef Py_ssize_t cells = stack.levels * stack.directions
    call.first_h = call.last_h = dense(state, cells, batch, stack.outputs, False)
    if state and stack.cell.has_c:
        state += cells * batch * stack.outputs
        call.first_c = call.last_c = dense(state, cells, batch, stack.hidden, False)
    return status_of(forward(&call))


cdef int step(Stream* stream, const float* frame, Py_ssize_t frame_size, float* y,
              Py_ssize_t y_size, const float* attention) noexcept nogil:
    if stream == NULL or frame == NULL:
        return NULL_POINTER
    if not try_claim(busy_flag(stream)):
        return BUSY
    cdef ForwardCall* call = call_of(stream)
    cdef int status = bind(call, 1, frame, frame_size, y, y_size, attention, False)
    if status == OK:
        call.serial, call.watch = True, NULL  # the call for which the stream holds scratch
        status = status_of(streams.advance(call))
    release(busy_flag(stream))
    return status


cdef int step_rows(Stream* stream, const Py_ssize_t* rows, Py_ssize_t count, const float* frame,
                   Py_ssize_t frame_size, float* y, Py_ssize_t y_size,
                   const float* attention) noexcept nogil:
    if stream == NULL or (rows == NULL and count):
        return NULL_POINTER
    cdef Py_ssize_t i, batch = call_of(stream).batch.rows
    if not 0 <= count <= batch:
        return BAD_SIZE
    for i in range(count):
        if not 0 <= rows[i] < batch:
            return BAD_VALUE
    if not try_claim(busy_flag(stream)):
        return BUSY
    cdef ForwardCall call = call_of(stream)[0]
    call.batch.rows, call.serial, call.watch = count, True, NULL
    cdef int status = bind(&call, 1, frame, frame_size, y, y_size, attention, False)
    if status == OK and overlap(y, 4 * y_size, rows, count * sizeof(Py_ssize_t)):
        status = OVERLAP
    cdef char* seen = (<streams.Stream><void*>stream).seen
    if status == OK and streams.repeated_row(rows, count, seen) >= 0:
        status = BAD_VALUE
    if status == OK:
        status = status_of(streams.advance_rows(&call, rows))
    release(busy_flag(stream))
    return status


cdef void zero_row(const Sequence* state, Py_ssize_t layers, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t layer
    for layer in range(layers if state.view.data else 0):
        memset(state.view.data + layer * state.step_stride + row * state.view.row_stride, 0,
               4 * state.view.columns)


cdef int reset(Stream* stream, Py_ssize_t row) noexcept nogil:
    if stream == NULL:
        return NULL_POINTER
    cdef const ForwardCall* call = call_of(stream)
    cdef Py_ssize_t each
    if not ALL_ROWS <= row < call.batch.rows:
        return BAD_VALUE
    if busy_flag(stream)[0]:
        return BUSY
    for each in range(max(row, 0), call.batch.rows if row == ALL_ROWS else row + 1):
        zero_row(&call.first_h, call.stack.levels, each)
        zero_row(&call.first_c, call.stack.levels, each)
    return OK


cdef int copy_state(Stream* stream, float* state, Py_ssize_t size, bint into) noexcept nogil:
    if stream == NULL or state == NULL:
        return NULL_POINTER
    if size != stream_size(stream, STATE_SIZE):
        return BAD_SIZE
    if busy_flag(stream)[0]:
        return BUSY
    cdef const ForwardCall* call = call_of(stream)
    cdef Py_ssize_t rows = call.stack.levels * call.batch.rows
    exchange(&call.first_h.view, state, rows, into)
    if call.stack.cell.has_c:
        exchange(&call.first_c.view, state + rows * call.stack.outputs, rows, into)
    return OK


cdef void exchange(const rp_view* own, float* given, Py_ssize_t rows, bint into) noexcept nogil:
    """A stream's own rows are padded f32, one layer after the other."""
    cdef Py_ssize_t row
    cdef void* mine
    cdef void* theirs
    for row in range(rows):
        mine, theirs = own.data + row * own.row_stride, given + row * own.columns
        memcpy(mine if into else theirs, theirs if into else mine, 4 * own.columns)


cdef int get_state(Stream* stream, float* state, Py_ssize_t state_size) noexcept nogil:
    return copy_state(stream, state, state_size, False)


cdef int set_state(Stream* stream, const float* state, Py_ssize_t state_size) noexcept nogil:
    return copy_state(stream, <float*>state, state_size, True)


# Whole models

cdef ModelStream* model_stream_of(object stream) except NULL:
    if not isinstance(stream, Carrier):
        raise TypeError(f"stream must be an rnnprim.ModelStream; got {type(stream).__name__}")
    if not (<Carrier>stream).is_prepared:
        stream.prepare()
    return <ModelStream*><void*>stream


cdef Py_ssize_t model_size(const ModelStream* stream, int which) noexcept nogil:
    if stream == NULL:
        return NULL_POINTER
    if not (<Carrier><void*>stream).is_prepared:
        return NOT_PLANNED
    if which == INPUT_SIZE:
        return (<Carrier><void*>stream).fed_size
    if which == OUTPUT_SIZE:
        return (<Carrier><void*>stream).shown_size
    return (<Carrier><void*>stream).state_size if which == STATE_SIZE else <Py_ssize_t>BAD_VALUE


cdef int model_status(const ModelStream* stream) noexcept nogil:
    if stream == NULL:
        return NULL_POINTER
    if (<Carrier><void*>stream).busy:
        return BUSY
    return OK if (<Carrier><void*>stream).is_prepared else NOT_PLANNED


cdef int model_check(const ModelStream* stream, int which, const float* data,
                     Py_ssize_t size) noexcept nogil:
    if model_status(stream) != OK:
        return model_status(stream)
    if data == NULL and size:
        return NULL_POINTER
    return OK if size == model_size(stream, which) else BAD_SIZE


cdef int model_step(ModelStream* stream, const float* x, Py_ssize_t x_size, float* y,
                    Py_ssize_t y_size) noexcept nogil:
    cdef int status = model_check(stream, INPUT_SIZE, x, x_size)
    if status == OK and (y or y_size):
        status = model_check(stream, OUTPUT_SIZE, y, y_size)
    if status != OK:
        return status
    if not try_claim(&(<Carrier><void*>stream).busy):
        return BUSY
    cdef Outcome outcome = (<Carrier><void*>stream).advance(x, y)
    release(&(<Carrier><void*>stream).busy)
    if outcome == FINISHED:
        return OK
    if outcome == REFUSED:
        return BAD_VALUE
    return NOT_PLANNED if outcome in (OTHER_PLAN, DOUBTED) else OUT_OF_MEMORY


cdef int model_reset(ModelStream* stream) noexcept nogil:
    cdef int status = model_status(stream)
    if status == OK:
        (<Carrier><void*>stream).restart()
    return status


cdef int model_get_state(ModelStream* stream, float* state, Py_ssize_t state_size) noexcept nogil:
    cdef int status = model_check(stream, STATE_SIZE, state, state_size)
    if status == OK:
        status = OK if (<Carrier><void*>stream).get_state(state) else BAD_VALUE
    return status


cdef int model_set_state(ModelStream* stream, const float* state,
                         Py_ssize_t state_size) noexcept nogil:
    cdef int status = model_check(stream, STATE_SIZE, state, state_size)
    if status == OK:
        status = OK if (<Carrier><void*>stream).set_state(state) else BAD_VALUE
    return status


# Matrices

cdef int describe(rp_view* view, const void* data, rp_type type, Py_ssize_t rows,
                  Py_ssize_t columns, Py_ssize_t ld, bint transposed) noexcept nogil:
    """`rows` and `columns` are those after any transposition."""
    cdef Py_ssize_t size = rp_size_of(type)
    if transposed:
        rows, columns = columns, rows
    if rows < 0 or not 0 <= columns <= ld or (rows + 1.0) * max(ld, 1) * size >= MAX_BYTES:
        return BAD_SIZE
    if data == NULL and rows and columns:
        return NULL_POINTER
    view[0] = rp_view(<char*>data, rows, columns, ld * size, size, plain_format(type))
    if transposed:
        view[0] = rp_transposed(view)
    return OK


cdef Py_ssize_t solid_bytes(const rp_view* view) noexcept nogil:
    """How far the elements run without a gap. Matrices with gaps may interleave."""
    cdef rp_view v = view[0] if view.column_stride <= view.row_stride else rp_transposed(view)
    cdef Py_ssize_t row = v.columns * rp_size_of(v.format.type)
    return row * (v.rows if v.row_stride == row else min(v.rows, 1))


cdef bint collide(const rp_view* a, const rp_view* b) noexcept nogil:
    return overlap(a.data, solid_bytes(a), b.data, solid_bytes(b))


cdef int first_fault(int a, int b, int c) noexcept nogil:
    return a if a != OK else b if b != OK else c


cdef int gemm_f32(int flags, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k,
                  const float* a, Py_ssize_t lda, const float* b, Py_ssize_t ldb,
                  float* c, Py_ssize_t ldc) noexcept nogil:
    cdef rp_view left, right, result
    if flags & ~(TRANSPOSE_A | TRANSPOSE_B | ACCUMULATE):
        return BAD_VALUE
    cdef int status = first_fault(
        describe(&left, a, RP_F32, m, k, lda, flags & TRANSPOSE_A),
        describe(&right, b, RP_F32, k, n, ldb, flags & TRANSPOSE_B),
        describe(&result, c, RP_F32, m, n, ldc, False),
    )
    if status != OK:
        return status
    if collide(&result, &left) or collide(&result, &right):
        return OVERLAP
    return status_of(
        multiply_floats(active_kernels(), &left, &right, &result, flags & ACCUMULATE != 0)
    )


cdef bint holds(rp_type type, int value) noexcept nogil:
    return 0 <= value <= 255 if type == RP_U8 else -128 <= value <= 127


cdef int gemm_int8(int flags, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k, float alpha,
                   const void* a, Py_ssize_t lda, int a_offset,
                   const void* b, Py_ssize_t ldb, int b_offset,
                   float beta, int32_t* c, Py_ssize_t ldc, const int32_t* c_offset) noexcept nogil:
    cdef rp_type a_type = RP_S8 if flags & SIGNED_A else RP_U8
    cdef rp_type b_type = RP_U8 if flags & UNSIGNED_B else RP_S8
    cdef bint per_row = flags & OFFSET_PER_ROW != 0, per_column = flags & OFFSET_PER_COLUMN != 0
    if (flags & ~(TRANSPOSE_A | TRANSPOSE_B | SIGNED_A | UNSIGNED_B | OFFSET_PER_ROW
                  | OFFSET_PER_COLUMN)
            or (per_row and per_column) or not (isfinite(alpha) and isfinite(beta))
            or not (holds(a_type, a_offset) and holds(b_type, b_offset))):
        return BAD_VALUE
    cdef IntegerProduct p
    memset(&p, 0, sizeof(p))
    cdef int status = first_fault(
        describe(&p.a, a, a_type, m, k, lda, flags & TRANSPOSE_A),
        describe(&p.b, b, b_type, k, n, ldb, flags & TRANSPOSE_B),
        describe(&p.c, c, RP_S32, m, n, ldc, False),
    )
    if status != OK:
        return status
    if c_offset == NULL and (per_row or per_column) and m and n:
        return NULL_POINTER
    cdef Py_ssize_t offsets = m if per_row else n if per_column else 1
    if (collide(&p.c, &p.a) or collide(&p.c, &p.b)
            or overlap(c, solid_bytes(&p.c), c_offset, 4 * offsets)):
        return OVERLAP
    p.a_zero, p.b_zero, p.blending.alpha, p.blending.beta = a_offset, b_offset, alpha, beta
    p.blending.offset = rp_view(<char*>c_offset, m, n, 4 * per_row, 4 * per_column, p.c.format)
    return status_of(multiply_integers(active_kernels(), &p, NULL))


cdef int convert(Py_ssize_t rows, Py_ssize_t columns,
                 const void* source, int source_type, Py_ssize_t source_ld,
                 void* target, int target_type, Py_ssize_t target_ld,
                 float multiplier, float shift) noexcept nogil:
    cdef rp_view given, result
    if not (F32 <= source_type <= S8 and F32 <= target_type <= S8):
        return BAD_VALUE
    if not (<float>1e-18 <= multiplier <= <float>1e18 and isfinite(shift)):
        return BAD_VALUE
    if max(source_type, target_type) < U8 and (multiplier != 1 or shift != 0):
        return BAD_VALUE
    cdef int status = first_fault(
        describe(&given, source, TYPES[source_type], rows, columns, source_ld, False),
        describe(&result, target, TYPES[target_type], rows, columns, target_ld, False),
        OK,
    )
    if status != OK:
        return status
    if collide(&result, &given):
        return OVERLAP
    given.format.multiplier = result.format.multiplier = multiplier
    given.format.shift = result.format.shift = shift
    convert_matrix(&result, &given, False)
    return OK
