/* What one core can do at best, measured with none of rnnprim's code. Compiled by limits.py.
 *
 * Each arithmetic probe runs independent chains of one multiply-add in registers, and returns the
 * number of multiplications and additions done, or 0 where this file knows no such instruction.
 */
#include <stdint.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if defined(__AVX512BW__)
#define BYTES 64
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define BYTES 32
#define X86(name) _mm256_##name
#else
#define BYTES 16
#define X86(name) _mm_##name
#endif

/* Enough chains to hide the latency, few enough to stay in registers. */
#if defined(__x86_64__) && BYTES < 64
#define CHAINS 12
#else
#define CHAINS 24
#endif

typedef float floats __attribute__((vector_size(BYTES)));
typedef long long bits __attribute__((vector_size(BYTES)));

/* Volatile, so that the compiler can neither foresee the operands nor drop the sums. */
static volatile bits zero;
static _Thread_local volatile bits sink;

static inline __attribute__((always_inline)) double chains(bits (*step)(bits, bits, bits),
                                                           int64_t repeats, int operations) {
    bits sums[CHAINS], a = zero, b = zero;
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; i++) sums[i] = zero;
    for (int64_t r = 0; r < repeats; r++) {
#pragma GCC unroll 32
        for (int i = 0; i < CHAINS; i++) sums[i] = step(sums[i], a, b);
    }
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; i++) sink = sums[i];
    return (double)repeats * CHAINS * operations;
}

static inline bits f32_step(bits sum, bits a, bits b) {
    return (bits)((floats)sum * (floats)a + (floats)b);
}

double peak_f32(int64_t repeats) { return chains(f32_step, repeats, 2 * BYTES / 4); }

#if defined(__AVX512BF16__)
static inline bits bf16_step(bits sum, bits a, bits b) {
    return (bits)_mm512_dpbf16_ps((floats)sum, (__m512bh)a, (__m512bh)b);
}

double peak_bf16(int64_t repeats) { return chains(bf16_step, repeats, 2 * BYTES / 2); }
#else
double peak_bf16(int64_t repeats) { return peak_f32(repeats); }
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
static inline bits int16_step(bits sum, bits a, bits b) { return X86(dpwssd_epi32)(sum, a, b); }

double peak_int16(int64_t repeats) { return chains(int16_step, repeats, 2 * BYTES / 2); }
#elif defined(__x86_64__)
/* The sum is one of the operands, or the product would be hoisted. */
static inline bits int16_step(bits sum, bits a, bits b) {
    return X86(add_epi32)(X86(madd_epi16)(sum, a), b);
}

double peak_int16(int64_t repeats) { return chains(int16_step, repeats, 2 * BYTES / 2); }
#else
double peak_int16(int64_t repeats) { return 0 * repeats; }
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
static inline bits int8_step(bits sum, bits a, bits b) { return X86(dpbusd_epi32)(sum, a, b); }

double peak_int8(int64_t repeats) { return chains(int8_step, repeats, 2 * BYTES); }
#elif defined(__x86_64__)
/* Exact sums need 16-bit operands here. */
double peak_int8(int64_t repeats) { return peak_int16(repeats); }
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>

static inline bits int8_step(bits sum, bits a, bits b) {
    return (bits)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}

double peak_int8(int64_t repeats) { return chains(int8_step, repeats, 2 * BYTES); }
#else
double peak_int8(int64_t repeats) { return 0 * repeats; }
#endif

/* Read `size` aligned bytes again and again, and return the number read. With `zigzag`, every
 * other pass runs backwards, and so starts on what the last one left in cache. */
double stream(const bits *data, int64_t size, int zigzag, int64_t repeats) {
    enum { RUN = 8 };
    int64_t runs = size / (RUN * BYTES);
    bits seen[RUN] = {0};
    for (int64_t r = 0; r < repeats; r++) {
        int backwards = zigzag && r % 2;
        int64_t at = backwards ? (runs - 1) * RUN : 0, stride = backwards ? -RUN : RUN;
        for (int64_t run = 0; run < runs; run++, at += stride) {
#pragma GCC unroll 8
            for (int i = 0; i < RUN; i++) seen[i] |= data[at + i];
        }
        __asm__ volatile("" ::: "memory");
    }
#pragma GCC unroll 8
    for (int i = 0; i < RUN; i++) sink = seen[i];
    return (double)repeats * runs * RUN * BYTES;
}
