"""A function whose state outputs are its state inputs at the next call."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy, memset

from rnnprim._core.base.claims cimport claim_stream, release
from rnnprim._core.base.memory cimport new_block
from rnnprim._core.base.targets cimport Target
from rnnprim._core.graph.floats cimport fits_floats, fits_port, read_port, write_port
from rnnprim._core.graph.program cimport dense_array, shapes_of
from rnnprim._core.graph.steps cimport FINISHED, OTHER_PLAN, REFUSED, Run

cnp.import_array()


cdef class Carrier:
    """`first` has a dense array for each input that is kept between steps, by name, and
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
                arrays[index] = dense_array(value, self.labels[index], self.dtypes[index])
                found += 1
        if found != len(feeds) or found != len(self.fed):
            wanted = [self.names[index] for index in self.fed]
            raise ValueError(f"a step got the inputs {list(feeds)}; expected {wanted}")
        return arrays

    cdef int keep(self, Py_ssize_t index, array) except -1:
        """Copies a dense array into a state, which stays where it is if it keeps its shape."""
        cdef cnp.ndarray old = self.arrays[index]
        if cnp.PyArray_SAMESHAPE(old, array):
            memcpy(old.data, cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(old))
        else:
            self.arrays[index], self.is_prepared = array.copy(), False
        return 0

    def step(self, /, **feeds):
        """Takes the inputs that are not held, and gives the outputs that are not carried."""
        cdef list results, states
        self.claim()
        try:
            results = self.function.run(self.gather(feeds), [], False)
            states = [dense_array(results[source], self.labels[index], self.dtypes[index])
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
            outputs, seen = None, [shapes_of(arrays, False)]
            while outputs is None:
                if self.program is None or not self.program.admits(seen):
                    self.program, seen = self.function._own_program(arrays)
                else:
                    outputs = self.program.call(arrays, seen, NULL)  # and keeps its arenas
            for index, source in self.carried:
                if outputs[source].dtype != self.dtypes[index]:
                    raise ValueError(f"{self.labels[index]} is fed an output of another type")
                shapes = [each.shape for each in
                          (self.firsts[index], arrays[index], outputs[source])]
                if len(set(shapes)) > 1:
                    raise ValueError(f"{self.labels[index]} changes its shape, from {shapes[0]} to "
                                     f"{shapes[2]}, so no one plan serves every step")
            lay_out(self, arrays, outputs)
            self.is_prepared = True
        finally:
            release(&self.busy)

    cdef Outcome advance(self, const float* x, float* y) noexcept nogil:
        cdef Py_ssize_t index
        cdef CarriedArray* port
        for index in range(self.inputs):
            port = &self.ports[index]
            self.program.bases[1 + index] = <uintptr_t>port.data
            if port.is_open:
                if port.kind == b"f" and port.itemsize == 4:
                    self.program.bases[1 + index] = <uintptr_t>x
                elif fits_port(port, x):
                    write_port(port, x)
                else:
                    return REFUSED
                x += port.size
        cdef Outcome outcome = self.run_stages()
        if outcome != FINISHED:
            return outcome
        for index in range(self.inputs, self.count if y else 0):
            if self.ports[index].is_open and not fits_floats(&self.ports[index]):
                return REFUSED
        for index in range(self.count):
            port = &self.ports[index]
            if port.source >= 0:
                memcpy(port.data, self.ports[port.source].data, port.itemsize * port.size)
            elif index >= self.inputs and port.is_open and y:
                read_port(port, y)
                y += port.size
        return FINISHED

    cdef Outcome run_stages(self) noexcept nogil:
        """The first one has accepted the prepared shapes. The outputs must keep theirs too."""
        cdef Py_ssize_t stage, axis
        cdef Outcome outcome = FINISHED
        cdef Run run
        memset(&run, 0, sizeof(run))
        run.serial = True
        for stage in range(self.program.count):
            if stage and not self.program.accepts(stage, run.report, run.report_bytes):
                return OTHER_PLAN
            for axis in range(self.axes if stage == self.program.count - 1 else 0):
                if self.program.registers[self.shapes[2 * axis]] != self.shapes[2 * axis + 1]:
                    return OTHER_PLAN
            outcome = self.program.execute(stage, &run)
            if outcome != FINISHED:
                break
        return outcome

    cdef bint get_state(self, float* state) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(self.inputs):
            if self.ports[index].source >= 0 and not fits_floats(&self.ports[index]):
                return False
        for index in range(self.inputs):
            if self.ports[index].source >= 0:
                read_port(&self.ports[index], state)
                state += self.ports[index].size
        return True

    cdef bint set_state(self, const float* state) noexcept nogil:
        cdef const float* values = state
        cdef Py_ssize_t index
        for index in range(self.inputs):
            if self.ports[index].source >= 0:
                if not fits_port(&self.ports[index], values):
                    return False
                values += self.ports[index].size
        for index in range(self.inputs):
            if self.ports[index].source >= 0:
                write_port(&self.ports[index], state)
                state += self.ports[index].size
        return True

    cdef void restart(self) noexcept nogil:
        cdef Py_ssize_t index
        cdef CarriedArray* port
        for index in range(self.inputs):
            port = &self.ports[index]
            if port.source >= 0:
                memcpy(port.data, port.first, port.itemsize * port.size)


cdef int lay_out(Carrier carrier, list arrays, list outputs) except -1:
    """Gives a carrier its own array for each port, so that a failed step writes nothing else."""
    cdef Py_ssize_t index, inputs = len(arrays)
    cdef cnp.ndarray array
    cdef CarriedArray* port
    cdef Target target = carrier.function.target
    for index in carrier.fed:
        arrays[index] = np.zeros_like(arrays[index])
    shapes = [pair for (_, registers), y in zip(carrier.program.outputs, outputs, strict=True)
              for pair in zip(registers, y.shape, strict=True)]
    carrier.room = [*arrays, *outputs, array := np.array(shapes, np.int64)]
    carrier.shapes, carrier.axes = <int64_t*>array.data, len(shapes)
    carrier.inputs, carrier.count = inputs, inputs + len(outputs)
    carrier.table = new_block((1 + carrier.count) * sizeof(CarriedArray), False)
    carrier.ports = <CarriedArray*>carrier.table.data
    sources = {index: inputs + source for index, source in carrier.carried}
    opened = {*carrier.fed, *[inputs + index for index in carrier.shown]}
    for index in range(carrier.count):
        array, port = carrier.room[index], &carrier.ports[index]
        port[0] = CarriedArray(array.data, array.size, array.itemsize, array.descr.kind, NULL,
                               sources.get(index, -1), index in opened, target.kernels)
        if port.source >= 0:
            port.first = <char*>cnp.PyArray_DATA(carrier.firsts[index])
    carrier.fed_size = sum([arrays[index].size for index in carrier.fed])
    carrier.shown_size = sum([outputs[index].size for index in carrier.shown])
    carrier.state_size = sum([arrays[index].size for index in sources])
    return 0
