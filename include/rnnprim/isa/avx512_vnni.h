/* AVX-512 with the integer dot products of VNNI. */
#pragma once

#include "avx512.h"

#undef ISA_FLAGS
#define ISA_FLAGS AVX512_FLAGS " avx512_vnni"

#define QUAD_SHIFT 128 /* vpdpbusd takes its first operand unsigned, and does not saturate */
#define quad_dot(sum, a, b) ((ivec)_mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b)))
#define int16_dot(sum, a, b) ((ivec)_mm512_dpwssd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b)))
