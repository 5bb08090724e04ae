"""The compiled base of `rnnprim.RNN`, so that a call reaches the engine with no Python between."""

import numpy as np

from libc.string cimport memset

from rnnprim._core.base.arrays cimport as_array
from rnnprim._core.base.kernels cimport RP_DOT_F32, RP_S8, RP_U8, rp_dots
from rnnprim._core.base.memory cimport Arena, arena_at, new_block, take
from rnnprim._core.base.targets cimport Target
from rnnprim._core.base.team cimport Status, Watch, check, start_watch
from rnnprim._core.product.matrix cimport Matrix
from rnnprim._core.rnn.arguments cimport (
    BATCH_TIME, PACKED, TIME, TIME_BATCH, Shape, deliver, new_state, prepare_output, read_attention,
    read_lengths, read_resets, read_sequence, read_state, shape_of,
)
from rnnprim._core.rnn.forward cimport forward, is_brief
from rnnprim._core.rnn.layer cimport Layer, cell_named, read_activations, read_matrices
from rnnprim._core.rnn.leap cimport choose_leaps
from rnnprim._core.rnn.scan cimport ForwardCall
from rnnprim._core.rnn.tape cimport Recording, start_recording
from rnnprim._core.rnn.trace cimport trace_of

cnp.import_array()


cdef int copy_gates(float* to, Py_ssize_t stride, const float[:, :] gates) except -1:
    cdef Py_ssize_t gate, unit
    for gate in range(gates.shape[0]):
        for unit in range(min(stride, gates.shape[1])):
            to[gate * stride + unit] = gates[gate, unit]
    return 0


cdef Layer* take_layers(Arena* arena, const Stack* stack, list layers) except? NULL:
    """The structs, with each one's biases and peepholes padded like the gates."""
    cdef Py_ssize_t index, gates = stack.cell.gates, width = stack.gate_columns // gates
    cdef Layer* structs = <Layer*>take(arena, len(layers), sizeof(Layer))
    cdef Layer* layer
    cdef float* vectors
    for index, (matrices, bias, peephole) in enumerate(layers):
        vectors = <float*>take(arena, (2 * gates + stack.cell.peepholes) * width, sizeof(float))
        if structs == NULL:
            continue
        layer = &structs[index]
        read_matrices(matrices, &layer.weights)
        layer.cell, layer.hidden, layer.gate_stride = stack.cell, stack.hidden, width
        layer.inputs, layer.state_size = layer.weights.input.depth, layer.weights.recurrent.depth
        layer.outputs, layer.bias = stack.outputs, vectors
        choose_leaps(layer, stack.fixed != NULL)
        if bias is not None:
            copy_gates(vectors, width, bias[:gates])
            copy_gates(vectors + (2 * gates - 1) * width, width, bias[gates:])
        if peephole is not None:
            layer.peephole = vectors + 2 * gates * width
            copy_gates(layer.peephole, width, peephole)
        layer.is_plain = (stack.activations.standard and layer.state_size == layer.hidden
                          and layer.weights.recurrent.precision == RP_DOT_F32
                          and peephole is None and layer.weights.projection == NULL)
    return structs


