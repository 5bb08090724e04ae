"""The backward time loop of one layer.

Time runs against forward, in chunks. Inside a chunk only the state's gradient goes step by step,
in the tasks of a schedule. The chunk's gate gradients then give those of x and of the weights
in large products. Chunks depend on the sizes alone, so every sum has one order.
"""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport (
    RP_DOT_F32, RP_PANEL, RP_PREFETCHES, copy_rows, operand_of, rows_at, rp_dots, rp_gemm,
    rp_matrix, rp_offset, rp_operand, rp_prefetch, rp_step, rp_view_of,
)
from rnnprim._core.base.memory cimport Arena, arena_at, borrow, give_back, take_operand, take_rows
from rnnprim._core.base.team cimport DONE, INTERRUPTED, NO_MEMORY, interrupted, share_out
from rnnprim._core.rnn.gradients cimport (
    DPROJECTED, DZ, INPUTS, LAST_DZH, MIDDLE, OLD_H, Terms, add_chunk, add_term, lay_out_terms,
    set_factor,
)
from rnnprim._core.rnn.layer cimport runs_leftwards
from rnnprim._core.rnn.schedule cimport Schedule, row_group, schedule_for
from rnnprim._core.rnn.sequence cimport (
    LOAD, LOAD_ADD, STORE, STORE_ADD, Move, Span, alive, alive_in, any_reset, prefetch_for,
    prefetch_of, move, move_state, next_chunk, rows_before, span_of, zero_reset_rows,
)

cdef enum:
    # Longer chunks add to the weight gradients less often; shorter ones keep dz in cache.
    CHUNK_ROWS = 512
    CHUNK_BYTES = 128 << 10
    FEWEST_CHUNK_ROWS = 128


cdef struct BackwardTask:
    const Pass* p
    bint descends  # time falls
    Span chunk
    Py_ssize_t capacity, rows  # of a chunk: the most, and those of this one
    int threads
    bint holds_dx  # until the end, since the other direction is writing dx meanwhile
    Terms terms
    rp_rows h, middle, dz, dzh, dprojected, x, dx  # a row for each row of the chunk
    rp_rows dh, dc, dmiddle  # a row for each row of the batch
    rp_rows ones
    rp_operand narrowed  # a row for each row of the chunk, in which its step leaves dzh


cdef void list_terms(BackwardTask* w) noexcept nogil:
    """The products that give the weight gradients. They round if both matrices round operands."""
    cdef const Layer* layer = w.p.layer
    cdef const Matrices* weights = &layer.weights
    cdef const WeightGradients* to = &w.p.gradients
    cdef Py_ssize_t width = layer.gate_stride, gates = layer.cell.gates * width
    cdef Py_ssize_t apart = width if layer.cell.keeps_zh else 0
    cdef Py_ssize_t shared = gates - apart - width * layer.cell.late_gates
    cdef Terms* t = &w.terms
    memset(t, 0, sizeof(Terms))
    t.kernels, t.threads, t.by_unit = w.p.stack.kernels, w.threads, to.by_unit
    t.precision = weights.input.precision
    if t.precision != weights.recurrent.precision or not rp_dots[<int>t.precision].narrows:
        t.precision = RP_DOT_F32
    set_factor(t, INPUTS, w.x, layer.inputs)
    set_factor(t, OLD_H, w.h, layer.state_size)
    set_factor(t, DZ, w.dz, gates)
    add_term(t, INPUTS, DZ, 0, gates, to.input, 0)
    add_term(t, OLD_H, DZ, 0, shared, to.recurrent, 0)
    if apart:
        set_factor(t, LAST_DZH, rp_offset(w.dzh, 0, shared), apart)
        add_term(t, OLD_H, LAST_DZH, 0, apart, to.recurrent, shared)
    if weights.late or weights.projection:
        set_factor(t, MIDDLE, w.middle, layer.hidden)
    if weights.late:
        add_term(t, MIDDLE, DZ, shared, gates, to.recurrent, shared)
    if weights.projection:
        set_factor(t, DPROJECTED, w.dprojected, weights.projection.columns)
        add_term(t, MIDDLE, DPROJECTED, 0, weights.projection.columns, to.projection, 0)


