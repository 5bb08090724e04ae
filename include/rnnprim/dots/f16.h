/* f16: a group is one weight, which is widened as it is loaded, and meets one f32 word. */
#pragma once

#include "f32.h"

enum { F16_PARTS = 1 };

INLINE vec f16_weights(const char *group, int part UNUSED) { return load_f16(group); }

static ivec f16_store(char *out, const char *in, ptrdiff_t stride, ptrdiff_t count, ivec peak) {
    for (ptrdiff_t i = 0; i < count; i++) {
        peak = larger(peak, magnitude(load(in + i * stride)));
        store_f16(out + i * RP_PANEL * 2, load(in + i * stride));
    }
    return peak;
}

static const dot_code f16_code = {f16_weights, f32_add, f16_weights, .store = f16_store};
