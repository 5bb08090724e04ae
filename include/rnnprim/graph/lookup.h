/* Sums of rows from tables, which stand in for a product of embedded symbols. */
#pragma once

#include "../isa/vector.h"
#include "steps.h"

enum { LOOKUP_VECTORS = 4 }; /* share the fetch of each index */

INLINE void sum_columns(int vectors, float *to, const rp_tables *t, const int64_t *indices,
                        ptrdiff_t columns) {
    for (ptrdiff_t next = 0; next < columns; next += vectors * LANES) {
        const ptrdiff_t column = min(next, columns - vectors * LANES); /* the last may overlap */
        const float *table = t->values + column;
        vec sums[LOOKUP_VECTORS];
        UNROLL
        for (int v = 0; v < vectors; v++) sums[v] = load(table + indices[0] * columns + v * LANES);
        for (ptrdiff_t k = 1; k < t->count; k++) {
            const float *row = table + (k * t->rows + indices[k]) * columns;
            UNROLL
            for (int v = 0; v < vectors; v++) sums[v] += load(row + v * LANES);
        }
        UNROLL
        for (int v = 0; v < vectors; v++) store(to + column + v * LANES, sums[v]);
    }
}

static void look_up(const rp_view *to, const rp_tables *tables, const int64_t *indices) {
    for (ptrdiff_t row = 0; row < to->rows; row++, indices += tables->count) {
        float *sums = (float *)(to->data + row * to->row_stride);
        if (to->columns < LOOKUP_VECTORS * LANES)
            sum_columns(1, sums, tables, indices, to->columns);
        else
            sum_columns(LOOKUP_VECTORS, sums, tables, indices, to->columns);
    }
}
