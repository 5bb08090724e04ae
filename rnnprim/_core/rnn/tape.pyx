"""What forward records for training, and the walk back down through the layers."""

import numpy as np

cimport numpy as cnp
from libc.string cimport memset

from rnnprim._core.base.arrays cimport borrowed_floats
from rnnprim._core.base.kernels cimport rows_at, rp_matrix, rp_offset, rp_round_up
from rnnprim._core.base.memory cimport Arena, arena_at, new_block, take
from rnnprim._core.base.team cimport Status, Watch, check, start_watch
from rnnprim._core.rnn.arguments cimport (
    new_sequence, new_state, output_width, read_sequence, read_state,
)
from rnnprim._core.rnn.backward cimport Pass, WeightGradients, backward
from rnnprim._core.rnn.forward cimport input_above
from rnnprim._core.rnn.layer cimport Layer, read_matrices
from rnnprim._core.rnn.schedule cimport threads_of
from rnnprim._core.rnn.sequence cimport (
    LOAD, STORE, Sequence, Span, channels, move, move_state, packed_sequence, rows_before, span_of,
    zero_padding,
)

cnp.import_array()

cdef cnp.dtype F32 = np.dtype(np.float32)


cdef rp_rows take_dense(Arena* arena, Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    return rows_at(<float*>take(arena, rows, width * sizeof(float)), width)


cdef double lay_out(Recording r, bint keeps_x, char* base) noexcept:
    cdef const Stack* stack = r.stack
    cdef Arena arena = arena_at(base)
    cdef Py_ssize_t rows = rows_before(&r.batch, r.batch.steps)
    cdef Py_ssize_t scans = stack.levels * stack.directions
    cdef Py_ssize_t saved = stack.cell.saved_gates * stack.layers[0].gate_stride
    r.x = take_dense(&arena, rows, stack.layers[0].inputs) if keeps_x else rows_at(NULL, 0)
    r.attention = take_dense(&arena, rows, 1) if stack.cell.attends else rows_at(NULL, 0)
    r.first_h = take_dense(&arena, scans * r.batch.rows, stack.state_size)
    r.record.outputs = take_dense(&arena, stack.levels * rows, stack.directions * stack.outputs)
    r.record.saved = take_dense(&arena, scans * rows, saved)
    return arena.size


cdef Recording start_recording(ForwardCall* call, const Shape* shape, bint keeps_x, object owners):
    """Copies the call's inputs, which the caller may change, and has it record the rest.

    Unless it `keeps_x`, backward must be given x again.
    """
    cdef const Stack* stack = call.stack
    cdef Recording r = Recording.__new__(Recording)
    r.stack, r.batch, r.shape, r.owners = stack, call.batch, shape[0], owners
    cdef double size = lay_out(r, keeps_x, NULL)
    r.block, r.nbytes = new_block(size, True), <Py_ssize_t>size
    lay_out(r, keeps_x, r.block.data)
    call.record = r.record

    cdef Span whole = span_of(0, r.batch.steps if r.batch.rows else 0, 0, r.batch.rows)
    cdef Py_ssize_t index
    with nogil:
        if keeps_x:
            move(LOAD, stack.kernels, &r.batch, &call.x, &whole, r.x)
            call.x = packed_sequence(r.x, stack.layers[0].inputs)
        move(LOAD, stack.kernels, &r.batch, &call.attention, &whole, r.attention)
        for index in range(stack.levels * stack.directions):
            move_state(LOAD, stack.kernels, &r.batch, &call.first_h, index, &whole,
                       rp_offset(r.first_h, index * whole.rows, 0))
    return r


cdef cnp.ndarray new_total(const Pass* p, Py_ssize_t rows, Py_ssize_t gates, Py_ssize_t width,
                           Py_ssize_t units, bint by_unit, rp_rows* to):
    """(rows, gates, units), padded to `width` units. A pass with any step fills it."""
    cdef Py_ssize_t padded = rp_round_up(rows, p.stack.kernels.granule) if by_unit else rows
    cdef cnp.npy_intp count = padded * gates * width
    cdef cnp.ndarray array = borrowed_floats(1, &count)
    if rows_before(p.batch, p.batch.steps) == 0:
        memset(array.data, 0, 4 * count)
    to[0] = rows_at(<float*>array.data, padded if by_unit else gates * width)
    cdef cnp.npy_intp[3] shape = [rows, gates, units], strides = [4 * gates * width, 4 * width, 4]
    if by_unit:
        strides[0], strides[1], strides[2] = 4, 4 * width * padded, 4 * padded
    cdef cnp.ndarray view = cnp.PyArray_New(cnp.ndarray, 3, shape, cnp.NPY_FLOAT32, strides,
                                            array.data, 0, cnp.NPY_ARRAY_WRITEABLE, None)
    cnp.set_array_base(view, array)
    return view


cdef dict start_gradients(Pass* p, bint by_unit):
    """Makes room for the pass's weight gradients, and returns views of them by argument name."""
    cdef const Layer* layer = p.layer
    cdef Py_ssize_t gates = layer.cell.gates, width = layer.gate_stride, units = layer.hidden
    cdef Py_ssize_t bias_rows = gates + 1 if layer.cell.keeps_zh else gates
    cdef WeightGradients* to = &p.gradients
    cdef rp_rows vectors
    totals = {
        "weights_layer": new_total(p, layer.inputs, gates, width, units, by_unit, &to.input),
        "weights_iter": new_total(p, layer.state_size, gates, width, units, by_unit, &to.recurrent),
        "bias": new_total(p, 1, bias_rows, width, units, False, &vectors)[0],
    }
    to.by_unit, to.bias = by_unit, vectors.data
    if layer.peephole:
        peephole = new_total(p, 1, layer.cell.peepholes, width, units, False, &vectors)
        totals["weights_peephole"], to.peephole = peephole[0], vectors.data
    if layer.weights.projection:
        width = layer.weights.projection.columns
        projection = new_total(p, units, 1, width, layer.outputs, by_unit, &to.projection)
        totals["weights_projection"] = projection[:, 0]
    return totals


cdef Sequence gradient_for(const Stack* stack, Sequence both, Py_ssize_t direction,
                           bint summed) noexcept:
    """One direction's part of the gradient of a layer's merged outputs."""
    return channels(both, 0 if summed else direction * stack.outputs, stack.outputs)


cdef bint transposes(const rp_matrix* a, const rp_matrix* b, Py_ssize_t granule) noexcept:
    if a == NULL or b == NULL:
        return a == b
    return rp_round_up(a.depth, granule) == b.columns and rp_round_up(b.depth, granule) == a.columns


cdef int check_transposed(const Pass* p) except -1:
    """The input matrix may be absent where dx is."""
    cdef Py_ssize_t granule = p.stack.kernels.granule
    if not (
        (p.dx.view.data == NULL or transposes(p.transposed.input, p.layer.weights.input, granule))
        and transposes(p.transposed.recurrent, p.layer.weights.recurrent, granule)
        and transposes(p.transposed.late, p.layer.weights.late, granule)
        and transposes(p.transposed.projection, p.layer.weights.projection, granule)
    ):
        raise ValueError("the weights have other shapes than they had in the forward call")
    return 0


cdef class Recording:
    """The activations of one forward call."""

    def backward(self, list transposed not None, dy, dstate, bint gives_dx=True, x=None,
                 bint by_unit=False):
        """Gives (dx, dstate, dattention, totals). dy may be None, for zero.

        `transposed` and `totals` have an item for each direction of each layer: its stacked
        (input, recurrent, late, projection) matrices, and a dict of its weight gradients.
        `by_unit` lays those out in memory as PyTorch does, with the inputs of a unit side by side.
        """
        cdef const Stack* stack = self.stack
        if stack == NULL or len(transposed) != stack.levels * stack.directions:
            raise ValueError("the matrices are not those of this recording")
        cdef Watch watch = start_watch()
        cdef Pass p
        cdef Pass passes[2]
        cdef int threads = threads_of(stack, &self.batch, 2)
        memset(&p, 0, sizeof(p))
        p.stack, p.batch, p.attention, p.watch = stack, &self.batch, self.attention, &watch

        cdef Sequence above = p.dy, below, dx = p.dx, dattention = p.dx
        cdef Sequence input = packed_sequence(self.x, stack.layers[0].inputs)
        if self.x.data == NULL:
            x = read_sequence(stack, x, "x", &self.shape, stack.layers[0].inputs, &input)
        if dy is not None:
            dy = read_sequence(stack, dy, "dy", &self.shape, output_width(stack), &above)
        _alive = read_state(stack, dstate, "dstate", &self.shape, stack.outputs, &p.dlast_h,
                            &p.dlast_c)
        first = new_state(stack, (None, None), &self.shape, stack.state_size, &p.dfirst_h,
                          &p.dfirst_c)
        x_gradient = attention = None
        if gives_dx:
            x_gradient = new_sequence(stack, F32, &self.shape, stack.layers[0].inputs, &dx)
        cdef Py_ssize_t rows = rows_before(p.batch, p.batch.steps)
        cdef float[::1] scores
        if stack.cell.attends:
            attention = new_sequence(stack, F32, &self.shape, 1, &dattention)
            scores = np.zeros(rows + 1, np.float32)
            p.dattention = rows_at(&scores[0], 1)

        cdef Py_ssize_t level, direction, width = stack.directions * stack.outputs
        cdef Block between = new_block(4.0 * min(stack.levels - 1, 2) * rows * width, True)
        cdef rp_rows outputs
        cdef Status status
        totals = [None] * len(transposed)
        for level in reversed(range(stack.levels)):
            below = dx
            if level:
                below = packed_sequence(
                    rows_at(<float*>between.data + (level - 1) % 2 * rows * width, width), width
                )
            outputs = rp_offset(self.record.outputs, level * rows, 0)
            for direction in range(stack.directions):
                p.index = level * stack.directions + direction
                p.layer = &stack.layers[p.index]
                read_matrices(transposed[p.index], &p.transposed)
                p.saved = rp_offset(self.record.saved, p.index * rows, 0)
                p.first_h = rp_offset(self.first_h, p.index * p.batch.rows, 0)
                p.outputs = rp_offset(outputs, 0, direction * stack.outputs)
                p.dy = gradient_for(stack, above, direction, stack.adds_directions and (
                    level == stack.levels - 1 or not stack.separate
                ))
                p.input = input
                if level:
                    p.input = input_above(stack, rp_offset(outputs, -rows, 0), direction)
                own = level > 0 and stack.separate
                p.dx = channels(below, direction * stack.outputs if own else 0, p.layer.inputs)
                p.adds_dx = direction == 1 and not own
                check_transposed(&p)
                totals[p.index] = start_gradients(&p, by_unit)
                passes[direction] = p
            if p.batch.rows:
                with nogil:
                    status = backward(passes, threads)
                check(status)
            above = below

        cdef Span whole = span_of(0, p.batch.steps if rows else 0, 0, p.batch.rows)
        move(STORE, stack.kernels, p.batch, &dattention, &whole, p.dattention)
        zero_padding(stack.kernels, p.batch, &dattention)
        zero_padding(stack.kernels, p.batch, &dx)
        return x_gradient, first, attention, totals
