# cython: binding=True
"""`matmul`, and the analysis of strides that it follows."""

from collections import namedtuple

import numpy as np

cimport numpy as cnp
from libc.string cimport memset

from rnnprim._core.base.arrays cimport as_array, check_apart, type_of
from rnnprim._core.base.kernels cimport (
    RP_ADD, RP_DOT_F32, RP_DOT_INT8, RP_F32, RP_LOGISTIC, RP_MULTIPLY, RP_RELU, RP_S32, RP_SUBTRACT,
    RP_TANH, RP_U8, rp_size_of, rp_view,
)
from rnnprim._core.base.targets cimport active_kernels
from rnnprim._core.product.blocking cimport Grid, PostOp, Product, Scaling, period_of
from rnnprim._core.product.broadcast cimport (
    DEPTH, MAX_POST_OPS, ROWS_OF_C, Broadcast, MatrixBatch, Rows, attach, attach_grid, count_of,
    fuse, start_broadcast,
)
from rnnprim._core.product.operands cimport (
    Axes, as_floats, as_integers, as_operand, axes_of, describe, output_for, run, shape_of,
)
from rnnprim._core.product.product cimport exact_precision

cnp.import_array()

cdef enum:
    SHORTEST_INT8_GROUP = 16  # shorter groups along the depth are faster in f32

cdef dict OPERATIONS = {"add": RP_ADD, "sub": RP_SUBTRACT, "mul": RP_MULTIPLY}
cdef dict FUNCTIONS = {"relu": RP_RELU, "tanh": RP_TANH, "logistic": RP_LOGISTIC}

MatmulLayout = namedtuple(
    "MatmulLayout", "m n k batch trans_a trans_b lda ldb ldc single_gemm", module="rnnprim"
)
MatmulLayout.__doc__ = "How `matmul` sees its operands. Leading dimensions count elements."


cdef struct Operands:
    MatrixBatch a, b, c
    Axes a_axes, b_axes, c_axes
    Broadcast items


cdef int read_shapes(Operands* args, cnp.ndarray a, cnp.ndarray b) except -1:
    """Describes a and b, and gives c its shape."""
    cdef int axis, rank = max(a.ndim, b.ndim, 2)
    args.a_axes, args.b_axes = axes_of(rank, a.ndim > 1, True), axes_of(rank, True, b.ndim > 1)
    args.c_axes = axes_of(rank, a.ndim > 1, b.ndim > 1)
    describe(&args.a, a, args.a_axes)
    describe(&args.b, b, args.b_axes)
    if args.a.shape[rank - 1] != args.b.shape[rank - 2]:
        raise ValueError(
            f"a has shape {(<object>a).shape} and b has shape {(<object>b).shape}; expected as "
            f"many columns in a ({args.a.shape[rank - 1]}) as rows in b ({args.b.shape[rank - 2]})"
        )
    for axis in range(rank - 2):
        args.c.shape[axis] = args.a.shape[axis] if args.b.shape[axis] == 1 else args.b.shape[axis]
        if args.a.shape[axis] != 1 and args.a.shape[axis] != args.c.shape[axis]:
            raise ValueError(
                f"a has shape {(<object>a).shape} and b has shape {(<object>b).shape}; expected "
                "batch axes that broadcast"
            )
    args.c.shape[rank - 2], args.c.shape[rank - 1] = args.a.shape[rank - 2], args.b.shape[rank - 1]
    return 0


cdef void attach_matrices(Operands* args) noexcept:
    cdef Broadcast* items = &args.items
    start_broadcast(items, &args.c, args.c_axes.rank)
    attach(items, &items.first.product.a, &args.a, &args.a, ROWS_OF_C)
    attach(items, &items.first.product.c, &args.c, &args.c, ROWS_OF_C)
    attach(items, &items.first.product.b, &args.b, &args.b, DEPTH)


cdef bint is_transposed(const MatrixBatch* tensor, int rank) noexcept:
    return tensor.strides[rank - 1] != rp_size_of(tensor.type) or tensor.shape[rank - 2] <= 1


cdef bint has_dense_rows(const MatrixBatch* tensor, int rank) noexcept:
    return tensor.strides[rank - 1] == rp_size_of(tensor.type)


cdef bint may_fuse(const Operands* args) noexcept:
    """Whether the batch is worth trying as further rows of a and c."""
    cdef int axis, rank = args.c_axes.rank
    for axis in range(rank - 2):
        if args.b.shape[axis] != 1:
            return False
    return not is_transposed(&args.a, rank) and has_dense_rows(&args.c, rank)


