/* The one matrix product: cuts it into blocks for the caches and strips for the register tile. */
#pragma once

#include "tile.h"

enum {
    PREFETCH_LINES = 32, /* for each tile: about as many misses as a core has in flight */
    /* Steps of a float product at a time. Longer blocks spend less on loading and storing sums;
     * shorter ones keep a strip of b nearer while the rows of a pass over it. */
    DEPTH_BLOCK = 512,
    /* Bytes of a that stay in L2 while all of b passes. More rows reuse each strip of b more. */
    OPERAND_BLOCK = 192 * 1024,
    /* A b up to this size is likely to be in L2, where prefetching only costs instructions. */
    NEAR_BYTES = 384 * 1024,
};

/* A count dealt into the fewest parts that hold at most `limit`: the first `larger` of them have
 * one more than `size`. A narrow or low last tile would wait on the latency of its few sums. */
typedef struct {
    ptrdiff_t parts, size, larger;
} deal;

INLINE deal deal_evenly(uint32_t count, uint32_t limit) {
    if (count <= limit) return (deal){1, count, 0};
    uint32_t parts = (count + limit - 1) / limit; /* 64-bit division is several times slower */
    return (deal){parts, count / parts, count % parts};
}

INLINE ptrdiff_t start_of(deal d, ptrdiff_t part) { return part * d.size + min(part, d.larger); }
INLINE ptrdiff_t part_size(deal d, ptrdiff_t part) { return d.size + (part < d.larger ? 1 : 0); }

/* False if there was nothing left to fetch. */
static bool run_prefetches(rp_prefetch *prefetches) {
    ptrdiff_t left = PREFETCH_LINES;
    for (rp_prefetch *e = prefetches; left && e < prefetches + RP_PREFETCHES; e++)
        while (left && e->runs > 0) {
            for (; left && e->done < e->bytes; left--, e->done += 64)
                __builtin_prefetch((const void *)(e->start + e->done), 0, 2);
            if (e->done >= e->bytes) e->start += e->stride, e->runs--, e->done = 0;
        }
    return left < PREFETCH_LINES;
}

/* The strip's next tiles. A far b keeps the memory system busy by itself, so it runs no prefetches.
 */
INLINE void run_tiles(strip *s, ptrdiff_t count, ptrdiff_t height, bool is_far) {
    const rp_gemm *g = s->gemm;
    const bool fetches_c = g->add && g->rows * g->c.stride * 4 > NEAR_BYTES / 2;
    for (; count; count -= s->count) {
        s->count =
            fetches_c || (g->prefetches && !is_far && run_prefetches(g->prefetches)) ? 1 : count;
        /* The tile adds to c at its end. */
        for (ptrdiff_t row = 0; fetches_c && row < height; row++)
            for (ptrdiff_t panel = 0; panel * PANEL_VECTORS < s->vectors; panel++)
                __builtin_prefetch(
                    rp_offset(g->c, s->row + row, s->column + panel * s->spacing).data, 1, 2);
        tiles_by_shape[g->b->precision][height][s->vectors](s);
        s->row += s->count * height, s->panels_ahead -= s->count;
        if (s->panels_ahead > 0)
            s->ahead += s->count * (s->spacing / RP_PANEL) * g->b->panel_stride;
    }
}

INLINE ptrdiff_t panels_of(const rp_gemm *g, ptrdiff_t first, ptrdiff_t last) {
    return g->gates ? g->gates : divide_up(last - first, RP_PANEL);
}

/* The first strip of a product. */
INLINE strip strip_of(const rp_gemm *g) {
    const int shift = __builtin_ctz(rp_dots[g->b->precision].group);
    const ptrdiff_t end = (g->b->depth - g->tail + (1 << shift) - 1) >> shift;
    return (strip){.gemm = g,
                   .start = g->add ? (rp_rows){NULL, 0} : g->start,
                   .count = 1,
                   .group = g->head >> shift,
                   .groups = end - (g->head >> shift),
                   .spacing = g->gates ? g->gate_stride : RP_PANEL};
}

