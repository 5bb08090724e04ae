/* Weights as s8 "quads": in each lane, four consecutive steps along the depth of one column. The
 * GEMM's panels and the public s8 layouts are all written from these. */
#pragma once

#include "convert.h"

enum { PIECE_QUADS = LANES, PIECE_DEPTH = 4 * PIECE_QUADS }; /* the most that is read at a time */
enum { ROWS_AT_ONCE = 16 }; /* of a source with dense rows: each is a stream for the prefetcher */

/* Loops over the quads of ROWS_AT_ONCE rows vanish, so that those stay in registers. */
#define UNROLL_QUADS _Pragma("GCC unroll 4")

INLINE pairs low_bytes(ivec quads) { return (pairs)((uvec)quads << 8) >> 8; }
INLINE pairs high_bytes(ivec quads) { return (pairs)quads >> 8; }

/* Adds to each lane of `sum` its two int16. */
INLINE ivec add_pairs(ivec sum, pairs v) { return pair_dot(sum, (ivec)v, splat_int(0x00010001)); }

/* Raises `largest` to the largest of some magnitudes. */
INLINE void raise_to(float *largest, ivec magnitudes) {
    int32_t top;
    memcpy(&top, largest, sizeof top);
    for (int k = 0; k < LANES; k++) top = magnitudes[k] > top ? magnitudes[k] : top;
    memcpy(largest, &top, sizeof top);
}

/* From four rows of f32, which raise the magnitudes in `peak`. */
INLINE ivec quantize_quad(const void *rows, ptrdiff_t stride, vec multiplier, ivec *peak) {
    uvec quad = {0};
    UNROLL
    for (int k = 0; k < 4; k++) {
        vec row = load((const char *)rows + k * stride);
        *peak = larger(*peak, magnitude(row));
        quad |= (quantize(row, RP_S8, multiplier, splat(-0.0f)) & 0xff) << byte_shift(k);
    }
    return (ivec)quad;
}

/* From four rows of bytes. */
INLINE ivec load_quad(const char *rows, ptrdiff_t stride) {
    uvec quad = {0};
    UNROLL
    for (int k = 0; k < 4; k++) quad |= load_bytes(rows + k * stride) << byte_shift(k);
    return (ivec)quad;
}

#ifndef load_wide_quads /* the same for four vectors of columns */
INLINE void load_wide_quads(const char *rows, ptrdiff_t stride, ivec out[4]) {
    UNROLL
    for (int v = 0; v < 4; v++) out[v] = load_quad(rows + v * LANES, stride);
}
#endif

/* Edges, and rare strides, of a source of bytes. */
OUTLINE void gather_quads(ivec *quads, rp_view piece, uint32_t flip) {
    for (ptrdiff_t g = 0; 4 * g < piece.rows; g++) quads[g] = splat_int(0);
    for (ptrdiff_t i = 0; i < piece.rows; i++) {
        char *out = (char *)(quads + i / 4) + i % 4;
        for (ptrdiff_t j = 0; j < piece.columns; j++) out[4 * j] = *element(&piece, i, j) ^ flip;
    }
}

/* Those of other sources pass through f32. */
OUTLINE ivec stage_quads(ivec *quads, rp_view piece, vec multiplier, ivec peak) {
    vec staged[PIECE_DEPTH] = {{0}};
    rp_view stage = rp_view_of((rp_rows){(float *)staged, LANES}, piece.rows, piece.columns);
    if (piece.columns > 0) convert(&stage, &piece);
    for (ptrdiff_t g = 0; 4 * g < piece.rows; g++)
        quads[g] = quantize_quad(staged + 4 * g, sizeof(vec), multiplier, &peak);
    return peak;
}

/* `depth` rows from `row`, of the vector of columns at `column`. Beyond `from` all is zero. Floats
 * are quantized with `multipliers`, one for each column of `from`; u8 is taken 128 lower. */
INLINE void read_quads(ivec quads[PIECE_QUADS], const rp_view *from, ptrdiff_t row, ptrdiff_t depth,
                       ptrdiff_t column, const float *multipliers, ivec *peak) {
    vec multiplier = multipliers ? load(multipliers + column) : splat(1);
    ptrdiff_t width = min(LANES, from->columns - column);
    bool floats = from->format.type == RP_F32, bytes = rp_size_of(from->format.type) == 1;
    bool by_rows = width == LANES && depth % 4 == 0 && has_dense_rows(from);
    bool by_columns = width == LANES && depth == PIECE_DEPTH && has_dense_columns(from);
    uint32_t flip = from->format.type == RP_U8 ? 0x80808080 : 0;
    const char *in = element(from, row, width > 0 ? column : 0);
    vec square[LANES];
    if (floats && by_rows) {
        for (ptrdiff_t g = 0; g < depth / 4; g++)
            quads[g] =
                quantize_quad(in + 4 * g * from->row_stride, from->row_stride, multiplier, peak);
    } else if (bytes && by_rows) {
        for (ptrdiff_t g = 0; g < depth / 4; g++)
            quads[g] = load_quad(in + 4 * g * from->row_stride, from->row_stride) ^ (int32_t)flip;
    } else if (floats && by_columns) {
        for (int i = 0; i < PIECE_DEPTH; i += LANES) {
            load_transposed(in + 4 * i, from->column_stride, square);
            UNROLL
            for (int k = 0; k < LANES; k += 4)
                quads[(i + k) / 4] = quantize_quad(square + k, sizeof(vec), multiplier, peak);
        }
    } else if (bytes && by_columns) {
        load_transposed(in, from->column_stride, square);
        UNROLL
        for (int g = 0; g < PIECE_QUADS; g++) quads[g] = (ivec)((uvec)square[g] ^ flip);
    } else if (bytes) {
        gather_quads(quads, rp_block(from, row, width > 0 ? column : 0, depth, width), flip);
    } else {
        *peak = stage_quads(quads, rp_block(from, row, width > 0 ? column : 0, depth, width),
                            multiplier, *peak);
    }
}

