"""One time step of a stack of cells in f32, forward and backward, on PyTorch's unpacked weights.

Packing would take longer than the step. Backward leaves the gates' gradients in a ledger, so that
those of the weights come from one large product for many steps.
"""

import numpy as np
import torch

cimport numpy as cnp
from libc.string cimport memset

from rnnprim._core.base.arrays cimport borrowed_floats, new_array
from rnnprim._core.base.kernels cimport (
    RP_F32, rows_at, rp_activations, rp_block, rp_cell, rp_kernels, rp_offset, rp_round_up, rp_rows,
    rp_stage, rp_step, rp_transposed, rp_view, rp_view_of,
)
from rnnprim._core.base.memory cimport Arena, Block, arena_at, new_block, row_stride, take_rows
from rnnprim._core.base.targets cimport Target
from rnnprim._core.base.team cimport Status, check, parallel_for
from rnnprim._core.product.product cimport multiply_floats
from rnnprim._core.pytorch.tensors cimport Strided, read_tensor
from rnnprim._core.rnn.layer cimport cell_named, read_activations

cnp.import_array()

# The two products of a level, in the order of their weights.
cdef enum Side:
    INPUT_SIDE, RECURRENT_SIDE

cdef enum:
    # A fuller ledger adds to the weights' gradients less often; an emptier one stays in cache.
    LEDGER_ROWS = 256

cdef cnp.dtype F32 = np.dtype(np.float32)
cdef object from_numpy = torch.from_numpy
cdef float ZERO = 0, ONE = 1


cdef struct StageTask:
    rp_stage function
    rp_step step


cdef void run_stage(void* context, Py_ssize_t index, int worker) noexcept nogil:
    """A task, so that it runs in the kernels' floating-point mode."""
    cdef const StageTask* stage = <StageTask*>context
    stage.function(&stage.step, 0, stage.step.gate_stride)


cdef rp_view repeated(float* value, Py_ssize_t rows, Py_ssize_t columns) noexcept:
    cdef rp_view view = rp_view_of(rows_at(value, 0), rows, columns)
    view.column_stride = 0
    return view


cdef rp_view rows_of(tensor, Py_ssize_t levels, Py_ssize_t level, Py_ssize_t rows,
                     Py_ssize_t columns) except *:
    """(rows, columns) of a tensor with those axes, after one of `levels` unless that is 0.

    Axes of size 1 may be added or left out, but for the last. None is zero.
    """
    cdef rp_view view = repeated(&ZERO, rows, columns)
    cdef Strided values
    if tensor is None:
        return view
    if not read_tensor(tensor, &values) or values.type != RP_F32:
        raise ValueError("a tensor is not a dense one of float32 on the CPU")
    cdef int last = values.ndim - 1, first = 1 if levels else 0, axis
    cdef Py_ssize_t count = 1
    for axis in range(first, last):
        if values.shape[axis] != 1:
            count, view.row_stride = values.shape[axis] if count == 1 else -1, values.strides[axis]
    if (count != rows or values.shape[last] != columns
            or first and (last == 0 or values.shape[0] != levels)):
        raise ValueError(f"a tensor has shape {tuple(tensor.shape)}; expected {rows} by {columns}")
    view.data = values.data + (level * values.strides[0] if first else 0)
    view.column_stride = values.strides[last]
    return view


cdef cnp.ndarray new_like(const Strided* like, Py_ssize_t columns):
    cdef Strided own = like[0]
    own.shape[own.ndim - 1] = columns
    return new_array(own.ndim, own.shape, F32)


cdef inline rp_view dense(cnp.ndarray array, Py_ssize_t level, Py_ssize_t rows) noexcept:
    cdef Py_ssize_t columns = array.shape[array.ndim - 1]
    return rp_view_of(rows_at(<float*>array.data + level * rows * columns, columns), rows, columns)


cdef int multiply(const rp_kernels* kernels, rp_view c, rp_view a, rp_view b, bint add) except -1:
    cdef Status status
    with nogil:
        status = multiply_floats(kernels, &a, &b, &c, add)
    return check(status)


cdef inline void put(const rp_kernels* kernels, rp_view to, rp_view source, bint add) noexcept:
    if add:
        kernels.accumulate(&to, &source)
    else:
        kernels.convert(&to, &source)


