"""Checks the arrays of a call and describes them to the engine. Callers keep those alive."""

import numpy as np

from rnnprim._core.base.arrays cimport as_array, check_output, new_array, type_of, view_of
from rnnprim._core.base.kernels cimport RP_BF16, RP_F16, RP_S32, RP_S8, RP_U8, rp_format, rp_type
from rnnprim._core.rnn.sequence cimport sort_rows

cnp.import_array()

cdef cnp.dtype F32 = np.dtype(np.float32)
cdef tuple AXIS_NAMES = ("steps, batch, ", "batch, steps, ", "steps, ", "batch, ", "", "rows, ")


cdef Shape shape_of(cnp.ndarray x, CallAxes axes) noexcept:
    cdef Shape shape
    shape.axes, shape.steps, shape.rows, shape.total = axes, 1, 1, 0
    if axes == TIME_BATCH or axes == TIME or axes == BATCH_TIME:
        shape.steps = x.shape[1 if axes == BATCH_TIME else 0]
    if axes == TIME_BATCH or axes == BATCH or axes == BATCH_TIME:
        shape.rows = x.shape[1 if axes == TIME_BATCH else 0]
    return shape


cdef int sizes_of(const Shape* shape, Py_ssize_t width, cnp.npy_intp* sizes) noexcept:
    """Fills in an array's shape and returns its rank."""
    cdef int rank = 0
    if shape.axes == PACKED:
        sizes[0], rank = shape.total, 1
    if shape.axes == TIME_BATCH or shape.axes == TIME:
        sizes[0], rank = shape.steps, 1
    if shape.axes == TIME_BATCH or shape.axes == BATCH or shape.axes == BATCH_TIME:
        sizes[rank] = shape.rows
        rank += 1
    if shape.axes == BATCH_TIME:
        sizes[1], rank = shape.steps, 2
    sizes[rank] = width
    return rank + 1


cdef tuple expected(const Shape* shape, Py_ssize_t width):
    cdef cnp.npy_intp[3] sizes
    return tuple([sizes[axis] for axis in range(sizes_of(shape, width, sizes))])


cdef bint has_shape(cnp.ndarray array, const Shape* shape, Py_ssize_t width) noexcept:
    cdef cnp.npy_intp[3] sizes
    cdef int axis, rank = sizes_of(shape, width, sizes)
    if array.ndim != rank:
        return False
    for axis in range(rank):
        if array.shape[axis] != sizes[axis]:
            return False
    return True


cdef int describe(cnp.ndarray array, str name, CallAxes axes, const rp_format* fixed,
                  Sequence* sequence) except -1:
    view_of(array, &sequence.view)
    cdef rp_type type = sequence.view.format.type
    if fixed and (type == RP_U8 or type == RP_S8):
        if type != fixed.type:
            wanted = "uint8" if fixed.type == RP_U8 else "int8"
            raise TypeError(f"{name} has dtype {array.dtype}; this network's data is {wanted}")
        sequence.view.format = fixed[0]
    sequence.step_stride = sequence.view.row_stride = sequence.view.rows = sequence.addend = 0
    sequence.packed, sequence.index = axes == PACKED, NULL
    if axes == TIME_BATCH or axes == TIME or axes == BATCH_TIME:
        sequence.step_stride = array.strides[1 if axes == BATCH_TIME else 0]
    if axes != TIME and axes != NO_AXES:
        sequence.view.row_stride = array.strides[1 if axes == TIME_BATCH else 0]
    return 0


cdef cnp.dtype following(cnp.ndarray array, const rp_format* fixed):
    """The dtype of a result that follows this input."""
    cdef int type = -1 if array is None else type_of(array.descr)
    narrow = type == RP_BF16 or type == RP_F16 or (fixed != NULL and type == <int>fixed.type)
    return array.descr if narrow else F32


cdef cnp.ndarray read_sequence(const Stack* stack, object value, str name, const Shape* shape,
                               Py_ssize_t width, Sequence* sequence):
    cdef cnp.ndarray array = as_array(value, name)
    if not has_shape(array, shape, width):
        raise ValueError(f"{name} has shape {(<object>array).shape}; expected "
                         f"({AXIS_NAMES[shape.axes]}channels) = {expected(shape, width)}")
    describe(array, name, shape.axes, stack.fixed, sequence)
    return array


