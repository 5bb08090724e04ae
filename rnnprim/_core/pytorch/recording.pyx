"""Writes down the operators that a step runs. This is the part that every operator passes.

It is both a dispatch mode and, through `FunctionMonitor`, a function mode. Both are pushed and
popped here, where no signal is delivered, so that Ctrl-C cannot leave one behind.
"""

import torch

cimport cython
from cpython.object cimport PyObject

from rnnprim._core.pytorch.watcher cimport Watcher

from rnnprim._core.pytorch import private


cpdef enum:
    # What an argument that is a Python number stands for.
    FIXED = 0
    SIZE = 1
    SCALAR = 2
    # What is known of a slot: it may differ from step to step; autograd did not see it made.
    VARYING = 1
    UNTRACKED = 2

cdef object Tensor = torch.Tensor, is_grad_enabled = torch.is_grad_enabled
cdef object set_grad_enabled = private.set_grad_enabled
cdef object push_dispatch = private.push_dispatch_mode
cdef object pop_dispatch = private.pop_dispatch_mode
cdef object push_function = private.push_function_mode
cdef object pop_function = private.pop_function_mode
cdef object count_dispatch = private.count_dispatch_modes
cdef object count_function = private.count_function_modes
cdef object push_hooks = private.push_saved_tensor_hooks
cdef object pop_hooks = private.pop_saved_tensor_hooks
cdef object top_hooks = private.top_saved_tensor_hooks
cdef object ENDLESS = 1 << 62  # the end of a slice that has none
cdef dict NO_KEYWORDS = {}
cdef frozenset BUILTIN = frozenset(map(type, [torch.add, Tensor.add, Tensor.__getitem__]))


@cython.final
cdef class Slot:
    """Stands for a tensor or a number of a record. `slot` gives the one object for each."""

    cdef readonly str kind
    cdef readonly Py_ssize_t index

    def __repr__(self):
        return f"{self.kind}{self.index}"


cdef dict slots = {"tensor": {}, "size": {}, "float": {}, "int": {}}


cpdef Slot slot(str kind, Py_ssize_t index):
    cdef dict known = slots[kind]
    cdef Slot found = known.get(index)
    if found is None:
        found = Slot()
        found.kind, found.index = kind, index
        found = known.setdefault(index, found)
    return found


cdef class TorchOperator:
    """One overload of PyTorch's, with its `roles` for numbers, by position and by keyword.

    `name` is its key in the table of operators, if it has one. `handler` names the recorder's
    method that runs it, if it is not simply run and written down.
    """

    cdef public object overload, call
    cdef public str name, handler
    cdef public dict roles
    cdef public bint is_view, detaches, mutates

    def __repr__(self):
        return f"TorchOperator({self.name})"


def unchanged(tensor):
    return tensor


def detached(tensor):
    return tensor.detach() if tensor.grad_fn is not None else tensor


def with_gradients(bint enabled, function, *arguments):
    """`torch.set_grad_enabled`, which Ctrl-C could stop on its way out."""
    before = is_grad_enabled()
    set_grad_enabled(enabled)
    try:
        return function(*arguments)
    finally:
        set_grad_enabled(before)


