from rnnprim._core.base.kernels cimport (
    rp_activations, rp_cell, rp_dots, rp_format, rp_kernels, rp_matrix, rp_size_of,
)


# The matrices of one direction of one layer, each in its own precision. NULL ones are absent.
cdef struct Matrices:
    const rp_matrix* input
    const rp_matrix* recurrent
    const rp_matrix* late  # the recurrent weights of the cell's late gates
    const rp_matrix* projection


# One direction of one layer.
cdef struct Layer:
    const rp_cell* cell
    Matrices weights
    Py_ssize_t inputs, hidden, gate_stride  # a gate's units are padded to its stride
    Py_ssize_t outputs, state_size  # widths of the h that a step gives and takes
    Py_ssize_t block  # units in a block, if the recurrent weights are cut (see leap.pyx); else 0
    bint leaps_alone  # the kernels can take one row through many leaping steps
    bint is_plain  # as the loops for small layers need: f32 h, the usual activations, no extras
    float* bias  # padded like the gates, then the bias of zh where the cell keeps it
    float* peephole


cdef struct Stack:
    const rp_kernels* kernels
    rp_activations activations
    const rp_format* fixed  # the data format of static int8, or NULL
    const Layer* layers  # [level * directions + direction]
    Py_ssize_t levels, directions
    bint reverse  # the only direction runs right to left
    bint adds_directions  # where two meet, they are added and not put side by side
    bint separate  # they meet only above the top layer
    bint narrows  # some matrix needs room for a narrowed operand
    # The arrays of a call have one shape for all layers, so the layers agree on these.
    const rp_cell* cell
    Py_ssize_t hidden, outputs, state_size
    Py_ssize_t widest, gate_columns  # the most columns of any left operand, and of any z
    double weights  # their count, in all
    char turn  # flips at each call of a large network; a hint, so races do no harm


cdef inline bint runs_leftwards(const Stack* stack, Py_ssize_t direction) noexcept nogil:
    return direction == 1 or stack.reverse


cdef inline double bytes_of(const rp_matrix* m) noexcept nogil:
    return <double>m.depth * m.columns * rp_size_of(rp_dots[<int>m.precision].type)


cdef int read_matrices(tuple matrices, Matrices* to) except -1
cdef int read_activations(list activations, bint standard, rp_activations* to) except -1
cdef const rp_cell* cell_named(const rp_kernels* kernels, str name) except NULL
