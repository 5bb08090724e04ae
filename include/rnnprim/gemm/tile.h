/* The GEMM's register tile: a few rows by a few vectors of columns, summed along the depth.
 *
 * Every element is one chain of multiply-adds in order of depth, whatever the tile's shape, so a
 * row's bits do not depend on the rows beside it. Fewer rows get their independent chains from a
 * wider tile. */
#pragma once

#include "../dots/dot.h"

enum {
    PANEL_VECTORS = RP_PANEL / LANES,
    /* Each panel of a tile is a stream for the prefetcher and takes an address register. */
    MAX_VECTORS = 8 * PANEL_VECTORS < 16 ? 8 * PANEL_VECTORS : 16,
};

/* Tiles of one shape, one below the other, over a range of groups. */
typedef struct {
    const rp_gemm *gemm;
    rp_rows start;
    ptrdiff_t row, count, column, group, groups;
    const char *panels; /* at that column and group */
    int vectors;
    /* Panels that come next. While a tile works, it fetches one of them into L2. */
    const char *ahead;
    ptrdiff_t panels_ahead;
} strip;

typedef void (*tile_function)(const strip *);

/* How many panels wide a tile may be. A low one holds every part of its operand in registers. */
#define SUMS_OF(precision, rows)                                                                   \
    (DOT_PARTS(precision) > 1 && (rows) * (rows) < TILE_SUMS ? TILE_SUMS * 2 / 3 : TILE_SUMS)
#define CLAMP(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))
#define TILE_PANELS(precision, rows)                                                               \
    (CLAMP(SUMS_OF(precision, rows) / (rows), PANEL_VECTORS, MAX_VECTORS) / PANEL_VECTORS)

INLINE void finish_int8_as(bool offsets, bool integer, const strip *s, ptrdiff_t row, int rows,
                           const ivec *sums) {
    const rp_gemm g = *s->gemm;
    const rp_matrix b = *g.b;
    const rp_rows start = g.add ? g.c : s->start;
    const ptrdiff_t first = s->column, last = first + s->vectors * LANES;
    for (ptrdiff_t i = row; i < row + rows; i++) {
        const rp_row_terms a = g.a.terms[i];
        for (ptrdiff_t j = first; j < last; j += LANES) {
            ivec exact = *sums++;
            if (offsets) exact -= (ivec)load(b.column_sums + j) * a.zero;
            if (offsets && b.zeros)
                exact -= (ivec)load(b.zeros + j) * (a.sum - (int32_t)b.depth * a.zero);
            vec value = to_float(exact), before = splat(0);
            if (offsets)
                value =
                    multiply_add(to_float((ivec)load(b.column_sums + j)), splat(a.offset), value);
            if (start.data) before = load(start.data + i * start.stride + j);
            store(g.c.data + i * g.c.stride + j,
                  integer ? (vec)(exact + (ivec)before)
                          : multiply_add(value * load(b.scales + j), splat(a.scale), before));
        }
    }
}

/* Takes the zero points out of a tile's integer sums, scales them and stores them. */
OUTLINE void finish_int8(const strip *s, ptrdiff_t row, int rows, const ivec *sums) {
    if (s->gemm->integer)
        finish_int8_as(s->gemm->offsets, true, s, row, rows, sums);
    else
        finish_int8_as(s->gemm->offsets, false, s, row, rows, sums);
}

/* Clang 14 dissolves a loop of one trip too late to move the sums into registers: give it two. */
#ifdef __clang__
#define EACH(i, count)                                                                             \
    UNROLL                                                                                         \
    for (int i = 0; i <= (count); i++)                                                             \
        if (i < (count))
#else
#define EACH(i, count)                                                                             \
    UNROLL                                                                                         \
    for (int i = 0; i < (count); i++)
#endif

