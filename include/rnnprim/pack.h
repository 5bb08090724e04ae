/* Packs the right operand of a product into panels, and reads it back.
 *
 * A panel holds RP_PANEL columns. It runs along the depth in groups, whose contents dot.h gives;
 * each group holds its columns in order. Padding is zero. */
#pragma once

#include "quads.h"

enum { PACK_DEPTH = 64 }; /* steps of one panel that are staged at a time, in L1 */

/* The packed elements of a piece of one panel, seen as a matrix with one row for each group. */
INLINE rp_view groups_of(const rp_matrix *m, ptrdiff_t row, ptrdiff_t column, ptrdiff_t groups,
                         ptrdiff_t columns, rp_type type) {
    ptrdiff_t size = rp_size_of(type);
    return (rp_view){
        rp_group_at(m, row, column), groups, columns, RP_PANEL * size, size, {type, 1, 0}};
}

/* A place in a packed matrix. */
typedef struct {
    rp_matrix matrix;
    ptrdiff_t row, column;
} corner;

/* Stores one vector of columns of int8 groups, and adds them to the columns' sums. */
INLINE void store_quads(const void *target, ptrdiff_t row, ptrdiff_t depth, ptrdiff_t column,
                        const ivec *quads) {
    const corner *at = target;
    row += at->row, column += at->column;
    char *out = rp_group_at(&at->matrix, row, column);
    UNROLL_QUADS
    for (ptrdiff_t g = 0; 4 * g < depth; g++)
        store(out + g * RP_PANEL * 4, (vec)encode_weights(quads[g]));
    ivec low, high;
    sum_quads(quads, depth, &low, &high);
    add_to_sums(at->matrix.sums + column, row, low + high);
    add_to_sums(at->matrix.excess + column, row, low * LOW_SHIFT + high * HIGH_SHIFT);
}

/* Any source, through f32. */
static void pack_staged(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, rp_view from) {
    _Alignas(64) float staged[PACK_DEPTH][RP_PANEL];
    ptrdiff_t groups = divide_up(from.rows, rp_group_depth(to->precision));
    ptrdiff_t depth = groups * rp_group_depth(to->precision);
    ptrdiff_t columns = rp_round_up(from.columns, GRANULE);
    rp_view stage = rp_view_of((rp_rows){staged[0], RP_PANEL}, from.rows, from.columns);
    if (depth > from.rows || columns > from.columns) memset(staged, 0, depth * sizeof staged[0]);
    convert(&stage, &from);

    for (ptrdiff_t j = 0; j < columns; j += LANES) {
        char *out = rp_group_at(to, row, column + j);
        switch (to->precision) {
        case RP_DOT_F32:
            for (ptrdiff_t g = 0; g < groups; g++)
                store(out + g * RP_PANEL * 4, load(&staged[g][j]));
            break;
        case RP_DOT_F16:
            for (ptrdiff_t g = 0; g < groups; g++)
                store_f16(out + g * RP_PANEL * 2, load(&staged[g][j]));
            break;
        default: /* bf16 */
            for (ptrdiff_t g = 0; g < groups; g++) {
                uvec first = (uvec)round_to_bf16(load(&staged[2 * g][j]));
                uvec second = (uvec)round_to_bf16(load(&staged[2 * g + 1][j]));
                store(out + g * RP_PANEL * 4, (vec)(first >> 16 | second));
            }
        }
    }
}

/* At most PACK_DEPTH steps of one panel. */
static void pack_piece(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, rp_view from) {
    if (from.columns % GRANULE == 0 && rp_group_depth(to->precision) == 1) {
        rp_type type = to->precision == RP_DOT_F16 ? RP_F16 : RP_F32;
        rp_view piece = groups_of(to, row, column, from.rows, from.columns, type);
        convert(&piece, &from);
    } else {
        pack_staged(to, row, column, from);
    }
}

/* Packs `from` with its corner at (row, column), which starts a group and a granule, and pads it
 * to whole ones. For int8, `from` spans the whole depth, and is 8-bit already or is quantized with
 * `multipliers`, one for each column of `to`. */
static void pack(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, const rp_view *from,
                 const float *multipliers) {
    if (to->precision == RP_DOT_INT8) {
        corner at = {*to, row, column};
        at.matrix.precision = RP_DOT_INT8, at.matrix.group_stride = 4 * RP_PANEL; /* as constants */
        each_piece(store_quads, &at, *from, rp_round_up(from->columns, GRANULE), LANES,
                   multipliers ? multipliers + column : NULL);
        return;
    }
    /* Follow the source's memory: a few rows across all panels, or each panel to its end. */
    ptrdiff_t band = has_dense_rows(from) ? PACK_DEPTH / 4 : from->rows;
    for (ptrdiff_t top = 0; top < from->rows; top += band)
        for (ptrdiff_t j = 0, width; j < from->columns; j += width) {
            ptrdiff_t bottom = min(top + band, from->rows);
            width = min(RP_PANEL - (column + j) % RP_PANEL, from->columns - j);
            for (ptrdiff_t i = top; i < bottom; i += PACK_DEPTH)
                pack_piece(to, row + i, column + j,
                           rp_block(from, i, j, min(PACK_DEPTH, bottom - i), width));
        }
}

/* The stored values (for int8 the integers) of the columns from `column`, which starts a granule.
 */
static void unpack(const rp_view *to, const rp_matrix *from, ptrdiff_t column) {
    ptrdiff_t group = rp_group_depth(from->precision);
    for (ptrdiff_t j = 0; j < to->columns; j += LANES)
        for (ptrdiff_t i = 0; i < to->rows; i++) {
            const char *in = rp_group_at(from, i, column + j);
            vec values = from->precision == RP_DOT_F16 ? load_f16(in) : load(in);
            if (from->precision == RP_DOT_BF16)
                values = (vec)((uvec)values >> 16 * (i % group) << 16);
            if (from->precision == RP_DOT_INT8)
                values = dequantize((uvec)encode_weights((ivec)values) >> byte_shift(i % group),
                                    (rp_format){RP_S8, 1, 0});
            scatter(to, i, j, values);
        }
}
