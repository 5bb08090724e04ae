# Arrays of any type to and from the floats that the Cython interface has for all of them.
from libc.math cimport ldexp, rintf
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.string cimport memcpy

from rnnprim._core.base.kernels cimport RP_F16, RP_F32, rp_format, rp_view
from rnnprim._core.graph.carrier cimport CarriedArray


cdef inline bint fits_port(const CarriedArray* port, const float* values) noexcept nogil:
    """Whether each float is a value of the port's type."""
    cdef int bits = 1 if port.kind == b"b" else 8 * port.itemsize
    cdef double past = ldexp(1, bits - 1 if port.kind == b"i" else bits)
    cdef double low = -past if port.kind == b"i" else 0
    cdef Py_ssize_t i
    for i in range(0 if port.kind == b"f" else port.size):
        if not (low <= values[i] < past and rintf(values[i]) == values[i]):
            return False
    return True


cdef inline void copy_floats(const CarriedArray* port, void* to, Py_ssize_t to_size,
                             const void* source, Py_ssize_t source_size) noexcept nogil:
    """As many as the port has. Those of two bytes are float16."""
    cdef rp_view a = rp_view(<char*>to, 1, port.size, 0, to_size,
                             rp_format(RP_F16 if to_size == 2 else RP_F32, 1, 0))
    cdef rp_view b = rp_view(<char*>source, 1, port.size, 0, source_size,
                             rp_format(RP_F16 if source_size == 2 else RP_F32, 1, 0))
    if port.size and to_size == source_size:
        memcpy(to, source, to_size * port.size)
    elif port.size:
        port.kernels.convert(&a, &b)


cdef inline void write_port(const CarriedArray* port, const float* values) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint64_t value
    if port.kind == b"f":
        copy_floats(port, port.data, port.itemsize, values, 4)
        return
    for i in range(port.size):
        value = <uint64_t><int64_t>values[i] if values[i] < 0 else <uint64_t>values[i]
        if port.itemsize == 1:
            (<uint8_t*>port.data)[i] = <uint8_t>value
        elif port.itemsize == 2:
            (<uint16_t*>port.data)[i] = <uint16_t>value
        elif port.itemsize == 4:
            (<uint32_t*>port.data)[i] = <uint32_t>value
        else:
            (<uint64_t*>port.data)[i] = value


cdef inline int64_t integer_at(const CarriedArray* port, Py_ssize_t i) noexcept nogil:
    cdef bint has_sign = port.kind == b"i"
    if port.itemsize == 1:
        return (<int8_t*>port.data)[i] if has_sign else <int64_t>(<uint8_t*>port.data)[i]
    if port.itemsize == 2:
        return (<int16_t*>port.data)[i] if has_sign else <int64_t>(<uint16_t*>port.data)[i]
    if port.itemsize == 4:
        return (<int32_t*>port.data)[i] if has_sign else <int64_t>(<uint32_t*>port.data)[i]
    return (<int64_t*>port.data)[i]


cdef inline bint fits_floats(const CarriedArray* port) noexcept nogil:
    """Whether floats hold all of its values exactly."""
    cdef Py_ssize_t i
    cdef int64_t value
    for i in range(0 if port.kind == b"f" else port.size):
        value = integer_at(port, i)
        if (value < 0 and port.kind != b"i" or <float>value >= ldexp(1, 63)
                or <int64_t><float>value != value):
            return False
    return True


cdef inline void read_port(const CarriedArray* port, float* values) noexcept nogil:
    cdef Py_ssize_t i
    if port.kind != b"f":
        for i in range(port.size):
            values[i] = <float>integer_at(port, i)
    else:
        copy_floats(port, values, 4, port.data, port.itemsize)
