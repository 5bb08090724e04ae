from rnnprim._core.base.kernels cimport (
    RP_PANEL, divide_up, rows_at, rp_operand, rp_row_terms, rp_rows,
)


cdef void* borrow(double size) noexcept nogil
cdef void give_back(void* block) noexcept nogil


cdef class Block:
    cdef char* data
    cdef bint borrowed
    cdef size_t mapped  # bytes, if it is a piece of a slab


cdef Block new_block(double size, bint borrowed)
cdef Block new_weights(double size)


# Deals out one block. With `base` NULL it only adds up the size, in a double, which cannot wrap.
cdef struct Arena:
    char* base
    double size


cdef inline Arena arena_at(void* base) noexcept nogil:
    cdef Arena arena
    arena.base, arena.size = <char*>base, 0
    return arena


cdef inline void* take(Arena* arena, Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    """Room for `count` items, at the start of a cache line."""
    cdef char* start = arena.base + <Py_ssize_t>arena.size if arena.base else NULL
    arena.size += <double>count * size + (-(<size_t>count * <size_t>size) & 63)
    return start


cdef inline Py_ssize_t row_stride(Py_ssize_t width) noexcept nogil:
    """Whole cache lines; an odd count of them in long rows, so that rows share no cache sets."""
    cdef Py_ssize_t lines = divide_up(width, RP_PANEL)
    return RP_PANEL * (lines | (lines >= 8))


cdef inline rp_rows take_rows(Arena* arena, Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    return rows_at(<float*>take(arena, rows, 4 * row_stride(width)), row_stride(width))


cdef inline rp_operand take_operand(Arena* arena, Py_ssize_t rows, Py_ssize_t depth) noexcept nogil:
    cdef rp_operand operand
    operand.rows = take_rows(arena, rows, max(depth, 2 * RP_PANEL))
    operand.terms = <rp_row_terms*>take(arena, rows, sizeof(rp_row_terms))
    operand.coarse = operand.has_zeros = False
    return operand
