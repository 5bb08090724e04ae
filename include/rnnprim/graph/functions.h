/* The functions of a vector program that the cells do not have. Errors are in units of the last
 * place of the result, from float64. */
#pragma once

#include "../cells/activation.h"

typedef double doubles __attribute__((vector_size(2 * sizeof(vec))));

INLINE vec absolute(vec x) { return (vec)((uvec)x & 0x7fffffff); }
INLINE vec with_sign_of(vec size, vec x) { return (vec)((uvec)size | ((uvec)x & 0x80000000)); }
INLINE vec one_where(ivec mask) { return (vec)(mask & (ivec)splat(1)); }
INLINE vec true_where(ivec mask) { return (vec)((uvec)mask >> 31); }

/* NaN in either gives NaN. */
INLINE vec maximum(vec a, vec b) { return (vec)((ivec)at_least(a, b) | (b != b)); }
INLINE vec minimum(vec a, vec b) { return (vec)((ivec)at_most(a, b) | (b != b)); }

/* Ties go to even. From 2^23 on, every float is an integer. */
INLINE vec nearest_integer(vec x) {
    vec size = absolute(x);
    return choose(size < 0x1p23f, with_sign_of(size + 0x1p23f - 0x1p23f, x), x);
}

INLINE vec integer_below(vec x) {
    vec nearest = nearest_integer(x);
    return nearest - one_where(nearest > x);
}

/* Rounded towards zero. What int32 cannot hold gives its lowest value on every ISA. */
INLINE ivec to_integer(vec x) {
    const ivec fits = absolute(x) < 0x1p31f;
    return __builtin_convertvector(choose(fits, x, splat(-0x1p31f)), ivec);
}

/* A register holds a float16 in the low half of a word. */
INLINE vec from_half(vec words) {
    uint16_t packed[LANES];
    store_halves(packed, (uvec)words & 0xffff);
    return load_f16(packed);
}

INLINE vec to_half(vec x) {
    uint16_t packed[LANES];
    store_f16(packed, x);
    return (vec)load_halves(packed);
}

/* C's fmod, which is exact. So is x - n y in doubles, while the quotient n has 28 bits at most. */
INLINE vec float_remainder(vec x, vec y) {
    const ivec is_near = (absolute(x) * 0x1p-28f < absolute(y)) & (absolute(y) < __builtin_inff());
    const doubles a = __builtin_convertvector(choose(is_near, x, splat(0)), doubles);
    const doubles b = __builtin_convertvector(choose(is_near, y, splat(1)), doubles);
    const doubles n = __builtin_convertvector(__builtin_convertvector(a / b, ivec), doubles);
    vec rest = with_sign_of(absolute(__builtin_convertvector(a - n * b, vec)), x);
    for (int i = 0; i < LANES; i++)
        if (!is_near[i]) rest[i] = __builtin_fmodf(x[i], y[i]);
    return rest;
}

/* ln 2 as a sum, whose first part has so few bits that a product with an exponent is exact. */
#define LN_2_HIGH 0x1.62ep-1f
#define LN_2_LOW ((float)(LN_2 - LN_2_HIGH))

/* e^x = 2^n e^r with |r| <= ln 2 / 2, and e^r by its series to the seventh power; 2 units. 2^n is
 * two factors, so that results from the least subnormal to the greatest float are reached. With
 * `less_one` it gives e^x - 1, in which nothing cancels; 3 units. */
