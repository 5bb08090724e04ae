/* The GEMM's register tile: a few rows by a few vectors of columns, summed along the depth.
 *
 * Every element is one chain of multiply-adds in order of depth, whatever the tile's shape, so a
 * row's bits do not depend on the rows beside it. Fewer rows get their independent chains from a
 * wider tile. */
#pragma once

#include "dot.h"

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
    int vectors;
} strip;

typedef void (*tile_function)(const strip *);

/* How many panels wide a tile of this many rows may be. */
#define TILE_PANELS(rows)                                                                          \
    ((TILE_SUMS / (rows) < MAX_VECTORS ? TILE_SUMS / (rows) : MAX_VECTORS) / PANEL_VECTORS)

INLINE void finish_int8_as(bool offsets, bool integer, const strip *s, ptrdiff_t row, int rows,
                           const vec *sums) {
    const rp_gemm g = *s->gemm;
    const rp_matrix b = *g.b;
    const rp_rows start = g.add ? g.c : s->start;
    const ptrdiff_t first = s->column, last = first + s->vectors * LANES;
    for (ptrdiff_t i = row; i < row + rows; i++) {
        const rp_row_terms a = g.a.terms[i];
        for (ptrdiff_t j = first; j < last; j += LANES) {
            ivec exact = (ivec)*sums++ - (ivec)load(b.excess + j) - a.excess;
            if (offsets) exact -= (ivec)load(b.sums + j) * a.zero;
            if (offsets && b.zeros)
                exact -= (ivec)load(b.zeros + j) * (a.sum - (int32_t)b.depth * a.zero);
            vec value = to_float(exact), before = splat(0);
            if (offsets)
                value = multiply_add(to_float((ivec)load(b.sums + j)), splat(a.offset), value);
            if (start.data) before = load(start.data + i * start.stride + j);
            store(g.c.data + i * g.c.stride + j,
                  integer ? (vec)(exact + (ivec)before)
                          : multiply_add(value * load(b.scales + j), splat(a.scale), before));
        }
    }
}

/* Takes the excess and the zero points out of a tile's integer sums, scales them and stores them.
 */
OUTLINE void finish_int8(const strip *s, ptrdiff_t row, int rows, const vec *sums) {
    if (s->gemm->integer)
        finish_int8_as(s->gemm->offsets, true, s, row, rows, sums);
    else if (s->gemm->offsets)
        finish_int8_as(true, false, s, row, rows, sums);
    else
        finish_int8_as(false, false, s, row, rows, sums);
}

#define EACH(i, count)                                                                             \
    UNROLL                                                                                         \
    for (int i = 0; i < (count); i++)

/* One part of one group. Whichever side of the tile is shorter waits in registers. */
INLINE void tile_step(rp_precision precision, int rows, int vectors, int part, vec *sums,
                      const char *a, ptrdiff_t a_stride, const char *b, ptrdiff_t b_stride) {
    ptrdiff_t vector_bytes = LANES * rp_group_bytes(precision);
#define OPERAND(r) dot_operand(precision, a + (r) * a_stride + 4 * part)
#define WEIGHTS(v)                                                                                 \
    dot_weights(precision,                                                                         \
                b + (v) / PANEL_VECTORS * b_stride + (v) % PANEL_VECTORS * vector_bytes, part)
    vec held[TILE_ROWS];
    if (rows <= vectors) {
        EACH(r, rows) held[r] = OPERAND(r);
        EACH(v, vectors) {
            vec w = WEIGHTS(v);
            if (rows > 1) PIN(w);
            EACH(r, rows) sums[r * vectors + v] = dot(precision, sums[r * vectors + v], held[r], w);
        }
    } else {
        EACH(v, vectors) held[v] = WEIGHTS(v);
        EACH(r, rows) {
            vec x = OPERAND(r);
            EACH(v, vectors)
            sums[r * vectors + v] = dot(precision, sums[r * vectors + v], x, held[v]);
        }
    }
#undef OPERAND
#undef WEIGHTS
}

