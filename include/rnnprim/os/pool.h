/* A pool of threads that never waits for one that has not begun.
 *
 * The caller offers each worker a task, does its own, and then takes back the offers that are still
 * open. An idle thread spins briefly and then sleeps. One caller has the pool at a time. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>

#include "float_mode.h"
#include "governor.h"
#include "openmp.h"

enum {
    RP_MAX_WORKERS = 1024,
    /* Bridges the gap between two calls from Python. Waking a thread takes about as long. */
    RP_SPIN = 100 * RP_MICROSECOND,
    RP_AUDIT = RP_MILLISECOND, /* between a worker's reports to the governor, each a system call */
};

typedef void (*rp_task)(void *context, ptrdiff_t index, int worker);

typedef enum { RP_IDLE, RP_OFFERED, RP_TAKEN } rp_state;

/* Where a thread sleeps until a worker's state changes. */
typedef struct {
    atomic_bool occupied;
    _Atomic int64_t woken; /* when it was first asked to get up, or 0 */
    pthread_t sleeper;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} rp_bed;

typedef struct {
    _Alignas(128) _Atomic rp_state state; /* shares its cache line with the offer alone */
    rp_task task;
    void *context;
    ptrdiff_t count;
    int number, threads;
    _Alignas(128) rp_bed bed, callers_bed;
} rp_worker;

static struct {
    _Alignas(128) atomic_bool in_use;
    int threads; /* the caller is the first, so workers[0] stays empty */
    rp_worker *workers[RP_MAX_WORKERS];
    _Alignas(128) _Atomic ptrdiff_t next; /* the first task that nobody has */
} rp_pool = {.threads = 1};

static inline void rp_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool rp_spin_until(rp_worker *worker, rp_state wanted) {
    for (int64_t deadline = 0;;) {
        for (int look = 0; look < 64; look++, rp_relax())
            if (atomic_load_explicit(&worker->state, memory_order_acquire) == wanted) return true;
        int64_t now = rp_now();
        if (!deadline) deadline = now + RP_SPIN;
        if (now > deadline) return false;
    }
}

/* Returns when woken, whatever the state is by then, and gives the time of the first call to wake.
 * The sleeper writes `occupied` and then reads the state, and the waker does the reverse, so at
 * least one of them sees the other. */
static int64_t rp_sleep(rp_bed *bed, rp_worker *worker, rp_state wanted) {
    pthread_mutex_lock(&bed->mutex);
    bed->sleeper = pthread_self();
    bed->woken = 0;
    bed->occupied = true;
    while (worker->state != wanted && bed->occupied)
        pthread_cond_wait(&bed->condition, &bed->mutex);
    bed->occupied = false;
    int64_t woken = bed->woken ? bed->woken : rp_now();
    pthread_mutex_unlock(&bed->mutex);
    return woken;
}

/* Linux tends to wake a thread on the waker's own CPU, in a virtual machine even beside an idle
 * one, and moves it only milliseconds later. So that CPU is barred for the moment of waking. The
 * caller holds the mutex, which keeps the sleeper from going on before it has its CPUs back. */
static void rp_wake_elsewhere(rp_bed *bed) {
#if defined(__linux__) && defined(CPU_SET)
    cpu_set_t allowed, others;
    int here = sched_getcpu();
    if (here >= 0 && pthread_getaffinity_np(bed->sleeper, sizeof allowed, &allowed) == 0) {
        others = allowed;
        CPU_CLR(here, &others);
        if (CPU_COUNT(&others) && !pthread_setaffinity_np(bed->sleeper, sizeof others, &others)) {
            pthread_cond_signal(&bed->condition);
            pthread_setaffinity_np(bed->sleeper, sizeof allowed, &allowed);
            return;
        }
    }
#endif
    pthread_cond_signal(&bed->condition);
}

/* The time that this takes is lost, and is long if the sleeper gets the waker's own core. */
static inline void rp_wake(rp_bed *bed) {
    if (!bed->occupied) return;
    int64_t now = rp_now();
    pthread_mutex_lock(&bed->mutex);
    if (bed->occupied) {
        bed->woken = now;
        bed->occupied = false;
        rp_wake_elsewhere(bed);
    }
    pthread_mutex_unlock(&bed->mutex);
    rp_account(0, rp_now() - now);
}

/* The task with the thread's own number, which keeps its data in one cache, then any others. */
static inline void rp_run_tasks(rp_task task, void *context, ptrdiff_t count, int threads,
                                int number) {
    task(context, number, number);
    if (count > threads)
        for (ptrdiff_t index; (index = rp_pool.next++) < count;) task(context, index, number);
}

