/* Many steps of one row, each of which reads only half of the recurrent weights, as leap.pyx tells.
 *
 * A block is a panel or a few of each gate. It takes a few hundred cycles, so the GEMM's set-up
 * would cost as much as such small blocks save. Sums of floats keep the GEMM's order.
 *
 * A scaled precision needs the scale of the new h before all of it is known. But that scale is on a
 * coarse grid, and seldom moves. So a step guesses that it stays, and if it did not, sums that
 * triangle again.
 */
#pragma once

#include "tile.h"

/* One step, and what it does for the next. */
typedef struct {
    const rp_leap *leap;
    const rp_step *step; /* NULL to sum only the lower triangle, for the step whose h this is */
    const char *h;       /* as the left operand */
    char *next_h;        /* likewise; the step fills it block by block */
    float scale;         /* of both, in a scaled precision */
    int32_t excess;      /* of h, in int8 */
    float *start, *sums; /* rows of gates: sums = start + h · U */
    float *next_start, *next_sums;
} leap_pass;

/* Some gates of a block. */
typedef struct {
    const char *weights;
    ptrdiff_t column, width, gate_bytes;
    ptrdiff_t above, below; /* the groups of the depth at which the diagonal starts and ends */
    ptrdiff_t groups;       /* of the whole depth */
} leap_part;

INLINE void leap_product(rp_precision precision, int steps, int vectors, dot_sums *sums,
                         leap_part part, const char *h, ptrdiff_t onwards, ptrdiff_t first,
                         ptrdiff_t last) {
    const ptrdiff_t word_bytes = 4 * dot_parts[precision];
    const ptrdiff_t group_bytes = RP_PANEL * rp_group_bytes(precision);
    const char *weights = part.weights + first * group_bytes;
    for (h += first * word_bytes; first < last; first++, h += word_bytes, weights += group_bytes)
        tile_step(precision, steps, vectors, sums, h, onwards, weights, part.gate_bytes);
}

#define AT(row) ((row) + part.column + v / PANEL_VECTORS * part.width + v % PANEL_VECTORS * LANES)
#define ONE_STEP(h) leap_product(precision, 1, vectors, &s, part, h, 0, part.above, part.below)
#define BOTH_STEPS(first, last)                                                                    \
    leap_product(precision, 2, vectors, &s, part, p->h, p->next_h - p->h, first, last)

/* Completes a part's sums. `held` has what the step before summed, and takes what this one does. */
INLINE void leap_sums(rp_precision precision, int vectors, bool goes_left, const leap_pass *p,
                      leap_part part) {
    float *held = p->leap->held;
    dot_sums s;
    vec *now = s.real, *next = s.real + vectors;
    if (rp_dots[precision].scaled) { /* these are exact in any order */
        EACH(v, vectors) s.integer[v] = (ivec)load(AT(held)), s.integer[vectors + v] = (ivec){0};
        BOTH_STEPS(goes_left ? part.below : 0, goes_left ? part.groups : part.above);
        if (!goes_left) ONE_STEP(p->h);
        EACH(v, vectors) {
            if (rp_dots[precision].has_zeros)
                s.integer[v] -= (ivec)load(AT(p->leap->recurrent->excess)) + p->excess;
            vec value = to_float(s.integer[v]) * load(AT(p->leap->recurrent->scales));
            if (p->step)
                store(AT(p->sums), multiply_add(value, splat(p->scale), load(AT(p->start))));
            store(AT(held), (vec)s.integer[vectors + v]);
        }
    } else if (goes_left) {
        EACH(v, vectors) now[v] = next[v] = splat(0);
        BOTH_STEPS(part.below, part.groups);
        EACH(v, vectors) {
            if (p->step && part.below < part.groups) store(AT(p->sums), load(AT(p->sums)) + now[v]);
            store(AT(held), next[v]);
        }
    } else {
        EACH(v, vectors) now[v] = load(AT(p->start)), next[v] = load(AT(p->next_start));
        BOTH_STEPS(0, part.above);
        ONE_STEP(p->h);
        EACH(v, vectors) {
            store(AT(p->sums), part.below < part.groups ? now[v] + load(AT(held)) : now[v]);
            store(AT(held), next[v]);
        }
    }
}

/* Going right, the next step takes the diagonal while that is in L1. */
INLINE void leap_diagonal(rp_precision precision, int vectors, const leap_pass *p, leap_part part) {
    const bool scaled = rp_dots[precision].scaled;
    float *held = p->leap->held;
    dot_sums s;
    EACH(v, vectors) s.integer[v] = (ivec)(s.real[v] = load(AT(held)));
    ONE_STEP(p->next_h);
    EACH(v, vectors)
    store(AT(scaled ? held : p->next_sums), scaled ? (vec)s.integer[v] : s.real[v]);
}

#undef AT
#undef ONE_STEP
#undef BOTH_STEPS

/* Narrows a block of the new h. The narrowest store takes two panels, and so perhaps a neighbour.
 */
INLINE void leap_narrow(rp_precision precision, const leap_pass *p, ptrdiff_t top, int block) {
    const ptrdiff_t units = block > RP_PANEL ? block : 2 * RP_PANEL;
    const ptrdiff_t first = top & -units, left = p->leap->recurrent->depth - first;
    const rp_view made = rp_view_of(rp_offset(p->step->out, 0, first), 1, min(units, left));
    float *words = (float *)p->next_h + first / rp_dots[precision].group * dot_parts[precision];
    const rp_operand to = {.rows = {words, 0}};
    if (rp_dots[precision].scaled)
        dot_codes[precision]->narrow_by(&to, &made, p->scale);
    else
        dot_codes[precision]->narrow(&to, &made, NULL);
}