cdef Py_ssize_t leading_dimension(const MatrixBatch* tensor, int rank, bint transposed) noexcept:
    return tensor.strides[rank - 1 if transposed else rank - 2] // rp_size_of(tensor.type)


def matmul_layout(a, b, out=None):
    """The sizes, transpositions and leading dimensions of `matmul(a, b, out=out)`.

    `single_gemm` says whether the whole batch runs as one product of `batch * m` rows.
    """
    cdef Operands args
    cdef cnp.ndarray left = as_operand(a, "a"), right = as_operand(b, "b")
    read_shapes(&args, left, right)
    cdef int axis, rank = args.c_axes.rank
    cdef bint integer
    if out is None:
        args.c.data, args.c.type, args.c.strides[rank - 1] = NULL, RP_F32, 4
        for axis in reversed(range(rank - 1)):
            args.c.strides[axis] = args.c.strides[axis + 1] * max(args.c.shape[axis + 1], 1)
    else:
        integer = (rp_size_of(args.a.type) == rp_size_of(args.b.type) == 1
                   and cnp.PyArray_Check(out) and type_of((<cnp.ndarray>out).descr) == RP_S32)
        output_for(&args.c, args.c_axes, out, "out", integer)
    attach_matrices(&args)
    cdef Py_ssize_t batch = count_of(&args.items)
    if may_fuse(&args):
        fuse(&args.items)
    cdef bint trans_a = is_transposed(&args.a, rank), trans_b = is_transposed(&args.b, rank)
    return MatmulLayout(
        m=args.c.shape[rank - 2],
        n=args.c.shape[rank - 1],
        k=args.a.shape[rank - 1],
        batch=batch,
        trans_a=trans_a,
        trans_b=trans_b,
        lda=leading_dimension(&args.a, rank, trans_a),
        ldb=leading_dimension(&args.b, rank, trans_b),
        ldc=leading_dimension(&args.c, rank, not has_dense_rows(&args.c, rank)),
        single_gemm=count_of(&args.items) == 1,
    )


cdef int read_grid(Operands* args, Grid* grid, cnp.ndarray array, str name, cnp.ndarray operand,
                   Rows rows) except -1:
    cdef MatrixBatch tensor
    cdef int axis, extra = operand.ndim - array.ndim
    cdef Py_ssize_t size, whole
    for axis in range(array.ndim):
        size, whole = array.shape[axis], operand.shape[axis + extra] if extra >= 0 else 0
        if extra < 0 or size != whole and size != 1 and (not 0 < size < whole or whole % size):
            raise ValueError(
                f"{name} has shape {(<object>array).shape}; expected axes that each divide the "
                f"matching one of {name[0]}'s shape {(<object>operand).shape}, from the right"
            )
    describe(&tensor, array, args.b_axes if rows == DEPTH else args.a_axes)
    attach_grid(&args.items, grid, &tensor, &args.b if rows == DEPTH else &args.a, rows)
    return 0


cdef int read_scaling(Operands* args, Scaling* scaling, scale, zero, cnp.ndarray operand, Rows rows,
                      dict inputs) except -1:
    cdef int kind = type_of(operand.descr), lowest = 0 if kind == RP_U8 else -128
    memset(scaling, 0, sizeof(Scaling))
    if scale is not None:
        name = "b_scale" if rows == DEPTH else "a_scale"
        inputs[name] = as_floats(scale, name)
        read_grid(args, &scaling.scale, inputs[name], name, operand, rows)
    if zero is not None:
        name = "b_zero_point" if rows == DEPTH else "a_zero_point"
        if cnp.PyArray_ITEMSIZE(operand) == 1:
            inputs[name] = as_integers(zero, name, lowest, lowest + 255).astype(np.float32)
        else:
            inputs[name] = as_floats(zero, name)
        read_grid(args, &scaling.zero, inputs[name], name, operand, rows)
    return 0


cdef int read_addend(Operands* args, rp_view* view, value, str name, dict inputs) except -1:
    """An array that broadcasts to the result."""
    cdef bint plain = type(value) is float
    cdef cnp.ndarray array = as_floats(value, name) if plain else as_array(value, name)
    cdef MatrixBatch tensor
    cdef Axes axes = args.c_axes
    cdef int axis
    cdef int own_axes = (1 if axes.has_rows else 0) + (1 if axes.has_columns else 0)
    cdef bint fits = array.ndim <= axes.rank - 2 + own_axes
    describe(&tensor, array, axes)
    for axis in range(axes.rank):
        fits = fits and (tensor.shape[axis] == 1 or tensor.shape[axis] == args.c.shape[axis])
    if not fits:
        raise ValueError(
            f"{name} has shape {(<object>array).shape}; expected one that broadcasts to the "
            f"result's, {shape_of(&args.c, axes)}"
        )
    inputs[name] = array
    attach(&args.items, view, &tensor, &args.c, ROWS_OF_C)
    return 0


