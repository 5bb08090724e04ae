"""Threaded copies between matrices of any strides and element types."""

cimport numpy as cnp

from rnnprim._core.arrays cimport view_of
from rnnprim._core.kernels cimport divide_up, rp_block, rp_kernels, rp_transposed, rp_view
from rnnprim._core.targets cimport active_kernels
from rnnprim._core.team cimport parallel_for, threads_for

cnp.import_array()

cdef enum:
    ELEMENT_COST = 16  # moving an element takes about as long as this many f32 operations
    BAND = 64  # rows are dealt out in multiples of this, so that threads share few cache lines


cdef struct Copy:
    const rp_kernels* kernels
    rp_view to, source
    Py_ssize_t rows  # of each task


cdef void copy_band(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef Copy* copy = <Copy*>context
    cdef Py_ssize_t first = index * copy.rows, rows = min(copy.rows, copy.to.rows - first)
    cdef rp_view to = rp_block(&copy.to, first, 0, rows, copy.to.columns)
    cdef rp_view source = rp_block(&copy.source, first, 0, rows, copy.to.columns)
    copy.kernels.convert(&to, &source)


def convert(cnp.ndarray to not None, cnp.ndarray source not None, float multiplier=1,
            float shift=0):
    """Copies one matrix to another. An 8-bit one holds round(value * multiplier + shift)."""
    cdef Copy copy
    view_of(to, &copy.to)
    view_of(source, &copy.source)
    if copy.to.rows != copy.source.rows or copy.to.columns != copy.source.columns:
        raise ValueError("the matrices differ in shape")
    if not to.size:
        return
    copy.kernels = active_kernels()
    copy.to.format.multiplier = copy.source.format.multiplier = multiplier
    copy.to.format.shift = copy.source.format.shift = shift
    cdef int threads = threads_for(<double>to.size * ELEMENT_COST)
    if copy.to.rows < threads * BAND <= copy.to.columns:
        copy.to, copy.source = rp_transposed(&copy.to), rp_transposed(&copy.source)
    copy.rows = divide_up(copy.to.rows, threads * BAND) * BAND
    with nogil:
        parallel_for(copy_band, &copy, divide_up(copy.to.rows, copy.rows), threads)
