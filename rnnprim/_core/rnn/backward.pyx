"""The backward time loop of one direction of one layer.

Time runs against forward, in chunks. Inside a chunk only the state's gradient goes step by step,
with rows split among threads. The chunk's gate gradients then give those of x and of the weights
in large products. Chunks depend on the sizes alone, so every sum has one order.
"""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport (
    RP_DOT_BF16, RP_DOT_F32, RP_PANEL, copy_rows, operand_of, rows_at, rp_block, rp_gemm, rp_matrix,
    rp_offset, rp_operand, rp_step, rp_transposed, rp_view, rp_view_of,
)
from rnnprim._core.rnn.layer cimport runs_leftwards
from rnnprim._core.base.memory cimport Arena, arena_at, borrow, give_back, take_operand, take_rows
from rnnprim._core.product.product cimport Product, multiply
from rnnprim._core.rnn.sequence cimport (
    LOAD, LOAD_ADD, STORE, STORE_ADD, Span, alive, alive_in, move, move_state, next_chunk,
    rows_before, span_of,
)
from rnnprim._core.base.team cimport (
    DONE, INTERRUPTED, NO_MEMORY, interrupted, parallel_for, threads_for,
)

cdef enum:
    # Longer chunks add to the weight gradients less often; shorter ones keep dz in cache.
    CHUNK_ROWS = 256
    CHUNK_BYTES = 128 << 10
    FEWEST_CHUNK_ROWS = 128


cdef struct Work:
    const Pass* p
    bint descends  # time falls
    bint adds  # an earlier chunk has written the sums
    Span chunk
    Py_ssize_t capacity, groups
    rp_rows h, middle, dz, dzh, dprojected, x, dx  # a row for each row of the chunk
    rp_rows dh, dc, dmiddle  # a row for each row of the batch
    rp_rows ones
    rp_operand narrowed
    Py_ssize_t zeroed  # bytes at the start, whose padding the stages read


cdef double lay_out(Work* w, char* scratch) noexcept nogil:
    cdef const Pass* p = w.p
    cdef const Stack* stack = p.stack
    cdef Arena arena = arena_at(scratch)
    cdef Py_ssize_t rows = p.batch.rows, gates = stack.cell.gates * stack.gate_stride
    cdef bint has_middle = p.transposed.late != NULL or p.transposed.projection != NULL
    w.h = take_rows(&arena, w.capacity, stack.state_size)
    w.zeroed = <Py_ssize_t>min(arena.size, 2.0 ** 60)
    w.dh = take_rows(&arena, rows, max(stack.state_size, stack.outputs))
    w.dc = take_rows(&arena, rows * stack.cell.has_c, stack.hidden)
    w.dmiddle = take_rows(&arena, rows * has_middle, stack.hidden)
    w.middle = take_rows(&arena, w.capacity * has_middle, stack.hidden)
    w.dz = take_rows(&arena, w.capacity, gates + 3 * stack.gate_stride * (p.layer.peephole != NULL))
    w.dzh = take_rows(&arena, w.capacity, gates) if stack.cell.keeps_zh else w.dz
    w.dprojected = take_rows(&arena, w.capacity * (p.transposed.projection != NULL), stack.outputs)
    w.x = take_rows(&arena, w.capacity, p.layer.inputs)
    w.ones = take_rows(&arena, 1, w.capacity)
    w.dx = take_rows(&arena, w.capacity, p.layer.inputs)
    w.narrowed = take_operand(&arena, rows * stack.narrows, max(gates, stack.outputs))
    return arena.size


cdef void multiply_rows(const Work* w, const Span* span, rp_rows c, bint add, rp_rows a,
                        const rp_matrix* b) noexcept nogil:
    """c = a · b, or c += a · b, for the span's rows."""
    cdef rp_operand narrowed = w.narrowed
    cdef rp_gemm g
    memset(&g, 0, sizeof(g))
    if w.p.stack.narrows:
        narrowed.rows = rp_offset(narrowed.rows, span.first, 0)
    g.a = operand_of(w.p.stack.kernels, narrowed, rp_view_of(a, span.rows, b.depth), b.precision,
                     NULL)
    g.b, g.c, g.rows, g.last, g.last_first = b, c, span.rows, b.columns, span.begin & 1
    if add:
        g.start = c
    w.p.stack.kernels.gemm(&g)


cdef void recall_h(const Work* w, const Span* span, rp_rows h) noexcept nogil:
    """The h that forward gave this step: the output of the step before, or the first state."""
    cdef const Pass* p = w.p
    cdef Py_ssize_t before = span.begin - 1 if w.descends else span.begin + 1
    cdef Py_ssize_t rows = 0 if before < 0 else alive_in(p.batch, span, before)
    cdef Py_ssize_t width = p.stack.state_size
    if rows:
        copy_rows(p.stack.kernels, h,
                  rp_offset(p.outputs, rows_before(p.batch, before) + span.first, 0), rows, width)
    if rows < span.rows:
        copy_rows(p.stack.kernels, rp_offset(h, rows, 0),
                  rp_offset(p.first_h, span.first + rows, 0), span.rows - rows, width)


