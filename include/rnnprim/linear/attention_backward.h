/* The gradients of linear attention: the way through the heads and, from the last, their chunks. */
#pragma once

#include "attention_chunk.h"

INLINE head_gradients take_head_gradients(uintptr_t *next, const rp_attention *c) {
    head_gradients g = {.keys = rp_round_up(c->keys, GRANULE),
                        .key_mask = c->decays_by_key ? -1 : 0,
                        .corrects = c->values.beta.data,
                        .values = take_head_tiles(next, c, c->columns)};
    const ptrdiff_t keys = g.values.k.stride, columns = g.values.v.stride;
    const ptrdiff_t decays = c->decays_by_key ? keys : LANES;
    g.keeps = take_rows(next, CHUNK + 1, decays), g.ddecay = take_rows(next, CHUNK, decays);
    g.w = g.corrects ? take_rows(next, CHUNK, columns) : g.values.v;
    g.dw = take_rows(next, CHUNK, columns), g.dbeta = take_rows(next, CHUNK, 1);
    g.dq = take_rows(next, CHUNK, keys), g.dk = take_rows(next, CHUNK, keys);
    g.S = take_rows(next, rp_round_up(c->columns, FEW), keys);
    g.E = take_rows(next, rp_round_up(c->columns, FEW), keys);
    g.slopes = take_rows(next, 2 * CHUNK, columns);
    g.scores = take_rows(next, 2 * CHUNK, CHUNK), g.agreement = take_rows(next, 2 * CHUNK, CHUNK);
    g.of_S = take_rows(next, 2 * CHUNK, keys), g.of_E = take_rows(next, CHUNK, keys);
    g.turned = take_rows(next, keys > columns ? keys : columns, CHUNK);
    g.turned_dw = take_rows(next, c->columns, CHUNK);
    g.later = take(next, CHUNK);
    return g;
}

/* c = a b, or with `adds` c + a b. `a` has any strides, and b has plain rows of whole granules. */
OUTLINE void multiply(const rp_worker *worker, forecast *ahead, rp_rows c, rp_view a, rp_rows b,
                      ptrdiff_t columns, bool adds) {
    const rp_matrix right = {RP_DOT_F32,     a.columns,    columns,
                             (char *)b.data, 4 * RP_PANEL, .group_stride = 4 * b.stride};
    worker->kernels->gemm(&(rp_gemm){.a.rows = {(float *)a.data, a.row_stride / 4},
                                     .a_step = a.column_stride == 4 ? 0 : a.column_stride,
                                     .b = &right,
                                     .start = adds ? c : (rp_rows){0},
                                     .c = c,
                                     .prefetches = prefetches_of(ahead),
                                     .rows = a.rows,
                                     .last = columns});
}

OUTLINE void turn(const rp_worker *worker, rp_rows to, rp_view from) {
    const rp_view source = rp_transposed(&from), target = rp_view_of(to, from.columns, from.rows);
    worker->kernels->convert(&target, &source);
}

/* Finds dw, dq, dk and the decay's gradient, and turns E into the gradient of S₀. */
OUTLINE void unwind(const rp_worker *worker, const rp_attention *c, const head_gradients *g,
                    forecast *ahead) {
    const ptrdiff_t steps = g->steps, readings = g->corrects ? 2 * steps : steps;
    const rp_view w = rp_view_of(g->w, steps, c->columns);
    const rp_view slopes = rp_view_of(g->slopes, readings, c->columns);
    find_scores(g);
    turn(worker, g->turned, rp_view_of(g->of_E, steps, c->keys));
    multiply(worker, ahead, g->turned_dw, rp_view_of(g->E, c->columns, c->keys), g->turned, CHUNK,
             false);
    turn(worker, g->dw, rp_view_of(g->turned_dw, c->columns, steps));
    finish_dw(g, c->columns);

    turn(worker, g->turned, w);
    multiply(worker, ahead, g->agreement, slopes, g->turned, CHUNK, false);
    multiply(worker, ahead, g->of_E, w, g->E, g->keys, false);
    multiply(worker, ahead, g->of_S, slopes, g->S, g->keys, false);
    if (!g->key_mask) fold_keeps(g);
    for (ptrdiff_t key = 0; key < g->keys; key += LANES)
        if (g->corrects)
            trace_keys(*g, key, c->columns, true);
        else
            trace_keys(*g, key, c->columns, false);
    multiply(worker, ahead, g->E, rp_transposed(&slopes), g->of_S, g->keys, true);
}

static void spread_keeps(const head_gradients *g, ptrdiff_t steps) {
    for (ptrdiff_t t = 0; t <= g->steps; t++)
        for (ptrdiff_t key = 0; key < (g->key_mask ? g->keys : 1); key += LANES) {
            const float *from = row_of(g->values.keep, t) + key;
            const vec keep = t >= steps ? splat(1) : g->key_mask ? load(from) : splat(*from);
            store(row_of(g->keeps, t) + key, keep);
        }
}

/* w = beta errors */
static void find_w(const rp_attention *c, const head_gradients *g, ptrdiff_t steps) {
    for (ptrdiff_t t = 0; t < steps; t++)
        for (ptrdiff_t j = 0; j < c->columns; j += LANES)
            store(row_of(g->w, t) + j, load(row_of(g->values.v, t) + j) * g->values.beta.data[t]);
}

