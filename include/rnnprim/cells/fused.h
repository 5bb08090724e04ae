/* Many steps of a tiny cell in one loop, with its sums in registers.
 *
 * Such a step is a short chain of dependent instructions, from one h to the next, and anything else
 * in the way costs as much as the chain. The loop runs the equations of the cell's stages, and sums
 * in the GEMM's order, so it gives the bits of every other path. It serves inference in f32 with
 * the usual activations. */
#pragma once

#include "../dots/dot.h"
#include "stage.h"

enum { FUSED_VECTORS = 4, FUSED_SUMS = RP_MAX_GATES * FUSED_VECTORS };

/* All of this is constant where the loop is compiled. */
typedef struct {
    const rp_activations *usual;
    int gates, late_gates;
    bool keeps_zh, has_c;
    equations first, second;
    int rows, vectors; /* of each gate */
    bool half;         /* the last of those is half padding at least */
} fusion;

#ifdef add_low_product /* adds a · p[:LANES / 2] to the low half of a sum, at half the cost */
enum { HAS_HALVES = true };
#else
enum { HAS_HALVES = false };
#define add_low_product(sum, a, p) (sum)
#endif

/* Adds a · b to some gates of each row of `sums`, whose rows have all of the cell's gates. */
INLINE void fused_product(fusion f, int gates, vec *sums, rp_rows a, const rp_matrix *b) {
    const ptrdiff_t width = (f.vectors * LANES + GRANULE - 1) / GRANULE * GRANULE;
    const ptrdiff_t panel = b->panel_stride;
    const char *weights[RP_MAX_GATES]; /* the panel in which each gate starts */
    EACH(g, gates) weights[g] = b->data + g * width / RP_PANEL * panel;
    UNROLL_TWICE
    for (ptrdiff_t k = 0, depth = b->depth; k < depth; k++) {
        EACH(r, f.rows) {
            vec x = splat(a.data[r * a.stride + k]);
            EACH(g, gates) EACH(v, f.vectors) {
                const int column = g * width % RP_PANEL + v * LANES;
                const char *w = weights[g] + column / RP_PANEL * panel + column % RP_PANEL * 4;
                vec *sum = &sums[(r * f.gates + g) * f.vectors + v];
                *sum = f.half && v == f.vectors - 1 ? add_low_product(*sum, x, w)
                                                    : multiply_add(x, load(w), *sum);
            }
        }
        EACH(g, gates) {
            weights[g] += 4 * RP_PANEL;
            __asm__("" : "+r"(weights[g])); /* or each panel gets a pointer, and those spill */
        }
    }
}

/* Loads some gates of each row. A stride of 0 gives all rows the same. */
INLINE void load_gates(fusion f, int gates, vec *to, rp_rows from, ptrdiff_t gate_stride) {
    EACH(r, f.rows)
    EACH(g, gates)
    EACH(v, f.vectors) {
        to[(r * gates + g) * f.vectors + v] =
            load(from.data + r * from.stride + g * gate_stride + v * LANES);
    }
}

INLINE void store_units(fusion f, rp_rows to, const vec *from) {
    EACH(r, f.rows)
    EACH(v, f.vectors) store(to.data + r * to.stride + v * LANES, from[r * f.vectors + v]);
}

INLINE void fused_stage(fusion f, place *p, equations equations) {
    EACH(r, f.rows) EACH(v, f.vectors) {
        p->row = r, p->unit = v * LANES;
        equations(p);
    }
}