cdef void run_step(const Work* w, const Span* span) noexcept nogil:
    """Takes dh and dc back over one step of some live rows, and leaves their dz in the chunk."""
    cdef const Pass* p = w.p
    cdef const Stack* stack = p.stack
    cdef Py_ssize_t packed = rows_before(p.batch, span.begin) + span.first
    cdef Py_ssize_t row = packed - rows_before(p.batch, w.chunk.begin)
    cdef Py_ssize_t early = (stack.cell.gates - stack.cell.late_gates) * stack.gate_stride
    cdef rp_rows dh = rp_offset(w.dh, span.first, 0)
    cdef rp_step step
    memset(&step, 0, sizeof(step))
    step.rows, step.last, step.gate_stride = span.rows, stack.gate_stride, stack.gate_stride
    step.activations, step.peephole, step.dh = &stack.activations, p.layer.peephole, dh
    step.saved, step.h = rp_offset(p.saved, packed, 0), rp_offset(w.h, row, 0)
    step.z, step.zh = rp_offset(w.dz, row, 0), rp_offset(w.dzh, row, 0)
    step.attention = rp_offset(p.attention, packed, 0)
    step.dattention = rp_offset(p.dattention, packed, 0)
    if stack.cell.has_c:
        step.c = rp_offset(w.dc, span.first, 0)
    if p.transposed.late or p.transposed.projection:
        step.out, step.dout = rp_offset(w.middle, row, 0), rp_offset(w.dmiddle, span.first, 0)

    recall_h(w, span, step.h)
    move(LOAD_ADD, stack.kernels, p.batch, &p.dy, span, dh)
    if p.transposed.projection:
        copy_rows(stack.kernels, rp_offset(w.dprojected, row, 0), dh, span.rows,
                  p.layer.weights.projection.columns)
        multiply_rows(w, span, step.dout, False, dh, p.transposed.projection)
        step.dh = step.dout
    stack.cell.backward[0](&step)
    if p.transposed.late:
        multiply_rows(w, span, step.dout, False, rp_offset(step.z, 0, early), p.transposed.late)
        step.dattention.data = NULL
        stack.cell.backward[1](&step)
    multiply_rows(w, span, dh, stack.cell.reads_h, step.zh, p.transposed.recurrent)


