# rnnprim for Cython code that runs without the GIL. The manual's page is docs/api.md.
#
# Later versions only add to this file. Sizes and leading dimensions count elements; matrices are
# row-major. A function that does not return OK has written nothing, unless memory ran out.

from libc.stdint cimport int32_t


cdef extern from *:
    """
    typedef struct rnnprim_network rnnprim_network;
    typedef struct rnnprim_stream rnnprim_stream;
    typedef struct rnnprim_model_stream rnnprim_model_stream;
    """
    # Borrowed from Python objects, which the caller keeps alive.
    ctypedef struct Network "rnnprim_network"
    ctypedef struct Stream "rnnprim_stream"
    ctypedef struct ModelStream "rnnprim_model_stream"

cdef enum:  # statuses
    OK = 0
    NULL_POINTER = -1
    BAD_SIZE = -2
    BAD_VALUE = -3
    OVERLAP = -4
    UNSUPPORTED = -5
    BUSY = -6
    OUT_OF_MEMORY = -7
    NOT_PLANNED = -8

cdef enum:  # for `network_size`, `stream_size` and `model_size`
    INPUT_SIZE = 0
    OUTPUT_SIZE = 1
    STATE_SIZE = 2
    ATTENTION_SIZE = 3

cdef enum:  # element types
    F32 = 0
    BF16 = 1
    F16 = 2
    U8 = 3
    S8 = 4

cdef enum:  # flags of the GEMMs
    TRANSPOSE_A = 1
    TRANSPOSE_B = 2
    ACCUMULATE = 4  # gemm_f32: adds to c
    SIGNED_A = 8  # gemm_int8: a is s8, not u8
    UNSIGNED_B = 16  # gemm_int8: b is u8, not s8
    OFFSET_PER_ROW = 32  # gemm_int8: c_offset has m values, not one
    OFFSET_PER_COLUMN = 64  # gemm_int8: it has n values

cdef enum:
    ALL_ROWS = -1


# These two need the GIL, and raise TypeError for any other object than an RNN or a Stream.
cdef const Network* network_of(object network) except NULL
cdef Stream* stream_of(object stream) except NULL

# The strings last for ever.
cdef const char* status_message(int status) noexcept nogil
cdef const char* active_isa() noexcept nogil
cdef const char* network_isa(const Network* network) noexcept nogil  # NULL for NULL

# Floats for one row of a batch, or a negative status. A state is all of h, then all of c, each
# (layers * directions, batch, width).
cdef Py_ssize_t network_size(const Network* network, int which) noexcept nogil

# Whole sequences, dense and with the axes of the network's x. `state` is updated in place; NULL
# starts from zero. With y NULL only the state is formed. `attention` has a value for each step and
# row, and is NULL unless the cell is an AUGRU.
cdef int run(const Network* network, Py_ssize_t steps, Py_ssize_t batch,
             const float* x, Py_ssize_t x_size, float* y, Py_ssize_t y_size,
             float* state, Py_ssize_t state_size, const float* attention) noexcept nogil

# The same, with a byte for each step and row, laid out like x: one that is not 0 starts a new
# sequence from a state of zero. `resets` may be NULL.
cdef int run_with_resets(const Network* network, Py_ssize_t steps, Py_ssize_t batch,
                         const float* x, Py_ssize_t x_size, float* y, Py_ssize_t y_size,
                         float* state, Py_ssize_t state_size, const float* attention,
                         const unsigned char* resets) noexcept nogil

# Floats for all of a stream's rows, or a negative status. These six stay on the caller's thread,
# allocate nothing and take no lock.
cdef Py_ssize_t stream_size(const Stream* stream, int which) noexcept nogil
cdef int step(Stream* stream, const float* frame, Py_ssize_t frame_size, float* y,
              Py_ssize_t y_size, const float* attention) noexcept nogil
# Steps `count` distinct rows. The arrays hold only those, in that order; the others stand still.
cdef int step_rows(Stream* stream, const Py_ssize_t* rows, Py_ssize_t count, const float* frame,
                   Py_ssize_t frame_size, float* y, Py_ssize_t y_size,
                   const float* attention) noexcept nogil
cdef int reset(Stream* stream, Py_ssize_t row) noexcept nogil
cdef int get_state(Stream* stream, float* state, Py_ssize_t state_size) noexcept nogil
cdef int set_state(Stream* stream, const float* state, Py_ssize_t state_size) noexcept nogil

# A whole model's stream. The first function needs the GIL, and calls the stream's `prepare` unless
# that has been done. The others stay on the caller's thread, allocate nothing and take no lock.
# x has the inputs that are not held, y the outputs that are not carried, and a state the inputs
# that are: each lies after the one before it, in the model's order, and integers are floats too.
cdef ModelStream* model_stream_of(object stream) except NULL
cdef Py_ssize_t model_size(const ModelStream* stream, int which) noexcept nogil
cdef int model_step(ModelStream* stream, const float* x, Py_ssize_t x_size, float* y,
                    Py_ssize_t y_size) noexcept nogil
cdef int model_reset(ModelStream* stream) noexcept nogil
cdef int model_get_state(ModelStream* stream, float* state, Py_ssize_t state_size) noexcept nogil
cdef int model_set_state(ModelStream* stream, const float* state,
                         Py_ssize_t state_size) noexcept nogil

# c = a · b, with a (m, k) and b (k, n) after any transposition.
cdef int gemm_f32(int flags, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k,
                  const float* a, Py_ssize_t lda, const float* b, Py_ssize_t ldb,
                  float* c, Py_ssize_t ldc) noexcept nogil

# c = round(alpha * (a - a_offset) · (b - b_offset) + beta * c + c_offset), saturated.
# `c_offset` may be NULL.
cdef int gemm_int8(int flags, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k, float alpha,
                   const void* a, Py_ssize_t lda, int a_offset,
                   const void* b, Py_ssize_t ldb, int b_offset,
                   float beta, int32_t* c, Py_ssize_t ldc, const int32_t* c_offset) noexcept nogil

# Copies a matrix to another element type. An 8-bit one holds round(value * multiplier + shift);
# between other types, pass 1 and 0.
cdef int convert(Py_ssize_t rows, Py_ssize_t columns,
                 const void* source, int source_type, Py_ssize_t source_ld,
                 void* target, int target_type, Py_ssize_t target_ld,
                 float multiplier, float shift) noexcept nogil
