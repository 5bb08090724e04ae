/* What rnnprim asks of the operating system. Each system's file defines all of these:
 *
 *   rp_now()                       nanoseconds, from a clock that never goes back
 *   rp_time_run()                  nanoseconds for which the calling thread has had a core
 *   rp_mutex, rp_condition         which start as RP_NEW_MUTEX and RP_NEW_CONDITION
 *   rp_lock, rp_unlock, rp_wait    as in POSIX
 *   rp_notify(condition, thread)   wakes that thread, which waits for it; the caller has the mutex
 *   rp_start_thread(&thread, function, argument), then rp_join or rp_detach; rp_this_thread()
 *   RP_THREAD_FUNCTION(name, argument)   the head of such a function, which returns 0
 *   rp_bind_thread(cpus, count)    keeps the calling thread on these CPUs, where the system can
 *   rp_confined_cpus()             how many the process is kept to, if Python cannot tell; or 0
 *   rp_on_fork(before, in_child)   registers handlers, where there is a `fork`
 *   rp_allocate(alignment, size)   memory for rp_free, or NULL
 *   rp_physical_memory()           in bytes
 *   RP_HAS_HUGE_PAGES              if so, it has the four functions at the end of this file
 *   rp_saves_zmm(in_xcr0)          on x86: whether threads keep their AVX-512 registers
 *   rp_probe_system(found, context)   elsewhere: reports the CPU's flags
 *   RP_EXPORT                      makes a symbol visible to other libraries
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Called with each flag, spelt as py-cpuinfo spells it, and whether it is usable. */
typedef void (*rp_flag_sink)(void *context, const char *flag, int usable);

/* The least that a worker gets. A kernel's frame may take 70 KB, and musl would give it 128. */
enum { RP_STACK_BYTES = 1 << 20 };

#if defined(_WIN32)
#include "win32.h"
#elif defined(__APPLE__)
#include "macos.h"
#elif defined(__linux__)
#include "linux.h"
#else
#include "unix.h"
#endif

#if !RP_HAS_HUGE_PAGES
static inline size_t rp_page_size(void) { return 1; }
static inline void *rp_map_pages(size_t size) { return NULL; }
static inline void rp_unmap_pages(void *pages, size_t size) {}
static inline void rp_advise_huge(void *pages, size_t size) {}
#endif
