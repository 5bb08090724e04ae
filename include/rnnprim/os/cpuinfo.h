/* Asks the CPU and the operating system which instructions may run. Baseline code only. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Called with each flag, spelt as py-cpuinfo spells it, and whether it is usable. */
typedef void (*rp_flag_sink)(void *context, const char *flag, int usable);

#if defined(__x86_64__)
#include <cpuid.h>

#ifdef __APPLE__
#include <stdio.h>
#include <sys/sysctl.h>

/* macOS starts to save a thread's AVX-512 registers at their first use, so XCR0 does not show them
 * yet. Before Darwin 21.3 (macOS 12.2), a signal could corrupt the mask registers. */
static bool rp_saves_zmm_on_demand(void) {
    int present = 0, major = 0, minor = 0;
    char release[64] = "";
    size_t size = sizeof present, length = sizeof release - 1;
    sysctlbyname("hw.optional.avx512f", &present, &size, NULL, 0);
    sysctlbyname("kern.osrelease", release, &length, NULL, 0);
    sscanf(release, "%d.%d", &major, &minor);
    return present && (major > 21 || (major == 21 && minor >= 3));
}
#endif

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
    bool ymm = (saved & 0x06) == 0x06 && basic.c >> 28 & 1, zmm = ymm && (saved & 0xe0) == 0xe0;
#ifdef __APPLE__
    zmm = ymm && rp_saves_zmm_on_demand();
#endif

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

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static void rp_probe_cpu(rp_flag_sink found, void *context) {
    int dot = 0; /* stays 0 before macOS 12, which lacks the name */
    size_t size = sizeof dot;
    sysctlbyname("hw.optional.arm.FEAT_DotProd", &dot, &size, NULL, 0);
    found(context, "asimd", true);
    found(context, "asimddp", dot);
}

#elif defined(__linux__) && (defined(__aarch64__) || defined(__s390x__))
#include <sys/auxv.h>

/* The bits are Linux's ABI. Their names vary with the C library and its age. */
static void rp_probe_cpu(rp_flag_sink found, void *context) {
    unsigned long hwcap = getauxval(AT_HWCAP);
#ifdef __aarch64__
    found(context, "asimd", hwcap >> 1 & 1);
    found(context, "asimddp", hwcap >> 20 & 1);
#else
    found(context, "vx", hwcap >> 11 & 1);
    found(context, "vxe", hwcap >> 13 & 1);
#endif
}

#else

static void rp_probe_cpu(rp_flag_sink found, void *context) { (void)found, (void)context; }

#endif
