/* A convolution in which each channel has a filter of its own. A vector holds channels, and each
 * output is summed from the bias through the taps in order. Every product is rounded, so the bits
 * are those of the vector program that serves small arrays. */
#pragma once

#include "../isa/vector.h"
#include "steps.h"

enum {
    DEPTHWISE_ROWS = 8, /* enough chains to hide their latency; they share each weight */
    WIDEST_RUN = 5,     /* of weights that fit in 16 registers beside those */
};

/* Runs of `width` taps lie as the rows do, so that each value of a run is loaded once for all the
 * rows that meet it. */
INLINE void filter_rows(int rows, int width, rp_view to, rp_view from, const rp_filters *f,
                        ptrdiff_t row) {
    for (ptrdiff_t next = 0; next < to.columns; next += LANES) {
        const ptrdiff_t column = min(next, to.columns - LANES); /* the last vector may overlap */
        const float *weights = f->weights + column;
        const char *first = from.data + row * from.row_stride + 4 * column;
        vec sums[DEPTHWISE_ROWS], taps[WIDEST_RUN];
        UNROLL
        for (int r = 0; r < rows; r++) sums[r] = load(weights);
        for (ptrdiff_t tap = 0; tap < f->taps; tap += width) {
            const char *values = first + 4 * f->offsets[tap];
            UNROLL
            for (int k = 0; k < width; k++) taps[k] = load(weights += f->stride);
            UNROLL
            for (int i = 0; i < rows + width - 1; i++, values += from.row_stride) {
                vec value = load(values);
                if (width > 1) PIN(value);
                UNROLL
                for (int k = 0; k < width; k++)
                    if (k <= i && i - k < rows) sums[i - k] += value * taps[k];
            }
        }
        UNROLL
        for (int r = 0; r < rows; r++)
            store(to.data + (row + r) * to.row_stride + 4 * column, sums[r]);
    }
}

static bool has_runs(const rp_filters *f, ptrdiff_t row_stride, int width) {
    for (ptrdiff_t tap = 1; tap < f->taps; tap++)
        if (tap % width && 4 * (f->offsets[tap] - f->offsets[tap - 1]) != row_stride) return false;
    return f->taps % width == 0;
}

static void depthwise(const rp_view *to, const rp_view *from, const rp_filters *filters) {
    const ptrdiff_t last = to->rows - DEPTHWISE_ROWS;
    const bool by_five = has_runs(filters, from->row_stride, WIDEST_RUN);
    const bool by_three = has_runs(filters, from->row_stride, 3);
    for (ptrdiff_t row = 0; row < to->rows && last < 0; row++)
        filter_rows(1, 1, *to, *from, filters, row);
    for (ptrdiff_t row = 0; row < to->rows && last >= 0; row += DEPTHWISE_ROWS) {
        if (by_five)
            filter_rows(DEPTHWISE_ROWS, WIDEST_RUN, *to, *from, filters, min(row, last));
        else if (by_three)
            filter_rows(DEPTHWISE_ROWS, 3, *to, *from, filters, min(row, last));
        else
            filter_rows(DEPTHWISE_ROWS, 1, *to, *from, filters, min(row, last));
    }
}
