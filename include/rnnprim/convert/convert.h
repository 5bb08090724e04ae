/* Copies between strided matrices of any element types. Values pass through f32. */
#pragma once

#include "words.h"

/* q = round(clamp(v * multiplier + shift)), in the low byte of each lane. NaN gives 0. The product
 * is rounded before the sum, as oneDNN rounds it. */
INLINE uvec quantize(vec v, rp_type type, vec multiplier, vec shift) {
    float lowest = type == RP_U8 ? 0 : -128;
    vec scaled = v * multiplier + shift;
    scaled = (vec)((ivec)scaled & (scaled == scaled));
    return (uvec)(at_most(at_least(scaled, splat(lowest)), splat(lowest + 255)) + ROUNDER);
}

INLINE vec dequantize(uvec low_bytes, rp_format f) {
    ivec q = f.type == RP_U8 ? (ivec)(low_bytes & 0xff) : (ivec)(low_bytes << 24) >> 24;
    vec shifted = to_float(q) - f.shift;
    return f.multiplier == 1 ? shifted : shifted / f.multiplier; /* division is slow */
}

/* LANES adjacent elements. int32 is only ever copied to int32, so its bits pass as they are. */
INLINE vec load_as(rp_format f, const char *p) {
    switch (f.type) {
    case RP_BF16: return (vec)(load_halves(p) << 16);
    case RP_F16: return load_f16(p);
    case RP_U8:
    case RP_S8: return dequantize(load_bytes(p), f);
    default: return load(p);
    }
}

INLINE void store_as(rp_format f, char *p, vec v) {
    switch (f.type) {
    case RP_BF16: store_halves(p, (uvec)round_to_bf16(v) >> 16); break;
    case RP_F16: store_f16(p, v); break;
    case RP_U8:
    case RP_S8: store_bytes(p, quantize(v, f.type, splat(f.multiplier), splat(f.shift))); break;
    default: store(p, v);
    }
}

INLINE void copy_elements(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                          ptrdiff_t count, ptrdiff_t size) {
    if (size == 4) {
        copy_words(to, to_stride, from, from_stride, count);
        return;
    }
    for (; count > 0; count--, to += to_stride, from += from_stride) {
        if (size == 2)
            memcpy(to, from, 2);
        else
            *to = *from;
    }
}

INLINE char *element(const rp_view *v, ptrdiff_t row, ptrdiff_t column) {
    return v->data + row * v->row_stride + column * v->column_stride;
}

INLINE bool has_dense_rows(const rp_view *v) {
    return v->column_stride == rp_size_of(v->format.type);
}

INLINE bool has_dense_columns(const rp_view *v) {
    return v->row_stride == rp_size_of(v->format.type);
}

/* The elements of a row from `column` on, up to a vector of them, touching no others. */
static vec gather(const rp_view *v, ptrdiff_t row, ptrdiff_t column) {
    ptrdiff_t size = rp_size_of(v->format.type), count = min(LANES, v->columns - column);
    if (count == LANES && has_dense_rows(v)) return load_as(v->format, element(v, row, column));
    char dense[sizeof(vec)] = {0};
    copy_elements(dense, size, element(v, row, column), v->column_stride, count, size);
    return load_as(v->format, dense);
}

static void scatter(const rp_view *v, ptrdiff_t row, ptrdiff_t column, vec values) {
    ptrdiff_t size = rp_size_of(v->format.type), count = min(LANES, v->columns - column);
    if (count == LANES && has_dense_rows(v)) {
        store_as(v->format, element(v, row, column), values);
        return;
    }
    char dense[sizeof(vec)];
    store_as(v->format, dense, values);
    copy_elements(element(v, row, column), v->column_stride, dense, size, count, size);
}

