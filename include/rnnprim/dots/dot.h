/* The dot policies: for each precision, how one group of weights meets the left operand.
 *
 * A group (see rp_group_depth) is multiplied in one or two parts. For each part the left operand
 * has one 32-bit word, which is broadcast, and `dot_weights` gives a vector of columns.
 *
 *   f32    One weight, one f32 word.
 *   f16    One weight, widened as it is loaded; one f32 word.
 *   bf16   Two weights in a lane, the first in the low half. With the ISA's `bf16_dot` the word is
 *          such a pair too; without it each half is widened and meets a rounded f32 word.
 *   int8   Four weights in a lane. With the ISA's `quad_dot` the word is four bytes too, each
 *          raised by QUAD_SHIFT. Without it, see below. Sums are exact either way. */
#pragma once

#include "../isa/vector.h"

#ifdef bf16_dot
#define BF16_PARTS 1
#else
#define BF16_PARTS 2
#endif

/* The bytes of a lane are "low" or "high" by their place in its two int16. The encoding raises the
 * operand's low bytes, its high bytes and the weights' low bytes by constants, and what that adds
 * to a sum, the excess, is known for each row and each column alone.
 *
 * Without `quad_dot`, an int16 of weights is w = 256 high + low, with low in 0..255, and
 *
 *     a_low low + a_high high  =  a_low w + (a_high - 256 a_low) (w >> 8),
 *
 * so a single shift widens the weights. With a_low in -127..128 and a_high in 0..255, the second
 * factor just fits an int16. */
#ifdef quad_dot
enum { INT8_PARTS = 1, LOW_SHIFT = QUAD_SHIFT, HIGH_SHIFT = QUAD_SHIFT, WEIGHT_SHIFT = 0 };
#else
enum { INT8_PARTS = 2, LOW_SHIFT = 1, HIGH_SHIFT = 128, WEIGHT_SHIFT = 128 };
#endif

INLINE pairs low_bytes(ivec quads) { return (pairs)((uvec)quads << 8) >> 8; }
INLINE pairs high_bytes(ivec quads) { return (pairs)quads >> 8; }

/* Adds to each lane of `sum` its two int16. */
INLINE ivec add_pairs(ivec sum, pairs v) { return pair_dot(sum, (ivec)v, splat_int(0x00010001)); }

/* Signed bytes to stored weights, and back. */
INLINE ivec encode_weights(ivec quads) { return quads ^ (WEIGHT_SHIFT * 0x00010001); }

/* Stores the operand's words for a vector of signed bytes: INT8_PARTS vectors. */
INLINE void store_int8_operand(char *p, ivec quads) {
#ifdef quad_dot
    store(p, (vec)((uvec)quads ^ (QUAD_SHIFT * 0x01010101u)));
#else
    pairs low = low_bytes(quads) + LOW_SHIFT, high = high_bytes(quads) + HIGH_SHIFT;
    vec first, second;
    zip((vec)low, (vec)(high - low * 256), &first, &second);
    store(p, first);
    store(p + sizeof(vec), second);
#endif
}

#define DOT_PARTS(precision)                                                                       \
    ((precision) == RP_DOT_INT8 ? INT8_PARTS : (precision) == RP_DOT_BF16 ? BF16_PARTS : 1)

INLINE vec dot_operand(rp_precision precision, const char *p) {
    if (precision == RP_DOT_INT8) {
        int32_t word;
        memcpy(&word, p, sizeof word);
        return (vec)splat_int(word);
    }
    if (precision == RP_DOT_BF16 && BF16_PARTS == 1) {
        uint32_t pair;
        memcpy(&pair, p, sizeof pair);
        return (vec)splat_int((int32_t)pair);
    }
    float value;
    memcpy(&value, p, sizeof value);
    return splat(value);
}

INLINE vec dot_weights(rp_precision precision, const char *p, int part) {
    if (precision == RP_DOT_F16) return load_f16(p);
    vec w = load(p);
    if (DOT_PARTS(precision) == 1) return w;
    if (precision == RP_DOT_BF16) return (vec)(part ? (uvec)w & 0xffff0000 : (uvec)w << 16);
    return part ? (vec)high_bytes((ivec)w) : w;
}

/* A policy uses one of the two. Casts on a running sum would cost GCC a register copy each. */
typedef struct {
    vec real[TILE_SUMS];
    ivec integer[TILE_SUMS];
} dot_sums;

/* For int8, `a` and `w` hold integers. */
INLINE void dot(rp_precision precision, dot_sums *sums, int i, vec a, vec w) {
    if (precision == RP_DOT_INT8) {
#ifdef quad_dot
        ivec total = quad_dot(sums->integer[i], (ivec)a, (ivec)w);
#else
        ivec total = pair_dot(sums->integer[i], (ivec)a, (ivec)w);
#endif
        PIN(total);
        sums->integer[i] = total;
    } else if (precision == RP_DOT_BF16) {
#ifdef bf16_dot
        sums->real[i] = bf16_dot(sums->real[i], a, w);
#else
        sums->real[i] = add_product(sums->real[i], a, w);
#endif
    } else {
        sums->real[i] = multiply_add(a, w, sums->real[i]);
    }
}
