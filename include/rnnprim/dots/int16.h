/* int16: a group is two weights of a column, and the word is two values of a row.
 *
 * Why no sum overflows. Every column of weights, and every row of the operand, has an L2 norm of
 * at most 46,340 as integers. By Cauchy and Schwarz, no sum of their products, whole or partial,
 * is then beyond 46,340² < 2³¹. packing.py sees to the columns. For a row x of depth K:
 *
 *  - Its squares are summed in f32, in eight chains or more. Each addition is off by at most 2⁻²⁴
 *    of the total, so the true norm is at most 1 + K 2⁻²⁸ times the one found.
 *  - The row is multiplied so that the norm found becomes a target, or less.
 *  - Rounding moves a value by at most 1/2, and at most doubles it. So it adds at most √K / 2 to
 *    the norm, and at most doubles it.
 *
 * Up to K = 2¹⁸ the target is 46,000, which gives at most 46,000 + 45 + 256. Beyond, it is
 * 23,000 / (1 + K 2⁻²⁷), which gives at most 46,000. What is left to 46,340 covers the few other
 * roundings, each of 2⁻²⁴. Squares have to be f32 numbers for this, so a row of huge or tiny values
 * is first moved by a power of two. A row with NaN or infinity becomes zeros, with a NaN scale. */
#pragma once

#include "rows.h"

enum { INT16_PARTS = 1, SHALLOW_DEPTH = 1 << 18 };
#define LARGEST_INT16 32766.0f /* a step below the limit, for the rounding of the multiplier */

/* The largest magnitude of a usual row is 0, or lies from 1 / USUAL_RANGE to USUAL_RANGE. Then the
 * sum of its squares is finite, and squares that underflow are each under 2⁻³⁸ of that sum. */
#define USUAL_RANGE 0x1p44f
#define RANGE_SHIFT 0x1p84f

/* With the ISA's `planar_dot`, a vector of weights holds the first one of each column and then the
 * second ones. Otherwise each lane holds its column's two. */
#if defined(planar_dot)
#define int16_dot planar_dot
#define INT16_EXTRAS .word = planar_word
#elif defined(int16_dot)
#define INT16_EXTRAS
#else
#define int16_dot pair_dot
#define INT16_EXTRAS .takes_register = true
#endif

INLINE vec int16_weights(const char *group, int part UNUSED) { return load(group); }

INLINE void int16_add(dot_sums *sums, int i, vec a, vec w) {
    ivec total = int16_dot(sums->integer[i], (ivec)a, (ivec)w);
    PIN(total);
    sums->integer[i] = total;
}

/* The weights come multiplied already, and only need rounding. */
static ivec int16_store(char *out, const char *in, ptrdiff_t stride, ptrdiff_t count, ivec peak) {
    for (ptrdiff_t i = 0; i < count; i += 2) {
        vec first = load(in + i * stride) + ROUNDER, second = load(in + (i + 1) * stride) + ROUNDER;
#ifndef planar_dot
        zip(first, second, &first, &second);
#endif
        store(out + i * RP_PANEL * 2, (vec)low_halves(first, second));
    }
    return peak;
}

static vec int16_unpack(const char *group, int k) {
#ifdef planar_dot
    uvec raised = load_halves(group + k * 2 * LANES) << 16;
#else
    uvec raised = (uvec)load(group) << (16 - (byte_shift(2 * k) & 16));
#endif
    return to_float((ivec)raised >> 16);
}

/* Two vectors of each row go to two chains of squares, and to its largest magnitudes. */
INLINE void measure_columns(narrowing n, int rows, ptrdiff_t i, bool ragged, vec *even, vec *odd,
                            vec *peaks) {
    EACH(r, rows) {
        vec a = load_columns(n, r, i, ragged), b = load_columns(n, r, i + LANES, ragged);
        even[r] = multiply_add(a, a, even[r]), odd[r] = multiply_add(b, b, odd[r]);
        raise_peaks(rows_from(n, r), 1, i, ragged, peaks + r);
    }
}

/* The sums of the squares and the largest magnitudes, as `across_lanes` lays them out. */
INLINE void measure_rows(narrowing n, int rows, vec *squares, vec *largest) {
    vec even[BUNDLE], odd[BUNDLE], peaks[BUNDLE];
    EACH(r, rows) even[r] = odd[r] = peaks[r] = splat(0);
    ptrdiff_t i = 0;
    for (; i + 2 * LANES <= n.depth; i += 2 * LANES)
        measure_columns(n, rows, i, false, even, odd, peaks);
    if (i < n.depth) measure_columns(n, rows, i, true, even, odd, peaks);
    EACH(r, rows) even[r] += odd[r];
    *squares = across_lanes(true, even, rows), *largest = across_lanes(false, peaks, rows);
}

