/* The sums that take a head of linear attention back through a chunk, without forming its states.
 *
 * Step s writes k wᵀ. Step u reads S with q, and with beta also reads the decayed old S with k. The
 * gradients of those readings are do and x = -beta dw. So each state is the checkpoint S₀ and the
 * earlier writes, each times the keeps since; and its gradient is E, that of the chunk's last
 * state, and the later readings. All that involves S₀ or E is a product of matrices. The rest is a
 * sum over pairs of a write and a later reading, in which keeps are only ever multiplied, so that
 * one of zero does no harm and the decay's gradient has no terms that cancel. */
#pragma once

#include "attention.h"

enum { FEW = 4 }; /* writes at a time, which share the loads of each reading */

/* Tiles have a row for each step. Those of readings have the steps of q, and then those of k. */
typedef struct {
    ptrdiff_t keys;     /* in whole granules, padded with zeros */
    ptrdiff_t steps;    /* a multiple of FEW, padded with steps that do nothing */
    ptrdiff_t key_mask; /* all ones if each key has its own decay, and else 0 */
    bool corrects;
    head_tiles values; /* v has the errors, if there is a beta */
    rp_rows keeps;     /* in vectors, and with one more step of ones */
    rp_rows w, dw, dq, dk, ddecay, dbeta;
    rp_rows S, E;      /* transposed: a row for each column */
    rp_rows slopes;    /* of the readings: scale do, and x */
    rp_rows scores;    /* for each reading and write: q or k · the write's decayed k */
    rp_rows agreement; /* for each reading and write: slope · w */
    rp_rows of_S;      /* for each reading: S₀ slope, and then q or k times the keeps since S₀ */
    rp_rows of_E;      /* for each write: its k times all later keeps, and then E w */
    float *later;      /* for each write: the product of a head's keeps after it */
    rp_rows turned, turned_dw; /* with the steps in the columns */
} head_gradients;

INLINE vec keep_at(const head_gradients *g, ptrdiff_t t, ptrdiff_t key) {
    return load(row_of(g->keeps, t) + (key & g->key_mask));
}

/* Fills the scores of reading u for FEW writes, and decays their keys for the next step. */
INLINE void score(const head_gradients *g, ptrdiff_t u, ptrdiff_t first, bool corrects) {
    const float *qs = row_of(g->values.q, u), *ks = row_of(g->values.k, u);
    const float *keeps = row_of(g->keeps, u + 1);
    const ptrdiff_t keys = g->keys, stride = g->of_E.stride, mask = g->key_mask;
    float *decayed = row_of(g->of_E, first);
    vec by_q[FEW] = {0}, by_k[FEW] = {0};
    for (ptrdiff_t key = 0; key < keys; key += LANES) {
        const vec q = load(qs + key), k = load(ks + key), keep = load(keeps + (key & mask));
        UNROLL
        for (int j = 0; j < FEW; j++) {
            const vec written = load(decayed + j * stride + key);
            by_q[j] = add_product(by_q[j], written, q);
            if (corrects) by_k[j] = add_product(by_k[j], written, k);
            store(decayed + j * stride + key, written * keep);
        }
    }
    vec sums = sums_of_lanes(by_q, FEW);
    memcpy(row_of(g->scores, u) + first, &sums, 4 * FEW);
    if (!corrects) return;
    sums = sums_of_lanes(by_k, FEW);
    memcpy(row_of(g->scores, g->steps + u) + first, &sums, 4 * FEW);
}

OUTLINE void find_scores(const head_gradients *g) {
    clear(g->of_E, g->steps);
    for (ptrdiff_t u = 0; u < g->steps; u++) {
        memcpy(row_of(g->of_E, u), row_of(g->values.k, u), 4 * g->keys);
        for (ptrdiff_t first = 0; first <= u; first += FEW)
            g->corrects ? score(g, u, first, true) : score(g, u, first, false);
    }
}

/* Adds to dw what the readings give it. From the last step, since each x needs all of its dw. */
OUTLINE void finish_dw(const head_gradients *g, ptrdiff_t columns) {
    const rp_rows dw = g->dw;
    const bool corrects = g->corrects;
    for (ptrdiff_t u = g->steps - 1; u >= 0; u--) {
        const float *by_q = row_of(g->scores, u), *by_k = row_of(g->scores, g->steps + u);
        for (ptrdiff_t column = 0; column < columns; column += SLAB) {
            vec dout[SLAB_VECTORS], x[SLAB_VECTORS];
            UNROLL
            for (int j = 0; j < SLAB_VECTORS; j++) {
                const ptrdiff_t at = column + j * LANES;
                dout[j] = load(row_of(g->slopes, u) + at);
                const vec own = multiply_add(dout[j], splat(by_q[u]), load(row_of(dw, u) + at));
                store(row_of(dw, u) + at, own);
                store(row_of(g->slopes, g->steps + u) + at, x[j] = own * -g->values.beta.data[u]);
            }
            for (ptrdiff_t s = 0; s < u; s++) {
                const vec q_score = splat(by_q[s]), k_score = splat(by_k[s]);
                UNROLL
                for (int j = 0; j < SLAB_VECTORS; j++) {
                    float *place = row_of(dw, s) + column + j * LANES;
                    const vec sum = multiply_add(dout[j], q_score, load(place));
                    store(place, corrects ? multiply_add(x[j], k_score, sum) : sum);
                }
            }
        }
    }
}