static void *rp_serve(void *argument) {
    rp_worker *self = argument;
    rp_take_place(self->number);
    rp_set_float_mode(RP_FLUSHING_MODE);
    for (int64_t now = rp_now(), since = now, ran = rp_time_run();;) {
        const int64_t idle = now;
        bool awake = rp_spin_until(self, RP_OFFERED);
        rp_state offered = RP_OFFERED;
        if (awake && atomic_compare_exchange_strong(&self->state, &offered, RP_TAKEN)) {
            rp_run_tasks(self->task, self->context, self->count, self->threads, self->number);
            self->state = RP_IDLE;
            rp_wake(&self->callers_bed);
        }
        now = rp_now();
        if (awake && now - since < RP_AUDIT) continue;
        if (!awake) now = idle + RP_SPIN; /* what it lost while nobody wanted it did no harm */
        int64_t running = rp_time_run() - ran;
        int64_t lost = rp_most(now - since - running, 0);
        rp_account(running - (awake ? 0 : RP_SPIN), lost);
        ran += running;
        /* One that shares its core may share it with the caller, who will wake it elsewhere. */
        since = awake && lost < running ? now : rp_sleep(&self->bed, self, RP_OFFERED);
        now = rp_now();
    }
    return NULL;
}

/* A thread that signals pass by, so that they reach Python's. */
static bool rp_start_thread(pthread_t *thread, void *(*function)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, NULL, function, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static bool rp_add_worker(void) {
    const rp_bed empty = {.mutex = PTHREAD_MUTEX_INITIALIZER,
                          .condition = PTHREAD_COND_INITIALIZER};
    pthread_t thread;
    rp_worker *worker = aligned_alloc(_Alignof(rp_worker), sizeof(rp_worker));
    if (worker)
        *worker = (rp_worker){.number = rp_pool.threads, .bed = empty, .callers_bed = empty};
    if (!worker || !rp_start_thread(&thread, rp_serve, worker)) {
        free(worker);
        rp_account(0, RP_LONGEST_WAIT); /* so that it is not tried at every step */
        return false;
    }
    pthread_detach(thread);
    rp_pool.workers[rp_pool.threads++] = worker;
    return true;
}

/* Runs `count` tasks, no fewer than `threads`. Runs none, and says so, if the pool is in use. */
static bool rp_share_out(rp_task task, void *context, ptrdiff_t count, int threads) {
    if (atomic_exchange_explicit(&rp_pool.in_use, true, memory_order_acquire)) return false;
    while (rp_pool.threads < threads && rp_add_worker()) {
    }
    threads = (int)rp_least(threads, rp_pool.threads);
    if (count > threads) rp_pool.next = threads;
    for (int number = 1; number < threads; number++) {
        rp_worker *worker = rp_pool.workers[number];
        worker->task = task, worker->context = context;
        worker->count = count, worker->threads = threads;
        worker->state = RP_OFFERED;
        rp_wake(&worker->bed);
    }
    rp_run_tasks(task, context, count, threads, 0);
    for (int number = 1; number < threads; number++) {
        rp_state offered = RP_OFFERED;
        _Atomic rp_state *state = &rp_pool.workers[number]->state;
        if (*state == offered && atomic_compare_exchange_strong(state, &offered, RP_IDLE))
            task(context, number, 0);
    }
    for (int number = 1; number < threads; number++) {
        rp_worker *worker = rp_pool.workers[number];
        while (!rp_spin_until(worker, RP_IDLE)) {
            int64_t woken = rp_sleep(&worker->callers_bed, worker, RP_IDLE);
            rp_account(0, rp_now() - woken);
        }
    }
    atomic_store_explicit(&rp_pool.in_use, false, memory_order_release);
    return true;
}

/* A child of `fork` has none of the workers, and starts its own. */
static void rp_forget_workers(void) {
    while (rp_pool.threads > 1) free(rp_pool.workers[--rp_pool.threads]);
    rp_pool.in_use = false;
}

static void *rp_stand_by(void *mutex) {
    pthread_mutex_lock(mutex);
    pthread_mutex_unlock(mutex);
    return NULL;
}

/* Whether the system grants this many more threads. OpenMP ends the process where it does not. */
static bool rp_can_start(int count) {
    pthread_t threads[RP_MAX_WORKERS];
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    int started = 0;
    pthread_mutex_lock(&mutex);
    while (started < count && rp_start_thread(&threads[started], rp_stand_by, &mutex)) started++;
    pthread_mutex_unlock(&mutex);
    for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
    return started == count;
}
