"""Packs PyTorch's weights for the core, and lays out their gradients as PyTorch does.

A training step does all of this once, and finds the caches full of its own products. There each
line of Python and each method of NumPy takes microseconds, so this makes its views itself.

`options` are a call's `CallOptions`. A *layer* is one direction of one level.
"""

cimport numpy as cnp
from libc.string cimport memcpy, memmove

from rnnprim._core.base.arrays cimport new_array, plain_format
from rnnprim._core.base.kernels cimport rows_at, rp_cell, rp_kernels, rp_view, rp_view_of
from rnnprim._core.base.targets cimport Target
from rnnprim._core.pytorch.tensors cimport Strided, array_over, in_memory, read_tensor
from rnnprim._core.rnn.layer cimport cell_named

from rnnprim._core.product.matrix import Matrix

cnp.import_array()

cdef cnp.dtype F32 = cnp.dtype("float32")
cdef tuple ONE_GATE = (0,)


cdef object read_gate(weight, int axes, Py_ssize_t gates, Strided* gate):
    """Describes the first of a weight's gates. Gives the tensor that owns the memory."""
    if not read_tensor(weight, gate):
        weight = in_memory(weight)
        if not read_tensor(weight, gate):
            raise ValueError("a weight is no longer a dense tensor of floats on the CPU")
    if gate.ndim != axes or gate.shape[0] % gates:
        raise ValueError(f"a weight has shape {tuple(weight.shape)}; expected {axes} axes, "
                         f"with {gates} gates along the first")
    gate.shape[0] //= gates
    return weight


cdef list gates_of(weight, tuple order, bint transposed):
    """A view of each gate in the core's order: (units, inputs), or that transposed."""
    cdef Strided gate
    owner = read_gate(weight, 2, len(order), &gate)
    cdef char* first = gate.data
    cdef Py_ssize_t place, spacing = gate.shape[0] * gate.strides[0]
    cdef list views = []
    if transposed:
        gate.shape[0], gate.shape[1] = gate.shape[1], gate.shape[0]
        gate.strides[0], gate.strides[1] = gate.strides[1], gate.strides[0]
    for place in order:
        gate.data = first + place * spacing
        views.append(array_over(&gate, owner))
    return views


def pack_matrices(options, Target target not None, str precision not None, layer, *,
                  bint for_backward=False, bint with_input=True, bint transient=True):
    """The core's input, recurrent, late and projection matrices, from one layer's weights."""
    cdef tuple order = options.order
    cdef const rp_cell* cell = cell_named(target.kernels, options.settings.cell)
    cdef Py_ssize_t early = cell.gates - cell.late_gates
    cdef list recurrent = gates_of(layer[1], order, not for_backward)
    cdef list matrices = []
    projection = layer[len(layer) - 1]
    for gates in (
        gates_of(layer[0], order, not for_backward) if with_input else None,
        recurrent[:early],
        recurrent[early:],
        gates_of(projection, ONE_GATE, not for_backward) if options.projected else None,
    ):
        matrices.append(
            Matrix(target, precision, gates, stacked=for_backward, transient=transient)
            if gates else None
        )
    return tuple(matrices)


cdef rp_view gate_of_bias(const Strided* first, Py_ssize_t place) noexcept:
    cdef rp_view view = rp_view_of(rows_at(NULL, 0), 1, first.shape[0])
    view.data = first.data + place * first.shape[0] * first.strides[0]
    view.column_stride, view.format = first.strides[0], plain_format(first.type)
    return view


def joined_bias(options, Target target not None, layer):
    """The sum of a layer's two biases, except that those of a GRU's candidate may stay apart."""
    if not options.biased:
        return None
    cdef const rp_kernels* kernels = target.kernels
    cdef const rp_cell* cell = cell_named(kernels, options.settings.cell)
    cdef tuple order = options.order
    cdef Strided input, recurrent
    _owners = (read_gate(layer[2], 1, cell.gates, &input),
               read_gate(layer[3], 1, cell.gates, &recurrent))
    cdef Py_ssize_t gate, units = input.shape[0]
    if recurrent.shape[0] != units:
        raise ValueError("the two biases differ in length")
    cdef cnp.npy_intp[2] shape = [cell.gates + 1 if cell.keeps_zh else cell.gates, units]
    cdef cnp.ndarray bias = new_array(2, shape, F32)
    cdef rp_view row, part
    for gate in range(cell.gates):
        row = rp_view_of(rows_at(<float*>bias.data + gate * units, units), 1, units)
        part = gate_of_bias(&input, order[gate])
        kernels.convert(&row, &part)
        part = gate_of_bias(&recurrent, order[gate])
        if cell.keeps_zh and gate == cell.gates - 1:
            row.data += row.row_stride
            kernels.convert(&row, &part)
        else:
            kernels.accumulate(&row, &part)
    return bias


cdef void swap(float* a, float* b, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(count):
        a[k], b[k] = b[k], a[k]


cdef cnp.ndarray matrix_gradient(cnp.ndarray sums, tuple order):
    """PyTorch's (gates * units, inputs), made in place of sums that are laid out by unit.

    Those are (inputs, gates, units), or (inputs, units), and padded. `order` only swaps gates.
    """
    cdef Py_ssize_t inputs = sums.shape[0], units = sums.shape[sums.ndim - 1], gate, unit, place
    cdef float* dense = <float*>sums.data
    cdef float* row = dense
    cdef char* padded
    for gate in range(len(order)):
        for unit in range(units):
            padded = sums.data + gate * sums.strides[1] + unit * sums.strides[sums.ndim - 1]
            if padded != <char*>row:
                memmove(row, padded, inputs * sizeof(float))
            row += inputs
    for gate, place in enumerate(order):
        if place > gate:
            swap(dense + gate * units * inputs, dense + place * units * inputs, units * inputs)
    cdef cnp.npy_intp[2] shape = [len(order) * units, inputs]
    cdef cnp.ndarray gradient = cnp.PyArray_SimpleNewFromData(2, shape, cnp.NPY_FLOAT32, dense)
    cnp.set_array_base(gradient, sums)
    return gradient


cdef cnp.ndarray bias_gradient(cnp.ndarray sums, tuple order, Py_ssize_t last_row):
    """From the core's (rows, units). The last gate takes `last_row`."""
    cdef Py_ssize_t gate, place, row, units = sums.shape[1]
    cdef cnp.npy_intp count = len(order) * units
    cdef cnp.ndarray gradient = new_array(1, &count, F32)
    for gate, place in enumerate(order):
        row = last_row if gate == len(order) - 1 else gate
        memcpy(<float*>gradient.data + place * units, sums.data + row * sums.strides[0],
               units * sizeof(float))
    return gradient


def weight_gradients(options, list totals not None):
    """The gradient of each weight. It uses up the `totals` of a backward pass `by_unit`."""
    cdef tuple order = options.order
    cdef list gradients = []
    cdef cnp.ndarray bias
    for sums in totals:
        gradients.append(matrix_gradient(sums["weights_layer"], order))
        gradients.append(matrix_gradient(sums["weights_iter"], order))
        if options.biased:
            bias = sums["bias"]
            gradients.append(bias_gradient(bias, order, len(order) - 1))
            gradients.append(bias_gradient(bias, order, bias.shape[0] - 1))
        if options.projected:
            gradients.append(matrix_gradient(sums["weights_projection"], ONE_GATE))
    return gradients
