from rnnprim._core.base.kernels cimport rp_kernels, rp_type
from rnnprim._core.base.team cimport Status, Watch


cdef extern from "rnnprim/linear/calls.h" nogil:
    enum:
        RP_CHECKPOINT_STEPS, RP_STRIP

    ctypedef struct rp_tensor:
        char* data
        Py_ssize_t strides[4]
        rp_type type

    ctypedef struct rp_scan_tensors:
        rp_tensor u, delta, z, y, A, B, C, D, bias, first, last

    ctypedef struct rp_scan:
        Py_ssize_t rows, steps, channels, states, run, b_groups, c_groups
        bint softplus
        rp_scan_tensors values, gradients
        rp_tensor checkpoints

    ctypedef struct rp_attention_tensors:
        rp_tensor q, k, decay, v, o, beta, first, last

    ctypedef struct rp_attention:
        Py_ssize_t rows, steps, heads, q_heads, k_heads, keys, columns
        Py_ssize_t columns_per_task, heads_per_task, trail_steps
        bint decays_by_key
        float scale
        rp_attention_tensors values, gradients
        rp_tensor checkpoints, errors, trail

    ctypedef struct rp_worker:
        const rp_kernels* kernels
        char* scratch
        int (*stops)(const rp_worker*) noexcept nogil

    ctypedef struct rp_pass:
        Py_ssize_t (*tasks)(const void* call) noexcept nogil
        Py_ssize_t (*scratch)(const void* call) noexcept nogil
        double (*work)(const void* call) noexcept nogil
        void (*run)(const void* call, Py_ssize_t task, const rp_worker*) noexcept nogil

    ctypedef struct rp_linear_kernels:
        rp_pass scan, scan_backward, attention, attention_backward

    const rp_linear_kernels* rp_linear(const rp_kernels* kernels)
    Py_ssize_t rp_checkpoints(Py_ssize_t steps)
    Py_ssize_t rp_bands(const rp_scan* call)


cdef Py_ssize_t common_divisor(Py_ssize_t a, Py_ssize_t b) noexcept nogil
cdef void deal_columns(rp_attention* call, int threads) noexcept nogil
cdef Status run_pass(const rp_kernels* kernels, const rp_pass* way, const void* call, int threads,
                     Watch* watch) noexcept nogil