cdef class RecorderCore:
    """An operation is (operator, arguments, keywords, results, their types, gradients are on).

    Tensors, sizes and scalars are slots in it, whose values are in `tensors` and `numbers`. The
    root of a view is the slot whose memory it shows. Its flags hold for the view too.
    """

    cdef public list operations
    cdef readonly list tensors, roots, flags
    cdef readonly dict numbers, slots
    cdef readonly Watcher watcher
    cdef readonly bint trains, has_untracked
    cdef public object function, arguments  # the call of PyTorch's that the step is in
    cdef public object writer  # of a transcript, if one is wanted
    cdef dict operators, monitored
    cdef frozenset dtypes
    cdef int seen  # the flags of the arguments that have been encoded

    def __init__(self, Watcher watcher, dict operators, dict monitored, frozenset dtypes):
        self.watcher, self.operators, self.monitored = watcher, operators, monitored
        self.operations, self.tensors, self.roots, self.flags, self.slots = [], [], [], [], {}
        self.numbers, self.dtypes = {"size": [], "float": [], "int": []}, dtypes
        self.trains = is_grad_enabled()

    def record(self, function, *arguments):
        """The caller's hooks for saved tensors, such as a checkpoint's, do not see this call."""
        cdef FunctionMonitor monitor = self.monitor_type()
        monitor.recording = self
        cdef bint hides = self.trains and top_hooks(False) is not None
        functions, dispatches, had_gradients = count_function(), count_dispatch(), is_grad_enabled()
        if hides:
            push_hooks(detached, unchanged)
        try:
            push_function(monitor)
            push_dispatch(self)
            result = self.watcher.watch(function, *arguments)
            if is_grad_enabled() != had_gradients:
                self.watcher.note_effect("leaves gradients on or off")
            return result
        except BaseException as error:
            self.watcher.close_managers(error)
            set_grad_enabled(had_gradients)
            raise
        finally:
            while count_dispatch() > dispatches:
                pop_dispatch(None)
            while count_function() > functions:
                pop_function()
            if hides:
                pop_hooks()

    def within(self, function, args, keywords):
        """Records a call that the handler of an operator makes."""
        push_dispatch(self)
        try:
            return function(*args, **keywords)
        finally:
            pop_dispatch(None)

    cpdef Slot add(self, tensor, int flags, Py_ssize_t root=-1):
        cdef Slot made = slot("tensor", len(self.tensors))
        self.tensors.append(tensor)
        self.roots.append(made.index if root < 0 else root)
        self.flags.append(flags)
        self.slots[<size_t><PyObject*>tensor] = made
        return made

    cpdef Slot slot_of(self, tensor, bint tracks=False):
        """With `tracks`, a gradient may flow back into the tensor from where it is used."""
        cdef Slot found = self.slots.get(<size_t><PyObject*>tensor)
        cdef int seen = self.seen
        if found is None:
            found = self.on_new_tensor(tensor)
        elif tracks and (<int>self.flags[found.index] & UNTRACKED or self.watcher.runs_script):
            found = self.on_own_gradient(tensor, found) if tensor.requires_grad else found
        self.seen = seen | self.flags_of(found)
        return found

    cpdef int flags_of(self, Slot tensor):
        return <int>self.flags[tensor.index] | <int>self.flags[self.roots[tensor.index]]

    cdef object number(self, str kind, value):
        cdef list known = self.numbers[kind]
        known.append(value)
        return slot(kind, len(known) - 1)

    cdef object encode(self, value, int role, bint tracks):
        kind = type(value)
        if kind is int:
            if role == SCALAR:
                return self.number("int", value) if -ENDLESS <= value <= ENDLESS else value
            return self.number("size", value) if role == SIZE and 1 < value < ENDLESS else value
        if kind is float:
            return self.number("float", value) if role == SCALAR else value
        if kind is list or kind is tuple:
            return tuple([self.encode(item, role, tracks) for item in value])
        if isinstance(value, Tensor):
            return self.slot_of(value, tracks)
        if kind is complex:
            self.refuse("the step computes with complex numbers")
        return value

    cpdef tuple encoded(self, TorchOperator op, args, dict keywords):
        """The arguments, the keywords, whether gradients are on, and whether any of it varies."""
        cdef bint tracks = self.trains and is_grad_enabled() and not op.detaches
        cdef dict roles = op.roles
        self.seen = 0
        first = tuple([self.encode(a, roles.get(i, FIXED), tracks) for i, a in enumerate(args)])
        second = ()
        if keywords:
            second = tuple([
                (name, self.encode(value, roles.get(name, FIXED), tracks))
                for name, value in keywords.items()
            ])
        return first, second, tracks, self.seen & VARYING

    cpdef tuple write(self, TorchOperator op, tuple encoded, result):
        """Adds an operation, and gives the slots of its results."""
        args, keywords, tracks, varying = encoded
        cdef int flags = varying
        cdef Py_ssize_t root = self.roots[(<Slot>args[0]).index] if op.is_view else -1
        if self.trains and not tracks:
            flags |= UNTRACKED
            self.has_untracked |= op.overload is not None and not op.detaches
        cdef list made = [], dtypes = []
        for tensor in result if isinstance(result, (list, tuple)) else (result,):
            dtype = None if tensor is None else tensor.dtype
            if tensor is not None and dtype not in self.dtypes:
                self.on_other_type(op, tensor)
            made.append(self.add(tensor, flags, root))
            dtypes.append(dtype)
        results = tuple(made)
        self.operations.append((op, args, keywords, results, tuple(dtypes), tracks))
        return results

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        cdef dict keywords = kwargs or NO_KEYWORDS
        cdef TorchOperator op = self.operators.get(<size_t><PyObject*>overload)
        self.watcher.paused += 1
        try:
            if op is None:
                op = self.on_new_operator(overload)
            if self.writer is not None and self.function is None:
                self.writer.lines = None  # no function has led to this operator
            if op.handler is not None:
                return getattr(self, op.handler)(op, args, keywords)
            encoded = self.encoded(op, args, keywords)
            result = op.call(*args, **keywords)
            self.write(op, encoded, result)
            return result
        except Exception:
            # If the step catches it, the values have chosen its path.
            self.refuse("an operator of the step has raised an error")
            raise
        finally:
            self.watcher.paused -= 1


cdef class FunctionMonitor:
    """Sees the functions that pass through no operator. `monitored` names a method for each."""

    cdef RecorderCore recording

    def __torch_function__(self, function, types, args=(), kwargs=None):
        cdef RecorderCore recording = self.recording
        cdef dict keywords = kwargs or NO_KEYWORDS
        if recording.watcher.paused:
            return function(*args, **keywords)
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        method = recording.monitored.get(name)
        if method is not None:
            recording.watcher.paused += 1
            try:
                getattr(recording, method)(name, args, keywords)
            finally:
                recording.watcher.paused -= 1
        recording.function, recording.arguments = name, (args, keywords)
        writer = recording.writer
        question = None if writer is None else writer.ask(function, args, keywords)
        try:
            if type(function) in BUILTIN and method is None:
                result = recording.watcher.unwatched(function, args, keywords)
            else:
                result = function(*args, **keywords)
        finally:
            recording.function = recording.arguments = None
        if writer is not None:
            writer.answer(question, result)
            if not (getattr(function, "__module__", None) or "torch").startswith("torch"):
                writer.lines = None  # its own Python would not run again
        return result
