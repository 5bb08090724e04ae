/* The recurrences compute on tiles of f32 in their scratch. `convert` fills and empties those, so
 * the caller's strides and types do not matter to the arithmetic. */
#pragma once

#include "../graph/functions.h"
#include "calls.h"

enum { CHUNK = RP_CHECKPOINT_STEPS };

/* Deals out scratch. From address 0 it adds up the size. */
INLINE float *take(uintptr_t *next, ptrdiff_t floats) {
    const uintptr_t start = *next;
    *next += 4 * rp_round_up(floats, RP_PANEL);
    return (float *)start;
}

INLINE rp_rows take_rows(uintptr_t *next, ptrdiff_t rows, ptrdiff_t stride) {
    return (rp_rows){take(next, rows * stride), stride};
}

INLINE float *row_of(rp_rows tile, ptrdiff_t row) { return tile.data + row * tile.stride; }

INLINE void clear(rp_rows tile, ptrdiff_t rows) { memset(tile.data, 0, 4 * rows * tile.stride); }

/* A block of the matrix that a tensor has for one row of the batch and one part. */
typedef struct {
    ptrdiff_t row, part, top, left, height, width;
} block;

INLINE block in_part(block b, ptrdiff_t part) {
    b.part = part;
    return b;
}

INLINE rp_view view_of(const rp_tensor *x, block b) {
    const ptrdiff_t *s = x->strides;
    char *data = x->data + b.row * s[0] + b.part * s[1] + b.top * s[2] + b.left * s[3];
    return (rp_view){data, b.height, b.width, s[2], s[3], {x->type, 1, 0}};
}

/* The same memory, with each matrix transposed. */
INLINE rp_tensor transposed(const rp_tensor *x) {
    const ptrdiff_t *s = x->strides;
    return (rp_tensor){x->data, {s[0], s[1], s[3], s[2]}, x->type};
}

/* A single step has many blocks of one row, for which `convert` would mostly choose its way. */
INLINE bool is_plain_row(const rp_tensor *x, block b) {
    return b.height == 1 && x->type == RP_F32 && x->strides[3] == 4;
}

OUTLINE void clear_block(rp_rows tile, ptrdiff_t height, ptrdiff_t width) {
    for (ptrdiff_t i = 0; i < height; i++) memset(row_of(tile, i), 0, 4 * width);
}

INLINE void fetch(const rp_worker *worker, rp_rows tile, const rp_tensor *x, block b) {
    if (!x->data) {
        clear_block(tile, b.height, b.width);
    } else if (is_plain_row(x, b)) {
        memcpy(tile.data, view_of(x, b).data, 4 * b.width);
    } else {
        const rp_view to = rp_view_of(tile, b.height, b.width), from = view_of(x, b);
        worker->kernels->convert(&to, &from);
    }
}

INLINE void deliver(const rp_worker *worker, const rp_tensor *x, block b, rp_rows tile) {
    if (!x->data) return;
    const rp_view to = view_of(x, b), from = rp_view_of(tile, b.height, b.width);
    worker->kernels->convert(&to, &from);
}

/* Memory that the next chunk will read or write. Its short runs are too many for the CPU to
 * foresee, so the arithmetic asks for a few lines at each step, and then no copy has to wait. */
enum { LINE_BYTES = 64, MOST_FORECASTS = 12 };

typedef struct {
    rp_prefetch blocks[MOST_FORECASTS];
    ptrdiff_t count, lines, lines_per_step;
} forecast;

OUTLINE void expect(forecast *f, const rp_tensor *x, block b) {
    if (!x->data) return;
    rp_view v = view_of(x, b);
    const ptrdiff_t size = rp_size_of(x->type);
    if (v.column_stride != size) v = rp_transposed(&v);
    if (v.column_stride != size) return;
    if (v.row_stride == v.columns * size) v.columns *= v.rows, v.rows = 1;
    const uintptr_t skipped = (uintptr_t)v.data % LINE_BYTES;
    const ptrdiff_t bytes = skipped + v.columns * size;
    f->blocks[f->count++] =
        (rp_prefetch){(uintptr_t)v.data - skipped, v.rows, bytes, v.row_stride, 0};
    f->lines += v.rows * divide_up(bytes, LINE_BYTES);
}

INLINE void start_forecast(forecast *f) { f->count = f->lines = 0; }

INLINE void spread_over(forecast *f, ptrdiff_t steps) {
    f->lines_per_step = divide_up(f->lines, steps);
}

/* The next few blocks, for a product to fetch between its tiles; or NULL. */
INLINE rp_prefetch *prefetches_of(forecast *f) {
    while (f->count && !f->blocks[f->count - 1].runs) f->count--;
    for (ptrdiff_t i = f->count; i < RP_PREFETCHES; i++) f->blocks[i].runs = 0;
    return f->count ? f->blocks + f->count - min(f->count, RP_PREFETCHES) : NULL;
}

INLINE void look_ahead(forecast *f) {
    for (ptrdiff_t left = f->lines_per_step; left > 0 && f->count;) {
        rp_prefetch *e = &f->blocks[f->count - 1];
        ptrdiff_t done = e->done;
        for (; left > 0 && done < e->bytes; left--, done += LINE_BYTES)
            __builtin_prefetch((const char *)(e->start + done), 0, 2);
        e->done = done;
        if (done < e->bytes) break;
        e->done = 0, e->start += e->stride;
        if (--e->runs == 0) f->count--;
    }
}

/* Lane i has the sum of the lanes of v[i % count], where count is a constant power of two. Each
 * round halves the vectors, by adding the halves of each and interleaving two such sums. */
INLINE vec sums_of_lanes(vec *v, int count) {
    UNROLL
    for (int round = 1; round <= __builtin_ctz(count); round++) {
        const int half = count >> round;
        UNROLL
        for (int i = 0; i < half; i++) {
            vec low, high;
            zip(v[i], v[i + half], &low, &high);
            v[i] = low + high;
        }
    }
    UNROLL
    for (int round = __builtin_ctz(count); round < __builtin_ctz(LANES); round++)
        v[0] += swap_lanes(v[0], 1 << round);
    return v[0];
}
