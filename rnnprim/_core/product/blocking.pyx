"""Decides how a product runs: which way round, in what blocks, and what is read in place.

Unless b is a single column, a float sum is one chain in order of depth whatever the blocking.
Sums that are added up from pieces are cut in places that do not depend on the thread count.
"""

from rnnprim._core.base.kernels cimport (
    RP_DOT_F32, RP_PANEL, RP_THIN_ROWS, divide_up, rp_dot, rp_dots, rp_round_up, rp_size_of,
    rp_transposed,
)

cdef enum:
    # A packed block of b stays in L2 while the rows of a pass. Deeper ones load and store c less
    # often, and wider ones read a less often.
    FLOAT_DEPTH = 512
    FLOAT_COLUMNS = 256
    INT8_DEPTH = 1024
    INT8_COLUMNS = 512
    BAND_ROWS = 96  # of a, which stay near while a block of b passes
    WIDE_COLUMNS = 1024  # stream from L3: for a b that is packed already, or an a that is costly
    MANY_ROWS = 768  # of a, which are costly because they do not stay in cache
    BAND_ELEMENTS = 1 << 17  # bounds a band whose depth cannot be cut
    BLOCK_ROWS = 1536  # taller blocks pack b less often, and need more room for a staged c
    # Up to this many rows use a float b too little to repay packing it. They read a few long rows
    # of it at a time, as the prefetcher likes. An int8 b is always packed, but in that order too.
    FEW_ROWS = 24
    STREAMED_DEPTH = 32
    STREAMED_INT8_DEPTH = 128
    STREAMED_COLUMNS = 4096
    # Elements of a b that stays in L1 as it lies, and of one that stays in L2.
    SMALL_B = 64 * 64
    NEAR_B = 256 * 256
    # Thin products. From this depth on, a single column is summed in several chains.
    DOT_DEPTH = 32
    TINY_WORK = 16 * 16 * 32  # multiply-adds that take less time than laying out the GEMM
    THIN_ELEMENTS = 1 << 26  # that one task reads, between two looks for a signal
    NEAR_A = 192 * 256  # a transposed a is read down its columns, which only pays from nearer

# Rough cycles for each element. They only have to rank the two ways round.
cdef double MULTIPLY_COST = 1.0 / 32, COPY_COST = 0.1, TRANSPOSE_COST = 0.6, GATHER_COST = 2


cdef void transpose_grid(Grid* to, const Grid* grid) noexcept nogil:
    to.values = rp_transposed(&grid.values)
    to.group_rows, to.group_columns = grid.group_columns, grid.group_rows


cdef const Scaling* transpose_scaling(Scaling* to, const Scaling* scaling) noexcept nogil:
    if scaling == NULL:
        return NULL
    transpose_grid(&to.scale, &scaling.scale)
    transpose_grid(&to.zero, &scaling.zero)
    return to


cdef const Product* transpose(Transposed* to, const Product* p) noexcept nogil:
    cdef Product* t = &to.product
    t[0] = p[0]
    t.a, t.b, t.c = rp_transposed(&p.b), rp_transposed(&p.a), rp_transposed(&p.c)
    t.bias, t.transposed_ops = rp_transposed(&p.bias), not p.transposed_ops
    t.a_scaling = transpose_scaling(&to.a_scaling, p.b_scaling)
    t.b_scaling = transpose_scaling(&to.b_scaling, p.a_scaling)
    return t


cdef Py_ssize_t common_period(Py_ssize_t period, const Grid* grid, bint along_rows) noexcept nogil:
    cdef Py_ssize_t group = grid.group_rows if along_rows else grid.group_columns
    if grid.values.data and (grid.values.row_stride if along_rows else grid.values.column_stride):
        while group:
            period, group = group, period % group
    return period


cdef Py_ssize_t period_of(const Product* p) noexcept nogil:
    """The steps along the depth over which all scales and zero points stand still."""
    cdef Py_ssize_t period = p.a.columns
    if p.a_scaling:
        period = common_period(period, &p.a_scaling.scale, False)
        period = common_period(period, &p.a_scaling.zero, False)
    if p.b_scaling:
        period = common_period(period, &p.b_scaling.scale, True)
        period = common_period(period, &p.b_scaling.zero, True)
    return period


cdef inline bint has_dense_rows(const rp_view* view) noexcept nogil:
    return view.column_stride == rp_size_of(view.format.type)


cdef inline bint is_spread(const rp_view* view) noexcept nogil:
    """Rows that are close, or an odd count of whole cache lines apart, use all the cache's sets."""
    return ((view.row_stride % 128 == 64 or 0 < view.row_stride <= 512)
            and (<size_t>view.data | <size_t>view.row_stride) % 64 == 0)


