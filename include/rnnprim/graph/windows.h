/* What a convolution does around its products: it gathers windows, or Winograd's tiles, from a
 * picture whose padding lies nowhere in memory, and it pools its sums. */
#pragma once

#include "functions.h"
#include "steps.h"

INLINE bool is_inside(const rp_axis *axis, ptrdiff_t position) {
    return (size_t)position < (size_t)axis->size;
}

/* Runs go in pieces, the last of which may spill: the next run, or the grid's slack, takes that. */
INLINE void copy_run(char *to, const char *from, ptrdiff_t bytes, int piece) {
    ptrdiff_t done = 0;
    do memcpy(to + done, from + done, piece);
    while ((done += piece) < bytes);
}

OUTLINE void gather_at_edge(char *to, const rp_windows *w, ptrdiff_t top, ptrdiff_t left) {
    const rp_axis down = w->down, across = w->across;
    const ptrdiff_t bytes = 4 * w->channels;
    for (ptrdiff_t i = 0, y = top; i < down.taps; i++, y += down.dilation)
        for (ptrdiff_t j = 0, x = left; j < across.taps; j++, x += across.dilation, to += bytes)
            if (is_inside(&down, y) && is_inside(&across, x))
                copy_run(to, w->data + y * down.pitch + x * across.pitch, bytes, sizeof(vec));
            else
                for (ptrdiff_t k = 0; k < bytes; k += sizeof(vec)) store(to + k, splat(0));
}

/* Each line of a window is `runs` runs of `bytes`. */
INLINE void gather_as(int piece, ptrdiff_t runs, ptrdiff_t bytes, rp_grid to, const rp_windows *w) {
    const rp_axis down = w->down, across = w->across;
    const ptrdiff_t line_pitch = down.dilation * down.pitch;
    const ptrdiff_t run_pitch = across.dilation * across.pitch;
    const ptrdiff_t last_top = down.size - 1 - (down.taps - 1) * down.dilation;
    const ptrdiff_t last_left = across.size - 1 - (across.taps - 1) * across.dilation;
    for (ptrdiff_t i = 0, top = down.start; i < down.count; i++, top += down.stride) {
        for (ptrdiff_t j = 0, left = across.start; j < across.count; j++, left += across.stride) {
            char *out = (char *)(to.data + i * to.outer + j * to.inner);
            if (top < 0 || top > last_top || left < 0 || left > last_left) {
                gather_at_edge(out, w, top, left);
                continue;
            }
            const char *line = w->data + top * down.pitch + left * across.pitch;
            for (ptrdiff_t k = down.taps; k > 0; k--, line += line_pitch)
                for (ptrdiff_t run = 0; run < runs; run++, out += bytes)
                    copy_run(out, line + run * run_pitch, bytes, piece);
        }
    }
}

static void gather_windows(const rp_grid *to, const rp_windows *w) {
    const ptrdiff_t bytes = 4 * w->channels, line = w->across.taps * bytes;
    if (w->across.dilation * w->across.pitch != bytes && w->across.taps > 1)
        gather_as(sizeof(vec), w->across.taps, bytes, *to, w);
    else if (line > 16)
        gather_as(sizeof(vec), 1, line, *to, w);
    else /* short pieces seldom straddle cache lines */
        gather_as(16, 1, line, *to, w);
}

/* Winograd's F(2, 3) along an axis: four multiplications give two outputs, in place of six. With
 *
 *     m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
 *
 * they are m0 + m1 + m2 and m1 - m2 - m3, so each reads only its own window. Larger tiles do not.
 * A tile's two outputs are one dilation apart. A tile is 4 inputs high, or 1 if its filter is. */

/* Where the tile after this one starts. */
INLINE ptrdiff_t next_tile(ptrdiff_t output, ptrdiff_t dilation) {
    if (dilation == 1) return output + 2;
    return output + 1 + ((output + 1) % dilation ? 0 : dilation);
}

INLINE ptrdiff_t next_line(int height, ptrdiff_t output, ptrdiff_t dilation) {
    return height == 1 ? output + 1 : next_tile(output, dilation);
}

INLINE void mix_inputs(vec *d, int step) {
    const vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
    d[0] = d0 - d2, d[step] = d1 + d2, d[2 * step] = d2 - d1, d[3 * step] = d1 - d3;
}

INLINE void mix_products(vec *m, int step) {
    const vec m1 = m[step], m2 = m[2 * step];
    m[0] = m[0] + m1 + m2, m[step] = m1 - m2 - m[3 * step];
}

