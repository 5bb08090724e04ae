/* Integers in vector programs and reductions. Each is widened to 64 bits, computed on with
 * wrapping, and cut to its own type again, so one statement of an operation serves all types.
 *
 * A `wide` is two registers. It is passed by pointer, since its ABI would depend on the ISA, and
 * compared by arithmetic, since compilers take such comparisons lane by lane. */
#pragma once

#include "../isa/vector.h"
#include "steps.h"

typedef uint64_t wide __attribute__((vector_size(8 * LANES)));
typedef int64_t signed_wide __attribute__((vector_size(8 * LANES)));

/* Bytes from one vector to the next, and from one row to the next. Either may be 0. */
typedef struct {
    char *data;
    ptrdiff_t step, pitch;
} operand;

INLINE int size_of(int type) {
    return type <= RP_AS_uint32 ? 4 : type <= RP_AS_uint64 ? 8 : type <= RP_AS_uint8 ? 1 : 2;
}

INLINE bool has_sign(int type) {
    return type == RP_AS_int8 || type == RP_AS_int16 || type == RP_AS_int32 || type == RP_AS_int64;
}

/* Words of which only the low `size` bytes count, as a register holds them. */
INLINE uvec extended(uvec words, int size, bool is_signed) {
    const int spare = 32 - 8 * size;
    return is_signed ? (uvec)((ivec)(words << spare) >> spare) : words << spare >> spare;
}

INLINE uint64_t element_at(const char *p, int size, bool is_signed) {
    union {
        uint8_t byte;
        uint16_t half;
        uint32_t word;
        uint64_t whole;
    } u;
    memcpy(&u, p, size);
    if (size == 1) return is_signed ? (uint64_t)(int8_t)u.byte : u.byte;
    if (size == 2) return is_signed ? (uint64_t)(int16_t)u.half : u.half;
    return size == 8 ? u.whole : is_signed ? (uint64_t)(int32_t)u.word : u.word;
}

INLINE void put_element(char *p, int size, uint64_t value) {
    const uint8_t byte = value;
    const uint16_t half = value;
    const uint32_t word = value;
    const void *cut = size == 1 ? &byte : size == 2 ? (const void *)&half : (const void *)&word;
    memcpy(p, size == 8 ? &value : cut, size);
}

/* LANES elements, either between equal sizes or between words and something narrower. */
INLINE void move_vector(char *to, int to_size, const char *from, int from_size, bool is_signed) {
    if (to_size == from_size)
        memcpy(to, from, to_size * LANES);
    else if (to_size == 1)
        store_bytes(to, (uvec)load(from));
    else if (to_size == 2)
        store_halves(to, (uvec)load(from) & 0xffff);
    else if (!is_signed)
        store(to, (vec)(from_size == 1 ? load_bytes(from) : load_halves(from)));
    else
        store(to,
              (vec)extended(from_size == 1 ? load_bytes(from) : load_halves(from), from_size, 1));
}

INLINE void move_sized(ptrdiff_t rows, ptrdiff_t columns, operand to, int to_size, operand from,
                       int from_size, bool is_signed) {
    const bool is_long = columns >= LANES && to.step == to_size;
    for (; rows > 0; rows--, to.data += to.pitch, from.data += from.pitch) {
        if (is_long && from.step == from_size) {
            for (ptrdiff_t next = 0; next < columns; next += LANES) {
                const ptrdiff_t i = min(next, columns - LANES); /* the last vector may overlap */
                move_vector(to.data + i * to_size, to_size, from.data + i * from_size, from_size,
                            is_signed);
            }
        } else if (is_long && from.step == 0) {
            char same[8 * LANES];
            for (int i = 0; i < LANES; i++)
                put_element(same + i * to_size, to_size,
                            element_at(from.data, from_size, is_signed));
            for (ptrdiff_t next = 0; next < columns; next += LANES)
                memcpy(to.data + min(next, columns - LANES) * to_size, same, to_size * LANES);
        } else {
            for (ptrdiff_t i = 0; i < columns; i++)
                put_element(to.data + i * to.step, to_size,
                            element_at(from.data + i * from.step, from_size, is_signed));
        }
    }
}

/* Here an operand's `step` goes from one element to the next. */
OUTLINE void move_elements(ptrdiff_t rows, ptrdiff_t columns, operand to, int to_type, operand from,
                           int from_type) {
#define SIZES(a, b)                                                                                \
    case 16 * a + b: move_sized(rows, columns, to, a, from, b, has_sign(from_type)); break
    switch (16 * size_of(to_type) + size_of(from_type)) {
        SIZES(1, 1);
        SIZES(2, 2);
        SIZES(4, 4);
        SIZES(8, 8);
        SIZES(1, 4);
        SIZES(2, 4);
        SIZES(4, 1);
        SIZES(4, 2);
    }
#undef SIZES
}