cdef class Network:
    def _set_up(self, settings, list layers not None):
        """`layers` has (matrices, bias, peephole) for each direction of each layer."""
        if self.stack.layers:
            raise TypeError("a network never changes; build a new one")
        cdef Stack* stack = &self.stack
        cdef Matrix input, recurrent, projection, matrix
        input, recurrent, _, projection = layers[0][0]
        stack.kernels = (<Target>input.target).kernels
        stack.cell = cell_named(stack.kernels, settings.cell)
        read_activations(settings.activations, settings.is_standard, &stack.activations)
        if settings.quantization:
            self.fixed.type = RP_U8 if settings.quantization.data == "u8" else RP_S8
            self.fixed.multiplier = settings.quantization.data_multiplier
            self.fixed.shift = settings.quantization.data_shift
            stack.fixed = &self.fixed
        stack.directions = settings.directions
        stack.levels = len(layers) // stack.directions
        stack.reverse = settings.direction == "right2left"
        stack.adds_directions = settings.direction == "sum"
        stack.separate = settings.stacking == "separate"
        stack.hidden, stack.state_size = input.columns, recurrent.rows
        stack.gate_columns = input.packed.columns
        stack.widest = stack.outputs = stack.hidden if projection is None else projection.columns
        self.time_second = settings.batch_first
        self.matrices = [each for layer in layers for each in layer[0] if each is not None]
        for matrix in self.matrices:
            stack.widest = max(stack.widest, matrix.rows)
            stack.weights += <double>matrix.rows * matrix.gates * matrix.columns
            stack.narrows = stack.narrows or rp_dots[<int>matrix.packed.precision].narrows

        cdef Arena arena = arena_at(NULL)
        take_layers(&arena, stack, layers)
        self.block = new_block(arena.size, False)
        memset(self.block.data, 0, <size_t>arena.size)
        arena = arena_at(self.block.data)
        stack.layers = take_layers(&arena, stack, layers)

    cdef CallAxes axes_of(self, cnp.ndarray x, str name) except *:
        if x.ndim == 3:
            return BATCH_TIME if self.time_second else TIME_BATCH
        if x.ndim == 2:
            return TIME
        axes = "batch, steps" if self.time_second else "steps, batch"
        width = self.stack.layers[0].inputs
        raise ValueError(f"{name} has shape {(<object>x).shape}; "
                         f"expected ({axes}, {width}) or, unbatched, (steps, {width})")

    cdef tuple run(self, x, state, lengths, attention, reset, out, bint gives_y, bint trains,
                   bint packed, bint keeps_x=True):
        """Gives (y, state, recording)."""
        cdef const Stack* stack = &self.stack
        if stack.layers == NULL:
            raise TypeError("this network was never initialized")
        cdef Watch watch = start_watch()
        cdef ForwardCall call
        memset(&call, 0, sizeof(call))
        call.stack, call.watch = stack, &watch

        cdef cnp.ndarray input = as_array(x, "x")
        cdef Shape shape
        if packed:
            shape.axes, shape.rows = PACKED, len(lengths)
            shape.steps, shape.total = np.max(lengths, initial=0), np.sum(lengths)
        else:
            shape = shape_of(input, self.axes_of(input, "x"))
        read_sequence(stack, input, "x", &shape, stack.layers[0].inputs, &call.x)
        tables = read_lengths(lengths, &shape, &call.batch)
        if packed and call.batch.order:
            raise ValueError("the lengths of a packed sequence must not increase")
        if stack.state_size != stack.outputs and (shape.steps != 1 or tables is not None):
            raise ValueError(f"x has {shape.steps} steps, or lengths leave some out; a network "
                             "whose state_size differs from its output takes exactly one")
        flags = read_resets(reset, &shape, &call.batch)
        scores = read_attention(stack, attention, &shape, &call.attention)
        parts = read_state(stack, state, "state", &shape, stack.state_size, &call.first_h,
                           &call.first_c)

        cdef cnp.ndarray y = None
        if gives_y:
            inputs = None if out is None else {
                "x": x if isinstance(x, cnp.ndarray) else input,
                "attention": scores, "state h": parts[0], "state c": parts[1],
            }
            y = prepare_output(stack, out, input, inputs, &shape, &call.y)
        final = new_state(stack, parts, &shape, stack.outputs, &call.last_h, &call.last_c)

        cdef Recording recording = (
            start_recording(&call, &shape, keeps_x, (self, tables, flags)) if trains else None
        )
        cdef Status status
        if is_brief(&call):
            status = forward(&call)
        else:
            with nogil:
                status = forward(&call)
        check(status)
        return deliver(y, out), final, recording

    def __call__(self, x, state=None, *, lengths=None, attention=None, reset=None, out=None):
        """Runs whole sequences and returns (y, state).

        x is (steps, batch, channels), (batch, steps, channels) with `batch_first`, or unbatched
        (steps, channels). `state` is h, or (h, c) for an LSTM, each (layers * directions, batch,
        width); it defaults to zero. Past a row's entry in `lengths`, y is 0 and the state stands
        still. `attention`, for the AUGRU cells, is like x with one channel. `reset` has a
        boolean for each step and row, true where a new sequence starts from zero. `out` takes y.
        """
        y, final, _ = self.run(x, state, lengths, attention, reset, out, True, False, False)
        return y, final

    def final_state(self, x, state=None, *, lengths=None, attention=None, reset=None):
        """The state that calling the network would return, without storing y."""
        return self.run(x, state, lengths, attention, reset, None, False, False, False)[1]

    def trace(self, x, state=None, *, lengths=None, attention=None, reset=None):
        """A dict for each layer, with its h, gates and c at every step of a call.

        Each is f32, like x with the axes (directions, width) in place of its channels. Gates are
        taken after their activation. Everything is 0 past a row's length.
        """
        results = self.run(x, state, lengths, attention, reset, None, False, True, False, False)
        return trace_of(results[2])

    def _run(self, x, state=None, *, lengths=None, attention=None, reset=None, out=None,
             bint trains=False, bint packed=False, bint keeps_x=True):
        """Gives (y, state, recording). A `packed` x is (rows, channels), as PyTorch packs it."""
        return self.run(x, state, lengths, attention, reset, out, True, trains, packed, keeps_x)
