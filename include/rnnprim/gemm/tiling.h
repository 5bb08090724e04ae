/* A product of few rows that comes again at every step, so that its tiles are planned only once. */
#pragma once

#include "gemm.h"

OUTLINE void plan_tiles(rp_tiling *t, const rp_gemm *g, int panels) {
    const rp_matrix *b = g->b;
    *t = (rp_tiling){.rows = g->rows, .panels_in_all = panels, .precision = b->precision};
    bool prefetches =
        2 * g->rows > TILE_ROWS && b->columns * b->panel_stride > NEAR_BYTES * RP_PANEL;
    if (g->rows == 0 || g->rows > TILE_ROWS || prefetches) return;
    deal d = deal_evenly(panels, panels_by_height[b->precision][g->rows]);
    t->tiles = d.size ? d.parts : 0, t->panels = d.size, t->wider = d.larger;
}

/* Does what `gemm` does. It plans again if the sizes are not those of the last call with `t`. */
static void gemm_again(const rp_gemm *g, rp_tiling *t) {
    const int precision = g->b->precision, panels = panels_of(g, g->first, g->last);
    if (g->rows != t->rows || panels != t->panels_in_all || precision != t->precision)
        plan_tiles(t, g, panels);
    if (t->tiles == 0 || g->first % RP_PANEL) {
        gemm(g);
        return;
    }
    const tile_function *by_width = tiles_by_shape[precision][g->rows];
    strip s = strip_of(g);
    for (int visit = 0; visit < t->tiles; visit++) {
        ptrdiff_t i = g->last_first ? t->tiles - 1 - visit : visit;
        aim(&s, g->first, g->last, i * t->panels + min(i, t->wider),
            t->panels + (i < t->wider ? 1 : 0));
        by_width[s.vectors](&s);
    }
}
