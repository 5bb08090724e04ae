/* The GEMM's register tile: a few rows by a few vectors of columns, summed along the depth.
 *
 * Every element is one chain of multiply-adds in order of depth, whatever the tile's shape, so a
 * row's bits do not depend on the rows beside it. Fewer rows get their independent chains from a
 * wider tile. */
#pragma once

#include "../dots/pack.h"

enum {
    PANEL_VECTORS = RP_PANEL / LANES,
    REGISTERS = TILE_SUMS < 16 ? 16 : 32,
    /* Each panel of a tile is a stream for the prefetcher and takes an address register. */
    MAX_VECTORS = 8 * PANEL_VECTORS < 16 ? 8 * PANEL_VECTORS : 16,
};

static const _Alignas(64) float ZEROS[MAX_VECTORS * LANES] = {0}; /* as wide as any tile */

/* Tiles of one shape, one below the other, over a range of groups. */
typedef struct {
    const rp_gemm *gemm;
    rp_rows start;
    ptrdiff_t row, count, column, group, groups;
    ptrdiff_t spacing;  /* columns from one of its panels to the next */
    const char *panels; /* at that column and group */
    int vectors;
    /* Panels that come next. While a tile works, it fetches one of them into L2. */
    const char *ahead;
    ptrdiff_t panels_ahead;
} strip;

typedef void (*tile_function)(const strip *);

/* How many panels wide a tile may be. A low one holds every part of its operand in registers. */
#define SUMS_OF(parts, rows)                                                                       \
    ((parts) > 1 && (rows) * (rows) < TILE_SUMS ? TILE_SUMS * 2 / 3 : TILE_SUMS)
#define CLAMP(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))
#define TILE_PANELS(parts, rows)                                                                   \
    (CLAMP(SUMS_OF(parts, rows) / (rows), PANEL_VECTORS, MAX_VECTORS) / PANEL_VECTORS)

INLINE void finish_scaled_as(bool offsets, bool integer, const strip *s, ptrdiff_t row, int rows,
                             const ivec *sums) {
    const rp_gemm g = *s->gemm;
    const rp_matrix b = *g.b;
    const rp_rows start = g.add ? g.c : s->start;
    const ptrdiff_t first = s->column, last = first + s->vectors * LANES;
    for (ptrdiff_t i = row; i < row + rows; i++) {
        const rp_row_terms a = g.a.terms[i];
        for (ptrdiff_t j = first; j < last; j += LANES) {
            ivec exact = *sums++;
            if (offsets) exact -= (ivec)load(b.column_sums + j) * a.zero;
            if (offsets && b.zeros)
                exact -= (ivec)load(b.zeros + j) * (a.sum - (int32_t)b.depth * a.zero);
            vec value = to_float(exact), before = splat(0);
            if (offsets)
                value =
                    multiply_add(to_float((ivec)load(b.column_sums + j)), splat(a.offset), value);
            if (start.data) before = load(start.data + i * start.stride + j);
            store(g.c.data + i * g.c.stride + j,
                  integer ? (vec)(exact + (ivec)before)
                          : multiply_add(value * load(b.scales + j), splat(a.scale), before));
        }
    }
}

/* Takes the zero points out of a tile's integer sums, scales them and stores them. */
OUTLINE void finish_scaled(const strip *s, ptrdiff_t row, int rows, const ivec *sums) {
    if (s->gemm->integer)
        finish_scaled_as(s->gemm->offsets, true, s, row, rows, sums);
    else
        finish_scaled_as(s->gemm->offsets, false, s, row, rows, sums);
}

/* A word of the left operand in every lane. Only a float may be loaded as one. */
INLINE vec broadcast_word(rp_precision precision, const char *p) {
    if (dot_codes[precision]->word) return dot_codes[precision]->word(p);
    int32_t bits;
    float value;
    memcpy(&bits, p, sizeof bits), memcpy(&value, p, sizeof value);
    bool is_float = !rp_dots[precision].scaled && dot_parts[precision] == rp_dots[precision].group;
    return is_float ? splat(value) : (vec)splat_int(bits);
}

