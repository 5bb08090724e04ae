/* What the precisions share to narrow rows of f32: reading them, and reducing each to a number.
 *
 * A step of a network waits for this work, so it stays in registers. Rows go in bundles, which
 * share the shuffles of their reductions, and their divisions. */
#pragma once

#include "dot.h"

enum { BUNDLE = 4 }; /* no ISA has fewer lanes */

/* The rows from one of an operand on, and the f32 rows that they are made from. */
typedef struct {
    char *to;
    const char *from;
    ptrdiff_t to_stride, from_stride, depth;
    rp_row_terms *terms;
    bool coarse;
} narrowing;

INLINE narrowing narrowing_of(const rp_operand *to, const rp_view *from) {
    return (narrowing){(char *)to->rows.data, from->data, 4 * to->rows.stride, from->row_stride,
                       from->columns,         to->terms,  to->coarse};
}

INLINE narrowing rows_from(narrowing n, ptrdiff_t row) {
    n.to += row * n.to_stride, n.from += row * n.from_stride, n.terms += row;
    return n;
}

/* A vector of a row. If it may reach past the depth, it is `ragged`, and is zero there. */
INLINE vec load_columns(narrowing n, int row, ptrdiff_t column, bool ragged) {
    if (ragged && column >= n.depth) return splat(0);
    vec v = load(n.from + row * n.from_stride + 4 * column);
    return ragged ? first_lanes(v, n.depth - column) : v;
}

/* Raises each row's magnitudes in `peaks` to those of two of its vectors. */
INLINE void raise_peaks(narrowing n, int rows, ptrdiff_t column, bool ragged, vec *peaks) {
    EACH(r, rows) {
        vec a = load_columns(n, r, column, ragged), b = load_columns(n, r, column + LANES, ragged);
        peaks[r] = (vec)larger((ivec)peaks[r], larger(magnitude(a), magnitude(b)));
    }
}

INLINE vec join_lanes(bool is_sum, vec a, vec b) {
    return is_sum ? a + b : (vec)larger((ivec)a, (ivec)b);
}

/* Lanes that are `distance` apart are joined: those of a in the first lane, of b in the second. */
INLINE vec join_vectors(bool is_sum, vec a, vec b, int distance) {
    const ivec second = (LANE_NUMBERS & distance) != 0;
    return join_lanes(is_sum, choose(second, b, a), swap_lanes(choose(second, a, b), distance));
}

/* The sum, or the largest magnitude, of the lanes of each of 1 or BUNDLE vectors. Lane i has that
 * of vector i % rows. Lanes meet in the same order either way, so a sum has the same bits. */
INLINE vec across_lanes(bool is_sum, const vec *v, int rows) {
    vec all = rows == 1 ? v[0]
                        : join_vectors(is_sum, join_vectors(is_sum, v[0], v[1], 1),
                                       join_vectors(is_sum, v[2], v[3], 1), 2);
    UNROLL
    for (int round = __builtin_ctz(rows); round < __builtin_ctz(LANES); round++)
        all = join_lanes(is_sum, all, swap_lanes(all, 1 << round));
    return all;
}

/* One row's share of such a result, in every lane. */
INLINE vec of_row(vec all, int row, int rows) { return rows == 1 ? all : splat(all[row]); }

/* The least one that is not below x, which is positive. */
INLINE vec power_of_two_above(vec x) { return (vec)(((uvec)x + 0x7fffff) & ~0x7fffffu); }
