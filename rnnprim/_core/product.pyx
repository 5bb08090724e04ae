"""Products of whole matrices: cuts c into blocks for the threads, and packs a block at a time.

The depth is always cut in the same places, so the result does not depend on the thread count.
"""

from libc.string cimport memset

from rnnprim._core.kernels cimport (
    RP_F32, RP_PANEL, divide_up, operand_of, rows_at, rp_block, rp_gemm, rp_group_bytes,
    rp_group_depth, rp_narrows, rp_offset, rp_operand, rp_round_up, rp_rows, rp_view_of,
)
from rnnprim._core.matrix cimport take_matrix
from rnnprim._core.memory cimport Arena, arena_at, borrow, give_back, take_operand, take_rows
from rnnprim._core.team cimport (
    DONE, INTERRUPTED, NO_MEMORY, interrupted, parallel_for, threads_for,
)

cdef enum:
    # A task's block of c. Taller ones pack b less often, and wider ones a.
    BLOCK_ROWS = 1536
    BLOCK_COLUMNS = 1024
    DEPTH = 512  # of a packed block of b
    BAND_ROWS = 96  # of a, which stay in L2 while a block of b passes


cdef struct Blocks:
    const Product* product
    Py_ssize_t rows, columns, depth  # of each
    Py_ssize_t across
    bint in_place  # the GEMM can write c itself
    char* scratch
    Py_ssize_t scratch_bytes  # for each thread


cdef struct Scratch:
    rp_matrix b
    rp_operand a
    rp_rows c


cdef bint has_f32_rows(const rp_view* view) noexcept nogil:
    return (view.format.type == RP_F32 and view.column_stride == 4
            and (view.row_stride | <Py_ssize_t>view.data) % 4 == 0)


cdef double lay_out(Scratch* scratch, const Blocks* blocks, char* base) noexcept nogil:
    cdef const Product* p = blocks.product
    cdef Arena arena = arena_at(base)
    scratch.b = take_matrix(&arena, p.precision, blocks.depth, 0 if p.packed else blocks.columns)
    scratch.a = take_operand(&arena, min(blocks.rows, <Py_ssize_t>BAND_ROWS), blocks.depth)
    scratch.c = take_rows(&arena, 0 if blocks.in_place else blocks.rows, blocks.columns)
    return arena.size


cdef rp_matrix block_of_b(const Product* p, rp_matrix scratch, Py_ssize_t first, Py_ssize_t column,
                          Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    cdef rp_matrix b = p.packed[0] if p.packed else scratch
    cdef rp_view block
    b.depth, b.columns = depth, rp_round_up(columns, p.kernels.granule)
    if p.packed:
        b.data += (column // RP_PANEL * b.panel_stride
                   + first // rp_group_depth(b.precision) * RP_PANEL * rp_group_bytes(b.precision))
    else:
        block = rp_block(&p.b, first, column, depth, columns)
        p.kernels.pack(&b, 0, 0, &block, NULL)
    return b


cdef rp_operand band_of_a(const Product* p, rp_operand scratch, rp_view band) noexcept nogil:
    cdef rp_view staged = rp_view_of(scratch.rows, band.rows, band.columns)
    if has_f32_rows(&band) and not (rp_narrows(p.precision) and band.columns % p.kernels.granule):
        staged = band
    else:
        p.kernels.convert(&staged, &band)
    return operand_of(p.kernels, scratch, staged, p.precision, NULL)


cdef void multiply_block(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Blocks* blocks = <Blocks*>context
    cdef const Product* p = blocks.product
    cdef Py_ssize_t top = index // blocks.across * blocks.rows
    cdef Py_ssize_t left = index % blocks.across * blocks.columns
    cdef rp_view c = rp_block(&p.c, top, left, min(blocks.rows, p.c.rows - top),
                              min(blocks.columns, p.c.columns - left))
    cdef Scratch scratch
    lay_out(&scratch, blocks, blocks.scratch + worker * blocks.scratch_bytes)
    cdef rp_rows sums = rows_at(<float*>c.data, c.row_stride // 4) if blocks.in_place else scratch.c
    cdef rp_view staged = rp_view_of(sums, c.rows, c.columns)
    if p.add and not blocks.in_place:
        p.kernels.convert(&staged, &c)

    cdef Py_ssize_t first = 0, row, depth
    cdef Py_ssize_t band = divide_up(c.rows, divide_up(c.rows, BAND_ROWS))
    band = min(<Py_ssize_t>BAND_ROWS, rp_round_up(band, p.kernels.tile_rows))
    cdef rp_matrix b
    cdef rp_gemm g
    memset(&g, 0, sizeof(g))
    while first < p.a.columns and not interrupted(p.watch, worker):
        depth = min(blocks.depth, p.a.columns - first)
        b = block_of_b(p, scratch.b, first, left, depth, c.columns)
        g.b, g.last, g.add, row = &b, b.columns, p.add, 0
        while row < c.rows:
            g.rows, g.c = min(band, c.rows - row), rp_offset(sums, row, 0)
            g.start = g.c if first else rows_at(NULL, 0)
            g.a = band_of_a(p, scratch.a, rp_block(&p.a, top + row, first, g.rows, depth))
            p.kernels.gemm(&g)
            row += band
        first += depth
    if not blocks.in_place:
        p.kernels.convert(&c, &staged)


cdef Status multiply(const Product* p) noexcept nogil:
    """No size is 0."""
    cdef Py_ssize_t rows = p.c.rows, columns = p.c.columns, depth = p.a.columns
    cdef int threads = threads_for(2.0 * rows * columns * depth)
    cdef Py_ssize_t down = divide_up(rows, BLOCK_ROWS), across = divide_up(columns, BLOCK_COLUMNS)
    # Threads split the longer side, so that they pack the smaller operand twice.
    if down * across % threads:
        if rows // down > columns // across:
            down = rp_round_up(down, threads)
        else:
            across = rp_round_up(across, threads)

    cdef Blocks blocks
    blocks.product = p
    blocks.rows = rp_round_up(divide_up(rows, down), p.kernels.tile_rows)
    blocks.columns = rp_round_up(divide_up(columns, across), RP_PANEL)
    blocks.depth = rp_round_up(divide_up(depth, divide_up(depth, DEPTH)), RP_PANEL)
    blocks.across = divide_up(columns, blocks.columns)
    blocks.in_place = has_f32_rows(&p.c) and columns % p.kernels.granule == 0
    cdef Scratch scratch
    blocks.scratch_bytes = <Py_ssize_t>lay_out(&scratch, &blocks, NULL)
    blocks.scratch = <char*>borrow(<double>threads * blocks.scratch_bytes)
    if blocks.scratch == NULL:
        return NO_MEMORY
    parallel_for(multiply_block, &blocks, divide_up(rows, blocks.rows) * blocks.across, threads)
    give_back(blocks.scratch)
    return INTERRUPTED if p.watch and p.watch.stopped else DONE
