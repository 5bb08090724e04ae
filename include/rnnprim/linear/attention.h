/* Linear attention, with or without a decay and the delta rule (Yang et al. 2024). For each head:
 *
 *     S = keep S        w = v, or beta (v - Sᵀk)        S = S + k wᵀ        o = scale Sᵀq
 *
 * The columns of S never meet. So a slab of them, which fits L1, is taken through a chunk of steps
 * with one pass for each. That pass also forms the next step's Sᵀk. A form by matrix products would
 * save a third of the arithmetic, but its bits would depend on where a sequence is cut. */
#pragma once

#include "tiles.h"

enum {
    SLAB_VECTORS = LANES == 4 && TILE_SUMS > 16 ? 4 : 2, /* as the registers and L1 allow */
    SLAB = SLAB_VECTORS * LANES,
};

/* Rows of SLAB floats, one for each key: in scratch, or in the caller's state. */
typedef struct {
    char *data;
    ptrdiff_t stride;
} slab;

/* A sum over the keys has one chain for the even ones and one for the odd, wherever it is formed.
 */
typedef struct {
    vec chains[2][SLAB_VECTORS];
} key_sums;

INLINE void store_sums(float *to, const key_sums *sums) {
    UNROLL
    for (int j = 0; j < SLAB_VECTORS; j++)
        store(to + j * LANES, sums->chains[0][j] + sums->chains[1][j]);
}

INLINE void read_key(key_sums *sums, int chain, slab S, ptrdiff_t key, const float *x) {
    UNROLL
    for (int j = 0; j < SLAB_VECTORS; j++) {
        const vec value = load(S.data + key * S.stride + j * sizeof(vec));
        sums->chains[chain][j] = add_product(sums->chains[chain][j], value, splat(x[key]));
    }
}

/* to = Sᵀx */
OUTLINE void read_slab(float *to, slab S, ptrdiff_t keys, const float *x) {
    key_sums sums = {0};
    ptrdiff_t key = 0;
    for (; key + 1 < keys; key += 2)
        read_key(&sums, 0, S, key, x), read_key(&sums, 1, S, key + 1, x);
    if (key < keys) read_key(&sums, 0, S, key, x);
    store_sums(to, &sums);
}

/* One step of a slab: to = keep from + k wᵀ, read = toᵀq, and recalled = toᵀprobe. */
typedef struct {
    slab to, from;
    const float *q, *k, *keep, *probe; /* the probe is the next step's keep k, or NULL */
    const float *w;
    float *read, *recalled;
} rewriting;

INLINE void rewrite_key(const rewriting *r, ptrdiff_t key, int chain, vec keep, const vec *w,
                        key_sums *read, key_sums *recalled) {
    const vec q = splat(r->q[key]), k = splat(r->k[key]);
    const vec probe = splat(recalled ? r->probe[key] : 0);
    UNROLL
    for (int j = 0; j < SLAB_VECTORS; j++) {
        const vec old = load(r->from.data + key * r->from.stride + j * sizeof(vec));
        const vec value = add_product(keep * old, k, w[j]);
        store(r->to.data + key * r->to.stride + j * sizeof(vec), value);
        read->chains[chain][j] = add_product(read->chains[chain][j], value, q);
        if (recalled)
            recalled->chains[chain][j] = add_product(recalled->chains[chain][j], value, probe);
    }
}

INLINE void rewrite_keys(rewriting r, ptrdiff_t keys, bool by_key, bool probes) {
    key_sums read = {0}, sums = {0}, *recalled = probes ? &sums : NULL;
    const vec keep = splat(r.keep[0]);
    vec w[SLAB_VECTORS];
    UNROLL
    for (int j = 0; j < SLAB_VECTORS; j++) w[j] = load(r.w + j * LANES);
    ptrdiff_t key = 0;
    for (; key < keys - 1; key += 2) {
        rewrite_key(&r, key, 0, by_key ? splat(r.keep[key]) : keep, w, &read, recalled);
        rewrite_key(&r, key + 1, 1, by_key ? splat(r.keep[key + 1]) : keep, w, &read, recalled);
    }
    if (key < keys) rewrite_key(&r, key, 0, by_key ? splat(r.keep[key]) : keep, w, &read, recalled);
    store_sums(r.read, &read);
    if (probes) store_sums(r.recalled, recalled);
}

OUTLINE void rewrite(const rewriting *r, ptrdiff_t keys, bool by_key) {
    if (r->probe)
        by_key ? rewrite_keys(*r, keys, true, true) : rewrite_keys(*r, keys, false, true);
    else
        by_key ? rewrite_keys(*r, keys, true, false) : rewrite_keys(*r, keys, false, false);
}

/* What both passes read of one head, with a row for each step of a chunk. */
typedef struct {
    rp_rows q, k, keep, beta; /* q has a chunk for each query head; beta has one column */
    rp_rows v, o;             /* so has o */
} head_tiles;

INLINE ptrdiff_t queries_of(const rp_attention *c) { return divide_up(c->q_heads, c->heads); }

