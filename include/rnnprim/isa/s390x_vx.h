/* The vector facility of IBM z13: 32 registers of 4 lanes, with integer and f64 arithmetic but none
 * for f32. Lanes, and the parts of a lane, are numbered from the most significant end. */
#pragma once

#include <vecintrin.h>

#define ISA_FLAGS "vx"
#define LANES 4
#define TILE_ROWS 4
#define TILE_SUMS 20
#include "types.h"

typedef __vector unsigned char u8x16;
typedef __vector unsigned short u16x8;

#define PIN(v) __asm__("" : "+v"(v))

#define larger(a, b) ((ivec)vec_max(a, b))
/* The products of the even int16, then of the odd ones, each added to the 32-bit lane. */
#define pair_dot(sum, a, b)                                                                        \
    ((ivec)vec_moadd((pairs)(a), (pairs)(b), vec_meadd((pairs)(a), (pairs)(b), sum)))

#define load_halves load_halves
INLINE uvec load_halves(const void *p) {
    unsigned long long word;
    memcpy(&word, p, sizeof word);
    return vec_unpackh((u16x8)vec_splats(word));
}

#define store_halves store_halves
INLINE void store_halves(void *p, uvec v) {
    unsigned long long word = ((__vector unsigned long long)vec_pack(v, v))[0];
    memcpy(p, &word, sizeof word);
}

#define load_bytes load_bytes
INLINE uvec load_bytes(const void *p) {
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return vec_unpackh(vec_unpackh((u8x16)vec_splats(word)));
}

#define store_bytes store_bytes
INLINE void store_bytes(void *p, uvec v) {
    uint32_t word = ((uvec)vec_perm((u8x16)v, (u8x16)v, ((u8x16){3, 7, 11, 15})))[0];
    memcpy(p, &word, sizeof word);
}

#define zip zip
INLINE void zip(vec a, vec b, vec *low, vec *high) {
    *low = (vec)vec_mergeh((ivec)a, (ivec)b);
    *high = (vec)vec_mergel((ivec)a, (ivec)b);
}

#ifndef multiply_add
/* Multiply-adds go through f64, two lanes at a time. The product is exact there. The widening and
 * rounding instructions work on lanes 0 and 2, and have no intrinsic for registers before z14. */
INLINE __vector double widen_even(vec v) {
    __vector double wide;
    __asm__("vldeb %0, %1" : "=v"(wide) : "v"(v));
    return wide;
}

INLINE __vector double widen_odd(vec v) {
    return widen_even((vec)((__vector unsigned long long)v << 32));
}

INLINE u8x16 round_to_even_lanes(__vector double wide) {
    u8x16 rounded;
    __asm__("vledb %0, %1, 0, 0" : "=v"(rounded) : "v"(wide));
    return rounded;
}

#define multiply_add multiply_add
INLINE vec multiply_add(vec a, vec b, vec c) {
    const u8x16 merge = {0, 1, 2, 3, 16, 17, 18, 19, 8, 9, 10, 11, 24, 25, 26, 27};
    u8x16 even = round_to_even_lanes(vec_madd(widen_even(a), widen_even(b), widen_even(c)));
    u8x16 odd = round_to_even_lanes(vec_madd(widen_odd(a), widen_odd(b), widen_odd(c)));
    return (vec)vec_perm(even, odd, merge);
}
#endif

/* Moves the fields into place and scales by the difference of the biases. An f16 subnormal passes
 * through an f32 subnormal, which this architecture never flushes. */
#define load_f16 load_f16
INLINE vec load_f16(const void *p) {
    unsigned long long word;
    memcpy(&word, p, sizeof word);
    uvec bits = (uvec)vec_unpackh((pairs)vec_splats(word)) << 13 & 0x8fffffff;
    uvec special = (uvec)((bits & 0x0f800000) == 0x0f800000) & 0x7f800000;
    return multiply_add((vec)(bits | special), 0x1p112f - (vec){0}, -(vec){0});
}