/* One group. Whichever side of the tile is shorter waits in registers. */
INLINE void tile_step(rp_precision precision, int rows, int vectors, dot_sums *sums, const char *a,
                      ptrdiff_t a_stride, const char *b, ptrdiff_t b_stride) {
    const int parts = DOT_PARTS(precision);
    const ptrdiff_t vector_bytes = LANES * rp_group_bytes(precision);
#define OPERAND(r, part) dot_operand(precision, a + (r) * a_stride + 4 * (part))
#define WEIGHTS(v, part)                                                                           \
    dot_weights(precision,                                                                         \
                b + (v) / PANEL_VECTORS * b_stride + (v) % PANEL_VECTORS * vector_bytes, part)
    vec held[2 * TILE_ROWS];
    if (rows < vectors) {
        EACH(part, parts) EACH(r, rows) held[part * rows + r] = OPERAND(r, part);
        EACH(v, vectors) EACH(part, parts) {
            vec w = WEIGHTS(v, part);
            if (rows > 1) PIN(w);
            EACH(r, rows) dot(precision, sums, r * vectors + v, held[part * rows + r], w);
        }
    } else {
        EACH(part, parts) {
            /* Load the weights again for the second part: there is no register to keep them in. */
            if (part && precision == RP_DOT_BF16) __asm__("" : "+r"(b));
            EACH(v, vectors) held[v] = WEIGHTS(v, part);
            EACH(r, rows) {
                vec x = OPERAND(r, part);
                EACH(v, vectors) dot(precision, sums, r * vectors + v, x, held[v]);
            }
        }
    }
#undef OPERAND
#undef WEIGHTS
}

/* The first three arguments are constants, so the sums live in registers. */
INLINE void tiles(rp_precision precision, int rows, int vectors, const strip *s) {
    const rp_gemm *g = s->gemm;
    const ptrdiff_t word_bytes = 4 * DOT_PARTS(precision);
    const ptrdiff_t group_bytes = RP_PANEL * rp_group_bytes(precision);
    const ptrdiff_t a_step = rp_narrows(precision) || !g->a_step ? word_bytes : g->a_step;
    const ptrdiff_t b_step = rp_narrows(precision) ? group_bytes : g->b->group_stride;
    const ptrdiff_t a_stride = g->a.rows.stride * 4, b_stride = g->b->panel_stride;
    const char *a_rows = (const char *)g->a.rows.data + s->row * a_stride + s->group * a_step;
    const rp_rows before = precision == RP_DOT_INT8 && g->add ? g->c : s->start;
    const float *start = rp_offset(before, s->row, s->column).data;
    float *c = g->c.data + s->row * g->c.stride + s->column;

    for (ptrdiff_t tile = 0; tile < s->count; tile++, a_rows += rows * a_stride) {
        const ptrdiff_t row = s->row + tile * rows;
        dot_sums sums;
        if (precision == RP_DOT_INT8) { /* the sums start below zero by what the encoding adds */
            const int32_t *excess = g->b->excess + s->column;
            EACH(r, rows) {
                ivec own = splat_int(WEIGHT_SHIFT ? -g->a.terms[row + r].excess : 0);
                EACH(v, vectors)
                sums.integer[r * vectors + v] = own - (ivec)load(excess + v * LANES);
            }
        } else if (start) {
            EACH(r, rows) {
                EACH(v, vectors) sums.real[r * vectors + v] = load(start + v * LANES);
                start += before.stride;
            }
        } else {
            EACH(r, rows) EACH(v, vectors) sums.real[r * vectors + v] = splat(0);
        }

        const char *a = a_rows, *b = s->panels;
        const bool tall = 2 * rows > TILE_ROWS && DOT_PARTS(precision) == 1;
        const bool fetches = tall && tile < s->panels_ahead;
        if (fetches || a_step != word_bytes || b_step != group_bytes) { /* the general loop */
            const ptrdiff_t ahead = fetches ? s->ahead + tile * b_stride - b : 0;
            for (ptrdiff_t left = s->groups; left > 0; left--, a += a_step, b += b_step) {
                if (tall) __builtin_prefetch(b + ahead, 0, 2);
                tile_step(precision, rows, vectors, &sums, a, a_stride, b, b_stride);
            }
        } else if (DOT_PARTS(precision) == 1) {
            UNROLL_TWICE
            for (ptrdiff_t left = s->groups; left > 0; left--, a += word_bytes, b += group_bytes)
                tile_step(precision, rows, vectors, &sums, a, a_stride, b, b_stride);
        } else { /* two parts are long enough, and unrolling them spills registers */
            for (ptrdiff_t left = s->groups; left > 0; left--, a += word_bytes, b += group_bytes)
                tile_step(precision, rows, vectors, &sums, a, a_stride, b, b_stride);
        }

        const ptrdiff_t c_stride = g->c.stride;
        if (precision == RP_DOT_INT8 && g->integer && !g->b->zeros) {
            const int32_t *column_sums = g->b->column_sums + s->column;
            const rp_row_terms *terms = g->a.terms + row;
            EACH(r, rows) {
                const int32_t zero = terms[r].zero;
                EACH(v, vectors) {
                    ivec exact = sums.integer[r * vectors + v];
                    exact -= (ivec)load(column_sums + v * LANES) * zero;
                    store(c + v * LANES,
                          (vec)(start ? exact + (ivec)load(start + v * LANES) : exact));
                }
                if (start) start += before.stride;
                c += c_stride;
            }
            continue;
        } else if (precision == RP_DOT_INT8 && (g->integer || g->offsets || !start)) {
            ivec spilled[TILE_SUMS];
            EACH(r, rows) EACH(v, vectors) spilled[r * vectors + v] = sums.integer[r * vectors + v];
            finish_int8(s, row, rows, spilled);
            continue;
        } else if (precision == RP_DOT_INT8) { /* the usual case of that, in registers */
            const float *scales = g->b->scales + s->column;
            const rp_row_terms *terms = g->a.terms + row;
            EACH(r, rows) {
                vec scale = splat(terms[r].scale);
                EACH(v, vectors) {
                    vec value = to_float(sums.integer[r * vectors + v]) * load(scales + v * LANES);
                    store(c + v * LANES, multiply_add(value, scale, load(start + v * LANES)));
                }
                start += before.stride, c += c_stride;
            }
            continue;
        } else if (g->add) {
            const float *old = c;
            EACH(r, rows) {
                EACH(v, vectors) sums.real[r * vectors + v] += load(old + v * LANES);
                old += c_stride;
            }
        }
        EACH(r, rows) {
            EACH(v, vectors) store(c + v * LANES, sums.real[r * vectors + v]);
            c += c_stride;
        }
    }
}

