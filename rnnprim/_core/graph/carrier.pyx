"""A function whose state outputs are its state inputs at the next call."""

import numpy as np

cimport numpy as cnp
from libc.math cimport rintf
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, memset

from rnnprim._core.base.claims cimport claim_stream, release
from rnnprim._core.base.memory cimport new_block
from rnnprim._core.graph.program cimport dense_floats, integer_bounds, ports
from rnnprim._core.graph.steps cimport FINISHED, OUT_OF_RANGE, Run

cnp.import_array()


cdef float* floats_of(cnp.ndarray array):
    return <float*>array.data


cdef bint is_valid(const Slot* slot, const float* values) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(slot.size if slot.high else 0):
        if not (slot.low <= values[index] <= slot.high and rintf(values[index]) == values[index]):
            return False
    return True


cdef class Carrier:
    """`first` has a dense f32 array for each input that is kept between steps, by name, and
    `sources` the number of the output that feeds each of those that are states."""

    def __init__(self, function, dict first, dict sources, Py_ssize_t outputs):
        if self.function is not None:
            raise TypeError("this stream is initialized already")
        self.names, self.dtypes = list(function.inputs), list(function.inputs.values())
        self.labels = [f"input {name!r}" for name in self.names]
        self.firsts = [first.get(name) for name in self.names]
        self.arrays = [None if array is None else array.copy() for array in self.firsts]
        self.fed = [index for index, name in enumerate(self.names) if name not in first]
        self.carried = sorted([(self.names.index(name), sources[name]) for name in sources])
        self.shown = sorted(set(range(outputs)).difference(sources.values()))
        self.function = function

    cdef int claim(self) except -1:
        if self.function is None:
            raise TypeError("this stream was never initialized")
        return claim_stream(&self.busy)

    cdef list gather(self, dict feeds):
        """The arrays of one call."""
        cdef list arrays = self.arrays[:]
        cdef Py_ssize_t index, found = 0
        for index in self.fed:
            if self.names[index] in feeds:
                value = feeds[self.names[index]]
                arrays[index] = dense_floats(value, self.labels[index], self.dtypes[index])
                found += 1
        if found != len(feeds) or found != len(self.fed):
            wanted = [self.names[index] for index in self.fed]
            raise ValueError(f"a step got the inputs {list(feeds)}; expected {wanted}")
        return arrays

    cdef int keep(self, Py_ssize_t index, array) except -1:
        """Copies a dense f32 array into a state, which stays where it is if it keeps its shape."""
        cdef cnp.ndarray old = self.arrays[index]
        if cnp.PyArray_SAMESHAPE(old, array):
            memcpy(old.data, floats_of(array), cnp.PyArray_NBYTES(old))
        else:
            self.arrays[index], self.is_prepared = array.copy(), False
        return 0

    def step(self, /, **feeds):
        """Takes the inputs that are not held, and gives the outputs that are not carried."""
        cdef list results, states
        self.claim()
        try:
            results = self.function._run(self.gather(feeds))[0]
            states = [dense_floats(results[source], self.labels[index], self.dtypes[index])
                      for index, source in self.carried]
            for number, (index, _) in enumerate(self.carried):
                self.keep(index, states[number])
        finally:
            release(&self.busy)
        return [results[index] for index in self.shown]

    def _states(self):
        self.claim()
        try:
            return {self.names[index]: self.arrays[index].copy() for index, _ in self.carried}
        finally:
            release(&self.busy)

    def _assign(self, dict states):
        self.claim()
        try:
            for name, array in states.items():
                self.keep(self.names.index(name), array)
        finally:
            release(&self.busy)

    def _prepare(self, dict feeds):
        self.claim()
        try:
            self.is_prepared = False
            arrays = self.gather(feeds)
            self.program = self.function._run(arrays)[1]
            self.outputs = [np.zeros(shape, np.float32) for shape, _ in self.program.outputs]
            for index, source in self.carried:
                shapes = [each.shape for each in
                          (self.firsts[index], arrays[index], self.outputs[source])]
                if len(set(shapes)) > 1:
                    raise ValueError(f"{self.labels[index]} changes its shape, from {shapes[0]} to "
                                     f"{shapes[2]}, so no one plan serves every step")
            lay_out(self, arrays)
            self.is_prepared = True
        finally:
            release(&self.busy)

    cdef Outcome advance(self, const float* x, float* y) noexcept nogil:
        cdef uintptr_t* places = ports(self.arena.data)
        cdef Py_ssize_t index
        cdef Slot* slot
        cdef Run run
        for index in range(self.inputs):
            slot = &self.slots[index]
            places[index] = <uintptr_t>slot.data if slot.data else <uintptr_t>x
            if not is_valid(slot, <float*>places[index]):
                return OUT_OF_RANGE
            x += 0 if slot.data else slot.size
        memset(&run, 0, sizeof(run))
        run.serial = True
        if self.program.execute(self.arena.data, &run) != FINISHED:
            return run.outcome
        places += self.inputs
        for index in range(self.inputs):
            slot = &self.slots[index]
            if slot.source >= 0:
                memcpy(slot.data, <float*>places[slot.source], 4 * slot.size)
        for index in range(self.spans.shape[0] if y else 0):
            memcpy(y, <float*>places[self.spans[index, 0]], 4 * self.spans[index, 1])
            y += self.spans[index, 1]
        return FINISHED

    cdef void copy_state(self, float* state, bint into) noexcept nogil:
        cdef Py_ssize_t index
        cdef Slot* slot
        for index in range(self.inputs):
            slot = &self.slots[index]
            if slot.source >= 0:
                memcpy(slot.data if into else state, state if into else slot.data, 4 * slot.size)
                state += slot.size

    cdef void restart(self) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(self.inputs):
            if self.slots[index].source >= 0:
                memcpy(self.slots[index].data, self.slots[index].first, 4 * self.slots[index].size)


cdef int lay_out(Carrier carrier, list arrays) except -1:
    """Gives a carrier its own arena and outputs, so that a failed step writes nothing else."""
    cdef Slot* slot
    cdef Py_ssize_t index
    carrier.arena = new_block(carrier.program.arena_bytes, False)
    carrier.inputs, carrier.fed_size, carrier.state_size = len(arrays), 0, 0
    carrier.table = new_block((1 + len(arrays)) * sizeof(Slot), False)
    carrier.slots = <Slot*>carrier.table.data
    sources = dict(carrier.carried)
    for index, dtype in enumerate(carrier.dtypes):
        slot = &carrier.slots[index]
        slot[0] = Slot(NULL, NULL, arrays[index].size, sources.get(index, -1), 0, 0)
        if dtype.kind in "biu":
            slot.low, slot.high = integer_bounds(dtype)
        if carrier.firsts[index] is None:
            carrier.fed_size += slot.size
        else:
            slot.data, slot.first = floats_of(arrays[index]), floats_of(carrier.firsts[index])
            carrier.state_size += slot.size * (slot.source >= 0)
    for index, array in enumerate(carrier.outputs):
        ports(carrier.arena.data)[carrier.inputs + index] = <uintptr_t>floats_of(array)
    spans = [(index, carrier.outputs[index].size) for index in carrier.shown]
    carrier.spans = np.array(spans, np.intp).reshape(-1, 2)
    carrier.shown_size = sum([size for _, size in spans])
    return 0