cdef void lay_out(BackwardTask* w, Arena* arena) noexcept nogil:
    cdef const Pass* p = w.p
    cdef const Layer* layer = p.layer
    cdef Py_ssize_t rows = p.batch.rows, gates = layer.cell.gates * layer.gate_stride
    cdef Py_ssize_t peepholes = layer.cell.peepholes if layer.peephole else 0
    cdef bint has_middle = p.transposed.late != NULL or p.transposed.projection != NULL
    w.h = take_rows(arena, w.capacity, layer.state_size)
    w.dh = take_rows(arena, rows, max(layer.state_size, layer.outputs))
    w.dc = take_rows(arena, rows if layer.cell.has_c else 0, layer.hidden)
    w.dmiddle = take_rows(arena, rows if has_middle else 0, layer.hidden)
    w.middle = take_rows(arena, w.capacity if has_middle else 0, layer.hidden)
    w.dz = take_rows(arena, w.capacity, gates + peepholes * layer.gate_stride)
    w.dzh = take_rows(arena, w.capacity, gates) if layer.cell.keeps_zh else w.dz
    w.dprojected = take_rows(arena, w.capacity if p.transposed.projection else 0, layer.outputs)
    w.x = take_rows(arena, w.capacity, layer.inputs)
    w.ones = take_rows(arena, 1, w.capacity)
    w.dx = take_rows(arena, rows_before(p.batch, p.batch.steps) if w.holds_dx else w.capacity,
                     layer.inputs)
    w.narrowed = take_operand(arena, w.capacity if p.stack.narrows else 0,
                              max(gates, layer.outputs))
    list_terms(w)
    lay_out_terms(&w.terms, arena, w.capacity)


cdef rp_operand narrow_rows(const BackwardTask* w, Py_ssize_t row, Py_ssize_t rows, rp_rows a,
                            const rp_matrix* b) noexcept nogil:
    """The left operand for b. Any narrowing takes the room of these rows of the chunk."""
    cdef rp_operand room = w.narrowed
    if w.p.stack.narrows:
        room.rows = rp_offset(room.rows, row, 0)
    return operand_of(w.p.stack.kernels, room, rp_view_of(a, rows, b.depth), b.precision, NULL)


cdef void multiply_rows(const BackwardTask* w, const Span* span, rp_rows c, bint add, rp_rows a,
                        const rp_matrix* b, rp_prefetch* prefetches) noexcept nogil:
    """c = a · b, or c += a · b, for the span's rows."""
    cdef Py_ssize_t row = rows_before(w.p.batch, span.begin) - rows_before(w.p.batch, w.chunk.begin)
    cdef rp_gemm g
    memset(&g, 0, sizeof(g))
    g.a = narrow_rows(w, row + span.first, span.rows, a, b)
    g.b, g.c, g.rows, g.last, g.last_first = b, c, span.rows, b.columns, span.begin & 1
    g.prefetches = prefetches
    if add:
        g.start = c
    w.p.stack.kernels.gemm(&g)


cdef void recall_h(const BackwardTask* w, const Span* span, rp_rows h) noexcept nogil:
    """The h that forward gave this step: the output of the step before, or the first state."""
    cdef const Pass* p = w.p
    cdef Py_ssize_t before = span.begin - 1 if w.descends else span.begin + 1
    cdef Py_ssize_t rows = 0 if before < 0 else alive_in(p.batch, span, before)
    cdef Py_ssize_t width = p.layer.state_size
    if rows:
        copy_rows(p.stack.kernels, h,
                  rp_offset(p.outputs, rows_before(p.batch, before) + span.first, 0), rows, width)
    if rows < span.rows:
        copy_rows(p.stack.kernels, rp_offset(h, rows, 0),
                  rp_offset(p.first_h, span.first + rows, 0), span.rows - rows, width)


