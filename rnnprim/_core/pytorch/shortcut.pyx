"""Takes the commonest short calls of a module straight to the core.

Those are f32 calls on plain tensors, of a size that the module has met before. All others,
and all that are wrong in any way, go to the runner's `call`, which has every check.
"""

import torch

cimport numpy as cnp
from libc.string cimport memcmp

from rnnprim._core.base.kernels cimport RP_F32
from rnnprim._core.base.targets cimport active
from rnnprim._core.pytorch.tensors cimport Strided, array_over, read_tensor, transform_in_force

from rnnprim._core.base import team
from rnnprim._core.pytorch import private
from rnnprim._core.pytorch.tensors import array_of

cnp.import_array()

# The ways to run a call. rnnprim/torch/_layers/__init__.py has the rule that chooses.
cpdef enum:
    IN_TORCH  # PyTorch's own code
    PER_CALL  # weights that are packed for this call
    KEPT  # packed weights that are kept from call to call
    IN_PLACE  # one step, on the weights where they lie

SHORT = "the call is too short to gain"

cdef object Tensor = torch.Tensor, from_numpy = torch.from_numpy
cdef object float32 = torch.float32, float64 = torch.float64
cdef object is_grad_enabled = torch.is_grad_enabled, get_num_threads = torch.get_num_threads
cdef object in_any_autocast = private.in_any_autocast
cdef object in_function_mode = private.in_function_mode
cdef object swap_caller_limit = team.swap_caller_limit
cdef object count_of_writes = private.count_of_writes
cdef str PARAMETERS = private.PARAMETERS, FLAT_WEIGHTS = private.FLAT_WEIGHTS
cdef str NAMES = private.FLAT_WEIGHT_NAMES, REFERENCES = private.FLAT_WEIGHT_REFERENCES
cdef object UNUSUAL = object()


cdef class WeightStamp:
    """Tells whether tensors still have the memory, and the count of writes, that they had.

    A write through `.data` is not counted, nor is one to a tensor made in inference mode.
    """

    cdef list marks

    def __init__(self, weights):
        # Holding on to the memory keeps a later tensor from getting the same address.
        self.marks = [
            (w.data_ptr(), None if w.is_inference() else count_of_writes(w), w.detach())
            for w in weights
        ]

    cpdef bint matches(self, list weights) except -1:
        cdef Py_ssize_t index
        cdef tuple mark
        if len(weights) != len(self.marks):
            return False
        for index in range(len(weights)):
            weight, mark = weights[index], self.marks[index]
            if not isinstance(weight, Tensor) or weight.data_ptr() != mark[0]:
                return False
            if mark[1] is not None and count_of_writes(weight) != mark[1]:
                return False
        return True


cdef bint equals(object tensor, cnp.ndarray copy) except -1:
    cdef Strided values
    if not read_tensor(tensor, &values):
        return False
    cdef cnp.ndarray now = cnp.PyArray_GETCONTIGUOUS(array_over(&values, tensor))
    return (now.descr is copy.descr and cnp.PyArray_SAMESHAPE(now, copy)
            and memcmp(now.data, copy.data, cnp.PyArray_NBYTES(copy)) == 0)


cdef class KeptNetwork:
    """A network, with the means to tell that it was packed from certain weights, for a dtype.

    If it `trusts` a stamp, weights that match it are not read. If it `compares`, others are
    compared with a copy, which takes a fraction of the time of packing them.
    """

    cdef readonly object network
    cdef object dtype, target
    cdef WeightStamp stamp
    cdef list copies

    def __init__(self, network, dtype, list weights not None, bint trusts, bint compares):
        self.network, self.dtype, self.target = network, dtype, active()
        self.stamp = WeightStamp(weights) if trusts else None
        self.copies = [array_of(weight).copy() for weight in weights] if compares else None

    cpdef bint holds(self, list weights, dtype) except -1:
        cdef Py_ssize_t index
        if dtype is not self.dtype or active() is not self.target:
            return False
        if self.stamp is not None and self.stamp.matches(weights):
            return True
        if self.copies is None or len(weights) != len(self.copies):
            return False
        for index in range(len(weights)):
            if not equals(weights[index], self.copies[index]):
                return False
        return True


