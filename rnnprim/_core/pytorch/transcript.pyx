"""The calls that a step makes of PyTorch's functions, as a cheap way to know it again.

A step that makes the same calls, with the same constants, on tensors of the same shapes and types,
runs the same operators. To check that, nothing has to be computed: each call is answered as it was
the first time, with an empty *token* for each tensor.
"""

import torch

cimport cython
from cpython.object cimport PyObject

from rnnprim._core.pytorch.watcher cimport Watcher

from rnnprim._core.pytorch import private


cdef object Tensor = torch.Tensor, is_grad_enabled = torch.is_grad_enabled
cdef object set_grad_enabled = private.set_grad_enabled
cdef frozenset CONSTANTS = frozenset([
    bool, int, str, type(None), type(...), torch.Size, torch.dtype, torch.device, torch.layout,
    torch.memory_format,
])


class Mismatch(BaseException):
    """The step does something else this time, or something that cannot be written down."""


def kind_of(tensor):
    """All that decides which operators a function runs on it."""
    kind = type(tensor), tensor.dtype, tensor.is_cpu, tensor.layout, tensor.requires_grad
    return kind, tensor.shape, tensor.stride() if kind[3] is torch.strided else None


cdef class Encoder:
    """Puts values in a form that can be compared. `own` has the place of each tensor that the step
    was given or has made, by id. `outside` has the others, in the order of their first use."""

    cdef dict own, places
    cdef readonly list outside

    def __cinit__(self):
        self.own, self.places, self.outside = {}, {}, []

    cdef object encode(self, value):
        kind = type(value)
        if kind in CONSTANTS:
            return kind, value
        if kind is tuple or kind is list:
            return kind, [self.encode(item) for item in value]
        if kind is float:
            return kind, value.hex()
        if kind is slice:
            return kind, self.encode((value.start, value.stop, value.step))
        if kind is dict:
            return kind, [(key, self.encode(item)) for key, item in (<dict>value).items()]
        if kind is torch.Generator:
            return kind, private.address_of(value)
        if not isinstance(value, Tensor):
            if isinstance(value, tuple) and kind.__module__ == "torch.return_types":
                return kind, [self.encode(item) for item in value]
            raise Mismatch
        key = <size_t><PyObject*>value
        if (place := self.own.get(key)) is not None:
            return "own", place
        if (place := self.places.get(key)) is not None:
            return "outside", place
        self.places[key] = len(self.outside)
        self.outside.append(value)
        return "new", kind_of(value)


@cython.final
cdef class TranscriptWriter(Encoder):
    """`lines` is None once the step has done what a transcript cannot show."""

    cdef public list lines
    cdef readonly list tensors

    def __init__(self, given):
        self.lines, self.tensors = [], []
        self.add(given)

    cdef add(self, value):
        key = <size_t><PyObject*>value
        if isinstance(value, (tuple, list)):
            for item in value:
                self.add(item)
        elif isinstance(value, Tensor) and key not in self.own and key not in self.places:
            self.own[key] = len(self.tensors)
            self.tensors.append(value)

    def ask(self, function, args, keywords):
        try:
            return function, is_grad_enabled(), self.encode((args, keywords))
        except Mismatch:
            self.lines = None

    def answer(self, question, result):
        self.add(result)
        try:
            if self.lines is not None:
                self.lines.append((question, self.encode(result)))
        except Mismatch:
            self.lines = None


cdef class TranscriptReader(Encoder):
    """A function mode that follows the lines of a transcript."""

    cdef list lines, tokens
    cdef Py_ssize_t position

    def __init__(self, list lines, list tokens, dict own):
        self.lines, self.tokens, self.own = lines, tokens, own

    cdef object decode(self, tuple encoded):
        kind, value = encoded
        if kind == "own":
            return self.tokens[value]
        if kind == "outside":
            return self.outside[value]
        if kind in CONSTANTS:
            return value
        if kind is float:
            return float.fromhex(value)
        return kind([self.decode(item) for item in value])

    cpdef object expect(self, function, args, keywords):
        """The answer to this call, if it is the next one."""
        cdef Py_ssize_t position = self.position
        if position == len(self.lines):
            raise Mismatch
        self.position = len(self.lines)  # in case the step catches a mismatch
        question, answer = self.lines[position]
        if question != (function, is_grad_enabled(), self.encode((args, keywords))):
            raise Mismatch
        self.position = position + 1
        return self.decode(answer)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.expect(function, args, kwargs or {})

    def follow(self, Watcher watcher, function, *arguments):
        """Pushes and pops the mode where no signal is delivered."""
        count, had_gradients = private.count_function_modes(), is_grad_enabled()
        try:
            private.push_function_mode(self)
            result = watcher.watch(function, *arguments)
            if watcher.effect or is_grad_enabled() != had_gradients:
                raise Mismatch
            return result
        except BaseException as error:
            watcher.close_managers(error)
            set_grad_enabled(had_gradients)
            raise
        finally:
            while private.count_function_modes() > count:
                private.pop_function_mode()