INLINE vec natural_exponential(vec x, bool less_one) {
    const ivec vanishes = x < -104.0f; /* as a mask does; an underflow is slow on some CPUs */
    x = at_most(at_least(x, splat(less_one ? -87.5f : -104.0f)), splat(89.0f));
    vec rounder = splat(ROUNDER + (less_one ? 126 : 254));
    vec rounded = multiply_add(x, splat(LOG2_E), rounder), minus_n = rounder - rounded;
    vec r = multiply_add(minus_n, splat(LN_2_LOW), multiply_add(minus_n, splat(LN_2_HIGH), x));
    const float twice = less_one ? 2 : 1; /* and the power is halved, since n may be 128 */
#define PAIR(factorial, next) multiply_add(r, splat(twice / next), splat(twice / factorial))
    vec square = r * r, tail = multiply_add(PAIR(720, 5040), square, PAIR(24, 120));
    vec head = less_one ? r + r : PAIR(1, 1);
    vec series = multiply_add(multiply_add(tail, square, PAIR(2, 6)), square, head);
#undef PAIR
    if (less_one) {
        vec half_power = (vec)((uvec)rounded << 23), rest = half_power - 0.5f;
        return multiply_add(series, half_power, rest) + rest;
    }
    const uvec first = (uvec)rounded >> 1 << 23, second = ((uvec)rounded << 23) - first;
    return series * (vec)first * (vec)(second & (uvec)~vanishes);
}

/* x = 2^n m with m from √½ to √2, and ln m = 2 atanh s with s = (m - 1) / (m + 1); 3 units. */
INLINE vec natural_logarithm(vec x) {
    const ivec is_tiny = x < 0x1p-126f;
    const vec normal = choose(is_tiny, x * 0x1p24f, x);
    ivec exponent = ((ivec)normal - (ivec)splat(0.70710678f)) >> 23;
    vec m = (vec)((uvec)normal - ((uvec)exponent << 23)), n = to_float(exponent - (is_tiny & 24));
    vec s = (m - 1) / (m + 1), square = s * s, series = splat(2.0f / 9);
    UNROLL
    for (int power = 7; power > 0; power -= 2)
        series = multiply_add(series, square, splat(2.0f / power));
    vec result = multiply_add(n, splat(LN_2_HIGH), multiply_add(s, series, n * LN_2_LOW));
    vec special = choose(x < 0, splat(__builtin_nanf("")), splat(-__builtin_inff()));
    return choose(x <= 0, special, choose(x < __builtin_inff(), result, x));
}

/* |x|^y = 2^(y log2 |x|), by the series above but in float64, since the exponential magnifies the
 * logarithm's error up to 100 times. Under 0.51 units, so a power that a float can hold is exact.
 */
INLINE vec power_of_size(vec size, vec y) {
#define WIDE(v) __builtin_convertvector(v, doubles)
    const ivec is_tiny = size < 0x1p-126f;
    const vec normal = choose(is_tiny, size * 0x1p24f, size);
    const ivec exponent = ((ivec)normal - (ivec)splat(0.70710678f)) >> 23;
    const doubles m = WIDE((vec)((uvec)normal - ((uvec)exponent << 23)));
    const doubles s = (m - 1) / (m + 1), square = s * s;
    doubles series = {0};
    UNROLL
    for (int power = 15; power > 0; power -= 2) series = series * square + 2 * LOG2_E / power;
    vec whole = to_float(exponent - (is_tiny & 24));
    whole =
        choose(size == 0, splat(-__builtin_inff()), choose(size < __builtin_inff(), whole, size));
    const doubles t = WIDE(y) * (WIDE(whole) + s * series);
    const vec near = __builtin_convertvector(t, vec);
    const vec rounded = at_most(at_least(near, splat(-200)), splat(200)) + ROUNDER;
    const doubles r = (t - WIDE(rounded - ROUNDER)) * LN_2;
    doubles sum = {0};
    UNROLL
    for (int power = 10, factorial = 3628800; power >= 0; factorial /= power + !power, power--)
        sum = sum * r + 1.0 / factorial;
    const ivec n = (ivec)rounded - (ivec)splat(ROUNDER), half = n >> 1;
    sum = sum * WIDE((vec)((uvec)(half + 127) << 23)) * WIDE((vec)((uvec)(n - half + 127) << 23));
#undef WIDE
    const vec beyond = choose(near < 0, splat(0), near + __builtin_inff());
    return choose(absolute(near) < 200, __builtin_convertvector(sum, vec), beyond);
}

/* With the special cases of C's pow. */
INLINE vec float_power(vec x, vec y) {
    const vec size = absolute(x), result = power_of_size(size, y);
    const ivec is_whole = nearest_integer(y) == y;
    const ivec is_odd = is_whole & (nearest_integer(y * 0.5f) != y * 0.5f);
    const vec positive = choose((y == 0) | (size == 1), splat(1), result);
    const ivec is_complex = (x < 0) & (size < __builtin_inff()) & ~is_whole;
    return choose(is_complex, splat(__builtin_nanf("")),
                  choose(is_odd, with_sign_of(positive, x), positive));
}

