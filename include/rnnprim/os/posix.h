/* The part of system.h that all POSIX systems share. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define RP_EXPORT __attribute__((visibility("default")))

static inline int64_t rp_read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static inline int64_t rp_now(void) { return rp_read_clock(CLOCK_MONOTONIC); }
static inline int64_t rp_time_run(void) { return rp_read_clock(CLOCK_THREAD_CPUTIME_ID); }

typedef pthread_t rp_thread;
typedef pthread_mutex_t rp_mutex;
typedef pthread_cond_t rp_condition;
#define RP_NEW_MUTEX PTHREAD_MUTEX_INITIALIZER
#define RP_NEW_CONDITION PTHREAD_COND_INITIALIZER
#define RP_THREAD_FUNCTION(name, argument) void *name(void *argument)

static inline void rp_lock(rp_mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void rp_unlock(rp_mutex *mutex) { pthread_mutex_unlock(mutex); }
static inline void rp_wait(rp_condition *c, rp_mutex *mutex) { pthread_cond_wait(c, mutex); }
static inline rp_thread rp_this_thread(void) { return pthread_self(); }
static inline void rp_join(rp_thread thread) { pthread_join(thread, NULL); }
static inline void rp_detach(rp_thread thread) { pthread_detach(thread); }

/* The thread blocks all signals, so that they reach Python's. */
static inline bool rp_start_thread(rp_thread *thread, void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    size_t stack = 0;
    if (pthread_attr_init(&attributes)) return false;
    pthread_attr_getstacksize(&attributes, &stack);
    if (stack < RP_STACK_BYTES) pthread_attr_setstacksize(&attributes, RP_STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, &attributes, function, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

static inline int rp_confined_cpus(void) { return 0; }

static inline void rp_on_fork(void (*before)(void), void (*in_child)(void)) {
    pthread_atfork(before, NULL, in_child);
}

static inline void *rp_allocate(size_t alignment, size_t size) {
    void *block;
    return posix_memalign(&block, alignment, size) ? NULL : block;
}

static inline void rp_free(void *block) { free(block); }

static inline uint64_t rp_physical_memory(void) {
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
}
