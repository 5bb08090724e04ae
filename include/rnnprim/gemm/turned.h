/* Many steps of a small layer with its rows, not its units, in the lanes, so that no unit is
 * padding. All matrices are transposed, and x and h lie in one, so that a step is one product:
 *
 *     zᵀ = [bias Wᵀ zh_bias Uᵀ] · [1 xᵀ 1 hᵀ]
 *
 * Each sum is the GEMM's usual chain and the stages are the cell's own, so the bits are those of
 * every other path. It serves inference in f32. */
#pragma once

#include "gemm.h"

/* to = fromᵀ, for a `from` of rows by columns. The rows of both are padded to whole vectors. */
static void turn(rp_rows to, rp_rows from, ptrdiff_t rows, ptrdiff_t columns) {
    for (ptrdiff_t row = 0; row < rows; row += LANES)
        for (ptrdiff_t column = 0; column < columns; column += LANES) {
            vec square[LANES], part[LANES];
            rp_rows source = rp_offset(from, row, column);
            if (rows - row < LANES) {
                EACH(k, LANES) {
                    part[k] = row + k < rows ? load(source.data + k * source.stride) : splat(0);
                }
                source = (rp_rows){(float *)part, LANES};
            }
            load_transposed((const char *)source.data, 4 * source.stride, square);
            EACH(k, LANES) {
                if (column + k < columns)
                    store(to.data + (column + k) * to.stride + row, square[k]);
            }
        }
}

/* Puts the gates of a matrix side by side, with no padding. Each spills over the next. */
static void close_up(rp_rows to, const rp_matrix *from, ptrdiff_t units, ptrdiff_t gate_stride) {
    for (ptrdiff_t first = 0; first < from->columns; first += gate_stride, to.data += units)
        for (ptrdiff_t unit = 0; unit < units; unit += LANES) {
            const char *weights = rp_group_at(from, 0, first + unit);
            for (ptrdiff_t k = 0; k < from->depth; k++, weights += from->group_stride)
                store(to.data + k * to.stride + unit, load(weights));
        }
}

/* A row of `gates` padded gates as a matrix. */
INLINE rp_matrix matrix_of_row(const float *row, ptrdiff_t gates, ptrdiff_t gate_stride) {
    return (rp_matrix){RP_DOT_F32, 1, gates * gate_stride, (char *)row,
                       .panel_stride = 4 * RP_PANEL};
}

static void lay_weights(rp_rows to, const rp_run *run, const rp_cell *cell) {
    const ptrdiff_t units = run->recurrent->depth, width = run->step->gate_stride;
    const rp_matrix bias = matrix_of_row(run->start.data, cell->gates, width);
    const rp_matrix zh_bias = matrix_of_row(run->zh_bias, cell->gates, width);
    close_up(to, &bias, units, width);
    close_up(rp_offset(to, 1, 0), run->input, units, width);
    to = rp_offset(to, 1 + run->input->depth, 0);
    close_up(to, &zh_bias, units, width); /* zero unless the cell keeps zh */
    close_up(rp_offset(to, 1, 0), run->recurrent, units, width);
    if (cell->late_gates)
        close_up(rp_offset(to, 1, (cell->gates - cell->late_gates) * units), run->late, units,
                 width);
}

/* c = start + aᵀ · b, for `count` rows of c. */
static void multiply_turned(const rp_run *run, rp_rows c, rp_rows start, rp_rows a, rp_rows b,
                            ptrdiff_t count, ptrdiff_t depth) {
    const rp_matrix right = {RP_DOT_F32,     depth,        b.stride,
                             (char *)b.data, 4 * RP_PANEL, .group_stride = 4 * b.stride};
    gemm(&(rp_gemm){.a.rows = {a.data, 1},
                    .a_step = 4 * a.stride,
                    .b = &right,
                    .start = start,
                    .c = c,
                    .prefetches = run->prefetches,
                    .rows = count,
                    .last = b.stride});
}

static void run_turned(const rp_run *run, const rp_cell *cell, float *scratch, bool has_weights) {
    const rp_step *given = run->step;
    const ptrdiff_t rows = given->rows, pitch = rp_round_up(rows, GRANULE);
    const ptrdiff_t units = run->recurrent->depth, inputs = run->input->depth;
    const ptrdiff_t depth = 2 + inputs + units, all = cell->gates * units;
    const ptrdiff_t early = all - cell->late_gates * units;
    const rp_rows none = {NULL, 0}, weights = {scratch, rp_turned_stride(all)};
    const rp_rows both = {scratch + depth * weights.stride, pitch};
    const rp_rows h = rp_offset(both, 2 + inputs, 0), c = rp_offset(h, units, 0);
    const rp_rows middle = c, z = rp_offset(c, units, 0), zh = rp_offset(z, all, 0);
    if (!has_weights) lay_weights(weights, run, cell);
    for (ptrdiff_t i = 0; i < pitch; i += LANES)
        store(both.data + i, splat(1)), store(h.data - pitch + i, splat(1));
    turn(h, given->h, rows, units);
    if (cell->has_c) turn(c, given->c, rows, units);

    /* Only attention tells one unit's lanes from the next one's. */
    const ptrdiff_t lanes = cell->attends ? pitch : units * pitch;
    rp_step step = {.rows = cell->attends ? units : 1,
                    .gate_stride = units * pitch,
                    .z = z,
                    .zh = zh,
                    .h = h,
                    .c = c,
                    .is_turned = true};
    step.activations = given->activations;
    for (ptrdiff_t done = 0; done < run->steps; done++) {
        const ptrdiff_t row = done * run->onwards;
        turn(rp_offset(both, 1, 0), rp_offset(run->x, row, 0), rows, inputs);
        step.attention = rp_offset(given->attention, row, 0);
        step.out = cell->late_gates ? middle : h;
        multiply_turned(run, z, none, weights, both, early, cell->keeps_zh ? 1 + inputs : depth);
        if (cell->keeps_zh)
            multiply_turned(run, zh, none, rp_offset(weights, 1 + inputs, 0), rp_offset(h, -1, 0),
                            all, 1 + units);
        cell->forward[0](&step, 0, lanes);
        if (cell->late_gates) {
            const rp_rows late = rp_offset(z, early, 0), own = rp_offset(weights, 0, early);
            multiply_turned(run, late, none, own, both, all - early, 1 + inputs);
            multiply_turned(run, late, late, rp_offset(own, 2 + inputs, 0), middle, all - early,
                            units);
            step.out = h;
            cell->forward[1](&step, 0, lanes);
        }
        turn(rp_offset(given->out, row, 0), h, units, rows);
    }
    if (cell->has_c) turn(given->c, c, units, rows);
}
