/* Advanced SIMD with the 8-bit dot product of Armv8.2. */
#pragma once

#include "neon.h"

#undef ISA_FLAGS
#define ISA_FLAGS "asimddp"

#define QUAD_SHIFT 0 /* sdot takes both operands signed, and does not saturate */
#define quad_dot(sum, a, b) ((ivec)vdotq_s32(sum, (int8x16_t)(a), (int8x16_t)(b)))
