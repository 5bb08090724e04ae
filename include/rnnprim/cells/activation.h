/* Activations and their derivatives.
 *
 * The logistic and tanh share one exponential: e^x = 2^n 2^f with |f| <= 1/2, and
 * 2^f = (even + odd) / (even - odd), the [3/3] Padé approximant (error 6e-9). Its division merges
 * with the activation's own. */
#pragma once

#include "../isa/vector.h"

#define LOG2_E 1.4426950408889634
#define LN_2 0.6931471805599453

typedef struct {
    vec power; /* 2^(n + shift); infinite at 128 and zero at -127 */
    vec f, even, odd_over_f;
} exponential;

/* The parts of 2^(x * factor). */
INLINE exponential exponential_of(vec x, float factor, int shift) {
    vec rounder = splat(ROUNDER + 127 + shift); /* leaves the biased exponent in the low bits */
    vec rounded = multiply_add(x, splat(factor), rounder);
    vec f = multiply_add(x, splat(factor), rounder - rounded), square = f * f;
    return (exponential){
        .power = (vec)((uvec)rounded << 23),
        .f = f,
        .even = multiply_add(square, splat(12 / LN_2), splat(120 / (LN_2 * LN_2 * LN_2))),
        .odd_over_f = square + splat(60 / (LN_2 * LN_2)),
    };
}

/* 1 / (1 + e^-x). The limits put n at 128 and -127, which gives exactly 0 and 1. */
INLINE vec logistic(vec x) {
    exponential e = exponential_of(at_most(at_least(x, splat(-88.5f)), splat(88)), -LOG2_E, 0);
    vec above = multiply_add(e.f, e.odd_over_f, e.even);
    vec below = multiply_add(-e.f, e.odd_over_f, e.even);
    return below / multiply_add(e.power, above, below);
}

/* (e^2x - 1) / (e^2x + 1) = (s + odd) / (s + even), with s = (2^n - 1) (even + odd) / 2.
 * Near zero s is exactly 0, so nothing cancels. */
INLINE vec hyperbolic_tangent(vec x) {
    uvec sign = (uvec)x & 0x80000000;
    exponential e = exponential_of(at_most((vec)((uvec)x ^ sign), splat(20)), 2 * LOG2_E, -1);
    vec odd = e.f * e.odd_over_f, above = e.even + odd, half = e.power - 0.5f;
    return (vec)((uvec)(multiply_add(half, above, odd) / multiply_add(half, above, e.even)) | sign);
}

INLINE vec activate(rp_activation a, vec z) {
    switch (a.function) {
    case RP_LOGISTIC: return logistic(z);
    case RP_TANH: return hyperbolic_tangent(z);
    case RP_RELU: /* a slope of 0 times an infinite z would be NaN */
        return a.slope == 0 ? at_least(z, splat(0)) : choose(z > splat(0), z, z * a.slope);
    case RP_HARD_SIGMOID:
        return at_most(at_least(multiply_add(z, splat(a.slope), splat(0.5f)), splat(0)), splat(1));
    default: return z * a.slope;
    }
}

/* Training keeps one value for each gate. It is the output where that is costly and tells the
 * derivative, else the input: the output of relu with a negative slope does not tell its side. */
INLINE bool keeps_output(rp_activation a) {
    return a.function == RP_LOGISTIC || a.function == RP_TANH;
}

INLINE vec kept(rp_activation a, vec z, vec y) { return keeps_output(a) ? y : z; }

INLINE vec output_from(rp_activation a, vec kept) {
    return keeps_output(a) ? kept : activate(a, kept);
}

INLINE vec derivative_from(rp_activation a, vec kept) {
    vec y = output_from(a, kept);
    switch (a.function) {
    case RP_LOGISTIC: return multiply_add(-y, y, y);
    case RP_TANH: return multiply_add(-y, y, splat(1));
    case RP_RELU: return choose(kept <= splat(0), splat(a.slope), splat(1));
    case RP_HARD_SIGMOID: return choose((y > splat(0)) & (y < splat(1)), splat(a.slope), splat(0));
    default: return splat(a.slope);
    }
}
