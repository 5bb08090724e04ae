/* What the threads need of OpenMP beyond `prange`, and its meaning in a build without. */
#pragma once

#include "system.h"

#ifdef _OPENMP
#include <omp.h>

#define RP_HAS_OPENMP 1
static inline int rp_in_parallel(void) { return omp_in_parallel(); }
static inline int rp_processors(void) { return omp_get_num_procs(); }

/* Ends the calling thread's OpenMP team. The next region starts a new one. */
static inline void rp_end_openmp_team(void) { omp_pause_resource_all(omp_pause_soft); }

/* Under OMP_PROC_BIND or OMP_PLACES, OpenMP has tied the first thread to one place, and a new
 * thread inherits that. This moves the calling one to the place that has its number. */
static inline void rp_bind_to_place(int number) {
    enum { MOST_CPUS = 1024 };
    int places = omp_get_num_places(), cpus[MOST_CPUS];
    int count = places ? omp_get_place_num_procs(number % places) : 0;
    if (omp_get_proc_bind() == omp_proc_bind_false || count < 1 || count > MOST_CPUS) return;
    omp_get_place_proc_ids(number % places, cpus);
    rp_bind_thread(cpus, count);
}

#else

#define RP_HAS_OPENMP 0
static inline int rp_in_parallel(void) { return 0; }
static inline int rp_processors(void) { return 1; }
static inline void rp_end_openmp_team(void) {}
static inline void rp_bind_to_place(int number) {}

#endif

/* Exported, so that threadpoolctl can tell this library from others of its name. */
RP_EXPORT int rnnprim_thread_limit = 1;
