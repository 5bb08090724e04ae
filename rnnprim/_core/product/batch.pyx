"""Batches of products: turns batch axes into rows where the strides allow, and walks the rest."""

from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from rnnprim._core.base.kernels cimport rp_size_of
from rnnprim._core.base.memory cimport borrow, give_back
from rnnprim._core.product.plan cimport Plan, make_plan
from rnnprim._core.product.product cimport multiply, multiply_block, scratch_size, work_of
from rnnprim._core.base.team cimport DONE, INTERRUPTED, NO_MEMORY, parallel_for, threads_for

cdef enum:
    ITEM_COST = 10000  # starting a product takes about as long as this many f32 operations
    ITEMS_PER_THREAD = 8  # with fewer, whole products would not share out evenly


cdef void start_batch(Batch* batch, const Tensor* c, int rank) noexcept nogil:
    memset(&batch.first.product, 0, sizeof(Product))
    batch.axes, batch.walker_count = rank - 2, 0
    memcpy(batch.shape, c.shape, batch.axes * sizeof(Py_ssize_t))


cdef inline Py_ssize_t group_along(const Tensor* tensor, const Tensor* whole,
                                   int axis) noexcept nogil:
    cdef Py_ssize_t size = tensor.shape[axis]
    return whole.shape[axis] // size if 1 < size < whole.shape[axis] else 1


cdef void attach(Batch* batch, rp_view* view, const Tensor* tensor, const Tensor* whole,
                 Rows rows) noexcept nogil:
    """Points `view`, a part of `batch.first`, at `tensor`, broadcast to the shape of `whole`."""
    cdef Walker* walker = &batch.walkers[batch.walker_count]
    cdef int axis, row = batch.axes, column = batch.axes + 1
    # A lone row or column of an operand counts as dense.
    cdef Py_ssize_t lone = rp_size_of(tensor.type) if tensor == whole else 0
    batch.walker_count += 1
    walker.place, walker.rows = <char*>view - <char*>&batch.first, rows
    for axis in range(batch.axes):
        walker.strides[axis] = 0 if tensor.shape[axis] == 1 else tensor.strides[axis]
        walker.groups[axis] = group_along(tensor, whole, axis)
    view.data, view.rows, view.columns = tensor.data, whole.shape[row], whole.shape[column]
    view.row_stride = lone if tensor.shape[row] == 1 else tensor.strides[row]
    view.column_stride = lone if tensor.shape[column] == 1 else tensor.strides[column]
    view.format.type, view.format.multiplier, view.format.shift = tensor.type, 1, 0


cdef void attach_grid(Batch* batch, Grid* grid, const Tensor* tensor, const Tensor* whole,
                      Rows rows) noexcept nogil:
    grid.group_rows = group_along(tensor, whole, batch.axes)
    grid.group_columns = group_along(tensor, whole, batch.axes + 1)
    if rows == ROWS_OF_C and grid.group_rows > 1:
        rows = GROUPS_OF_ROWS
    attach(batch, &grid.values, tensor, whole, rows)


cdef Py_ssize_t count_of(const Batch* batch) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(batch.axes):
        count *= batch.shape[axis]
    return count


cdef inline rp_view* view_in(const Item* item, const Walker* walker) noexcept nogil:
    return <rp_view*>(<char*>item + walker.place)


cdef int innermost_axis(const Batch* batch) noexcept nogil:
    """The axis longer than 1 along which a has the shortest stride, or -1."""
    cdef const Py_ssize_t* strides = &batch.walkers[0].strides[0]
    cdef int axis, best = -1
    for axis in range(batch.axes):
        if batch.shape[axis] > 1 and (best < 0 or llabs(strides[axis]) < llabs(strides[best])):
            best = axis
    return best


cdef bint continues_rows(const Batch* batch, const Walker* walker, int axis) noexcept nogil:
    cdef const rp_view* view = view_in(&batch.first, walker)
    if walker.rows == DEPTH:
        return walker.strides[axis] == 0
    return (walker.rows == ROWS_OF_C and walker.groups[axis] == 1
            and (view.rows == 1 or walker.strides[axis] == view.rows * view.row_stride))


