/* Writes weights as s8 in the caller's layouts, dense or blocked, with the sums of the columns. */
#pragma once

#include "quads.h"

INLINE void sum_columns(const rp_s8_matrix *to, ptrdiff_t row, ptrdiff_t depth, ptrdiff_t column,
                        const ivec *quads) {
    ivec low, high;
    sum_quads(quads, depth, &low, &high);
    add_to_sums(to->column_sums + column, row, low + high);
}

INLINE void store_blocked(const void *target, ptrdiff_t row, ptrdiff_t depth, ptrdiff_t column,
                          const ivec *quads) {
    const rp_s8_matrix *to = target;
    char *out = to->data + (column >> __builtin_ctzl(to->block)) * to->stride + row * to->block +
                (column & (to->block - 1)) * 4;
    sum_columns(to, row, depth, column, quads);
    UNROLL_QUADS
    for (ptrdiff_t g = 0; 4 * g < depth; g++) store(out + 4 * g * to->block, (vec)quads[g]);
}

/* Dense rows with room for whole vectors and quads. The first is row `top` of the whole matrix. */
typedef struct {
    rp_s8_matrix matrix;
    ptrdiff_t top;
} s8_tile;

INLINE void store_in_tile(const void *target, ptrdiff_t row, ptrdiff_t depth, ptrdiff_t column,
                          const ivec *quads) {
    const s8_tile *to = target;
    char *out = to->matrix.data + row * to->matrix.stride + column;
    sum_columns(&to->matrix, to->top + row, depth, column, quads);
    for (ptrdiff_t g = 0; 4 * g < depth; g++) {
        UNROLL
        for (int k = 0; k < 4; k++, out += to->matrix.stride)
            store_bytes(out, (uvec)quads[g] >> byte_shift(k));
    }
}

/* The columns from `start` pass through a tile in L1 that is long in the direction of the source's
 * memory, so that the target gets whole cache lines. */
INLINE ivec write_dense(rp_s8_matrix to, const rp_view *from, ptrdiff_t start,
                        const float *multipliers) {
    enum { TILE_BYTES = 16 << 10, LINE = 64 };
    _Alignas(LINE) char room[TILE_BYTES + ROWS_AT_ONCE * LINE];
    bool by_rows = has_dense_rows(from);
    ptrdiff_t width = by_rows ? TILE_BYTES / ROWS_AT_ONCE : LINE, depth = TILE_BYTES / width;
    ptrdiff_t stride = by_rows ? width + LINE : width; /* rows that share no cache set */
    ivec peak = {0};
    for (ptrdiff_t top = 0; top < from->rows; top += depth)
        for (ptrdiff_t first = start; first < from->columns; first += width) {
            rp_view part = rp_block(from, top, first, min(depth, from->rows - top),
                                    min(width, from->columns - first));
            s8_tile tile = {{room, part.columns, 0, stride, to.column_sums + first}, top};
            peak = larger(peak, each_piece(store_in_tile, &tile, part, part.columns, LANES,
                                           multipliers ? multipliers + first : NULL));
            for (ptrdiff_t i = 0; i < part.rows; i++) {
                char *out = to.data + (top + i) * to.stride + first;
                __builtin_prefetch(out + width, 1, 2);
                if (part.columns == LINE)
                    memcpy(out, room + i * stride, LINE);
                else
                    memcpy(out, room + i * stride, part.columns);
            }
        }
    return peak;
}

/* Dense rows of s8 need only their sums, as far as they fill vectors. Gives the columns done. */
INLINE ptrdiff_t copy_dense(rp_s8_matrix to, rp_view from) {
    ptrdiff_t columns = from.columns / sizeof(vec) * sizeof(vec);
    for (ptrdiff_t top = 0; top < from.rows; top += ROWS_AT_ONCE)
        for (ptrdiff_t j = 0; j < columns; j += sizeof(vec)) {
            pairs low = {0}, high = {0};
            for (ptrdiff_t i = top; i < min(top + ROWS_AT_ONCE, from.rows); i++) {
                ivec row = (ivec)load(from.data + i * from.row_stride + j);
                store(to.data + i * to.stride + j, (vec)row);
                low += low_bytes(row), high += high_bytes(row);
            }
            vec sums[4], even[2], odd[2]; /* first of each fourth column, then in their order */
            UNROLL
            for (int k = 0; k < 4; k++) {
                uvec both = (uvec)(byte_shift(k) & 8 ? high : low);
                sums[k] = (vec)((ivec)(both << (16 - (byte_shift(k) & 16))) >> 16);
            }
            zip(sums[0], sums[2], &even[0], &even[1]);
            zip(sums[1], sums[3], &odd[0], &odd[1]);
            zip(even[0], odd[0], &sums[0], &sums[1]);
            zip(even[1], odd[1], &sums[2], &sums[3]);
            UNROLL
            for (int k = 0; k < 4; k++)
                add_to_sums(to.column_sums + j + k * LANES, top, (ivec)sums[k]);
        }
    return columns;
}

/* Writes `from` as s8, and gives the largest magnitude of its floats, or NaN. `multipliers` is
 * padded like the sums, or NULL. */
static float write_s8(const rp_s8_matrix *target, const rp_view *from, const float *multipliers) {
    rp_s8_matrix to = *target; /* a copy, which no store can change */
    float largest = 0;
    if (to.block) {
        ptrdiff_t columns = rp_round_up(from->columns, to.block);
        raise_to(&largest, each_piece(store_blocked, &to, *from, columns, RP_PANEL, multipliers));
    } else {
        bool same = from->format.type == RP_S8 && has_dense_rows(from);
        raise_to(&largest, write_dense(to, from, same ? copy_dense(to, *from) : 0, multipliers));
    }
    return largest;
}