INLINE void spread_tile(int height, bool is_edge, float *to, ptrdiff_t plane, const rp_windows *w,
                        ptrdiff_t top, ptrdiff_t left) {
    const rp_axis down = w->down, across = w->across;
    const ptrdiff_t line_pitch = down.dilation * down.pitch, pitch = across.dilation * across.pitch;
    uintptr_t first = (uintptr_t)w->data + top * down.pitch + left * across.pitch;
    for (ptrdiff_t c = 0; c < w->channels; c += LANES, first += sizeof(vec), to += LANES) {
        vec d[16];
        EACH(i, height) {
            const bool has_line = !is_edge || is_inside(&down, top + i * down.dilation);
            EACH(j, 4) {
                const bool has = !is_edge || is_inside(&across, left + j * across.dilation);
                const void *p = (const void *)(first + i * line_pitch + j * pitch);
                d[4 * i + j] = has_line && has ? load(p) : splat(0);
            }
            mix_inputs(d + 4 * i, 1);
        }
        EACH(j, 4) {
            if (height > 1) mix_inputs(d + j, 4);
            EACH(i, height) store(to + (4 * i + j) * plane, d[4 * i + j]);
        }
    }
}

INLINE ptrdiff_t spread_tiles_as(int height, rp_grid to, const rp_windows *w) {
    const rp_axis down = w->down, across = w->across;
    ptrdiff_t tiles = 0;
    for (ptrdiff_t i = 0; i < down.count; i = next_line(height, i, down.dilation))
        for (ptrdiff_t j = 0; j < across.count; j = next_tile(j, across.dilation)) {
            const ptrdiff_t top = down.start + i, left = across.start + j;
            float *tile = to.data + tiles++ * to.inner;
            if (top >= 0 && top + (height - 1) * down.dilation < down.size && left >= 0 &&
                left + 3 * across.dilation < across.size)
                spread_tile(height, false, tile, to.outer, w, top, left);
            else
                spread_tile(height, true, tile, to.outer, w, top, left);
        }
    return tiles;
}

static ptrdiff_t spread_tiles(const rp_grid *to, const rp_windows *w) {
    return w->down.taps == 1 ? spread_tiles_as(1, *to, w) : spread_tiles_as(4, *to, w);
}

INLINE bool join_tiles_as(int height, rp_grid to, rp_grid from, const rp_windows *w,
                          const float *bias, ptrdiff_t filters) {
    const rp_axis down = w->down, across = w->across;
    const ptrdiff_t below = down.dilation * to.outer, beside = across.dilation * to.inner;
    vec spoilt = splat(0); /* stays zero while all sums are finite */
    for (ptrdiff_t i = 0; i < down.count; i = next_line(height, i, down.dilation))
        for (ptrdiff_t j = 0; j < across.count; j = next_tile(j, across.dilation)) {
            float *sums = to.data + i * to.outer + j * to.inner;
            for (ptrdiff_t f = 0; f < filters; f += LANES) {
                vec m[16], total = splat(0);
                EACH(k, 4) {
                    EACH(r, height) m[4 * r + k] = load(from.data + (4 * r + k) * from.outer + f);
                    if (height > 1) mix_products(m + k, 4);
                }
                EACH(r, (height + 1) / 2) {
                    m[4 * r + 1] += load(bias + f);
                    mix_products(m + 4 * r, 1);
                    EACH(k, 2) store(sums + r * below + k * beside + f, m[4 * r + k]);
                    total += m[4 * r] + m[4 * r + 1];
                }
                spoilt += total - total;
            }
            from.data += from.inner;
        }
    bool is_finite = true;
    EACH(lane, LANES) is_finite &= spoilt[lane] == 0;
    return is_finite;
}

static bool join_tiles(const rp_grid *to, const rp_grid *from, const rp_windows *w,
                       const float *bias, ptrdiff_t filters) {
    return w->down.taps == 1 ? join_tiles_as(1, *to, *from, w, bias, filters)
                             : join_tiles_as(4, *to, *from, w, bias, filters);
}

INLINE void pool_as(bool adds, rp_view to, rp_grid from, ptrdiff_t height, ptrdiff_t width) {
    for (ptrdiff_t row = 0; row < to.rows; row++, from.data += width * from.inner)
        for (ptrdiff_t c = 0; c < to.columns; c += LANES) {
            vec result = splat(adds ? -0.0f : -__FLT_MAX__);
            for (ptrdiff_t i = 0; i < height; i++)
                for (ptrdiff_t j = 0; j < width; j++) {
                    const vec value = load(from.data + i * from.outer + j * from.inner + c);
                    result = adds ? result + value : maximum(result, value);
                }
            char *p = to.data + row * to.row_stride + 4 * c;
            if (c + LANES <= to.columns)
                store(p, result);
            else
                store_part(p, result, to.columns - c);
        }
}

static void pool(int operation, const rp_view *to, const rp_grid *from, ptrdiff_t height,
                 ptrdiff_t width) {
    if (operation == RP_DO_add)
        pool_as(true, *to, *from, height, width);
    else
        pool_as(false, *to, *from, height, width);
}
