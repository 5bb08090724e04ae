/* f32 products that use each element of b too seldom to repay packing it: a few rows, tiny
 * matrices, or a single column. They read the caller's memory as it lies, and touch nothing around
 * it.
 *
 * Each element is the GEMM's own chain in order of depth, except in `dots`. */
#pragma once

#include "../convert/convert.h"
#include "../dots/dot.h"

enum {
    THIN_VECTORS = 4,
    STREAMS = 8, /* long rows of b that are read side by side, as many as a prefetcher follows */
    /* A sum with a single column has this many chains, whatever the rows and strides: term k joins
     * chain k mod DOT_CHAINS, and the chains then meet in halves. One would wait on its latency. */
    DOT_CHAINS = 2 * LANES,
};

INLINE vec splat_at(const char *p) {
    float value;
    memcpy(&value, p, sizeof value);
    return splat(value);
}

/* c (+)= a · b, for up to `rows` rows and `vectors` vectors of dense columns. Spare rows repeat the
 * last one and spare vectors overlap it. With no `vectors`, there is less than one. */
INLINE void thin_tile(int rows, int vectors, rp_view c, rp_view a, rp_view b, bool adds) {
    const int width = vectors + !vectors;
    ptrdiff_t row[RP_THIN_ROWS], at[THIN_VECTORS];
    vec sums[RP_THIN_ROWS][THIN_VECTORS];
#define LOAD(p) (vectors ? load(p) : load_part(p, c.columns, splat(0)))
#define EACH_SUM EACH(r, rows) EACH(v, width)
    EACH(r, rows) row[r] = min(r, c.rows - 1);
    EACH(v, width) at[v] = vectors ? 4 * min(v * LANES, c.columns - LANES) : 0;
    EACH_SUM sums[r][v] = adds ? LOAD(element(&c, row[r], 0) + at[v]) : splat(0);
    for (; b.rows > 0; b.rows--, a.data += a.column_stride, b.data += b.row_stride) {
        EACH_SUM sums[r][v] =
            multiply_add(splat_at(element(&a, row[r], 0)), LOAD(b.data + at[v]), sums[r][v]);
    }
    EACH_SUM {
        if (vectors)
            store(element(&c, row[r], 0) + at[v], sums[r][v]);
        else
            store_part(element(&c, row[r], 0), sums[r][v], c.columns);
    }
#undef LOAD
#undef EACH_SUM
}

INLINE void thin_by_rows(int rows, rp_view c, rp_view a, rp_view b, bool adds) {
    const ptrdiff_t wide = THIN_VECTORS * LANES, whole = c.columns / wide * wide;
    const ptrdiff_t band = c.columns > 2 * wide ? STREAMS : b.rows, rest = c.columns - whole;
    for (ptrdiff_t k = 0; whole && k < b.rows; k += band)
        for (ptrdiff_t j = 0; j < whole; j += wide)
            thin_tile(rows, THIN_VECTORS, rp_block(&c, 0, j, c.rows, wide),
                      rp_block(&a, 0, k, 0, 0), rp_block(&b, k, j, min(band, b.rows - k), wide),
                      adds || k);
    c = rp_block(&c, 0, whole, c.rows, rest), b = rp_block(&b, 0, whole, b.rows, rest);
    if (rest > LANES)
        thin_tile(rows, THIN_VECTORS, c, a, b, adds);
    else if (rest == LANES)
        thin_tile(rows, 1, c, a, b, adds);
    else if (rest)
        thin_tile(rows, 0, c, a, b, adds);
}

/* A vector of dense columns of b at a time, transposed in squares. */
INLINE void thin_by_columns(int rows, rp_view c, rp_view a, rp_view b, bool adds) {
    const bool aligns = b.rows >= 8 * LANES && b.column_stride % sizeof(vec) == 0;
    for (ptrdiff_t j = 0; j < c.columns; j += LANES) {
        const ptrdiff_t count = min(LANES, c.columns - j);
        const char *from = element(&b, 0, j), *left[RP_THIN_ROWS];
        vec sums[RP_THIN_ROWS], square[LANES];
        EACH(r, rows) {
            left[r] = element(&a, min(r, c.rows - 1), 0);
            sums[r] = adds ? gather(&c, min(r, c.rows - 1), j) : splat(0);
        }
        ptrdiff_t depth =
            aligns ? LANES - (ptrdiff_t)((uintptr_t)from / 4 % LANES) : min(LANES, b.rows);
        for (ptrdiff_t k = 0; k < b.rows; k += depth, depth = min(LANES, b.rows - k)) {
            if (count == LANES && depth == LANES) {
                load_transposed(from + 4 * k, b.column_stride, square);
                EACH(i, LANES)
                EACH(r, rows)
                sums[r] =
                    multiply_add(splat_at(left[r] + (k + i) * a.column_stride), square[i], sums[r]);
                continue;
            }
            vec staged[LANES], turned[LANES];
            for (ptrdiff_t i = 0; i < LANES; i++) {
                const char *p = from + min(i, count - 1) * b.column_stride + 4 * k;
                staged[i] = depth == LANES ? load(p) : load_part(p, depth, splat(0));
            }
            load_transposed((const char *)staged, sizeof(vec), turned);
            for (ptrdiff_t i = 0; i < depth; i++) EACH(r, rows)
            sums[r] =
                multiply_add(splat_at(left[r] + (k + i) * a.column_stride), turned[i], sums[r]);
        }
        EACH(r, rows) if (r < c.rows) scatter(&c, r, j, sums[r]);
    }
}

