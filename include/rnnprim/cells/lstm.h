/* Long short-term memory, with optional peepholes p:
 *
 *   i = σ(z_i + p_i c)    f = σ(z_f + p_f c)    g = tanh(z_g)    c' = f c + i g
 *   o = σ(z_o + p_o c')   h' = o tanh(c')
 *
 * A projection is one more product, of h'. */
#pragma once

#include "fused.h"

enum { INPUT, FORGET, CANDIDATE, OUTPUT, OLD_C };
enum { PEEP_INPUT, PEEP_FORGET, PEEP_OUTPUT };

static const rp_activations lstm_usual = {.gate = {LOGISTIC, LOGISTIC, TANH, LOGISTIC},
                                          .cell = TANH};

/* sum + p * value */
INLINE vec peep(const place *p, int row, vec value, vec sum) {
    if (!p->step.peephole) return sum;
    return multiply_add(load(address(p, (rp_rows){p->step.peephole, 0}, row)), value, sum);
}

INLINE void lstm_memory(place *p) {
    vec c = GET(c, 0);
    vec input = gate(p, INPUT, peep(p, PEEP_INPUT, c, GET(z, INPUT)));
    vec forget = gate(p, FORGET, peep(p, PEEP_FORGET, c, GET(z, FORGET)));
    vec candidate = gate(p, CANDIDATE, GET(z, CANDIDATE));
    if (p->step.saved.data) PUT(saved, OLD_C, c);
    PUT(c, 0, multiply_add(forget, c, input * candidate));
}

INLINE void lstm_output(place *p) {
    vec c = GET(c, 0);
    vec output = gate(p, OUTPUT, peep(p, PEEP_OUTPUT, c, GET(z, OUTPUT)));
    PUT(out, 0, output * activate(p->f->cell, c));
}

/* With peepholes, z has three more gates, which take the terms of their gradients. With a
 * projection, `out` takes its operand again. */
INLINE void lstm_gradients(place *p) {
    vec input = saved_gate(p, INPUT), forget = saved_gate(p, FORGET);
    vec candidate = saved_gate(p, CANDIDATE), output = saved_gate(p, OUTPUT);
    vec old_c = GET(saved, OLD_C), c = multiply_add(forget, old_c, input * candidate);
    vec squashed = activate(p->f->cell, c), dh = GET(dh, 0);

    vec doutput = dh * squashed * gate_slope(p, OUTPUT);
    vec slope = derivative_from(p->f->cell, kept(p->f->cell, c, squashed));
    vec dc = peep(p, PEEP_OUTPUT, doutput, multiply_add(dh * output, slope, GET(c, 0)));
    vec dinput = dc * (candidate * gate_slope(p, INPUT));
    vec dforget = dc * (old_c * gate_slope(p, FORGET));
    PUT(z, CANDIDATE, dc * (input * gate_slope(p, CANDIDATE)));
    PUT(z, INPUT, dinput);
    PUT(z, FORGET, dforget);
    PUT(z, OUTPUT, doutput);
    PUT(c, 0, peep(p, PEEP_FORGET, dforget, peep(p, PEEP_INPUT, dinput, dc * forget)));
    if (p->step.peephole) {
        PUT(z, 4 + PEEP_INPUT, dinput * old_c);
        PUT(z, 4 + PEEP_FORGET, dforget * old_c);
        PUT(z, 4 + PEEP_OUTPUT, doutput * c);
    }
    if (p->step.out.data) PUT(out, 0, output * squashed);
}

/* The new c takes the place of the old one. */
INLINE void lstm_shown(place *p) {
    show_gates(p, 4);
    vec added = GET(saved, INPUT) * GET(saved, CANDIDATE);
    PUT(saved, OLD_C, multiply_add(GET(saved, FORGET), GET(saved, OLD_C), added));
}

PLAIN_STAGE(lstm_trace, lstm_shown)
STAGE(lstm_forward, lstm_usual, lstm_memory, lstm_output)
STAGE(lstm_backward, lstm_usual, lstm_gradients, NULL)
FUSED(lstm_fused, lstm_usual, 4, .has_c = true, .first = lstm_memory, .second = lstm_output)

static const rp_cell lstm_cell = {
    .name = "lstm",
    .usual = &lstm_usual,
    .gates = 4,
    .saved_gates = 5,
    .peepholes = 3,
    .has_c = true,
    .projects = true,
    .forward = {lstm_forward},
    .backward = {lstm_backward},
    .loop_for = lstm_fused,
    .trace = lstm_trace,
    .traced = "input forget candidate output c",
};