INLINE void round_columns(narrowing n, int rows, ptrdiff_t i, bool ragged, const vec *multipliers) {
    EACH(r, rows) {
        vec a = multiply_add(load_columns(n, r, i, ragged), multipliers[r], splat(ROUNDER));
        vec b = multiply_add(load_columns(n, r, i + LANES, ragged), multipliers[r], splat(ROUNDER));
        store(n.to + r * n.to_stride + 2 * i, (vec)low_halves(a, b));
    }
}

/* Scales each row until its norm meets the target or its largest value meets LARGEST_INT16. */
INLINE void round_rows(narrowing n, int rows, vec squares, vec largest) {
    const float target = n.depth <= SHALLOW_DEPTH ? 46000 : 23000 / (1 + n.depth * 0x1p-27f);
    /* The floor serves rows of zeros. The root and the quotient are formed side by side. */
    vec reach = (vec)larger((ivec)largest, (ivec)splat(1 / USUAL_RANGE)) * (target / LARGEST_INT16);
    vec square = (vec)larger((ivec)squares, (ivec)(reach * reach));
    if (n.coarse) square = power_of_two_above(square);
    vec norm = square_root(square), scale = norm * (1 / target), multipliers[BUNDLE];
    vec multiplier = n.coarse ? 1 / scale : target / square * norm;
    EACH(r, rows) multipliers[r] = of_row(multiplier, r, rows);
    ptrdiff_t i = 0;
    for (; i + 2 * LANES <= n.depth; i += 2 * LANES) round_columns(n, rows, i, false, multipliers);
    if (i < n.depth) round_columns(n, rows, i, true, multipliers);
    EACH(r, rows) n.terms[r].scale = scale[r];
}

/* Narrows 1 or BUNDLE rows, unless one of them is not usual. */
INLINE bool narrow_usual_rows(narrowing n, int rows) {
    vec squares, largest;
    measure_rows(n, rows, &squares, &largest);
    const ivec bits = (ivec)largest;
    ivec unusual =
        (bits > (ivec)splat(USUAL_RANGE)) | ((bits < (ivec)splat(1 / USUAL_RANGE)) & (bits != 0));
    int32_t any = 0;
    EACH(r, rows) any |= unusual[r];
    if (__builtin_expect(any, 0)) return false;
    round_rows(n, rows, squares, largest);
    return true;
}

/* The moved row is put in the operand's own room, and narrowed in place. */
OUTLINE void narrow_unusual_row(char *to, const char *from, ptrdiff_t depth, rp_row_terms *terms,
                                bool coarse) {
    narrowing n = {to, from, 0, 0, depth, terms, coarse};
    vec squares, largest;
    measure_rows(n, 1, &squares, &largest);
    if (!__builtin_isfinite(largest[0])) {
        memset(to, 0, 2 * rp_round_up(depth, 2));
        terms->scale = __builtin_nanf("");
        return;
    }
    const float factor = largest[0] < 1 ? RANGE_SHIFT : 1 / RANGE_SHIFT;
    for (ptrdiff_t i = 0; i < depth; i += LANES) store(to + 4 * i, load(from + 4 * i) * factor);
    n.from = to;
    measure_rows(n, 1, &squares, &largest);
    round_rows(n, 1, squares, largest);
    terms->scale /= factor;
}

/* Gives the count of rows that it did: whole bundles, up to the first that is not usual. */
OUTLINE ptrdiff_t narrow_int16_bundles(const rp_operand *to, const rp_view *from, ptrdiff_t row) {
    const narrowing n = narrowing_of(to, from);
    const ptrdiff_t first = row, rows = from->rows;
    while (row + BUNDLE <= rows && narrow_usual_rows(rows_from(n, row), BUNDLE)) row += BUNDLE;
    return row - first;
}

static void int16_narrow(const rp_operand *to, const rp_view *from, const rp_format *fixed UNUSED) {
    for (ptrdiff_t row = 0; row < from->rows; row++) {
        if (row + BUNDLE <= from->rows) row += narrow_int16_bundles(to, from, row);
        if (row == from->rows) break;
        const narrowing n = rows_from(narrowing_of(to, from), row);
        if (!narrow_usual_rows(n, 1)) narrow_unusual_row(n.to, n.from, n.depth, n.terms, n.coarse);
    }
}

static inline void int16_narrow_by(const rp_operand *to, const rp_view *from, float scale) {
    const vec multiplier = splat(1 / scale);
    for (ptrdiff_t i = 0; i < from->columns; i += 2 * LANES)
        round_columns(narrowing_of(to, from), 1, i, true, &multiplier);
}

static const dot_code int16_code = {int16_weights,
                                    int16_add,
                                    int16_unpack,
                                    int16_store,
                                    .narrow = int16_narrow,
                                    .narrow_by = int16_narrow_by,
                                    INT16_EXTRAS};
