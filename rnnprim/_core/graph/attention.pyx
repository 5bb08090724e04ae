"""The step that hands work to the kernel of linear attention."""

from libc.string cimport memcpy, memset

from rnnprim._core.base.kernels cimport RP_F32
from rnnprim._core.base.team cimport DONE, INTERRUPTED, Status, threads_for
from rnnprim._core.graph.steps cimport (
    FINISHED, SHORT_OF_MEMORY, STOPPED, WATCHED_WORK, Outcome, Run, NativeStep, rp_place_of,
)
from rnnprim._core.linear.passes cimport deal_columns, rp_attention, rp_linear, rp_tensor, run_pass

cdef enum:  # the places
    Q, K, V, DECAY, BETA, FIRST, OUTPUT, LAST, TRAIL

cdef enum:  # the numbers
    KEYS, Q_HEADS, K_HEADS, TRAIL_STEPS


cdef class LinearAttention(NativeStep):
    """The walk has rows, heads, steps and columns, and each place has the axes that linear/calls.h
    gives it. `present` says which places are there.
    """

    cdef rp_attention call
    cdef bint present[TRAIL + 1]

    def __cinit__(self, target, form, table, present, float scale, bint decays_by_key):
        memset(&self.call, 0, sizeof(rp_attention))
        self.present, self.call.scale, self.call.decays_by_key = present, scale, decays_by_key

    cdef void resize(self) noexcept nogil:
        cdef rp_attention* call = &self.call
        call.rows, call.heads = self.walk.shape[0], self.walk.shape[1]
        call.steps, call.columns = self.walk.shape[2], self.walk.shape[3]
        call.keys, call.trail_steps = self.numbers[<int>KEYS], self.numbers[<int>TRAIL_STEPS]
        call.q_heads, call.k_heads = self.numbers[<int>Q_HEADS], self.numbers[<int>K_HEADS]
        self.work = rp_linear(self.kernels).attention.work(call)

    cdef void bind(self, const Run* run, Py_ssize_t place, rp_tensor* tensor) noexcept nogil:
        if self.present[place]:
            tensor.data, tensor.type = self.view(run, place).data, RP_F32
            memcpy(tensor.strides, rp_place_of(&self.walk, place).strides, sizeof(tensor.strides))

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef rp_attention call = self.call
        cdef bint is_long = self.work >= WATCHED_WORK
        cdef int threads = threads_for(self.work) if is_long and not run.serial else 1
        self.bind(run, Q, &call.values.q)
        self.bind(run, K, &call.values.k)
        self.bind(run, V, &call.values.v)
        self.bind(run, DECAY, &call.values.decay)
        self.bind(run, BETA, &call.values.beta)
        self.bind(run, FIRST, &call.values.first)
        self.bind(run, OUTPUT, &call.values.o)
        self.bind(run, LAST, &call.values.last)
        self.bind(run, TRAIL, &call.trail)
        deal_columns(&call, threads)
        cdef Status status = run_pass(self.kernels, &rp_linear(self.kernels).attention, &call,
                                      threads, run.watch if is_long else NULL)
        return FINISHED if status == DONE else STOPPED if status == INTERRUPTED else SHORT_OF_MEMORY