cdef void run_step(const BackwardTask* w, const Span* span, rp_prefetch* prefetches) noexcept nogil:
    """Takes dh and dc back over one step of some live rows, and leaves their dz in the chunk."""
    cdef const Pass* p = w.p
    cdef const Layer* layer = p.layer
    cdef Py_ssize_t packed = rows_before(p.batch, span.begin) + span.first
    cdef Py_ssize_t row = packed - rows_before(p.batch, w.chunk.begin)
    cdef Py_ssize_t early = (layer.cell.gates - layer.cell.late_gates) * layer.gate_stride
    cdef rp_rows dh = rp_offset(w.dh, span.first, 0)
    cdef rp_step step
    memset(&step, 0, sizeof(step))
    step.rows, step.gate_stride = span.rows, layer.gate_stride
    step.activations, step.peephole, step.dh = &p.stack.activations, layer.peephole, dh
    step.saved, step.h = rp_offset(p.saved, packed, 0), rp_offset(w.h, row, 0)
    step.z, step.zh = rp_offset(w.dz, row, 0), rp_offset(w.dzh, row, 0)
    step.attention = rp_offset(p.attention, packed, 0)
    step.dattention = rp_offset(p.dattention, packed, 0)
    if layer.cell.has_c:
        step.c = rp_offset(w.dc, span.first, 0)
    if p.transposed.late or p.transposed.projection:
        step.out, step.dout = rp_offset(w.middle, row, 0), rp_offset(w.dmiddle, span.first, 0)

    cdef bint resets = any_reset(p.batch, span.begin, span.first, span.rows, not w.descends)
    recall_h(w, span, step.h)
    if resets:
        zero_reset_rows(p.batch, span, not w.descends, step.h)
    move(LOAD_ADD, p.stack.kernels, p.batch, &p.dy, span, dh)
    if p.transposed.projection:
        copy_rows(p.stack.kernels, rp_offset(w.dprojected, row, 0), dh, span.rows,
                  layer.weights.projection.columns)
        multiply_rows(w, span, step.dout, False, dh, p.transposed.projection, prefetches)
        step.dh = step.dout
    layer.cell.backward[0](&step, 0, layer.gate_stride)
    if p.transposed.late:
        multiply_rows(w, span, step.dout, False, rp_offset(step.z, 0, early), p.transposed.late,
                      prefetches)
        step.dattention.data = NULL
        layer.cell.backward[1](&step, 0, layer.gate_stride)
    multiply_rows(w, span, dh, layer.cell.reads_h, step.zh, p.transposed.recurrent, prefetches)
    if resets:
        zero_reset_rows(p.batch, span, not w.descends, dh)
        zero_reset_rows(p.batch, span, not w.descends, step.c)


cdef void want_next_step(const BackwardTask* w, Span span, rp_prefetch* prefetches) noexcept nogil:
    """Has this step's products fetch what the next one reads of the tape and of dy."""
    cdef const Pass* p = w.p
    cdef Py_ssize_t onwards = -1 if w.descends else 1, time = span.begin + onwards
    if not 0 < time < p.batch.steps - 1:
        return
    span = span_of(time, time + 1, span.first, alive_in(p.batch, &span, time))
    prefetches[0] = prefetch_of(rp_offset(p.saved, rows_before(p.batch, time) + span.first, 0),
                                span.rows)
    prefetches[1] = prefetch_for(p.batch, &p.dy, &span)
    prefetches[2] = prefetch_of(
        rp_offset(p.outputs, rows_before(p.batch, time + onwards) + span.first, 0),
        alive_in(p.batch, &span, time + onwards),
    )


cdef struct Round:  # one chunk of each of some directions
    BackwardTask* works
    Schedule schedule


