/* The interpreter of vector programs. Each instruction covers a tile that stays in L1, so that it
 * is decoded once for many vectors. A register holds a tile's rows one after the other, with no
 * padding; or it points at the operand itself, where that lies so already. */
#pragma once

#include "functions.h"
#include "steps.h"

typedef struct {
    const char *data;
    ptrdiff_t step; /* bytes from one vector to the next: 0 if all are the same */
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

OUTLINE void move(const rp_kernels *kernels, const rp_view *to, const rp_view *from) {
    if (to->column_stride == 4 && from->column_stride == 4)
        move_rows(*to, *from, false);
    else if (to->column_stride == 4 && from->column_stride == 0)
        move_rows(*to, *from, true);
    else
        kernels->convert(to, from);
}

INLINE bool lies_flat(const rp_view *v) {
    return v->column_stride == 4 && (v->rows == 1 || v->row_stride == 4 * v->columns);
}

INLINE rp_view tile_of(operand held, ptrdiff_t rows, ptrdiff_t columns) {
    ptrdiff_t stride = held.step ? 4 : 0;
    return (rp_view){(char *)held.data, rows, columns, stride * columns, stride, {RP_F32, 1, 0}};
}

#define EACH_VECTOR(name, result)                                                                  \
    case RP_DO_##name:                                                                             \
        for (; out < end;                                                                          \
             out += sizeof(vec), x.data += x.step, y.data += y.step, z.data += z.step) {           \
            const vec a = load(x.data), b = load(y.data), c = load(z.data);                        \
            (void)b, (void)c;                                                                      \
            store(out, result);                                                                    \
        }                                                                                          \
        break

INLINE void compute(int operation, char *out, const char *end, operand x, operand y, operand z) {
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
    ptrdiff_t index[RP_MAX_AXES], row, column, rows, columns;
} tile;

INLINE rp_view part_of(const tile *t, ptrdiff_t place) {
    rp_view whole = rp_matrix_at(&t->map->walk, place, t->bases, t->index);
    return rp_block(&whole, t->row, t->column, t->rows, t->columns);
}

INLINE void run_tile(const tile *t, char *registers) {
    const rp_map *m = t->map;
    const ptrdiff_t size = 4 * t->rows * t->columns;
    const ptrdiff_t room = 4 * rp_round_up(m->tile_rows * m->tile_columns, RP_PANEL);
    const bool whole = size % sizeof(vec) == 0;
    operand held[RP_REGISTERS];
    for (const rp_instruction *i = m->code; i < m->code + m->length; i++) {
        char *out = registers + i->out * room;
        if (i->operation == RP_DO_load) {
            const rp_view from = part_of(t, i->a);
            if (i->store >= 0) {
                const rp_view to = part_of(t, i->store);
                move(t->kernels, &to, &from);
            } else if (lies_flat(&from) && (whole || rp_place_of(&m->walk, i->a)->roomy)) {
                held[i->out] = (operand){from.data, sizeof(vec)};
            } else if (from.column_stride == 0 && (from.rows == 1 || from.row_stride == 0)) {
                store(out, splat(first_of(from.data)));
                held[i->out] = (operand){out, 0};
            } else {
                held[i->out] = (operand){out, sizeof(vec)};
                const rp_view to = tile_of(held[i->out], t->rows, t->columns);
                move(t->kernels, &to, &from);
            }
        } else {
            rp_view to;
            bool moves = i->store >= 0;
            if (moves) to = part_of(t, i->store);
            if (moves && whole && lies_flat(&to)) out = to.data, moves = false;
            compute(i->operation, out, out + size, held[i->a], held[i->b], held[i->c]);
            held[i->out] = (operand){out, sizeof(vec)};
            if (moves) {
                const rp_view from = tile_of(held[i->out], t->rows, t->columns);
                move(t->kernels, &to, &from);
            }
        }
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
