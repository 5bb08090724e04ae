/* Asks the CPU and the operating system which instructions may run. Baseline code only. */
#pragma once

#include "system.h"

#if defined(__x86_64__)
#include <cpuid.h>

static void rp_probe_cpu(rp_flag_sink found, void *context) {
    struct {
        unsigned a, b, c, d;
    } basic = {0}, extended = {0}, second = {0};
    __get_cpuid(1, &basic.a, &basic.b, &basic.c, &basic.d);
    __get_cpuid_count(7, 0, &extended.a, &extended.b, &extended.c, &extended.d);
    if (extended.a >= 1) __get_cpuid_count(7, 1, &second.a, &second.b, &second.c, &second.d);

    /* XCR0 tells which registers the system saves: bits 1-2 for AVX and 5-7 for AVX-512. */
    unsigned saved = 0, high;
    if (basic.c >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    bool ymm = (saved & 0x06) == 0x06 && basic.c >> 28 & 1;
    bool zmm = ymm && rp_saves_zmm((saved & 0xe0) == 0xe0);

    found(context, "fma", ymm && basic.c >> 12 & 1);
    found(context, "f16c", ymm && basic.c >> 29 & 1);
    found(context, "avx2", ymm && extended.b >> 5 & 1);
    found(context, "avx_vnni", ymm && second.a >> 4 & 1);
    found(context, "avx512f", zmm && extended.b >> 16 & 1);
    found(context, "avx512dq", zmm && extended.b >> 17 & 1);
    found(context, "avx512bw", zmm && extended.b >> 30 & 1);
    found(context, "avx512vl", zmm && extended.b >> 31 & 1);
    found(context, "avx512_vnni", zmm && extended.c >> 11 & 1);
    found(context, "avx512_bf16", zmm && second.a >> 5 & 1);
}

#else

static void rp_probe_cpu(rp_flag_sink found, void *context) { rp_probe_system(found, context); }

#endif
