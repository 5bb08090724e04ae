/* Puts the operands of a product in the forms of their precision, and reads weights back.
 *
 * A panel holds RP_PANEL columns. It runs along the depth in groups, and each group holds its
 * columns in order. Padding is zero. */
#pragma once

#include "bf16.h"
#include "f16.h"
#include "int16.h"
#include "int8.h"

#define CODE(NAME, name, ...) &name##_code,
#define PARTS(NAME, ...) NAME##_PARTS,
static const dot_code *const dot_codes[] = {RP_DOTS(CODE)};
static const int dot_parts[] = {RP_DOTS(PARTS)};

enum { PACK_DEPTH = 64 }; /* steps of one panel that are staged at a time, in L1 */

/* Whole groups and granules of dense f32 rows, whose magnitudes raise `peak`. */
INLINE ivec store_floats(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, rp_view from,
                         ivec peak) {
    for (ptrdiff_t j = 0; j < from.columns; j += LANES)
        peak = dot_codes[to->precision]->store(rp_group_at(to, row, column + j), from.data + 4 * j,
                                               from.row_stride, from.rows, peak);
    return peak;
}

/* At most PACK_DEPTH steps of one panel. Any source is first made into dense rows of f32. */
static ivec pack_piece(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, rp_view from,
                       ivec peak) {
    _Alignas(64) float staged[PACK_DEPTH][RP_PANEL];
    ptrdiff_t depth =
        (from.rows + rp_dots[to->precision].group - 1) & -rp_dots[to->precision].group;
    ptrdiff_t columns = rp_round_up(from.columns, GRANULE);
    bool whole = depth == from.rows && columns == from.columns;
    if (whole && has_f32_rows(&from)) return store_floats(to, row, column, from, peak);
    bool is_last = whole && rp_dots[to->precision].type == RP_F32; /* its panel is such rows */
    rp_rows rows = {is_last ? (float *)rp_group_at(to, row, column) : staged[0], RP_PANEL};
    rp_view stage = rp_view_of(rows, from.rows, from.columns);
    if (!whole) memset(staged, 0, depth * sizeof staged[0]);
    convert(&stage, &from);
    return is_last ? peak : store_floats(to, row, column, rp_view_of(rows, depth, columns), peak);
}

/* Packs `from` with its corner at (row, column), which starts a group and a granule, and pads it
 * to whole ones. In int8, `from` spans the whole depth, and is integer already or is quantized
 * with `multipliers`, one for each column of `to`. Gives the largest magnitude that it narrowed. */
static float pack(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, const rp_view *from,
                  const float *multipliers) {
    ivec peak = {0};
    if (dot_codes[to->precision]->pack) {
        peak = dot_codes[to->precision]->pack(to, row, column, from, multipliers);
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

/* The stored values, unscaled, of the columns from `column`, which starts a granule. */
static void unpack(const rp_view *to, const rp_matrix *from, ptrdiff_t column) {
    const int last = rp_dots[from->precision].group - 1;
    for (ptrdiff_t j = 0; j < to->columns; j += LANES)
        for (ptrdiff_t i = 0; i < to->rows; i++)
            scatter(to, i, j,
                    dot_codes[from->precision]->unpack(rp_group_at(from, i, column + j), i & last));
}

/* `from` has padded f32 rows. `fixed` is the format of static int8, or NULL. */
static void narrow(const rp_operand *to, const rp_view *from, rp_precision precision,
                   const rp_format *fixed) {
    dot_codes[precision]->narrow(to, from, fixed);
}
