"""Runs the linear recurrences on arrays where they lie. Every result is f32.

A letter names each axis. Binding an array learns the sizes of new letters, and checks the others.
A forward call gives None for arrays that do not fit, and leaves it to Python to say why.

    n  row       t  step     c  channel    s  state     g  group of B    f  group of C
    h  head      k  key      v  column     a  q's head  b  k's head      p  part
"""

import numpy as np

cimport numpy as cnp
from libc.math cimport sqrt
from libc.string cimport memset, strchr, strlen

from rnnprim._core.base.arrays cimport borrowed_floats, type_of
from rnnprim._core.base.kernels cimport RP_BF16, RP_F16, RP_F32, rp_kernels, rp_type
from rnnprim._core.base.targets cimport active_kernels
from rnnprim._core.base.team cimport BRIEF_WORK, Status, Watch, check, start_watch, threads_for
from rnnprim._core.linear.passes cimport (
    RP_CHECKPOINT_STEPS, common_divisor, deal_columns, rp_attention, rp_attention_tensors, rp_bands,
    rp_checkpoints, rp_linear, rp_pass, rp_scan, rp_scan_tensors, rp_tensor, run_pass,
)

cnp.import_array()

cdef enum:
    # Heads that share q and k add up their terms in one task, which saves memory but leaves the
    # threads fewer tasks. So a task has this many at most, and a row at least this many tasks.
    SHARING_HEADS = 4

cdef double MOST_ELEMENTS = 1e15  # of a result; far past any memory, and far from wrapping
CHECKPOINT_STEPS = RP_CHECKPOINT_STEPS
cdef str CHANGED = "a tensor's shape, type or memory has changed since the forward call"


cdef struct AxisSizes:
    Py_ssize_t of[128]  # by letter; 0 until it is known


cdef bint bind(rp_tensor* to, cnp.ndarray array, const char* axes, const char* order,
               AxisSizes* sizes) except -1:
    """`order` has the kernel's four axes, with a dot for none. None is absent, and fits."""
    if array is None:
        return True
    cdef int axis, type = type_of(array.descr)
    if type not in (RP_F32, RP_BF16, RP_F16) or <size_t>array.ndim != strlen(axes):
        return False
    for axis in range(array.ndim):
        if array.shape[axis] == 0 or sizes.of[<int>axes[axis]] not in (0, array.shape[axis]):
            return False
    for axis in range(array.ndim):
        sizes.of[<int>axes[axis]] = array.shape[axis]
        to.strides[strchr(order, axes[axis]) - order] = array.strides[axis]
    to.data, to.type = array.data, <rp_type>type
    return True


cdef cnp.ndarray new(rp_tensor* to, const char* axes, const char* order, AxisSizes* sizes):
    """A dense result, from the scratch cache, since fresh pages are slow."""
    cdef cnp.npy_intp[4] shape
    cdef int axis, ndim = strlen(axes)
    cdef double elements = 1
    for axis in range(ndim):
        shape[axis] = sizes.of[<int>axes[axis]]
        elements *= shape[axis]
    if elements > MOST_ELEMENTS:
        raise MemoryError(f"rnnprim could not allocate a result of {elements:.0f} elements")
    cdef cnp.ndarray array = borrowed_floats(ndim, shape)
    bind(to, array, axes, order, sizes)
    return array


cdef object gradient_of(object array, rp_tensor* to, const char* axes, const char* order,
                        AxisSizes* sizes):
    return None if array is None else new(to, axes, order, sizes)


cdef object summed(terms, int axis, like):
    """Adds up each run of the tasks' terms along an axis, in an order that the sizes decide."""
    if like is None:
        return None
    if terms.size > like.size:
        runs = *terms.shape[:axis], -1, terms.size // like.size, *terms.shape[axis + 1:]
        with np.errstate(all="ignore"):
            terms = terms.reshape(runs).sum(axis + 1)
    return terms.reshape(like.shape)


cdef int run(const rp_kernels* kernels, const rp_pass* way, void* call) except -1:
    cdef double work = way.work(call)
    cdef int threads = threads_for(work)
    cdef Watch watch
    cdef Status status
    if way == &rp_linear(kernels).attention:
        deal_columns(<rp_attention*>call, threads)
    if work < BRIEF_WORK:
        return check(run_pass(kernels, way, call, threads, NULL))
    watch = start_watch()
    with nogil:
        status = run_pass(kernels, way, call, threads, &watch)
    return check(status)


