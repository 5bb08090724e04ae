/* A pool of threads that never waits for one that has not begun.
 *
 * The caller offers each worker a task, does its own, and then takes back the offers that are still
 * open. An idle thread spins briefly and then sleeps. One caller has the pool at a time. */
#pragma once

#include "float_mode.h"
#include "governor.h"
#include "openmp.h"

enum {
    RP_MAX_WORKERS = 1024,
    /* Bridges the gap between two calls from Python. Waking a thread takes about as long. */
    RP_SPIN = 100 * RP_MICROSECOND,
    RP_REPORT_PERIOD =
        RP_MILLISECOND, /* between a worker's reports to the governor, each a system call */
};

typedef void (*rp_task)(void *context, ptrdiff_t index, int worker);

typedef enum { RP_IDLE, RP_OFFERED, RP_TAKEN } rp_state;

/* Where a thread sleeps until a worker's state changes. */
typedef struct {
    atomic_bool has_waiter;
    _Atomic int64_t woken; /* when it was first notified, or 0 */
    rp_thread waiter;
    rp_mutex mutex;
    rp_condition condition;
} rp_wait_slot;

typedef struct {
    _Alignas(128) _Atomic rp_state state; /* shares its cache line with the offer alone */
    rp_task task;
    void *context;
    ptrdiff_t count;
    int number, threads;
    _Alignas(128) rp_wait_slot slot, caller_slot;
} rp_worker;

static struct {
    _Alignas(128) atomic_bool in_use;
    int threads; /* the caller is the first, so workers[0] stays empty */
    rp_worker *workers[RP_MAX_WORKERS];
    _Alignas(128) _Atomic ptrdiff_t next; /* the first task that nobody has */
} rp_pool = {.threads = 1};

static inline void rp_spin_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool rp_spin_until(rp_worker *worker, rp_state wanted) {
    for (int64_t deadline = 0;;) {
        for (int look = 0; look < 64; look++, rp_spin_pause())
            if (atomic_load_explicit(&worker->state, memory_order_acquire) == wanted) return true;
        int64_t now = rp_now();
        if (!deadline) deadline = now + RP_SPIN;
        if (now > deadline) return false;
    }
}

/* Returns when woken, whatever the state is by then, and gives the time of the first call to wake.
 * The waiter writes `has_waiter` and then reads the state, and the waker does the reverse, so at
 * least one of them sees the other. */
static int64_t rp_sleep(rp_wait_slot *slot, rp_worker *worker, rp_state wanted) {
    rp_lock(&slot->mutex);
    slot->waiter = rp_this_thread();
    slot->woken = 0;
    slot->has_waiter = true;
    while (worker->state != wanted && slot->has_waiter) rp_wait(&slot->condition, &slot->mutex);
    slot->has_waiter = false;
    int64_t woken = slot->woken ? slot->woken : rp_now();
    rp_unlock(&slot->mutex);
    return woken;
}

/* The time that this takes is lost, and is long if the waiter gets the waker's own core. */
static inline void rp_wake(rp_wait_slot *slot) {
    if (!slot->has_waiter) return;
    int64_t now = rp_now();
    rp_lock(&slot->mutex);
    if (slot->has_waiter) {
        slot->woken = now;
        slot->has_waiter = false;
        rp_notify(&slot->condition, slot->waiter);
    }
    rp_unlock(&slot->mutex);
    rp_account(0, rp_now() - now);
}

/* The task with the thread's own number, which keeps its data in one cache, then any others. */
static inline void rp_run_tasks(rp_task task, void *context, ptrdiff_t count, int threads,
                                int number) {
    task(context, number, number);
    if (count > threads)
        for (ptrdiff_t index; (index = rp_pool.next++) < count;) task(context, index, number);
}