cdef class InPlaceStepper:
    """A stack's cell and sizes. `order` gives the place in the weights of each of the cell's gates.

    Each level has the weights (input, recurrent), and then two biases if it is `biased`. A cell's
    state has no axis of levels, and a cell gives no y.
    """

    cdef readonly Target target
    cdef const rp_kernels* kernels
    cdef const rp_cell* cell
    cdef rp_activations activations
    cdef tuple order
    cdef Py_ssize_t inputs, hidden, levels, stacked, count, gate_stride, gates
    # A row of `saved` has the cell's saved gates, then the level's h and its x from these columns.
    cdef Py_ssize_t h_column, x_column, saved_width

    def __cinit__(self, Target target not None, options, tuple order not None):
        self.target, self.kernels, self.order = target, target.kernels, order
        self.cell = cell_named(self.kernels, options.settings.cell)
        read_activations(options.settings.activations, options.settings.is_standard,
                         &self.activations)
        self.inputs, self.hidden, self.levels = options.inputs, options.hidden, options.levels
        self.stacked, self.count = 0 if options.is_cell else self.levels, 4 if options.biased else 2
        self.gate_stride = rp_round_up(self.hidden, self.kernels.granule)
        self.gates = self.cell.gates * self.hidden
        self.h_column = self.cell.saved_gates * self.gate_stride
        self.x_column = self.h_column + self.gate_stride
        self.saved_width = row_stride(self.x_column + max(self.inputs, self.hidden))

    cdef Py_ssize_t width_of(self, Py_ssize_t level, Side side) noexcept:
        """Of the level's x or h."""
        return self.inputs if level == 0 and side == INPUT_SIDE else self.hidden

    cdef rp_view operand(self, rp_rows saved, Py_ssize_t rows, Py_ssize_t level,
                         Side side) noexcept:
        cdef Py_ssize_t column = self.x_column if side == INPUT_SIDE else self.h_column
        return rp_view_of(rp_offset(saved, 0, column), rows, self.width_of(level, side))

    cdef rp_view matrix(self, weights, Py_ssize_t level, Side side) except *:
        weight = weights[level * self.count + <int>side]
        if weight is None:
            raise ValueError("a weight is None")
        return rows_of(weight, 0, 0, self.gates, self.width_of(level, side))

    cdef void move_gates(self, rp_rows padded, rp_view theirs, bint inwards, bint add) noexcept:
        """Between the stages' layout of a row of gates, and that of the weights."""
        cdef rp_view own, other
        cdef Py_ssize_t gate, place
        for gate in range(self.cell.gates):
            place = self.order[gate]
            own = rp_view_of(rp_offset(padded, 0, gate * self.gate_stride), theirs.rows,
                             self.hidden)
            other = rp_block(&theirs, 0, place * self.hidden, theirs.rows, self.hidden)
            put(self.kernels, own if inwards else other, other if inwards else own, add)

    cdef Block prepare(self, StageTask* stage, Py_ssize_t rows, rp_rows* spare):
        """Gives the memory of the stage's rows, and of spare ones as wide as the gates."""
        cdef Py_ssize_t width = self.cell.gates * self.gate_stride
        cdef Block block = new_block(
            4.0 * rows * (3 * row_stride(width) + 2 * row_stride(self.hidden)), True
        )
        cdef Arena arena = arena_at(block.data)
        cdef rp_step* step = &stage.step
        memset(step, 0, sizeof(rp_step))
        step.rows, step.gate_stride = rows, self.gate_stride
        step.activations = &self.activations
        step.z, step.zh = take_rows(&arena, rows, width), take_rows(&arena, rows, width)
        step.c, step.dh = take_rows(&arena, rows, self.hidden), take_rows(&arena, rows, self.hidden)
        spare[0] = take_rows(&arena, rows, width)
        return block

    cdef Py_ssize_t read_shapes(self, x, Strided* input, Strided* state) except -1:
        """Fills in the shapes of x and of a part of the state, and gives the count of rows."""
        if not read_tensor(x, input) or len(self.order) != self.cell.gates:
            raise ValueError("x is not a dense tensor on the CPU")
        cdef bint batched = input.ndim == (3 if self.stacked else 2)
        cdef Py_ssize_t rows = input.shape[0] * (input.shape[1] if self.stacked else 1)
        state.ndim, state.shape[0] = 2 if self.stacked else 1, self.levels
        if batched:
            state.ndim += 1
            state.shape[state.ndim - 2] = rows
        return rows if batched else 1

    def forward(self, x, h, c, weights):
        """Gives the results (y, h, c), less those that this stack has not, and what it saved."""
        cdef Strided input, state
        cdef Py_ssize_t rows = self.read_shapes(x, &input, &state), level, hidden = self.hidden
        for part in h, c:
            if part is not None and (not isinstance(part, torch.Tensor) or part.ndim != state.ndim):
                raise ValueError("the state does not have the axes that x implies")
        if len(weights) != self.levels * self.count:
            raise ValueError("the weights are not those of this stack")
        cdef cnp.npy_intp[3] shape = [self.levels, rows, self.saved_width]
        cdef cnp.ndarray saved = borrowed_floats(3, shape), new_h = new_like(&state, hidden)
        cdef cnp.ndarray new_c = new_like(&state, hidden) if self.cell.has_c else None
        cdef cnp.ndarray y = new_like(&input, hidden) if self.stacked else None
        cdef StageTask stage
        cdef rp_step* step = &stage.step
        cdef rp_rows spare
        _alive = self.prepare(&stage, rows, &spare)
        stage.function, step.out, step.dh.data = self.cell.forward[0], step.dh, NULL
        cdef rp_view below = rows_of(x, 0, 0, rows, self.inputs), sums, matrix, operand, bias
        cdef rp_view own_c = rp_view_of(step.c, rows, hidden)
        cdef Side side
        for level in range(self.levels):
            step.saved = rows_at(<float*>dense(saved, level, rows).data, self.saved_width)
            step.h = rp_offset(step.saved, 0, self.h_column)
            for side in INPUT_SIDE, RECURRENT_SIDE:
                operand = self.operand(step.saved, rows, level, side)
                if side == INPUT_SIDE:
                    put(self.kernels, operand, below, False)
                else:
                    put(self.kernels, operand, rows_of(h, self.stacked, level, rows, hidden), False)
                matrix = self.matrix(weights, level, side)
                sums = rp_view_of(spare, rows, self.gates)
                if rows == 1:  # as a single column, whose sums need no transposing of the weights
                    multiply(self.kernels, rp_transposed(&sums), matrix, rp_transposed(&operand),
                             False)
                else:
                    multiply(self.kernels, sums, operand, rp_transposed(&matrix), False)
                if self.count == 4:
                    bias = rows_of(weights[4 * level + 2 + <int>side], 0, 0, 1, self.gates)
                    bias.rows, bias.row_stride = rows, 0
                    put(self.kernels, sums, bias, True)
                if side == RECURRENT_SIDE and self.cell.keeps_zh:
                    self.move_gates(step.zh, sums, True, False)
                else:
                    self.move_gates(step.z, sums, True, side == RECURRENT_SIDE)
            if self.cell.has_c:
                put(self.kernels, own_c, rows_of(c, self.stacked, level, rows, hidden), False)
            parallel_for(run_stage, &stage, 1, 1)
            if self.cell.has_c:
                put(self.kernels, dense(new_c, level, rows), own_c, False)
            below = dense(new_h, level, rows)
            put(self.kernels, below, rp_view_of(step.out, rows, hidden), False)
        if self.stacked:
            put(self.kernels, dense(y, 0, rows), below, False)
        return tuple([from_numpy(part) for part in (y, new_h, new_c) if part is not None]), saved

    def backward(self, saved, x, weights, dy, dh, dc, bint gives_dx, bint gives_dh,
                 GradientLedger ledger):
        """Gives the gradients of x, h and c. None is zero, in the arguments, or is not wanted."""
        cdef Strided input, state
        cdef Py_ssize_t rows = self.read_shapes(x, &input, &state), level, hidden = self.hidden
        cdef cnp.ndarray dx = new_like(&input, self.inputs) if gives_dx else None
        cdef cnp.ndarray old_dh = new_like(&state, hidden) if gives_dh else None
        cdef cnp.ndarray old_dc = new_like(&state, hidden) if self.cell.has_c else None
        cdef StageTask stage
        cdef rp_step* step = &stage.step
        cdef rp_rows spare
        _alive = self.prepare(&stage, rows, &spare)
        stage.function = self.cell.backward[0]
        cdef rp_view own_dh = rp_view_of(step.dh, rows, hidden), kept, gates
        cdef rp_view own_dc = rp_view_of(step.c, rows, hidden)
        cdef Side side
        if ledger is not None:
            ledger.make_room(self, rows)
        put(self.kernels, own_dh, rows_of(dy, 0, 0, rows, hidden), False)
        for level in reversed(range(self.levels)):
            kept = rows_of(saved, self.levels, level, rows, self.saved_width)
            if kept.column_stride != 4:
                raise ValueError("the saved gates have another layout than they were given")
            step.saved = rows_at(<float*>kept.data, kept.row_stride // 4)
            step.h = rp_offset(step.saved, 0, self.h_column)
            if dh is not None:
                put(self.kernels, own_dh, rows_of(dh, self.stacked, level, rows, hidden), True)
            if self.cell.has_c:
                put(self.kernels, own_dc, rows_of(dc, self.stacked, level, rows, hidden), False)
            parallel_for(run_stage, &stage, 1, 1)
            if self.cell.has_c:
                put(self.kernels, dense(old_dc, level, rows), own_dc, False)
            for side in RECURRENT_SIDE, INPUT_SIDE:  # the gradient of x takes the place of dh
                if side == RECURRENT_SIDE or self.cell.keeps_zh:
                    gates = rp_view_of(spare, rows, self.gates)
                    if ledger is not None:
                        gates = ledger.gates_at(level, side, ledger.rows, rows)
                    is_apart = side == RECURRENT_SIDE and self.cell.keeps_zh
                    self.move_gates(step.zh if is_apart else step.z, gates, False, False)
                if ledger is not None:
                    put(self.kernels, ledger.operands_at(level, side, ledger.rows, rows),
                        self.operand(step.saved, rows, level, side), False)
                if side == RECURRENT_SIDE and gives_dh:
                    kept = dense(old_dh, level, rows)
                    multiply(self.kernels, kept, gates, self.matrix(weights, level, side), False)
                    if self.cell.reads_h:
                        put(self.kernels, kept, own_dh, True)
                elif side == INPUT_SIDE and (level or gives_dx):
                    multiply(self.kernels, own_dh if level else dense(dx, 0, rows), gates,
                             self.matrix(weights, level, side), False)
        if ledger is not None:
            ledger.rows += rows
        return [None if part is None else from_numpy(part) for part in (dx, old_dh, old_dc)]


cdef class GradientLedger:
    """The x, h and gate gradients of many steps of one stack, and the weights' gradients so far."""

    cdef InPlaceStepper stack
    cdef Block block
    cdef Py_ssize_t rows, capacity, stride
    cdef list sums

    cdef rp_rows row_at(self, Py_ssize_t level, Py_ssize_t row) noexcept:
        return rp_offset(rows_at(<float*>self.block.data, self.stride),
                         level * self.capacity + row, 0)

    cdef rp_view operands_at(self, Py_ssize_t level, Side side, Py_ssize_t row,
                             Py_ssize_t rows) noexcept:
        cdef Py_ssize_t column = 0 if side == RECURRENT_SIDE else row_stride(self.stack.hidden)
        return rp_view_of(rp_offset(self.row_at(level, row), 0, column), rows,
                          self.stack.width_of(level, side))

    cdef rp_view gates_at(self, Py_ssize_t level, Side side, Py_ssize_t row,
                          Py_ssize_t rows) noexcept:
        """The two sides share these, unless the cell keeps its recurrent product apart."""
        cdef Py_ssize_t back = row_stride(self.stack.gates)
        if side == RECURRENT_SIDE and self.stack.cell.keeps_zh:
            back *= 2
        return rp_view_of(rp_offset(self.row_at(level, row), 0, self.stride - back), rows,
                          self.stack.gates)

    cdef int make_room(self, InPlaceStepper stack, Py_ssize_t rows) except -1:
        if self.stack is not None and stack is not self.stack:
            raise ValueError("this ledger is another stack's")
        if self.rows + rows > self.capacity:
            self.add_up()
        if rows > self.capacity:
            self.stride = row_stride(
                row_stride(stack.hidden) + row_stride(max(stack.inputs, stack.hidden))
                + (2 if stack.cell.keeps_zh else 1) * row_stride(stack.gates)
            )
            rows = max(rows, <Py_ssize_t>LEDGER_ROWS)
            self.block = new_block(4.0 * stack.levels * rows * self.stride, True)
            self.stack, self.capacity = stack, rows
        return 0

    cdef int add_up(self) except -1:
        """Adds dzᵀ · x and dzᵀ · h to the matrices' gradients, and dz's rows to the biases'."""
        if self.rows == 0:
            return 0
        cdef InPlaceStepper stack = self.stack
        cdef bint adds = self.sums is not None
        cdef Py_ssize_t level, index
        cdef Side side
        cdef rp_view gates
        cdef cnp.npy_intp[2] shape
        self.sums = self.sums or []
        for level in range(stack.levels):
            for index in range(stack.count):
                side = INPUT_SIDE if index % 2 == 0 else RECURRENT_SIDE
                if not adds:
                    shape[0], shape[1] = stack.gates, stack.width_of(level, side)
                    self.sums.append(borrowed_floats(2 if index < 2 else 1, shape))
                gates = self.gates_at(level, side, 0, self.rows)
                sums = self.sums[level * stack.count + index]
                if index < 2:
                    multiply(stack.kernels, dense(sums, 0, stack.gates), rp_transposed(&gates),
                             self.operands_at(level, side, 0, self.rows), adds)
                else:
                    multiply(stack.kernels, dense(sums, 0, 1), repeated(&ONE, 1, self.rows), gates,
                             adds)
        self.rows = 0
        return 0

    def close(self):
        """Gives the gradient of each weight, once."""
        self.add_up()
        sums, self.sums = self.sums, None
        return [from_numpy(each) for each in sums]