cdef void run_group(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Work* w = <Work*>context
    cdef Py_ssize_t rows = alive(w.p.batch, w.chunk.begin), visit, time
    cdef Py_ssize_t first = rows * index // w.groups
    cdef Span group = span_of(0, 0, first, rows * (index + 1) // w.groups - first), span
    for visit in range(w.chunk.end - w.chunk.begin):
        time = w.chunk.end - 1 - visit if w.descends else w.chunk.begin + visit
        span = span_of(time, time + 1, first, alive_in(w.p.batch, &group, time))
        if span.rows:
            run_step(w, &span)


cdef Status add_products(const Work* w, const rp_view* sums, Py_ssize_t first, Py_ssize_t last,
                         rp_rows a, rp_rows b, Py_ssize_t rows) noexcept nogil:
    """Adds aᵀ · b to some columns of sums. Neither is a weight, so f16 rounds neither."""
    cdef rp_view left = rp_view_of(a, rows, sums.rows)
    cdef Product product
    memset(&product, 0, sizeof(product))
    product.kernels, product.add, product.watch = w.p.stack.kernels, w.adds, w.p.watch
    product.precision = RP_DOT_BF16 if w.p.layer.precision == RP_DOT_BF16 else RP_DOT_F32
    product.a = rp_transposed(&left)
    product.b = rp_view_of(rp_offset(b, 0, first), rows, last - first)
    product.c = rp_block(sums, 0, first, sums.rows, last - first)
    return multiply(&product)


cdef void add_rows(const Work* w, float* sums, rp_rows b, Py_ssize_t rows,
                   Py_ssize_t columns) noexcept nogil:
    """Adds up the rows of b, as the product of a row of ones."""
    cdef rp_matrix unpacked
    cdef rp_gemm g
    memset(&g, 0, sizeof(g))
    unpacked.precision, unpacked.data = RP_DOT_F32, <char*>b.data
    unpacked.depth, unpacked.columns = rows, columns
    unpacked.panel_stride, unpacked.group_stride = 4 * RP_PANEL, 4 * b.stride
    g.a.rows, g.b, g.c = w.ones, &unpacked, rows_at(sums, 0)
    g.rows, g.last, g.add = 1, columns, w.adds
    w.p.stack.kernels.gemm(&g)


cdef void add_vector_gradients(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Work* w = <Work*>context
    cdef const Pass* p = w.p
    cdef Py_ssize_t width = p.stack.gate_stride, gates = p.stack.cell.gates * width
    cdef Py_ssize_t rows = rows_before(p.batch, w.chunk.end) - rows_before(p.batch, w.chunk.begin)
    add_rows(w, p.gradients.bias, w.dz, rows, gates)
    if p.stack.cell.keeps_zh:
        add_rows(w, p.gradients.bias + gates, rp_offset(w.dzh, 0, gates - width), rows, width)
    if p.layer.peephole:
        add_rows(w, p.gradients.peephole, rp_offset(w.dz, 0, gates), rows, 3 * width)


cdef Status add_weight_gradients(Work* w, Py_ssize_t rows) noexcept nogil:
    cdef const Pass* p = w.p
    cdef const Gradients* sums = &p.gradients
    cdef Py_ssize_t gates = sums.input.columns
    cdef Py_ssize_t early = gates - p.stack.cell.late_gates * p.stack.gate_stride
    parallel_for(add_vector_gradients, w, 1, 1)  # for the kernels' floating-point mode
    move(LOAD, p.stack.kernels, p.batch, &p.input, &w.chunk, w.x)
    cdef Status status = add_products(w, &sums.input, 0, gates, w.x, w.dz, rows)
    if status == DONE:
        status = add_products(w, &sums.recurrent, 0, early, w.h, w.dzh, rows)
    if status == DONE and p.transposed.late:
        status = add_products(w, &sums.recurrent, early, gates, w.middle, w.dz, rows)
    if status == DONE and p.transposed.projection:
        status = add_products(w, &sums.projection, 0, sums.projection.columns, w.middle,
                              w.dprojected, rows)
    return status


cdef Status store_input_gradient(const Work* w, Py_ssize_t rows) noexcept nogil:
    cdef const Pass* p = w.p
    cdef Product product
    memset(&product, 0, sizeof(product))
    product.kernels, product.precision = p.stack.kernels, p.layer.precision
    product.packed, product.watch = p.transposed.input, p.watch
    product.a = rp_view_of(w.dz, rows, product.packed.depth)
    product.c = rp_view_of(w.dx, rows, product.packed.columns)
    cdef Status status = multiply(&product)
    move(STORE_ADD if p.adds_dx else STORE, p.stack.kernels, p.batch, &p.dx, &w.chunk, w.dx)
    return status


cdef Status run_chunks(Work* w) noexcept nogil:
    cdef const Pass* p = w.p
    cdef const Stack* stack = p.stack
    cdef Span whole = span_of(0, p.batch.lengths[0] if p.batch.lengths else p.batch.steps, 0,
                              p.batch.rows)
    cdef double row_operations = 2.0 * stack.state_size * stack.cell.gates * stack.hidden
    cdef Status status = DONE
    cdef Py_ssize_t rows
    move_state(LOAD, stack.kernels, p.batch, &p.dlast_h, p.index, &whole, w.dh)
    if stack.cell.has_c:
        move_state(LOAD, stack.kernels, p.batch, &p.dlast_c, p.index, &whole, w.dc)
    w.chunk, w.adds = span_of(0, 0, 0, 0), False
    while status == DONE:
        rows = next_chunk(p.batch, &whole, &w.chunk, w.capacity, w.descends)
        if rows == 0:
            break
        if interrupted(p.watch, 0):
            return INTERRUPTED
        w.groups = min(threads_for(rows * row_operations), alive(p.batch, w.chunk.begin))
        parallel_for(run_group, w, w.groups, w.groups)
        status = add_weight_gradients(w, rows)
        w.adds = True
        if status == DONE and p.dx.view.data:
            status = store_input_gradient(w, rows)
    move_state(STORE, stack.kernels, p.batch, &p.dfirst_h, p.index, &whole, w.dh)
    if stack.cell.has_c:
        move_state(STORE, stack.kernels, p.batch, &p.dfirst_c, p.index, &whole, w.dc)
    return status


cdef Status backward(const Pass* p) noexcept nogil:
    cdef const Stack* stack = p.stack
    cdef Py_ssize_t row, row_bytes = 4 * stack.cell.gates * stack.gate_stride
    cdef Work w
    w.p, w.descends = p, not runs_leftwards(stack, p.index % stack.directions)
    w.capacity = max(CHUNK_BYTES // row_bytes, min(<Py_ssize_t>CHUNK_ROWS, 2 * stack.widest),
                     <Py_ssize_t>FEWEST_CHUNK_ROWS, p.batch.rows)
    w.capacity = min(w.capacity, rows_before(p.batch, p.batch.steps))
    cdef char* scratch = <char*>borrow(lay_out(&w, NULL))
    if scratch == NULL:
        return NO_MEMORY
    lay_out(&w, scratch)
    memset(scratch, 0, w.zeroed)
    for row in range(w.capacity):
        w.ones.data[row] = 1
    cdef Status status = run_chunks(&w)
    give_back(scratch)
    return status
