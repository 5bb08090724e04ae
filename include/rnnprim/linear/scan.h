/* Mamba's selective scan (Gu and Dao 2023). For each channel, with d its step size:
 *
 *     h = exp(d A) h + d u B        y = (h · C + D u) silu(z)
 *
 * A vector holds channels, so no lane ever meets another. The exponentials take most of the time.
 */
#pragma once

#include "tiles.h"

enum {
    TOGETHER = 4,              /* states whose exponentials interleave, to hide their latency */
    SPAN = 2 * CHUNK,          /* steps of a forward tile: long reads, and tiles that fit L1 */
    PITCH = RP_BAND + RP_PANEL /* of a band's rows: an odd count of lines, to use all cache sets */
};

/* 2^x for each x, as 2^n 2^f with |f| <= 1/2. The polynomial is exact at 0, so that a slow decay
 * does not drift, and elsewhere within 1e-7. The limits give exactly 0 and infinity. */
INLINE void powers_of_two(vec x[TOGETHER]) {
    static const float terms[] = {0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
    vec rounded[TOGETHER], f[TOGETHER];
    UNROLL
    for (int i = 0; i < TOGETHER; i++) {
        x[i] = at_most(at_least(x[i], splat(-127)), splat(128));
        rounded[i] = x[i] + (ROUNDER + 127);
        f[i] = x[i] - (rounded[i] - (ROUNDER + 127));
        x[i] = splat(0.00132647274f);
    }
    UNROLL
    for (int term = 0; term < 5; term++) {
        UNROLL
        for (int i = 0; i < TOGETHER; i++) x[i] = multiply_add(x[i], f[i], splat(terms[term]));
    }
    UNROLL
    for (int i = 0; i < TOGETHER; i++) x[i] *= (vec)((uvec)rounded[i] << 23);
}

/* ln(1 + e^x) = max(x, 0) + 2 atanh s, with s = e / (2 + e) and e = e^-|x|. */
INLINE void softplus(vec x[TOGETHER]) {
    vec s[TOGETHER], series[TOGETHER];
    UNROLL
    for (int i = 0; i < TOGETHER; i++) s[i] = absolute(x[i]) * (float)-LOG2_E;
    powers_of_two(s);
    UNROLL
    for (int i = 0; i < TOGETHER; i++) s[i] /= 2 + s[i], series[i] = splat(2.0f / 13);
    UNROLL
    for (int power = 11; power > 0; power -= 2) {
        UNROLL
        for (int i = 0; i < TOGETHER; i++)
            series[i] = multiply_add(series[i], s[i] * s[i], splat(2.0f / power));
    }
    UNROLL
    for (int i = 0; i < TOGETHER; i++)
        x[i] = multiply_add(s[i], series[i], at_least(x[i], splat(0)));
}

/* B or C. A fixed one has a row of channels for each state; any other, of states for each step. */
typedef struct {
    rp_rows tile;
    bool is_fixed;
} factor;

INLINE vec factor_at(factor f, ptrdiff_t t, ptrdiff_t state, ptrdiff_t channel) {
    return f.is_fixed ? load(f.tile.data + state * PITCH + channel)
                      : splat(row_of(f.tile, t)[state]);
}

/* The tiles of one task. States are padded with zeros to a multiple of TOGETHER. */
typedef struct {
    ptrdiff_t row, number, left, width, states;
    rp_rows u, d, z, y; /* a row for each step; y is h · C until it is gated */
    rp_rows A, h;       /* a row for each state */
    rp_rows D, bias;
    factor B, C;
    vec *keeps; /* exp(d A) of one vector of channels: for each step of a chunk, for each state */
} band;

INLINE band take_band(uintptr_t *next, const rp_scan *c, ptrdiff_t task, ptrdiff_t steps) {
    const ptrdiff_t bands = rp_bands(c), in_run = divide_up(c->run, RP_BAND);
    band b = {task / bands, task % bands, .states = rp_round_up(c->states, TOGETHER)};
    const ptrdiff_t skipped = b.number % in_run * RP_BAND;
    b.left = b.number / in_run * c->run + skipped, b.width = min(RP_BAND, c->run - skipped);
    b.u = take_rows(next, steps, PITCH), b.d = take_rows(next, steps, PITCH);
    b.z = take_rows(next, steps, PITCH), b.y = take_rows(next, steps, PITCH);
    b.A = take_rows(next, b.states, PITCH), b.h = take_rows(next, b.states, PITCH);
    b.D = take_rows(next, 1, PITCH), b.bias = take_rows(next, 1, PITCH);
    b.B.is_fixed = !c->b_groups, b.C.is_fixed = !c->c_groups;
    b.B.tile = b.B.is_fixed ? take_rows(next, b.states, PITCH) : take_rows(next, steps, b.states);
    b.C.tile = b.C.is_fixed ? take_rows(next, b.states, PITCH) : take_rows(next, steps, b.states);
    b.keeps = (vec *)take(next, min(steps, CHUNK) * b.states * LANES);
    return b;
}

/* The band's channels, in some rows of a matrix. */
INLINE block across(const band *b, ptrdiff_t part, ptrdiff_t top, ptrdiff_t height) {
    return (block){b->row, part, top, b->left, height, b->width};
}

static void fetch_weights(const rp_worker *worker, const rp_scan *c, const band *b) {
    fetch(worker, b->A, &c->values.A, across(b, 0, 0, c->states));
    fetch(worker, b->D, &c->values.D, across(b, 0, 0, 1));
    fetch(worker, b->bias, &c->values.bias, across(b, 0, 0, 1));
    if (b->B.is_fixed) fetch(worker, b->B.tile, &c->values.B, across(b, 0, 0, c->states));
    if (b->C.is_fixed) fetch(worker, b->C.tile, &c->values.C, across(b, 0, 0, c->states));
}

/* Fills the tiles of some steps. d is still delta. */
static void fetch_steps(const rp_worker *worker, const rp_scan *c, const band *b, ptrdiff_t start,
                        ptrdiff_t steps) {
    fetch(worker, b->u, &c->values.u, across(b, 0, start, steps));
    fetch(worker, b->d, &c->values.delta, across(b, 0, start, steps));
    if (c->values.z.data) fetch(worker, b->z, &c->values.z, across(b, 0, start, steps));
    const ptrdiff_t b_group = b->left * c->b_groups / c->channels;
    const ptrdiff_t c_group = b->left * c->c_groups / c->channels;
    if (!b->B.is_fixed)
        fetch(worker, b->B.tile, &c->values.B,
              (block){b->row, b_group, start, 0, steps, c->states});
    if (!b->C.is_fixed)
        fetch(worker, b->C.tile, &c->values.C,
              (block){b->row, c_group, start, 0, steps, c->states});
}

/* Turns delta into the step size d. */
OUTLINE void find_step_sizes(const rp_scan *c, const band *b, ptrdiff_t steps) {
    _Static_assert(RP_BAND % (TOGETHER * LANES) == 0, "a band has whole groups of vectors");
    for (ptrdiff_t t = 0; t < steps; t++)
        for (ptrdiff_t channel = 0; channel < b->width; channel += TOGETHER * LANES) {
            float *row = row_of(b->d, t) + channel;
            vec d[TOGETHER];
            UNROLL
            for (int i = 0; i < TOGETHER; i++)
                d[i] = load(row + i * LANES) + load(b->bias.data + channel + i * LANES);
            if (c->softplus) softplus(d);
            UNROLL
            for (int i = 0; i < TOGETHER; i++) store(row + i * LANES, d[i]);
        }
}

INLINE void find_keeps(const band *b, ptrdiff_t channel, ptrdiff_t start, ptrdiff_t end,
                       forecast *ahead) {
    const float *first = b->A.data + channel, *last = first + b->states * PITCH;
    vec *keeps = b->keeps;
    for (ptrdiff_t t = start; t < end; t++) {
        const vec rate = load(row_of(b->d, t) + channel) * (float)LOG2_E;
        if (ahead) look_ahead(ahead);
        for (const float *A = first; A < last; A += TOGETHER * PITCH, keeps += TOGETHER) {
            vec keep[TOGETHER];
            UNROLL
            for (int i = 0; i < TOGETHER; i++) keep[i] = rate * load(A + i * PITCH);
            powers_of_two(keep);
            UNROLL
            for (int i = 0; i < TOGETHER; i++) keeps[i] = keep[i];
        }
    }
}

/* Takes a few states of a vector of channels through some steps, and adds their h · C to y. The
 * history, if there is one, gets each old h, laid out as the keeps are. */
INLINE void advance_states(const band *b, factor B, factor C, ptrdiff_t channel, ptrdiff_t first,
                           ptrdiff_t start, ptrdiff_t end, vec *history) {
    const float *ds = b->d.data + channel, *us = b->u.data + channel;
    float *hs = b->h.data + first * PITCH + channel, *ys = b->y.data + channel;
    const vec *keeps = b->keeps;
    const ptrdiff_t states = b->states;
    vec h[TOGETHER];
    UNROLL
    for (int i = 0; i < TOGETHER; i++) h[i] = load(hs + i * PITCH);
    for (ptrdiff_t t = start, at = first; t < end; t++, at += states) {
        const vec input = load(ds + t * PITCH) * load(us + t * PITCH);
        vec y = first ? load(ys + t * PITCH) : splat(0);
        UNROLL
        for (int i = 0; i < TOGETHER; i++) {
            if (history) history[at + i] = h[i];
            h[i] = multiply_add(keeps[at + i], h[i], input * factor_at(B, t, first + i, channel));
            y = multiply_add(h[i], factor_at(C, t, first + i, channel), y);
        }
        store(ys + t * PITCH, y);
    }
    UNROLL
    for (int i = 0; i < TOGETHER; i++) store(hs + i * PITCH, h[i]);
}

/* The usual B and C get a loop without branches. */
INLINE bool both_vary(const band *b) { return !b->B.is_fixed && !b->C.is_fixed; }
INLINE factor varying(factor f) { return (factor){f.tile, false}; }

INLINE void advance(const band *b, ptrdiff_t channel, ptrdiff_t start, ptrdiff_t end, vec *history,
                    forecast *ahead) {
    find_keeps(b, channel, start, end, ahead);
    for (ptrdiff_t first = 0; first < b->states; first += TOGETHER)
        if (both_vary(b))
            advance_states(b, varying(b->B), varying(b->C), channel, first, start, end, history);
        else
            advance_states(b, b->B, b->C, channel, first, start, end, history);
}

/* Takes a band through some steps of a chunk. A single one, as in decoding, needs no loop. */
OUTLINE void advance_band(const band *shared, ptrdiff_t start, ptrdiff_t end, forecast *ahead) {
    const band b = *shared; /* which no store can change */
    for (ptrdiff_t channel = 0; channel < b.width; channel += LANES)
        if (end == 1)
            advance(&b, channel, 0, 1, NULL, NULL);
        else
            advance(&b, channel, start, end, NULL, ahead);
}

static void expect_steps(forecast *ahead, const rp_scan_tensors *x, block steps) {
    expect(ahead, &x->u, steps), expect(ahead, &x->delta, steps), expect(ahead, &x->z, steps);
}

/* h · C + D u */
INLINE vec ungated(const rp_scan *c, const band *b, ptrdiff_t t, ptrdiff_t channel) {
    const vec y = load(row_of(b->y, t) + channel), u = load(row_of(b->u, t) + channel);
    return c->values.D.data ? multiply_add(load(b->D.data + channel), u, y) : y;
}

OUTLINE void gate(const rp_scan *c, const band *b, ptrdiff_t steps) {
    for (ptrdiff_t t = 0; t < steps; t++)
        for (ptrdiff_t channel = 0; channel < b->width; channel += LANES) {
            const vec y = ungated(c, b, t, channel), z = load(row_of(b->z, t) + channel);
            store(row_of(b->y, t) + channel, c->values.z.data ? y * (z * logistic(z)) : y);
        }
}

static ptrdiff_t scan_tasks(const void *call) {
    const rp_scan *c = call;
    return c->rows * rp_bands(c);
}

static ptrdiff_t scan_scratch(const void *call) {
    uintptr_t size = 0;
    take_band(&size, call, 0, SPAN);
    return size;
}

/* The gates and the copies of a step cost about as much as 8 states, and so do those of h. */
static double scan_work(const void *call) {
    const rp_scan *c = call;
    return 24.0 * c->rows * c->channels * (c->steps + 1) * (c->states + 8);
}

static void scan(const void *call, ptrdiff_t task, const rp_worker *worker) {
    const rp_scan *c = call;
    uintptr_t next = (uintptr_t)worker->scratch;
    const band b = take_band(&next, c, task, min(SPAN, c->steps));
    if (b.states > c->states) memset(worker->scratch, 0, next - (uintptr_t)worker->scratch);
    fetch_weights(worker, c, &b);
    fetch(worker, b.h, &c->values.first, across(&b, 0, 0, c->states));
    for (ptrdiff_t start = 0; start < c->steps; start += SPAN) {
        if (worker->stops(worker)) return;
        const ptrdiff_t steps = min(SPAN, c->steps - start);
        fetch_steps(worker, c, &b, start, steps);
        find_step_sizes(c, &b, steps);
        forecast ahead;
        start_forecast(&ahead);
        if (start + SPAN < c->steps) {
            const block later = across(&b, 0, start + SPAN, min(SPAN, c->steps - start - SPAN));
            expect_steps(&ahead, &c->values, later);
        }
        if (steps > 1) expect(&ahead, &c->values.y, across(&b, 0, start, steps));
        spread_over(&ahead, steps * divide_up(b.width, LANES));
        for (ptrdiff_t t = 0; t < steps; t += CHUNK) {
            advance_band(&b, t, min(t + CHUNK, steps), &ahead);
            const ptrdiff_t chunk = (start + t) / CHUNK;
            if (chunk < rp_checkpoints(c->steps))
                deliver(worker, &c->checkpoints, across(&b, chunk, 0, c->states), b.h);
        }
        gate(c, &b, steps);
        deliver(worker, &c->values.y, across(&b, 0, start, steps), b.y);
    }
    deliver(worker, &c->values.last, across(&b, 0, 0, c->states), b.h);
}
