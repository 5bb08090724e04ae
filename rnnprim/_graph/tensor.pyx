# cython: boundscheck=True, cdivision=False, nonecheck=True, wraparound=True
"""The graph's one type of node, and walks over graphs of them.

A first call makes and visits thousands of nodes, which is why this module is compiled.
"""

import itertools
import math
import operator
from contextvars import ContextVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._runtime.checks import Array
from .sizes import Size

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport get_value
from cpython.weakref cimport PyWeakref_NewRef

cnp.import_array()

F32, BOOL, INT64 = np.dtype(np.float32), np.dtype(np.bool_), np.dtype(np.int64)
MAX_VIEW = 2**48  # elements of any tensor, so that no offset overflows
VIEWS = frozenset({"reshape", "permute", "expand", "select"})
cdef frozenset REARRANGING = VIEWS | {"concat"}
cdef frozenset FOLDABLE = REARRANGING | {"map", "reduce", "product", "cumsum"}

cdef enum:
    SMALL_BYTES = 1024  # arrays up to this size are told apart by value, and larger ones by address
    MANY_PIECES = 1 << 20  # where their count stops

cdef object current_origin = ContextVar("origin", default="")
cdef object serials = itertools.count(), serial_of = operator.attrgetter("serial")
cdef dict functions = {}  # what each NumPy function does here
# A weak reference to each tensor, by what it computes. Threads that race here make twins, which
# costs only the sharing.
cdef dict interned = {}


cdef class TensorFields:
    """A tensor's fields. It is the result of the primitive `kind`, with the settings `params`, on
    the tensors `args`.

    A *fixed* tensor has no Size in its shape, and a constant one has none in all that it is made
    from. `pieces` counts the views and joins between it and what is computed, along every
    path. `kept` has a constant's value, and its forms for the kernels.
    """

    cdef readonly str kind
    cdef readonly object params, dtype, size, serial
    cdef readonly tuple args, shape
    cdef readonly Py_ssize_t ndim, pieces
    cdef readonly bint is_fixed, is_constant
    cdef readonly dict kept
    cdef public object origin
    cdef object __weakref__


class Tensor(TensorFields, NDArrayOperatorsMixin):
    """An array that a plan will compute. NumPy's functions and operators on it build the graph.

    Equal computations are one object, so they run once, and plans share their packed weights.
    """

    __slots__ = ()
    __hash__ = object.__hash__

    def __repr__(self):
        return f"Tensor({self.kind}, {self.shape}, {self.dtype})"

    def __len__(self):
        """It pins an open axis, which `shape[0]` does not."""
        return self.shape[0]

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        raise TypeError("a tensor has no value yet; `known` asks for it")

    def __array__(self, *_, **__):
        raise TypeError("a tensor has no value yet; `known` asks for it")

    def __array_function__(self, function, _, args, keywords):
        return offered(function)(*args, **keywords)

    def __array_ufunc__(self, ufunc, method, *args, **keywords):
        keywords.pop("out", None)  # `a += b` gives a new tensor
        return offered(ufunc if method == "__call__" else getattr(ufunc, method))(*args, **keywords)

    def __getitem__(self, index):
        return functions["getitem"](self, index)

    def astype(self, dtype):
        return functions["astype"](self, dtype)

    def reshape(self, *shape):
        return functions[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *order):
        return functions[np.transpose](self, order[0] if len(order) == 1 else order or None)

    def swapaxes(self, first, second):
        return functions[np.swapaxes](self, first, second)

    @property
    def T(self):
        return self.transpose()


Tensor.functions = functions
Value = Tensor | Array  # what readers compute with: an array wherever the values are known


cdef object offered(function):
    if function not in functions:
        raise TypeError(f"the graph engine has no {function.__name__}")
    return functions[function]


cpdef object size_of(shape):
    cdef object size = 1
    for length in shape:
        size *= length
    return size


cdef bint has_no_size(tuple values) noexcept:
    for value in values:
        if type(value) is Size:
            return False
    return True


cdef TensorFields new_tensor(str kind, params, tuple args, tuple shape, dtype):
    cdef TensorFields arg, made = Tensor()
    made.kind, made.params, made.args, made.dtype = kind, params, args, dtype
    made.shape, made.ndim, made.size = shape, len(shape), size_of(shape)
    if made.size > MAX_VIEW:
        raise ValueError(f"an array of shape {shape} is too large")
    made.serial, made.origin, made.kept = next(serials), get_value(current_origin), {}
    made.is_fixed, made.pieces = has_no_size(shape), kind in REARRANGING
    made.is_constant = made.is_fixed and (kind in FOLDABLE or kind == "constant")
    if kind == "select" and not has_no_size((params[1], *params[2])):
        made.is_constant = False
    for arg in args:
        made.is_constant &= arg.is_constant
        if made.pieces:
            made.pieces = min(made.pieces + arg.pieces, <Py_ssize_t>MANY_PIECES)
    return made


