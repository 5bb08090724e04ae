"""Products of whole matrices: a task takes a block of c, and packs a block of b at a time."""

from libc.stdint cimport int32_t
from libc.string cimport memset, strstr

from rnnprim._core.base.kernels cimport (
    RP_ASSIGN, RP_BF16, RP_DOT_BF16, RP_DOT_F16, RP_DOT_F32, RP_DOT_INT8, RP_F16, RP_F32,
    RP_MULTIPLY, RP_PANEL, RP_S32, RP_SUBTRACT, RP_U8, divide_up, operand_of, rows_at, rp_block,
    rp_dots, rp_gemm, rp_matrix, rp_offset, rp_operand, rp_operation, rp_round_up, rp_rows,
    rp_transposed, rp_view_of,
)
from rnnprim._core.base.memory cimport (
    Arena, arena_at, borrow, give_back, row_stride, take, take_operand, take_rows,
)
from rnnprim._core.base.team cimport (
    DONE, INTERRUPTED, NO_MEMORY, interrupted, parallel_for, threads_for,
)
from rnnprim._core.product.blocking cimport (
    Grid, PostOp, Scaling, Transposed, choose_blocking, has_word_rows, transpose,
)
from rnnprim._core.product.matrix cimport take_matrix

cdef float ZERO = 0


# Columns of a block. The GEMM reads and writes whole granules, so a ragged end is a part of its
# own, which goes through scratch.
cdef struct Columns:
    Py_ssize_t left, columns
    bint reads_b, writes_c
    rp_matrix b
    rp_rows widened  # room for b as f32 rows, if the blocking asks for that
    int32_t* zeros  # room for those of b
    rp_rows sums


cdef struct ProductBlock:
    const Blocking* cuts
    const Product* product
    Py_ssize_t first, depth  # the piece of the depth in hand
    rp_operand a
    float* line  # room for a row of a grid
    Columns parts[2]


cdef double lay_out(ProductBlock* block, const Blocking* cuts, const Product* p,
                    char* base) noexcept nogil:
    cdef Arena arena = arena_at(base)
    cdef Py_ssize_t width = rp_round_up(cuts.columns, RP_PANEL), index
    cdef Py_ssize_t height = cuts.rows if cuts.depth < p.a.columns else cuts.band
    cdef Columns* part
    block.cuts, block.product = cuts, p
    block.a = take_operand(&arena, cuts.band, cuts.depth)
    block.line = <float*>take(&arena, max(width, cuts.depth), sizeof(float))
    for index in range(1 + (p.c.columns % RP_PANEL != 0)):
        part = &block.parts[index]
        part.reads_b, part.writes_c = cuts.reads_b and not index, cuts.writes_c and not index
        if cuts.widens_b:
            part.widened = take_rows(&arena, cuts.depth, width)
        elif not (part.reads_b or p.packed):
            part.b = take_matrix(&arena, p.precision, cuts.depth, width)
            part.zeros = <int32_t*>take(&arena, width, sizeof(int32_t))
        if not part.writes_c:
            part.sums = take_rows(&arena, height, width)
        width = RP_PANEL
    return arena.size


cdef Py_ssize_t scratch_size(const Blocking* cuts, const Product* p) noexcept nogil:
    cdef ProductBlock block
    cdef Transposed storage
    if cuts.is_direct:
        return 0
    if cuts.thin:
        return 0 if cuts.writes_c else 4 * cuts.rows * row_stride(cuts.columns)
    return <Py_ssize_t>lay_out(&block, cuts, transpose(&storage, p) if cuts.swapped else p, NULL)


# Scales and zero points


cdef inline Py_ssize_t group_of(Py_ssize_t index, Py_ssize_t group) noexcept nogil:
    return index if group == 1 else index // group


