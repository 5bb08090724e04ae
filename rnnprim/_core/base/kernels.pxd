# include/rnnprim/kernels.h, which documents all of this.
from libc.stdint cimport int32_t


cdef extern from "rnnprim/kernels.h" nogil:
    ctypedef enum rp_type:
        RP_F32, RP_BF16, RP_F16, RP_U8, RP_S8, RP_S32

    ctypedef enum rp_precision:
        RP_DOT_F32, RP_DOT_BF16, RP_DOT_F16, RP_DOT_INT8, RP_PRECISIONS

    ctypedef struct rp_dot:
        const char* name
        rp_type type
        int group, max_depth, max_norm
        bint narrows, scaled, has_zeros
        float overflow

    const rp_dot* rp_dots

    ctypedef enum rp_function:
        RP_LOGISTIC, RP_TANH, RP_RELU, RP_HARD_SIGMOID, RP_LINEAR

    enum:
        RP_PANEL

    ctypedef struct rp_format:
        rp_type type
        float multiplier, shift

    ctypedef struct rp_view:
        char* data
        Py_ssize_t rows, columns, row_stride, column_stride
        rp_format format

    ctypedef struct rp_rows:
        float* data
        Py_ssize_t stride

    ctypedef struct rp_matrix:
        rp_precision precision
        Py_ssize_t depth, columns
        char* data
        Py_ssize_t panel_stride, group_stride
        float* scales
        int32_t* column_sums
        int32_t* excess
        int32_t* zeros

    ctypedef struct rp_s8_matrix:
        char* data
        Py_ssize_t columns, block, stride
        int32_t* column_sums

    ctypedef struct rp_row_terms:
        float scale, offset
        int32_t zero, sum, excess

    ctypedef struct rp_operand:
        rp_rows rows
        rp_row_terms* terms
        bint coarse, has_zeros

    enum:
        RP_PREFETCHES, RP_THIN_ROWS

    ctypedef void (*rp_thin)(const rp_view* c, const rp_view* a, const rp_view* b,
                             bint adds) noexcept nogil

    ctypedef struct rp_prefetch:
        size_t start
        Py_ssize_t runs, bytes, stride, done

    ctypedef struct rp_gemm:
        rp_prefetch* prefetches
        rp_operand a
        const rp_matrix* b
        rp_rows start, c
        Py_ssize_t rows, first, last, gates, gate_stride, head, tail, a_step
        bint add, last_first, offsets, integer

    ctypedef struct rp_tiling:
        int rows

    ctypedef struct rp_activation:
        rp_function function
        float slope

    ctypedef struct rp_activations:
        rp_activation gate[4]
        rp_activation cell
        bint standard

    ctypedef enum rp_operation:
        RP_ASSIGN, RP_ADD, RP_SUBTRACT, RP_MULTIPLY

    ctypedef struct rp_blending:
        double alpha, beta
        rp_view offset

    ctypedef struct rp_step:
        Py_ssize_t rows, gate_stride
        const rp_activations* activations
        float* peephole
        rp_rows attention, z, zh, h, c, out, saved, dh, dout, dattention

    ctypedef void (*rp_stage)(const rp_step*, Py_ssize_t first, Py_ssize_t last) noexcept nogil

    ctypedef struct rp_run:
        const rp_step* step
        Py_ssize_t steps, onwards
        rp_rows start, x
        const rp_matrix* input
        const rp_matrix* recurrent
        const rp_matrix* late
        float* zh_bias
        rp_prefetch* prefetches

    ctypedef void (*rp_loop)(const rp_run*) noexcept nogil

    ctypedef struct rp_leap:
        const rp_step* step
        Py_ssize_t steps, onwards
        const rp_matrix* recurrent
        rp_stage stage
        float* zh_bias
        float* held
        rp_operand narrowed

    ctypedef struct rp_cell:
        const char* name
        const rp_activations* usual
        int gates, late_gates, saved_gates, peepholes
        bint has_c, attends, projects, keeps_zh, reads_h
        rp_stage forward[2]
        rp_stage backward[2]
        rp_loop (*loop_for)(Py_ssize_t rows, Py_ssize_t units) noexcept nogil
        rp_stage trace
        const char* traced

    ctypedef struct rp_kernels:
        const char* name
        const char* flags
        int granule, tile_rows
        const void* graph
        void (*convert)(const rp_view* to, const rp_view* source) noexcept nogil
        void (*accumulate)(const rp_view* to, const rp_view* source) noexcept nogil
        void (*requantize)(const rp_view* values, const rp_format* format) noexcept nogil
        void (*rescale)(const rp_view* sums, const float* scales, const float* bias) noexcept nogil
        float (*write_s8)(const rp_s8_matrix* to, const rp_view* source,
                          const float* multipliers) noexcept nogil
        void (*find_largest)(float* largest, const rp_view* source) noexcept nogil
        float (*pack)(const rp_matrix* to, Py_ssize_t row, Py_ssize_t column,
                      const rp_view* source, const float* multipliers) noexcept nogil
        void (*unpack)(const rp_view* to, const rp_matrix* source, Py_ssize_t column) noexcept nogil
        void (*narrow)(const rp_operand* to, const rp_view* source, rp_precision precision,
                       const rp_format* fixed) noexcept nogil
        void (*encode)(const rp_operand* to, const rp_view* bytes) noexcept nogil
        void (*gemm)(const rp_gemm*) noexcept nogil
        void (*gemm_again)(const rp_gemm*, rp_tiling*) noexcept nogil
        void (*leap_row)(const rp_leap*) noexcept nogil
        void (*run_turned)(const rp_run*, const rp_cell*, float* scratch,
                           bint has_weights) noexcept nogil
        rp_thin thin, dots
        void (*combine)(const rp_view* values, rp_operation operation,
                        const rp_view* operand) noexcept nogil
        void (*apply)(const rp_view* values, rp_function function) noexcept nogil
        void (*blend)(const rp_view* c, const rp_view* sums,
                      const rp_blending* blending) noexcept nogil
        const rp_cell** cells

    Py_ssize_t rp_round_up(Py_ssize_t n, Py_ssize_t unit)
    Py_ssize_t rp_turned_stride(Py_ssize_t columns)
    Py_ssize_t rp_size_of(rp_type type)
    Py_ssize_t rp_group_bytes(rp_precision precision)
    char* rp_group_at(const rp_matrix* matrix, size_t row, size_t column)
    rp_view rp_block(const rp_view* view, Py_ssize_t row, Py_ssize_t column,
                     Py_ssize_t rows, Py_ssize_t columns)
    rp_view rp_transposed(const rp_view* view)
    rp_view rp_view_of(rp_rows values, Py_ssize_t rows, Py_ssize_t columns)
    rp_rows rp_offset(rp_rows values, Py_ssize_t row, Py_ssize_t column)


cdef inline Py_ssize_t divide_up(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline rp_rows rows_at(float* data, Py_ssize_t stride) noexcept nogil:
    cdef rp_rows rows
    rows.data, rows.stride = data, stride
    return rows


cdef inline void copy_rows(const rp_kernels* kernels, rp_rows to, rp_rows source,
                           Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef rp_view a = rp_view_of(to, rows, columns), b = rp_view_of(source, rows, columns)
    kernels.convert(&a, &b)


cdef inline rp_operand operand_of(const rp_kernels* kernels, rp_operand scratch, rp_view rows,
                                  rp_precision precision, const rp_format* fixed) noexcept nogil:
    """Padded f32 rows as the left operand of a product: themselves, or narrowed into `scratch`."""
    if rp_dots[<int>precision].narrows:
        kernels.narrow(&scratch, &rows, precision, fixed)
    else:
        scratch.rows = rows_at(<float*>rows.data, rows.row_stride // 4)
    return scratch
