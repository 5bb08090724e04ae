/* int8: a group is four weights in a lane. With the ISA's `quad_dot` the word is four bytes too,
 * each raised by QUAD_SHIFT. Without it, see below. Sums are exact either way. */
#pragma once

#include "../convert/quads.h"
#include "rows.h"

/* The bytes of a lane are "low" or "high" by their place in its two int16. The encoding raises the
 * operand's low bytes, its high bytes and the weights' low bytes by constants, and what that adds
 * to a sum, the excess, is known for each row and each column alone.
 *
 * Without `quad_dot`, an int16 of weights is w = 256 high + low, with low in 0..255, and
 *
 *     a_low low + a_high high  =  a_low w + (a_high - 256 a_low) (w >> 8),
 *
 * so a single shift widens the weights. With a_low in -127..128 and a_high in 0..255, the second
 * factor just fits an int16. */
#ifdef quad_dot
enum { INT8_PARTS = 1, LOW_SHIFT = QUAD_SHIFT, HIGH_SHIFT = QUAD_SHIFT, WEIGHT_SHIFT = 0 };
#define int8_dot quad_dot
#else
enum { INT8_PARTS = 2, LOW_SHIFT = 1, HIGH_SHIFT = 128, WEIGHT_SHIFT = 128 };
#define int8_dot pair_dot
#endif

INLINE vec int8_weights(const char *group, int part) {
    return part ? (vec)high_bytes((ivec)load(group)) : load(group);
}

INLINE void int8_add(dot_sums *sums, int i, vec a, vec w) {
    ivec total = int8_dot(sums->integer[i], (ivec)a, (ivec)w);
    PIN(total);
    sums->integer[i] = total;
}

/* Signed bytes to stored weights, and back. */
INLINE ivec encode_weights(ivec quads) { return quads ^ (WEIGHT_SHIFT * 0x00010001); }

/* Stores the operand's words for a vector of signed bytes: INT8_PARTS vectors. */
INLINE void store_int8_operand(char *p, ivec quads) {
#ifdef quad_dot
    store(p, (vec)((uvec)quads ^ (QUAD_SHIFT * 0x01010101u)));
#else
    pairs low = low_bytes(quads) + LOW_SHIFT, high = high_bytes(quads) + HIGH_SHIFT;
    vec first, second;
    zip((vec)low, (vec)(high - low * 256), &first, &second);
    store(p, first);
    store(p + sizeof(vec), second);
#endif
}

