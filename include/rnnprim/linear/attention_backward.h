/* The gradients of linear attention. For each chunk, from the last, a few columns of S are taken
 * forward again from their checkpoint, and then back through the states that this has recorded.
 *
 * Here a vector holds keys, so that dq, dk and the decay's gradient stay in their lanes, and only dw
 * is summed across them. With G for the gradient of S, each step back is:
 *
 *     G += q doᵀ      dw = Gᵀk      dk = G w
 *     x = -beta dw    G += k xᵀ     dk += keep S x          with beta, and the old S
 *     G = keep G      ddecay = G · S */
#pragma once

#include "attention.h"

enum { FEW = 4 }; /* columns at a time: they share each load of q and k, and their history fits L1 */

typedef struct {
    ptrdiff_t keys;    /* in whole vectors, padded with zeros */
    head_tiles values; /* v has the errors, if there is a beta; o has scale do */
    rp_rows w, dw, dq, dk, ddecay, dbeta;
    rp_rows G;      /* a row for each column */
    rp_rows before; /* FEW columns of the state before the chunk */
    vec *history;   /* of the old S: for each step, for each vector of keys, FEW columns */
} head_gradients;

INLINE head_gradients take_head_gradients(uintptr_t *next, const rp_attention *c) {
    head_gradients g = {rp_round_up(c->keys, LANES), .values = take_head_tiles(next, c, c->columns)};
    const ptrdiff_t keys = g.values.k.stride, columns = g.values.v.stride;
    g.w = c->values.beta.data ? take_rows(next, CHUNK, columns) : g.values.v;
    g.dw = take_rows(next, CHUNK, columns), g.dbeta = take_rows(next, CHUNK, 1);
    g.dq = take_rows(next, CHUNK, keys), g.dk = take_rows(next, CHUNK, keys);
    g.ddecay = take_rows(next, CHUNK, c->decays_by_key ? keys : LANES);
    g.G = take_rows(next, rp_round_up(c->columns, FEW), g.keys);
    g.before = take_rows(next, FEW, g.keys);
    g.history = (vec *)take(next, (CHUNK + 1) * FEW * g.keys);
    return g;
}

INLINE void splat_few(vec to[FEW], const float *from) {
    UNROLL
    for (int j = 0; j < FEW; j++) to[j] = splat(from[j]);
}

/* Step t of some columns, as forward took it. It adds S do to dq. */
INLINE void replay(const head_gradients *g, ptrdiff_t t, ptrdiff_t column, bool by_key) {
    const float *keeps = row_of(g->values.keep, t), *ks = row_of(g->values.k, t);
    const ptrdiff_t keys = g->keys, vectors = keys / LANES * FEW;
    const vec same_keep = splat(keeps[0]);
    float *dqs = row_of(g->dq, t);
    vec w[FEW], dout[FEW], *S = g->history + t * vectors;
    splat_few(w, row_of(g->w, t) + column), splat_few(dout, row_of(g->values.o, t) + column);
    for (ptrdiff_t key = 0; key < keys; key += LANES, S += FEW) {
        const vec keep = by_key ? load(keeps + key) : same_keep, k = load(ks + key);
        vec dq = load(dqs + key);
        UNROLL
        for (int j = 0; j < FEW; j++) {
            const vec value = add_product(keep * S[j], k, w[j]);
            S[vectors + j] = value;
            dq = add_product(dq, value, dout[j]);
        }
        store(dqs + key, dq);
    }
}

/* G += q doᵀ and dw = Gᵀk, which the delta rule needs in full before anything else. */
INLINE vec find_dw(const head_gradients *g, ptrdiff_t t, ptrdiff_t column) {
    const float *qs = row_of(g->values.q, t), *ks = row_of(g->values.k, t);
    const ptrdiff_t keys = g->keys;
    float *Gs = row_of(g->G, column);
    vec dout[FEW], dw[FEW] = {0};
    splat_few(dout, row_of(g->values.o, t) + column);
    for (ptrdiff_t key = 0; key < keys; key += LANES) {
        const vec q = load(qs + key), k = load(ks + key);
        UNROLL
        for (int j = 0; j < FEW; j++) {
            const vec G = add_product(load(Gs + j * keys + key), q, dout[j]);
            store(Gs + j * keys + key, G);
            dw[j] = add_product(dw[j], G, k);
        }
    }
    return sums_of_lanes(dw, FEW);
}