cdef void fuse(Batch* batch) noexcept nogil:
    """Turns axes into further rows, from the innermost on, while that holds for every operand."""
    cdef int index, axis = innermost_axis(batch)
    cdef rp_view* view
    while axis >= 0:
        for index in range(batch.walker_count):
            if not continues_rows(batch, &batch.walkers[index], axis):
                return
        for index in range(batch.walker_count):
            if batch.walkers[index].rows == ROWS_OF_C:
                view = view_in(&batch.first, &batch.walkers[index])
                if view.rows == 1:
                    view.row_stride = batch.walkers[index].strides[axis]
                view.rows *= batch.shape[axis]
        batch.shape[axis] = 1
        axis = innermost_axis(batch)


cdef void copy_item(Item* item, const Batch* batch) noexcept nogil:
    item[0] = batch.first
    item.product.post_ops = item.post_ops
    if item.product.a_scaling:
        item.product.a_scaling = &item.a_scaling
    if item.product.b_scaling:
        item.product.b_scaling = &item.b_scaling


cdef void move_item(Item* item, const Batch* batch, Py_ssize_t number) noexcept nogil:
    cdef const Walker* walker
    cdef Py_ssize_t position
    cdef int axis, index
    for index in range(batch.walker_count):
        walker = &batch.walkers[index]
        view_in(item, walker).data = view_in(&batch.first, walker).data
    for axis in reversed(range(batch.axes)):
        position = number
        if axis:
            position, number = number % batch.shape[axis], number // batch.shape[axis]
        for index in range(batch.walker_count):
            walker = &batch.walkers[index]
            view_in(item, walker).data += walker.strides[axis] * (
                position if walker.groups[axis] == 1 else position // walker.groups[axis])


cdef bint stays_aligned(const Batch* batch) noexcept nogil:
    """Whether one plan serves all items: it uses 32-bit words in place only if aligned."""
    cdef int axis, index
    for index in range(2):
        if rp_size_of(view_in(&batch.first, &batch.walkers[index]).format.type) == 4:
            for axis in range(batch.axes):
                if batch.walkers[index].strides[axis] % 4:
                    return False
    return True


cdef struct Job:
    const Batch* batch
    Plan plan
    Py_ssize_t count, tasks
    char* scratch
    Py_ssize_t scratch_bytes  # for each thread


cdef void run_items(void* context, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t number, block
    cdef Item item
    copy_item(&item, job.batch)
    for number in range(job.count * task // job.tasks, job.count * (task + 1) // job.tasks):
        if item.product.watch and item.product.watch.stopped:
            return
        move_item(&item, job.batch, number)
        for block in range(job.plan.count):
            multiply_block(&job.plan, &item.product, block,
                           job.scratch + worker * job.scratch_bytes, worker)


cdef Status multiply_in_turn(const Batch* batch, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t number
    cdef Status status
    cdef Item item
    copy_item(&item, batch)
    for number in range(count):
        move_item(&item, batch, number)
        status = multiply(&item.product)
        if status != DONE:
            return status
    return DONE


cdef Status multiply_batch(const Batch* batch) noexcept nogil:
    """Threads share each product if those are few and large, and else take whole ones."""
    cdef const Product* p = &batch.first.product
    cdef Job job
    job.batch, job.count = batch, count_of(batch)
    if job.count == 0 or p.c.rows == 0 or p.c.columns == 0:
        return DONE
    if job.count == 1:
        return multiply(p)
    cdef int threads = threads_for(job.count * (work_of(p) + ITEM_COST))
    if (job.count < ITEMS_PER_THREAD * threads and job.count % threads
            and threads_for(work_of(p)) == threads or not stays_aligned(batch)):
        return multiply_in_turn(batch, job.count)
    make_plan(&job.plan, p, 1)
    job.tasks = threads = <int>min(<Py_ssize_t>threads, job.count)
    job.scratch_bytes = scratch_size(&job.plan, p)
    job.scratch = <char*>borrow(<double>threads * job.scratch_bytes)
    if job.scratch == NULL:
        return NO_MEMORY
    parallel_for(run_items, &job, job.tasks, threads)
    give_back(job.scratch)
    return INTERRUPTED if p.watch and p.watch.stopped else DONE