cdef bint is_as_good_unpacked(const Product* p) noexcept nogil:
    cdef Py_ssize_t size = p.b.rows * p.b.columns
    return (p.c.rows <= FEW_ROWS and not p.add or size <= SMALL_B and p.c.rows <= BAND_ROWS
            or size <= NEAR_B and is_spread(&p.b))


cdef void choose_places(Blocking* cuts, const Product* p) noexcept nogil:
    cdef const rp_dot* dot = &rp_dots[<int>p.precision]
    cdef bint stored_alike = not dot.narrows and p.b.format.type == dot.type
    cuts.reads_a = (has_word_rows(&p.a) and not p.a_scaling
                    and not (dot.narrows and p.a.columns & (p.kernels.granule - 1)))
    cdef rp_view turned = rp_transposed(&p.a)
    cuts.turns_a = (not (cuts.reads_a or p.a_scaling or dot.narrows)
                    and has_word_rows(&turned) and is_spread(&turned)
                    and p.a.rows * p.a.columns <= NEAR_A)
    cuts.reads_a = cuts.reads_a or cuts.turns_a
    cuts.reads_b = (stored_alike and not p.packed and not p.b_scaling and has_dense_rows(&p.b)
                    and is_as_good_unpacked(p))
    cuts.widens_b = (dot.type == RP_F32 and not (p.packed or p.add or cuts.reads_b)
                     and has_dense_rows(&p.b) and p.c.rows <= FEW_ROWS)
    cuts.writes_c = has_word_rows(&p.c) and not (p.blending and p.blending.beta != 0)


cdef double copy_cost(const rp_view* view, double transposing) noexcept nogil:
    cdef double each = GATHER_COST
    if has_dense_rows(view) and view.columns >= RP_PANEL:
        each = COPY_COST
    elif (view.row_stride == rp_size_of(view.format.type)
          and min(view.rows, view.columns) >= RP_PANEL):
        each = transposing
    return each * view.rows * view.columns


cdef double cost_of(const Blocking* cuts, const Product* p) noexcept nogil:
    cdef Py_ssize_t columns = (p.c.columns + p.kernels.granule - 1) & -p.kernels.granule
    cdef double cost = MULTIPLY_COST * p.c.rows * columns * p.a.columns
    if not cuts.reads_a:
        cost += copy_cost(&p.a, TRANSPOSE_COST)
    if not cuts.reads_b:  # an int8 b is transposed four elements at a time
        cost += copy_cost(&p.b, TRANSPOSE_COST / rp_dots[<int>p.precision].group)
    return cost if cuts.writes_c else cost + copy_cost(&p.c, TRANSPOSE_COST)


cdef bint may_gain_by_swapping(const Blocking* cuts, const Product* p) noexcept nogil:
    """A precision that rounds only b treats the two unlike, and a packed b has no other form."""
    cdef const rp_dot* dot = &rp_dots[<int>p.precision]
    return not (p.packed or dot.type != RP_F32 and not dot.narrows
                or cuts.writes_c and has_dense_rows(&p.b) and p.b.columns >= RP_PANEL
                and has_dense_rows(&p.a))


cdef inline Py_ssize_t pieces(Py_ssize_t size, Py_ssize_t limit) noexcept nogil:
    return 1 if size <= limit else divide_up(size, limit)


cdef inline Py_ssize_t piece(Py_ssize_t size, Py_ssize_t count, Py_ssize_t unit) noexcept nogil:
    """The size, in whole units, that cuts `size` evenly into `count` pieces or fewer."""
    return size if count == 1 else rp_round_up(divide_up(size, count), unit)


