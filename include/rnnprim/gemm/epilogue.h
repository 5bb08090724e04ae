/* Elementwise work around a product: zero points, scales, a bias, post-ops, alpha and beta. */
#pragma once

#include "../cells/activation.h"
#include "../convert/convert.h"

INLINE vec operate(rp_operation operation, const char *p, vec operand) {
    switch (operation) {
    case RP_ADD: return load(p) + operand;
    case RP_SUBTRACT: return load(p) - operand;
    case RP_MULTIPLY: return load(p) * operand;
    default: return operand;
    }
}

/* `gather`, with shortcuts for 32-bit elements that are adjacent or all the same one. */
INLINE vec fetch(const rp_view *v, ptrdiff_t row, ptrdiff_t column) {
    if (rp_size_of(v->format.type) == 4) {
        if (v->column_stride == 4 && column + LANES <= v->columns)
            return load(element(v, row, column));
        if (v->column_stride == 0) {
            int32_t word;
            memcpy(&word, element(v, row, 0), sizeof word);
            return (vec)splat_int(word);
        }
    }
    return gather(v, row, column);
}

INLINE void combine_as(rp_operation operation, rp_view values, rp_view operand) {
    ptrdiff_t dense = has_f32_rows(&operand) ? values.columns / LANES * LANES : 0;
    for (ptrdiff_t row = 0; row < values.rows; row++) {
        char *out = element(&values, row, 0), *in = element(&operand, row, 0);
        ptrdiff_t i = 0;
        for (; i < dense; i += LANES)
            store(out + 4 * i, operate(operation, out + 4 * i, load(in + 4 * i)));
        for (; i < values.columns; i += LANES)
            store(out + 4 * i, operate(operation, out + 4 * i, fetch(&operand, row, i)));
    }
}

/* values = values (operation) operand. `values` has padded f32 rows; `operand` has their shape,
 * and any strides and type. */
static void combine(const rp_view *values, rp_operation operation, const rp_view *operand) {
    switch (operation) {
    case RP_ADD: combine_as(RP_ADD, *values, *operand); break;
    case RP_SUBTRACT: combine_as(RP_SUBTRACT, *values, *operand); break;
    case RP_MULTIPLY: combine_as(RP_MULTIPLY, *values, *operand); break;
    default: combine_as(RP_ASSIGN, *values, *operand);
    }
}

INLINE void apply_as(rp_function function, rp_view values) {
    for (ptrdiff_t row = 0; row < values.rows; row++) {
        char *p = element(&values, row, 0);
        for (ptrdiff_t i = 0; i < values.columns; i += LANES)
            store(p + 4 * i, activate((rp_activation){function, 0}, load(p + 4 * i)));
    }
}

/* The logistic, tanh or plain relu of padded f32 rows, in place. */
static void apply(const rp_view *values, rp_function function) {
    switch (function) {
    case RP_LOGISTIC: apply_as(RP_LOGISTIC, *values); break;
    case RP_TANH: apply_as(RP_TANH, *values); break;
    default: apply_as(RP_RELU, *values);
    }
}

typedef double doubles __attribute__((vector_size(sizeof(vec))));
typedef int64_t double_mask __attribute__((vector_size(sizeof(vec))));

/* A vector's lanes as doubles fill two registers. Conversions take both at once; arithmetic takes
 * each alone, since GCC compares vectors wider than a register lane by lane. */
typedef double both_halves __attribute__((vector_size(2 * sizeof(vec))));
typedef union {
    both_halves both;
    doubles half[2];
} widened;
#define WIDEN(integers) ((widened){__builtin_convertvector((ivec)(integers), both_halves)})

INLINE doubles replace(doubles v, double_mask where, double limit) {
    return (doubles)((~where & (double_mask)v) | (where & (double_mask)(limit - (doubles){0})));
}

/* To the nearest int32, ties to even. */
INLINE doubles round_and_saturate(doubles v) {
    v = replace(v, (double_mask)(v > (double)INT32_MAX), INT32_MAX);
    v = replace(v, (double_mask)(v < (double)INT32_MIN), INT32_MIN);
    return v + 0x1.8p52 - 0x1.8p52;
}

/* c = alpha sums + beta c + offset, in double, saturated and rounded once. All are int32 and have
 * one shape. `sums` has padded rows, and may be c. A beta of 0 leaves c unread. */
static void blend(const rp_view *to, const rp_view *from, const rp_blending *blending) {
    const rp_view c = *to, sums = *from;
    const rp_blending b = *blending;
    for (ptrdiff_t row = 0; row < c.rows; row++)
        for (ptrdiff_t i = 0; i < c.columns; i += LANES) {
            widened value = WIDEN(load(element(&sums, row, i)));
            widened old = WIDEN(b.beta != 0 ? fetch(&c, row, i) : splat(0));
            widened offset = WIDEN(b.offset.data ? fetch(&b.offset, row, i) : splat(0));
            UNROLL
            for (int k = 0; k < 2; k++)
                value.half[k] = round_and_saturate(b.alpha * value.half[k] + b.beta * old.half[k] +
                                                   offset.half[k]);
            vec result = (vec) __builtin_convertvector(value.both, ivec);
            if (c.column_stride == 4 && i + LANES <= c.columns)
                store(element(&c, row, i), result);
            else
                scatter(&c, row, i, result);
        }
}