/* c (+)= a · b, where the rows of c are dense, and so are the rows or the columns of b. */
static void thin(const rp_view *c, const rp_view *a, const rp_view *b, int adds) {
    for (ptrdiff_t top = 0; top < c->rows; top += RP_THIN_ROWS) {
        const rp_view to = rp_block(c, top, 0, min(RP_THIN_ROWS, c->rows - top), c->columns);
        const rp_view left = rp_block(a, top, 0, to.rows, a->columns);
        if (b->column_stride == 4 && to.rows == 1)
            thin_by_rows(1, to, left, *b, adds);
        else if (b->column_stride == 4)
            thin_by_rows(RP_THIN_ROWS, to, left, *b, adds);
        else if (to.rows == 1)
            thin_by_columns(1, to, left, *b, adds);
        else if (to.rows == 2)
            thin_by_columns(2, to, left, *b, adds);
        else
            thin_by_columns(RP_THIN_ROWS, to, left, *b, adds);
    }
}

/* The dot products of `rows` rows of a with the one row of b. */
INLINE void dot_rows(int rows, float *out, const rp_view *a, const rp_view *b) {
    const bool dense = a->column_stride == 4 && b->column_stride == 4;
    vec chains[RP_THIN_ROWS][2];
    ptrdiff_t k = 0;
    EACH(r, rows) EACH(v, 2) chains[r][v] = splat(0);
    for (; dense && k + DOT_CHAINS <= b->columns; k += DOT_CHAINS) {
        EACH(r, rows)
        EACH(v, 2)
        chains[r][v] = multiply_add(load(a->data + r * a->row_stride + 4 * (k + v * LANES)),
                                    load(b->data + 4 * (k + v * LANES)), chains[r][v]);
    }
    for (; k < b->columns; k += DOT_CHAINS) {
        EACH(v, 2) {
            if (k + v * LANES >= b->columns) continue;
            EACH(r, rows) {
                chains[r][v] = multiply_add(gather(a, r, k + v * LANES),
                                            gather(b, 0, k + v * LANES), chains[r][v]);
            }
        }
    }
    EACH(r, rows) {
        vec sum = chains[r][0] + chains[r][1], low, high;
        EACH(round, __builtin_ctz(LANES)) {
            zip(sum, sum, &low, &high);
            sum = low + high;
        }
        out[r] = sum[0];
    }
}

enum { DOT_ROWS = 256 }; /* at a time, so that all their chains stay in L1 */

/* The same for an a with dense columns: each chain is a product of every DOT_CHAINS-th term. */
OUTLINE void dot_columns(float *out, const rp_view *a, const rp_view *b) {
    _Alignas(64) float chains[DOT_CHAINS][DOT_ROWS] = {0};
    for (ptrdiff_t j = 0; j < min(DOT_CHAINS, b->columns); j++) {
        rp_view left = rp_block(b, 0, j, 1, divide_up(b->columns - j, DOT_CHAINS));
        rp_view right = rp_block(a, 0, j, a->rows, left.columns);
        left.column_stride *= DOT_CHAINS, right.column_stride *= DOT_CHAINS;
        const rp_view to = rp_view_of((rp_rows){chains[j], 0}, 1, a->rows);
        right = rp_transposed(&right);
        thin(&to, &left, &right, false);
    }
    for (int half = LANES; half > 0; half /= 2)
        for (int j = 0; j < half; j++)
            for (ptrdiff_t i = 0; i < a->rows; i += LANES)
                store(&chains[j][i], load(&chains[j][i]) + load(&chains[j + half][i]));
    memcpy(out, chains[0], 4 * a->rows);
}

/* c (+)= a · b, for a b of one column. All may have any strides. */
static void dots(const rp_view *c, const rp_view *a, const rp_view *b, int adds) {
    const rp_view column = rp_transposed(b);
    float sums[DOT_ROWS];
    for (ptrdiff_t top = 0, count; top < c->rows; top += count) {
        const bool by_columns = a->row_stride == 4 && a->column_stride != 4 && c->rows > 1;
        count = min(by_columns ? DOT_ROWS : RP_THIN_ROWS, c->rows - top);
        const rp_view rows = rp_block(a, top, 0, count, a->columns);
        if (by_columns)
            dot_columns(sums, &rows, &column);
        else if (count == RP_THIN_ROWS)
            dot_rows(RP_THIN_ROWS, sums, &rows, &column);
        else
            dot_rows(count = 1, sums, &rows, &column);
        for (ptrdiff_t i = 0; i < count; i++) {
            if (adds) sums[i] += splat_at(element(c, top + i, 0))[0];
            memcpy(element(c, top + i, 0), &sums[i], 4);
        }
    }
}
