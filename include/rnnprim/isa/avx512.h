/* AVX-512 as Skylake has it: 32 registers of 16 lanes. */
#pragma once

#include <immintrin.h>

#define AVX512_FLAGS "avx2 fma f16c avx512f avx512bw avx512dq avx512vl"
#define ISA_FLAGS AVX512_FLAGS
#define LANES 16
#define TILE_ROWS 6
#define TILE_SUMS 24
#include "types.h"

#define PIN(v) __asm__("" : "+v"(v))

#define multiply_add(a, b, c) ((vec)_mm512_fmadd_ps(a, b, c))
/* Both give their second operand when either is NaN. */
#define at_most(x, limit) ((vec)_mm512_min_ps(limit, x))
#define at_least(x, limit) ((vec)_mm512_max_ps(limit, x))
#define square_root(x) ((vec)_mm512_sqrt_ps(x))
#define load_part(p, count, rest) ((vec)_mm512_mask_loadu_ps(rest, (1 << (count)) - 1, p))
#define store_part(p, v, count) _mm512_mask_storeu_ps(p, (1 << (count)) - 1, v)
#define larger(a, b) ((ivec)_mm512_max_epi32((__m512i)(a), (__m512i)(b)))

/* These keep the sum in its register. GCC would move it to an operand's, and then spill. */
#define add_product add_product
INLINE vec add_product(vec sum, vec a, vec b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#define pair_dot pair_dot
INLINE ivec pair_dot(ivec sum, ivec a, ivec b) {
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)a, (__m512i)b)));
    return sum;
}

#define add_low_product add_low_product
INLINE vec add_low_product(vec sum, vec a, const char *p) {
#ifdef __clang__ /* whose %t names the wrong register for the upper sixteen, in some releases */
    return _mm512_zextps256_ps512(_mm256_fmadd_ps(
        _mm512_castps512_ps256(a), _mm256_loadu_ps((const void *)p), _mm512_castps512_ps256(sum)));
#else
    __asm__("vfmadd231ps %2, %t1, %t0" : "+v"(sum) : "v"(a), "m"(*(const __m256_u *)p));
    return sum;
#endif
}

#define load_f16(p) ((vec)_mm512_cvtph_ps(_mm256_loadu_si256((const void *)(p))))
#define store_f16(p, v)                                                                            \
    _mm256_storeu_si256((void *)(p), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#define load_halves(p) ((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(p))))
#define store_halves(p, v) _mm256_storeu_si256((void *)(p), _mm512_cvtepi32_epi16((__m512i)(v)))
#define load_bytes(p) ((uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(p))))
#define store_bytes(p, v) _mm_storeu_si128((void *)(p), _mm512_cvtepi32_epi8((__m512i)(v)))

/* Packing works within 128 bits, so the words are then put back in order. */
#define low_quarters low_quarters
INLINE uvec low_quarters(const vec v[4]) {
    const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    __m512i low[4];
    UNROLL
    for (int k = 0; k < 4; k++) low[k] = (__m512i)((ivec)v[k] & 0xff);
    __m512i packed = _mm512_packus_epi16(_mm512_packus_epi32(low[0], low[1]),
                                         _mm512_packus_epi32(low[2], low[3]));
    return (uvec)_mm512_permutexvar_epi32((__m512i)order, packed);
}

#define zip zip
INLINE void zip(vec a, vec b, vec *low, vec *high) {
    const ivec index = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    *low = _mm512_permutex2var_ps(a, (__m512i)index, b);
    *high = _mm512_permutex2var_ps(a, (__m512i)(index + 8), b);
}

/* Unpacking works within 128 bits, so each row's words are first dealt round those parts. */
#define load_wide_quads load_wide_quads
INLINE void load_wide_quads(const char *rows, ptrdiff_t stride, ivec out[4]) {
    const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    __m512i r[4];
    UNROLL
    for (int k = 0; k < 4; k++)
        r[k] = _mm512_permutexvar_epi32((__m512i)order, _mm512_loadu_si512(rows + k * stride));
    __m512i a = _mm512_unpacklo_epi8(r[0], r[1]), b = _mm512_unpackhi_epi8(r[0], r[1]);
    __m512i c = _mm512_unpacklo_epi8(r[2], r[3]), d = _mm512_unpackhi_epi8(r[2], r[3]);
    out[0] = (ivec)_mm512_unpacklo_epi16(a, c), out[1] = (ivec)_mm512_unpackhi_epi16(a, c);
    out[2] = (ivec)_mm512_unpacklo_epi16(b, d), out[3] = (ivec)_mm512_unpackhi_epi16(b, d);
}
