/* What the thread team needs of OpenMP beyond `prange`, and its meaning in a build without. */
#pragma once

#ifdef _OPENMP
#include <omp.h>

#define RP_HAS_OPENMP 1
static inline int rp_in_parallel(void) { return omp_in_parallel(); }
static inline int rp_team_size(void) { return omp_get_num_threads(); }
static inline int rp_processors(void) { return omp_get_num_procs(); }
static inline void rp_barrier(void) {
#pragma omp barrier
}

#else

#define RP_HAS_OPENMP 0
static inline int rp_in_parallel(void) { return 0; }
static inline int rp_team_size(void) { return 1; }
static inline int rp_processors(void) { return 1; }
static inline void rp_barrier(void) {}

#endif

/* Exported, so that threadpoolctl can tell this library from others of its name. */
__attribute__((visibility("default"))) int rnnprim_thread_limit = 1;
