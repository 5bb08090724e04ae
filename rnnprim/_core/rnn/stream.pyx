"""A network with a running state, fed a frame or a chunk at a time."""

import numpy as np

from rnnprim._core.base.arrays cimport as_array
from rnnprim._core.base.memory cimport new_block, row_stride
from rnnprim._core.base.team cimport DONE, Watch, check, start_watch
from rnnprim._core.rnn.arguments cimport (
    BATCH, NO_AXES, TIME, Shape, deliver, prepare_output, read_attention, read_sequence, read_state,
    shape_of,
)
from rnnprim._core.rnn.forward cimport (
    forward, forward_frame, forward_on, is_brief, prepare_frame, scratch_for, threads_for_call,
)
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.sequence cimport Sequence

cnp.import_array()


cdef Status advance(Call* call) noexcept nogil:
    """Runs a stream's call, and makes its last state the first one of the next."""
    cdef int threads = threads_for_call(call)
    if call.frame and call.batch.steps == 1 and threads == 1:
        forward_frame(<Scan*>call.frame)
        return DONE
    cdef Status status = forward_on(call, threads)
    if status == DONE:
        call.first_h, call.last_h = call.last_h, call.first_h
        call.first_c, call.last_c = call.last_c, call.first_c
    return status


cdef tuple padded_state(const Stack* stack, const Shape* shape, Sequence* h, Sequence* c):
    """(h,) or (h, c), of zeros, with rows that the kernels can work on where they are."""
    parts = tuple([
        np.zeros((stack.levels, shape.rows, row_stride(width)), np.float32)[:, :, :width]
        for width in (stack.outputs, stack.hidden)[: 1 + stack.cell.has_c]
    ])
    read_state(stack, parts if stack.cell.has_c else parts[0], "state", shape, stack.outputs, h, c)
    return parts


cdef int check_idle(Stream stream) except -1:
    if stream.busy:
        raise RuntimeError("this stream is in use; a stream belongs to one thread at a time")
    return 0


