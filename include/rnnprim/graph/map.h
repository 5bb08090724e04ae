/* The interpreter of vector programs. Each instruction covers a tile that stays in L1, so that it
 * is decoded once for many vectors. An operand whose rows are dense is read where it lies, and any
 * other is first copied to a register. A register's rows are padded to whole vectors, except that
 * rows shorter than one vector follow each other with no gap. */
#pragma once

#include "functions.h"
#include "steps.h"

/* Bytes from one vector to the next, and from one row to the next. Either may be 0. */
typedef struct {
    char *data;
    ptrdiff_t step, pitch;
} operand;

INLINE float first_of(const char *p) {
    float value;
    memcpy(&value, p, sizeof value);
    return value;
}

/* Dense rows from dense rows, or with `repeats` each from one value. */
INLINE void move_rows(rp_view to, rp_view from, bool repeats) {
    const ptrdiff_t last = 4 * (to.columns - LANES);
    for (; to.rows > 0; to.rows--, to.data += to.row_stride, from.data += from.row_stride) {
        const vec same = splat(repeats ? first_of(from.data) : 0);
        if (last < 0) {
            store_part(to.data, repeats ? same : load_part(from.data, to.columns, same),
                       to.columns);
            continue;
        }
        for (ptrdiff_t i = 0; i < last; i += sizeof(vec))
            store(to.data + i, repeats ? same : load(from.data + i));
        store(to.data + last, repeats ? same : load(from.data + last));
    }
}

OUTLINE void move(const rp_kernels *kernels, ptrdiff_t rows, ptrdiff_t columns, operand to,
                  operand from) {
    const rp_view a = {to.data, rows, columns, to.pitch, to.step, {RP_F32, 1, 0}};
    const rp_view b = {from.data, rows, columns, from.pitch, from.step, {RP_F32, 1, 0}};
    if (to.step == 4 && from.step == 4)
        move_rows(a, b, false);
    else if (to.step == 4 && from.step == 0)
        move_rows(a, b, true);
    else
        kernels->convert(&a, &b);
}

#define EACH_VECTOR(name, result)                                                                  \
    case RP_DO_##name:                                                                             \
        for (; rows > 0; rows--) {                                                                 \
            char *p = x.data, *q = y.data, *r = z.data, *to = out.data;                            \
            for (ptrdiff_t left = vectors; left > 0; left--) {                                     \
                const vec a = load(p), b = load(q), c = load(r);                                   \
                (void)b, (void)c;                                                                  \
                store(to, result);                                                                 \
                p += x.step, q += y.step, r += z.step, to += out.step;                             \
            }                                                                                      \
            x.data += x.pitch, y.data += y.pitch, z.data += z.pitch, out.data += out.pitch;        \
        }                                                                                          \
        break

INLINE void compute(int operation, ptrdiff_t rows, ptrdiff_t vectors, operand out, operand x,
                    operand y, operand z) {
    if (vectors == 1) { /* then the rows make the inner loop */
        vectors = rows, rows = 1;
        out.step = out.pitch, x.step = x.pitch, y.step = y.pitch, z.step = z.pitch;
    }
    switch (operation) {
        EACH_VECTOR(add, a + b);
        EACH_VECTOR(subtract, a - b);
        EACH_VECTOR(multiply, a * b);
        EACH_VECTOR(divide, a / b);
        EACH_VECTOR(multiply_add, a * b + c);
        EACH_VECTOR(maximum, maximum(a, b));
        EACH_VECTOR(minimum, minimum(a, b));
        EACH_VECTOR(less, one_where(a < b));
        EACH_VECTOR(less_equal, one_where(a <= b));
        EACH_VECTOR(equal, one_where(a == b));
        EACH_VECTOR(where, choose(a == 0, c, b));
        EACH_VECTOR(absolute, absolute(a));
        EACH_VECTOR(floor, integer_below(a));
        EACH_VECTOR(rint, nearest_integer(a));
        EACH_VECTOR(sqrt, square_root(a));
        EACH_VECTOR(exp, natural_exponential(a));
        EACH_VECTOR(log, natural_logarithm(a));
        EACH_VECTOR(tanh, hyperbolic_tangent(a));
        EACH_VECTOR(logistic, logistic(a));
        EACH_VECTOR(erf, error_function(a));
        EACH_VECTOR(copy, a);
    }
}