cdef cnp.ndarray read_attention(const Stack* stack, object value, const Shape* shape,
                                Sequence* sequence):
    if value is None:
        if stack.cell.attends:
            raise ValueError(f"attention is missing; an AUGRU needs one of shape "
                             f"({AXIS_NAMES[shape.axes]}1) = {expected(shape, 1)}")
        return None
    if not stack.cell.attends:
        raise ValueError("attention was given, but only the AUGRU cells take one")
    return read_sequence(stack, value, "attention", shape, 1, sequence)


cdef cnp.ndarray new_sequence(const Stack* stack, cnp.dtype dtype, const Shape* shape,
                              Py_ssize_t width, Sequence* sequence):
    cdef cnp.npy_intp[3] sizes
    cdef cnp.ndarray array = new_array(sizes_of(shape, width, sizes), sizes, dtype)
    describe(array, "y", shape.axes, stack.fixed, sequence)
    return array


cdef cnp.ndarray prepare_output(const Stack* stack, object out, cnp.ndarray x, dict inputs,
                                const Shape* shape, Sequence* sequence):
    """The array for y: `out` if the kernels can write its dtype, else a new one for `deliver`."""
    if out is None:
        return new_sequence(stack, following(x, stack.fixed), shape, output_width(stack), sequence)
    check_output(out, "out", expected(shape, output_width(stack)), inputs)
    cdef int type = type_of((<cnp.ndarray>out).descr)
    if type < 0 and out.dtype.kind == "f":
        return new_sequence(stack, F32, shape, output_width(stack), sequence)
    if type < 0 or type == RP_S32 or (not stack.fixed and (type == RP_U8 or type == RP_S8)):
        raise TypeError(f"out has dtype {out.dtype}; expected a floating-point type, or the "
                        "8-bit type of a statically quantized network")
    describe(out, "out", shape.axes, stack.fixed, sequence)
    return out


cdef object deliver(cnp.ndarray y, object out):
    if out is None or out is y:
        return y
    np.copyto(out, y)
    return out


cdef Shape state_shape(const Stack* stack, const Shape* shape) noexcept:
    cdef Shape state
    state.axes = TIME if shape.axes == TIME or shape.axes == NO_AXES else TIME_BATCH
    state.steps, state.rows, state.total = stack.levels * stack.directions, shape.rows, 0
    return state


cdef cnp.ndarray read_part(const Stack* stack, object value, str name, const Shape* shape,
                           Py_ssize_t width, Sequence* sequence):
    if value is None:
        return None
    cdef cnp.ndarray array = as_array(value, name)
    if array.ndim == 4 and shape.axes == TIME_BATCH and (<object>array).shape == (
        stack.levels, stack.directions, shape.rows, width
    ):
        array = array.reshape(shape.steps, shape.rows, width)
    if not has_shape(array, shape, width):
        batch = "batch, " if shape.axes == TIME_BATCH else ""
        raise ValueError(f"{name} has shape {(<object>array).shape}; expected "
                         f"(layers * directions, {batch}hidden) = {expected(shape, width)}")
    describe(array, name, shape.axes, stack.fixed, sequence)
    return array


cdef tuple read_state(const Stack* stack, object state, str name, const Shape* shape,
                      Py_ssize_t width, Sequence* h, Sequence* c):
    """The arrays (h, c), each None if absent. `width` is that of h."""
    cdef Shape own = state_shape(stack, shape)
    cdef bint is_state = name == "state"
    if state is None:
        return None, None
    if not stack.cell.has_c:
        if isinstance(state, tuple):
            raise TypeError(f"{name} is a tuple; expected the array h, as only an LSTM has (h, c)")
        return read_part(stack, state, "state h" if is_state else "dstate h", &own, width, h), None
    if not isinstance(state, (tuple, list)):
        raise TypeError(f"{name} of an LSTM must be the tuple (h, c); got {type(state).__name__}")
    if len(state) != 2:
        raise ValueError(f"{name} of an LSTM must be the tuple (h, c); got {len(state)} items")
    parts = (
        read_part(stack, state[0], "state h" if is_state else "dstate h", &own, width, h),
        read_part(stack, state[1], "state c" if is_state else "dstate c", &own, stack.hidden, c),
    )
    if stack.fixed and c.view.data and c.view.format.type == stack.fixed.type:
        raise TypeError(f"{name} c has dtype {parts[1].dtype}; expected floats, as only h is 8-bit")
    return parts


