/* Decides whether threads pay at present. Results never depend on them, so this is only about time,
 * and a race between callers can at worst misjudge it. Times are in nanoseconds. */
#pragma once

#include <stdatomic.h>

#include "system.h"

enum {
    RP_MICROSECOND = 1000,
    RP_MILLISECOND = 1000 * RP_MICROSECOND,
    /* Time that a thread wanted a core and had none counts this many times the time that it ran,
     * since the others wait for it meanwhile. So threads need three quarters of their cores. */
    RP_PENALTY = 3,
    /* The most credit that good work earns. It outlasts a hiccup, but not a lasting neighbour. */
    RP_FULL_CREDIT = 30 * RP_MILLISECOND,
    /* One wait counts for this at most: a process that was stopped is not a crowded one. */
    RP_LONGEST_WAIT = 4 * RP_MILLISECOND,
    /* Once the credit is spent, calls back off to one thread: twice as long after each failure. */
    RP_TRIAL_CREDIT = 2 * RP_MILLISECOND,
    RP_SHORTEST_BACKOFF = 16 * RP_MILLISECOND,
    RP_LONGEST_BACKOFF = 1024 * RP_MILLISECOND,
};

static struct {
    _Atomic int64_t credit, backoff, backoff_until;
    atomic_bool disabled; /* for tests, which must get the threads that they ask for */
} rp_governor = {RP_FULL_CREDIT / 2, RP_SHORTEST_BACKOFF, 0, false};

static inline int64_t rp_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t rp_min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline bool rp_is_backing_off(void) {
    int64_t until = rp_governor.backoff_until;
    if (!until || rp_governor.disabled) return false;
    if (rp_now() < until) return true;
    rp_governor.credit = RP_TRIAL_CREDIT;
    rp_governor.backoff_until = 0;
    return false;
}

/* Books the time that a second thread `ran`, and the time that was `lost` for want of a core. */
static void rp_account(int64_t ran, int64_t lost) {
    if (rp_governor.backoff_until) return;
    int64_t credit = rp_governor.credit + ran - RP_PENALTY * rp_min(lost, RP_LONGEST_WAIT);
    rp_governor.credit = rp_min(credit, RP_FULL_CREDIT);
    if (credit >= RP_FULL_CREDIT) rp_governor.backoff = RP_SHORTEST_BACKOFF;
    if (credit < 0) {
        rp_governor.backoff_until = rp_now() + rp_governor.backoff;
        rp_governor.backoff = rp_min(2 * rp_governor.backoff, RP_LONGEST_BACKOFF);
    }
}

/* Recent work, as a bucket that leaks. Starting threads has a price, which work repays only if it
 * is long or comes often. */
typedef struct {
    _Atomic int64_t level, seen;
} rp_demand;

/* Pours `work` into a bucket that loses one part in `leak` of the time that passes, and tells
 * whether it holds the `price`. */
static bool rp_repays(rp_demand *demand, int64_t work, int64_t price, int leak) {
    int64_t now = rp_now(), left = demand->level - (now - demand->seen) / leak;
    int64_t level = rp_min(rp_max(left, 0) + work, 2 * price);
    atomic_store_explicit(&demand->level, level, memory_order_relaxed);
    atomic_store_explicit(&demand->seen, now, memory_order_relaxed);
    return level >= price || rp_governor.disabled;
}
