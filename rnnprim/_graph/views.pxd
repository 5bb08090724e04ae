from rnnprim._graph.tensor cimport Node


cpdef tuple solid(tuple shape)
cpdef Node reshape(Node x, tuple shape)
cpdef Node permute(Node x, order)
cpdef Node expand(Node x, tuple shape)
cpdef Node select(Node x, Py_ssize_t axis, start, tuple steps, tuple sizes)
cpdef Node concat(parts, Py_ssize_t axis)