/* Takes some columns back through step t. */
INLINE void unwind(const head_gradients *g, ptrdiff_t t, ptrdiff_t column, bool by_key,
                   bool corrects) {
    const float *qs = row_of(g->values.q, t), *ks = row_of(g->values.k, t);
    const float *keeps = row_of(g->values.keep, t);
    const ptrdiff_t keys = g->keys;
    const vec *S = g->history + t * (keys / LANES * FEW), same_keep = splat(keeps[0]);
    float *Gs = row_of(g->G, column), *dks = row_of(g->dk, t), *ddecays = row_of(g->ddecay, t);
    vec w[FEW], x[FEW], dout[FEW], dw[FEW] = {0}, dws = splat(0), total = splat(0);
    if (corrects) {
        dws = find_dw(g, t, column);
        const vec xs = dws * -g->values.beta.data[t];
        UNROLL
        for (int j = 0; j < FEW; j++) x[j] = splat(xs[j]);
    }
    splat_few(w, row_of(g->w, t) + column), splat_few(dout, row_of(g->values.o, t) + column);
    for (ptrdiff_t key = 0; key < keys; key += LANES, S += FEW) {
        const vec keep = by_key ? load(keeps + key) : same_keep, k = load(ks + key);
        const vec q = load(qs + key);
        vec dk = load(dks + key), recalled = splat(0), ddecay = splat(0);
        UNROLL
        for (int j = 0; j < FEW; j++) {
            vec G = load(Gs + j * keys + key);
            if (!corrects) {
                G = multiply_add(q, dout[j], G);
                dw[j] = add_product(dw[j], G, k);
            }
            dk = multiply_add(G, w[j], dk);
            if (corrects) {
                G = multiply_add(k, x[j], G);
                recalled = j ? multiply_add(S[j], x[j], recalled) : S[j] * x[j];
            }
            store(Gs + j * keys + key, G *= keep);
            ddecay = j ? multiply_add(G, S[j], ddecay) : G * S[j];
        }
        store(dks + key, corrects ? multiply_add(keep, recalled, dk) : dk);
        if (by_key)
            store(ddecays + key, load(ddecays + key) + ddecay);
        else
            total += ddecay;
    }
    if (!by_key) store(ddecays, load(ddecays) + total);
    if (!corrects) dws = sums_of_lanes(dw, FEW);
    memcpy(row_of(g->dw, t) + column, &dws, 4 * FEW);
}

INLINE void retrace_as(const head_gradients *g, ptrdiff_t column, ptrdiff_t steps, bool by_key,
                       bool corrects, forecast *ahead) {
    for (ptrdiff_t t = 0; t < steps; t++) look_ahead(ahead), replay(g, t, column, by_key);
    if (corrects)
        for (ptrdiff_t t = steps - 1; t >= 0; t--) unwind(g, t, column, by_key, true);
    else
        for (ptrdiff_t t = steps - 1; t >= 0; t--) unwind(g, t, column, by_key, false);
}

/* Takes FEW columns through a chunk and back. */
OUTLINE void retrace(const rp_attention *c, const head_gradients *g, ptrdiff_t column,
                     ptrdiff_t steps, forecast *ahead) {
    for (ptrdiff_t key = 0; key < g->keys; key += LANES)
        for (int j = 0; j < FEW; j++)
            g->history[key / LANES * FEW + j] = load(row_of(g->before, j) + key);
    if (c->decays_by_key)
        retrace_as(g, column, steps, true, c->values.beta.data, ahead);
    else
        retrace_as(g, column, steps, false, c->values.beta.data, ahead);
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
    spread_over(ahead, by_column.height * divide_up(c->columns, FEW));
}

static void retrace_chunk(const rp_worker *worker, const rp_attention *c, const head_gradients *g,
                          ptrdiff_t row, ptrdiff_t head, ptrdiff_t chunk) {
    const rp_attention_tensors *to = &c->gradients;
    const ptrdiff_t start = chunk * CHUNK, steps = min(CHUNK, c->steps - start);
    const bool corrects = c->values.beta.data;
    const block by_column = {row, head, start, 0, steps, c->columns};
    const block by_key = {row, head, start, 0, steps, c->keys};
    const block by_step = {row, head, start, 0, steps, 1};
    fetch_keys(worker, c, &g->values, row, head, start, steps);
    fetch(worker, g->values.v, corrects ? &c->errors : &c->values.v, by_column);
    fetch(worker, g->values.o, &to->o, by_column);
    scale_rows(g->values.o, steps, c->columns, c->scale);
    if (corrects) find_w(c, g, steps);
    clear(g->dq, steps), clear(g->dk, steps), clear(g->ddecay, steps);
    forecast ahead;
    expect_chunk(&ahead, c, by_column);

    const rp_tensor states = chunk ? c->checkpoints : transposed(&c->values.first);
    const ptrdiff_t part = chunk ? head * rp_checkpoints(c->steps) + chunk - 1 : head;
    for (ptrdiff_t column = 0; column < c->columns; column += FEW) {
        const ptrdiff_t count = min(FEW, c->columns - column);
        if (count < FEW) clear(g->before, FEW);
        fetch(worker, g->before, &states, (block){row, part, column, 0, count, c->keys});
        retrace(c, g, column, steps, &ahead);
    }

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

static double attention_backward_work(const void *call) { return 3 * attention_work(call); }

static void attention_backward(const void *call, ptrdiff_t task, const rp_worker *worker) {
    const rp_attention *c = call;
    uintptr_t next = (uintptr_t)worker->scratch;
    const head_gradients g = take_head_gradients(&next, c);
    const rp_tensor dfirst = transposed(&c->gradients.first), dlast = transposed(&c->gradients.last);
    for (ptrdiff_t i = task * c->heads_per_task; i < (task + 1) * c->heads_per_task; i++) {
        const block whole = {i / c->heads, i % c->heads, 0, 0, c->columns, c->keys};
        /* Padding must add nothing to any sum. The history is written before it is read. */
        memset(worker->scratch, 0, (char *)g.history - worker->scratch);
        fetch(worker, g.G, &dlast, whole);
        for (ptrdiff_t chunk = rp_checkpoints(c->steps); chunk >= 0; chunk--) {
            if (worker->stops(worker)) return;
            retrace_chunk(worker, c, &g, whole.row, whole.part, chunk);
        }
        deliver(worker, &dfirst, whole, g.G);
    }
}
