# cython: language_level=3, boundscheck=False
"""Feeds a stream one frame at a time without the GIL, as an audio callback would."""

cimport rnnprim.api as rp


cdef int on_frame(rp.Stream* stream, const float[::1] frame, float[::1] y) noexcept nogil:
    """Allocates nothing, takes no lock, and stays on this thread."""
    return rp.step(stream, &frame[0], frame.shape[0], &y[0], y.shape[0], NULL)


def process(stream, const float[:, ::1] frames not None, float[:, ::1] out not None):
    """Runs `frames`, (steps, inputs), through a stream of batch 1 into `out`, (steps, outputs)."""
    cdef rp.Stream* handle = rp.stream_of(stream)  # valid while `stream` lives
    cdef Py_ssize_t step
    cdef int status = rp.OK
    if out.shape[0] != frames.shape[0]:
        raise ValueError(f"out has {out.shape[0]} rows; expected {frames.shape[0]}")
    with nogil:
        for step in range(frames.shape[0]):
            status = on_frame(handle, frames[step], out[step])
            if status != rp.OK:
                break
    if status != rp.OK:
        raise ValueError(rp.status_message(status).decode())