cdef class Stream:
    """A left-to-right network and the state of `batch` rows; made by `RNN.stream`.

    However a sequence is cut into chunks and frames, y has the bits of one call on all of it.
    A stream belongs to one thread at a time.
    """

    def __cinit__(self, Network network not None, batch=1):
        cdef const Stack* stack = &network.stack
        if stack.layers == NULL:
            raise TypeError("this network was never initialized")
        if stack.directions == 2 or stack.reverse:
            raise ValueError(f"a stream needs direction 'left2right'; got {network.direction!r}")
        if stack.state_size != stack.outputs:
            raise ValueError("a stream needs a state_size equal to the network's output size")
        if isinstance(batch, (bool, np.timedelta64)) or not isinstance(batch, (int, np.integer)):
            raise TypeError(f"batch must be an integer; got {batch!r:.80}")
        if not 0 < int(batch) < 2 ** 31:
            raise ValueError(f"batch must be from 1 to {2 ** 31 - 1}; got {batch}")
        self.network, self.batch = network, batch

        cdef Call* call = &self.call
        cdef Shape shape
        shape.axes, shape.steps, shape.rows, shape.total = BATCH, 1, self.batch, 0
        call.stack, call.batch.steps, call.batch.rows, call.serial = stack, 1, self.batch, True
        self.current = padded_state(stack, &shape, &call.first_h, &call.first_c)
        self.spare = padded_state(stack, &shape, &call.last_h, &call.last_c)
        call.scratch_size = scratch_for(call)
        self.scratch = new_block(call.scratch_size, False)
        call.scratch = self.scratch.data
        if prepare_frame(&self.frame, call):
            call.frame = &self.frame

    cdef tuple parts(self):
        """The arrays that hold the state now."""
        is_current = (<cnp.ndarray>self.current[0]).data == self.call.first_h.view.data
        return self.current if is_current else self.spare

    cdef object run(self, object given, cnp.ndarray x, str name, Axes axes, attention, out):
        cdef Call* call = &self.call
        cdef const Stack* stack = call.stack
        cdef Watch watch = start_watch()
        cdef Status status
        cdef Shape shape = shape_of(x, axes)
        shape.rows = self.batch
        check_idle(self)
        self.busy = True
        try:
            read_sequence(stack, x, name, &shape, stack.layers[0].inputs, &call.x)
            scores = read_attention(stack, attention, &shape, &call.attention)
            inputs = None if out is None else {
                name: given if isinstance(given, cnp.ndarray) else x, "attention": scores
            }
            y = prepare_output(stack, out, x, inputs, &shape, &call.y)
            call.batch.steps, call.serial = shape.steps, False
            call.watch = &watch if shape.steps > 1 else NULL
            if is_brief(call):
                status = advance(call)
            else:
                with nogil:
                    status = advance(call)
            check(status)
        finally:
            self.busy = False
        return deliver(y, out)

    def step(self, frame, *, attention=None, out=None):
        """Takes one frame, (batch, channels) or for batch 1 (channels,), and returns its y."""
        cdef cnp.ndarray x = as_array(frame, "frame")
        cdef Axes axes = NO_AXES if x.ndim == 1 and self.batch == 1 else BATCH
        if axes == BATCH and x.ndim != 2:
            raise ValueError(f"frame has shape {(<object>x).shape}; expected (batch, channels) = "
                             f"{(self.batch, self.call.stack.layers[0].inputs)}")
        return self.run(frame, x, "frame", axes, attention, out)

    def __call__(self, chunk, *, attention=None, out=None):
        """Takes any number of steps, laid out like the network's x, and returns their y."""
        cdef cnp.ndarray x = as_array(chunk, "chunk")
        cdef Axes axes = self.network.axes_of(x, "chunk")
        if axes == TIME and self.batch != 1:
            raise ValueError(f"chunk has shape {(<object>x).shape}, with no batch axis; expected "
                             f"one of size {self.batch} (for a single frame, call step)")
        return self.run(chunk, x, "chunk", axes, attention, out)

    def reset(self, rows=None):
        """Zeroes the state of all rows, or of those picked by indices or a boolean mask."""
        picked = slice(None)
        if rows is not None:
            try:
                picked = np.arange(self.batch)[list(rows) if isinstance(rows, tuple) else rows]
            except (IndexError, TypeError, ValueError, OverflowError):
                picked = None
            if picked is None or picked.ndim > 1:  # NumPy takes a bare True for every row
                raise ValueError(f"rows must be indices below {self.batch}, or a mask of that "
                                 f"length; got {rows!r:.80}")
        check_idle(self)
        for part in self.parts():
            part[:, picked] = 0

    @property
    def state(self):
        """A copy of h, or of (h, c), each (layers, batch, width). Assigning copies one in."""
        copies = tuple([part.copy() for part in self.parts()])
        return copies if len(copies) == 2 else copies[0]

    @state.setter
    def state(self, state):
        cdef Call call = self.call
        cdef Shape shape
        shape.axes, shape.steps, shape.rows, shape.total = BATCH, 1, self.batch, 0
        parts = state if call.stack.cell.has_c and isinstance(state, (tuple, list)) else [state]
        given = [part for part in parts if part is not None]
        if self.batch == 1 and given and as_array(given[0], "state").ndim == 2:
            shape.axes = NO_AXES
        call.first_h.view.data = call.first_c.view.data = NULL
        _alive = read_state(call.stack, state, "state", &shape, call.stack.outputs, &call.first_h,
                            &call.first_c)
        check_idle(self)
        # A call of no steps copies its first state, in any type, to its last.
        call.last_h, call.last_c = self.call.last_h, self.call.last_c
        call.batch.steps, call.watch, call.scratch, call.scratch_size = 0, NULL, NULL, 0
        check(forward(&call))
        self.call.first_h, self.call.last_h = self.call.last_h, self.call.first_h
        self.call.first_c, self.call.last_c = self.call.last_c, self.call.first_c

    def __reduce__(self):
        return Stream, (self.network, self.batch), (self.state,)

    def __setstate__(self, saved):
        (self.state,) = saved

    def __repr__(self):
        return f"Stream({self.network!r}, batch={self.batch})"
