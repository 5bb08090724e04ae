/* A convolution in which each channel has a filter of its own. A vector holds channels, and each
 * output is one chain of multiply-adds from the bias through the taps, as in the vector program
 * that serves small arrays. Lines of padding add nothing, and are skipped. */
#pragma once

#include "windows.h"

enum { WIDEST_RUN = 5 }; /* of weights that fit in 16 registers beside the sums */

/* `count` neighbouring outputs of one vector of channels. A run of `width` taps lies as the outputs
 * do, so each input is loaded once for all the outputs that meet it. */
INLINE void filter_outputs(int count, int width, bool is_edge, float *to, ptrdiff_t to_stride,
                           const rp_windows *w, rp_rows weights, ptrdiff_t top, ptrdiff_t left) {
    const rp_axis *down = &w->down, *across = &w->across;
    const ptrdiff_t stride = across->stride, pitch = stride * across->pitch, taps = across->taps;
    vec sums[RP_DEPTHWISE_RUN], run[WIDEST_RUN];
    EACH(r, count) sums[r] = load(weights.data);
    for (ptrdiff_t i = 0, y = top; i < down->taps; i++, y += down->dilation) {
        if (!is_inside(down, y)) continue;
        const float *tap = weights.data + i * taps * weights.stride;
        for (ptrdiff_t j = 0; j < taps; j += width) {
            const ptrdiff_t x = left + j * across->dilation;
            uintptr_t input = (uintptr_t)w->data + y * down->pitch + x * across->pitch;
            EACH(k, width) run[k] = load(tap += weights.stride);
            EACH(n, count + width - 1) {
                const bool has = !is_edge || is_inside(across, x + n * stride);
                vec value = has ? load((const void *)input) : splat(0);
                if (width > 1) PIN(value);
                EACH(k, width) {
                    if (k <= n && n - k < count)
                        sums[n - k] = add_product(sums[n - k], value, run[k]);
                }
                input += pitch;
            }
        }
    }
    EACH(r, count) store(to + r * to_stride, sums[r]);
}

/* The inputs of one vector of channels stay in L1 from line to line. */
INLINE void depthwise_as(int count, int width, rp_grid to, rp_windows w, rp_rows weights) {
    const rp_axis down = w.down, across = w.across;
    const ptrdiff_t reach = (count - 1) * across.stride + (across.taps - 1) * across.dilation;
    for (ptrdiff_t c = 0; c < w.channels; c += LANES) {
        for (ptrdiff_t i = 0; i < down.count; i++)
            for (ptrdiff_t j = 0; j < across.count; j += count) {
                const ptrdiff_t top = down.start + i * down.stride;
                const ptrdiff_t left = across.start + j * across.stride;
                float *sums = to.data + i * to.outer + j * to.inner + c;
                if (left >= 0 && left + reach < across.size)
                    filter_outputs(count, width, false, sums, to.inner, &w, weights, top, left);
                else
                    filter_outputs(count, width, true, sums, to.inner, &w, weights, top, left);
            }
        w.data += sizeof(vec), weights.data += LANES;
    }
}

static void depthwise(const rp_grid *to, const rp_windows *w, const rp_rows *weights) {
    const bool has_runs = w->across.stride == w->across.dilation;
    if (w->across.count < RP_DEPTHWISE_RUN / 2)
        depthwise_as(1, 1, *to, *w, *weights);
    else if (has_runs && w->across.taps % WIDEST_RUN == 0)
        depthwise_as(RP_DEPTHWISE_RUN, WIDEST_RUN, *to, *w, *weights);
    else if (has_runs && w->across.taps % 3 == 0)
        depthwise_as(RP_DEPTHWISE_RUN, 3, *to, *w, *weights);
    else
        depthwise_as(RP_DEPTHWISE_RUN, 1, *to, *w, *weights);
}
