"""A part of a call whose sizes are all known at its start, and the tape that computes them."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcmp, memcpy

from rnnprim._core.base.memory cimport borrow, give_back
from rnnprim._core.graph.steps cimport (
    KEEPS, RP_GRADUAL_MODE, RP_STATUS_FLAGS, SHORT_OF_MEMORY, rp_get_float_mode, rp_set_float_mode,
)

cnp.import_array()

cdef extern from * nogil:
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t* result)
    bint multiply_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* result)

cdef enum Instruction:
    ADD, MULTIPLY, FLOOR_DIVIDE, MINIMUM, MAXIMUM, EQUAL

INSTRUCTIONS = {"add": ADD, "multiply": MULTIPLY, "floor_divide": FLOOR_DIVIDE, "minimum": MINIMUM,
                "maximum": MAXIMUM, "equal": EQUAL}

cdef enum:
    LINE = 64  # bytes, at which each slot starts; a vector may be read past the last one


cdef Integers numbers_of(cnp.ndarray array) noexcept:
    return Integers(<int64_t*>array.data, array.shape[0])


cdef bint evaluate(Integers code, int64_t* registers) noexcept nogil:
    """False if a size passes 64 bits, or a divisor breaks its condition of being positive."""
    cdef const int64_t* instruction = code.data
    cdef int64_t a, b
    cdef int64_t* result
    while instruction < code.data + code.count:
        result = registers + instruction[1]
        a, b = registers[instruction[2]], registers[instruction[3]]
        if instruction[0] == MULTIPLY:
            if multiply_overflows(a, b, result):
                return False
        elif instruction[0] == ADD:
            if add_overflows(a, b, result):
                return False
        elif instruction[0] == FLOOR_DIVIDE:
            if b <= 0:
                return False
            result[0] = a // b - 1 if a % b < 0 else a // b
        elif instruction[0] == EQUAL:
            result[0] = a == b
        else:
            result[0] = min(a, b) if instruction[0] == MINIMUM else max(a, b)
        instruction += 4
    return True


cdef inline int64_t whole_lines(int64_t size) noexcept nogil:
    return (size + LINE - 1) & -LINE


@cython.final
cdef class Stage:
    """It starts from a report: the bytes `expected`, or else int64 sizes for `reads` registers.

    `code` has an operation, a result and two operands for each instruction; `conditions` a register
    and its two bounds for each; `patches` a place in the table and its register for each; and
    `slots` the register with the bytes of each slot, whose bases start at `first_slot`.
    """

    def __cinit__(self, StepList steps not None, Py_ssize_t first_read, Py_ssize_t reads,
                  bytes expected, Py_ssize_t first_slot, code, conditions, patches, slots):
        self.steps, self.first_read, self.reads = steps, first_read, reads
        self.kept, self.first_slot = (code, conditions, patches, slots), first_slot
        self.code, self.conditions = numbers_of(code), numbers_of(conditions)
        self.patches, self.slots = numbers_of(patches), numbers_of(slots)
        self.expected, self.report_bytes = expected, 8 * reads
        if expected is not None:
            self.expected_data, self.report_bytes = expected, len(expected)

    def __dealloc__(self):
        give_back(self.arena)

    cdef bint has_read(self, const int64_t* registers, const char* report,
                       Py_ssize_t size) noexcept nogil:
        """Whether the report is that of its last `read`."""
        cdef const void* last = self.expected_data
        if last == NULL:
            last = registers + self.first_read
        return size == self.report_bytes and not memcmp(last, report, size)

    cdef bint read(self, int64_t* registers, const char* report, Py_ssize_t size) noexcept nogil:
        """Computes its sizes, and tells whether they meet its conditions."""
        cdef Py_ssize_t index
        cdef const int64_t* condition
        self.is_filled = False
        if self.expected_data or size != self.report_bytes:
            return self.has_read(registers, report, size)
        memcpy(registers + self.first_read, report, size)
        if not evaluate(self.code, registers):
            return False
        for index in range(0, self.conditions.count, 3):
            condition = self.conditions.data + index
            if not condition[1] <= registers[condition[0]] <= condition[2]:
                return False
        return True

    cdef bytes last_report(self, const int64_t* registers):
        if self.expected is not None:
            return self.expected
        return (<char*>(registers + self.first_read))[: self.report_bytes]

    cdef void fill(self, const int64_t* registers, int64_t* table) noexcept nogil:
        """Gives the steps the sizes that it has read."""
        cdef Py_ssize_t index
        if self.is_filled:
            return
        for index in range(0, self.patches.count, 2):
            table[self.patches.data[index]] = registers[self.patches.data[index + 1]]
        self.steps.resize()
        self.slot_bytes, self.is_filled = 0, True
        for index in range(self.slots.count):
            self.slot_bytes += whole_lines(registers[self.slots.data[index]])

    cdef bint reserve(self) noexcept nogil:
        """Borrows an arena, unless it still has one that is large enough."""
        cdef double size = self.slot_bytes + self.steps.scratch
        if size > self.capacity:
            self.release()
            self.arena = <char*>borrow(size + LINE)
            self.capacity = size if self.arena else 0
        return size <= self.capacity

    cdef Outcome run(self, const int64_t* registers, Run* run) noexcept nogil:
        """The stage is filled. Its arena lasts until `release`, since later stages read it."""
        if not self.reserve():
            return SHORT_OF_MEMORY
        cdef Py_ssize_t index
        run.scratch = self.arena
        for index in range(self.slots.count):
            run.bases[self.first_slot + index] = <uintptr_t>run.scratch
            run.scratch += whole_lines(registers[self.slots.data[index]])
        run.callers_mode, run.mode = rp_get_float_mode(), KEEPS
        if run.callers_mode & ~RP_STATUS_FLAGS != RP_GRADUAL_MODE:
            rp_set_float_mode(RP_GRADUAL_MODE)
        cdef Outcome outcome = self.steps.run(run)
        rp_set_float_mode(run.callers_mode)
        return outcome

    cdef void release(self) noexcept nogil:
        give_back(self.arena)
        self.arena, self.capacity = NULL, 0