/* Takes `depth` rows of quads, whose corner in the source is (row, column). */
typedef void (*quad_sink)(const void *to, ptrdiff_t row, ptrdiff_t depth, ptrdiff_t column,
                          const ivec *quads);

/* ROWS_AT_ONCE dense rows of bytes, as far as they fill whole registers. Gives the columns done. */
INLINE ptrdiff_t each_wide_piece(quad_sink sink, const void *to, const rp_view *from,
                                 ptrdiff_t row) {
    const ivec flip = splat_int(from->format.type == RP_U8 ? (int32_t)0x80808080 : 0);
    ptrdiff_t j = 0;
    for (; j + 4 * LANES <= from->columns; j += 4 * LANES) {
        ivec quads[4][ROWS_AT_ONCE / 4], group[4];
        UNROLL
        for (int g = 0; g < ROWS_AT_ONCE / 4; g++) {
            load_wide_quads(element(from, row + 4 * g, j), from->row_stride, group);
            UNROLL
            for (int v = 0; v < 4; v++) quads[v][g] = group[v] ^ flip;
        }
        UNROLL
        for (int v = 0; v < 4; v++) sink(to, row, ROWS_AT_ONCE, j + v * LANES, quads[v]);
    }
    return j;
}

/* Covers `from`, padded to `columns`, following its memory: a few rows across all columns, or a
 * `band` of columns to its end. Each column's rows come in order. Gives magnitudes, among which is
 * the largest of any float. */
INLINE ivec each_piece(quad_sink sink, const void *to, rp_view from, ptrdiff_t columns,
                       ptrdiff_t band, const float *multipliers) {
    ptrdiff_t step = has_dense_rows(&from) ? ROWS_AT_ONCE : PIECE_DEPTH;
    bool wide = has_dense_rows(&from) && rp_size_of(from.format.type) == 1;
    ivec peak = {0};
    if (has_dense_rows(&from)) band = columns;
    for (ptrdiff_t first = 0; first < columns; first += band)
        for (ptrdiff_t i = 0; i < from.rows; i += step) {
            ptrdiff_t depth = min(step, from.rows - i);
            ptrdiff_t j = wide && depth == step ? each_wide_piece(sink, to, &from, i) : first;
            for (; j < min(first + band, columns); j += LANES) {
                ivec quads[PIECE_QUADS];
                read_quads(quads, &from, i, depth, j, multipliers, &peak);
                sink(to, i, depth, j, quads);
            }
        }
    return peak;
}

/* The sums of the low and of the high bytes (see int8.h). A piece's fit int16. With its low byte
 * raised by 128, an int16 is 256 high + low + 128, which spares widening the low bytes. */
INLINE void sum_quads(const ivec *quads, ptrdiff_t depth, ivec *low, ivec *high) {
    typedef uint16_t words __attribute__((vector_size(sizeof(vec)))); /* these may wrap */
    words raised = {0};
    pairs highs = {0};
    ptrdiff_t groups = divide_up(depth, 4);
    UNROLL_QUADS
    for (ptrdiff_t g = 0; g < groups; g++)
        raised += (words)(quads[g] ^ 0x00800080), highs += high_bytes(quads[g]);
    raised -= ((words)highs << 8) + (uint16_t)(128 * groups);
    *low = add_pairs(splat_int(0), (pairs)raised);
    *high = add_pairs(splat_int(0), highs);
}

/* Adds to a vector of column sums, which row 0 starts. */
INLINE void add_to_sums(int32_t *sums, ptrdiff_t row, ivec terms) {
    store(sums, (vec)(row ? (ivec)load(sums) + terms : terms));
}

INLINE ivec magnitudes(const rp_view *v, ptrdiff_t row, ptrdiff_t column) {
    bool whole = has_f32_rows(v) && column + LANES <= v->columns;
    return magnitude(whole ? load(element(v, row, column)) : gather(v, row, column));
}

/* Raises each column's entry of `largest`, which is padded, to the column's largest magnitude. */
static void find_largest(float *largest, const rp_view *from) {
    enum { BAND = 8 }; /* rows that are read side by side */
    rp_view v = has_dense_columns(from) ? rp_transposed(from) : *from;
    if (has_dense_columns(from)) {
        for (ptrdiff_t i = 0; i < v.rows; i++) {
            ivec most = {0};
            for (ptrdiff_t j = 0; j < v.columns; j += LANES)
                most = larger(most, magnitudes(&v, i, j));
            raise_to(largest + i, most);
        }
        return;
    }
    for (ptrdiff_t top = 0; top < v.rows; top += BAND)
        for (ptrdiff_t j = 0; j < v.columns; j += LANES) {
            ivec most = (ivec)load(largest + j);
            for (ptrdiff_t i = top; i < min(top + BAND, v.rows); i++)
                most = larger(most, magnitudes(&v, i, j));
            store(largest + j, (vec)most);
        }
}