cdef void choose_blocks(Blocking* cuts, const Product* p, int threads) noexcept nogil:
    cdef Py_ssize_t rows = p.c.rows, columns = p.c.columns, depth = p.a.columns
    cdef bint scaled = rp_dots[<int>p.precision].scaled
    cdef Py_ssize_t deepest = INT8_DEPTH if scaled else FLOAT_DEPTH
    cdef Py_ssize_t widest = INT8_COLUMNS if scaled else FLOAT_COLUMNS
    cdef Py_ssize_t tallest = BAND_ROWS
    if p.packed and (scaled or rows <= p.kernels.tile_rows and depth <= BAND_ELEMENTS):
        deepest, widest = depth, STREAMED_COLUMNS  # a row has one scale for its whole depth
        tallest = max(<Py_ssize_t>p.kernels.tile_rows, min(tallest, BAND_ELEMENTS // depth))
    elif cuts.reads_b and depth * columns > NEAR_B:
        deepest, widest = STREAMED_DEPTH, STREAMED_COLUMNS
    elif cuts.widens_b:
        deepest, widest = STREAMED_DEPTH, WIDE_COLUMNS
    elif p.c.format.type == RP_S32:  # exact, wherever it is cut
        if 2 * rows <= FEW_ROWS and depth * columns > NEAR_B and has_dense_rows(&p.b):
            deepest, widest = STREAMED_INT8_DEPTH, STREAMED_COLUMNS
    elif not scaled and (p.packed or rows > MANY_ROWS or rows > BAND_ROWS and not cuts.reads_a):
        widest = WIDE_COLUMNS
    cuts.period = period_of(p) if scaled else depth
    cuts.depth = piece(cuts.period, pieces(cuts.period, deepest), RP_PANEL)

    cdef Py_ssize_t down = pieces(rows, BLOCK_ROWS), across = pieces(columns, widest)
    # Threads split the longer side, so that they copy the smaller operand twice.
    if threads > 1 and down * across % threads:
        if rows // down > columns // across:
            down = rp_round_up(down, threads)
        else:
            across = rp_round_up(across, threads)
    cuts.rows = piece(rows, down, p.kernels.tile_rows)
    cuts.columns = piece(columns, across, 4 * RP_PANEL)
    cuts.across = pieces(columns, cuts.columns)
    cuts.count = pieces(rows, cuts.rows) * cuts.across
    cuts.band = piece(cuts.rows, pieces(cuts.rows, tallest), p.kernels.tile_rows)


cdef bint suits_thin(const rp_view* c, const rp_view* b) noexcept nogil:
    if b.column_stride == 4:  # a shallow product only waits for c, which it then writes in order
        return (min(c.rows, b.rows) <= RP_THIN_ROWS
                or <double>c.rows * b.rows * b.columns <= TINY_WORK)
    return b.row_stride == 4 and c.rows <= RP_THIN_ROWS


cdef bint choose_thin(Blocking* cuts, const Product* p, int threads) noexcept nogil:
    """Whether `dots` runs follows from b alone, so that no row's bits depend on the others."""
    cdef Py_ssize_t depth = p.a.columns
    if (p.precision != RP_DOT_F32 or p.packed or p.add or p.a_scaling or p.b_scaling
            or not p.a.format.type == p.b.format.type == RP_F32
            or not 0 < depth <= THIN_ELEMENTS):
        return False
    cdef rp_view c = p.c, turned_c = rp_transposed(&p.c), turned_a = rp_transposed(&p.a)
    cdef bint is_dot = c.columns == 1 and depth >= DOT_DEPTH and not p.keeps_order
    cdef bint suits = suits_thin(&c, &p.b)
    cuts.swapped = (not is_dot and (not suits or c.columns == 1 < c.rows)
                    and suits_thin(&turned_c, &turned_a))
    if not (is_dot or suits or cuts.swapped):
        return False
    if cuts.swapped:
        c = turned_c
    cuts.thin = p.kernels.dots if is_dot else p.kernels.thin
    cuts.writes_c = (c.format.type == RP_F32 and (is_dot or c.column_stride == 4)
                     and p.bias.data == NULL and not p.post_op_count)
    cdef Py_ssize_t most = min(THIN_ELEMENTS // depth, <Py_ssize_t>STREAMED_COLUMNS)
    cdef Py_ssize_t down = pieces(c.rows, most), across = pieces(c.columns, most)
    if threads > 1 and is_dot:
        down = rp_round_up(down, threads)
    elif threads > 1:
        across = rp_round_up(across, threads)
    cuts.rows = piece(c.rows, down, RP_THIN_ROWS)
    cuts.columns = piece(c.columns, across, 4 * RP_PANEL)
    cuts.across = pieces(c.columns, cuts.columns)
    cuts.count = pieces(c.rows, cuts.rows) * cuts.across
    return True


cdef bint is_direct(const Blocking* cuts, const Product* p) noexcept nogil:
    return (p.packed and cuts.count == 1 and cuts.band == p.c.rows and 0 < p.a.columns <= cuts.depth
            and cuts.reads_a and cuts.writes_c and not rp_dots[<int>p.precision].narrows
            and not p.c.columns & (p.kernels.granule - 1)
            and (p.bias.data == NULL or has_word_rows(&p.bias))
            and not (p.add or p.post_op_count or p.blending))


cdef void choose_blocking(Blocking* cuts, const Product* p, int threads) noexcept nogil:
    """c is not empty."""
    cdef Blocking other
    cdef Transposed storage
    cdef const Product* turned
    cuts.is_direct = False
    if choose_thin(cuts, p, threads):
        return
    choose_places(cuts, p)
    cuts.swapped, cuts.thin = False, NULL
    if may_gain_by_swapping(cuts, p):
        turned = transpose(&storage, p)
        choose_places(&other, turned)
        if cost_of(&other, turned) < 0.98 * cost_of(cuts, p):
            p = turned
            choose_places(cuts, p)
            cuts.swapped = True
    choose_blocks(cuts, p, threads)
    cuts.is_direct = is_direct(cuts, p)
