/* The interpreter of vector programs. Each instruction covers a tile that stays in L1, so that it
 * is decoded once for many vectors. An operand whose rows are dense is read where it lies, and any
 * other is first copied to a register. A register's rows are padded to whole vectors, except that
 * rows shorter than one vector follow each other with no gap. */
#pragma once

#include "functions.h"
#include "integers.h"
#include "steps.h"

INLINE float first_of(const char *p) {
    float value;
    memcpy(&value, p, sizeof value);
    return value;
}

/* The vector that starts `i` bytes into a row, which runs forwards or backwards in memory. */
INLINE vec vector_of(const char *row, ptrdiff_t i, int step) {
    return step > 0 ? load(row + i) : swap_lanes(load(row - i - 4 * (LANES - 1)), LANES - 1);
}

/* Dense rows from rows whose elements lie `step` bytes apart: 4, 0 or -4. Rows that run backwards
 * must be a vector long at least. */
INLINE void move_rows(rp_view to, rp_view from, int step) {
    const ptrdiff_t last = 4 * (to.columns - LANES);
    for (; to.rows > 0; to.rows--, to.data += to.row_stride, from.data += from.row_stride) {
        const vec same = splat(step ? 0 : first_of(from.data));
        if (step >= 0 && last < 0) {
            store_part(to.data, step ? load_part(from.data, to.columns, same) : same, to.columns);
            continue;
        }
        for (ptrdiff_t i = 0; i < last; i += sizeof(vec))
            store(to.data + i, step ? vector_of(from.data, i, step) : same);
        store(to.data + last, step ? vector_of(from.data, last, step) : same);
    }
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
        EACH_VECTOR(fmod, float_remainder(a, b));
        EACH_VECTOR(maximum, maximum(a, b));
        EACH_VECTOR(minimum, minimum(a, b));
        EACH_VECTOR(less, true_where(a < b));
        EACH_VECTOR(less_equal, true_where(a <= b));
        EACH_VECTOR(equal, true_where(a == b));
        EACH_VECTOR(not_equal, true_where(a != b));
        EACH_VECTOR(where, choose((ivec)a == 0, c, b));
        EACH_VECTOR(bitwise_and, (vec)((ivec)a & (ivec)b));
        EACH_VECTOR(bitwise_or, (vec)((ivec)a | (ivec)b));
        EACH_VECTOR(bitwise_xor, (vec)((ivec)a ^ (ivec)b));
        EACH_VECTOR(to_float, to_float((ivec)a));
        EACH_VECTOR(to_integer, (vec)to_integer(a));
        EACH_VECTOR(absolute, absolute(a));
        EACH_VECTOR(floor, integer_below(a));
        EACH_VECTOR(rint, nearest_integer(a));
        EACH_VECTOR(sqrt, square_root(a));
        EACH_VECTOR(exp, natural_exponential(a, false));
        EACH_VECTOR(expm1, natural_exponential(a, true));
        EACH_VECTOR(log, natural_logarithm(a));
        EACH_VECTOR(tanh, hyperbolic_tangent(a));
        EACH_VECTOR(logistic, logistic(a));
        EACH_VECTOR(gradual_logistic, gradual_logistic(a));
        EACH_VECTOR(float_power, float_power(a, b));
        EACH_VECTOR(erf, error_function(a));
        EACH_VECTOR(sin, sine(a, 0));
        EACH_VECTOR(cos, sine(a, 1));
        EACH_VECTOR(arctan, arc_tangent(a));
        EACH_VECTOR(from_half, from_half(a));
        EACH_VECTOR(to_half, to_half(a));
        EACH_VECTOR(copy, a);
        EACH_VECTOR(add_add, a + b + c);
        EACH_VECTOR(add_multiply, (a + b) * c);
        EACH_VECTOR(subtract_multiply, (a - b) * c);
        EACH_VECTOR(multiply_add, a * b + c);
        EACH_VECTOR(multiply_subtract, a * b - c);
        EACH_VECTOR(multiply_from, c - a * b);
        EACH_VECTOR(multiply_multiply, a * b * c);
        EACH_VECTOR(subtract_subtract, a - b - c);
        EACH_VECTOR(maximum_minimum, minimum(maximum(a, b), c));
        EACH_VECTOR(leaky_relu, choose(a < 0, a * b, a));
        EACH_VECTOR(fused_multiply_add, multiply_add(a, b, c));
        EACH_VECTOR(hard_swish, a * at_most(at_least(multiply_add(a, b, c), splat(0)), splat(1)));
    }
}

OUTLINE void compute_words(int operation, ptrdiff_t rows, ptrdiff_t vectors, operand out, operand x,
                           operand y, operand z) {
    compute(operation, rows, vectors, out, x, y, z);
}

