/* bf16: a group is two weights in a lane, the first in the low half. With the ISA's `bf16_dot` the
 * word is such a pair too; without it each half is widened and meets a rounded f32 word. */
#pragma once

#include "dot.h"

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

INLINE void bf16_add(dot_sums *s, int i, vec a, vec w) { s->real[i] = bf16_dot(s->real[i], a, w); }

static ivec bf16_store(char *out, const char *in, ptrdiff_t stride, ptrdiff_t count, ivec peak) {
    for (ptrdiff_t i = 0; i < count; i += 2) {
        vec first = load(in + i * stride), second = load(in + (i + 1) * stride);
        peak = larger(peak, larger(magnitude(first), magnitude(second)));
        uvec pair = (uvec)round_to_bf16(first) >> 16 | (uvec)round_to_bf16(second);
        store(out + i * RP_PANEL * 2, (vec)pair);
    }
    return peak;
}

static void bf16_narrow(char *to, const float *from, ptrdiff_t depth, rp_row_terms *terms UNUSED,
                        const rp_format *fixed UNUSED) {
    for (ptrdiff_t i = 0; i < depth; i += LANES) {
        vec rounded = round_to_bf16(first_lanes(load(from + i), depth - i));
        if (BF16_PARTS == 1)
            store_halves(to + 2 * i, (uvec)rounded >> 16);
        else
            store(to + 4 * i, rounded);
    }
}

static const dot_code bf16_code = {bf16_weights, bf16_add, bf16_unpack, bf16_store,
                                   .narrow = bf16_narrow};