cdef void run_group(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Schedule* schedule = &(<Round*>context).schedule
    cdef const BackwardTask* w = &(<Round*>context).works[index % schedule.directions]
    cdef Batch live = w.p.batch[0]
    live.rows, live.lengths = alive(w.p.batch, w.chunk.begin), NULL
    cdef Span group = row_group(&live, index // schedule.directions, schedule.groups), span
    cdef Py_ssize_t visit, time
    cdef rp_prefetch prefetches[RP_PREFETCHES]
    memset(prefetches, 0, sizeof(prefetches))
    if index < schedule.directions:  # the task on the thread that will load it
        prefetches[3] = prefetch_for(w.p.batch, &w.p.input, &w.chunk)
    for visit in range(w.chunk.end - w.chunk.begin):
        time = w.chunk.end - 1 - visit if w.descends else w.chunk.begin + visit
        span = span_of(time, time + 1, group.first, alive_in(w.p.batch, &group, time))
        if span.rows:
            want_next_step(w, span, prefetches)
            run_step(w, &span, prefetches)


cdef void add_rows(const BackwardTask* w, float* sums, rp_rows b,
                   Py_ssize_t columns) noexcept nogil:
    """Adds up the rows of b, as the product of a row of ones."""
    cdef rp_matrix unpacked
    cdef rp_gemm g
    memset(&g, 0, sizeof(g))
    unpacked.precision, unpacked.data = RP_DOT_F32, <char*>b.data
    unpacked.depth, unpacked.columns = w.rows, columns
    unpacked.panel_stride, unpacked.group_stride = 4 * RP_PANEL, 4 * b.stride
    g.a.rows, g.b, g.c = w.ones, &unpacked, rows_at(sums, 0)
    g.rows, g.last, g.add = 1, columns, w.terms.adds
    w.p.stack.kernels.gemm(&g)


cdef void add_weight_gradients(BackwardTask* w) noexcept nogil:
    cdef const Pass* p = w.p
    cdef const Layer* layer = p.layer
    cdef const WeightGradients* to = &p.gradients
    cdef Py_ssize_t width = layer.gate_stride, gates = layer.cell.gates * width
    add_rows(w, to.bias, w.dz, gates)
    if layer.cell.keeps_zh:
        add_rows(w, to.bias + gates, rp_offset(w.dzh, 0, gates - width), width)
    if layer.peephole:
        add_rows(w, to.peephole, rp_offset(w.dz, 0, gates), layer.cell.peepholes * width)
    move(LOAD, p.stack.kernels, p.batch, &p.input, &w.chunk, w.x)
    add_chunk(&w.terms, w.rows)


cdef void form_dx(void* work, Py_ssize_t index, int worker) noexcept nogil:
    """One thread's rows of dx = dz · Wᵀ."""
    cdef const BackwardTask* w = <BackwardTask*>work
    cdef const Matrices* b = &w.p.transposed
    cdef Py_ssize_t row = w.rows * index // w.threads
    cdef Py_ssize_t held = rows_before(w.p.batch, w.chunk.begin) if w.holds_dx else 0
    cdef rp_gemm g
    memset(&g, 0, sizeof(g))
    g.b, g.c, g.last = b.input, rp_offset(w.dx, held + row, 0), b.input.columns
    g.rows = w.rows * (index + 1) // w.threads - row
    cdef rp_prefetch prefetches[RP_PREFETCHES]
    memset(prefetches, 0, sizeof(prefetches))
    if index == 0 and not w.holds_dx:
        prefetches[0], g.prefetches = prefetch_for(w.p.batch, &w.p.dx, &w.chunk), prefetches
    if (w.dzh.data == w.dz.data and b.late == NULL and b.input.precision == b.recurrent.precision
            and rp_dots[<int>b.input.precision].narrows):  # the steps have narrowed dz already
        g.a.rows = rp_offset(w.narrowed.rows, row, 0)
    else:
        g.a = narrow_rows(w, row, g.rows, rp_offset(w.dz, row, 0), b.input)
    w.p.stack.kernels.gemm(&g)


cdef void store_input_gradient(BackwardTask* w) noexcept nogil:
    cdef const Pass* p = w.p
    share_out(form_dx, w, w.threads, w.threads)
    if not w.holds_dx:
        move(STORE_ADD if p.adds_dx else STORE, p.stack.kernels, p.batch, &p.dx, &w.chunk, w.dx)


cdef void move_states(const BackwardTask* w, Move how, const Sequence* h,
                      const Sequence* c) noexcept nogil:
    cdef Span whole = row_group(w.p.batch, 0, 1)
    move_state(how, w.p.stack.kernels, w.p.batch, h, w.p.index, &whole, w.dh)
    if w.p.layer.cell.has_c:
        move_state(how, w.p.stack.kernels, w.p.batch, c, w.p.index, &whole, w.dc)


cdef void run_rounds(void* context, Py_ssize_t index, int worker) noexcept nogil:
    """Takes as many directions as the round has, from this one on, through all their chunks."""
    cdef Round r = (<Round*>context)[0]
    cdef BackwardTask* w
    r.works += index
    cdef const Pass* p = r.works.p
    cdef Span whole = row_group(p.batch, 0, 1)
    cdef Py_ssize_t k, rows = 1
    for k in range(r.schedule.directions):
        w = &r.works[k]
        w.rows = 1
        memset(w.h.data, 0, w.capacity * w.h.stride * sizeof(float))  # the stages read its padding
        move_states(w, LOAD, &w.p.dlast_h, &w.p.dlast_c)
    while rows and not interrupted(p.watch, worker):
        rows = 0
        for k in range(r.schedule.directions):
            w = &r.works[k]
            if w.rows:
                w.rows = next_chunk(p.batch, &whole, &w.chunk, w.capacity, w.descends)
            rows += w.rows
        share_out(run_group, &r, r.schedule.tasks if rows else 0, r.schedule.threads)
        for k in range(r.schedule.directions):
            w = &r.works[k]
            if w.rows:
                add_weight_gradients(w)
            if w.rows and w.p.dx.view.data:
                store_input_gradient(w)
    for k in range(r.schedule.directions):
        move_states(&r.works[k], STORE, &r.works[k].p.dfirst_h, &r.works[k].p.dfirst_c)


cdef void add_held_dx(void* work, Py_ssize_t index, int worker) noexcept nogil:
    cdef const BackwardTask* w = <BackwardTask*>work
    cdef Span whole = row_group(w.p.batch, 0, 1)
    move(STORE_ADD, w.p.stack.kernels, w.p.batch, &w.p.dx, &whole, w.dx)


cdef Status backward(const Pass* passes, int threads) noexcept nogil:
    """Runs a pass for each direction. The batch has a row at least."""
    cdef const Stack* stack = passes.stack
    cdef const Batch* batch = passes.batch
    # Both directions add to the gradient of the attention, so they take turns to keep one order.
    cdef bint at_once = stack.directions == 2 and threads > 1 and not stack.cell.attends
    cdef bint apart = at_once and threads == 2  # each direction keeps to a thread of its own
    cdef Py_ssize_t k, row, capacity = min(<Py_ssize_t>CHUNK_ROWS, 2 * stack.widest)
    capacity = max(CHUNK_BYTES // (4 * stack.gate_columns), capacity, <Py_ssize_t>FEWEST_CHUNK_ROWS)
    cdef BackwardTask works[2]
    cdef Arena arena = arena_at(NULL)
    memset(works, 0, sizeof(works))
    for k in range(stack.directions):
        works[k].p, works[k].descends = &passes[k], not runs_leftwards(stack, k)
        works[k].capacity = min(max(capacity, batch.rows), rows_before(batch, batch.steps))
        works[k].threads, works[k].holds_dx = 1 if apart else threads, at_once and passes[k].adds_dx
        lay_out(&works[k], &arena)
    arena = arena_at(borrow(arena.size))
    if arena.base == NULL:
        return NO_MEMORY
    for k in range(stack.directions):
        lay_out(&works[k], &arena)
        for row in range(works[k].capacity):
            works[k].ones.data[row] = 1

    cdef Py_ssize_t together = 2 if at_once and not apart else 1
    cdef Round r = Round(&works[0], schedule_for(batch.rows, together, works[0].threads, 1))
    share_out(run_rounds, &r, stack.directions // together, 2 if apart else 1)
    cdef Status status = INTERRUPTED if passes.watch.stopped else DONE
    if status == DONE and works[1].holds_dx:
        share_out(add_held_dx, &works[1], 1, 1)
    give_back(arena.base)
    return status