/* One vector of keys, through the steps of a chunk. */
typedef struct {
    vec q[CHUNK], k[CHUNK], keep[CHUNK], dq[CHUNK], dk[CHUNK], ddecay[CHUNK];
    vec decayed[CHUNK][FEW]; /* the keys of some writes, as each later step finds them */
} key_lanes;

/* Starts the gradients with S₀'s terms, and decays E for the chunk before. */
INLINE void trace_checkpoint(const head_gradients *g, key_lanes *l, ptrdiff_t key,
                             ptrdiff_t columns, bool corrects) {
    const ptrdiff_t steps = g->steps;
    vec since = splat(1), sums[FEW] = {0};
    for (ptrdiff_t u = 0; u < steps; u++) {
        l->q[u] = load(row_of(g->values.q, u) + key), l->k[u] = load(row_of(g->values.k, u) + key);
        l->decayed[u][0] = since *= l->keep[u] = keep_at(g, u, key);
    }
    const rp_rows E = rp_offset(g->E, 0, key), S = rp_offset(g->S, 0, key);
    for (ptrdiff_t column = 0; column < columns; column += FEW) {
        UNROLL
        for (int j = 0; j < FEW; j++) {
            const vec old = load(row_of(E, column + j));
            sums[j] = add_product(sums[j], old, load(row_of(S, column + j)));
            store(row_of(E, column + j), old * since);
        }
    }
    vec back = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (ptrdiff_t u = steps - 1; u >= 0; u--) {
        float *for_q = row_of(g->of_S, u) + key, *for_k = row_of(g->of_S, steps + u) + key;
        since = l->decayed[u][0];
        back = multiply_add(l->q[u], load(for_q), back);
        l->dq[u] = since * load(for_q), l->dk[u] = splat(0);
        store(for_q, since * l->q[u]);
        if (corrects) {
            back = multiply_add(l->k[u], load(for_k), back);
            l->dk[u] = since * load(for_k);
            store(for_k, since * l->k[u]);
        }
        l->ddecay[u] = since * back;
        back *= l->keep[u];
    }
}

/* Reading u meets FEW writes, of which `earlier` came before it. The next, if any, is its own. */
INLINE void meet_forward(key_lanes *l, vec decayed[FEW], ptrdiff_t u, int earlier,
                         const float *with_do, const float *with_x, bool corrects) {
    const vec keep = l->keep[u];
    vec dq = l->dq[u], dk = l->dk[u];
    UNROLL
    for (int j = 0; j < FEW; j++) {
        if (j > earlier) continue;
        l->decayed[u][j] = decayed[j] = j < earlier ? decayed[j] * keep : l->k[u];
        dq = multiply_add(decayed[j], splat(with_do[j]), dq);
        if (corrects && j < earlier) dk = multiply_add(decayed[j], splat(with_x[j]), dk);
    }
    l->dq[u] = dq;
    if (corrects) l->dk[u] = dk;
}

/* The same meeting, on the way back. `back` is the state's gradient times each write's w. */
INLINE void meet_backward(key_lanes *l, vec back[FEW], ptrdiff_t u, int earlier,
                          const float *with_do, const float *with_x, bool corrects) {
    const vec q = l->q[u], k = l->k[u], keep = l->keep[u];
    vec ddecay = l->ddecay[u];
    UNROLL
    for (int j = 0; j < FEW; j++) {
        if (j > earlier) continue;
        back[j] = multiply_add(q, splat(with_do[j]), back[j]);
        if (j == earlier) {
            l->dk[u] += back[j];
        } else {
            if (corrects) back[j] = multiply_add(k, splat(with_x[j]), back[j]);
            ddecay = multiply_add(l->decayed[u][j], back[j], ddecay);
            back[j] *= keep;
        }
    }
    l->ddecay[u] = ddecay;
}

/* Adds the terms of FEW writes. */
INLINE void trace_writes(const head_gradients *g, key_lanes *l, ptrdiff_t key, ptrdiff_t first,
                         bool corrects) {
    const ptrdiff_t steps = g->steps;
    const float *with_do = g->agreement.data + first, *with_x = with_do + steps * CHUNK;
    vec decayed[FEW] = {0}, back[FEW];
    UNROLL
    for (int j = 0; j < FEW; j++) {
        const ptrdiff_t u = first + j;
        meet_forward(l, decayed, u, j, with_do + u * CHUNK, with_x + u * CHUNK, corrects);
    }
    for (ptrdiff_t u = first + FEW; u < steps; u++)
        meet_forward(l, decayed, u, FEW, with_do + u * CHUNK, with_x + u * CHUNK, corrects);
    UNROLL
    for (int j = 0; j < FEW; j++) back[j] = load(row_of(g->of_E, first + j) + key);
    for (ptrdiff_t u = steps - 1; u >= first + FEW; u--)
        meet_backward(l, back, u, FEW, with_do + u * CHUNK, with_x + u * CHUNK, corrects);
    UNROLL
    for (int j = FEW - 1; j >= 0; j--) {
        const ptrdiff_t u = first + j;
        meet_backward(l, back, u, j, with_do + u * CHUNK, with_x + u * CHUNK, corrects);
    }
}