/* The cells' logistic gives 0 in place of a subnormal. Far down it is e^x, which can be shifted. */
INLINE vec gradual_logistic(vec x) {
    const ivec is_far = x < -80;
    return logistic(choose(is_far, x + 32, x)) * choose(is_far, splat(1.2664166e-14f), splat(1));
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

INLINE bool any_lane(ivec mask) {
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        mask |= (ivec)swap_lanes((vec)mask, distance);
    return mask[0];
}

/* pi / 2 as a sum of doubles, whose first part has 25 bits. */
#define HALF_PI_HIGH 0x1.921fb5p0
#define HALF_PI_LOW 1.5893254773528196e-8

/* The C library reduces an argument of any size exactly. */
OUTLINE vec far_sine(vec x, vec result, ivec is_far, int quarters) {
    for (int i = 0; i < LANES; i++)
        if (is_far[i]) result[i] = quarters ? __builtin_cos(x[i]) : __builtin_sin(x[i]);
    return result;
}

/* sin(x + quarters pi / 2), for 0 or 1 quarters; 2 units, even beside a zero. x = n pi / 2 + r
 * with |r| <= pi / 4, in doubles, where the first product is exact while n has 28 bits at most. */
INLINE vec sine(vec x, int quarters) {
    const ivec is_far = absolute(x) >= 0x1p28f;
    const doubles whole = __builtin_convertvector(choose(is_far, splat(0), x), doubles);
    const doubles n = whole * (1 / (HALF_PI_HIGH + HALF_PI_LOW)) + 0x1.8p52 - 0x1.8p52;
    const vec r = __builtin_convertvector(whole - n * HALF_PI_HIGH - n * HALF_PI_LOW, vec);
    const uvec quadrant = (uvec) __builtin_convertvector(n, ivec) + quarters;
    static const float odd[] = {-1.0f / 5040, 1.0f / 120, -1.0f / 6};
    static const float even[] = {1.0f / 40320, -1.0f / 720, 1.0f / 24};
    vec square = r * r, sines = splat(1.0f / 362880), cosines = splat(-1.0f / 3628800);
    UNROLL
    for (int i = 0; i < 3; i++) {
        sines = multiply_add(sines, square, splat(odd[i]));
        cosines = multiply_add(cosines, square, splat(even[i]));
    }
    sines = with_sign_of(absolute(multiply_add(sines * square, r, r)), r); /* which keeps -0 */
    cosines = multiply_add(multiply_add(cosines, square, splat(-0.5f)), square, splat(1));
    const vec size = choose((ivec)(quadrant << 31) >> 31, cosines, sines);
    const vec result = (vec)((uvec)size ^ (quadrant & 2) << 30);
    return any_lane(is_far) ? far_sine(x, result, is_far, quarters) : result;
}

/* The nearest of the angles 0, pi / 4 and pi / 2, and the series for the rest, whose tangent is
 * t; 3 units. */
INLINE vec arc_tangent(vec x) {
    const vec size = absolute(x), one = splat(1);
    const ivec is_low = size < 0.41421356f, is_high = size > 2.41421356f;
    const vec t = choose(is_low, size, choose(is_high, -one, size - 1)) /
                  choose(is_low, one, choose(is_high, size, size + 1));
    vec square = t * t, series = splat(1.0f / 17);
    UNROLL
    for (int power = 15; power > 1; power -= 2)
        series = multiply_add(series, square, splat((power & 2 ? -1.0f : 1.0f) / power));
    const vec share = choose(is_low, splat(0), choose(is_high, one, splat(0.5f)));
    const float high = HALF_PI_HIGH, low = HALF_PI_HIGH - high + HALF_PI_LOW;
    const vec rest = multiply_add(series * square, t, share * low) + t;
    return with_sign_of(multiply_add(share, splat(high), rest), x);
}
