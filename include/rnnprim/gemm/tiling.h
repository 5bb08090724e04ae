/* A product of few rows that comes again at every step, so that its tiles are planned only once. */
#pragma once

#include "gemm.h"

OUTLINE void plan_tiles(rp_tiling *t, const rp_gemm *g) {
    const rp_matrix *b = g->b;
    *t = (rp_tiling){.rows = g->rows, .columns = g->last - g->first, .precision = b->precision};
    bool prefetches =
        2 * g->rows > TILE_ROWS && b->columns * b->panel_stride > NEAR_BYTES * RP_PANEL;
    if (g->rows == 0 || g->rows > TILE_ROWS || prefetches) return;
    deal d = deal_evenly(divide_up(t->columns, RP_PANEL), panels_by_height[b->precision][g->rows]);
    t->tiles = d.size ? d.parts : 0, t->panels = d.size, t->wider = d.larger;
}

/* Does what `gemm` does. It plans again if the sizes are not those of the last call with `t`. */
static void gemm_again(const rp_gemm *g, rp_tiling *t) {
    const rp_matrix *b = g->b;
    if (g->rows != t->rows || g->last - g->first != t->columns || (int)b->precision != t->precision)
        plan_tiles(t, g);
    if (t->tiles == 0 || g->first % RP_PANEL) {
        gemm(g);
        return;
    }
    const int shift = __builtin_ctz(rp_dots[b->precision].group);
    const tile_function *by_width = tiles_by_shape[b->precision][g->rows];
    strip s = {.gemm = g,
               .start = g->add ? (rp_rows){NULL, 0} : g->start,
               .count = 1,
               .group = g->head >> shift};
    s.groups = ((b->depth - g->tail + (1 << shift) - 1) >> shift) - s.group;
    for (int visit = 0; visit < t->tiles; visit++) {
        ptrdiff_t i = g->last_first ? t->tiles - 1 - visit : visit;
        s.column = g->first + (i * t->panels + min(i, t->wider)) * RP_PANEL;
        s.vectors =
            (size_t)min((t->panels + (i < t->wider)) * RP_PANEL, g->last - s.column) / LANES;
        s.panels = b->data + s.column / RP_PANEL * b->panel_stride + s.group * b->group_stride;
        by_width[s.vectors](&s);
    }
}
