/* The table of linear recurrences that each target exports, and the types of their arguments. */
#pragma once

#include "../kernels.h"

enum {
    RP_CHECKPOINT_STEPS = 16, /* balances the states that training keeps against those it replays */
    RP_BAND = 64,             /* channels of a scan's task, which share one reading of B and C */
    RP_STRIP = 32,            /* an attention's columns are dealt among tasks in these units */
};

/* A matrix for each row of the batch and each part, such as a head, in the caller's memory.
 * Strides are in bytes. NULL data is absent: it reads as zeros, and takes no writing. */
typedef struct {
    char *data;
    ptrdiff_t strides[4];
    rp_type type;
} rp_tensor;

/* Each tensor's axes are given as (row, part, matrix rows, matrix columns), with 1 for none. */
typedef struct {
    rp_tensor u, delta, z, y; /* (row, 1, step, channel) */
    rp_tensor A;              /* (1, 1, state, channel) */
    rp_tensor B, C;           /* (row, group, step, state); or, if it is fixed, as A */
    rp_tensor D, bias;        /* (1, 1, 1, channel) */
    rp_tensor first, last;    /* (row, 1, state, channel) */
} rp_scan_tensors;

/* Mamba's recurrence. Channels come in runs that read one group of B and one of C, and each task
 * has one band of a run in one row. Every task writes its own terms of a shared gradient: those of
 * A, D, the bias and a fixed B or C for each row, and those of any other B or C for each band. */
typedef struct {
    ptrdiff_t rows, steps, channels, states, run;
    ptrdiff_t b_groups, c_groups; /* 0 if it is fixed: the same at every step */
    bool softplus;
    rp_scan_tensors values, gradients;
    rp_tensor checkpoints; /* (row, chunk, state, channel): after each chunk but the last */
} rp_scan;

typedef struct {
    rp_tensor q, k, decay; /* (row, head, step, key), or with one key for a decay of the head */
    rp_tensor v, o;        /* (row, head, step, column) */
    rp_tensor beta;        /* (row, head, step, 1) */
    rp_tensor first, last; /* (row, head, key, column) */
} rp_attention_tensors;

/* Linear attention. k may have fewer heads than the state, and q fewer or more; o has the larger
 * count. A forward task has some columns of one head. A backward task has `heads_per_task` heads
 * that share q and k, and writes its terms of their gradients as one part. */
typedef struct {
    ptrdiff_t rows, steps, heads, q_heads, k_heads, keys, columns;
    ptrdiff_t columns_per_task, heads_per_task;
    bool decays_by_key;
    float scale;
    rp_attention_tensors values, gradients;
    rp_tensor checkpoints; /* (row, head and chunk, column, key): after each chunk but the last */
    rp_tensor errors;      /* as v: what beta multiplies, which training keeps */
    rp_tensor trail;       /* (row, step and head, key, column): after each of the last steps */
    ptrdiff_t trail_steps;
} rp_attention;

/* What a thread brings to its tasks. They ask `stops` now and then, and return early if it does. */
typedef struct rp_worker {
    const rp_kernels *kernels;
    char *scratch;
    int (*stops)(const struct rp_worker *);
} rp_worker;

/* The forward or backward pass over an rp_scan or an rp_attention. No axis is empty. */
typedef struct {
    ptrdiff_t (*tasks)(const void *call);
    ptrdiff_t (*scratch)(const void *call); /* bytes for each thread */
    double (*work)(const void *call);       /* in f32 operations */
    void (*run)(const void *call, ptrdiff_t task, const rp_worker *);
} rp_pass;

typedef struct rp_linear_kernels {
    rp_pass scan, scan_backward, attention, attention_backward;
} rp_linear_kernels;

static inline const rp_linear_kernels *rp_linear(const rp_kernels *kernels) {
    return kernels->linear;
}

static inline ptrdiff_t rp_checkpoints(ptrdiff_t steps) {
    return (steps - 1) / RP_CHECKPOINT_STEPS;
}

/* Of one row. */
static inline ptrdiff_t rp_bands(const rp_scan *c) {
    return c->channels / c->run * ((c->run + RP_BAND - 1) / RP_BAND);
}
