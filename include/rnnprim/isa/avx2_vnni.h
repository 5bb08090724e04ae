/* AVX2 with the integer dot products of AVX-VNNI. */
#pragma once

#include "avx2.h"

#undef ISA_FLAGS
#define ISA_FLAGS AVX2_FLAGS " avx_vnni"

#define QUAD_SHIFT 128 /* vpdpbusd takes its first operand unsigned, and does not saturate */
#define quad_dot(sum, a, b)                                                                        \
    ((ivec)_mm256_dpbusd_avx_epi32((__m256i)(sum), (__m256i)(a), (__m256i)(b)))
#define int16_dot(sum, a, b)                                                                       \
    ((ivec)_mm256_dpwssd_avx_epi32((__m256i)(sum), (__m256i)(a), (__m256i)(b)))