INLINE void leap_step(rp_precision precision, int gates, bool goes_left, const leap_pass *p) {
    const int most = TILE_SUMS / (2 * PANEL_VECTORS); /* gates that have registers for two steps */
    const int together = gates <= most ? gates : gates == 4 && most > 1 ? 2 : 1;
    const int vectors = together * PANEL_VECTORS, group = rp_dots[precision].group;
    const rp_matrix *u = p->leap->recurrent;
    leap_part part = {.width = p->leap->step->gate_stride, .groups = divide_up(u->depth, group)};
    part.gate_bytes = part.width / RP_PANEL * u->panel_stride;
    /* Another core may have made z. Past the last step this is only an address. */
    const float *later = p->step ? rp_offset(p->step->z, 2 * p->leap->onwards, 0).data : NULL;
    /* The next block waits for this one's stage. Integers, whose products are quick and may be
     * summed in any order, take larger blocks to wait less often. */
    const int block = rp_dots[precision].scaled ? group * RP_PANEL : RP_PANEL;
#define EACH_PART                                                                                  \
    for (size_t unit = top; unit < end; unit += RP_PANEL)                                          \
        for (part.column = unit, part.weights = u->data + unit / RP_PANEL * u->panel_stride;       \
             part.column < gates * part.width;                                                     \
             part.column += together * part.width, part.weights += together * part.gate_bytes)
    for (ptrdiff_t visit = 0; visit < part.width; visit += block) {
        const size_t top = goes_left ? ((part.width - 1) & -block) - visit : visit;
        const size_t end =
            block == RP_PANEL ? top + RP_PANEL : (size_t)min(top + block, part.width);
        part.above = top / group, part.below = min(part.above + block / group, part.groups);
        EACH_PART leap_sums(precision, vectors, goes_left, p, part);
        if (!p->step) continue;
        for (size_t unit = top; unit < end; unit += RP_PANEL)
            EACH(gate, gates) __builtin_prefetch(later + gate * part.width + unit, 1);
        p->leap->stage(p->step, top, end);
        if (rp_dots[precision].narrows) leap_narrow(precision, p, top, block);
        if (!goes_left && p->next_sums) EACH_PART leap_diagonal(precision, vectors, p, part);
    }
#undef EACH_PART
}

INLINE void leap_steps(rp_precision precision, int gates, const rp_leap *leap) {
    const rp_dot dot = rp_dots[precision];
    const ptrdiff_t depth = leap->recurrent->depth;
    const size_t narrowed_bytes = divide_up(depth, dot.group) * dot_parts[precision] * 4;
    rp_step step = *leap->step;
    rp_operand room = leap->narrowed; /* its two rows take turns, and `room` is the free one */
    float *h = dot.narrows ? room.rows.data + room.rows.stride : step.h.data;
    /* A step has begun once `held` has its sums over one triangle. Until then, and after a wrong
     * guess of the scale, a pass with no step goes left to sum the lower one. */
    bool has_begun = false, goes_left = true;
    for (ptrdiff_t left = leap->steps; left > 0; goes_left = !goes_left) {
        if (dot.narrows && (dot.scaled || !has_begun)) {
            const rp_view whole = rp_view_of(step.h, 1, depth);
            float *guess = h;
            dot_codes[precision]->narrow(&room, &whole, NULL);
            if (!has_begun || memcmp(guess, room.rows.data, narrowed_bytes))
                h = room.rows.data, room.rows.data = guess, has_begun = false, goes_left = true;
        }
        float *next_z = left > 1 ? step.z.data + leap->onwards * step.z.stride : NULL;
        float *next_h = !has_begun ? h : dot.narrows ? room.rows.data : step.out.data;
        leap_pass p = {.leap = leap, .h = (char *)h, .next_h = (char *)next_h, .next_sums = next_z};
        p.step = has_begun ? &step : NULL, p.scale = dot.scaled ? room.terms->scale : 0;
        p.excess = dot.has_zeros && WEIGHT_SHIFT != 0 ? room.terms->excess : 0;
        p.start = p.sums = step.z.data, p.next_start = next_z ? next_z : step.z.data;
        if (leap->zh_bias)
            p.start = p.next_start = leap->zh_bias, p.sums = p.next_sums = step.zh.data;
        if (goes_left)
            leap_step(precision, gates, true, &p);
        else
            leap_step(precision, gates, false, &p);
        if (has_begun && --left) {
            room.rows.data = h, h = next_h;
            step.z.data = next_z, step.h = step.out;
            step.out = rp_offset(step.out, leap->onwards, 0);
            step.attention = rp_offset(step.attention, leap->onwards, 0);
            step.saved = rp_offset(step.saved, leap->onwards, 0);
        }
        has_begun = true;
    }
}

#define LEAP_ROW(NAME, name, ...)                                                                  \
    OUTLINE void leap_row_##name(const rp_leap *leap) {                                            \
        if (leap->recurrent->columns == 3 * leap->step->gate_stride)                               \
            leap_steps(RP_DOT_##NAME, 3, leap);                                                    \
        else                                                                                       \
            leap_steps(RP_DOT_##NAME, 4, leap);                                                    \
    }
#define LEAP_ROW_NAME(NAME, name, ...) leap_row_##name,
RP_DOTS(LEAP_ROW)

static void leap_row(const rp_leap *leap) {
    static void (*const by_precision[])(const rp_leap *) = {RP_DOTS(LEAP_ROW_NAME)};
    by_precision[leap->recurrent->precision](leap);
}
