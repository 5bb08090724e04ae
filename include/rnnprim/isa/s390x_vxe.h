/* IBM z14, whose first vector enhancements facility adds f32 arithmetic. */
#pragma once

#define multiply_add(a, b, c) ((vec)__builtin_s390_vfmasb(a, b, c))
#include "s390x_vx.h"

#undef ISA_FLAGS
#define ISA_FLAGS "vx vxe"

#define square_root(x) ((vec)__builtin_s390_vfsqsb(x))

/* Mode 1 is Java's minimum and maximum, which give NaN when either operand is NaN. */
#define at_most(x, limit) ((vec)__builtin_s390_vfminsb(x, limit, 1))
#define at_least(x, limit) ((vec)__builtin_s390_vfmaxsb(x, limit, 1))

/* There is no such instruction before z15. Each half of a lane becomes the fraction of a large
 * float; taking those floats away is exact, which leaves one rounding, in the sum. */
#define to_float to_float
INLINE vec to_float(ivec v) {
    vec high = (vec)((uvec)v >> 16 ^ 0x53008000), low = (vec)((v & 0xffff) | 0x4b000000);
    return high - (0x1p39f + 0x1p31f + 0x1p23f) + low;
}
