"""Follows a call's Python, instruction by instruction, on this thread alone.

It reports each instruction that might change an object, before it runs and with its operands. It
also tells which objects are *fresh*: made during the call, so that changing them changes nothing
that was there before. A debugger or a coverage tool goes on getting its own events.
"""

from collections import defaultdict

from cpython.iterator cimport PyIter_Check
from cpython.object cimport Py_TYPE, PyObject_TypeCheck, PyTypeObject


cdef extern from "frames.h":
    int rp_frame_height(PyFrameObject* frame)
    PyObject* rp_frame_entry(PyFrameObject* frame, int index)
    int rp_frame_offset(PyFrameObject* frame)
    void rp_frame_skip_lines(PyFrameObject* frame)
    int rp_prepare_following() except -1
    void rp_suspend_tracing()
    void rp_resume_tracing()
    int rp_frame_follow(PyFrameObject* frame) except -1

    enum:
        PyTrace_CALL
        PyTrace_RETURN
        PyTrace_OPCODE

    ctypedef struct ThreadState "PyThreadState":
        Py_tracefunc c_tracefunc
        PyObject* c_traceobj

    ThreadState* PyThreadState_Get()
    void PyEval_SetTrace(Py_tracefunc function, PyObject* argument)
    object code_of "(PyObject*)PyFrame_GetCode"(PyFrameObject* frame)
    Py_ssize_t Py_REFCNT(PyObject* value)
    bint PyFunction_Check(PyObject* value)
    PyObject* class_attribute "_PyType_Lookup"(PyTypeObject* kind, object name)
    bint PyMethod_Check(PyObject* value)
    PyObject* PyMethod_GET_FUNCTION(PyObject* value)


cdef enum:
    MOST_ROUTINES = 4096
    MOST_LOADED = 2  # variables that one instruction puts on the stack


cdef class Routine:
    """What to do in the frames of one code object.

    `actions` has an entry for every two bytes of the code: None, or the name of a method of the
    watcher, how many entries of the stack it gets, and a detail. A negative count stands for the
    variable with the index `~count`. Without `actions`, the code is trusted. `on_entry` names a
    method that gets the arguments, and tells whether the functions that this one calls are too. If
    it is empty, they always are. `depths`, where frames do not tell it, has the depth of the stack
    before each instruction.
    """

    cdef object code
    cdef tuple actions, depths
    cdef str on_entry
    cdef int arguments, variables

    def __init__(self, code, actions, depths, on_entry, arguments, variables):
        self.code, self.actions, self.depths, self.on_entry = code, actions, depths, on_entry
        self.arguments, self.variables = arguments, variables


cdef list entries(PyFrameObject* frame, int start, int stop):
    cdef list found = []
    cdef int index
    for index in range(max(start, 0), stop):
        if rp_frame_entry(frame, index) != NULL:
            found.append(<object>rp_frame_entry(frame, index))
    return found


cdef list arguments_of(Routine routine, PyFrameObject* frame):
    """By their names, since one that an inner function reads lies in a cell."""
    variables = (<object>frame).f_locals
    return [variables.get(name) for name in routine.code.co_varnames[: routine.arguments]]


cdef int on_event(PyObject* own, PyFrameObject* frame, int event, PyObject* value) except -1:
    cdef Watcher watcher = <Watcher>own
    if event == PyTrace_OPCODE:
        return 0 if watcher.paused or watcher.silent != NULL else watcher.step(frame)
    if watcher.outer != NULL and watcher.outer(<PyObject*>watcher.outer_argument, frame, event,
                                               value):
        return -1
    if event == PyTrace_CALL and watcher.outer == NULL:
        rp_frame_skip_lines(frame)
    if event == PyTrace_RETURN and frame == watcher.silent:
        watcher.silent = NULL
    elif event == PyTrace_CALL and not watcher.paused and watcher.silent == NULL:
        watcher.enter(frame)
    return 0


