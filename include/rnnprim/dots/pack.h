/* Packs the right operand of a product into panels, and reads it back.
 *
 * A panel holds RP_PANEL columns. It runs along the depth in groups, whose contents dot.h gives;
 * each group holds its columns in order. Padding is zero. */
#pragma once

#include "../convert/quads.h"

enum { PACK_DEPTH = 64 }; /* steps of one panel that are staged at a time, in L1 */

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
    add_to_sums(at->matrix.column_sums + column, row, low + high);
    add_to_sums(at->matrix.excess + column, row, low * LOW_SHIFT + high * HIGH_SHIFT);
}

/* Whole groups and granules of dense f32 rows, whose magnitudes raise `peak`. */
INLINE ivec store_floats(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, rp_view from,
                         ivec peak) {
    for (ptrdiff_t j = 0; j < from.columns; j += LANES) {
        char *out = rp_group_at(to, row, column + j);
        if (to->precision == RP_DOT_BF16) {
            for (ptrdiff_t i = 0; i < from.rows; i += 2) {
                vec first = load(from.data + i * from.row_stride + 4 * j);
                vec second = load(from.data + (i + 1) * from.row_stride + 4 * j);
                peak = larger(peak, larger(magnitude(first), magnitude(second)));
                uvec pair = (uvec)round_to_bf16(first) >> 16 | (uvec)round_to_bf16(second);
                store(out + i * RP_PANEL * 2, (vec)pair);
            }
        } else if (to->precision == RP_DOT_F16) {
            for (ptrdiff_t i = 0; i < from.rows; i++) {
                vec values = load(from.data + i * from.row_stride + 4 * j);
                peak = larger(peak, magnitude(values));
                store_f16(out + i * RP_PANEL * 2, values);
            }
        } else {
            for (ptrdiff_t i = 0; i < from.rows; i++)
                store(out + i * RP_PANEL * 4, load(from.data + i * from.row_stride + 4 * j));
        }
    }
    return peak;
}

/* At most PACK_DEPTH steps of one panel. Other sources than dense rows of f32 become those first.
 */
static ivec pack_piece(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, rp_view from,
                       ivec peak) {
    _Alignas(64) float staged[PACK_DEPTH][RP_PANEL];
    ptrdiff_t depth = from.rows + (to->precision == RP_DOT_BF16 && from.rows % 2);
    ptrdiff_t columns = rp_round_up(from.columns, GRANULE);
    bool whole = depth == from.rows && columns == from.columns;
    if (whole && has_f32_rows(&from)) return store_floats(to, row, column, from, peak);
    bool is_last = whole && to->precision == RP_DOT_F32; /* a panel of f32 is such rows itself */
    rp_rows rows = {is_last ? (float *)rp_group_at(to, row, column) : staged[0], RP_PANEL};
    rp_view stage = rp_view_of(rows, from.rows, from.columns);
    if (!whole) memset(staged, 0, depth * sizeof staged[0]);
    convert(&stage, &from);
    return is_last ? peak : store_floats(to, row, column, rp_view_of(rows, depth, columns), peak);
}

/* Packs `from` with its corner at (row, column), which starts a group and a granule, and pads it
 * to whole ones. For int8, `from` spans the whole depth, and is 8-bit already or is quantized with
 * `multipliers`, one for each column of `to`. Gives the largest magnitude that it narrowed. */
static float pack(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, const rp_view *from,
                  const float *multipliers) {
    ivec peak = {0};
    if (to->precision == RP_DOT_INT8) {
        corner at = {*to, row, column};
        at.matrix.precision = RP_DOT_INT8, at.matrix.group_stride = 4 * RP_PANEL; /* as constants */
        peak = each_piece(store_quads, &at, *from, rp_round_up(from->columns, GRANULE), LANES,
                          multipliers ? multipliers + column : NULL);
    } else {
        /* Follow the source's memory: a few rows across all panels, or each panel to its end. */
        ptrdiff_t band = has_dense_rows(from) ? PACK_DEPTH / 4 : from->rows;
        for (ptrdiff_t top = 0; top < from->rows; top += band)
            for (ptrdiff_t j = 0, width; j < from->columns; j += width) {
                ptrdiff_t bottom = min(top + band, from->rows);
                width = min(RP_PANEL - (column + j) % RP_PANEL, from->columns - j);
                for (ptrdiff_t i = top; i < bottom; i += PACK_DEPTH)
                    peak =
                        pack_piece(to, row + i, column + j,
                                   rp_block(from, i, j, min(PACK_DEPTH, bottom - i), width), peak);
            }
    }
    float largest = 0;
    raise_to(&largest, peak);
    return largest;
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