cdef class ModuleSetup:
    """What is known of a module for as long as the ISA and some of its attributes stay."""

    cdef list attributes, shapes
    cdef object target
    cdef bint is_cell, is_lstm, batch_first, computes_weights, drops
    cdef readonly object options, stepper
    cdef readonly dict ways  # for each (steps, rows, needs gradients) that has come

    def __init__(self, module, names, options, stepper):
        self.attributes = [(name, module.__dict__.get(name)) for name in names]
        self.options, self.stepper, self.ways = options, stepper, {}
        self.is_cell, self.is_lstm = options.is_cell, options.settings.cell == "lstm"
        self.batch_first, self.target = options.batch_first, active()
        self.computes_weights = options.computes_weights
        self.shapes, self.drops = options.weight_shapes(), options.dropout != 0

    cpdef bint fits(self, dict attributes) except -1:
        cdef tuple pair
        for pair in self.attributes:
            if attributes.get(pair[0]) is not pair[1]:
                return False
        return active() is self.target


cdef list parameters_of(ModuleSetup setup, dict attributes):
    """The weights that PyTorch would use, or None if it might have to compute some."""
    parameters = attributes[PARAMETERS]
    if type(parameters) is not dict:
        parameters = dict(parameters)
    cdef dict found = parameters
    if setup.is_cell:
        try:
            weights = [found["weight_ih"], found["weight_hh"], found["bias_ih"], found["bias_hh"]]
        except KeyError:
            return None
        return weights[:2] if weights[2] is None and weights[3] is None else weights
    cdef list names = attributes[NAMES], seen = attributes[REFERENCES]
    cdef Py_ssize_t index
    if len(seen) != len(names):
        return None
    for index in range(len(names)):
        weight = found.get(names[index])
        if weight is None or seen[index] is None or seen[index]() is not weight:
            return None
    return list(attributes[FLAT_WEIGHTS])


cdef bint can_pack(ModuleSetup setup, list weights) except -1:
    """Whether they are f32, in the shapes that the options imply. The core trusts those."""
    cdef Strided values
    cdef tuple shape
    if len(weights) != len(setup.shapes):
        return False
    for weight, shape in zip(weights, setup.shapes):
        if not read_tensor(weight, &values) or values.type != RP_F32 or values.ndim != len(shape):
            return False
        if values.shape[0] != shape[0] or values.ndim == 2 and values.shape[1] != shape[1]:
            return False
    return True


cdef bint needs_gradients(input, h, c, list weights) except -1:
    if not is_grad_enabled():
        return False
    for tensor in weights + [input, h, c]:
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            return True
    return False


cdef void add_first_axis(Strided* values) noexcept:
    cdef int axis
    for axis in range(values.ndim, 0, -1):
        values.shape[axis], values.strides[axis] = values.shape[axis - 1], values.strides[axis - 1]
    values.ndim, values.shape[0], values.strides[0] = values.ndim + 1, 1, 0


cdef object state_part(ModuleSetup setup, tensor, int ndim):
    cdef Strided values
    if tensor is None:
        return None
    if not read_tensor(tensor, &values) or values.type != RP_F32:
        raise ValueError("the state is not a dense tensor of float32 on the CPU")
    if setup.is_cell:
        add_first_axis(&values)
    if values.ndim != ndim:
        raise ValueError("the state does not have the axes that x implies")
    return array_over(&values, tensor)


