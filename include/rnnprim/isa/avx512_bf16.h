/* AVX-512 with VNNI and the bf16 dot product. */
#pragma once

#include "avx512_vnni.h"

#undef ISA_FLAGS
#define ISA_FLAGS AVX512_FLAGS " avx512_vnni avx512_bf16"

#define bf16_dot(sum, a, b) ((vec)_mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b)))
#define round_to_bf16_pairs(a, b) ((pairs)_mm512_cvtne2ps_pbh(b, a))