/* Dense rows of a vector or more. The last vector overlaps the one before it. */
INLINE void convert_rows(rp_view to, rp_type to_type, rp_view from, rp_type from_type) {
    ptrdiff_t last = to.columns - LANES;
    ptrdiff_t to_size = rp_size_of(to_type), from_size = rp_size_of(from_type);
    to.format.type = to_type, from.format.type = from_type;
    for (ptrdiff_t row = 0; row < to.rows; row++) {
        char *out = element(&to, row, 0), *in = element(&from, row, 0);
        UNROLL_TWICE
        for (ptrdiff_t i = 0; i < last; i += LANES)
            store_as(to.format, out + i * to_size, load_as(from.format, in + i * from_size));
        store_as(to.format, out + last * to_size, load_as(from.format, in + last * from_size));
    }
}

/* Dense columns to dense rows, both of a vector or more, in squares; the last ones overlap. */
INLINE void convert_squares(rp_view to, rp_type to_type, rp_view from, rp_type from_type) {
    enum { BAND = 64 }; /* columns at a time: whole cache lines written, few lines being read */
    to.format.type = to_type, from.format.type = from_type;
    for (ptrdiff_t band = 0; band < to.columns; band += BAND)
        for (ptrdiff_t i = 0; i < to.rows; i += LANES)
            for (ptrdiff_t j = band; j < min(band + BAND, to.columns); j += LANES) {
                ptrdiff_t row = min(i, to.rows - LANES), column = min(j, to.columns - LANES);
                const char *in = element(&from, row, column);
                vec square[LANES], widened[LANES];
                if (rp_size_of(to_type) * LANES == 64 && to.row_stride > 64) {
                    UNROLL /* the lines of the square below, which no stream foretells */
                    for (int k = 0; k < LANES; k++)
                        __builtin_prefetch(element(&to, row + LANES + k, column), 1, 2);
                }
                if (rp_size_of(from_type) == 4) {
                    load_transposed(in, from.column_stride, square);
                } else {
                    for (int k = 0; k < LANES; k++)
                        widened[k] = load_as(from.format, in + k * from.column_stride);
                    load_transposed((const char *)widened, sizeof(vec), square);
                }
                UNROLL
                for (int k = 0; k < LANES; k++)
                    store_as(to.format, element(&to, row + k, column), square[k]);
            }
}

INLINE void convert_dense(const rp_view *to, rp_type to_type, const rp_view *from,
                          rp_type from_type) {
    if (has_dense_rows(from))
        convert_rows(*to, to_type, *from, from_type);
    else
        convert_squares(*to, to_type, *from, from_type);
}

INLINE bool same_format(rp_format a, rp_format b) {
    return a.type == b.type &&
           (rp_size_of(a.type) > 1 || (a.multiplier == b.multiplier && a.shift == b.shift));
}

OUTLINE void convert_any(rp_view to, rp_view from) {
    if (!has_dense_rows(&to) && (has_dense_columns(&to) || to.columns < to.rows))
        to = rp_transposed(&to), from = rp_transposed(&from);
    rp_type out = to.format.type, in = from.format.type;
    bool same = same_format(to.format, from.format);
    bool dense = has_dense_rows(&to) && to.columns >= LANES &&
                 (has_dense_rows(&from) || (has_dense_columns(&from) && to.rows >= LANES));
    if (same && has_dense_rows(&to) && has_dense_rows(&from) && to.columns >= 4 * LANES) {
        for (ptrdiff_t row = 0; row < to.rows; row++)
            memcpy(element(&to, row, 0), element(&from, row, 0), to.columns * rp_size_of(out));
    } else if (dense) { /* the common pairs of types as constants, then any pair */
#define PAIR(a, b) (a * 8 + b)
#define CASE(a, b)                                                                                 \
    case PAIR(a, b): convert_dense(&to, a, &from, b); break
        switch (PAIR(out, in)) {
            CASE(RP_F32, RP_F32);
            CASE(RP_F32, RP_BF16);
            CASE(RP_F32, RP_F16);
            CASE(RP_F32, RP_U8);
            CASE(RP_F32, RP_S8);
            CASE(RP_BF16, RP_F32);
            CASE(RP_F16, RP_F32);
            CASE(RP_U8, RP_F32);
            CASE(RP_S8, RP_F32);
        default: convert_dense(&to, out, &from, in);
        }
#undef CASE
#undef PAIR
    } else if (same && to.column_stride == 4 && from.row_stride == 4 && rp_size_of(out) == 4 &&
               min(to.rows, to.columns) >= 4) {
        transpose_words(to, from);
    } else if (same) {
        for (ptrdiff_t row = 0; row < to.rows; row++)
            copy_elements(element(&to, row, 0), to.column_stride, element(&from, row, 0),
                          from.column_stride, to.columns, rp_size_of(out));
    } else {
        for (ptrdiff_t row = 0; row < to.rows; row++)
            for (ptrdiff_t i = 0; i < to.columns; i += LANES)
                scatter(&to, row, i, gather(&from, row, i));
    }
}