/* The first `count` bytes of v in memory, and zero in the others. */
INLINE ivec first_bytes(uvec v, ptrdiff_t count) {
    static const int64_t window[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    return (ivec)v & (ivec)load((const char *)window + 64 - count);
}

/* What the weights' shift adds to the sums of a row, from the sum of its low bytes. */
INLINE int32_t row_excess(int32_t low_sum, size_t depth) {
    return WEIGHT_SHIFT * (low_sum + LOW_SHIFT * 2 * (int32_t)((depth + 3) / 4));
}

/* Turns a row of bytes into the ISA's words, from the end, so that `from` may be `row`. Bytes
 * beyond the last whole vector are in `row` already. `flip` is 0x80 in each byte if they are
 * unsigned, which lowers them by 128. */
INLINE void encode_row(char *row, const char *from, size_t depth, uint32_t flip,
                       rp_row_terms *terms) {
    const ptrdiff_t size = sizeof(vec), whole = depth / size * size;
    ivec low = {0}, high = {0};
    for (ptrdiff_t i = (depth + size - 1) / size * size - size; i >= 0; i -= size) {
        ivec quads = i < whole ? (ivec)((uvec)load(from + i) ^ flip)
                               : first_bytes((uvec)load(row + i) ^ flip, depth - i);
        low = add_pairs(low, low_bytes(quads));
        high = add_pairs(high, high_bytes(quads));
        store_int8_operand(row + i * INT8_PARTS, quads);
    }
    int32_t low_sum;
    sum_lanes(low + high, low, &terms->sum, &low_sum);
    terms->excess = row_excess(low_sum, depth);
}

/* For a matrix of u8 or s8, with any strides. u8 is stored as s8, 128 lower. */
static void encode(const rp_operand *operand, const rp_view *from) {
    const rp_operand to = *operand;
    rp_view in = *from,
            out = {(char *)to.rows.data, in.rows, in.columns, to.rows.stride * 4, 1, in.format};
    const ptrdiff_t ragged = in.columns % sizeof(vec), whole = in.columns - ragged;
    const uint32_t flip = in.format.type == RP_U8 ? 0x80808080 : 0;
    if (!has_dense_rows(&in)) {
        convert(&out, from);
        in = out;
    } else if (ragged) { /* in a pass of their own: a wide load waits for narrow stores to retire */
        for (ptrdiff_t i = 0; i < in.rows; i++)
            memcpy(element(&out, i, whole), element(&in, i, whole), ragged);
    }
    for (ptrdiff_t i = 0; i < in.rows; i++) {
        to.terms[i] = (rp_row_terms){.scale = 1};
        encode_row(element(&out, i, 0), element(&in, i, 0), in.columns, flip, &to.terms[i]);
    }
}

/* Quantizes four vectors of a row and stores their words. Gives the signed bytes. */
INLINE ivec quantize_columns(narrowing n, ptrdiff_t i, bool ragged, vec multiplier,
                             const rp_format *fixed) {
    vec q[4];
    EACH(k, 4) {
        vec v = load_columns(n, 0, i + k * LANES, ragged);
        q[k] = fixed ? (vec)quantize(v, fixed->type, multiplier, splat(fixed->shift))
                     : multiply_add(v, multiplier, splat(ROUNDER));
    }
    uvec bytes = low_quarters(q);
    if (fixed) bytes ^= fixed->type == RP_U8 ? 0x80808080 : 0;
    const ivec quads = fixed && ragged ? first_bytes(bytes, n.depth - i) : (ivec)bytes;
    store_int8_operand(n.to + i * INT8_PARTS, quads);
    return quads;
}

/* One pass from f32 to the ISA's words. Gives the row's excess, which takes no work where the ISA
 * has a dot product. */
INLINE int32_t quantize_row(narrowing n, vec multiplier, const rp_format *fixed) {
    ivec low = {0};
    ptrdiff_t i = 0;
    for (; i + 4 * LANES <= n.depth; i += 4 * LANES)
        low = add_pairs(low, low_bytes(quantize_columns(n, i, false, multiplier, fixed)));
    if (i < n.depth)
        low = add_pairs(low, low_bytes(quantize_columns(n, i, true, multiplier, fixed)));
    int32_t low_sum;
    sum_lanes(low, low, &low_sum, &low_sum);
    return row_excess(low_sum, n.depth);
}

/* Each row's largest magnitude becomes 127 or, if it is `coarse`, the power of two above that does.
 * A NaN reaches the result through the scale. */
INLINE void narrow_int8_rows(narrowing n, int rows) {
    vec peaks[BUNDLE];
    EACH(r, rows) peaks[r] = splat(0x1p-100f); /* the floor keeps the reciprocal finite */
    ptrdiff_t i = 0;
    for (; i + 2 * LANES <= n.depth; i += 2 * LANES) raise_peaks(n, rows, i, false, peaks);
    if (i < n.depth) raise_peaks(n, rows, i, true, peaks);
    vec largest = across_lanes(false, peaks, rows);
    if (n.coarse) largest = choose(largest < 0x1p126f, power_of_two_above(largest), largest);
    const vec scale = largest * (1.0f / 127), multiplier = n.coarse ? 1 / scale : 127 / largest;
    EACH(r, rows) {
        int32_t excess = quantize_row(rows_from(n, r), of_row(multiplier, r, rows), NULL);
        n.terms[r] = (rp_row_terms){.scale = scale[r], .excess = excess};
    }
}

OUTLINE void narrow_int8_bundles(const rp_operand *to, const rp_view *from) {
    const narrowing n = narrowing_of(to, from);
    for (ptrdiff_t row = 0; row + BUNDLE <= from->rows; row += BUNDLE)
        narrow_int8_rows(rows_from(n, row), BUNDLE);
}

/* Four vectors of a row, as signed bytes that `shift` has moved by the row's zero point. */
INLINE void shift_columns(narrowing n, ptrdiff_t i, bool ragged, vec multiplier, vec shift,
                          ivec *low, ivec *high) {
    vec q[4];
    EACH(k, 4) q[k] = multiply_add(load_columns(n, 0, i + k * LANES, ragged), multiplier, shift);
    const ivec quads = ragged ? first_bytes(low_quarters(q), n.depth - i) : (ivec)low_quarters(q);
    store_int8_operand(n.to + i * INT8_PARTS, quads);
    *low = add_pairs(*low, low_bytes(quads)), *high = add_pairs(*high, high_bytes(quads));
}

/* Positive floats are ordered as their bits are, with NaN on top, and negative ones lie below. */
INLINE void widen_ranges(narrowing n, int rows, ptrdiff_t i, bool ragged, vec *above, vec *below) {
    EACH(r, rows) {
        const ivec bits = (ivec)load_columns(n, r, i, ragged);
        above[r] = (vec)larger((ivec)above[r], bits);
        below[r] = (vec)larger((ivec)below[r], bits ^ INT32_MIN);
    }
}

/* Each row's range, with 0 in it, becomes 254 steps, and 0 is one of them. */
INLINE void narrow_rows_with_zeros(narrowing n, int rows) {
    vec above[BUNDLE], below[BUNDLE];
    EACH(r, rows) above[r] = splat(0x1p-100f), below[r] = splat(0);
    ptrdiff_t i = 0;
    for (; i + LANES <= n.depth; i += LANES) widen_ranges(n, rows, i, false, above, below);
    if (i < n.depth) widen_ranges(n, rows, i, true, above, below);
    const vec under = across_lanes(false, below, rows);
    const vec half = 0.5f * across_lanes(false, above, rows) + 0.5f * under,
              multiplier = 127 / half;
    const vec shift = multiply_add(under, multiplier, splat(ROUNDER - 128));
    EACH(r, rows) {
        const narrowing row = rows_from(n, r);
        const vec own = of_row(multiplier, r, rows), own_shift = of_row(shift, r, rows);
        ivec low = {0}, high = {0};
        for (i = 0; i + 4 * LANES <= n.depth; i += 4 * LANES)
            shift_columns(row, i, false, own, own_shift, &low, &high);
        if (i < n.depth) shift_columns(row, i, true, own, own_shift, &low, &high);
        int32_t sum, low_sum;
        sum_lanes(low + high, low, &sum, &low_sum);
        n.terms[r] = (rp_row_terms){.scale = half[r] * (1.0f / 127),
                                    .zero = (int8_t)((ivec)shift)[r],
                                    .sum = sum,
                                    .excess = row_excess(low_sum, n.depth)};
    }
}

OUTLINE void narrow_with_zeros(const rp_operand *to, const rp_view *from) {
    const narrowing n = narrowing_of(to, from);
    ptrdiff_t row = 0;
    for (; row + BUNDLE <= from->rows; row += BUNDLE)
        narrow_rows_with_zeros(rows_from(n, row), BUNDLE);
    for (; row < from->rows; row++) narrow_rows_with_zeros(rows_from(n, row), 1);
}

OUTLINE void narrow_to_fixed_format(const rp_operand *to, const rp_view *from, rp_format f) {
    rp_row_terms terms = {.scale = 1 / f.multiplier,
                          .offset = (f.type == RP_U8 ? 128 : 0) - f.shift};
    for (ptrdiff_t row = 0; row < from->rows; row++) {
        const narrowing n = rows_from(narrowing_of(to, from), row);
        terms.excess = quantize_row(n, splat(f.multiplier), &f);
        *n.terms = terms;
    }
}

static void int8_narrow(const rp_operand *to, const rp_view *from, const rp_format *fixed) {
    if (fixed) {
        narrow_to_fixed_format(to, from, *fixed);
        return;
    }
    if (to->has_zeros) {
        narrow_with_zeros(to, from);
        return;
    }
    if (from->rows >= BUNDLE) narrow_int8_bundles(to, from);
    for (ptrdiff_t row = from->rows & -BUNDLE; row < from->rows; row++)
        narrow_int8_rows(rows_from(narrowing_of(to, from), row), 1);
}

static inline void int8_narrow_by(const rp_operand *to, const rp_view *from, float scale) {
    for (ptrdiff_t i = 0; i < from->columns; i += 4 * LANES)
        quantize_columns(narrowing_of(to, from), i, true, splat(1 / scale), NULL);
}

/* A place in a packed matrix. */
typedef struct {
    rp_matrix matrix;
    ptrdiff_t row, column;
} corner;

/* Stores one vector of columns of int8 groups, and adds them to the columns' sums. */
INLINE void store_quads(const void *target, ptrdiff_t row, ptrdiff_t depth, ptrdiff_t column,
                        const ivec *quads) {
    const corner *at = target;
    row += at->row, column += at->column;
    char *out = rp_group_at(&at->matrix, row, column);
    UNROLL_QUADS
    for (ptrdiff_t g = 0; 4 * g < depth; g++)
        store(out + g * RP_PANEL * 4, (vec)encode_weights(quads[g]));
    ivec low, high;
    sum_quads(quads, depth, &low, &high);
    add_to_sums(at->matrix.column_sums + column, row, low + high);
    add_to_sums(at->matrix.excess + column, row, low * LOW_SHIFT + high * HIGH_SHIFT);
}

static ivec int8_pack(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, const rp_view *from,
                      const float *multipliers) {
    corner at = {*to, row, column};
    at.matrix.precision = RP_DOT_INT8, at.matrix.group_stride = 4 * RP_PANEL; /* as constants */
    return each_piece(store_quads, &at, *from, rp_round_up(from->columns, GRANULE), LANES,
                      multipliers ? multipliers + column : NULL);
}

static vec int8_unpack(const char *group, int k) {
    uvec bytes = (uvec)encode_weights((ivec)load(group)) >> byte_shift(k);
    return dequantize(bytes, (rp_format){RP_S8, 1, 0});
}

static const dot_code int8_code = {int8_weights,          int8_add,
                                   int8_unpack,           .pack = int8_pack,
                                   .narrow = int8_narrow, .narrow_by = int8_narrow_by};