/* And back through that, which turns dw into dv. */
static void find_dbeta(const rp_attention *c, const head_gradients *g, ptrdiff_t steps) {
    for (ptrdiff_t t = 0; t < steps; t++) {
        vec total = splat(0);
        for (ptrdiff_t j = 0; j < c->columns; j += LANES) {
            const vec dw = first_lanes(load(row_of(g->dw, t) + j), c->columns - j);
            total = multiply_add(dw, load(row_of(g->values.v, t) + j), total);
            store(row_of(g->dw, t) + j, dw * g->values.beta.data[t]);
        }
        g->dbeta.data[t] = sums_of_lanes(&total, 1)[0];
    }
}

/* The first head of a task writes its term of dq or dk, and the others add theirs. */
static void deliver_term(const rp_worker *worker, const rp_tensor *x, block b, rp_rows tile,
                         bool is_first) {
    const rp_view to = view_of(x, b), from = rp_view_of(tile, b.height, b.width);
    (is_first ? worker->kernels->convert : worker->kernels->accumulate)(&to, &from);
}

/* What the chunk before this one reads, and what this one writes. */
static void expect_chunk(forecast *ahead, const rp_attention *c, block by_column) {
    const ptrdiff_t row = by_column.row, head = by_column.part, start = by_column.top;
    const block by_key = {row, head, start, 0, by_column.height, c->keys};
    start_forecast(ahead);
    if (start) {
        const block earlier = {row, head, start - CHUNK, 0, CHUNK, c->columns};
        expect_keys(ahead, c, row, head, earlier.top, CHUNK);
        expect(ahead, c->values.beta.data ? &c->errors : &c->values.v, earlier);
        expect(ahead, &c->gradients.o, earlier);
    }
    if (start > CHUNK) {
        const ptrdiff_t checkpoint = head * rp_checkpoints(c->steps) + start / CHUNK - 2;
        expect(ahead, &c->checkpoints, (block){row, checkpoint, 0, 0, c->columns, c->keys});
    }
    expect(ahead, &c->gradients.q, in_part(by_key, head / c->heads_per_task));
    expect(ahead, &c->gradients.k, in_part(by_key, head / c->heads_per_task));
    expect(ahead, &c->gradients.v, by_column);
    if (c->decays_by_key) expect(ahead, &c->gradients.decay, by_key);
}

static void retrace_chunk(const rp_worker *worker, const rp_attention *c, head_gradients *g,
                          ptrdiff_t row, ptrdiff_t head, ptrdiff_t chunk) {
    const rp_attention_tensors *to = &c->gradients;
    const ptrdiff_t start = chunk * CHUNK, steps = min(CHUNK, c->steps - start);
    const bool corrects = c->values.beta.data;
    const block by_column = {row, head, start, 0, steps, c->columns};
    const block by_key = {row, head, start, 0, steps, c->keys};
    const block by_step = {row, head, start, 0, steps, 1};
    fetch_keys(worker, c, &g->values, row, head, start, steps);
    fetch(worker, g->values.v, corrects ? &c->errors : &c->values.v, by_column);
    fetch(worker, g->slopes, &to->o, by_column);
    const rp_tensor states = chunk ? c->checkpoints : transposed(&c->values.first);
    const ptrdiff_t part = chunk ? head * rp_checkpoints(c->steps) + chunk - 1 : head;
    fetch(worker, g->S, &states, (block){row, part, 0, 0, c->columns, c->keys});

    g->steps = rp_round_up(steps, FEW); /* a short chunk comes first, when its tiles are clear */
    scale_rows(g->slopes, steps, c->columns, c->scale);
    spread_keeps(g, steps);
    if (corrects) find_w(c, g, steps);
    forecast ahead;
    expect_chunk(&ahead, c, by_column);
    unwind(worker, c, g, &ahead);

    if (corrects) find_dbeta(c, g, steps);
    for (ptrdiff_t t = 0; t < steps && !c->decays_by_key; t++) {
        vec lanes = load(row_of(g->ddecay, t));
        store(row_of(g->ddecay, t), sums_of_lanes(&lanes, 1));
    }
    deliver(worker, &to->v, by_column, g->dw);
    deliver(worker, &to->beta, by_step, g->dbeta);
    deliver(worker, &to->decay, c->decays_by_key ? by_key : by_step, g->ddecay);
    const block shared = in_part(by_key, head / c->heads_per_task);
    deliver_term(worker, &to->q, shared, g->dq, head % c->heads_per_task == 0);
    deliver_term(worker, &to->k, shared, g->dk, head % c->heads_per_task == 0);
}

static ptrdiff_t attention_backward_tasks(const void *call) {
    const rp_attention *c = call;
    return c->rows * c->heads / c->heads_per_task;
}

static ptrdiff_t attention_backward_scratch(const void *call) {
    uintptr_t size = 0;
    take_head_gradients(&size, call);
    return size;
}

static double attention_backward_work(const void *call) { return 2 * attention_work(call); }

static void attention_backward(const void *call, ptrdiff_t task, const rp_worker *worker) {
    const rp_attention *c = call;
    uintptr_t next = (uintptr_t)worker->scratch;
    head_gradients g = take_head_gradients(&next, c);
    const rp_tensor dfirst = transposed(&c->gradients.first),
                    dlast = transposed(&c->gradients.last);
    for (ptrdiff_t i = task * c->heads_per_task; i < (task + 1) * c->heads_per_task; i++) {
        const block whole = {i / c->heads, i % c->heads, 0, 0, c->columns, c->keys};
        memset(worker->scratch, 0, next - (uintptr_t)worker->scratch); /* for the padding */
        fetch(worker, g.E, &dlast, whole);
        for (ptrdiff_t chunk = rp_checkpoints(c->steps); chunk >= 0; chunk--) {
            if (worker->stops(worker)) return;
            retrace_chunk(worker, c, &g, whole.row, whole.part, chunk);
        }
        deliver(worker, &dfirst, whole, g.E);
    }
}