INLINE void load_wide(wide *v, const char *p, int type) {
    if (size_of(type) == 8)
        memcpy(v, p, sizeof *v);
    else if (type == RP_AS_uint32)
        *v = __builtin_convertvector((uvec)load(p), wide);
    else
        *v = (wide) __builtin_convertvector((ivec)load(p), signed_wide);
}

INLINE void store_wide(char *p, const wide *v, int type) {
    if (size_of(type) == 8)
        memcpy(p, v, sizeof *v);
    else
        store(p, (vec)extended(__builtin_convertvector(*v, uvec), size_of(type), has_sign(type)));
}

/* These give 1 or 0. A sign bit that `flip` sets makes LESS compare without sign. */
#define IS_NONZERO(x) (((x) | -(x)) >> 63)
#define LESS(x, y) ((((x) - (y)) ^ (((x) ^ (y)) & (((x) - (y)) ^ (x) ^ flip))) >> 63)
#define EITHER(bit, yes, no) ((no) ^ (((yes) ^ (no)) & -(bit)))

/* A float past int64, or for uint64 past that, gives the lowest int64. */
INLINE uint64_t truncated(double x, bool is_signed) {
    if (x >= -0x1p63 && x < 0x1p63) return (uint64_t)(int64_t)x;
    return !is_signed && x > 0 && x < 0x1p64 ? (uint64_t)x : (uint64_t)1 << 63;
}

/* x / 0 is 0, and the lowest integer over -1 wraps. A step before has refused a divisor of 0. */
INLINE uint64_t quotient(uint64_t x, uint64_t y, bool is_signed) {
    if (y == 0 || (is_signed && y == UINT64_MAX)) return y * x;
    if ((x | y) >> 32 == 0) return (uint32_t)x / (uint32_t)y; /* which is several times faster */
    return is_signed ? (uint64_t)((int64_t)x / (int64_t)y) : x / y;
}

/* A negative power is 0, unless x is 1 or -1. */
static uint64_t whole_power(uint64_t x, uint64_t y) {
    uint64_t result = (int64_t)y >= 0 || x == 1 || x == UINT64_MAX;
    for (; y && result; y >>= 1, x *= x) result *= y & 1 ? x : 1;
    return result;
}

#define EACH_WIDE(name, ...)                                                                       \
    case RP_DO_##name:                                                                             \
        for (ptrdiff_t n = 0; n < vectors; n++) {                                                  \
            const char *p = x.data + n * x.step, *q = y.data + n * y.step;                         \
            wide a, b, r;                                                                          \
            load_wide(&a, p, first), load_wide(&b, q, second);                                     \
            __VA_ARGS__;                                                                           \
            store_wide(out.data + n * out.step, &r, type);                                         \
        }                                                                                          \
        break
#define EACH_LANE(result)                                                                          \
    for (int k = 0; k < LANES; k++) r[k] = result

INLINE void integer_row(int operation, int type, int given, ptrdiff_t vectors, operand out,
                        operand x, operand y, operand z) {
    const int first = operation == RP_DO_where ? RP_AS_int32 : given;
    const int second = operation == RP_DO_real_power ? RP_AS_float32 : given;
    const bool is_signed = given != RP_AS_uint64;
    const uint64_t flip = is_signed ? 0 : (uint64_t)1 << 63;
    switch (operation) {
        EACH_WIDE(copy, r = a);
        EACH_WIDE(add, r = a + b);
        EACH_WIDE(subtract, r = a - b);
        EACH_WIDE(multiply, r = a * b);
        EACH_WIDE(maximum, r = EITHER(LESS(a, b), b, a));
        EACH_WIDE(minimum, r = EITHER(LESS(a, b), a, b));
        EACH_WIDE(less, r = LESS(a, b));
        EACH_WIDE(less_equal, r = LESS(b, a) ^ 1);
        EACH_WIDE(equal, r = IS_NONZERO(a ^ b) ^ 1);
        EACH_WIDE(not_equal, r = IS_NONZERO(a ^ b));
        EACH_WIDE(absolute, r = is_signed ? EITHER(a >> 63, -a, a) : a);
        EACH_WIDE(bitwise_and, r = a & b);
        EACH_WIDE(bitwise_or, r = a | b);
        EACH_WIDE(bitwise_xor, r = a ^ b);
        EACH_WIDE(where, load_wide(&r, z.data + n * z.step, given),
                  r = EITHER(IS_NONZERO(a), b, r));
        EACH_WIDE(truncate_divide, r = a; EACH_LANE(quotient(a[k], b[k], is_signed)));
        EACH_WIDE(fmod, r = a; EACH_LANE(quotient(a[k], b[k], is_signed)); r = a - r * b);
        EACH_WIDE(power, r = a; EACH_LANE(whole_power(a[k], b[k])));
        EACH_WIDE(real_power, r = a;
                  EACH_LANE(truncated(__builtin_pow((int64_t)a[k], load(q)[k]), true)));
    }
}

