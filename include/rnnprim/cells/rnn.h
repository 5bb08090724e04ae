/* The plain recurrent cell:  h' = activation(z) */
#pragma once

#include "fused.h"

static const rp_activations rnn_usual = {.gate = {TANH}};

INLINE void rnn_units(place *p) { PUT(out, 0, gate(p, 0, GET(z, 0))); }

INLINE void rnn_gradients(place *p) { PUT(z, 0, GET(dh, 0) * gate_slope(p, 0)); }

STAGE(rnn_forward, rnn_usual, rnn_units, NULL)
STAGE(rnn_backward, rnn_usual, rnn_gradients, NULL)
FUSED(rnn_fused, rnn_usual, 1, .first = rnn_units)

static const rp_cell rnn_cell = {
    .name = "rnn",
    .usual = &rnn_usual,
    .gates = 1,
    .saved_gates = 1,
    .forward = {rnn_forward},
    .backward = {rnn_backward},
    .loop_for = rnn_fused,
};
