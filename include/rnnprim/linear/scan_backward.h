/* The gradients of the selective scan. For each chunk, from the last, a vector of channels is taken
 * forward again from its checkpoint, and then back through the states that this has recorded. */
#pragma once

#include "scan.h"

/* The gradients of a band's tiles. dB and dC keep their lanes apart: they have a vector for each
 * step and state, or, if the factor is fixed, for each vector of channels and state. */
typedef struct {
    rp_rows u, d, z, y, A, h, D, bias;
    vec *B, *C;
    rp_rows delta; /* not a gradient: what d was made from */
    rp_rows sums;  /* of the lanes of dB or dC */
    vec *history;
} band_gradients;

INLINE band_gradients take_band_gradients(uintptr_t *next, ptrdiff_t states) {
    _Static_assert(CHUNK * LANES >= RP_BAND, "a fixed factor's gradient fits in the same room");
    band_gradients g;
    g.u = take_rows(next, CHUNK, PITCH), g.d = take_rows(next, CHUNK, PITCH);
    g.z = take_rows(next, CHUNK, PITCH), g.y = take_rows(next, CHUNK, PITCH);
    g.A = take_rows(next, states, PITCH), g.h = take_rows(next, states, PITCH);
    g.D = take_rows(next, 1, PITCH), g.bias = take_rows(next, 1, PITCH);
    g.B = (vec *)take(next, CHUNK * states * LANES);
    g.C = (vec *)take(next, CHUNK * states * LANES);
    g.delta = take_rows(next, CHUNK, PITCH), g.sums = take_rows(next, CHUNK, states);
    g.history = (vec *)take(next, CHUNK * states * LANES);
    return g;
}

INLINE void add_to(float *place, vec a, vec b) { store(place, multiply_add(a, b, load(place))); }

OUTLINE void replay(const band *b, const band_gradients *g, ptrdiff_t channel, ptrdiff_t steps,
                    forecast *ahead) {
    vec *history = g->history;
    if (!history) __builtin_unreachable(); /* so that the loop need not ask */
    advance(b, channel, 0, steps, history, ahead);
}

/* Back through y = (h · C + D u) silu(z), which leaves the gradient of h · C in g->y. It clears
 * the sums that `retreat_states` adds to. */
OUTLINE void ungate(const rp_scan *c, const band *b, const band_gradients *g, ptrdiff_t channel,
                    ptrdiff_t steps) {
    for (ptrdiff_t t = 0; t < steps; t++) {
        const ptrdiff_t at = t * PITCH + channel;
        vec dy = load(g->y.data + at);
        if (c->values.z.data) {
            const vec z = load(b->z.data + at), open = logistic(z), silu = z * open;
            const vec slope = multiply_add(silu, 1 - open, open);
            store(g->z.data + at, dy * ungated(c, b, t, channel) * slope);
            store(g->y.data + at, dy *= silu);
        }
        add_to(g->D.data + channel, dy, load(b->u.data + at));
        store(g->u.data + at, splat(0)), store(g->d.data + at, splat(0));
    }
}

/* Takes a few states back through h = exp(d A) h + input B and h · C. It adds to g->u the gradient
 * of the input d u, and to g->d what d gets through the exponential. */
