from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t

from rnnprim._core.base.kernels cimport (
    RP_PANEL, divide_up, rp_kernels, rp_round_up, rp_rows, rp_view,
)
from rnnprim._core.base.team cimport Watch


cdef extern from "rnnprim/graph/steps.h" nogil:
    const char* RP_OPERATION_NAMES
    const char* RP_ELEMENT_NAMES
    enum:
        RP_MAX_AXES, RP_REGISTERS, RP_REGISTER_FLOATS, RP_HELD, RP_DEPTHWISE_RUN
        RP_DO_add, RP_DO_multiply, RP_DO_maximum, RP_DO_minimum, RP_DO_copy
        RP_AS_int64, RP_AS_uint64

    ctypedef struct rp_walk:
        Py_ssize_t rank
        const Py_ssize_t* shape
        const Py_ssize_t* places

    ctypedef struct rp_place:
        Py_ssize_t base, offset
        Py_ssize_t strides[1]

    ctypedef struct rp_instruction:
        int32_t type

    ctypedef struct rp_map:
        rp_walk walk
        const rp_instruction* code
        Py_ssize_t length, tile_rows, tile_columns, register_bytes

    ctypedef struct rp_axis:
        Py_ssize_t size, pitch, taps, stride, dilation, start, count

    ctypedef struct rp_windows:
        const char* data
        Py_ssize_t channels
        rp_axis down, across

    ctypedef struct rp_grid:
        float* data
        Py_ssize_t outer, inner

    ctypedef struct rp_tables:
        const float* values
        Py_ssize_t count, rows

    ctypedef struct rp_graph_kernels:
        void (*map)(const rp_map*, const rp_kernels*, const uintptr_t* bases, Py_ssize_t first,
                    Py_ssize_t last) noexcept nogil
        void (*reduce)(int operation, int type, char* to, const rp_view* source) noexcept nogil
        void (*map_held)(const rp_map*, const rp_kernels*, const uintptr_t* bases,
                         const Py_ssize_t* index, const rp_view* held) noexcept nogil
        void (*gather_windows)(const rp_grid* to, const rp_windows*) noexcept nogil
        Py_ssize_t (*spread_tiles)(const rp_grid* to, const rp_windows*) noexcept nogil
        bint (*join_tiles)(const rp_grid* to, const rp_grid* source, const rp_windows*,
                           const float* bias, Py_ssize_t filters) noexcept nogil
        void (*depthwise)(const rp_grid* to, const rp_windows*,
                          const rp_rows* weights) noexcept nogil
        void (*pool)(int operation, const rp_view* to, const rp_grid* source, Py_ssize_t height,
                     Py_ssize_t width) noexcept nogil
        void (*look_up)(const rp_view* to, const rp_tables*, const int64_t* indices) noexcept nogil

    const rp_place* rp_place_of(const rp_walk* walk, Py_ssize_t number)
    void rp_unravel(const rp_walk* walk, size_t number, Py_ssize_t* index)
    rp_view rp_matrix_at(const rp_walk* walk, Py_ssize_t number, const uintptr_t* bases,
                         const Py_ssize_t* index)


cdef extern from "rnnprim/os/float_mode.h" nogil:
    const uint64_t RP_FLUSHING_MODE, RP_GRADUAL_MODE, RP_STATUS_FLAGS
    uint64_t rp_get_float_mode()
    void rp_set_float_mode(uint64_t mode)


cdef enum:
    ELEMENT_COST = 8  # one pass over an element takes about as long as this many f32 operations
    STEP_COST = 2000  # and so does starting a step
    WATCHED_WORK = 1 << 20  # between two looks at the clock, for signals
    # Words of a vector program's tile, and of all that are in use together. Longer ones are decoded
    # less often; the registers and the operands that stream past them share L1.
    TILE_WORDS = 1024
    NEAR_WORDS = RP_REGISTER_FLOATS // 2

cdef enum Mode:  # what a step does with subnormal numbers
    EITHER, FLUSHES, KEEPS

cdef enum Outcome:
    FINISHED
    REFUSED  # a step has an error to raise, such as for an index out of range
    OTHER_PLAN  # the sizes or values are not among those that the plan was made for
    DOUBTED  # a value that the plan trusted not to come has come
    STOPPED  # by a signal
    SHORT_OF_MEMORY


# One run of a program. Start from one filled with 0.
cdef struct Run:
    uintptr_t* bases
    char* scratch  # as much as the step in hand has asked for
    Watch* watch  # may be NULL
    bint serial  # stays on the caller's thread
    bint turn  # flips at each step of a loop, whose products then retrace their weights
    Mode mode  # of the caller's thread now
    uint64_t callers_mode
    int64_t* times  # nanoseconds for each step's number, or NULL
    void* failed  # the step that has REFUSED
    const char* report  # of the last stage that ran
    Py_ssize_t report_bytes


cdef class NativeStep:
    cdef const rp_kernels* kernels
    cdef rp_walk walk
    cdef const Py_ssize_t* numbers  # its other settings, which follow the walk
    cdef object table  # what those point into
    cdef Py_ssize_t number
    cdef bint varies, is_stale  # from call to call; and since `resize` last ran
    cdef bint holds  # something after a run, until `release`
    cdef Mode mode

    # What `resize` finds.
    cdef Py_ssize_t matrices  # in the walk
    cdef double work  # in f32 operations
    cdef double scratch  # bytes

    cdef void resize(self) noexcept nogil
    cdef Outcome run(self, Run* run) noexcept nogil
    cdef void share_among(self, Run* run, int threads) noexcept nogil
    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil
    cdef rp_view view(self, const Run* run, Py_ssize_t place) noexcept nogil
    cdef object error(self)
    cdef void release(self) noexcept


cdef class StepList:
    cdef tuple owned
    cdef void** steps
    cdef Py_ssize_t count
    cdef double work, scratch

    cdef void resize(self) noexcept nogil
    cdef Outcome run(self, Run* run) noexcept nogil


cdef inline const rp_graph_kernels* graph_kernels(NativeStep step) noexcept nogil:
    return <const rp_graph_kernels*>step.kernels.graph


cdef inline Py_ssize_t even_part(Py_ssize_t size, Py_ssize_t limit, Py_ssize_t unit) noexcept nogil:
    """The length, in whole units, that cuts `size` about evenly into parts within the limit."""
    if size <= limit:
        return size
    return rp_round_up(divide_up(size, divide_up(size, limit // unit * unit)), unit)


cdef inline Py_ssize_t tile_elements(Py_ssize_t registers) noexcept nogil:
    """Of one word each."""
    cdef Py_ssize_t words = NEAR_WORDS // registers // (2 * RP_PANEL) * 2 * RP_PANEL
    return min(max(words, <Py_ssize_t>RP_PANEL * RP_PANEL), <Py_ssize_t>TILE_WORDS)
