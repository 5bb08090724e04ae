/* Makes the left operand of a bf16 or int8 product from f32 rows.
 *
 * A row of the operand has room for its depth in f32, rounded up to whole panels, and for two
 * panels at least. It may be the source row itself. */
#pragma once

#include "../convert/convert.h"
#include "dot.h"

static void narrow_bf16(char *to, const float *from, ptrdiff_t depth) {
    for (ptrdiff_t i = 0; i < depth; i += LANES) {
        vec rounded = round_to_bf16(first_lanes(load(from + i), depth - i));
        if (BF16_PARTS == 1)
            store_halves(to + 2 * i, (uvec)rounded >> 16);
        else
            store(to + 4 * i, rounded);
    }
}

/* The first `count` bytes of v in memory, and zero in the others. */
INLINE ivec first_bytes(uvec v, ptrdiff_t count) {
    static const int64_t window[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    return (ivec)v & (ivec)load((const char *)window + 64 - count);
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
    terms->excess = WEIGHT_SHIFT * (low_sum + LOW_SHIFT * 2 * (int32_t)((depth + 3) / 4));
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

/* Magnitudes order like their bits, and NaN comes after them all. */
static float largest_magnitude(const float *values, ptrdiff_t count) {
    ivec lanes = (ivec)splat(0x1p-100f); /* the floor keeps the reciprocal finite */
    ptrdiff_t i = 0;
    for (; i + LANES <= count; i += LANES)
        lanes = larger(lanes, (ivec)load(values + i) & 0x7fffffff);
    if (i < count)
        lanes = larger(lanes, (ivec)first_lanes(load(values + i), count - i) & 0x7fffffff);
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec low, high;
        zip((vec)lanes, (vec)lanes, &low, &high);
        lanes = larger((ivec)low, (ivec)high);
    }
    return ((vec)lanes)[0];
}

/* The row's largest magnitude becomes 127. A NaN reaches the result through the scale. */
static void narrow_dynamic(char *to, const float *from, ptrdiff_t depth, rp_row_terms *terms) {
    float largest = largest_magnitude(from, depth), multiplier = 127 / largest;
    for (ptrdiff_t i = 0; i < depth; i += LANES)
        store_bytes(to + i, (uvec)multiply_add(load(from + i), splat(multiplier), splat(ROUNDER)));
    *terms = (rp_row_terms){.scale = largest * (1.0f / 127)};
    encode_row(to, to, depth, 0, terms);
}

static void narrow_static(char *to, const float *from, ptrdiff_t depth, rp_row_terms *terms,
                          rp_format f) {
    for (ptrdiff_t i = 0; i < depth; i += LANES)
        store_bytes(to + i, quantize(load(from + i), f.type, splat(f.multiplier), splat(f.shift)));
    bool is_unsigned = f.type == RP_U8;
    *terms = (rp_row_terms){.scale = 1 / f.multiplier, .offset = 128 * is_unsigned - f.shift};
    encode_row(to, to, depth, is_unsigned ? 0x80808080 : 0, terms);
}

/* `from` has padded f32 rows. `fixed` is the format of static int8, or NULL. */
static void narrow(const rp_operand *to, const rp_view *from, rp_precision precision,
                   const rp_format *fixed) {
    for (ptrdiff_t row = 0; row < from->rows; row++) {
        char *out = (char *)rp_offset(to->rows, row, 0).data;
        const float *in = (const float *)element(from, row, 0);
        if (precision == RP_DOT_BF16)
            narrow_bf16(out, in, from->columns);
        else if (fixed)
            narrow_static(out, in, from->columns, &to->terms[row], *fixed);
        else
            narrow_dynamic(out, in, from->columns, &to->terms[row]);
    }
}
