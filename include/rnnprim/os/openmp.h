/* What the threads need of OpenMP beyond `prange`, and its meaning in a build without. */
#pragma once

#ifdef _OPENMP
#include <omp.h>
#include <sched.h>

#define RP_HAS_OPENMP 1
static inline int rp_in_parallel(void) { return omp_in_parallel(); }
static inline int rp_processors(void) { return omp_get_num_procs(); }

/* Ends the calling thread's OpenMP team. The next region starts a new one. */
static inline void rp_dismiss_openmp(void) { omp_pause_resource_all(omp_pause_soft); }

#else

#define RP_HAS_OPENMP 0
static inline int rp_in_parallel(void) { return 0; }
static inline int rp_processors(void) { return 1; }
static inline void rp_dismiss_openmp(void) {}

#endif

/* Under OMP_PROC_BIND or OMP_PLACES, OpenMP has tied the first thread to one place, and a new
 * thread inherits that. This moves the calling one to the place that has its number. */
static inline void rp_take_place(int number) {
#if defined(_OPENMP) && defined(CPU_SET)
    int places = omp_get_num_places(), ids[CPU_SETSIZE];
    int count = places ? omp_get_place_num_procs(number % places) : 0;
    if (omp_get_proc_bind() == omp_proc_bind_false || count < 1 || count > CPU_SETSIZE) return;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    omp_get_place_proc_ids(number % places, ids);
    while (count--) CPU_SET(ids[count], &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
#else
    (void)number;
#endif
}

/* Exported, so that threadpoolctl can tell this library from others of its name. */
__attribute__((visibility("default"))) int rnnprim_thread_limit = 1;