typedef struct {
    const rp_kernels *kernels;
    const uintptr_t *bases;
    ptrdiff_t rows, columns;
    operand held;
    ptrdiff_t index[RP_MAX_AXES]; /* of its first element */
} tile;

/* Where a place's part of the tile starts. Here `step` goes from one element to the next. */
INLINE operand part_of(const tile *t, const rp_place *place, ptrdiff_t rank) {
    if (place->base == RP_HELD) return t->held;
    const ptrdiff_t *strides = place->strides;
    uintptr_t address = t->bases[place->base] + place->offset;
    const ptrdiff_t step = strides[rank - 1], pitch = strides[rank - 2];
    for (ptrdiff_t axis = 0; axis < rank - 2; axis++) address += t->index[axis] * strides[axis];
    address += t->index[rank - 2] * pitch + t->index[rank - 1] * step;
    return (operand){(char *)address, step, pitch};
}

/* The parts go one by one, in registers. */
OUTLINE void move(const tile *t, char *to, ptrdiff_t to_step, ptrdiff_t to_pitch, char *from,
                  ptrdiff_t from_step, ptrdiff_t from_pitch) {
#define VIEW(x) ((rp_view){x, t->rows, t->columns, x##_pitch, x##_step, {RP_F32, 1, 0}})
    if (to_step == 4 && from_step == 4)
        move_rows(VIEW(to), VIEW(from), 4);
    else if (to_step == 4 && from_step == 0)
        move_rows(VIEW(to), VIEW(from), 0);
    else if (to_step == 4 && from_step == -4 && t->columns >= LANES)
        move_rows(VIEW(to), VIEW(from), -4);
    else
        t->kernels->convert(&VIEW(to), &VIEW(from));
#undef VIEW
}

INLINE void move_tile(const tile *t, operand to, operand from) {
    move(t, to.data, to.step, to.pitch, from.data, from.step, from.pitch);
}

/* An instruction whose elements are not plain words. These always pass through their register. */
OUTLINE operand run_typed(const rp_instruction *i, const tile *t, const rp_walk *walk, operand own,
                          ptrdiff_t rows, ptrdiff_t vectors, const operand args[3]) {
    const int held = size_of(i->type) == 8 ? RP_AS_int64 : RP_AS_int32, words = size_of(held) / 4;
    own.step *= words, own.pitch *= words;
    operand from = {own.data, size_of(held), own.pitch};
    int type = held;
    if (i->operation == RP_DO_load) {
        const operand source = part_of(t, rp_place_of(walk, i->a), walk->rank);
        if (i->store < 0) move_elements(t->rows, t->columns, from, held, source, i->type);
        from = source, type = i->type;
    } else if (i->given == RP_IN_WORDS) {
        compute_words(i->operation, rows, vectors, own, args[0], args[1], args[2]);
    } else {
        compute_integers(i, rows, vectors, own, args[0], args[1], args[2]);
    }
    if (i->store >= 0) {
        const operand to = part_of(t, rp_place_of(walk, i->store), walk->rank);
        move_elements(t->rows, t->columns, to, i->type, from, type);
    }
    return own;
}

OUTLINE void run_tile(const rp_map *m, const tile *t, char *registers) {
    const ptrdiff_t rank = m->walk.rank;
    const rp_walk walk = {rank, NULL, m->walk.places};
    const bool is_narrow = t->columns < LANES, is_row = t->rows == 1;
    const ptrdiff_t rows = is_narrow ? 1 : t->rows, floats = t->columns * (is_narrow ? t->rows : 1);
    const ptrdiff_t vectors = (size_t)(floats + LANES - 1) / LANES, room = m->register_bytes;
    const ptrdiff_t pitch = is_narrow ? 4 * t->columns : vectors * (ptrdiff_t)sizeof(vec);
    const bool is_whole = floats % LANES == 0, any_pitch = is_row || !is_narrow;
    /* What each register holds. In one array of structs, the compiler would copy them by loads that
     * are wider than the stores before, and wait for those to retire. */
    char *data[RP_REGISTERS];
    ptrdiff_t steps[RP_REGISTERS], pitches[RP_REGISTERS];
#define HELD(number) ((operand){data[number], steps[number], pitches[number]})
    for (const rp_instruction *i = m->code, *end = i + m->length; i < end; i++) {
        operand own = {registers + i->out * room, sizeof(vec), pitch};
        const operand elements = {own.data, 4, pitch};
        if (i->type > RP_AS_uint32 || i->given != RP_IN_WORDS) {
            const bool loads = i->operation == RP_DO_load;
            const operand args[] = {loads ? own : HELD(i->a), loads ? own : HELD(i->b),
                                    loads ? own : HELD(i->c)};
            own = run_typed(i, t, &m->walk, own, rows, vectors, args);
        } else if (i->operation == RP_DO_load) {
            const rp_place *place = rp_place_of(&walk, i->a);
            const operand from = part_of(t, place, rank);
            if (i->store >= 0) {
                move_tile(t, part_of(t, rp_place_of(&walk, i->store), rank), from);
            } else if (from.step == 4 && (any_pitch || from.pitch == pitch) &&
                       (is_whole || place->padded)) {
                own.data = from.data, own.pitch = from.pitch;
            } else if (from.step == 0 && (is_row || from.pitch == 0)) {
                own.step = own.pitch = 0;
                store(own.data, splat(first_of(from.data)));
            } else if (from.step == 0 && !is_narrow) { /* one vector for each row */
                own.step = 0, own.pitch = sizeof(vec);
                for (ptrdiff_t row = 0; row < rows; row++)
                    store(own.data + row * own.pitch,
                          splat(first_of(from.data + row * from.pitch)));
            } else {
                move_tile(t, elements, from);
            }
        } else {
            operand to = elements;
            if (i->store >= 0) to = part_of(t, rp_place_of(&walk, i->store), rank);
            if (to.step == 4 && (any_pitch || to.pitch == pitch) && is_whole)
                own.data = to.data, own.pitch = to.pitch;
            compute(i->operation, rows, vectors, own, HELD(i->a), HELD(i->b), HELD(i->c));
            if (own.data != to.data) move_tile(t, to, elements);
        }
        data[i->out] = own.data, steps[i->out] = own.step, pitches[i->out] = own.pitch;
    }
#undef HELD
}