INLINE void retreat_states(const band *b, const band_gradients *g, factor B, factor C,
                           ptrdiff_t channel, ptrdiff_t first, ptrdiff_t steps) {
    const ptrdiff_t states = b->states, place = first * PITCH + channel;
    const float *ds = b->d.data, *us = b->u.data, *dys = g->y.data, *A = b->A.data + place;
    float *dinputs = g->u.data, *dds = g->d.data;
    const vec *keeps = b->keeps + first, *history = g->history + first;
    vec *dBs = g->B + first, *dCs = g->C + first, dh[TOGETHER], dA[TOGETHER] = {0};
    UNROLL
    for (int i = 0; i < TOGETHER; i++) dh[i] = load(g->h.data + place + i * PITCH);
    for (ptrdiff_t t = steps - 1; t >= 0; t--) {
        const ptrdiff_t at = t * PITCH + channel;
        const vec d = load(ds + at), dy = load(dys + at), input = d * load(us + at);
        vec *dB = dBs + (B.is_fixed ? channel / LANES : t) * states;
        vec *dC = dCs + (C.is_fixed ? channel / LANES : t) * states;
        vec dinput = load(dinputs + at), dd = load(dds + at);
        UNROLL
        for (int i = 0; i < TOGETHER; i++) {
            const vec keep = keeps[t * states + i], kept = keep * history[t * states + i];
            const vec own_B = factor_at(B, t, first + i, channel);
            dh[i] = add_product(dh[i], dy, factor_at(C, t, first + i, channel));
            dC[i] = multiply_add(dy, multiply_add(input, own_B, kept), dC[i]);
            dB[i] = multiply_add(dh[i], input, dB[i]);
            dinput = multiply_add(dh[i], own_B, dinput);
            const vec dpower = dh[i] * kept;
            dd = multiply_add(dpower, load(A + i * PITCH), dd);
            dA[i] = add_product(dA[i], dpower, d);
            dh[i] *= keep;
        }
        store(dinputs + at, dinput), store(dds + at, dd);
    }
    UNROLL
    for (int i = 0; i < TOGETHER; i++) {
        store(g->h.data + place + i * PITCH, dh[i]);
        store(g->A.data + place + i * PITCH, load(g->A.data + place + i * PITCH) + dA[i]);
    }
}

OUTLINE void retreat(const band *b, const band_gradients *g, ptrdiff_t channel, ptrdiff_t steps) {
    for (ptrdiff_t first = 0; first < b->states; first += TOGETHER)
        if (both_vary(b))
            retreat_states(b, g, varying(b->B), varying(b->C), channel, first, steps);
        else
            retreat_states(b, g, b->B, b->C, channel, first, steps);
}

/* Back through input = d u and d = softplus(delta + bias). */
OUTLINE void find_du_and_ddelta(const rp_scan *c, const band *b, const band_gradients *g,
                                ptrdiff_t steps) {
    for (ptrdiff_t t = 0; t < steps; t++)
        for (ptrdiff_t channel = 0; channel < b->width; channel += LANES) {
            const ptrdiff_t at = t * PITCH + channel;
            const vec dinput = load(g->u.data + at);
            const vec skipped = load(g->y.data + at) * load(b->D.data + channel);
            store(g->u.data + at, multiply_add(dinput, load(b->d.data + at), skipped));
            vec dd = multiply_add(dinput, load(b->u.data + at), load(g->d.data + at));
            if (c->softplus)
                dd *= logistic(load(g->delta.data + at) + load(b->bias.data + channel));
            store(g->d.data + at, dd);
            store(g->bias.data + channel, load(g->bias.data + channel) + dd);
        }
}

/* Sums the lanes of a chunk's dB or dC, and clears them for the next chunk. */
OUTLINE void deliver_factor(const rp_worker *worker, const rp_tensor *to, block where, vec *lanes,
                            rp_rows sums) {
    const ptrdiff_t count = rp_round_up(where.height * sums.stride, LANES);
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        vec square[LANES];
        load_transposed((const char *)(lanes + i), sizeof(vec), square);
        UNROLL
        for (int lane = 1; lane < LANES; lane++) square[0] += square[lane];
        store(sums.data + i, square[0]);
    }
    memset(lanes, 0, count * sizeof(vec));
    deliver(worker, to, where, sums);
}

static void deliver_fixed_factor(const rp_worker *worker, const rp_tensor *to, const rp_scan *c,
                                 const band *b, vec *lanes) {
    for (ptrdiff_t channel = 0; channel < b->width; channel += LANES, lanes += b->states) {
        const block where = {
            b->row, 0, 0, b->left + channel, c->states, min(LANES, b->width - channel)};
        deliver(worker, to, where, (rp_rows){(float *)lanes, LANES});
    }
}

