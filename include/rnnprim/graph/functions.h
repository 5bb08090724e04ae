/* The functions of a vector program that the cells do not have. Errors are in units of the last
 * place of the result, from float64. */
#pragma once

#include "../cells/activation.h"

INLINE vec absolute(vec x) { return (vec)((uvec)x & 0x7fffffff); }
INLINE vec with_sign_of(vec size, vec x) { return (vec)((uvec)size | ((uvec)x & 0x80000000)); }
INLINE vec one_where(ivec mask) { return (vec)(mask & (ivec)splat(1)); }

/* NaN in either gives NaN. */
INLINE vec maximum(vec a, vec b) { return choose(b == b, at_least(a, b), b); }
INLINE vec minimum(vec a, vec b) { return choose(b == b, at_most(a, b), b); }

/* Ties go to even. From 2^23 on, every float is an integer. */
INLINE vec nearest_integer(vec x) {
    vec size = absolute(x);
    return choose(size < 0x1p23f, with_sign_of(size + 0x1p23f - 0x1p23f, x), x);
}

INLINE vec integer_below(vec x) {
    vec nearest = nearest_integer(x);
    return nearest - one_where(nearest > x);
}

/* ln 2 as a sum, whose first part has so few bits that a product with an exponent is exact. */
#define LN_2_HIGH 0x1.62ep-1f
#define LN_2_LOW ((float)(LN_2 - LN_2_HIGH))

/* e^x = 2^n e^r with |r| <= ln 2 / 2, and e^r by its series to the seventh power; 2 units. The
 * series is doubled and the power halved, so that n = 128 can still give a finite result. Results
 * under 2e-38 are 0. With `less_one` it gives e^x - 1, in which nothing cancels; 3 units. */
INLINE vec natural_exponential(vec x, bool less_one) {
    x = at_most(at_least(x, splat(-87.5f)), splat(89.0f)); /* n stays from -126 to 128 */
    vec rounder = splat(ROUNDER + 126), rounded = multiply_add(x, splat(LOG2_E), rounder);
    vec minus_n = rounder - rounded, half_power = (vec)((uvec)rounded << 23);
    vec r = multiply_add(minus_n, splat(LN_2_LOW), multiply_add(minus_n, splat(LN_2_HIGH), x));
#define PAIR(factorial, next) multiply_add(r, splat(2.0f / next), splat(2.0f / factorial))
    vec square = r * r, tail = multiply_add(PAIR(720, 5040), square, PAIR(24, 120));
    vec head = less_one ? r + r : PAIR(1, 1);
    vec series = multiply_add(multiply_add(tail, square, PAIR(2, 6)), square, head);
#undef PAIR
    if (!less_one) return series * half_power;
    vec rest = half_power - 0.5f;
    return multiply_add(series, half_power, rest) + rest;
}

/* x = 2^n m with m from √½ to √2, and ln m = 2 atanh s with s = (m - 1) / (m + 1); 3 units. */
INLINE vec natural_logarithm(vec x) {
    ivec exponent = ((ivec)x - (ivec)splat(0.70710678f)) >> 23;
    vec m = (vec)((uvec)x - ((uvec)exponent << 23)), n = to_float(exponent);
    vec s = (m - 1) / (m + 1), square = s * s, series = splat(2.0f / 9);
    UNROLL
    for (int power = 7; power > 0; power -= 2)
        series = multiply_add(series, square, splat(2.0f / power));
    vec result = multiply_add(n, splat(LN_2_HIGH), multiply_add(s, series, n * LN_2_LOW));
    vec special = choose(x < 0, splat(__builtin_nanf("")), splat(-__builtin_inff()));
    return choose(x < 0x1p-126f, special, choose(x < __builtin_inff(), result, x));
}

/* Near zero by its series, and from 1/2 on by formula 7.1.26 of Abramowitz and Stegun. The
 * relative error is under 1e-6. */
INLINE vec error_function(vec x) {
    static const float near[] = {1.0f / 216, -1.0f / 42, 1.0f / 10, -1.0f / 3, 1};
    static const float far[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    vec size = absolute(x), square = x * x, t = 1 / multiply_add(size, splat(0.3275911f), splat(1));
    vec series = splat(-1.0f / 1320), tail = splat(1.061405429f);
    UNROLL
    for (int i = 0; i < 5; i++) {
        series = multiply_add(series, square, splat(near[i]));
        tail = multiply_add(tail, t, splat(far[i]));
    }
    vec outer = with_sign_of(1 - tail * natural_exponential(-square, false), x);
    return choose(size < 0.5f, x * 1.1283791671f * series, outer);
}
