/* Vector types of LANES 32-bit lanes. C's operators work on them lane by lane, and a cast between
 * two of them keeps the bits. An ISA header defines LANES and then includes this. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))

#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define UNROLL_TWICE _Pragma("clang loop unroll_count(2)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

/* Clang 14 dissolves a loop of one trip too late to move the sums into registers: give it two. */
#ifdef __clang__
#define EACH(i, count)                                                                             \
    UNROLL                                                                                         \
    for (int i = 0; i < ((count) == 1 ? 2 : (count)); i++)                                         \
        if (i < (count))
#else
#define EACH(i, count)                                                                             \
    UNROLL                                                                                         \
    for (int i = 0; i < (count); i++)
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef int16_t pairs __attribute__((vector_size(4 * LANES))); /* two int16 in each lane */
