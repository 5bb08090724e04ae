/* What the cells share. A cell states its equations for one vector of units; `STAGE` makes of that
 * a function that covers a whole step. */
#pragma once

#include "activation.h"

/* One vector of units in one row. */
typedef struct {
    rp_step step;
    const rp_activations *f;
    ptrdiff_t row, unit;
    vec dattention; /* summed over the row's units */
} place;

INLINE float *address(const place *p, rp_rows rows, int gate) {
    return rows.data + p->row * rows.stride + gate * p->step.gate_stride + p->unit;
}

#define GET(rows, gate) load(address(p, p->step.rows, gate))
#define PUT(rows, gate, value) store(address(p, p->step.rows, gate), value)

/* Applies gate g's activation, and in training keeps what backward needs of it. */
INLINE vec gate(const place *p, int g, vec z) {
    vec y = activate(p->f->gate[g], z);
    if (p->step.saved.data) PUT(saved, g, kept(p->f->gate[g], z, y));
    return y;
}

/* In backward: the output of gate g, and the derivative of its activation. */
INLINE vec saved_gate(const place *p, int g) { return output_from(p->f->gate[g], GET(saved, g)); }
INLINE vec gate_slope(const place *p, int g) {
    return derivative_from(p->f->gate[g], GET(saved, g));
}

/* For a trace: puts the outputs of the gates in place of what was saved of them. */
INLINE void show_gates(const place *p, int gates) {
    for (int g = 0; g < gates; g++) PUT(saved, g, saved_gate(p, g));
}

typedef void (*equations)(place *);

/* A row takes two passes where the second starts from the end of a long chain in the first: the
 * CPU overlaps short chains much better. */
INLINE void each_vector(const rp_step *step, ptrdiff_t from, ptrdiff_t to, const rp_activations *f,
                        equations first, equations second, bool lean) {
    place p = {.step = *step, .f = f};
    if (lean) p.step.saved.data = p.step.peephole = p.step.dattention.data = NULL;
    for (p.row = 0; p.row < p.step.rows; p.row++) {
        p.dattention = splat(0);
        for (p.unit = from; p.unit < to; p.unit += LANES) first(&p);
        if (second)
            for (p.unit = from; p.unit < to; p.unit += LANES) second(&p);
        if (p.step.dattention.data)
            for (int i = 0; i < LANES; i++)
                p.step.dattention.data[p.row * p.step.dattention.stride] += p.dattention[i];
    }
}

/* `usual` holds the cell's standard activations. As constants they compile to straight code, and
 * so does the `lean` case, inference without peepholes. */
#define STAGE(name, usual, first, second)                                                          \
    static void name(const rp_step *step, ptrdiff_t from, ptrdiff_t to) {                          \
        if (!step->activations->standard)                                                          \
            each_vector(step, from, to, step->activations, first, second, false);                  \
        else if (step->saved.data || step->peephole)                                               \
            each_vector(step, from, to, &usual, first, second, false);                             \
        else                                                                                       \
            each_vector(step, from, to, &usual, first, second, true);                              \
    }

/* A stage whose speed does not matter. */
#define PLAIN_STAGE(name, equations)                                                               \
    static void name(const rp_step *step, ptrdiff_t from, ptrdiff_t to) {                          \
        each_vector(step, from, to, step->activations, equations, NULL, false);                    \
    }

#define LOGISTIC {RP_LOGISTIC, 0}
#define TANH {RP_TANH, 0}
