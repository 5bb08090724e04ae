/* The one matrix product: cuts it into blocks for the caches and strips for the register tile. */
#pragma once

#include "tile.h"

enum {
    /* Steps of a float product at a time. Longer blocks spend less on loading and storing sums;
     * shorter ones keep a strip of b nearer while the rows of a pass over it. */
    DEPTH_BLOCK = 512,
    /* Bytes of a that stay in L2 while all of b passes. More rows reuse each strip of b more. */
    OPERAND_BLOCK = 192 * 1024,
};

/* Rows and panels are each dealt into tiles as evenly as can be: a narrow or low last tile would
 * wait on the latency of its few sums. */
static void sweep_panels(strip s, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t first, ptrdiff_t last) {
    const rp_gemm *g = s.gemm;
    const tile_function(*by_shape)[17] = tiles_by_shape[g->b->precision];
    ptrdiff_t stacked = divide_up(rows, TILE_ROWS), low = rows / stacked, tall = rows % stacked;
    ptrdiff_t panels = divide_up(last - first, RP_PANEL);
    ptrdiff_t strips = divide_up(panels, min(TILE_PANELS(g->b->precision, low),
                                             TILE_PANELS(g->b->precision, low + (tall > 0))));
    ptrdiff_t slim = panels / strips, wide = panels % strips;
    for (ptrdiff_t visit = 0; visit < strips; visit++) {
        ptrdiff_t i = g->backwards ? strips - 1 - visit : visit;
        s.column = first + (i * slim + min(i, wide)) * RP_PANEL;
        s.vectors = min((slim + (i < wide)) * RP_PANEL, last - s.column) / LANES;
        s.row = row, s.count = tall;
        if (tall) by_shape[low + 1][s.vectors](&s);
        s.row += tall * (low + 1), s.count = stacked - tall;
        by_shape[low][s.vectors](&s);
    }
}

/* Columns that start in the middle of a panel take a strip of their own. */
INLINE void sweep(strip s, ptrdiff_t row, ptrdiff_t rows) {
    ptrdiff_t first = s.gemm->first, last = s.gemm->last;
    ptrdiff_t aligned = min(rp_round_up(first, RP_PANEL), last);
    if (first < aligned) sweep_panels(s, row, rows, first, aligned);
    if (aligned < last) sweep_panels(s, row, rows, aligned, last);
}

static void gemm(const rp_gemm *g) {
    if (g->rows == 0) return;
    rp_precision precision = g->b->precision;
    ptrdiff_t groups = divide_up(g->b->depth, rp_group_depth(precision));
    strip s = {.gemm = g, .start = g->add ? (rp_rows){NULL, 0} : g->start, .groups = groups};
    if (g->rows <= TILE_ROWS && !g->add) {
        sweep(s, 0, g->rows);
        return;
    }
    /* Integer sums are scaled once, so they are never cut. */
    ptrdiff_t limit = precision == RP_DOT_INT8 ? groups : DEPTH_BLOCK / DOT_PARTS(precision);
    ptrdiff_t block = groups > limit ? divide_up(groups, divide_up(groups, limit)) : groups;
    ptrdiff_t tiles = OPERAND_BLOCK / (TILE_ROWS * (block * DOT_PARTS(precision) * 4 + 64)) + 1;
    ptrdiff_t height = divide_up(g->rows, divide_up(g->rows, tiles * TILE_ROWS));
    height = rp_round_up(height, TILE_ROWS);
    do {
        s.groups = min(block, groups - s.group);
        for (ptrdiff_t row = 0; row < g->rows; row += height)
            sweep(s, row, min(height, g->rows - row));
        if (!g->add) s.start = g->c;
    } while ((s.group += block) < groups);
}