@cython.final
@cython.no_gc
cdef class Forget:
    """Takes a tensor's entry out of `interned` when the tensor is freed."""

    cdef tuple key

    def __call__(self, _):
        interned.pop(self.key, None)


cdef TensorFields find(tuple key):
    reference = interned.get(key)
    return None if reference is None else reference()


cdef TensorFields remember(tuple key, TensorFields tensor):
    cdef Forget forget = Forget.__new__(Forget)
    forget.key, interned[key] = key, PyWeakref_NewRef(tensor, forget)
    return tensor


cpdef TensorFields node(str kind, params, args, tuple shape, dtype):
    cdef TensorFields arg
    if len(args) == 1:
        sources = (<TensorFields?>args[0]).serial
    else:
        sources = tuple([arg.serial for arg in args])
    key = kind, params, shape, dtype, sources
    if (found := find(key)) is not None:
        return found
    return remember(key, new_tensor(kind, params, tuple(args), shape, dtype))


def placeholder(name, shape, dtype=F32):
    """An input of a plan, or of a loop's body."""
    return new_tensor("input", name, (), tuple(shape),
                      np.dtype(dtype) if dtype == np.float16 else engine_type(dtype))


cpdef object engine_type(dtype):
    cdef cnp.dtype given = dtype if isinstance(dtype, cnp.dtype) else np.dtype(dtype)
    return given if given.kind in b"biu" else F32


cpdef TensorFields constant(value):
    """An array as a tensor, uncopied: it must never change. A tensor passes as it is, and a Size
    becomes a scalar.

    What is computed from constant tensors alone is folded when a plan needs it, and packed once
    for all plans, whereas a copy that NumPy makes during a trace is new to each plan.
    """
    if isinstance(value, TensorFields):
        return value
    if type(value) is Size:
        return listed((value,), ())
    array = np.asarray(value)
    shape, strides, dtype = array.shape, array.strides, engine_type(array.dtype)
    if 0 in strides and array.size > 1:
        core = array[tuple([slice(None if stride else 1) for stride in strides])]
        if core.size < array.size:
            return node("expand", None, (constant(core),), shape, dtype)
    is_small = array.nbytes <= SMALL_BYTES
    if is_small:
        key = array.dtype, shape, array.tobytes()
    else:
        key = array.dtype, shape, strides, <size_t>cnp.PyArray_DATA(array)
    if (found := find(key)) is not None:
        return found
    # Other graphs will share a small array, and they never promised to keep this one.
    array = array.copy() if is_small else array
    return remember(key, new_tensor("constant", array, (), shape, dtype))


def listed(tuple values, tuple shape):
    """Integers, which may be sizes, as a tensor of int64."""
    if has_no_size(values):
        return constant(np.array(values, INT64).reshape(shape))
    return node("sizes", values, (), shape, INT64)


@cython.final
cdef class origin:
    """Tensors made inside the block bear this name in profiles and errors."""

    cdef object name, token

    def __cinit__(self, name):
        self.name = name

    def __enter__(self):
        self.token = current_origin.set(self.name)

    def __exit__(self, kind, error, traceback):
        current_origin.reset(self.token)


cpdef list ancestors(results, stop=None):
    """The results and all that they read, each after its arguments, not looking past `stop`."""
    cdef set seen = set()
    cdef list pending = list(results)
    cdef TensorFields tensor
    while pending:
        tensor = pending.pop()
        if tensor not in seen:
            seen.add(tensor)
            if stop is None or not stop(tensor):
                pending.extend(tensor.args)
    return sorted(seen, key=serial_of)


def descendants(sources, tensors):
    """The sources, and those of `tensors`, in the order of `ancestors`, that depend on them."""
    cdef set found = set(sources)
    cdef TensorFields tensor
    for tensor in tensors:
        if not found.isdisjoint(tensor.args):
            found.add(tensor)
    return found


cpdef TensorFields with_args(TensorFields tensor, args):
    """The same primitive on other arguments of the same shapes."""
    cdef TensorFields made
    for index, arg in enumerate(tensor.args):
        if args[index] is not arg:
            made = node(tensor.kind, tensor.params, args, tensor.shape, tensor.dtype)
            made.origin = tensor.origin
            return made
    return tensor


cpdef TensorFields with_new_args(TensorFields tensor, dict new):
    """The same primitive, with those of its arguments replaced that have an entry in `new`."""
    return with_args(tensor, [new.get(arg, arg) for arg in tensor.args])


def count_uses(tensors):
    """How often each argument of these tensors is read by them."""
    cdef dict uses = {}
    cdef TensorFields tensor
    for tensor in tensors:
        for arg in tensor.args:
            uses[arg] = uses.get(arg, 0) + 1
    return uses


def substitute(results, replacements):
    """The results, computed with some tensors replaced by others of the same shapes."""
    new = dict(replacements)
    oldest = min([tensor.serial for tensor in new], default=math.inf)
    for tensor in ancestors(results, lambda tensor: tensor in new or tensor.serial < oldest):
        if tensor not in new:
            new[tensor] = with_new_args(tensor, new)
    return [new[result] for result in results]
