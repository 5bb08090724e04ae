/* Sums, products and extremes of rows.
 *
 * Element i of a row joins chain i mod LANES, and the chains then meet in halves. Both layouts keep
 * that order, so a row's bits depend neither on the layout nor on the rows beside it. */
#pragma once

#include "functions.h"
#include "integers.h"
#include "steps.h"

INLINE vec fold(int operation, vec a, vec b) {
    switch (operation) {
    case RP_DO_add: return a + b;
    case RP_DO_multiply: return a * b;
    case RP_DO_maximum: return maximum(a, b);
    default: return minimum(a, b);
    }
}

INLINE vec identity_of(int operation) {
    float extreme = operation == RP_DO_maximum ? -__builtin_inff() : __builtin_inff();
    return splat(operation == RP_DO_add ? 0 : operation == RP_DO_multiply ? 1 : extreme);
}

/* Each half of a with its other half, and likewise b, in alternate lanes. */
INLINE vec fold_halves(int operation, vec a, vec b) {
    vec low, high;
    zip(a, b, &low, &high);
    return fold(operation, low, high);
}

/* `count` dense rows at once, LANES or 1 of them. A vector holds a row's chains. */
INLINE void fold_dense_rows(int operation, int count, float *to, const char *from, rp_view v) {
    const vec identity = identity_of(operation);
    const ptrdiff_t rest = v.columns % LANES, end = 4 * (v.columns - rest);
    vec chains[LANES];
    UNROLL
    for (int r = 0; r < count; r++) chains[r] = identity;
    for (ptrdiff_t i = 0; i < end; i += sizeof(vec)) {
        UNROLL
        for (int r = 0; r < count; r++)
            chains[r] = fold(operation, chains[r], load(from + r * v.row_stride + i));
    }
    if (rest) {
        UNROLL
        for (int r = 0; r < count; r++)
            chains[r] = fold(operation, chains[r],
                             load_part(from + r * v.row_stride + end, rest, identity));
    }
    UNROLL
    for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        const int half = count >> round, results = half + !half;
        UNROLL
        for (int r = 0; r < results; r++)
            chains[r] = fold_halves(operation, chains[r], chains[r + half]);
    }
    memcpy(to, chains, count * sizeof(float));
}

/* Up to LANES rows of a matrix whose columns are dense. A vector holds one chain of each row. */
INLINE void fold_dense_columns(int operation, ptrdiff_t count, float *to, const char *from,
                               rp_view v) {
    const vec identity = identity_of(operation);
    vec chains[LANES];
    UNROLL
    for (int c = 0; c < LANES; c++) chains[c] = identity;
    for (ptrdiff_t i = 0; i < v.columns; i += LANES) {
        UNROLL
        for (int c = 0; c < LANES; c++) {
            if (i + c >= v.columns) continue;
            const char *p = from + (i + c) * v.column_stride;
            vec values = count == LANES ? load(p) : load_part(p, count, identity);
            chains[c] = fold(operation, chains[c], values);
        }
    }
    UNROLL
    for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        const int half = LANES >> round;
        UNROLL
        for (int c = 0; c < half; c++) chains[c] = fold(operation, chains[c], chains[c + half]);
    }
    if (count == LANES)
        store(to, chains[0]);
    else
        store_part(to, chains[0], count);
}

INLINE void reduce_as(int operation, float *to, rp_view v) {
    const ptrdiff_t whole = v.rows / LANES * LANES;
    ptrdiff_t row = 0;
    if (v.column_stride == 4) {
        /* Long rows that lie a power of two apart would share their cache sets. */
        for (; row < whole && v.columns <= 8 * LANES; row += LANES)
            fold_dense_rows(operation, LANES, to + row, v.data + row * v.row_stride, v);
        for (; row < v.rows; row++)
            fold_dense_rows(operation, 1, to + row, v.data + row * v.row_stride, v);
    } else {
        for (; row < whole; row += LANES)
            fold_dense_columns(operation, LANES, to + row, v.data + 4 * row, v);
        if (row < v.rows)
            fold_dense_columns(operation, v.rows - row, to + row, v.data + 4 * row, v);
    }
}

static void reduce(int operation, int type, char *results, const rp_view *from) {
    float *to = (float *)results;
    if (type != RP_AS_float32) {
        reduce_integers(operation, type, results, *from);
        return;
    }
    switch (operation) {
    case RP_DO_add: reduce_as(RP_DO_add, to, *from); break;
    case RP_DO_multiply: reduce_as(RP_DO_multiply, to, *from); break;
    case RP_DO_maximum: reduce_as(RP_DO_maximum, to, *from); break;
    default: reduce_as(RP_DO_minimum, to, *from);
    }
}