typedef struct {
    const rp_map *map;
    const rp_kernels *kernels;
    const uintptr_t *bases;
    ptrdiff_t row, column, rows, columns, index[RP_MAX_AXES];
} tile;

/* Where a place's part of the tile starts. Here `step` goes from one element to the next. */
INLINE operand part_of(const tile *t, ptrdiff_t place) {
    const rp_view v = rp_matrix_at(&t->map->walk, place, t->bases, t->index);
    return (operand){v.data + t->row * v.row_stride + t->column * v.column_stride, v.column_stride,
                     v.row_stride};
}

INLINE void move_tile(const tile *t, operand to, operand from) {
    move(t->kernels, t->rows, t->columns, to, from);
}

INLINE void run_tile(const tile *t, char *registers) {
    const rp_map *m = t->map;
    const bool is_narrow = t->columns < LANES;
    const ptrdiff_t rows = is_narrow ? 1 : t->rows, floats = t->columns * (is_narrow ? t->rows : 1);
    const ptrdiff_t vectors = (size_t)(floats + LANES - 1) / LANES;
    const ptrdiff_t pitch = is_narrow ? 4 * t->columns : vectors * (ptrdiff_t)sizeof(vec);
    const bool is_whole = floats % LANES == 0;
    operand held[RP_REGISTERS];
    for (const rp_instruction *i = m->code, *end = i + m->length; i < end; i++) {
        operand own = {registers + i->out * 4 * m->register_floats, sizeof(vec), pitch};
        const operand elements = {own.data, 4, pitch};
        const bool loads = i->operation == RP_DO_load;
        operand outer = elements;
        if (loads || i->store >= 0) outer = part_of(t, loads ? i->a : i->store);
        const bool lines_up =
            outer.step == 4 && (!is_narrow || t->rows == 1 || outer.pitch == pitch);
        if (!loads) {
            if (lines_up && is_whole) own.data = outer.data, own.pitch = outer.pitch;
            compute(i->operation, rows, vectors, own, held[i->a], held[i->b], held[i->c]);
            if (own.data != outer.data) move_tile(t, outer, elements);
        } else if (i->store >= 0) {
            move_tile(t, part_of(t, i->store), outer);
        } else if (lines_up && (is_whole || rp_place_of(&m->walk, i->a)->roomy)) {
            own.data = outer.data, own.pitch = outer.pitch;
        } else if (outer.step == 0 && (!is_narrow || t->rows == 1 || outer.pitch == 0)) {
            own.step = 0, own.pitch = outer.pitch ? sizeof(vec) : 0; /* a vector for each row */
            for (ptrdiff_t row = 0; row < (outer.pitch ? rows : 1); row++)
                store(own.data + row * sizeof(vec),
                      splat(first_of(outer.data + row * outer.pitch)));
        } else {
            move_tile(t, elements, outer);
        }
        held[i->out] = own;
    }
}

static void map(const rp_map *m, const rp_kernels *kernels, const uintptr_t *bases, ptrdiff_t first,
                ptrdiff_t last) {
    _Alignas(64) float registers[RP_REGISTER_FLOATS];
    const ptrdiff_t rows = m->walk.shape[m->walk.rank - 2];
    const ptrdiff_t columns = m->walk.shape[m->walk.rank - 1];
    ptrdiff_t matrix = 0;
    tile t;
    t.map = m, t.kernels = kernels, t.bases = bases, t.row = t.column = 0;
    if (first) {
        ptrdiff_t across = divide_up(columns, m->tile_columns),
                  down = divide_up(rows, m->tile_rows);
        t.column = first % across * m->tile_columns, t.row = first / across % down * m->tile_rows;
        matrix = first / across / down;
    }
    rp_unravel(&m->walk, matrix, t.index);
    for (; first < last; first++) {
        t.rows = min(m->tile_rows, rows - t.row);
        t.columns = min(m->tile_columns, columns - t.column);
        run_tile(&t, (char *)registers);
        if ((t.column += t.columns) < columns) continue;
        t.column = 0;
        if ((t.row += t.rows) < rows) continue;
        t.row = 0;
        rp_unravel(&m->walk, ++matrix, t.index);
    }
}