/* From floats, or to them. */
INLINE void convert_row(int type, int given, ptrdiff_t vectors, operand out, operand x) {
    for (; vectors > 0; vectors--, out.data += out.step, x.data += x.step) {
        wide r = {0};
        if (given == RP_AS_float32) {
            EACH_LANE(truncated(load(x.data)[k], type != RP_AS_uint64));
            store_wide(out.data, &r, type);
            continue;
        }
        load_wide(&r, x.data, given);
        if (given == RP_AS_uint64)
            store(out.data, __builtin_convertvector(r, vec));
        else
            store(out.data, __builtin_convertvector((signed_wide)r, vec));
    }
}

OUTLINE void compute_integers(const rp_instruction *i, ptrdiff_t rows, ptrdiff_t vectors,
                              operand out, operand x, operand y, operand z) {
    const int operation = i->operation == RP_DO_convert ? RP_DO_copy : i->operation;
    for (; rows > 0; rows--) {
        if (i->type == RP_AS_float32 || i->given == RP_AS_float32)
            convert_row(i->type, i->given, vectors, out, x);
        else
            integer_row(operation, i->type, i->given, vectors, out, x, y, z);
        x.data += x.pitch, y.data += y.pitch, z.data += z.pitch, out.data += out.pitch;
    }
}

INLINE void fold_wide(int operation, wide *a, const wide *b) {
    const uint64_t flip = 0;
    switch (operation) {
    case RP_DO_add: *a += *b; break;
    case RP_DO_multiply: *a *= *b; break;
    case RP_DO_maximum: *a = EITHER(LESS(*a, *b), *b, *a); break;
    default: *a = EITHER(LESS(*a, *b), *a, *b);
    }
}

INLINE int64_t fold_one(int operation, int64_t a, int64_t b) {
    if (operation == RP_DO_add || operation == RP_DO_multiply)
        return operation == RP_DO_add ? a + b : a * b;
    return (a < b) == (operation == RP_DO_maximum) ? b : a;
}

/* Folds `count` vectors that lie `step` bytes apart. */
INLINE void fold_vectors(int operation, int type, wide *total, const char *p, ptrdiff_t count,
                         ptrdiff_t step) {
    load_wide(total, p, type);
    for (wide next; --count > 0; fold_wide(operation, total, &next))
        load_wide(&next, p += step, type);
}

/* Integers give the same in any order. The lanes take rows if those are adjacent, else columns. */
OUTLINE void reduce_integers(int operation, int type, char *to, rp_view v) {
    const int size = size_of(type);
    ptrdiff_t row = 0;
    wide total;
    for (; v.column_stride != size && row + LANES <= v.rows; row += LANES) {
        fold_vectors(operation, type, &total, v.data + row * size, v.columns, v.column_stride);
        store_wide(to + row * size, &total, type);
    }
    for (; row < v.rows; row++) {
        const char *p = v.data + row * v.row_stride;
        const ptrdiff_t vectors = v.column_stride == size ? v.columns / LANES : 0;
        int64_t result = size == 8 ? element_at(p, 8, true) : element_at(p, 4, true);
        if (vectors) {
            fold_vectors(operation, type, &total, p, vectors, size * LANES);
            result = total[0];
            for (int k = 1; k < LANES; k++) result = fold_one(operation, result, total[k]);
        }
        for (ptrdiff_t i = vectors ? vectors * LANES : 1; i < v.columns; i++) {
            const char *at = p + i * v.column_stride;
            result = fold_one(operation, result,
                              size == 8 ? element_at(at, 8, true) : element_at(at, 4, true));
        }
        size == 8 ? put_element(to + 8 * row, 8, result) : put_element(to + 4 * row, 4, result);
    }
}

#undef EACH_WIDE
#undef EACH_LANE
#undef IS_NONZERO
#undef LESS
#undef EITHER
