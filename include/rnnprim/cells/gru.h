/* The gated recurrent unit as first published, and with an attention a the AUGRU:
 *
 *   u = σ(z_u)    r = σ(z_r)    n = tanh(z_n + (r h)·U_n)
 *   v = (1 - a) u               h' = v h + (1 - v) n
 *
 * The product (r h)·U_n falls between the two stages, in either pass. */
#pragma once

#include "fused.h"

enum { UPDATE, RESET, NEW };

static const rp_activations gru_usual = {.gate = {LOGISTIC, LOGISTIC, TANH}};

/* (1 - a) * value */
INLINE vec attend(const place *p, vec value) {
    rp_rows attention = p->step.attention;
    if (!attention.data) return value;
    if (p->step.is_turned) return value * (1 - load(attention.data + p->unit));
    return value * (1 - attention.data[p->row * attention.stride]);
}

/* h' from u and n. This form gives exactly h when v is 1. */
INLINE vec gru_blend(const place *p, vec update, vec fresh) {
    vec keep = attend(p, update);
    return multiply_add(keep, GET(h, 0), multiply_add(-keep, fresh, fresh));
}

/* The gradients through `gru_blend`. */
INLINE void gru_blend_gradients(place *p) {
    vec update = saved_gate(p, UPDATE), keep = attend(p, update), dh = GET(dh, 0);
    vec dkeep = dh * (GET(h, 0) - saved_gate(p, NEW));
    p->dattention = multiply_add(-dkeep, update, p->dattention);
    PUT(z, UPDATE, attend(p, dkeep) * gate_slope(p, UPDATE));
    PUT(z, NEW, multiply_add(-dh, keep, dh) * gate_slope(p, NEW));
    PUT(dh, 0, dh * keep);
}

/* Leaves u in z for the second stage. */
INLINE void gru_gates(place *p) {
    PUT(z, UPDATE, gate(p, UPDATE, GET(z, UPDATE)));
    PUT(out, 0, gate(p, RESET, GET(z, RESET)) * GET(h, 0));
}

INLINE void gru_output(place *p) {
    PUT(out, 0, gru_blend(p, GET(z, UPDATE), gate(p, NEW, GET(z, NEW))));
}

/* `out` takes r h again, for the gradient of U_n. */
INLINE void gru_reset_gradients(place *p) {
    vec reset = saved_gate(p, RESET), h = GET(h, 0), dout = GET(dout, 0);
    PUT(z, RESET, dout * h * gate_slope(p, RESET));
    PUT(dh, 0, multiply_add(dout, reset, GET(dh, 0)));
    PUT(out, 0, reset * h);
}

INLINE void gru_shown(place *p) { show_gates(p, 3); }

PLAIN_STAGE(gru_trace, gru_shown)
STAGE(gru_forward_first, gru_usual, gru_gates, NULL)
STAGE(gru_forward_second, gru_usual, gru_output, NULL)
STAGE(gru_backward_first, gru_usual, gru_blend_gradients, NULL)
STAGE(gru_backward_second, gru_usual, gru_reset_gradients, NULL)
FUSED(gru_fused, gru_usual, 3, .late_gates = 1, .first = gru_gates, .second = gru_output)

#define GRU                                                                                        \
    .usual = &gru_usual, .trace = gru_trace, .traced = "update reset candidate", .gates = 3,       \
    .late_gates = 1, .saved_gates = 3, .reads_h = true, .loop_for = gru_fused,                     \
    .forward = {gru_forward_first, gru_forward_second},                                            \
    .backward = {gru_backward_first, gru_backward_second}
static const rp_cell gru_cell = {.name = "vanilla_gru", GRU};
static const rp_cell augru_cell = {.name = "vanilla_augru", .attends = true, GRU};
