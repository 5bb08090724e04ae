"""The steps that go element by element: checks, indexing, sorting and counting.

Indices are int64, and other values are f32 or int64 wherever they are computed on.
"""

from .maps import OPERATIONS

from libc.math cimport isnan
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from rnnprim._core.base.kernels cimport rp_view
from rnnprim._core.graph.steps cimport (
    FINISHED, REFUSED, RP_DO_add, RP_DO_copy, RP_DO_maximum, RP_DO_minimum,
    RP_DO_multiply, Outcome, Run, NativeStep,
)

ctypedef fused number:
    float
    int64_t


cdef class Check(NativeStep):
    """Fails unless each of a dense row of values is within its two numbers.

    `complaint(found, low, high)` words the error.
    """

    cdef object complaint
    cdef int64_t found

    def __cinit__(self, target, form, table, complaint, *_):
        self.complaint = complaint

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef const int64_t* values = <int64_t*>self.view(run, 0).data
        cdef Py_ssize_t index, low = self.numbers[0], high = self.numbers[1]
        for index in range(self.walk.shape[0]):
            if not low <= values[index] <= high:
                run.failed, self.found = <void*>self, values[index]
                return REFUSED
        return FINISHED

    cdef object error(self):
        return ValueError(self.complaint(self.found, self.numbers[0], self.numbers[1]))


cdef inline void copy_row(char* to, const char* source, Py_ssize_t size) noexcept nogil:
    """Rows of one element are common, and a call would cost several times their copy."""
    if size == 4:
        memcpy(to, source, 4)
    elif size == 8:
        memcpy(to, source, 8)
    else:
        memcpy(to, source, size)


cdef class Take(Check):
    """Checks the indices in the first place, and copies those rows of the second to the third.

    With an `operation` it scatters: each row of the third place goes to that row of the second.
    """

    cdef int operation
    cdef Py_ssize_t itemsize

    def __cinit__(self, target, form, table, complaint, operation, Py_ssize_t itemsize):
        self.operation, self.itemsize = OPERATIONS[operation] if operation else -1, itemsize

    cdef Outcome run(self, Run* run) noexcept nogil:
        if Check.run(self, run) != FINISHED:
            return REFUSED
        cdef const int64_t* indices = <int64_t*>self.view(run, 0).data
        cdef rp_view table = self.view(run, 1), rows = self.view(run, 2)
        cdef Py_ssize_t row, index, count = -self.numbers[0], size = self.itemsize * rows.columns
        cdef char* chosen
        cdef char* own
        for row in range(rows.rows):
            index, own = indices[row], rows.data + row * rows.row_stride
            chosen = table.data + (index + count if index < 0 else index) * table.row_stride
            if self.operation < 0:
                copy_row(own, chosen, size)
            elif self.operation == RP_DO_copy:
                copy_row(chosen, own, size)
            elif self.itemsize == 4:
                update(self.operation, <float*>chosen, <float*>own, rows.columns)
            else:
                update(self.operation, <int64_t*>chosen, <int64_t*>own, rows.columns)
        return FINISHED


cdef inline bint is_nan(number value) noexcept nogil:
    if number is float:
        return isnan(value)
    else:
        return False


cdef void update(int operation, number* to, number* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if operation == RP_DO_add:
            to[i] += values[i]
        elif operation == RP_DO_multiply:
            to[i] *= values[i]
        elif not (is_nan(to[i]) or operation == RP_DO_maximum and to[i] >= values[i]
                  or operation == RP_DO_minimum and to[i] <= values[i]):
            to[i] = values[i]


cdef inline bint precedes(number* values, int64_t first, int64_t second) noexcept nogil:
    cdef number a = values[first], b = values[second]
    if is_nan(a) != is_nan(b):
        return is_nan(b)
    return a < b or not a > b and first < second


cdef void sort_row(number* values, int64_t* order, Py_ssize_t count) noexcept nogil:
    """By Shell's sort, which needs no memory of its own."""
    cdef Py_ssize_t gap = count, index, place
    cdef int64_t moved
    for index in range(count):
        order[index] = index
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for index in range(gap, count):
            place, moved = index, order[index]
            while place >= gap and precedes(values, moved, order[place - gap]):
                order[place] = order[place - gap]
                place -= gap
            order[place] = moved


cdef class Argsort(NativeStep):
    """The order of each dense row of the first place, into the second."""

    cdef bint has_floats

    def __cinit__(self, target, form, table, bint has_floats):
        self.has_floats = has_floats

    cdef void resize(self) noexcept nogil:
        NativeStep.resize(self)
        self.work *= 50  # comparisons, each with a branch that is hard to predict

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef rp_view source = self.view(run, 0), to = self.view(run, 1)
        cdef Py_ssize_t row
        cdef char* values
        cdef int64_t* order
        for row in range(source.rows * share // shares, source.rows * (share + 1) // shares):
            values = source.data + row * source.row_stride
            order = <int64_t*>to.data + row * to.columns
            if self.has_floats:
                sort_row(<float*>values, order, source.columns)
            else:
                sort_row(<int64_t*>values, order, source.columns)


cdef void add_up(const number* values, number* sums, Py_ssize_t count) noexcept nogil:
    cdef number total = values[0]
    cdef Py_ssize_t index
    sums[0] = total
    for index in range(1, count):
        if number is float:
            total += values[index]
        else:
            total = <int64_t>(<uint64_t>total + <uint64_t>values[index])
        sums[index] = total


cdef class CumulativeSum(NativeStep):
    """The sums so far along each dense row of the first place, into the second."""

    cdef bint has_floats

    def __cinit__(self, target, form, table, bint has_floats):
        self.has_floats = has_floats

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef rp_view source = self.view(run, 0), to = self.view(run, 1)
        cdef Py_ssize_t row
        cdef char* values
        cdef char* sums
        for row in range(source.rows * share // shares, source.rows * (share + 1) // shares):
            values, sums = source.data + row * source.row_stride, to.data + row * to.row_stride
            if self.has_floats:
                add_up(<float*>values, <float*>sums, source.columns)
            else:
                add_up(<int64_t*>values, <int64_t*>sums, source.columns)


cdef class Numbers(NativeStep):
    """Writes its numbers to a dense row; or, if it `counts`, 0, 1, 2 and so on."""

    cdef bint counts

    def __cinit__(self, target, form, table, bint counts):
        self.counts = counts

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef int64_t* to = <int64_t*>self.view(run, 0).data
        cdef Py_ssize_t index
        for index in range(self.walk.shape[0]):
            to[index] = index if self.counts else self.numbers[index]
        return FINISHED


cdef class Nonzero(NativeStep):
    """Lists where the first place is true in the second, and puts their count in the third."""

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef const uint8_t* mask = <uint8_t*>self.view(run, 0).data
        cdef int64_t* places = <int64_t*>self.view(run, 1).data
        cdef Py_ssize_t index, count = 0
        for index in range(self.walk.shape[0]):
            places[count] = index
            count += mask[index] != 0
        (<int64_t*>self.view(run, 2).data)[0] = count
        return FINISHED
