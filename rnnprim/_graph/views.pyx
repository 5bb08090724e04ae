# cython: boundscheck=True, cdivision=False, nonecheck=True, wraparound=True
"""The primitives that only rearrange elements. Each drops or merges what it can as it is made.

The native steps trust their places, so a view that would reach past its source is refused here.
"""

from .tensor import VIEWS

from rnnprim._graph.tensor cimport Node, node

cdef enum:
    MOST_PIECES = 128  # that a slice is passed down through, which bounds its time and recursion
    MOST_MERGED = 32  # parts of a join that the next join lists again, so a chain stays linear


def broadcast(*shapes):
    """The shape that NumPy would repeat all of these to."""
    cdef tuple shape, whole = ()
    cdef Py_ssize_t axis
    for shape in shapes:
        if len(shape) > len(whole):
            shape, whole = whole, shape
        for axis in range(-len(shape), 0):
            if shape[axis] != 1 and shape[axis] != whole[axis]:
                if whole[axis] != 1:
                    raise ValueError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast")
                whole = *whole[:axis], shape[axis], *whole[axis:][1:]
    return whole


cpdef tuple solid(tuple shape):
    """The sizes of the axes that have other than one element."""
    return tuple([size for size in shape if size != 1])


def source(Node x):
    """The tensor whose elements x shows, behind any views."""
    while x.kind in VIEWS:
        x = x.args[0]
    return x


cpdef Node reshape(Node x, tuple shape):
    if x.kind == "reshape":
        x = x.args[0]
    if x.shape == shape:
        return x
    cdef Node view = node("reshape", None, (x,), shape, x.dtype)
    if view.size != x.size:
        raise ValueError(f"an array of shape {x.shape} cannot take the shape {shape}")
    return view


cpdef Node permute(Node x, order):
    cdef Py_ssize_t axis, last = -1
    shape = tuple([x.shape[axis] for axis in order])
    if x.kind == "permute":
        x, order = x.args[0], [x.params[axis] for axis in order]
    for axis in order:
        if x.shape[axis] != 1:
            if axis < last:
                return node("permute", tuple(order), (x,), shape, x.dtype)
            last = axis
    return reshape(x, shape)


def inverse(order):
    """The order of axes that undoes this one."""
    return [order.index(axis) for axis in range(len(order))]


cpdef Node with_rank(Node x, Py_ssize_t rank):
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


cpdef Node expand(Node x, tuple shape):
    """Repeats the axes of one element."""
    x = with_rank(x.args[0] if x.kind == "expand" else x, len(shape))
    if x.shape == shape:
        return x
    if broadcast(x.shape, shape) != shape:
        raise ValueError(f"an array of shape {x.shape} cannot be broadcast to {shape}")
    return node("expand", None, (x,), shape, x.dtype)


cpdef Node select(Node x, Py_ssize_t axis, start, tuple steps, tuple sizes):
    """Replaces one axis by others, along which the old index goes up by `steps` from `start`.

    With one new axis this is a slice, with none an index, and with two a sliding window.
    """
    cdef list lengths = list(x.shape)
    lengths[axis : axis + 1] = sizes
    shape = tuple(lengths)
    if len(sizes) != 1 and (1 in sizes or not sizes):  # a slice, and axes of one element
        steps = tuple([step for index, step in enumerate(steps) if sizes[index] != 1])
        return reshape(select(x, axis, start, steps or (1,), solid(sizes) or (1,)), shape)
    if len(sizes) == 1 and sizes[0] == 1:
        steps = (1,)
    if start == 0 and len(sizes) == 1 and steps[0] == 1 and sizes[0] == x.shape[axis]:
        return x
    if 0 not in shape:
        check_reach(x.shape[axis], start, steps, sizes)
    if x.pieces > MOST_PIECES:
        return node("select", (axis, start, steps), (x,), shape, x.dtype)
    if x.kind == "select" and x.params[0] == axis and len(x.params[2]) == 1:
        _, first, (stride,) = x.params
        strides = tuple([step * stride for step in steps])
        return select(x.args[0], axis, first + start * stride, strides, sizes)
    if len(sizes) == 1 and x.kind == "permute":
        return permute(select(x.args[0], x.params[axis], start, steps, sizes), x.params)
    if len(sizes) == 1 and x.kind == "select" and x.params[0] > axis:
        inner, first, strides = x.params  # outer axes go first, where slices of columns share them
        rows = select(x.args[0], axis, start, steps, sizes)
        return select(rows, inner, first, strides, x.shape[inner : inner + len(strides)])
    if x.kind == "concat" and steps == (1,) and sizes[0]:
        return slice_parts(x, axis, start, start + sizes[0])
    if x.kind == "reshape" and x.shape[axis] != 1 and solid(x.shape) == solid(x.args[0].shape):
        axes = [index for index, size in enumerate(x.args[0].shape) if size != 1]
        own = axes[len(solid(x.shape[:axis]))]  # so that the slice can meet a concatenation
        return reshape(select(x.args[0], own, start, steps, sizes), shape)
    return node("select", (axis, start, steps), (x,), shape, x.dtype)


cdef check_reach(length, start, tuple steps, tuple sizes):
    low = high = start
    for index, step in enumerate(steps):
        reach = step * (sizes[index] - 1)
        low, high = (low + reach, high) if reach < 0 else (low, high + reach)
    if low < 0 or high >= length:
        raise ValueError(f"indices {low} to {high} do not fit an axis of {length}")


cpdef Node part(Node x, Py_ssize_t axis, start, stop):
    return select(x, axis, start, (1,), (stop - start,))


cdef Node slice_parts(Node x, Py_ssize_t axis, start, stop):
    cdef Node each
    if axis != x.params:
        return concat([part(each, axis, start, stop) for each in x.args], x.params)
    parts, first = [], 0
    for each in x.args:
        low, high = max(start - first, 0), min(stop - first, each.shape[axis])
        if low < high:
            parts.append(part(each, axis, low, high))
        first += each.shape[axis]
    return concat(parts, axis)


cpdef Node concat(parts, Py_ssize_t axis):
    """The parts have one type, and one shape but for the axis."""
    cdef list flat = []
    cdef Node each
    for each in parts:
        if each.shape[axis]:
            merges = each.kind == "concat" and each.params == axis
            flat += each.args if merges and len(each.args) <= MOST_MERGED else [each]
    if len(flat) < 2:
        return (flat or parts)[0]
    shape = list(flat[0].shape)
    shape[axis] = sum([each.shape[axis] for each in flat])
    return node("concat", axis, flat, tuple(shape), parts[0].dtype)