/* One group. Whichever side of the tile is shorter waits in registers. */
INLINE void tile_step(rp_precision precision, int rows, int vectors, dot_sums *sums, const char *a,
                      ptrdiff_t a_stride, const char *b, ptrdiff_t b_stride) {
    const dot_code *code = dot_codes[precision];
    const int parts = dot_parts[precision];
    const ptrdiff_t vector_bytes = LANES * rp_group_bytes(precision);
#define OPERAND(r, part) broadcast_word(precision, a + (r) * a_stride + 4 * (part))
#define WEIGHTS(v, part)                                                                           \
    code->weights(b + (v) / PANEL_VECTORS * b_stride + (v) % PANEL_VECTORS * vector_bytes, part)
    vec held[2 * TILE_ROWS];
    if (rows < vectors) {
        EACH(part, parts) EACH(r, rows) held[part * rows + r] = OPERAND(r, part);
        EACH(v, vectors) EACH(part, parts) {
            if (code->takes_register && rows * vectors + rows + 2 > REGISTERS) {
                EACH(r, rows) { /* with no register left for them, each row loads the weights */
                    __asm__("" : "+r"(b));
                    code->add(sums, r * vectors + v, held[part * rows + r], WEIGHTS(v, part));
                }
                continue;
            }
            /* Integer parts share their weights, which GCC then spills. With many registers it
             * helps to load them again, and with few to leave them where GCC likes. */
            const bool shared = rows > 1 && parts > 1 && rp_dots[precision].scaled;
            if (shared && part && REGISTERS > 16) __asm__("" : "+r"(b));
            vec w = WEIGHTS(v, part);
            if (rows > 1 && !(shared && REGISTERS == 16)) PIN(w);
            EACH(r, rows) code->add(sums, r * vectors + v, held[part * rows + r], w);
        }
    } else {
        EACH(part, parts) {
            /* Load the weights again for the second part: there is no register to keep them in. */
            if (part && !rp_dots[precision].scaled) __asm__("" : "+r"(b));
            EACH(v, vectors) held[v] = WEIGHTS(v, part);
            EACH(r, rows) {
                vec x = OPERAND(r, part);
                EACH(v, vectors) code->add(sums, r * vectors + v, x, held[v]);
            }
        }
    }
#undef OPERAND
#undef WEIGHTS
}

/* The first three arguments are constants, so the sums live in registers. */
INLINE void tiles(rp_precision precision, int rows, int vectors, const strip *s) {
    const rp_gemm *g = s->gemm;
    const rp_dot dot = rp_dots[precision];
    const ptrdiff_t word_bytes = 4 * dot_parts[precision];
    const ptrdiff_t group_bytes = RP_PANEL * rp_group_bytes(precision);
    const ptrdiff_t a_step = dot.narrows || !g->a_step ? word_bytes : g->a_step;
    const ptrdiff_t b_step = dot.narrows ? group_bytes : g->b->group_stride;
    const bool may_span_gates = !dot.scaled && vectors <= RP_MAX_GATES * PANEL_VECTORS;
    const ptrdiff_t spacing = may_span_gates ? s->spacing : RP_PANEL;
    const ptrdiff_t a_stride = g->a.rows.stride * 4;
    const ptrdiff_t b_stride = g->b->panel_stride * ((size_t)spacing / RP_PANEL);
#define COLUMN(v) ((v) / PANEL_VECTORS * spacing + (v) % PANEL_VECTORS * LANES)
    const char *a_rows = (const char *)g->a.rows.data + s->row * a_stride + s->group * a_step;
    const rp_rows before = dot.scaled && g->add ? g->c : s->start;
    const float *start = rp_offset(before, s->row, s->column).data;
    float *c = g->c.data + s->row * g->c.stride + s->column;

    for (ptrdiff_t tile = 0; tile < s->count; tile++, a_rows += rows * a_stride) {
        const ptrdiff_t row = s->row + tile * rows;
        dot_sums sums;
        if (dot.has_zeros) { /* the sums start below zero by what the encoding adds */
            const int32_t *excess = g->b->excess + s->column;
            EACH(r, rows) {
                ivec own = splat_int(WEIGHT_SHIFT ? -g->a.terms[row + r].excess : 0);
                EACH(v, vectors)
                sums.integer[r * vectors + v] = own - (ivec)load(excess + v * LANES);
            }
        } else if (dot.scaled) {
            const float *zeros = ZEROS; /* GCC spills sums if it can see what they start from */
            __asm__ volatile("" : "+r"(zeros));
            EACH(r, rows) {
                EACH(v, vectors) sums.integer[r * vectors + v] = (ivec)load(zeros + v * LANES);
            }
        } else if (start) {
            EACH(r, rows) {
                EACH(v, vectors) sums.real[r * vectors + v] = load(start + COLUMN(v));
                start += before.stride;
            }
        } else {
            EACH(r, rows) EACH(v, vectors) sums.real[r * vectors + v] = splat(0);
        }

        const char *a = a_rows, *b = s->panels;
        const bool tall = 2 * rows > TILE_ROWS && dot_parts[precision] == 1;
        const bool fetches = tall && tile < s->panels_ahead;
        if (fetches || a_step != word_bytes || b_step != group_bytes) { /* the general loop */
            const ptrdiff_t ahead = fetches ? s->ahead + tile * b_stride - b : 0;
            for (ptrdiff_t left = s->groups; left > 0; left--, a += a_step, b += b_step) {
                if (tall) __builtin_prefetch(b + ahead, 0, 2);
                tile_step(precision, rows, vectors, &sums, a, a_stride, b, b_stride);
            }
        } else if (dot_parts[precision] == 1) {
            UNROLL_TWICE
            for (ptrdiff_t left = s->groups; left > 0; left--, a += word_bytes, b += group_bytes)
                tile_step(precision, rows, vectors, &sums, a, a_stride, b, b_stride);
        } else { /* two parts are long enough, and unrolling them spills registers */
            for (ptrdiff_t left = s->groups; left > 0; left--, a += word_bytes, b += group_bytes)
                tile_step(precision, rows, vectors, &sums, a, a_stride, b, b_stride);
        }

        const ptrdiff_t c_stride = g->c.stride;
        if (dot.has_zeros && g->integer && !g->b->zeros) {
            const int32_t *column_sums = g->b->column_sums + s->column;
            const rp_row_terms *terms = g->a.terms + row;
            EACH(r, rows) {
                const int32_t zero = terms[r].zero;
                EACH(v, vectors) {
                    ivec exact = sums.integer[r * vectors + v];
                    exact -= (ivec)load(column_sums + v * LANES) * zero;
                    store(c + v * LANES,
                          (vec)(start ? exact + (ivec)load(start + v * LANES) : exact));
                }
                if (start) start += before.stride;
                c += c_stride;
            }
            continue;
        } else if (dot.has_zeros && (g->integer || g->offsets)) {
            ivec spilled[TILE_SUMS];
            EACH(r, rows) EACH(v, vectors) spilled[r * vectors + v] = sums.integer[r * vectors + v];
            finish_scaled(s, row, rows, spilled);
            continue;
        } else if (dot.scaled) { /* the usual case of that, in registers */
            const float *scales = g->b->scales + s->column;
            const rp_row_terms *terms = g->a.terms + row;
            const float *old = start ? start : ZEROS;
            const ptrdiff_t old_stride = start ? before.stride : 0;
            EACH(r, rows) {
                vec scale = splat(terms[r].scale);
                EACH(v, vectors) {
                    vec value = to_float(sums.integer[r * vectors + v]) * load(scales + v * LANES);
                    store(c + v * LANES, multiply_add(value, scale, load(old + v * LANES)));
                }
                old += old_stride, c += c_stride;
            }
            if (start) start = old;
            continue;
        } else if (g->add) {
            const float *old = c;
            EACH(r, rows) {
                EACH(v, vectors) sums.real[r * vectors + v] += load(old + COLUMN(v));
                old += c_stride;
            }
        }
        EACH(r, rows) {
            EACH(v, vectors) store(c + COLUMN(v), sums.real[r * vectors + v]);
            c += c_stride;
        }
    }
#undef COLUMN
}

