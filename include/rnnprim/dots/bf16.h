/* bf16: a group is two weights in a lane, the first in the low half. With the ISA's `bf16_dot` the
 * word is such a pair too; without it each half is widened and meets a rounded f32 word. */
#pragma once

#include "rows.h"

#ifdef bf16_dot
enum { BF16_PARTS = 1 };
#else
enum { BF16_PARTS = 2 };
#define bf16_dot add_product
#endif

INLINE vec bf16_unpack(const char *group, int k) {
    return (vec)(k ? (uvec)load(group) & 0xffff0000 : (uvec)load(group) << 16);
}

INLINE vec bf16_weights(const char *group, int part) {
    return BF16_PARTS == 1 ? load(group) : bf16_unpack(group, part);
}

INLINE void bf16_add(dot_sums *sums, int i, vec a, vec w) {
    vec total = bf16_dot(sums->real[i], a, w);
    PIN(total);
    sums->real[i] = total;
}

static ivec bf16_store(char *out, const char *in, ptrdiff_t stride, ptrdiff_t count, ivec peak) {
    for (ptrdiff_t i = 0; i < count; i += 2) {
        vec first = load(in + i * stride), second = load(in + (i + 1) * stride);
        peak = larger(peak, larger(magnitude(first), magnitude(second)));
        uvec pair = (uvec)round_to_bf16(first) >> 16 | (uvec)round_to_bf16(second);
        store(out + i * RP_PANEL * 2, (vec)pair);
    }
    return peak;
}

/* The ISA's `round_to_bf16_pairs` flushes subnormals, as its dot product does anyway. */
#ifndef round_to_bf16_pairs
INLINE pairs round_to_bf16_pairs(vec a, vec b) {
    return low_halves((vec)((uvec)round_to_bf16(a) >> 16), (vec)((uvec)round_to_bf16(b) >> 16));
}
#endif

INLINE void narrow_bf16_columns(narrowing n, ptrdiff_t i, bool ragged) {
    vec a = load_columns(n, 0, i, ragged), b = load_columns(n, 0, i + LANES, ragged);
    if (BF16_PARTS == 1) {
        store(n.to + 2 * i, (vec)round_to_bf16_pairs(a, b));
    } else {
        store(n.to + 4 * i, round_to_bf16(a));
        if (!ragged || i + LANES < n.depth) store(n.to + 4 * (i + LANES), round_to_bf16(b));
    }
}

static void bf16_narrow(const rp_operand *to, const rp_view *from, const rp_format *fixed UNUSED) {
    narrowing n = narrowing_of(to, from);
    for (ptrdiff_t left = from->rows; left > 0; left--) {
        ptrdiff_t i = 0;
        for (; i + 2 * LANES <= n.depth; i += 2 * LANES) narrow_bf16_columns(n, i, false);
        if (i < n.depth) narrow_bf16_columns(n, i, true);
        n.to += n.to_stride, n.from += n.from_stride;
    }
}

static const dot_code bf16_code = {bf16_weights, bf16_add, bf16_unpack, bf16_store,
                                   .narrow = bf16_narrow};
