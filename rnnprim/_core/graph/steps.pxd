from libc.stdint cimport int32_t, int64_t, uintptr_t

from rnnprim._core.base.kernels cimport rp_kernels, rp_view
from rnnprim._core.base.team cimport Watch


cdef extern from "rnnprim/graph/steps.h" nogil:
    const char* RP_OPERATION_NAMES
    enum:
        RP_MAX_AXES, RP_REGISTERS, RP_REGISTER_FLOATS
        RP_DO_add, RP_DO_multiply, RP_DO_maximum, RP_DO_minimum

    ctypedef struct rp_walk:
        Py_ssize_t rank
        const Py_ssize_t* shape
        const Py_ssize_t* places

    ctypedef struct rp_instruction:
        int32_t operation, out, a, b, c, store

    ctypedef struct rp_map:
        rp_walk walk
        const rp_instruction* code
        Py_ssize_t length, tile_rows, tile_columns, register_floats

    ctypedef struct rp_filters:
        Py_ssize_t taps
        const Py_ssize_t* offsets
        const float* weights

    ctypedef struct rp_graph_kernels:
        void (*map)(const rp_map*, const rp_kernels*, const uintptr_t* bases, Py_ssize_t first,
                    Py_ssize_t last) noexcept nogil
        void (*reduce)(int operation, float* to, const rp_view* source) noexcept nogil
        void (*depthwise)(const rp_view* to, const rp_view* source,
                          const rp_filters*) noexcept nogil

    void rp_unravel(const rp_walk* walk, size_t number, Py_ssize_t* index)
    rp_view rp_matrix_at(const rp_walk* walk, Py_ssize_t number, const uintptr_t* bases,
                         const Py_ssize_t* index)


cdef enum Outcome:
    FINISHED
    OUT_OF_RANGE  # a value failed a check, or an index its bounds
    OTHER_VALUE  # a value that the plan was made for is another now
    STOPPED  # by a signal
    SHORT_OF_MEMORY


# One run of a program. Start from one filled with 0.
cdef struct Run:
    const rp_kernels* kernels
    uintptr_t* bases
    Watch* watch  # may be NULL
    bint serial  # stays on the caller's thread, and then allocates nothing
    bint turn  # flips at each step of a loop, whose products then retrace their weights
    Py_ssize_t settled  # guards with a lower number are passed over
    int64_t* times  # nanoseconds for each step's number, or NULL
    Outcome outcome
    void* failed  # the Step that gave another outcome than FINISHED
    const float* found  # the values that it did not like


cdef class Step:
    cdef rp_walk walk
    cdef Py_ssize_t matrices  # in the walk
    cdef object table  # what the walk points into
    cdef readonly Py_ssize_t number
    cdef readonly double work  # in f32 operations

    cdef Outcome run(self, Run* run) noexcept nogil
    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil
    cdef rp_view view(self, const Run* run, Py_ssize_t place) noexcept nogil
    cdef Outcome fail(self, Run* run, Outcome outcome, const float* found) noexcept nogil


cdef class Steps:
    cdef tuple owned
    cdef void** steps
    cdef Py_ssize_t count
    cdef readonly double work

    cdef Outcome run(self, Run* run) noexcept nogil
