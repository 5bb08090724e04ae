/* The vector operations that kernels are written in, each in a portable form.
 *
 * The ISA header comes first. It sets LANES, TILE_ROWS (rows of the GEMM's register tile) and
 * TILE_SUMS (registers that it may fill with sums), and overrides an operation by defining a macro
 * of that name. It may also offer the dot products that dots/ describes. */
#pragma once

#include "../kernels.h"

/* Padding unit of columns. Two vectors where they are short, which halves the count of tiles. */
#define GRANULE (LANES < 8 ? 8 : LANES)

/* Keeps a value in its register, so that the compiler cannot regroup a sum and spill the parts. */
#ifndef PIN
#define PIN(v) (void)(v)
#endif

INLINE ptrdiff_t min(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t divide_up(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }

INLINE vec load(const void *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void store(void *p, vec v) { memcpy(p, &v, sizeof v); }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE ivec splat_int(int32_t x) { return x - (ivec){0}; }

/* `yes` where a comparison gave true, else `no`. */
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

#if LANES == 4
#define LANE_NUMBERS ((ivec){0, 1, 2, 3})
#elif LANES == 8
#define LANE_NUMBERS ((ivec){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define LANE_NUMBERS ((ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#endif

/* The first `count` lanes of v, and zero in the others. */
INLINE vec first_lanes(vec v, ptrdiff_t count) {
    return (vec)((ivec)v & (LANE_NUMBERS < splat_int((int32_t)min(count, LANES))));
}

/* Lane i takes lane i ^ distance, where that is a constant. */
INLINE vec swap_lanes(vec v, int distance) {
#ifdef __clang__
    vec swapped = v;
    UNROLL
    for (int i = 0; i < LANES; i++) swapped[i] = v[i ^ distance];
    return swapped;
#else
    return __builtin_shuffle(v, LANE_NUMBERS ^ distance);
#endif
}

/* The place of the k-th byte in memory within its lane. */
INLINE int byte_shift(int k) { return __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 24 - 8 * k : 8 * k; }

#ifndef load_part /* Fewer than LANES floats, touching no others. `rest` fills the other lanes. */
INLINE vec load_part(const char *p, ptrdiff_t count, vec rest) {
    UNROLL
    for (int i = 0; i < LANES - 1; i++) {
        float value = rest[i];
        if (i < count) memcpy(&value, p + 4 * i, sizeof value);
        rest[i] = value;
    }
    return rest;
}
#endif

#ifndef store_part /* in pieces of a half, a quarter and so on */
INLINE void store_part(void *p, vec v, ptrdiff_t count) {
    UNROLL
    for (int piece = LANES / 2; piece > 0; piece /= 2) {
        const ptrdiff_t done = 4 * (count & -2 * piece);
        if (count & piece) memcpy((char *)p + done, (char *)&v + done, 4 * piece);
    }
}
#endif

#ifndef to_float
INLINE vec to_float(ivec v) { return __builtin_convertvector(v, vec); }
#endif

#ifndef multiply_add
INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
#endif

#ifndef add_product /* the same, where registers are scarce */
#define add_product(sum, a, b) multiply_add(a, b, sum)
#endif

#ifndef at_most /* NaN in x stays NaN */
INLINE vec at_most(vec x, vec limit) { return choose(x > limit, limit, x); }
INLINE vec at_least(vec x, vec limit) { return choose(x < limit, limit, x); }
#endif

#ifndef square_root
INLINE vec square_root(vec x) {
    UNROLL
    for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
}
#endif

#ifndef larger
INLINE ivec larger(ivec a, ivec b) { return (ivec)choose(a > b, (vec)a, (vec)b); }
#endif

/* Magnitudes are compared by their bits, which puts NaN on top. */
INLINE ivec magnitude(vec v) { return (ivec)v & 0x7fffffff; }

#ifndef pair_dot /* adds to each lane the products of its two int16 */
INLINE ivec pair_dot(ivec sum, ivec a, ivec b) {
    ivec a_low = (ivec)((uvec)a << 16) >> 16, b_low = (ivec)((uvec)b << 16) >> 16;
    return sum + a_low * b_low + (a >> 16) * (b >> 16);
}
#endif

/* LANES consecutive 16-bit or 8-bit values, zero-extended. `store_halves` takes lanes under 65536;
 * `store_bytes` keeps the low byte of any. */
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));

#ifndef load_halves
INLINE uvec load_halves(const void *p) {
    halves v;
    memcpy(&v, p, sizeof v);
    return __builtin_convertvector(v, uvec);
}

INLINE void store_halves(void *p, uvec v) {
    halves narrow = __builtin_convertvector(v, halves);
    memcpy(p, &narrow, sizeof narrow);
}
#endif