/* Where a head has one decay, the keeps between a write and a reading are one number. This puts it
 * into their agreement, and starts the decay's gradient with the terms of all such pairs. */
OUTLINE void fold_keeps(const head_gradients *g) {
    const ptrdiff_t steps = g->steps, readings = g->corrects ? 2 * steps : steps;
    clear(g->ddecay, steps);
    for (ptrdiff_t first = 0; first < steps; first += LANES) {
        vec across = splat(0), between = splat(0);
        for (ptrdiff_t u = steps - 1; u > first; u--) {
            for (ptrdiff_t reading = u; reading < readings; reading += steps)
                across = multiply_add(load(row_of(g->scores, reading) + first),
                                      load(row_of(g->agreement, reading) + first), across);
            store(row_of(g->ddecay, u),
                  load(row_of(g->ddecay, u)) + first_lanes(across, u - first));
        }
        for (ptrdiff_t u = first; u < steps; u++) {
            const ivec is_own = LANE_NUMBERS == (int32_t)(u - first);
            between = choose(is_own, splat(1), between * keep_at(g, u, 0));
            for (ptrdiff_t reading = u; reading < readings; reading += steps) {
                float *agreement = row_of(g->agreement, reading) + first;
                store(agreement, load(agreement) * between);
            }
        }
        store(g->later + first, between);
    }
}

/* A meeting then needs no way back. */
INLINE void meet_once(key_lanes *l, vec dk[FEW], const vec *written, ptrdiff_t u, int earlier,
                      const float *with_do, const float *with_x, bool corrects) {
    const vec q = l->q[u], k = l->k[u];
    vec dq = l->dq[u], own_dk = l->dk[u];
    UNROLL
    for (int j = 0; j < FEW; j++) {
        if (j > earlier) continue;
        dq = multiply_add(written[j], splat(with_do[j]), dq);
        dk[j] = multiply_add(q, splat(with_do[j]), dk[j]);
        if (!corrects || j == earlier) continue;
        own_dk = multiply_add(written[j], splat(with_x[j]), own_dk);
        dk[j] = multiply_add(k, splat(with_x[j]), dk[j]);
    }
    l->dq[u] = dq;
    if (corrects) l->dk[u] = own_dk;
}

/* As `trace_writes`, with folded keeps. `to_end` has the terms in which earlier writes meet E. */
INLINE void trace_folded_writes(const head_gradients *g, key_lanes *l, ptrdiff_t key,
                                ptrdiff_t first, vec *to_end, bool corrects) {
    const float *with_do = g->agreement.data + first, *with_x = with_do + g->steps * CHUNK;
    vec written[FEW], dk[FEW];
    UNROLL
    for (int j = 0; j < FEW; j++) {
        const ptrdiff_t u = first + j;
        written[j] = l->k[u], dk[j] = load(row_of(g->of_E, u) + key) * g->later[u];
        l->ddecay[u] += *to_end;
        *to_end = multiply_add(written[j], dk[j], *to_end);
        meet_once(l, dk, written, u, j, with_do + u * CHUNK, with_x + u * CHUNK, corrects);
    }
    for (ptrdiff_t u = first + FEW; u < g->steps; u++)
        meet_once(l, dk, written, u, FEW, with_do + u * CHUNK, with_x + u * CHUNK, corrects);
    UNROLL
    for (int j = 0; j < FEW; j++) l->dk[first + j] += dk[j];
}

INLINE void trace_keys(head_gradients own, ptrdiff_t key, ptrdiff_t columns, bool corrects) {
    const head_gradients *g = &own; /* a copy, which no store can change */
    key_lanes l;
    trace_checkpoint(g, &l, key, columns, corrects);
    vec to_end = splat(0);
    for (ptrdiff_t first = 0; first < g->steps; first += FEW)
        if (g->key_mask)
            trace_writes(g, &l, key, first, corrects);
        else
            trace_folded_writes(g, &l, key, first, &to_end, corrects);
    const rp_rows dq = g->dq, dk = g->dk, ddecay = rp_offset(g->ddecay, 0, key & g->key_mask);
    for (ptrdiff_t u = g->steps - 1; u >= 0; u--) {
        store(row_of(dq, u) + key, l.dq[u]), store(row_of(dk, u) + key, l.dk[u]);
        store(row_of(ddecay, u), g->key_mask ? l.ddecay[u] : load(row_of(ddecay, u)) + l.ddecay[u]);
    }
}
