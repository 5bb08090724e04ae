"""A network with a running state, fed a frame or a chunk at a time."""

import numpy as np

from rnnprim._core.base.arrays cimport as_array
from rnnprim._core.base.claims cimport claim_stream, release
from rnnprim._core.base.memory cimport new_block, row_stride
from rnnprim._core.base.team cimport DONE, Watch, check, start_watch
from rnnprim._core.rnn.arguments cimport (
    BATCH, NO_AXES, TIME, Shape, deliver, prepare_output, read_attention, read_lengths, read_resets,
    read_rows, read_sequence, read_state, shape_of,
)
from rnnprim._core.rnn.forward cimport (
    forward, forward_frame, forward_on, is_brief, prepare_frame, scratch_for, threads_for_call,
)
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.schedule cimport GROUP_ROWS
from rnnprim._core.rnn.sequence cimport Sequence

cnp.import_array()


cdef inline void swap_states(ForwardCall* call) noexcept nogil:
    call.first_h, call.last_h = call.last_h, call.first_h
    call.first_c, call.last_c = call.last_c, call.first_c


cdef Status advance(ForwardCall* call) noexcept nogil:
    """Runs a stream's call, and makes its last state the first one of the next."""
    cdef int threads = threads_for_call(call)
    if call.frame and call.batch.steps == 1 and threads == 1:
        forward_frame(<RnnScan*>call.frame)
        return DONE
    cdef Status status = forward_on(call, threads)
    if status == DONE:
        swap_states(call)
    return status


cdef Status advance_rows(ForwardCall* call, const Py_ssize_t* rows) noexcept nogil:
    """Runs a copy of a stream's call, whose batch is these of its rows, in the engine's order."""
    call.first_h.index = call.first_c.index = call.last_h.index = call.last_c.index = rows
    if call.watch == NULL:  # nothing can stop it half way
        call.last_h, call.last_c = call.first_h, call.first_c
        return forward(call)
    cdef Status status = forward(call)
    if status != DONE:
        return status
    # A call of no steps copies the new states back.
    swap_states(call)
    call.batch.steps, call.batch.lengths, call.serial, call.watch = 0, NULL, True, NULL
    return forward(call)


cdef Py_ssize_t repeated_row(const Py_ssize_t* rows, Py_ssize_t count, char* seen) noexcept nogil:
    """A row that comes twice, or -1. `seen` has a 0 for each row, before and after."""
    cdef Py_ssize_t i, repeated = -1
    for i in range(count):
        if seen[rows[i]]:
            repeated = rows[i]
        seen[rows[i]] = 1
    for i in range(count):
        seen[rows[i]] = 0
    return repeated