/* `tiles` is compiled once for each precision and each shape that fits the registers. */
/* clang-format off */
#define FITS(p, rows, vectors) \
    (rows <= TILE_ROWS && vectors <= TILE_PANELS(p##_PARTS, rows) * PANEL_VECTORS && vectors * LANES % GRANULE == 0)
#define WIDTHS(X, p, r) X(p, r, 1) X(p, r, 2) X(p, r, 3) X(p, r, 4) X(p, r, 5) X(p, r, 6) \
    X(p, r, 7) X(p, r, 8) X(p, r, 9) X(p, r, 10) X(p, r, 11) X(p, r, 12) X(p, r, 13) \
    X(p, r, 14) X(p, r, 15) X(p, r, 16)
#define HEIGHTS(X, p) \
    WIDTHS(X, p, 1) WIDTHS(X, p, 2) WIDTHS(X, p, 3) WIDTHS(X, p, 4) WIDTHS(X, p, 5) WIDTHS(X, p, 6)
#define DEFINE(p, r, v) \
    static inline void tiles_##p##_##r##_##v(const strip *s) { if (FITS(p, r, v)) tiles(RP_DOT_##p, r, v, s); }
#define ENTRY(p, r, v) [RP_DOT_##p][r][v] = FITS(p, r, v) ? tiles_##p##_##r##_##v : NULL,
#define DEFINITIONS(p, ...) HEIGHTS(DEFINE, p)
#define ENTRIES(p, ...) HEIGHTS(ENTRY, p)

_Static_assert(TILE_ROWS <= 6, "HEIGHTS lists every height");
RP_DOTS(DEFINITIONS)
static const tile_function tiles_by_shape[RP_PRECISIONS][7][17] = {RP_DOTS(ENTRIES)};

#define WIDEST(p, ...) {0, TILE_PANELS(p##_PARTS, 1), TILE_PANELS(p##_PARTS, 2), TILE_PANELS(p##_PARTS, 3), \
    TILE_PANELS(p##_PARTS, 4), TILE_PANELS(p##_PARTS, 5), TILE_PANELS(p##_PARTS, 6)},
static const uint8_t panels_by_height[RP_PRECISIONS][7] = {RP_DOTS(WIDEST)};
/* clang-format on */