cdef Py_ssize_t bind_factor(rp_tensor* to, object array, const char* grouped, const char* order,
                            AxisSizes* sizes) except -2:
    """The groups of B or C: 0 if it is fixed, and -1 if it does not fit."""
    if array is None:
        return -1
    if bind(to, array, b"nst", b"n.ts", sizes):
        return 1
    if bind(to, array, grouped, order, sizes):
        return -1 if sizes.of[ord("c")] % sizes.of[<int>grouped[1]] else sizes.of[<int>grouped[1]]
    return 0 if bind(to, array, b"cs", b"..sc", sizes) else -1


cdef bint bind_scan(rp_scan* call, tuple arrays, bint softplus, AxisSizes* sizes) except -1:
    cdef rp_scan_tensors* x = &call.values
    memset(call, 0, sizeof(rp_scan))
    memset(sizes, 0, sizeof(AxisSizes))
    u, delta, A, B, C, D, z, bias, first = arrays
    if u is None or delta is None or A is None or not (
        bind(&x.u, u, b"nct", b"n.tc", sizes) and bind(&x.delta, delta, b"nct", b"n.tc", sizes)
        and bind(&x.z, z, b"nct", b"n.tc", sizes) and bind(&x.A, A, b"cs", b"..sc", sizes)
        and bind(&x.D, D, b"c", b"...c", sizes) and bind(&x.bias, bias, b"c", b"...c", sizes)
        and bind(&x.first, first, b"ncs", b"n.sc", sizes)
    ):
        return False
    call.rows, call.steps = sizes.of[ord("n")], sizes.of[ord("t")]
    call.channels, call.states = sizes.of[ord("c")], sizes.of[ord("s")]
    call.b_groups = bind_factor(&x.B, B, b"ngst", b"ngts", sizes)
    call.c_groups = bind_factor(&x.C, C, b"nfst", b"nfts", sizes)
    call.run = common_divisor(call.channels // max(call.b_groups, 1),
                              call.channels // max(call.c_groups, 1))
    call.softplus, sizes.of[ord("p")] = softplus, rp_checkpoints(call.steps)
    return call.b_groups >= 0 and call.c_groups >= 0


def scan(tuple arrays, bint softplus, bint trains):
    """Gives y, the last state, and what backward needs."""
    cdef const rp_kernels* kernels = active_kernels()
    cdef rp_scan call
    cdef AxisSizes sizes
    if not bind_scan(&call, arrays, softplus, &sizes):
        return None
    results = [new(&call.values.y, b"nct", b"n.tc", &sizes),
               new(&call.values.last, b"ncs", b"n.sc", &sizes)]
    if trains:
        results.append(new(&call.checkpoints, b"npsc", b"npsc", &sizes))
    run(kernels, &rp_linear(kernels).scan, &call)
    return results


cdef object factor_gradient(rp_tensor* to, Py_ssize_t groups, AxisSizes* sizes):
    return new(to, b"npst", b"npts", sizes) if groups else new(to, b"ncs", b"n.sc", sizes)


def scan_backward(tuple arrays, bint softplus, kept, dy, dlast):
    """The arrays' gradients. `kept` is what `scan` gave for backward; dy or dlast may be None."""
    cdef const rp_kernels* kernels = active_kernels()
    cdef rp_scan call
    cdef rp_scan_tensors* to = &call.gradients
    cdef AxisSizes sizes
    if not (
        bind_scan(&call, arrays, softplus, &sizes) and bind(&to.y, dy, b"nct", b"n.tc", &sizes)
        and bind(&to.last, dlast, b"ncs", b"n.sc", &sizes)
        and (not sizes.of[ord("p")] or bind(&call.checkpoints, kept[0], b"npsc", b"npsc", &sizes))
    ):
        raise ValueError(CHANGED)
    A, B, C, D, z, bias, first = arrays[2:]
    sizes.of[ord("p")] = rp_bands(&call)
    du, ddelta = new(&to.u, b"nct", b"n.tc", &sizes), new(&to.delta, b"nct", b"n.tc", &sizes)
    dA = new(&to.A, b"ncs", b"n.sc", &sizes)
    dB = factor_gradient(&to.B, call.b_groups, &sizes)
    dC = factor_gradient(&to.C, call.c_groups, &sizes)
    dD = gradient_of(D, &to.D, b"nc", b"n..c", &sizes)
    dz = gradient_of(z, &to.z, b"nct", b"n.tc", &sizes)
    dbias = gradient_of(bias, &to.bias, b"nc", b"n..c", &sizes)
    dfirst = gradient_of(first, &to.first, b"ncs", b"n.sc", &sizes)
    run(kernels, &rp_linear(kernels).scan_backward, &call)
    dB, dC = summed(dB, 1 if call.b_groups else 0, B), summed(dC, 1 if call.c_groups else 0, C)
    dA, dD, dbias = summed(dA, 0, A), summed(dD, 0, D), summed(dbias, 0, bias)
    return du, ddelta, dA, dB, dC, dD, dz, dbias, dfirst


cdef bint bind_attention(rp_attention* call, tuple arrays, scale, AxisSizes* sizes) except -1:
    cdef rp_attention_tensors* x = &call.values
    memset(call, 0, sizeof(rp_attention))
    memset(sizes, 0, sizeof(AxisSizes))
    q, k, v, decay, beta, first = arrays
    if q is None or k is None or v is None or not (
        bind(&x.q, q, b"ntak", b"natk", sizes) and bind(&x.k, k, b"ntbk", b"nbtk", sizes)
        and bind(&x.v, v, b"nthv", b"nhtv", sizes) and bind(&x.beta, beta, b"nth", b"nht.", sizes)
        and bind(&x.first, first, b"nhkv", b"nhkv", sizes)
    ):
        return False
    call.decays_by_key = not bind(&x.decay, decay, b"nth", b"nht.", sizes)
    if call.decays_by_key and not bind(&x.decay, decay, b"nthk", b"nhtk", sizes):
        return False
    call.rows, call.steps, call.heads = sizes.of[ord("n")], sizes.of[ord("t")], sizes.of[ord("h")]
    call.q_heads, call.k_heads = sizes.of[ord("a")], sizes.of[ord("b")]
    call.keys, call.columns = sizes.of[ord("k")], sizes.of[ord("v")]
    call.scale = 1 / sqrt(call.keys) if scale is None else <double>scale
    sizes.of[ord("p")] = call.heads * rp_checkpoints(call.steps)
    return call.heads % call.q_heads == 0 and call.heads % call.k_heads == 0


def attention(tuple arrays, scale, bint trains):
    """Gives o, the last state, and what backward needs."""
    cdef const rp_kernels* kernels = active_kernels()
    cdef rp_attention call
    cdef AxisSizes sizes
    if not bind_attention(&call, arrays, scale, &sizes):
        return None
    results = [new(&call.values.o, b"nthv", b"nhtv", &sizes),
               new(&call.values.last, b"nhkv", b"nhkv", &sizes)]
    if trains:
        results.append(new(&call.checkpoints, b"npvk", b"npvk", &sizes))
        if call.values.beta.data:
            results.append(new(&call.errors, b"nhtv", b"nhtv", &sizes))
    run(kernels, &rp_linear(kernels).attention, &call)
    return results


cdef Py_ssize_t heads_per_task(const rp_attention* call) noexcept:
    cdef Py_ssize_t alike = common_divisor(call.heads // call.q_heads, call.heads // call.k_heads)
    cdef Py_ssize_t count = max(1, min(<Py_ssize_t>SHARING_HEADS, call.heads // SHARING_HEADS))
    while alike % count:
        count -= 1
    return count


def attention_backward(tuple arrays, scale, kept, do, dlast):
    """The gradients of the arrays, as `scan_backward` gives them."""
    cdef const rp_kernels* kernels = active_kernels()
    cdef rp_attention call
    cdef rp_attention_tensors* to = &call.gradients
    cdef AxisSizes sizes
    q, k, _, decay, beta, first = arrays
    if not (
        bind_attention(&call, arrays, scale, &sizes) and bind(&to.o, do, b"nthv", b"nhtv", &sizes)
        and bind(&to.last, dlast, b"nhkv", b"nhkv", &sizes)
        and (not sizes.of[ord("p")] or bind(&call.checkpoints, kept[0], b"npvk", b"npvk", &sizes))
        and (beta is None or bind(&call.errors, kept[1], b"nhtv", b"nhtv", &sizes))
    ):
        raise ValueError(CHANGED)
    call.heads_per_task = heads_per_task(&call)
    sizes.of[ord("p")] = call.heads // call.heads_per_task
    dq, dk = new(&to.q, b"ntpk", b"nptk", &sizes), new(&to.k, b"ntpk", b"nptk", &sizes)
    dv = new(&to.v, b"nthv", b"nhtv", &sizes)
    if call.decays_by_key:
        ddecay = new(&to.decay, b"nthk", b"nhtk", &sizes)
    else:
        ddecay = gradient_of(decay, &to.decay, b"nth", b"nht.", &sizes)
    dbeta = gradient_of(beta, &to.beta, b"nth", b"nht.", &sizes)
    dfirst = gradient_of(first, &to.first, b"nhkv", b"nhkv", &sizes)
    run(kernels, &rp_linear(kernels).attention_backward, &call)
    return summed(dq, 2, q), summed(dk, 2, k), dv, ddecay, dbeta, dfirst
