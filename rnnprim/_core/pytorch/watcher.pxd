from cpython.object cimport PyObject
from cpython.pystate cimport Py_tracefunc, PyFrameObject


cdef class Watcher:
    cdef public int paused
    cdef public bint runs_script
    cdef public object constructing
    cdef readonly dict fresh
    cdef readonly set memoized
    cdef dict routines, harmless
    cdef object ignored
    cdef Py_tracefunc outer
    cdef object outer_argument
    cdef PyFrameObject* silent

    cdef object unwatched(self, function, args, keywords)
    cdef close_managers(self, error)
    cdef object routine_of(self, code, PyFrameObject* frame)
    cdef int note(self, PyObject* value) except -1
    cdef int enter(self, PyFrameObject* frame) except -1
    cdef int step(self, PyFrameObject* frame) except -1
