/* The "linear before reset" GRU of PyTorch and Keras, and with an attention a its AUGRU. The
 * recurrent product zh, whose last gate carries the fourth bias, is kept apart from z:
 *
 *   u = σ(z_u + zh_u)    r = σ(z_r + zh_r)    n = tanh(z_n + r zh_n)
 *   v = (1 - a) u        h' = v h + (1 - v) n
 */
#pragma once

#include "gru.h"

enum { RECURRENT_NEW = 3 }; /* where `saved` keeps zh_n */

/* Leaves u and the input of n in z for the second pass. */
INLINE void lbr_gru_gates(place *p) {
    vec reset = gate(p, RESET, GET(z, RESET) + GET(zh, RESET)), recurrent = GET(zh, NEW);
    PUT(z, UPDATE, gate(p, UPDATE, GET(z, UPDATE) + GET(zh, UPDATE)));
    PUT(z, NEW, multiply_add(reset, recurrent, GET(z, NEW)));
    if (p->step.saved.data) PUT(saved, RECURRENT_NEW, recurrent);
}

INLINE void lbr_gru_gradients(place *p) {
    gru_blend_gradients(p);
    vec dnew = GET(z, NEW), dreset = dnew * GET(saved, RECURRENT_NEW) * gate_slope(p, RESET);
    PUT(z, RESET, dreset);
    PUT(zh, UPDATE, GET(z, UPDATE));
    PUT(zh, RESET, dreset);
    PUT(zh, NEW, dnew * saved_gate(p, RESET));
}

STAGE(lbr_gru_forward, gru_usual, lbr_gru_gates, gru_output)
STAGE(lbr_gru_backward, gru_usual, lbr_gru_gradients, NULL)
FUSED(lbr_gru_fused, gru_usual, 3, .keeps_zh = true, .first = lbr_gru_gates, .second = gru_output)

#define LBR_GRU                                                                                    \
    .usual = &gru_usual, .trace = gru_trace, .traced = "update reset candidate", .gates = 3,       \
    .saved_gates = 4, .keeps_zh = true, .reads_h = true, .loop_for = lbr_gru_fused,                \
    .forward = {lbr_gru_forward}, .backward = {lbr_gru_backward}
static const rp_cell lbr_gru_cell = {.name = "lbr_gru", LBR_GRU};
static const rp_cell lbr_augru_cell = {.name = "lbr_augru", .attends = true, LBR_GRU};
