/* Any CPU: the compiler lowers 128-bit vectors to whatever the baseline instruction set has. */
#pragma once

#define ISA_FLAGS ""
#define LANES 4
#define TILE_ROWS 2
#define TILE_SUMS 8
#include "types.h"

#ifdef __SSE2__ /* every x86-64 has it, but it has no 32-bit multiply for the portable version */
#include <emmintrin.h>
#define pair_dot(sum, a, b) ((sum) + (ivec)_mm_madd_epi16((__m128i)(a), (__m128i)(b)))
#define square_root(x) ((vec)_mm_sqrt_ps(x))
#define at_most(x, limit) ((vec)_mm_min_ps(limit, x))
#define at_least(x, limit) ((vec)_mm_max_ps(limit, x))
#endif