cdef object new_state(const Stack* stack, tuple like, const Shape* shape, Py_ssize_t width,
                      Sequence* h, Sequence* c):
    """h, or (h, c), in types that follow the arrays `like`."""
    cdef Shape own = state_shape(stack, shape)
    new_h = new_sequence(stack, following(like[0], stack.fixed), &own, width, h)
    if not stack.cell.has_c:
        return new_h
    return new_h, new_sequence(stack, following(like[1], NULL), &own, stack.hidden, c)


cdef cnp.ndarray plain_array(object value, str name, str contents):
    if cnp.PyArray_CheckExact(value):
        return value
    if hasattr(value, "_mask") and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked values; expected a plain array: fill them first")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array of {contents}: {error}") from None


cdef cnp.ndarray read_resets(object reset, const Shape* shape, Batch* batch):
    """Points the batch at a copy, which is returned. Backward may read it much later."""
    batch.resets.view.data = NULL
    if reset is None:
        return None
    given = plain_array(reset, "reset", "booleans")
    if given.dtype.kind != "b" and given.size:
        raise TypeError(f"reset must be booleans; got dtype {given.dtype}")
    cdef cnp.ndarray flags = given.astype(np.uint8)[..., None]
    if not has_shape(flags, shape, 1):
        axes = AXIS_NAMES[shape.axes].rstrip(", ")
        raise ValueError(f"reset has shape {(<object>given).shape}; expected "
                         f"({axes}) = {expected(shape, 1)[: len(axes.split())]}")
    describe(flags, "reset", shape.axes, NULL, &batch.resets)
    return flags


cdef cnp.ndarray read_rows(object rows, Py_ssize_t batch):
    """Indices or a mask, as a new array of indices from 0 to below `batch`."""
    cdef cnp.ndarray given = plain_array(rows, "rows", "integers")
    cdef bint is_mask = cnp.PyArray_ISBOOL(given)
    if not (is_mask or cnp.PyArray_ISINTEGER(given) or cnp.PyArray_SIZE(given) == 0):
        raise TypeError(f"rows must be integers or a boolean mask; got dtype {given.dtype}")
    if given.ndim != 1 or is_mask and given.shape[0] != batch:
        raise ValueError(f"rows has shape {(<object>given).shape}; expected a list of indices, or "
                         f"a mask of shape (batch,) = ({batch},)")
    cdef cnp.ndarray picked = cnp.PyArray_Cast(given.nonzero()[0] if is_mask else given,
                                               cnp.NPY_INTP)
    cdef Py_ssize_t* indices = <Py_ssize_t*>picked.data
    cdef Py_ssize_t i, lowest = -batch if cnp.PyArray_ISSIGNED(given) else 0
    for i in range(picked.shape[0]):
        if not lowest <= indices[i] < batch:
            raise ValueError(f"rows[{i}] is {given[i]}; expected an index below {batch}, the batch")
        if indices[i] < 0:
            indices[i] += batch
    return picked


cdef object read_lengths(object lengths, const Shape* shape, Batch* batch):
    """Fills in the batch, and returns the array that it points into."""
    batch.steps, batch.rows = shape.steps, shape.rows
    batch.lengths = batch.rest = batch.order = NULL
    if lengths is None:
        return None
    given = plain_array(lengths, "lengths", "integers")
    if given.dtype.kind not in "iu" and given.size:
        raise TypeError(
            f"lengths must be integers from 0 to {shape.steps}; got dtype {given.dtype}"
        )
    if (<object>given).shape != (shape.rows,) and not (shape.axes == TIME and given.ndim == 0):
        raise ValueError(f"lengths has shape {(<object>given).shape}; "
                         f"expected (batch,) = ({shape.rows},)")
    if not given.size:
        return None

    cdef const Py_ssize_t[::1] copied = given.astype(np.intp).reshape(-1)
    cdef Py_ssize_t row
    for row in range(shape.rows):
        if not 0 <= copied[row] <= shape.steps:
            raise ValueError(f"lengths[{row}] is {given.flat[row]}; expected 0 to {shape.steps}, "
                             "the steps of x")
    cdef Py_ssize_t[::1] tables = np.empty(3 * shape.rows + 1, np.intp)
    sort_rows(batch, &copied[0], &tables[0])
    return tables if batch.lengths else None
