from rnnprim._core.base.kernels cimport rp_kernels, rp_matrix, rp_operand, rp_precision, rp_rows
from rnnprim._core.base.memory cimport Arena


# The f32 rows of a chunk. Each weight gradient is the transpose of one of the first three, times
# columns of one of the others. LAST_DZH is the last gate of dzh, where that is not dz.
cdef enum Role:
    INPUTS, OLD_H, MIDDLE, DZ, LAST_DZH, DPROJECTED, ROLES


cdef struct Factor:
    rp_rows values
    Py_ssize_t width  # 0 if it is absent
    rp_operand turned  # its transpose, if it is a left operand that cannot be read where it is


# c (+)= left[:, top : top + rows]ᵀ · right[:, first:last]
cdef struct Term:
    Role left, right
    Py_ssize_t top, rows, first, last
    rp_rows c


cdef struct Terms:
    const rp_kernels* kernels
    rp_precision precision
    bint by_unit  # the gradients are stored transposed
    bint adds  # they have been written before
    int threads, count
    Factor factors[<int>ROLES]
    Term terms[4]
    Py_ssize_t start, depth  # the rows of the chunk that are in hand
    Py_ssize_t band  # columns of a right operand in each task
    rp_matrix packed  # room for such a band; that of each further thread follows
    Py_ssize_t packed_bytes


cdef inline void set_factor(Terms* t, Role role, rp_rows values, Py_ssize_t width) noexcept nogil:
    t.factors[<int>role].values, t.factors[<int>role].width = values, width


cdef void add_term(Terms* t, Role a, Role b, Py_ssize_t first, Py_ssize_t last, rp_rows gradient,
                   Py_ssize_t column) noexcept nogil
cdef void lay_out_terms(Terms* t, Arena* arena, Py_ssize_t capacity) noexcept nogil
cdef void add_chunk(Terms* t, Py_ssize_t rows) noexcept nogil
