"""The weight gradients of a chunk, as one product [x h]ᵀ · dz whose blocks go to several arrays.

Each operand is prepared once, whatever the number of gradients that it takes part in: first the
left ones are transposed and narrowed, and then each task packs a band of a right one and multiplies
all that meet it. An element is one sum over the rows in order, however the bands fall.
"""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport (
    RP_DOT_F32, RP_PANEL, divide_up, operand_of, rows_at, rp_dots, rp_gemm, rp_offset, rp_round_up,
    rp_transposed, rp_view, rp_view_of,
)
from rnnprim._core.base.memory cimport take, take_operand
from rnnprim._core.base.team cimport share_out
from rnnprim._core.product.matrix cimport take_matrix

cdef enum:
    # A packed band of this depth and width stays in L2 while the left operands pass.
    DEPTH_ROWS = 512
    BAND_COLUMNS = 256
    # Columns of a left operand that are narrowed while their transpose is still near.
    TURNED_COLUMNS = 32
    # Up to this many elements, reading an f32 operand down its columns beats transposing it.
    NEAR_ELEMENTS = 192 * 256


cdef void add_term(Terms* t, Role a, Role b, Py_ssize_t first, Py_ssize_t last, rp_rows gradient,
                   Py_ssize_t column) noexcept nogil:
    """Has the gradient, from this column on, take aᵀ · b[:, first:last]."""
    cdef Py_ssize_t width = t.factors[<int>a].width
    if t.by_unit:
        t.terms[t.count] = Term(b, a, first, last - first, 0, rp_round_up(width, t.kernels.granule),
                                rp_offset(gradient, column, 0))
    else:
        t.terms[t.count] = Term(a, b, 0, width, first, last, rp_offset(gradient, 0, column))
    t.count += 1


cdef inline int first_role(const Terms* t, bint left) noexcept nogil:
    """The first of the three factors on one side of the product."""
    return INPUTS if left != t.by_unit else DZ


cdef void lay_out_terms(Terms* t, Arena* arena, Py_ssize_t capacity) noexcept nogil:
    cdef Py_ssize_t depth = min(capacity, <Py_ssize_t>DEPTH_ROWS), columns = 0
    cdef Factor* left
    cdef int k
    for k in range(3):
        left = &t.factors[first_role(t, True) + k]
        if rp_dots[<int>t.precision].narrows or left.width * depth > NEAR_ELEMENTS:
            left.turned = take_operand(arena, left.width, depth)
        columns += t.factors[first_role(t, False) + k].width
    t.band = min(<Py_ssize_t>BAND_COLUMNS, rp_round_up(divide_up(columns, t.threads), 4 * RP_PANEL))
    cdef double before = arena.size
    t.packed = take_matrix(arena, t.precision, depth, t.band)
    t.packed_bytes = <Py_ssize_t>(arena.size - before)
    take(arena, t.threads - 1, t.packed_bytes)


cdef Py_ssize_t count_bands(const Terms* t, bint left, Py_ssize_t band) noexcept nogil:
    cdef const Factor* f = &t.factors[first_role(t, left)]
    return divide_up(f[0].width, band) + divide_up(f[1].width, band) + divide_up(f[2].width, band)


cdef (int, Py_ssize_t) find_band(const Terms* t, bint left, Py_ssize_t band,
                                 Py_ssize_t index) noexcept nogil:
    """The role of the factor that has this band of one side, and the band's first column."""
    cdef int role = first_role(t, left)
    while index * band >= t.factors[role].width:
        index -= divide_up(t.factors[role].width, band)
        role += 1
    return role, index * band


cdef inline rp_view columns_of(const Terms* t, int role, Py_ssize_t first,
                               Py_ssize_t most) noexcept nogil:
    return rp_view_of(rp_offset(t.factors[role].values, t.start, first), t.depth,
                      min(most, t.factors[role].width - first))


cdef void turn_band(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Terms* t = <Terms*>context
    cdef int role
    cdef Py_ssize_t first
    role, first = find_band(t, True, TURNED_COLUMNS, index)
    cdef rp_operand to = t.factors[role].turned
    if to.rows.data == NULL:
        return
    to.rows = rp_offset(to.rows, first, 0)
    cdef rp_view source = columns_of(t, role, first, TURNED_COLUMNS)
    cdef rp_view turned = rp_view_of(to.rows, source.columns, source.rows)
    source = rp_transposed(&source)
    t.kernels.convert(&turned, &source)
    operand_of(t.kernels, to, turned, t.precision, NULL)


cdef void multiply_band(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Terms* t = <Terms*>context
    cdef int role
    cdef Py_ssize_t first
    role, first = find_band(t, False, t.band, index)
    cdef rp_view source = columns_of(t, role, first, t.band)
    cdef rp_matrix b = t.packed
    b.depth, b.columns = t.depth, rp_round_up(source.columns, t.kernels.granule)
    if t.precision == RP_DOT_F32 and t.factors[role].width <= BAND_COLUMNS:  # as good unpacked
        b.data, b.panel_stride, b.group_stride = source.data, 4 * RP_PANEL, source.row_stride
    else:
        b.data += worker * t.packed_bytes
        t.kernels.pack(&b, 0, 0, &source, NULL)

    cdef const Term* term
    cdef const Factor* left
    cdef rp_gemm g
    cdef int k
    memset(&g, 0, sizeof(g))
    g.b, g.add = &b, t.adds
    for k in range(t.count):
        term = &t.terms[k]
        left = &t.factors[<int>term.left]
        g.first, g.last = max(term.first - first, 0), min(term.last - first, b.columns)
        if <int>term.right != role or g.first >= g.last:
            continue
        g.rows, g.c = term.rows, rp_offset(term.c, 0, first - term.first)
        g.a.rows, g.a_step = rp_offset(left.turned.rows, term.top, 0), 0
        if left.turned.rows.data == NULL:
            g.a.rows = rows_at(rp_offset(left.values, t.start, term.top).data, 1)
            g.a_step = 4 * left.values.stride
        t.kernels.gemm(&g)


cdef void add_chunk(Terms* t, Py_ssize_t rows) noexcept nogil:
    t.start = 0
    while t.start < rows:
        t.depth = min(rows - t.start, <Py_ssize_t>DEPTH_ROWS)
        share_out(turn_band, t, count_bands(t, True, TURNED_COLUMNS), t.threads)
        share_out(multiply_band, t, count_bands(t, False, t.band), t.threads)
        t.start, t.adds = t.start + t.depth, True
