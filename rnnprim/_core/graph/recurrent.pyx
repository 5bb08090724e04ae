"""The step that hands work to a recurrent network."""

from libc.string cimport memset

from rnnprim._core.base.kernels cimport rp_round_up
from rnnprim._core.base.team cimport DONE, INTERRUPTED, Status
from rnnprim._core.graph.steps cimport (
    FINISHED, SHORT_OF_MEMORY, STOPPED, NativeStep, Outcome, Run, rp_place_of,
)
from rnnprim._core.rnn.forward cimport forward, scratch_for
from rnnprim._core.rnn.network cimport Network
from rnnprim._core.rnn.scan cimport ForwardCall
from rnnprim._core.rnn.schedule cimport work_of
from rnnprim._core.rnn.sequence cimport Sequence, sort_rows


cdef enum:  # the places of a recurrent layer
    X, Y, FIRST_H, LAST_H, FIRST_C, LAST_C, LENGTHS


cdef inline Py_ssize_t table_bytes(Py_ssize_t rows) noexcept nogil:
    """For what `sort_rows` makes of the lengths."""
    return rp_round_up((3 * rows + 1) * sizeof(Py_ssize_t), 64)


cdef class Recurrent(NativeStep):
    """A network's call. The walk's axes are steps (or layers), rows and channels.

    Its numbers are the channels of each place, and 0 for one that is absent.
    """

    cdef Network network
    cdef ForwardCall call

    def __cinit__(self, target, form, table, Network network not None):
        self.network = network

    cdef void resize(self) noexcept nogil:
        """The scratch is for one thread. More threads borrow their own."""
        cdef ForwardCall* call = &self.call
        memset(call, 0, sizeof(ForwardCall))
        call.stack = &self.network.stack
        call.batch.steps, call.batch.rows = self.walk.shape[0], self.walk.shape[1]
        call.y.view.data = <char*>call if self.numbers[<int>Y] else NULL  # only compared with NULL
        call.scratch_size = scratch_for(call)
        self.scratch = table_bytes(call.batch.rows) + call.scratch_size
        self.work = work_of(call.stack, &call.batch)

    cdef void bind(self, const Run* run, Py_ssize_t place, Sequence* sequence) noexcept nogil:
        if self.numbers[place]:
            sequence.view = self.view(run, place)
            sequence.view.columns = self.numbers[place]
            sequence.step_stride = rp_place_of(&self.walk, place).strides[0]

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef ForwardCall call = self.call
        self.bind(run, X, &call.x)
        self.bind(run, Y, &call.y)
        self.bind(run, FIRST_H, &call.first_h)
        self.bind(run, LAST_H, &call.last_h)
        self.bind(run, FIRST_C, &call.first_c)
        self.bind(run, LAST_C, &call.last_c)
        if self.numbers[<int>LENGTHS]:
            sort_rows(&call.batch, <Py_ssize_t*>self.view(run, LENGTHS).data,
                      <Py_ssize_t*>run.scratch)
        call.scratch = run.scratch + table_bytes(call.batch.rows)
        call.serial, call.watch = run.serial, run.watch
        cdef Status status = forward(&call)
        return FINISHED if status == DONE else STOPPED if status == INTERRUPTED else SHORT_OF_MEMORY