#ifndef load_bytes
INLINE uvec load_bytes(const void *p) {
    bytes v;
    memcpy(&v, p, sizeof v);
    return __builtin_convertvector(v, uvec);
}

INLINE void store_bytes(void *p, uvec v) {
    bytes narrow = __builtin_convertvector(v, bytes);
    memcpy(p, &narrow, sizeof narrow);
}
#endif

/* The low 16 bits of each lane of a, and then of b. */
INLINE pairs low_halves(vec a, vec b) {
    const int low = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__; /* its place in a lane */
#ifdef __clang__
    pairs both = {0};
    UNROLL
    for (int i = 0; i < LANES; i++)
        both[i] = ((pairs)a)[2 * i + low], both[LANES + i] = ((pairs)b)[2 * i + low];
    return both;
#else
    const ivec first = 4 * LANE_NUMBERS + low;
    const pairs index = (pairs)((first + 2 * low) | (first + 2 * !low) << 16);
    return __builtin_shuffle((pairs)a, (pairs)b, index);
#endif
}

#ifndef low_quarters /* The low byte of each lane of four vectors, in their order. */
INLINE uvec low_quarters(const vec v[4]) {
    typedef int8_t quarters __attribute__((vector_size(sizeof(vec))));
    union {
        pairs half[2];
        int16_t both __attribute__((vector_size(2 * sizeof(vec))));
    } wide = {{low_halves(v[0], v[1]), low_halves(v[2], v[3])}};
    return (uvec) __builtin_convertvector(wide.both, quarters);
}
#endif

#ifndef load_f16 /* This and the next form no f32 subnormal, so flushing those does no harm. */
INLINE vec load_f16(const void *p) {
    uvec half = load_halves(p);
    ivec magnitude = (ivec)(half & 0x7fff), rebias = splat_int((127 - 15) << 23);
    vec normal = (vec)((magnitude << 13) + rebias + (rebias & (magnitude >= 0x7c00)));
    vec value = choose(magnitude < 0x0400, to_float(magnitude) * 0x1p-24f, normal);
    return (vec)((uvec)value | (half & 0x8000) << 16);
}
#endif

#ifndef store_f16
INLINE void store_f16(void *p, vec v) {
    ivec magnitude = (ivec)v & 0x7fffffff;
    /* Adding 0.5 rounds to a multiple of 2^-24, the spacing of f16 subnormals. */
    ivec subnormal = (ivec)((vec)magnitude + 0.5f) - (ivec)splat(0.5f);
    ivec normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    ivec special = 0x7c00 | (0x0200 & (magnitude > 0x7f800000));
    vec finite = choose(magnitude < (ivec)splat(0x1p-14f), (vec)subnormal, (vec)normal);
    vec half = choose(magnitude < (ivec)splat(65536.0f), finite, (vec)special);
    store_halves(p, (uvec)half | ((uvec)v >> 16 & 0x8000));
}
#endif

#ifndef zip /* a0 b0 a1 b1 ..., over two vectors */
INLINE void zip(vec a, vec b, vec *low, vec *high) {
    _Static_assert(LANES == 4, "wider ISAs bring their own zip");
    ivec x = (ivec)a, y = (ivec)b;
    *low = (vec)(ivec){x[0], y[0], x[1], y[1]};
    *high = (vec)(ivec){x[2], y[2], x[3], y[3]};
}
#endif

#ifndef load_transposed /* out[j][i] is word j of the row at p + i * stride */
INLINE void load_transposed(const char *p, ptrdiff_t stride, vec out[LANES]) {
    UNROLL
    for (int i = 0; i < LANES; i++) out[i] = load(p + i * stride);
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec in[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) in[i] = out[i];
        UNROLL
        for (int i = 0; i < LANES / 2; i++)
            zip(in[i], in[i + LANES / 2], &out[2 * i], &out[2 * i + 1]);
    }
}
#endif

/* Adding this to |x| < 2^22 rounds x to the nearest integer, ties to even, into the low bits. */
#define ROUNDER 0x1.8p23f

/* Rounded to the nearest bf16, ties to even, in the high half of each lane. NaN stays NaN. */
INLINE vec round_to_bf16(vec v) {
    uvec bits = (uvec)v, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (vec)((uvec)choose(v == v, (vec)rounded, (vec)(bits | 0x00400000)) & 0xffff0000);
}

/* The sums of the lanes of a and of b. Each round adds the two halves of a vector. */
INLINE void sum_lanes(ivec a, ivec b, int32_t *a_sum, int32_t *b_sum) {
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec low, high;
        zip((vec)a, (vec)b, &low, &high);
        a = b = (ivec)low + (ivec)high;
    }
    *a_sum = a[0], *b_sum = a[LANES / 2];
}
