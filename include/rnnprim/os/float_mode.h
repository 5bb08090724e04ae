/* The floating-point mode that kernels run in: round to nearest, no traps, and subnormals flushed
 * to zero where the CPU can, since they may cost a hundred cycles each. The gradual mode keeps
 * subnormals, for the steps of a graph that need them. Baseline code only. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

/* MXCSR: all exceptions masked, denormals are zero, flush to zero. */
#define RP_FLUSHING_MODE 0x9fc0
#define RP_GRADUAL_MODE 0x1f80
#define RP_STATUS_FLAGS 0x3f /* which exceptions have occurred */
static inline uint64_t rp_get_float_mode(void) { return _mm_getcsr(); }
static inline void rp_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }

#elif defined(__aarch64__)

/* FPCR: bit 24 flushes. */
#define RP_FLUSHING_MODE (1 << 24)
#define RP_GRADUAL_MODE 0
static inline uint64_t rp_get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void rp_set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#include <fenv.h>

#define RP_FLUSHING_MODE FE_TONEAREST
#define RP_GRADUAL_MODE FE_TONEAREST
static inline uint64_t rp_get_float_mode(void) { return (uint64_t)fegetround(); }
static inline void rp_set_float_mode(uint64_t mode) { fesetround((int)mode); }

#endif

#ifndef RP_STATUS_FLAGS
#define RP_STATUS_FLAGS 0
#endif

static inline int rp_is_flushing(uint64_t mode) {
    return (mode & ~(uint64_t)RP_STATUS_FLAGS) == RP_FLUSHING_MODE;
}