static RP_THREAD_FUNCTION(rp_worker_loop, argument) {
    rp_worker *self = argument;
    rp_bind_to_place(self->number);
    rp_set_float_mode(RP_FLUSHING_MODE);
    for (int64_t now = rp_now(), since = now, ran = rp_time_run();;) {
        const int64_t idle = now;
        bool awake = rp_spin_until(self, RP_OFFERED);
        rp_state offered = RP_OFFERED;
        if (awake && atomic_compare_exchange_strong(&self->state, &offered, RP_TAKEN)) {
            rp_run_tasks(self->task, self->context, self->count, self->threads, self->number);
            self->state = RP_IDLE;
            rp_wake(&self->caller_slot);
        }
        now = rp_now();
        if (awake && now - since < RP_REPORT_PERIOD) continue;
        if (!awake) now = idle + RP_SPIN; /* what it lost while nobody wanted it did no harm */
        int64_t running = rp_time_run() - ran;
        int64_t lost = rp_max(now - since - running, 0);
        rp_account(running - (awake ? 0 : RP_SPIN), lost);
        ran += running;
        /* One that shares its core may share it with the caller, who will wake it elsewhere. */
        since = awake && lost < running ? now : rp_sleep(&self->slot, self, RP_OFFERED);
        now = rp_now();
    }
    return 0;
}

static bool rp_add_worker(void) {
    const rp_wait_slot empty = {.mutex = RP_NEW_MUTEX, .condition = RP_NEW_CONDITION};
    rp_thread thread;
    rp_worker *worker = rp_allocate(_Alignof(rp_worker), sizeof(rp_worker));
    if (worker)
        *worker = (rp_worker){.number = rp_pool.threads, .slot = empty, .caller_slot = empty};
    if (!worker || !rp_start_thread(&thread, rp_worker_loop, worker)) {
        rp_free(worker);
        rp_account(0, RP_LONGEST_WAIT); /* so that it is not tried at every step */
        return false;
    }
    rp_detach(thread);
    rp_pool.workers[rp_pool.threads++] = worker;
    return true;
}

/* Runs `count` tasks, no fewer than `threads`. Runs none, and says so, if the pool is in use. */
static bool rp_share_out(rp_task task, void *context, ptrdiff_t count, int threads) {
    if (atomic_exchange_explicit(&rp_pool.in_use, true, memory_order_acquire)) return false;
    while (rp_pool.threads < threads && rp_add_worker()) {
    }
    threads = (int)rp_min(threads, rp_pool.threads);
    if (count > threads) rp_pool.next = threads;
    for (int number = 1; number < threads; number++) {
        rp_worker *worker = rp_pool.workers[number];
        worker->task = task, worker->context = context;
        worker->count = count, worker->threads = threads;
        worker->state = RP_OFFERED;
        rp_wake(&worker->slot);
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
            int64_t woken = rp_sleep(&worker->caller_slot, worker, RP_IDLE);
            rp_account(0, rp_now() - woken);
        }
    }
    atomic_store_explicit(&rp_pool.in_use, false, memory_order_release);
    return true;
}

/* A child of `fork` has none of the workers, and starts its own. */
static void rp_forget_workers(void) {
    while (rp_pool.threads > 1) rp_free(rp_pool.workers[--rp_pool.threads]);
    rp_pool.in_use = false;
}

static RP_THREAD_FUNCTION(rp_pass_mutex, mutex) {
    rp_lock(mutex);
    rp_unlock(mutex);
    return 0;
}

/* Whether the system grants this many more threads. OpenMP ends the process where it does not. */
static bool rp_can_start(int count) {
    rp_thread threads[RP_MAX_WORKERS];
    rp_mutex mutex = RP_NEW_MUTEX;
    int started = 0;
    rp_lock(&mutex);
    while (started < count && rp_start_thread(&threads[started], rp_pass_mutex, &mutex)) started++;
    rp_unlock(&mutex);
    for (int i = 0; i < started; i++) rp_join(threads[i]);
    return started == count;
}