/* Moves it to some of the product's panels, counted from the column `first`. */
INLINE void aim(strip *s, ptrdiff_t first, ptrdiff_t last, ptrdiff_t skipped, ptrdiff_t panels) {
    const rp_matrix *b = s->gemm->b;
    s->column = first + skipped * s->spacing;
    s->vectors = panels * PANEL_VECTORS;
    if (!s->gemm->gates) s->vectors = min(s->vectors, (size_t)(last - s->column) / LANES);
    s->panels = rp_group_at(b, 0, s->column) + s->group * b->group_stride;
}

static void sweep_panels(strip *s, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t first, ptrdiff_t last) {
    const rp_gemm *g = s->gemm;
    const rp_matrix *b = g->b;
    const bool is_far = b->columns * b->panel_stride > NEAR_BYTES * RP_PANEL;
    const uint8_t *widest = panels_by_height[b->precision];
    deal down = deal_evenly(rows, TILE_ROWS);
    deal across =
        deal_evenly(panels_of(g, first, last), min(widest[down.size], widest[part_size(down, 0)]));
    for (ptrdiff_t visit = 0; visit < across.parts; visit++) {
        ptrdiff_t i = g->last_first ? across.parts - 1 - visit : visit;
        ptrdiff_t panels = part_size(across, i);
        aim(s, first, last, start_of(across, i), panels);
        s->panels_ahead = 0;
        if (is_far && g->gates) { /* the next units of these gates */
            s->panels_ahead = panels;
            s->ahead = s->panels + (g->last_first ? -b->panel_stride : b->panel_stride);
        } else if (is_far) {
            ptrdiff_t beyond =
                g->last_first ? s->column : b->columns - s->column - s->vectors * LANES;
            s->panels_ahead = min(panels, beyond / RP_PANEL);
            s->ahead = s->panels + (g->last_first ? -s->panels_ahead : panels) * b->panel_stride;
        }
        s->row = row;
        run_tiles(s, down.larger, down.size + 1, is_far);
        run_tiles(s, down.parts - down.larger, down.size, is_far);
    }
}

/* Columns that start in the middle of a panel take a strip of their own. */
INLINE void sweep(strip *s, ptrdiff_t row, ptrdiff_t rows) {
    ptrdiff_t first = s->gemm->first, last = s->gemm->last;
    ptrdiff_t aligned = min(rp_round_up(first, RP_PANEL), last);
    if (first < aligned) sweep_panels(s, row, rows, first, aligned);
    if (aligned < last) sweep_panels(s, row, rows, aligned, last);
}

static void gemm(const rp_gemm *g) {
    if (g->rows == 0) return;
    rp_precision precision = g->b->precision;
    strip s = strip_of(g);
    const ptrdiff_t groups = s.groups, end = s.group + groups;
    if (g->rows <= TILE_ROWS || g->rows * groups * dot_parts[precision] * 4 < OPERAND_BLOCK / 8) {
        sweep(&s, 0, g->rows);
        return;
    }
    /* Sums that are scaled, or added to c, at their end cannot be cut. */
    bool whole = rp_dots[precision].scaled || g->add;
    ptrdiff_t block =
        whole ? groups : divide_up(groups, divide_up(groups, DEPTH_BLOCK / dot_parts[precision]));
    ptrdiff_t tiles = OPERAND_BLOCK / (TILE_ROWS * (block * dot_parts[precision] * 4 + 64)) + 1;
    ptrdiff_t height =
        rp_round_up(divide_up(g->rows, divide_up(g->rows, tiles * TILE_ROWS)), TILE_ROWS);
    for (; s.group < end; s.group += block, s.start = g->c) {
        s.groups = min(block, end - s.group);
        for (ptrdiff_t row = 0; row < g->rows; row += height)
            sweep(&s, row, min(height, g->rows - row));
    }
}