/* An odd count of cache lines, so that the rows of a tile use all sets. */
INLINE ptrdiff_t pitch_for(ptrdiff_t width) { return (divide_up(width, RP_PANEL) | 1) * RP_PANEL; }

INLINE head_tiles take_head_tiles(uintptr_t *next, const rp_attention *c, ptrdiff_t columns) {
    const ptrdiff_t keys = pitch_for(c->keys), width = pitch_for(rp_round_up(columns, SLAB));
    head_tiles h;
    h.q = take_rows(next, CHUNK * queries_of(c), keys), h.k = take_rows(next, CHUNK, keys);
    h.keep = take_rows(next, CHUNK, c->decays_by_key ? keys : 1);
    h.beta = take_rows(next, CHUNK, 1);
    h.v = take_rows(next, CHUNK, width), h.o = take_rows(next, CHUNK * queries_of(c), width);
    return h;
}

/* Fills q, k, keep and beta. */
static void fetch_keys(const rp_worker *worker, const rp_attention *c, const head_tiles *h,
                       ptrdiff_t row, ptrdiff_t head, ptrdiff_t start, ptrdiff_t steps) {
    const rp_attention_tensors *x = &c->values;
    for (ptrdiff_t query = 0; query < queries_of(c); query++)
        fetch(worker, rp_offset(h->q, query * CHUNK, 0), &x->q,
              (block){row, head * c->q_heads / c->heads + query, start, 0, steps, c->keys});
    fetch(worker, h->k, &x->k,
          (block){row, head * c->k_heads / c->heads, start, 0, steps, c->keys});
    if (x->beta.data) fetch(worker, h->beta, &x->beta, (block){row, head, start, 0, steps, 1});
    const ptrdiff_t decays = c->decays_by_key ? c->keys : 1;
    fetch(worker, h->keep, &x->decay, (block){row, head, start, 0, steps, decays});
    const ptrdiff_t runs = c->decays_by_key ? steps : 1, length = c->decays_by_key ? decays : steps;
    for (ptrdiff_t run = 0; run < runs; run++)
        for (ptrdiff_t i = 0; i < length; i += LANES) {
            float *place = row_of(h->keep, run) + i;
            store(place, natural_exponential(first_lanes(load(place), length - i), false));
        }
}

static void expect_keys(forecast *ahead, const rp_attention *c, ptrdiff_t row, ptrdiff_t head,
                        ptrdiff_t start, ptrdiff_t steps) {
    const block keys = {row, head, start, 0, steps, c->keys};
    expect(ahead, &c->values.q, in_part(keys, head * c->q_heads / c->heads));
    expect(ahead, &c->values.k, in_part(keys, head * c->k_heads / c->heads));
    if (c->decays_by_key) expect(ahead, &c->values.decay, keys);
}

/* One forward task. */
typedef struct {
    ptrdiff_t row, head, left, width, queries;
    head_tiles tiles;
    rp_rows probes; /* keep k */
    float *state;   /* slab after slab */
} strip;

INLINE strip take_strip(uintptr_t *next, const rp_attention *c, ptrdiff_t task) {
    const ptrdiff_t strips = divide_up(c->columns, c->columns_per_task);
    strip s = {task / strips / c->heads, task / strips % c->heads,
               .left = task % strips * c->columns_per_task};
    s.width = min(c->columns_per_task, c->columns - s.left), s.queries = queries_of(c);
    s.tiles = take_head_tiles(next, c, s.width);
    s.probes = take_rows(next, CHUNK, s.tiles.k.stride);
    s.state = take(next, c->keys * (c->steps > CHUNK ? rp_round_up(s.width, SLAB) : SLAB));
    return s;
}

static void find_probes(const rp_attention *c, const strip *s, ptrdiff_t steps) {
    for (ptrdiff_t t = 0; t < steps; t++)
        for (ptrdiff_t key = 0; key < c->keys; key += LANES) {
            const float *keep = row_of(s->tiles.keep, t);
            const vec factor = c->decays_by_key ? load(keep + key) : splat(keep[0]);
            store(row_of(s->probes, t) + key, factor * load(row_of(s->tiles.k, t) + key));
        }
}

/* The slab in the caller's state, if it can be used where it is, and else `own`. So a single step
 * reads the old state once and writes the new one once. */
INLINE slab in_place(const rp_tensor *state, block b, slab own) {
    const bool fits = state->data && state->type == RP_F32 && state->strides[3] == 4;
    return fits && b.width == SLAB ? (slab){view_of(state, b).data, state->strides[2]} : own;
}

