/* AArch64's Advanced SIMD: 32 registers of 4 lanes. */
#pragma once

#include <arm_neon.h>

#define ISA_FLAGS "" /* every AArch64 has it, and py-cpuinfo lists no flags on macOS */
#define LANES 4
#define TILE_ROWS 6
#define TILE_SUMS 24
#include "types.h"

#define PIN(v) __asm__("" : "+w"(v))

#define multiply_add(a, b, c) ((vec)vfmaq_f32(c, a, b))
/* Both give NaN when either operand is NaN. */
#define at_most(x, limit) ((vec)vminq_f32(x, limit))
#define at_least(x, limit) ((vec)vmaxq_f32(x, limit))
#define square_root(x) ((vec)vsqrtq_f32(x))
#define larger(a, b) ((ivec)vmaxq_s32(a, b))

/* The first int16 of every lane, then the second. A tile sorts each operand once. */
INLINE int16x8_t sorted_pairs(ivec v) {
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return (int16x8_t)vqtbl1q_u8((uint8x16_t)v, order);
}

#define pair_dot pair_dot
INLINE ivec pair_dot(ivec sum, ivec a, ivec b) {
    int16x8_t x = sorted_pairs(a), y = sorted_pairs(b);
    return vmlal_high_s16(vmlal_s16(sum, vget_low_s16(x), vget_low_s16(y)), x, y);
}

/* Each half of the weights meets one int16 of the word, which the instruction picks itself. */
#define planar_dot planar_dot
INLINE ivec planar_dot(ivec sum, ivec word, ivec weights) {
    int16x8_t a = (int16x8_t)word, w = (int16x8_t)weights;
    return vmlal_high_laneq_s16(vmlal_laneq_s16(sum, vget_low_s16(w), a, 0), w, a, 1);
}

/* Its word, in the first lane alone. Compilers spend a shuffle on any other way to say this. */
INLINE vec planar_word(const char *p) {
    typedef int32_t any_word __attribute__((may_alias));
    vec word;
    __asm__("ldr %s0, %1" : "=w"(word) : "m"(*(const any_word *)p));
    return word;
}

/* Conversions keep f16 subnormals, whatever the flushing mode. */
#define load_f16(p) ((vec)vcvt_f32_f16((float16x4_t)vld1_u8((const void *)(p))))
#define store_f16(p, v) vst1_u8((void *)(p), (uint8x8_t)vcvt_f16_f32(v))
#define load_halves(p) ((uvec)vmovl_u16((uint16x4_t)vld1_u8((const void *)(p))))
#define store_halves(p, v) vst1_u8((void *)(p), (uint8x8_t)vmovn_u32(v))

#define load_bytes load_bytes
INLINE uvec load_bytes(const void *p) {
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(word))));
}

#define store_bytes store_bytes
INLINE void store_bytes(void *p, uvec v) {
    uint32_t word = ((uvec)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t){0, 4, 8, 12}))[0];
    memcpy(p, &word, sizeof word);
}

#define zip(a, b, low, high) (*(low) = vzip1q_f32(a, b), *(high) = vzip2q_f32(a, b))