static ptrdiff_t scan_backward_tasks(const void *call) { return scan_tasks(call); }

static ptrdiff_t scan_backward_scratch(const void *call) {
    uintptr_t size = 0;
    take_band_gradients(&size, take_band(&size, call, 0, CHUNK).states);
    return size;
}

static double scan_backward_work(const void *call) { return 2.5 * scan_work(call); }

static void scan_backward(const void *call, ptrdiff_t task, const rp_worker *worker) {
    const rp_scan *c = call;
    const rp_scan_tensors *to = &c->gradients;
    uintptr_t next = (uintptr_t)worker->scratch;
    const band b = take_band(&next, c, task, CHUNK);
    const band_gradients g = take_band_gradients(&next, b.states);
    /* Padded lanes must add nothing to dB and dC. The history is written before it is read. */
    memset(worker->scratch, 0, (char *)g.history - worker->scratch);
    fetch_weights(worker, c, &b);
    /* Where A is minus infinity nothing is kept, and that zero must stay one when A multiplies it.
     */
    for (float *A = b.A.data; A < row_of(b.A, b.states); A += LANES)
        store(A, at_least(load(A), splat(-__FLT_MAX__)));
    const block whole = across(&b, 0, 0, c->states);
    fetch(worker, g.h, &to->last, whole);
    for (ptrdiff_t chunk = rp_checkpoints(c->steps); chunk >= 0; chunk--) {
        if (worker->stops(worker)) return;
        const ptrdiff_t start = chunk * CHUNK, steps = min(CHUNK, c->steps - start);
        const block in_chunk = across(&b, 0, start, steps);
        if (chunk)
            fetch(worker, b.h, &c->checkpoints, across(&b, chunk - 1, 0, c->states));
        else
            fetch(worker, b.h, &c->values.first, whole);
        fetch_steps(worker, c, &b, start, steps);
        fetch(worker, g.y, &to->y, in_chunk);
        memcpy(g.delta.data, b.d.data, 4 * steps * PITCH);
        find_step_sizes(c, &b, steps);
        forecast ahead;
        start_forecast(&ahead);
        if (chunk) {
            const block earlier = across(&b, 0, start - CHUNK, CHUNK);
            expect_steps(&ahead, &c->values, earlier), expect(&ahead, &to->y, earlier);
        }
        if (chunk > 1) expect(&ahead, &c->checkpoints, across(&b, chunk - 2, 0, c->states));
        expect_steps(&ahead, to, in_chunk);
        spread_over(&ahead, steps * divide_up(b.width, LANES));
        for (ptrdiff_t channel = 0; channel < b.width; channel += LANES) {
            replay(&b, &g, channel, steps, &ahead);
            ungate(c, &b, &g, channel, steps);
            retreat(&b, &g, channel, steps);
        }
        find_du_and_ddelta(c, &b, &g, steps);
        deliver(worker, &to->u, in_chunk, g.u);
        deliver(worker, &to->delta, in_chunk, g.d);
        deliver(worker, &to->z, in_chunk, g.z);
        const block own_terms = {b.row, b.number, start, 0, steps, c->states};
        if (!b.B.is_fixed) deliver_factor(worker, &to->B, own_terms, g.B, g.sums);
        if (!b.C.is_fixed) deliver_factor(worker, &to->C, own_terms, g.C, g.sums);
    }
    deliver(worker, &to->first, whole, g.h);
    deliver(worker, &to->A, whole, g.A);
    deliver(worker, &to->D, across(&b, 0, 0, 1), g.D);
    deliver(worker, &to->bias, across(&b, 0, 0, 1), g.bias);
    if (b.B.is_fixed) deliver_fixed_factor(worker, &to->B, c, &b, g.B);
    if (b.C.is_fixed) deliver_fixed_factor(worker, &to->C, c, &b, g.C);
}
