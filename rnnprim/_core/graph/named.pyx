"""The usual call of a model, whose inputs and outputs have names, without any Python."""

cimport cython

from rnnprim._core.graph.program cimport Runner, dense_array


cdef class NamedRunner:
    """The compiled base of `Model`, which gives it `_names`, `_whole`, `_choose` and `_ordered`."""

    cdef public tuple _names  # of the inputs
    cdef public Runner _whole  # gives all outputs
    cdef tuple chosen  # the outputs that were last asked for, and the function that gives them

    def run(self, output_names, feeds):
        """New arrays for these outputs, or with None for all, from an array for each input."""
        cdef Runner function = self._whole if output_names is None else self.choose(output_names)
        cdef list arrays = []
        cdef Py_ssize_t index
        if function is None:
            raise TypeError("this model was never initialized")
        if type(feeds) is dict and len(<dict>feeds) == len(self._names):
            for index in range(len(self._names)):
                value = (<dict>feeds).get(self._names[index])
                if value is None:
                    break
                arrays.append(dense_array(value, function.names[index], function.dtypes[index]))
            else:
                return function.run(arrays, [], False)
        return function(self._ordered(feeds))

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