cdef class Watcher:
    """A subclass has `read(code, globals)`, which gives a `Routine`, and the methods that it names.

    `routines` keeps those, and `harmless` has callables that need no report, both by id. Objects of
    the type `ignored` are never fresh. While `paused` is not zero nothing is reported. The next
    instance of the class `constructing` that a function gets first is fresh. `runs_script` is for
    the subclass to set, once TorchScript has been called. It puts in `memoized` the code of
    functions that run only when a cache lacks their result.
    """

    def __init__(self, dict routines, dict harmless, ignored):
        self.routines, self.harmless, self.ignored, self.fresh = routines, harmless, ignored, {}
        self.memoized = set()

    def watch(self, function, *arguments):
        cdef ThreadState* thread = PyThreadState_Get()
        if not PyFunction_Check(<PyObject*>function):
            self.on_call("plain", function, *arguments)
        self.outer, self.silent = thread.c_tracefunc, NULL
        self.outer_argument = None if thread.c_traceobj == NULL else <object>thread.c_traceobj
        cdef PyObject* outer_argument = thread.c_traceobj
        rp_prepare_following()
        PyEval_SetTrace(<Py_tracefunc>on_event, <PyObject*>self)
        try:
            result = function(*arguments)
        finally:
            was_replaced = thread.c_traceobj != <PyObject*>self
            if not was_replaced:
                PyEval_SetTrace(self.outer, outer_argument)
        if was_replaced:
            self.on_lost()
        return result

    cdef close_managers(self, error):
        """PyTorch steps out of a mode in a `with`. If Ctrl-C has stopped that on its way out, it
        would push the mode again when it is collected."""
        traceback = error.__traceback__
        while traceback is not None:
            if traceback.tb_frame.f_globals.get("__name__") == "contextlib":
                generator = getattr(traceback.tb_frame.f_locals.get("self"), "gen", None)
                if getattr(generator, "__name__", None) == "_pop_mode_temporarily":
                    generator.close()
            traceback = traceback.tb_next

    cdef object unwatched(self, function, args, keywords):
        """Calls what is known to run none of the user's Python. Any events would only cost time."""
        if self.outer != NULL:
            return function(*args, **keywords)
        rp_suspend_tracing()
        try:
            return function(*args, **keywords)
        finally:
            rp_resume_tracing()

    cdef object routine_of(self, code, PyFrameObject* frame):
        routine = self.routines.get(<size_t><PyObject*>code)
        if routine is None:
            if len(self.routines) > MOST_ROUTINES:
                self.routines.clear()
            routine = self.read(code, (<object>frame).f_globals)
            self.routines[<size_t><PyObject*>code] = routine
        return routine

    cdef int note(self, PyObject* value) except -1:
        """What only the frame holds is fresh. It is kept, so that its id stays its own."""
        if value == NULL or Py_REFCNT(value) != 1:
            return 0
        if not isinstance(<object>value, (tuple, int, float, str, slice)):
            if not PyObject_TypeCheck(<object>value, <PyTypeObject*>self.ignored):
                self.fresh[<size_t>value] = <object>value
        return 0

    cdef int enter(self, PyFrameObject* frame) except -1:
        cdef Routine routine = self.routine_of(code_of(frame), frame)
        cdef int index
        if routine.actions is not None:
            for index in range(routine.arguments):
                self.note(rp_frame_entry(frame, index))
        if self.constructing is not None and routine.arguments:
            instance = arguments_of(routine, frame)[0]
            if type(instance) is self.constructing:
                self.fresh[<size_t><PyObject*>instance] = instance
        self.constructing = None
        if self.memoized and routine.code in self.memoized:
            self.on_cache_miss()
        if routine.on_entry is not None:
            name = routine.on_entry
            if not name or getattr(self, name)(*arguments_of(routine, frame)):
                self.silent = frame
                return 0
        return 0 if routine.actions is None else rp_frame_follow(frame)

    cdef int step(self, PyFrameObject* frame) except -1:
        cdef Routine routine = self.routine_of(code_of(frame), frame)
        cdef int height = rp_frame_height(frame), offset = rp_frame_offset(frame), count, index
        cdef PyObject* value
        if routine.actions is None or not 0 <= offset < 2 * len(routine.actions):
            return 0
        if routine.depths is not None:
            height = routine.variables + <int>routine.depths[offset // 2]
        for index in range(max(height - MOST_LOADED, routine.variables), height):
            self.note(value := rp_frame_entry(frame, index))
            if value != NULL and PyIter_Check(<object>value) and <size_t>value not in self.fresh:
                self.on_iterator(<object>value)
        action = routine.actions[offset // 2]
        if action is None:
            return 0
        name, count, detail = <tuple>action
        if count < 0:
            operands = entries(frame, ~count, ~count + 1)
        elif count == 0:
            operands = [(<object>frame).f_globals]
        else:
            operands = entries(frame, height - count, height)
        if name == "on_property":  # one whose getter is compiled is a call
            value = class_attribute(Py_TYPE(operands[0]), detail) if operands else NULL
            if value == NULL or not isinstance(<object>value, property):
                return 0
            getter = (<object>value).fget
            if getter is None or PyFunction_Check(<PyObject*>getter):
                return 0
            name, detail, operands = "on_call", "plain", [getter, *operands]
        elif name == "on_lookup":
            if not operands or not PyObject_TypeCheck(operands[0], <PyTypeObject*>defaultdict):
                return 0
        elif name == "on_identity":
            if not PyObject_TypeCheck(operands[1], <PyTypeObject*>self.ignored):
                return 0
        elif name == "on_call":
            value = <PyObject*>operands[0]
            value = PyMethod_GET_FUNCTION(value) if PyMethod_Check(value) else value
            if PyFunction_Check(value) or <size_t>value in self.harmless:
                return 0
            method = type(<object>value).__call__ if callable(<object>value) else None
            if PyFunction_Check(<PyObject*>method):
                return 0
        getattr(self, name)(detail, *operands)
        return 0
