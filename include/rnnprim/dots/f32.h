/* f32: a group is one weight, and meets one f32 word. */
#pragma once

#include "dot.h"

enum { F32_PARTS = 1 };

INLINE vec f32_weights(const char *group, int part UNUSED) { return load(group); }
INLINE void f32_add(dot_sums *s, int i, vec a, vec w) {
    s->real[i] = multiply_add(a, w, s->real[i]);
}

static ivec f32_store(char *out, const char *in, ptrdiff_t stride, ptrdiff_t count, ivec peak) {
    for (ptrdiff_t i = 0; i < count; i++) store(out + i * RP_PANEL * 4, load(in + i * stride));
    return peak;
}

static const dot_code f32_code = {f32_weights, f32_add, f32_weights, .store = f32_store};
