/* Reads the variables and the operand stack of a frame that is being traced.
 *
 * CPython has no public way to do that, so this follows each version's own layout. With any other
 * version every frame looks empty, which the watcher's test of itself finds out.
 */
#ifndef RNNPRIM_FRAMES_H
#define RNNPRIM_FRAMES_H

#include <Python.h>
#include <frameobject.h>

#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x03100000
#ifndef Py_BUILD_CORE
#define Py_BUILD_CORE 1
#endif
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif
#endif

/* rp_frame_height: how many entries are in use, first the variables and then the stack.
 *     Versions 3.12 and 3.13 do not keep this up to date: see bytecode.py.
 * rp_frame_entry: a borrowed reference to one, or NULL if it holds no object.
 * rp_frame_offset: the instruction that is about to run, in bytes. */
#if PY_VERSION_HEX < 0x030B0000

static inline int rp_frame_height(PyFrameObject *frame) {
    return (int)(frame->f_valuestack - frame->f_localsplus) + frame->f_stackdepth;
}
static inline PyObject *rp_frame_entry(PyFrameObject *frame, int index) {
    return frame->f_localsplus[index];
}
static inline int rp_frame_offset(PyFrameObject *frame) { return 2 * frame->f_lasti; }

#elif PY_VERSION_HEX < 0x030E0000

static inline int rp_frame_height(PyFrameObject *frame) { return frame->f_frame->stacktop; }
static inline PyObject *rp_frame_entry(PyFrameObject *frame, int index) {
    return frame->f_frame->localsplus[index];
}
static inline int rp_frame_offset(PyFrameObject *frame) { return PyFrame_GetLasti(frame); }

#elif PY_VERSION_HEX < 0x03100000

static inline int rp_frame_height(PyFrameObject *frame) {
    _PyInterpreterFrame *inner = frame->f_frame;
    return inner->stackpointer ? (int)(inner->stackpointer - inner->localsplus) : 0;
}
/* The two lowest bits are a tag, and both are set in a plain integer. */
static inline PyObject *rp_frame_entry(PyFrameObject *frame, int index) {
    uintptr_t bits = frame->f_frame->localsplus[index].bits, tag = 3;
    return (bits & tag) == tag ? NULL : (PyObject *)(bits & ~tag);
}
static inline int rp_frame_offset(PyFrameObject *frame) { return PyFrame_GetLasti(frame); }

#else

static inline int rp_frame_height(PyFrameObject *frame) { return 0; }
static inline PyObject *rp_frame_entry(PyFrameObject *frame, int index) { return NULL; }
static inline int rp_frame_offset(PyFrameObject *frame) { return -1; }

#endif

/* Stops the trace function from being called, and lets it be called again. The two nest. */
#if PY_VERSION_HEX < 0x030B0000
static inline void rp_suspend_tracing(void) { PyThreadState_Get()->tracing++; }
static inline void rp_resume_tracing(void) {
    PyThreadState *thread = PyThreadState_Get();
    thread->tracing--;
    thread->cframe->use_tracing = thread->c_tracefunc || thread->c_profilefunc;
}
#else
static inline void rp_suspend_tracing(void) { PyThreadState_EnterTracing(PyThreadState_Get()); }
static inline void rp_resume_tracing(void) { PyThreadState_LeaveTracing(PyThreadState_Get()); }
#endif

/* Spares the events at each line, where that is cheap to ask for. */
static inline void rp_frame_skip_lines(PyFrameObject *frame) {
#if PY_VERSION_HEX < 0x030C0000
    frame->f_trace_lines = 0;
#endif
}

/* Asks for an event before each instruction of the frame. Gives -1 after an error. */
static inline int rp_frame_follow(PyFrameObject *frame) {
#if PY_VERSION_HEX < 0x030C0000
    frame->f_trace_opcodes = 1;
    return 0;
#else
    /* The request takes effect only in a frame that has a trace function of its own. */
    PyObject *object = (PyObject *)frame, *own = PyObject_GetAttrString(object, "f_trace");
    if (!own) return -1;
    int lacks = own == Py_None, status = 0;
    Py_DECREF(own);
    if (lacks) status |= PyObject_SetAttrString(object, "f_trace", Py_True);
    status |= PyObject_SetAttrString(object, "f_trace_opcodes", Py_True);
    if (lacks) status |= PyObject_SetAttrString(object, "f_trace", Py_None);
    return status;
#endif
}

/* Version 3.12 gives those events only to a trace function that is set after some frame asked. */
static inline int rp_prepare_following(void) {
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030D0000
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    PyObject *before = frame ? PyObject_GetAttrString(frame, "f_trace_opcodes") : NULL;
    if (!before) return frame ? -1 : 0;
    int status = PyObject_SetAttrString(frame, "f_trace_opcodes", Py_True);
    status |= PyObject_SetAttrString(frame, "f_trace_opcodes", before);
    Py_DECREF(before);
    return status;
#else
    return 0;
#endif
}

#endif
