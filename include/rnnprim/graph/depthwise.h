/* A convolution in which each channel has a filter of its own. A vector holds channels, and each
 * output is summed from the bias through the taps in order. Every product is rounded, so the bits
 * are those of the vector program that serves small arrays. */
#pragma once

#include "../isa/vector.h"
#include "steps.h"

enum { DEPTHWISE_ROWS = 8 }; /* enough chains to hide their latency; they share each weight */

INLINE void filter_rows(int rows, rp_view to, rp_view from, const rp_filters *f, ptrdiff_t row) {
    for (ptrdiff_t next = 0; next < to.columns; next += LANES) {
        const ptrdiff_t column = min(next, to.columns - LANES); /* the last vector may overlap */
        const float *weights = f->weights + column;
        const char *first = from.data + row * from.row_stride + 4 * column;
        vec sums[DEPTHWISE_ROWS];
        UNROLL
        for (int r = 0; r < rows; r++) sums[r] = load(weights);
        for (ptrdiff_t tap = 0; tap < f->taps; tap++) {
            const vec weight = load(weights += to.columns);
            const char *values = first + 4 * f->offsets[tap];
            UNROLL
            for (int r = 0; r < rows; r++) sums[r] += load(values + r * from.row_stride) * weight;
        }
        UNROLL
        for (int r = 0; r < rows; r++)
            store(to.data + (row + r) * to.row_stride + 4 * column, sums[r]);
    }
}

static void depthwise(const rp_view *to, const rp_view *from, const rp_filters *filters) {
    const ptrdiff_t last = to->rows - DEPTHWISE_ROWS;
    for (ptrdiff_t row = 0; row < to->rows && last < 0; row++)
        filter_rows(1, *to, *from, filters, row);
    for (ptrdiff_t row = 0; row < to->rows && last >= 0; row += DEPTHWISE_ROWS)
        filter_rows(DEPTHWISE_ROWS, *to, *from, filters, min(row, last));
}