static void map(const rp_map *m, const rp_kernels *kernels, const uintptr_t *bases, ptrdiff_t first,
                ptrdiff_t last) {
    _Alignas(64) float registers[RP_REGISTER_FLOATS];
    const ptrdiff_t rank = m->walk.rank;
    const ptrdiff_t rows = m->walk.shape[rank - 2], columns = m->walk.shape[rank - 1];
    ptrdiff_t matrix = 0, row = 0, column = 0;
    tile t;
    t.kernels = kernels, t.bases = bases;
    if (first) {
        ptrdiff_t across = divide_up(columns, m->tile_columns),
                  down = divide_up(rows, m->tile_rows);
        column = first % across * m->tile_columns, row = first / across % down * m->tile_rows;
        matrix = first / across / down;
    }
    for (bool is_new = true; first < last; first++) {
        if (is_new) rp_unravel(&m->walk, matrix++, t.index);
        t.index[rank - 2] = row, t.rows = min(m->tile_rows, rows - row);
        t.index[rank - 1] = column, t.columns = min(m->tile_columns, columns - column);
        run_tile(m, &t, (char *)registers);
        if ((column += t.columns) == columns) column = 0, row += t.rows;
        if ((is_new = row == rows)) row = 0;
    }
}

/* Whether each row of the program's places goes on where the row before it ends. */
static bool has_one_row(const rp_map *m, ptrdiff_t columns) {
    const ptrdiff_t rank = m->walk.rank;
    for (const rp_instruction *i = m->code; i < m->code + m->length; i++) {
        const ptrdiff_t numbers[] = {i->operation == RP_DO_load ? i->a : -1, i->store};
        for (int k = 0; k < 2; k++) {
            const rp_place *place = numbers[k] < 0 ? NULL : rp_place_of(&m->walk, numbers[k]);
            if (place && place->strides[rank - 2] != columns * place->strides[rank - 1])
                return false;
        }
    }
    return true;
}

static void map_held(const rp_map *m, const rp_kernels *kernels, const uintptr_t *bases,
                     const ptrdiff_t *index, const rp_view *held) {
    _Alignas(64) float registers[RP_REGISTER_FLOATS];
    const ptrdiff_t rank = m->walk.rank;
    ptrdiff_t rows = held->rows, columns = held->columns;
    if (held->row_stride == 4 * columns && has_one_row(m, columns)) columns *= rows, rows = 1;
    const uint32_t width = min(columns, m->tile_columns);
    const ptrdiff_t height = (uint32_t)m->tile_columns / (uint32_t)rp_round_up(width, LANES);
    tile t;
    t.kernels = kernels, t.bases = bases;
    for (ptrdiff_t axis = 0; axis < rank - 2; axis++) t.index[axis] = index[axis];
    for (ptrdiff_t row = 0; row < rows; row += height)
        for (ptrdiff_t column = 0; column < columns; column += width) {
            t.index[rank - 2] = index[rank - 2] + row, t.rows = min(height, rows - row);
            t.index[rank - 1] = column, t.columns = min(width, columns - column);
            t.held =
                (operand){held->data + row * held->row_stride + 4 * column, 4, held->row_stride};
            run_tile(m, &t, (char *)registers);
        }
}
