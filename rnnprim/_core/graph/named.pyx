"""The usual call of a model, whose inputs and outputs have names, without any Python."""

import numpy as np

cimport cython
cimport numpy as cnp

from rnnprim._core.graph.program cimport Runner, dense_array

cnp.import_array()


cpdef cnp.ndarray fed_array(object value, str name, cnp.dtype dtype):
    """As `dense_array`, and for what else ONNX Runtime takes."""
    if cnp.PyArray_CheckExact(value):
        return dense_array(value, name, dtype)
    if hasattr(value, "is_tensor") and hasattr(value, "numpy"):  # an OrtValue
        if not value.is_tensor():
            raise TypeError(f"{name} is an OrtValue that holds no dense tensor")
        value = value.numpy()
    elif isinstance(value, list) and dtype.kind != b"f":
        value = cast_list(value, name, dtype)
    return dense_array(value, name, dtype)


cdef object cast_list(object numbers, str name, cnp.dtype dtype):
    """A list has no type of its own, so ONNX Runtime casts its numbers to the input's."""
    floats = dense_array(numbers, name, np.dtype(np.float32))  # for its errors too
    if dtype.kind == b"b":
        return np.array(numbers, dtype)
    if not np.isfinite(floats).all() or (np.abs(floats) > 2.0**64).any():
        raise ValueError(f"{name} holds a number that does not fit {dtype}")
    try:
        return np.array(numbers, np.uint64 if dtype == np.uint64 else np.int64)
    except OverflowError:
        raise ValueError(f"{name} holds a number that does not fit {dtype}") from None


cdef class NamedRunner:
    """The compiled base of `Model`, which gives it `_names`, `_whole`, `_choose` and `_run`."""

    cdef public tuple _names  # of the inputs
    cdef public Runner _whole  # gives all outputs
    cdef tuple chosen  # the outputs that were last asked for, and the function that gives them

    def run(self, output_names, input_feed, run_options=None):
        """New arrays for these outputs, or with None for all, from a value for each input."""
        cdef Runner function
        cdef list arrays = []
        cdef Py_ssize_t index
        if self._whole is None:
            raise TypeError("this model was never initialized")
        if (run_options is None and type(input_feed) is dict
                and len(<dict>input_feed) == len(self._names)):
            function = self._whole if output_names is None else self.choose(output_names)
            for index in range(len(self._names)):
                value = (<dict>input_feed).get(self._names[index])
                if value is None:
                    break
                arrays.append(fed_array(value, function.names[index], function.dtypes[index]))
            else:
                return function.run(arrays, [], False)
        return self._run(output_names, input_feed, run_options)

    cdef Runner choose(self, names):
        cdef tuple chosen
        with cython.critical_section(self):
            chosen = self.chosen
        if chosen is None or type(names) is not list or not is_same(chosen[0], names):
            function = self._choose(names)
            chosen = tuple(names), function
            with cython.critical_section(self):
                _replaced, self.chosen = self.chosen, chosen
        return chosen[1]


cdef bint is_same(tuple known, list names) except -1:
    cdef Py_ssize_t index
    if len(known) != len(names):
        return False
    for index, name in enumerate(names):
        if name is not known[index] and not (type(name) is str and name == known[index]):
            return False
    return True