cdef inline char* grid_at(const Grid* grid, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return (grid.values.data + group_of(row, grid.group_rows) * grid.values.row_stride
            + group_of(column, grid.group_columns) * grid.values.column_stride)


cdef void spread(float* line, const Grid* grid, Py_ssize_t row, Py_ssize_t column,
                 Py_ssize_t count) noexcept nogil:
    """The grid's value for each of `count` elements of a row."""
    cdef const char* value = grid_at(grid, row, column)
    cdef Py_ssize_t i, left = grid.group_columns - column % grid.group_columns
    for i in range(count):
        if left == 0:
            value, left = value + grid.values.column_stride, grid.group_columns
        line[i] = (<const float*>value)[0]
        left -= 1


cdef void combine_grid(const ProductBlock* block, const rp_view* values, rp_operation operation,
                       const Grid* grid, Py_ssize_t top, Py_ssize_t left) noexcept nogil:
    """`values` are the elements from (top, left) on of the matrix that the grid belongs to."""
    cdef rp_view rows, operand = grid.values
    cdef Py_ssize_t row = 0, count
    while grid.values.data and row < values.rows:
        count = values.rows - row
        operand.data = grid_at(grid, top + row, left)
        if grid.values.row_stride and (grid.group_rows > 1 or grid.group_columns > 1):
            count = min(count, grid.group_rows - (top + row) % grid.group_rows)
            operand.row_stride = 0
        if grid.group_columns > 1 or operand.row_stride == 0 and operand.column_stride != 4:
            spread(block.line, grid, top + row, left, values.columns)
            operand.data, operand.column_stride = <char*>block.line, 4
        rows = rp_block(values, row, 0, count, values.columns)
        operand.rows, operand.columns = count, values.columns
        block.product.kernels.combine(&rows, operation, &operand)
        operand.column_stride = grid.values.column_stride
        row += count


cdef void dequantize(const ProductBlock* block, rp_view values, const Scaling* scaling,
                     Py_ssize_t top, Py_ssize_t left) noexcept nogil:
    combine_grid(block, &values, RP_SUBTRACT, &scaling.zero, top, left)
    combine_grid(block, &values, RP_MULTIPLY, &scaling.scale, top, left)


cdef void set_row_terms(const ProductBlock* block, Py_ssize_t top, Py_ssize_t rows) noexcept nogil:
    """u8 is stored 128 lower, and so is its zero point."""
    cdef const Scaling* scaling = block.product.a_scaling
    cdef int32_t shift = 128 if block.product.a.format.type == RP_U8 else 0
    cdef Py_ssize_t i
    for i in range(rows):
        block.a.terms[i].zero = -shift
        if scaling and scaling.zero.values.data:
            block.a.terms[i].zero += <int32_t>(<float*>grid_at(&scaling.zero, top + i,
                                                               block.first))[0]
        if scaling and scaling.scale.values.data:
            block.a.terms[i].scale = (<float*>grid_at(&scaling.scale, top + i, block.first))[0]


cdef void set_column_terms(const ProductBlock* block, Columns* part) noexcept nogil:
    cdef const Product* p = block.product
    cdef const Scaling* scaling = p.b_scaling
    cdef bint has_zeros = scaling and scaling.zero.values.data
    cdef int32_t shift = 128 if p.b.format.type == RP_U8 else 0
    cdef Py_ssize_t j
    if has_zeros:
        spread(block.line, &scaling.zero, block.first, part.left, part.columns)
    if has_zeros or shift:
        part.b.zeros = part.zeros
        for j in range(part.columns):
            part.zeros[j] = (<int32_t>block.line[j] if has_zeros else 0) - shift
    if scaling and scaling.scale.values.data:
        spread(part.b.scales, &scaling.scale, block.first, part.left, part.columns)
    elif p.c.format.type != RP_S32:
        for j in range(part.columns):
            part.b.scales[j] = 1


# One block


cdef void fetch_b(const ProductBlock* block, Columns* part) noexcept nogil:
    """Makes `part.b` the part's columns of b, over the piece of the depth in hand."""
    cdef const Product* p = block.product
    cdef rp_matrix* b = &part.b
    cdef rp_view source, widened
    cdef Py_ssize_t j
    if p.packed:
        b[0] = p.packed[0]
        b.data += part.left // RP_PANEL * b.panel_stride
        if block.first:
            b.data += block.first // rp_dots[<int>b.precision].group * b.group_stride
        if rp_dots[<int>b.precision].scaled:
            b.scales += part.left
        if rp_dots[<int>b.precision].has_zeros:
            b.column_sums += part.left
            b.excess += part.left
            if b.zeros:
                b.zeros += part.left
    b.depth, b.columns = block.depth, (part.columns + p.kernels.granule - 1) & -p.kernels.granule
    if p.packed:
        return
    source = rp_block(&p.b, block.first, part.left, block.depth, part.columns)
    if block.cuts.widens_b:
        widened = rp_view_of(part.widened, source.rows, source.columns)
        p.kernels.convert(&widened, &source)
        if p.b_scaling:
            dequantize(block, widened, p.b_scaling, block.first, part.left)
        source = widened
    if part.reads_b or block.cuts.widens_b:
        b.precision, b.data = p.precision, source.data
        b.panel_stride, b.group_stride = RP_PANEL * source.column_stride, source.row_stride
        return
    p.kernels.pack(b, 0, 0, &source, NULL)
    if rp_dots[<int>p.precision].scaled:
        set_column_terms(block, part)
    elif p.b_scaling:
        for j in range(divide_up(part.columns, RP_PANEL)):
            source = rp_view_of(rows_at(<float*>(b.data + j * b.panel_stride), RP_PANEL), b.depth,
                                min(<Py_ssize_t>RP_PANEL, part.columns - j * RP_PANEL))
            dequantize(block, source, p.b_scaling, block.first, part.left + j * RP_PANEL)


cdef rp_operand fetch_a(const ProductBlock* block, Py_ssize_t top, Py_ssize_t rows) noexcept nogil:
    cdef const Product* p = block.product
    cdef rp_view band = rp_block(&p.a, top, block.first, rows, block.depth)
    cdef rp_view staged = rp_view_of(block.a.rows, rows, block.depth)
    if block.cuts.reads_a:
        return operand_of(p.kernels, block.a, band, p.precision, NULL)
    if rp_dots[<int>p.precision].scaled and not p.packed:
        p.kernels.encode(&block.a, &band)
        set_row_terms(block, top, rows)
        return block.a
    p.kernels.convert(&staged, &band)
    if p.a_scaling:
        dequantize(block, staged, p.a_scaling, top, block.first)
    return operand_of(p.kernels, block.a, staged, p.precision, NULL)


cdef rp_rows start_sums(const Product* p, const rp_view* sums, Py_ssize_t top,
                        const Columns* part) noexcept nogil:
    """What the first piece of the depth starts from."""
    cdef rp_view source
    if p.add:
        if not part.writes_c:
            source = rp_block(&p.c, top, part.left, sums.rows, sums.columns)
            p.kernels.convert(sums, &source)
    elif p.bias.data:
        source = rp_block(&p.bias, top, part.left, sums.rows, sums.columns)
        if has_word_rows(&source) and p.a.columns and not sums.columns & (p.kernels.granule - 1):
            return rows_at(<float*>source.data, source.row_stride // 4)
        p.kernels.combine(sums, RP_ASSIGN, &source)
    elif p.a.columns:
        return rows_at(NULL, 0)
    else:
        source = rp_view_of(rows_at(&ZERO, 0), sums.rows, sums.columns)
        source.column_stride = 0
        p.kernels.combine(sums, RP_ASSIGN, &source)
    return rows_at(<float*>sums.data, sums.row_stride // 4)


cdef inline rp_view operand_block(const Product* p, const rp_view* operand, Py_ssize_t top,
                                  Py_ssize_t left, const rp_view* sums) noexcept nogil:
    cdef rp_view whole = rp_transposed(operand) if p.transposed_ops else operand[0]
    return rp_block(&whole, top, left, sums.rows, sums.columns) if whole.data else whole


cdef void finish_sums(const Product* p, const rp_view* sums, Py_ssize_t top,
                      const Columns* part) noexcept nogil:
    cdef rp_view operand, c = rp_block(&p.c, top, part.left, sums.rows, sums.columns)
    cdef rp_blending blending
    cdef const PostOp* op
    cdef int index
    for index in range(p.post_op_count):
        op = &p.post_ops[index]
        if op.operand.data:
            operand = operand_block(p, &op.operand, top, part.left, sums)
            p.kernels.combine(sums, op.operation, &operand)
        else:
            p.kernels.apply(sums, op.function)
    if p.blending:
        blending = p.blending[0]
        blending.offset = operand_block(p, &p.blending.offset, top, part.left, sums)
        p.kernels.blend(&c, sums, &blending)
    elif not part.writes_c:
        p.kernels.convert(&c, sums)


cdef void multiply_band(const ProductBlock* block, rp_gemm* g, const Columns* part, Py_ssize_t top,
                        Py_ssize_t row) noexcept nogil:
    """The rows of `g`, which start at `row` of the block that starts at `top`."""
    cdef const Product* p = block.product
    g.c = rp_offset(part.sums, row if part.writes_c or block.depth < p.a.columns else 0, 0)
    cdef rp_view sums = rp_view_of(g.c, g.rows, part.columns)
    if g.integer:
        sums.format.type = RP_S32
    g.start = g.c if block.first else start_sums(p, &sums, top + row, part)
    if block.depth:
        g.b, g.last = &part.b, part.b.columns
        p.kernels.gemm(g)
    if block.first + block.depth == p.a.columns:
        finish_sums(p, &sums, top + row, part)


cdef void multiply_thin(const Blocking* cuts, const Product* p, Py_ssize_t top, Py_ssize_t left,
                        Py_ssize_t rows, Py_ssize_t columns, char* scratch) noexcept nogil:
    cdef rp_view a = rp_block(&p.a, top, 0, rows, p.a.columns)
    cdef rp_view b = rp_block(&p.b, 0, left, p.b.rows, columns)
    cdef rp_view sums = rp_block(&p.c, top, left, rows, columns), bias
    if cuts.writes_c:
        cuts.thin(&sums, &a, &b, False)
        return
    sums = rp_view_of(rows_at(<float*>scratch, row_stride(columns)), rows, columns)
    if p.bias.data:
        bias = rp_block(&p.bias, top, left, rows, columns)
        p.kernels.combine(&sums, RP_ASSIGN, &bias)
    cuts.thin(&sums, &a, &b, p.bias.data != NULL)
    cdef Columns part
    part.left, part.writes_c = left, False
    finish_sums(p, &sums, top, &part)


cdef inline rp_rows rows_of(const rp_view* view) noexcept nogil:
    return rows_at(<float*>view.data, view.row_stride // 4)


cdef inline void multiply_directly(const Blocking* cuts, const Product* p) noexcept nogil:
    cdef rp_gemm g
    memset(&g, 0, sizeof(g))
    g.a.rows, g.b, g.start, g.c = rows_of(&p.a), p.packed, rows_of(&p.bias), rows_of(&p.c)
    g.rows, g.last, g.last_first = p.c.rows, p.c.columns, p.last_first
    g.a_step = p.a.column_stride if cuts.turns_a else 0
    p.kernels.gemm(&g)


cdef void multiply_block(const Blocking* cuts, const Product* p, Py_ssize_t index, char* scratch,
                         int worker) noexcept nogil:
    if cuts.is_direct:
        multiply_directly(cuts, p)
        return
    cdef Transposed storage
    if cuts.swapped:
        p = transpose(&storage, p)
    cdef Py_ssize_t top = 0, left = 0, row, k
    if index:
        top, left = index // cuts.across * cuts.rows, index % cuts.across * cuts.columns
    cdef Py_ssize_t rows = min(cuts.rows, p.c.rows - top)
    cdef Py_ssize_t columns = min(cuts.columns, p.c.columns - left), ragged = 0
    if cuts.thin:
        if index == 0 or not interrupted(p.watch, worker):
            multiply_thin(cuts, p, top, left, rows, columns, scratch)
        return
    if columns & (p.kernels.granule - 1) and (cuts.reads_b or cuts.writes_c):
        ragged = columns % RP_PANEL

    cdef ProductBlock block
    lay_out(&block, cuts, p, scratch)
    block.parts[0].left, block.parts[0].columns = left, columns - ragged
    block.parts[1].left, block.parts[1].columns = left + columns - ragged, ragged
    if cuts.writes_c:
        block.parts[0].sums = rp_offset(rows_at(<float*>p.c.data, p.c.row_stride // 4), top, left)
    cdef rp_gemm g
    memset(&g, 0, sizeof(g))
    g.add, g.last_first, g.integer = p.add, p.last_first, p.c.format.type == RP_S32
    g.offsets = not p.packed and (p.a_scaling or p.b_scaling or p.a.format.type == RP_U8
                                  or p.b.format.type == RP_U8)
    if p.packed and p.packed.zeros:
        g.offsets = block.a.has_zeros = True
    g.a_step = p.a.column_stride if cuts.turns_a else 0

    cdef Py_ssize_t cut = cuts.period
    block.first = 0
    while not interrupted(p.watch, worker):
        block.depth = min(cuts.depth, cut - block.first)
        for k in range(2):
            if block.parts[k].columns and block.depth:
                fetch_b(&block, &block.parts[k])
        row = 0
        while row < rows:
            g.rows = min(cuts.band, rows - row)
            if block.depth:
                g.a = fetch_a(&block, top + row, g.rows)
            for k in range(2):
                if block.parts[k].columns:
                    multiply_band(&block, &g, &block.parts[k], top, row)
            row += g.rows
        block.first += block.depth
        if block.first == p.a.columns:
            break
        if block.first == cut:
            cut += cuts.period


# Whole products


cdef struct ProductJob:
    Blocking cuts
    const Product* product
    char* scratch
    Py_ssize_t scratch_bytes  # for each thread


cdef void run_block(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const ProductJob* job = <ProductJob*>context
    if job.product.last_first:
        index = job.cuts.count - 1 - index
    multiply_block(&job.cuts, job.product, index, job.scratch + worker * job.scratch_bytes, worker)


cdef Status multiply(const Product* p) noexcept nogil:
    if p.c.rows == 0 or p.c.columns == 0:
        return DONE
    cdef int threads = threads_for(work_of(p))
    cdef ProductJob job
    choose_blocking(&job.cuts, p, threads)
    threads = <int>min(<Py_ssize_t>threads, job.cuts.count)
    job.product, job.scratch_bytes = p, scratch_size(&job.cuts, p)
    job.scratch = <char*>borrow(<double>threads * job.scratch_bytes)
    if job.scratch == NULL:
        return NO_MEMORY
    parallel_for(run_block, &job, job.cuts.count, threads)
    give_back(job.scratch)
    return INTERRUPTED if p.watch and p.watch.stopped else DONE


cdef rp_precision exact_precision(const Product* p) noexcept nogil:
    """The fastest floating-point precision that rounds neither operand."""
    if p.a.format.type == p.b.format.type == RP_BF16 and strstr(p.kernels.flags, b"bf16"):
        return RP_DOT_BF16
    return RP_DOT_F16 if p.b.format.type == RP_F16 else RP_DOT_F32


cdef Status multiply_floats(const rp_kernels* kernels, const rp_view* a, const rp_view* b,
                            const rp_view* c, bint add) noexcept nogil:
    cdef Product p
    memset(&p, 0, sizeof(p))
    p.kernels, p.a, p.b, p.c, p.add = kernels, a[0], b[0], c[0], add
    p.precision = exact_precision(&p)
    return multiply(&p)


cdef const Scaling* one_zero_point(Scaling* scaling, float* zero) noexcept nogil:
    if zero[0] == 0:
        return NULL
    memset(scaling, 0, sizeof(Scaling))
    scaling.zero.values.data, scaling.zero.values.format.type = <char*>zero, RP_F32
    scaling.zero.group_rows = scaling.zero.group_columns = 1
    return scaling


cdef Status multiply_integers(const rp_kernels* kernels, const IntegerProduct* product,
                              Watch* watch) noexcept nogil:
    cdef Product p
    cdef Scaling a_scaling, b_scaling
    cdef float a_zero = product.a_zero, b_zero = product.b_zero
    memset(&p, 0, sizeof(p))
    p.kernels, p.precision, p.watch = kernels, RP_DOT_INT8, watch
    p.a, p.b, p.c = product.a, product.b, product.c
    p.a_scaling = one_zero_point(&a_scaling, &a_zero)
    p.b_scaling = one_zero_point(&b_scaling, &b_zero)
    if product.blending.alpha != 1 or product.blending.beta != 0 or product.blending.offset.data:
        p.blending = &product.blending
    return multiply(&p)
