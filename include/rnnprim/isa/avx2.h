/* AVX2 with FMA and F16C: 16 registers of 8 lanes. */
#pragma once

#include <immintrin.h>

#define AVX2_FLAGS "avx2 fma f16c"
#define ISA_FLAGS AVX2_FLAGS
#define LANES 8
#define TILE_ROWS 6
#define TILE_SUMS 12
#include "types.h"

#define PIN(v) __asm__("" : "+x"(v))

#define multiply_add(a, b, c) ((vec)_mm256_fmadd_ps(a, b, c))
/* Both give their second operand when either is NaN. */
#define at_most(x, limit) ((vec)_mm256_min_ps(limit, x))
#define at_least(x, limit) ((vec)_mm256_max_ps(limit, x))
#define square_root(x) ((vec)_mm256_sqrt_ps(x))
#define larger(a, b) ((ivec)_mm256_max_epi32((__m256i)(a), (__m256i)(b)))

/* These keep the sum in its register. GCC would move it to an operand's, and then copy or spill. */
#define add_product add_product
INLINE vec add_product(vec sum, vec a, vec b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

#define pair_dot pair_dot
INLINE ivec pair_dot(ivec sum, ivec a, ivec b) {
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sum;
}

/* Up to three floats. QEMU's masked load would touch the others too. */
INLINE __m128 load_few(const char *p, ptrdiff_t count) {
    __m128i v = count >= 2 ? _mm_loadu_si64(p) : _mm_setzero_si128();
    int32_t last = 0;
    if (count & 1) memcpy(&last, p + 4 * (count - 1), sizeof last);
    return _mm_castsi128_ps(count == 1 ? _mm_cvtsi32_si128(last) : _mm_insert_epi32(v, last, 2));
}

#define load_part load_part
INLINE vec load_part(const char *p, ptrdiff_t count, vec rest) {
    const __m128 few = load_few(p + 4 * (count & 4), count & 3);
    const vec all = _mm256_set_m128(few, count & 4 ? _mm_loadu_ps((const void *)p) : few);
    return _mm256_blendv_ps(rest, all, (vec)((ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count));
}

#define load_f16(p) ((vec)_mm256_cvtph_ps(_mm_loadu_si128((const void *)(p))))
#define store_f16(p, v) _mm_storeu_si128((void *)(p), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#define load_halves(p) ((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(p))))
#define load_bytes(p) ((uvec)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)))

#define store_halves store_halves
INLINE void store_halves(void *p, uvec v) {
    __m256i twice = _mm256_packus_epi32((__m256i)v, (__m256i)v);
    _mm_storeu_si128(p, _mm256_castsi256_si128(_mm256_permute4x64_epi64(twice, 0x08)));
}

#define store_bytes store_bytes
INLINE void store_bytes(void *p, uvec v) {
    __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(
        p, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

/* Packing works within 128 bits, so the words are then put back in order. */
#define low_quarters low_quarters
INLINE uvec low_quarters(const vec v[4]) {
    const ivec order = {0, 4, 1, 5, 2, 6, 3, 7};
    __m256i low[4];
    UNROLL
    for (int k = 0; k < 4; k++) low[k] = (__m256i)((ivec)v[k] & 0xff);
    __m256i packed = _mm256_packus_epi16(_mm256_packus_epi32(low[0], low[1]),
                                         _mm256_packus_epi32(low[2], low[3]));
    return (uvec)_mm256_permutevar8x32_epi32(packed, (__m256i)order);
}

#define zip zip
INLINE void zip(vec a, vec b, vec *low, vec *high) {
    vec first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
    *low = _mm256_permute2f128_ps(first, second, 0x20);
    *high = _mm256_permute2f128_ps(first, second, 0x31);
}

/* The loads put rows i and i + 4 side by side, which leaves two 4 x 4 transpositions in each half
 * and no shuffle across halves. */
#define load_transposed load_transposed
INLINE void load_transposed(const char *p, ptrdiff_t stride, vec out[LANES]) {
    UNROLL
    for (int half = 0; half < 2; half++, p += 16, out += 4) {
        vec r[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
            __m128 low = _mm_loadu_ps((const void *)(p + i * stride));
            __m128 high = _mm_loadu_ps((const void *)(p + (i + 4) * stride));
            r[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(low), high, 1);
        }
        vec a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpackhi_ps(r[0], r[1]);
        vec c = _mm256_unpacklo_ps(r[2], r[3]), d = _mm256_unpackhi_ps(r[2], r[3]);
        out[0] = _mm256_shuffle_ps(a, c, 0x44);
        out[1] = _mm256_shuffle_ps(a, c, 0xee);
        out[2] = _mm256_shuffle_ps(b, d, 0x44);
        out[3] = _mm256_shuffle_ps(b, d, 0xee);
    }
}

/* Unpacking works within 128 bits, so each row's words are first dealt round those parts. */
#define load_wide_quads load_wide_quads
INLINE void load_wide_quads(const char *rows, ptrdiff_t stride, ivec out[4]) {
    const ivec order = {0, 2, 4, 6, 1, 3, 5, 7};
    __m256i r[4];
    UNROLL
    for (int k = 0; k < 4; k++)
        r[k] = _mm256_permutevar8x32_epi32(_mm256_loadu_si256((const void *)(rows + k * stride)),
                                           (__m256i)order);
    __m256i a = _mm256_unpacklo_epi8(r[0], r[1]), b = _mm256_unpackhi_epi8(r[0], r[1]);
    __m256i c = _mm256_unpacklo_epi8(r[2], r[3]), d = _mm256_unpackhi_epi8(r[2], r[3]);
    out[0] = (ivec)_mm256_unpacklo_epi16(a, c), out[1] = (ivec)_mm256_unpackhi_epi16(a, c);
    out[2] = (ivec)_mm256_unpacklo_epi16(b, d), out[3] = (ivec)_mm256_unpackhi_epi16(b, d);
}
