/* system.h on Windows. */
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

#define RP_EXPORT __declspec(dllexport)
#define RP_HAS_HUGE_PAGES 0 /* large pages need a privilege that users do not have */

static inline int64_t rp_now(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    const int64_t second = 1000000000, rate = frequency.QuadPart;
    return ticks.QuadPart / rate * second + ticks.QuadPart % rate * second / rate;
}

/* A thread's CPU time advances only at the scheduler's tick, every 15 ms, and the governor would
 * take the gaps for lost time. So a thread counts as running whenever it is not in `rp_wait`, and
 * the governor sees a crowded machine only by how long threads take to wake. */
static _Thread_local int64_t rp_time_waited;
static inline int64_t rp_time_run(void) { return rp_now() - rp_time_waited; }

typedef HANDLE rp_thread;
typedef SRWLOCK rp_mutex;
typedef CONDITION_VARIABLE rp_condition;
#define RP_NEW_MUTEX SRWLOCK_INIT
#define RP_NEW_CONDITION CONDITION_VARIABLE_INIT
#define RP_THREAD_FUNCTION(name, argument) unsigned name(void *argument)

static inline void rp_lock(rp_mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void rp_unlock(rp_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static inline void rp_notify(rp_condition *c, rp_thread thread) { WakeConditionVariable(c); }

static inline void rp_wait(rp_condition *condition, rp_mutex *mutex) {
    const int64_t start = rp_now();
    SleepConditionVariableSRW(condition, mutex, INFINITE, 0);
    rp_time_waited += rp_now() - start;
}

static inline bool rp_start_thread(rp_thread *thread, unsigned (*function)(void *),
                                   void *argument) {
    *thread = (HANDLE)_beginthreadex(NULL, RP_STACK_BYTES, function, argument,
                                     STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return *thread != NULL;
}

static inline rp_thread rp_this_thread(void) { return GetCurrentThread(); }
static inline void rp_detach(rp_thread thread) { CloseHandle(thread); }

static inline void rp_join(rp_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

static inline int rp_confined_cpus(void) {
    DWORD_PTR process = 0, system = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &process, &system);
    return process == system ? 0 : __builtin_popcountll(process);
}

static inline void rp_bind_thread(const int *cpus, int count) {} /* only OpenMP's places ask */
static inline void rp_on_fork(void (*before)(void), void (*in_child)(void)) {}

static inline void *rp_allocate(size_t alignment, size_t size) {
    return _aligned_malloc(size, alignment);
}

static inline void rp_free(void *block) { _aligned_free(block); }

static inline uint64_t rp_physical_memory(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    GlobalMemoryStatusEx(&status);
    return status.ullTotalPhys;
}

/* Windows sets the bits of XCR0 for the registers that it saves. */
static inline bool rp_saves_zmm(bool in_xcr0) { return in_xcr0; }
static inline void rp_probe_system(rp_flag_sink found, void *context) {}