cdef tuple padded_state(const Stack* stack, const Shape* shape, Sequence* h, Sequence* c):
    """(h,) or (h, c), of zeros, with rows that the kernels can work on where they are."""
    parts = tuple([
        np.zeros((stack.levels, shape.rows, row_stride(width)), np.float32)[:, :, :width]
        for width in (stack.outputs, stack.hidden)[: 1 + stack.cell.has_c]
    ])
    read_state(stack, parts if stack.cell.has_c else parts[0], "state", shape, stack.outputs, h, c)
    return parts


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

        cdef ForwardCall* call = &self.call
        cdef Shape shape
        shape.axes, shape.steps, shape.rows, shape.total = BATCH, 1, self.batch, 0
        call.stack, call.batch.steps, call.serial = stack, 1, True
        self.current = padded_state(stack, &shape, &call.first_h, &call.first_c)
        self.spare = padded_state(stack, &shape, &call.last_h, &call.last_c)
        self.marks = bytearray(self.batch)
        self.seen = self.marks
        call.batch.rows = min(self.batch, <Py_ssize_t>GROUP_ROWS)  # no choice of rows needs more
        call.scratch_size, call.batch.rows = scratch_for(call), self.batch
        self.scratch = new_block(call.scratch_size, False)
        call.scratch = self.scratch.data
        if prepare_frame(&self.frame, call):
            call.frame = &self.frame

    cdef tuple parts(self):
        """The arrays that hold the state now."""
        is_current = (<cnp.ndarray>self.current[0]).data == self.call.first_h.view.data
        return self.current if is_current else self.spare

    cdef object run(self, object given, cnp.ndarray x, str name, CallAxes axes, cnp.ndarray rows,
                    lengths, attention, reset, out):
        cdef ForwardCall* call = &self.call
        cdef const Stack* stack = call.stack
        cdef Watch watch = start_watch()
        cdef Status status
        cdef Shape shape = shape_of(x, axes)
        cdef ForwardCall own
        cdef const Py_ssize_t* index = NULL
        shape.rows = self.batch if rows is None else rows.shape[0]
        claim_stream(&self.busy)
        try:
            if rows is not None or lengths is not None or reset is not None:
                own = self.call
                call = &own
            read_sequence(stack, x, name, &shape, stack.layers[0].inputs, &call.x)
            tables = read_lengths(lengths, &shape, &call.batch)
            _flags = read_resets(reset, &shape, &call.batch)
            scores = read_attention(stack, attention, &shape, &call.attention)
            if rows is not None:
                twice = repeated_row(<Py_ssize_t*>rows.data, shape.rows, self.seen)
                if twice >= 0:
                    raise ValueError(f"rows has row {twice} twice; expected distinct rows")
                if call.batch.order:
                    rows = rows[np.asarray(tables)[: shape.rows]]
                index = <Py_ssize_t*>rows.data
            inputs = None if out is None else {
                name: given if isinstance(given, cnp.ndarray) else x, "attention": scores
            }
            y = prepare_output(stack, out, x, inputs, &shape, &call.y)
            call.serial, call.watch = False, &watch if shape.steps > 1 else NULL
            if is_brief(call):
                status = advance_rows(call, index) if call == &own else advance(call)
            else:
                with nogil:
                    status = advance_rows(call, index) if call == &own else advance(call)
            check(status)
        finally:
            release(&self.busy)
        return deliver(y, out)

    def step(self, frame, *, rows=None, attention=None, reset=None, out=None):
        """Takes one frame, (batch, channels) or for one row (channels,), and returns its y.

        With `rows`, distinct indices or a mask, the arrays hold only those rows, in that order, and
        the others stand still. `reset` has a boolean for each row, true to start it from zero.
        """
        cdef cnp.ndarray x = as_array(frame, "frame")
        cdef cnp.ndarray picked = None if rows is None else read_rows(rows, self.batch)
        cdef Py_ssize_t count = self.batch if rows is None else picked.shape[0]
        cdef CallAxes axes = NO_AXES if x.ndim == 1 and count == 1 else BATCH
        if axes == BATCH and x.ndim != 2:
            raise ValueError(f"frame has shape {(<object>x).shape}; expected (batch, channels) = "
                             f"{(count, self.call.stack.layers[0].inputs)}")
        return self.run(frame, x, "frame", axes, picked, None, attention, reset, out)

    def __call__(self, chunk, *, rows=None, lengths=None, attention=None, reset=None, out=None):
        """Takes any number of steps, laid out like the network's x, and returns their y.

        `rows` is as for `step`, and the other arguments are as for the network.
        """
        cdef cnp.ndarray x = as_array(chunk, "chunk")
        cdef cnp.ndarray picked = None if rows is None else read_rows(rows, self.batch)
        cdef Py_ssize_t count = self.batch if rows is None else picked.shape[0]
        cdef CallAxes axes = self.network.axes_of(x, "chunk")
        if axes == TIME and count != 1:
            raise ValueError(f"chunk has shape {(<object>x).shape}, with no batch axis; expected "
                             f"one of size {count} (for a single frame, call step)")
        return self.run(chunk, x, "chunk", axes, picked, lengths, attention, reset, out)

    def take(self, rows):
        """A new stream whose row i has the state of rows[i]. Rows may repeat, or be a mask."""
        picked = read_rows(rows, self.batch)
        if not picked.size:
            raise ValueError("rows is empty; expected one row at least")
        cdef Stream taken = Stream(self.network, picked.size)
        claim_stream(&self.busy)
        try:
            for new, old in zip(taken.parts(), self.parts()):
                new[...] = old[:, picked]
        finally:
            release(&self.busy)
        return taken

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
        claim_stream(&self.busy)
        try:
            for part in self.parts():
                part[:, picked] = 0
        finally:
            release(&self.busy)

    @property
    def state(self):
        """A copy of h, or of (h, c), each (layers, batch, width). Assigning copies one in."""
        copies = tuple([part.copy() for part in self.parts()])
        return copies if len(copies) == 2 else copies[0]

    @state.setter
    def state(self, state):
        cdef ForwardCall call = self.call
        cdef Shape shape
        shape.axes, shape.steps, shape.rows, shape.total = BATCH, 1, self.batch, 0
        parts = state if call.stack.cell.has_c and isinstance(state, (tuple, list)) else [state]
        given = [part for part in parts if part is not None]
        if self.batch == 1 and given and as_array(given[0], "state").ndim == 2:
            shape.axes = NO_AXES
        call.first_h.view.data = call.first_c.view.data = NULL
        _alive = read_state(call.stack, state, "state", &shape, call.stack.outputs, &call.first_h,
                            &call.first_c)
        claim_stream(&self.busy)
        # A call of no steps copies its first state, in any type, to its last.
        call.last_h, call.last_c = self.call.last_h, self.call.last_c
        call.batch.steps, call.watch, call.scratch, call.scratch_size = 0, NULL, NULL, 0
        cdef Status status = forward(&call)
        if status == DONE:
            swap_states(&self.call)
        release(&self.busy)
        check(status)

    def __reduce__(self):
        return self.network.stream, (self.batch,), (self.state,)

    def __setstate__(self, saved):
        (self.state,) = saved

    def __repr__(self):
        return f"Stream({self.network!r}, batch={self.batch})"