INLINE bool has_f32_rows(const rp_view *v) {
    return v->format.type == RP_F32 && v->column_stride == 4;
}

/* Rows of f32, each from `size` to twice that many bytes long, as two pieces that may overlap. */
INLINE void copy_short_rows(rp_view to, rp_view from, size_t size) {
    const ptrdiff_t last = 4 * to.columns - size;
    for (; to.rows > 0; to.rows--, to.data += to.row_stride, from.data += from.row_stride) {
        memcpy(to.data, from.data, size);
        memcpy(to.data + last, from.data + last, size);
    }
}

/* to = from. They have one shape and do not overlap. */
static void convert(const rp_view *to, const rp_view *from) {
    if (!has_f32_rows(to) || !has_f32_rows(from) || to->columns == 0)
        convert_any(*to, *from);
    else if (to->columns >= LANES)
        convert_rows(*to, RP_F32, *from, RP_F32);
    else if (to->columns >= 8)
        copy_short_rows(*to, *from, 32);
    else if (to->columns >= 4)
        copy_short_rows(*to, *from, 16);
    else if (to->columns >= 2)
        copy_short_rows(*to, *from, 8);
    else
        copy_short_rows(*to, *from, 4);
}

/* to += from */
static void accumulate(const rp_view *to, const rp_view *from) {
    ptrdiff_t columns = to->columns;
    bool dense = has_f32_rows(to) && has_f32_rows(from) && columns >= LANES;
    for (ptrdiff_t row = 0; row < to->rows; row++) {
        if (dense) { /* the last vector overlaps, so it is summed before anything is stored */
            char *out = element(to, row, 0), *in = element(from, row, 0);
            ptrdiff_t last = (columns - LANES) * 4;
            vec tail = load(out + last) + load(in + last);
            for (ptrdiff_t i = 0; i < last; i += sizeof(vec))
                store(out + i, load(out + i) + load(in + i));
            store(out + last, tail);
        } else {
            for (ptrdiff_t i = 0; i < columns; i += LANES)
                scatter(to, row, i, gather(to, row, i) + gather(from, row, i));
        }
    }
}

/* Moves each value to the nearest one that an 8-bit format holds. The rows are padded f32. */
static void requantize(const rp_view *values, const rp_format *format) {
    rp_format f = *format;
    for (ptrdiff_t row = 0; row < values->rows; row++)
        for (ptrdiff_t i = 0; i < values->columns; i += LANES) {
            char *p = element(values, row, i);
            store(p, dequantize(quantize(load(p), f.type, splat(f.multiplier), splat(f.shift)), f));
        }
}

/* Turns padded rows of f32 or int32 sums into the f32 sum * scale + bias, in place. Each column has
 * a scale and a bias. */
static void rescale(const rp_view *sums, const float *scales, const float *bias) {
    rp_view v = *sums;
    for (ptrdiff_t row = 0; row < v.rows; row++)
        for (ptrdiff_t i = 0; i < v.columns; i += LANES) {
            char *p = element(&v, row, i);
            vec sum = v.format.type == RP_S32 ? to_float((ivec)load(p)) : load(p);
            store(p, multiply_add(sum, load(scales + i), load(bias + i)));
        }
}