/* The first three arguments are constants, so the sums live in registers. */
INLINE void tiles(rp_precision precision, int rows, int vectors, const strip *s) {
    const rp_gemm *g = s->gemm;
    const int parts = dot_parts(precision);
    const ptrdiff_t group_bytes = RP_PANEL * rp_group_bytes(precision);
    const ptrdiff_t a_stride = g->a.rows.stride * 4, b_stride = g->b->panel_stride;
    for (ptrdiff_t row = s->row, end = row + s->count * rows; row < end; row += rows) {
        const char *a = (const char *)g->a.rows.data + row * a_stride + s->group * parts * 4;
        const char *b = g->b->data + s->column / RP_PANEL * b_stride + s->group * group_bytes +
                        s->column % RP_PANEL * rp_group_bytes(precision);
        vec sums[TILE_SUMS];
        if (precision != RP_DOT_INT8 && s->start.data) {
            rp_rows start = rp_offset(s->start, row, s->column);
            EACH(r, rows)
            EACH(v, vectors)
            sums[r * vectors + v] = load(start.data + r * start.stride + v * LANES);
        } else {
            EACH(r, rows) EACH(v, vectors) sums[r * vectors + v] = splat(0);
        }

        UNROLL_TWICE
        for (ptrdiff_t left = s->groups; left > 0; left--, a += parts * 4, b += group_bytes)
            EACH(part, parts)
        tile_step(precision, rows, vectors, part, sums, a, a_stride, b, b_stride);

        if (precision == RP_DOT_INT8) {
            vec spilled[TILE_SUMS];
            EACH(r, rows) EACH(v, vectors) spilled[r * vectors + v] = sums[r * vectors + v];
            finish_int8(s, row, rows, spilled);
            continue;
        }
        rp_rows c = {g->c.data + row * g->c.stride + s->column, g->c.stride};
        if (g->add) EACH(r, rows)
        EACH(v, vectors) sums[r * vectors + v] += load(c.data + r * c.stride + v * LANES);
        EACH(r, rows)
        EACH(v, vectors) store(c.data + r * c.stride + v * LANES, sums[r * vectors + v]);
    }
}

/* `tiles` is compiled once for each precision and each shape that fits the registers. */
/* clang-format off */
#define FITS(rows, vectors) \
    (rows <= TILE_ROWS && vectors <= TILE_PANELS(rows) * PANEL_VECTORS && vectors * LANES % GRANULE == 0)
#define WIDTHS(X, p, r) X(p, r, 1) X(p, r, 2) X(p, r, 3) X(p, r, 4) X(p, r, 5) X(p, r, 6) \
    X(p, r, 7) X(p, r, 8) X(p, r, 9) X(p, r, 10) X(p, r, 11) X(p, r, 12) X(p, r, 13) \
    X(p, r, 14) X(p, r, 15) X(p, r, 16)
#define HEIGHTS(X, p) \
    WIDTHS(X, p, 1) WIDTHS(X, p, 2) WIDTHS(X, p, 3) WIDTHS(X, p, 4) WIDTHS(X, p, 5) WIDTHS(X, p, 6)
#define SHAPES(X) HEIGHTS(X, F32) HEIGHTS(X, BF16) HEIGHTS(X, F16) HEIGHTS(X, INT8)
#define DEFINE(p, r, v) \
    static inline void tiles_##p##_##r##_##v(const strip *s) { if (FITS(r, v)) tiles(RP_DOT_##p, r, v, s); }
#define ENTRY(p, r, v) [RP_DOT_##p][r][v] = FITS(r, v) ? tiles_##p##_##r##_##v : NULL,

_Static_assert(TILE_ROWS <= 6, "HEIGHTS lists every height");
SHAPES(DEFINE)
static const tile_function tiles_by_shape[4][7][17] = {SHAPES(ENTRY)};
/* clang-format on */