/* Takes the slab at `column` of a strip through a chunk. With beta, v becomes v - Sᵀk. */
static void advance_slab(const rp_worker *worker, const rp_attention *c, const strip *s,
                         ptrdiff_t column, ptrdiff_t start, ptrdiff_t steps, forecast *ahead) {
    const head_tiles *h = &s->tiles;
    const bool corrects = c->values.beta.data, ends = start + steps == c->steps;
    const rp_rows tile = {s->state + (c->steps > CHUNK ? column * c->keys : 0), SLAB};
    const slab own = {(char *)tile.data, 4 * SLAB};
    const block where = {s->row,           s->head, 0,
                         s->left + column, c->keys, min(SLAB, s->width - column)};
    const slab last = ends && !c->trail.data ? in_place(&c->values.last, where, own) : own;
    float w[SLAB], recalled[SLAB];
    rewriting r = {.from = start ? own : in_place(&c->values.first, where, own),
                   .recalled = recalled};
    if (!start && r.from.data == own.data) fetch(worker, tile, &c->values.first, where);
    if (corrects) read_slab(recalled, r.from, c->keys, s->probes.data);
    for (ptrdiff_t t = 0; t < steps; t++, r.from = r.to) {
        float *v = row_of(h->v, t) + column;
        for (int j = 0; corrects && j < SLAB; j += LANES) {
            store(v + j, load(v + j) - load(recalled + j));
            store(w + j, load(v + j) * h->beta.data[t]);
        }
        r.to = t + 1 < steps ? own : last, r.w = corrects ? w : v;
        r.q = row_of(h->q, t), r.k = row_of(h->k, t), r.keep = row_of(h->keep, t);
        r.probe = corrects && t + 1 < steps ? row_of(s->probes, t + 1) : NULL;
        r.read = row_of(h->o, t) + column;
        look_ahead(ahead);
        rewrite(&r, c->keys, c->decays_by_key);
        for (ptrdiff_t row = t + CHUNK; row < CHUNK * s->queries; row += CHUNK)
            read_slab(row_of(h->o, row) + column, r.to, c->keys, row_of(h->q, row));
        const ptrdiff_t in_trail = start + t - (c->steps - c->trail_steps);
        if (in_trail >= 0)
            deliver(worker, &c->trail, in_part(where, in_trail * c->heads + s->head), tile);
    }
    if (ends && last.data == own.data) deliver(worker, &c->values.last, where, tile);
    if (!ends) {
        const rp_tensor checkpoints = transposed(&c->checkpoints);
        const ptrdiff_t number = s->head * rp_checkpoints(c->steps) + start / CHUNK;
        deliver(worker, &checkpoints, in_part(where, number), tile);
    }
}

static void scale_rows(rp_rows tile, ptrdiff_t rows, ptrdiff_t width, float scale) {
    for (ptrdiff_t row = 0; row < rows; row++)
        for (float *p = row_of(tile, row); p < row_of(tile, row) + width; p += LANES)
            store(p, load(p) * scale);
}

static void expect_strip(forecast *ahead, const rp_attention *c, const strip *s, block chunk) {
    const ptrdiff_t end = chunk.top + chunk.height, later = min(CHUNK, c->steps - end);
    const ptrdiff_t checkpoint = s->head * rp_checkpoints(c->steps) + chunk.top / CHUNK;
    start_forecast(ahead);
    if (later) {
        expect_keys(ahead, c, s->row, s->head, end, later);
        expect(ahead, &c->values.v, (block){s->row, s->head, end, s->left, later, s->width});
        expect(ahead, &c->checkpoints, (block){s->row, checkpoint, s->left, 0, s->width, c->keys});
    }
    expect(ahead, &c->values.o, in_part(chunk, s->head * s->queries));
    expect(ahead, &c->errors, chunk);
    spread_over(ahead, chunk.height * divide_up(s->width, SLAB));
}

static ptrdiff_t attention_tasks(const void *call) {
    const rp_attention *c = call;
    return c->rows * c->heads * divide_up(c->columns, c->columns_per_task);
}

static ptrdiff_t attention_scratch(const void *call) {
    uintptr_t size = 0;
    take_strip(&size, call, 0);
    return size;
}

/* Reading and writing the state costs about as much as two steps. */
static double attention_work(const void *call) {
    const rp_attention *c = call;
    return 8.0 * c->rows * c->heads * (c->steps + 2) * c->keys * rp_round_up(c->columns, SLAB);
}

static void attention(const void *call, ptrdiff_t task, const rp_worker *worker) {
    const rp_attention *c = call;
    uintptr_t next = (uintptr_t)worker->scratch;
    const strip s = take_strip(&next, c, task);
    for (ptrdiff_t start = 0; start < c->steps; start += CHUNK) {
        if (worker->stops(worker)) return;
        const ptrdiff_t steps = min(CHUNK, c->steps - start);
        const block where = {s.row, s.head, start, s.left, steps, s.width};
        fetch_keys(worker, c, &s.tiles, s.row, s.head, start, steps);
        fetch(worker, s.tiles.v, &c->values.v, where);
        if (c->values.beta.data) find_probes(c, &s, steps);
        forecast ahead;
        expect_strip(&ahead, c, &s, where);
        for (ptrdiff_t column = 0; column < s.width; column += SLAB)
            advance_slab(worker, c, &s, column, start, steps, &ahead);
        deliver(worker, &c->errors, where, s.tiles.v);
        for (ptrdiff_t query = 0; query < s.queries; query++) {
            const rp_rows o = rp_offset(s.tiles.o, query * CHUNK, 0);
            scale_rows(o, steps, s.width, c->scale);
            deliver(worker, &c->values.o, in_part(where, s.head * s.queries + query), o);
        }
    }
}