INLINE void fused_steps(fusion f, const rp_run *given) {
    const rp_run run = *given;
    const ptrdiff_t units = f.vectors * LANES, gate_stride = run.step->gate_stride;
    const int early = f.gates - f.late_gates;
    /* The equations address these arrays by constants, so the compiler keeps them in registers. */
    vec z[FUSED_SUMS], zh[FUSED_SUMS], h[FUSED_VECTORS], c[FUSED_VECTORS], out[FUSED_VECTORS];
    place p = {.f = f.usual};
    p.step.gate_stride = units, p.step.attention = run.step->attention;
    p.step.z = (rp_rows){(float *)z, f.gates * units};
    p.step.zh = (rp_rows){(float *)zh, f.gates * units};
    p.step.h = (rp_rows){(float *)h, units}, p.step.c = (rp_rows){(float *)c, units};
    p.step.out = (rp_rows){(float *)out, units};
    rp_rows x = run.x, start = run.start, old = run.step->h, next = run.step->out;

    if (f.has_c) load_gates(f, 1, c, run.step->c, 0);
    for (ptrdiff_t left = run.steps; left > 0; left--) {
        vec sums[FUSED_SUMS], apart[FUSED_SUMS]; /* z itself would stay in memory during a loop */
        load_gates(f, f.gates, sums, start, gate_stride);
        if (run.input) fused_product(f, f.gates, sums, x, run.input);
        if (f.keeps_zh) load_gates(f, f.gates, apart, (rp_rows){run.zh_bias, 0}, gate_stride);
        fused_product(f, early, f.keeps_zh ? apart : sums, old, run.recurrent);
        EACH(i, f.rows * f.gates * f.vectors) {
            z[i] = sums[i];
            if (f.keeps_zh) zh[i] = apart[i];
        }
        load_gates(f, 1, h, old, 0);
        fused_stage(f, &p, f.first);
        if (f.late_gates) {
            store_units(f, next, out);
            fused_product(f, f.late_gates, sums + early * f.vectors, next, run.late);
            EACH(i, f.rows * f.gates * f.vectors)
            if (i / f.vectors % f.gates >= early) z[i] = sums[i];
        }
        if (f.second) fused_stage(f, &p, f.second);
        store_units(f, next, out);
        old = next;
        next.data += run.onwards * next.stride, x.data += run.onwards * x.stride;
        start.data += run.onwards * start.stride;
        p.step.attention = rp_offset(p.step.attention, run.onwards, 0);
    }
    if (f.has_c) store_units(f, run.step->c, c);
}

/* `FUSED` makes `name`, the cell's `rp_cell.loop_for`. The other arguments start a `fusion`. */
/* clang-format off */
#define FUSIONS(X, ...) \
    X(1, 1, 0, __VA_ARGS__) X(1, 2, 1, __VA_ARGS__) X(1, 2, 0, __VA_ARGS__) X(1, 3, 1, __VA_ARGS__) \
    X(1, 3, 0, __VA_ARGS__) X(1, 4, 1, __VA_ARGS__) X(1, 4, 0, __VA_ARGS__) X(2, 1, 0, __VA_ARGS__) \
    X(2, 2, 0, __VA_ARGS__) X(3, 1, 0, __VA_ARGS__) X(4, 1, 0, __VA_ARGS__)
#define FUSES(r, v, h, gates) ((gates) * r * v <= TILE_SUMS && (HAS_HALVES || !h))
#define FUSED_LOOP(r, v, h, name, usual, gates, ...) \
    static inline void name##_##r##_##v##_##h(const rp_run *run) { \
        if (FUSES(r, v, h, gates)) \
            fused_steps((fusion){&usual, gates, __VA_ARGS__, .rows = r, .vectors = v, .half = h}, run); \
    }
#define FUSED_CHOICE(r, v, h, name, gates) \
    if (FUSES(r, v, h, gates) && rows == r && units > (v - 1) * LANES && units <= v * LANES - h * LANES / 2) \
        return name##_##r##_##v##_##h;
#define FUSED(name, usual, gates, ...) \
    FUSIONS(FUSED_LOOP, name, usual, gates, __VA_ARGS__) \
    static rp_loop name(ptrdiff_t rows, ptrdiff_t units) { \
        FUSIONS(FUSED_CHOICE, name, gates) \
        return NULL; \
    }
/* clang-format on */