/* `tiles` is compiled once for each precision and each shape that fits the registers. */
/* clang-format off */
#define FITS(p, rows, vectors) \
    (rows <= TILE_ROWS && vectors <= TILE_PANELS(RP_DOT_##p, rows) * PANEL_VECTORS && vectors * LANES % GRANULE == 0)
#define WIDTHS(X, p, r) X(p, r, 1) X(p, r, 2) X(p, r, 3) X(p, r, 4) X(p, r, 5) X(p, r, 6) \
    X(p, r, 7) X(p, r, 8) X(p, r, 9) X(p, r, 10) X(p, r, 11) X(p, r, 12) X(p, r, 13) \
    X(p, r, 14) X(p, r, 15) X(p, r, 16)
#define HEIGHTS(X, p) \
    WIDTHS(X, p, 1) WIDTHS(X, p, 2) WIDTHS(X, p, 3) WIDTHS(X, p, 4) WIDTHS(X, p, 5) WIDTHS(X, p, 6)
#define SHAPES(X) HEIGHTS(X, F32) HEIGHTS(X, BF16) HEIGHTS(X, F16) HEIGHTS(X, INT8)
#define DEFINE(p, r, v) \
    static inline void tiles_##p##_##r##_##v(const strip *s) { if (FITS(p, r, v)) tiles(RP_DOT_##p, r, v, s); }
#define ENTRY(p, r, v) [RP_DOT_##p][r][v] = FITS(p, r, v) ? tiles_##p##_##r##_##v : NULL,

_Static_assert(TILE_ROWS <= 6, "HEIGHTS lists every height");
SHAPES(DEFINE)
static const tile_function tiles_by_shape[4][7][17] = {SHAPES(ENTRY)};

#define WIDEST(p) [p] = {0, TILE_PANELS(p, 1), TILE_PANELS(p, 2), TILE_PANELS(p, 3), \
    TILE_PANELS(p, 4), TILE_PANELS(p, 5), TILE_PANELS(p, 6)}
static const uint8_t panels_by_height[4][7] = {
    WIDEST(RP_DOT_F32), WIDEST(RP_DOT_BF16), WIDEST(RP_DOT_F16), WIDEST(RP_DOT_INT8)};
/* clang-format on */
