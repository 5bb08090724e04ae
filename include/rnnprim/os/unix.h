/* system.h on any other POSIX system. */
#pragma once

#include "posix.h"

#define RP_HAS_HUGE_PAGES 0
static inline void rp_notify(rp_condition *c, rp_thread thread) { pthread_cond_signal(c); }
static inline void rp_bind_thread(const int *cpus, int count) {}
static inline bool rp_saves_zmm(bool in_xcr0) { return in_xcr0; }
static inline void rp_probe_system(rp_flag_sink found, void *context) {}
