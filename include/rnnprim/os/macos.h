/* system.h on macOS, which has neither CPU affinity nor transparent huge pages. */
#pragma once

#include <stdio.h>
#include <sys/sysctl.h>

#include "posix.h"

#define RP_HAS_HUGE_PAGES 0
static inline void rp_notify(rp_condition *c, rp_thread thread) { pthread_cond_signal(c); }
static inline void rp_bind_thread(const int *cpus, int count) {}

/* False too where the system is too old to know the name. */
static inline bool rp_has_feature(const char *name) {
    int present = 0;
    size_t size = sizeof present;
    sysctlbyname(name, &present, &size, NULL, 0);
    return present;
}

/* macOS starts to save a thread's AVX-512 registers at their first use, so XCR0 does not show them
 * yet. Before Darwin 21.3 (macOS 12.2), a signal could corrupt the mask registers. */
static inline bool rp_saves_zmm(bool in_xcr0) {
    int major = 0, minor = 0;
    char release[64] = "";
    size_t length = sizeof release - 1;
    sysctlbyname("kern.osrelease", release, &length, NULL, 0);
    sscanf(release, "%d.%d", &major, &minor);
    return rp_has_feature("hw.optional.avx512f") && (major > 21 || (major == 21 && minor >= 3));
}

static inline void rp_probe_system(rp_flag_sink found, void *context) {
    found(context, "asimd", true);
    found(context, "asimddp", rp_has_feature("hw.optional.arm.FEAT_DotProd"));
}