cdef object run_kept(ModuleSetup setup, network, x, h, c):
    """x is (steps, rows, channels) or (steps, channels). ValueError says that a shape is wrong."""
    cdef int ndim = (<cnp.ndarray>x).ndim
    state = state_part(setup, h, ndim)
    if setup.is_lstm:
        state = state, state_part(setup, c, ndim)
    before = swap_caller_limit(get_num_threads())
    try:
        results = network.final_state(x, state) if setup.is_cell else network(x, state)
    finally:
        swap_caller_limit(before)
    if setup.is_cell:
        if setup.is_lstm:
            return from_numpy(results[0][0]), from_numpy(results[1][0])
        return from_numpy(results[0])
    y, state = results
    if setup.batch_first and ndim == 3:
        y = cnp.PyArray_SwapAxes(y, 0, 1)
    if setup.is_lstm:
        return from_numpy(y), (from_numpy(state[0]), from_numpy(state[1]))
    return from_numpy(y), from_numpy(state)


cdef object run_usual(runner, module, input, hx):
    """Gives the result, None for PyTorch's own code, or UNUSUAL."""
    cdef Strided x
    cdef ModuleSetup setup = runner.setup
    cdef dict attributes = module.__dict__
    if not read_tensor(input, &x):
        if type(input) is Tensor and (input.dtype is float64 or not input.is_cpu):
            runner.reason = "input is float64" if input.is_cpu else "input is not on the CPU"
            return None
        return UNUSUAL
    if setup is None or not setup.fits(attributes):
        return UNUSUAL
    if setup.is_cell:
        add_first_axis(&x)
    if not 2 <= x.ndim <= 3:
        return UNUSUAL
    if x.type != RP_F32 or in_any_autocast() and torch.is_autocast_enabled("cpu"):
        if setup.is_cell and not runner.frozen:
            runner.reason = SHORT
            return None
        return UNUSUAL
    if setup.batch_first and x.ndim == 3:
        x.shape[0], x.shape[1] = x.shape[1], x.shape[0]
        x.strides[0], x.strides[1] = x.strides[1], x.strides[0]

    h, c = hx, None
    if setup.is_lstm and hx is not None:
        if not isinstance(hx, (tuple, list)) or len(hx) != 2:
            return UNUSUAL
        h, c = hx
        if h is None or c is None:
            return UNUSUAL
    cdef Py_ssize_t steps = x.shape[0], rows = x.shape[1] if x.ndim == 3 else 1
    cdef list weights = parameters_of(setup, attributes)
    if (weights is None) != setup.computes_weights:
        return UNUSUAL
    if setup.computes_weights:
        if setup.ways.get((steps, rows, is_grad_enabled())) == IN_TORCH:
            runner.reason = SHORT
            return None
        weights = setup.options.weights_of(module)
    cdef bint trains = needs_gradients(input, h, c, weights)
    cdef int way = setup.ways.get((steps, rows, trains), -1)
    cdef KeptNetwork kept = runner.kept
    if way == IN_TORCH:
        runner.reason = SHORT
        return None
    try:
        if way == IN_PLACE:
            runner.reason = None
            return runner.run_in_place(setup, trains, input, h, c, weights)
        if way == KEPT and not trains and kept is not None and kept.holds(weights, float32):
            runner.reason = None
            return run_kept(setup, kept.network, array_over(&x, input), h, c)
        if way == PER_CALL and x.ndim == 3 and not setup.drops and can_pack(setup, weights):
            for part in h, c:
                state_part(setup, part, 3)
            runner.reason = None
            return runner.run_per_call(setup.options, input, h, c, weights)
    except ValueError:
        pass
    return runner.call(module, input, hx, weights=weights)


def forward(runner, module, input, hx):
    """What the module's `forward` returns, or None if PyTorch's own code is to run."""
    if transform_in_force() is not None:
        result = UNUSUAL
    elif in_function_mode():  # a default device, which would see every look at a tensor
        with private.without_function_modes():
            result = run_usual(runner, module, input, hx)
    else:
        result = run_usual(runner, module, input, hx)
    return runner.call(module, input, hx) if result is UNUSUAL else result
