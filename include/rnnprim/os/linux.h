/* system.h on Linux, with glibc or musl. Python.h comes first, and defines _GNU_SOURCE. */
#pragma once

#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "posix.h"

/* Linux tends to wake a thread on the waker's own CPU, in a virtual machine even beside an idle
 * one, and moves it only milliseconds later. So that CPU is barred for the moment of waking. The
 * caller's mutex keeps the thread from going on before it has its CPUs back. */
static inline void rp_notify(rp_condition *condition, rp_thread thread) {
    cpu_set_t allowed, others;
    int here = sched_getcpu();
    if (here >= 0 && pthread_getaffinity_np(thread, sizeof allowed, &allowed) == 0) {
        others = allowed;
        CPU_CLR(here, &others);
        if (CPU_COUNT(&others) && !pthread_setaffinity_np(thread, sizeof others, &others)) {
            pthread_cond_signal(condition);
            pthread_setaffinity_np(thread, sizeof allowed, &allowed);
            return;
        }
    }
    pthread_cond_signal(condition);
}

static inline void rp_bind_thread(const int *cpus, int count) {
    cpu_set_t set;
    CPU_ZERO(&set);
    while (count--) CPU_SET(cpus[count], &set);
    sched_setaffinity(0, sizeof set, &set);
}

#define RP_HAS_HUGE_PAGES 1
static inline size_t rp_page_size(void) { return (size_t)getpagesize(); }
static inline void rp_unmap_pages(void *pages, size_t size) { munmap(pages, size); }
static inline void rp_advise_huge(void *pages, size_t size) { madvise(pages, size, MADV_HUGEPAGE); }

/* Pages, or NULL. Any run of them may be unmapped by itself. */
static inline void *rp_map_pages(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static inline bool rp_saves_zmm(bool in_xcr0) { return in_xcr0; }

/* The bits are Linux's ABI. Their names vary with the C library and its age. */
static inline void rp_probe_system(rp_flag_sink found, void *context) {
#if defined(__aarch64__)
    found(context, "asimd", getauxval(AT_HWCAP) >> 1 & 1);
    found(context, "asimddp", getauxval(AT_HWCAP) >> 20 & 1);
#elif defined(__s390x__)
    found(context, "vx", getauxval(AT_HWCAP) >> 11 & 1);
    found(context, "vxe", getauxval(AT_HWCAP) >> 13 & 1);
#endif
}
