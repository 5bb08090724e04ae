"""Takes a single row through many leaping steps, in the loop of gemm/leap.h.

A second thread would gain nothing by sharing such steps. It forms the input product of the next few
instead, and so each of the two matrices can stay in one core's cache.
"""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport rp_block, rp_leap, rp_offset, rp_rows, rp_step
from rnnprim._core.base.team cimport share_out
from rnnprim._core.rnn.leap cimport note_leap
from rnnprim._core.rnn.step cimport multiply_input, run_phase

cdef enum:
    # Steps between two meetings of a relay. More repay reading the input weights better, but a
    # thread that waits long for the other falls asleep.
    PIECE_STEPS = 12


cdef void leap_alone(const Stepper* s, float* held, Py_ssize_t steps,
                     Py_ssize_t onwards) noexcept nogil:
    """Runs the step in hand and those that follow it. `held` is room for a row like z's."""
    cdef const Layer* layer = s.layer
    cdef rp_leap run
    note_leap()
    run.step, run.steps, run.onwards, run.held = &s.step, steps, onwards, held
    run.recurrent, run.stage, run.zh_bias = layer.weights.recurrent, layer.cell.forward[0], NULL
    if layer.cell.keeps_zh:
        run.zh_bias = layer.bias + layer.cell.gates * layer.gate_stride
    run.narrowed = s.narrowed  # the first member is done with its rows of x
    run.narrowed.coarse = True
    s.stack.kernels.leap_row(&run)


cdef struct Relay:
    Stepper now, next  # for the steps of one piece, and for the input product of the next
    float* held
    Py_ssize_t steps, onwards


cdef void run_leg(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef Relay* r = <Relay*>context
    if index == 0:
        leap_alone(&r.now, r.held, r.steps, r.onwards)
    else:
        multiply_input(&r.next, 0, worker)


cdef void skip(rp_step* step, Py_ssize_t steps, Py_ssize_t onwards) noexcept nogil:
    step.h = rp_offset(step.out, (steps - 1) * onwards, 0)
    step.out, step.z = rp_offset(step.h, onwards, 0), rp_offset(step.z, steps * onwards, 0)
    step.attention = rp_offset(step.attention, steps * onwards, 0)
    step.saved = rp_offset(step.saved, steps * onwards, 0)


cdef void leap_in_relay(const Stepper* s, float* held, Py_ssize_t onwards) noexcept nogil:
    """Runs all of a team's chunk from its first step, which is in hand, with the input product."""
    cdef Py_ssize_t left = s.x.rows, coming, row
    cdef rp_rows z = rp_offset(s.step.z, 0 if onwards > 0 else 1 - left, 0)
    cdef Relay r
    r.now = r.next = s[0]
    r.held, r.steps, r.onwards = held, 0, onwards
    memset(r.next.prefetches, 0, sizeof(r.next.prefetches))
    while left or r.steps:
        coming = min(left, <Py_ssize_t>PIECE_STEPS)
        row = s.x.rows - left if onwards > 0 else left - coming
        r.next.x, r.next.step.z = rp_block(&s.x, row, 0, coming, s.x.columns), rp_offset(z, row, 0)
        if r.steps:
            share_out(run_leg, &r, 2 if coming else 1, 2)
            if coming:
                skip(&r.now.step, r.steps, onwards)
        else:  # the team shares the first piece, and the others take the second member's room
            run_phase(multiply_input, &r.next, s.members)
            r.next.members, r.next.narrowed.terms = 1, s.narrowed.terms + s.room
            r.next.narrowed.rows = rp_offset(s.narrowed.rows, s.room, 0)
        r.steps, left = coming, left - coming