cdef int read_post_ops(Operands* args, post_ops, dict inputs) except -1:
    cdef PostOp* op
    cdef int index
    if len(post_ops) > MAX_POST_OPS:
        raise ValueError(
            f"post_ops has {len(post_ops)} steps; expected at most {<int>MAX_POST_OPS}"
        )
    for index, step in enumerate(post_ops):
        op = &args.items.first.post_ops[index]
        memset(op, 0, sizeof(PostOp))
        if isinstance(step, str) and step in FUNCTIONS:
            op.function = FUNCTIONS[step]
        elif (isinstance(step, (tuple, list)) and len(step) == 2 and isinstance(step[0], str)
              and step[0] in OPERATIONS):
            op.operation = OPERATIONS[step[0]]
            read_addend(args, &op.operand, step[1], f"post_ops[{index}]", inputs)
        else:
            raise (ValueError if isinstance(step, (str, tuple, list)) else TypeError)(
                f"post_ops[{index}] must be one of {', '.join(map(repr, FUNCTIONS))}, or a pair of "
                f"one of {', '.join(map(repr, OPERATIONS))} and an array; got {step!r:.80}"
            )
    args.items.first.product.post_ops = args.items.first.post_ops
    args.items.first.product.post_op_count = len(post_ops)
    return 0


cdef void choose_precision(Product* p) noexcept:
    if (rp_size_of(p.a.format.type) == rp_size_of(p.b.format.type) == 1
            and (p.c.format.type == RP_S32
                 or period_of(p) >= min(p.a.columns, <Py_ssize_t>SHORTEST_INT8_GROUP))):
        p.precision = RP_DOT_INT8
    elif p.a_scaling or p.b_scaling:
        p.precision = RP_DOT_F32
    else:
        p.precision = exact_precision(p)


def matmul(a, b, *, a_scale=None, a_zero_point=None, b_scale=None, b_zero_point=None, bias=None,
           post_ops=(), out=None):
    """`a @ b + bias`, then `post_ops`, with NumPy's broadcasting over any strides.

    An operand, in f32, bf16, f16, u8 or s8, means `scale * (value - zero_point)`. An axis of a
    scale or zero point that divides the operand's forms groups of consecutive elements.
    `post_ops` is like `[("add", array), ("mul", array), "relu"]`. The result is exact int32 for
    two 8-bit operands with at most zero points, and else f32.
    """
    cdef Operands args
    cdef cnp.ndarray left = as_operand(a, "a"), right = as_operand(b, "b")
    read_shapes(&args, left, right)
    if not isinstance(post_ops, (tuple, list)):
        raise TypeError(f"post_ops must be a list or tuple of steps; got {post_ops!r:.80}")
    cdef tuple steps = tuple(post_ops)
    cdef bint integer = (rp_size_of(args.a.type) == rp_size_of(args.b.type) == 1
                         and a_scale is None and b_scale is None and bias is None and not steps)
    cdef cnp.ndarray result = output_for(&args.c, args.c_axes, out, "out", integer)
    attach_matrices(&args)

    cdef Product* p = &args.items.first.product
    cdef dict inputs = {}  # keeps the converted arrays alive
    if a_scale is not None or a_zero_point is not None:
        p.a_scaling = &args.items.first.a_scaling
        read_scaling(&args, &args.items.first.a_scaling, a_scale, a_zero_point, left, ROWS_OF_C,
                     inputs)
    if b_scale is not None or b_zero_point is not None:
        p.b_scaling = &args.items.first.b_scaling
        read_scaling(&args, &args.items.first.b_scaling, b_scale, b_zero_point, right, DEPTH,
                     inputs)
    if bias is not None:
        read_addend(&args, &p.bias, bias, "bias", inputs)
    if steps:
        read_post_ops(&args, steps, inputs)
    if out is not None:
        check_apart(result, "out", left, "a")
        check_apart(result, "out", right, "b")
        for name, array in inputs.items():
            check_apart(result, "out", array, name)

    p.kernels = active_kernels()
    choose_precision(p)
    if may_fuse(&args) or p.c.rows == 1:
        fuse(&args.items)
    run(&args.items)
    return result if result.ndim or out is not None else result[()]
