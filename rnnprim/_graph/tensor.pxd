cdef class Node:
    cdef readonly str kind
    cdef readonly object params, dtype, size, serial
    cdef readonly tuple args, shape
    cdef readonly Py_ssize_t ndim, pieces
    cdef readonly bint is_constant
    cdef readonly dict kept
    cdef public object origin
    cdef object __weakref__


cpdef object size_of(shape)
cpdef Node node(str kind, params, args, tuple shape, dtype)
cpdef Node constant(value)
cpdef list ancestors(results, stop=*)
