"""Batches of products: turns batch axes into rows where the strides allow, and walks the rest."""

from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from rnnprim._core.base.kernels cimport rp_size_of
from rnnprim._core.base.memory cimport borrow, give_back
from rnnprim._core.base.team cimport (
    BRIEF_WORK, DONE, INTERRUPTED, NO_MEMORY, interrupted, parallel_for, threads_for,
)
from rnnprim._core.product.blocking cimport Blocking, choose_blocking
from rnnprim._core.product.product cimport multiply, multiply_block, scratch_size, work_of

cdef enum:
    ITEM_COST = 10000  # starting a product takes about as long as this many f32 operations
    ITEMS_PER_THREAD = 8  # with fewer, whole products would not share out evenly


cdef void start_broadcast(Broadcast* items, const MatrixBatch* c, int rank) noexcept nogil:
    memset(&items.first.product, 0, sizeof(Product))
    items.axes, items.walker_count = rank - 2, 0
    memcpy(items.shape, c.shape, items.axes * sizeof(Py_ssize_t))


cdef inline Py_ssize_t group_along(const MatrixBatch* tensor,
                                   const MatrixBatch* whole, int axis) noexcept nogil:
    cdef Py_ssize_t size = tensor.shape[axis]
    return whole.shape[axis] // size if 1 < size < whole.shape[axis] else 1


cdef void attach(Broadcast* items, rp_view* view, const MatrixBatch* tensor,
                 const MatrixBatch* whole, Rows rows) noexcept nogil:
    """Points `view`, a part of `items.first`, at `tensor`, broadcast to the shape of `whole`."""
    cdef Walker* walker = &items.walkers[items.walker_count]
    cdef int axis, row = items.axes, column = items.axes + 1
    # A lone row or column of an operand counts as dense.
    cdef Py_ssize_t lone = rp_size_of(tensor.type) if tensor == whole else 0
    items.walker_count += 1
    walker.place, walker.rows = <char*>view - <char*>&items.first, rows
    for axis in range(items.axes):
        walker.strides[axis] = 0 if tensor.shape[axis] == 1 else tensor.strides[axis]
        walker.groups[axis] = group_along(tensor, whole, axis)
    view.data, view.rows, view.columns = tensor.data, whole.shape[row], whole.shape[column]
    view.row_stride = lone if tensor.shape[row] == 1 else tensor.strides[row]
    view.column_stride = lone if tensor.shape[column] == 1 else tensor.strides[column]
    view.format.type, view.format.multiplier, view.format.shift = tensor.type, 1, 0


cdef void attach_grid(Broadcast* items, Grid* grid, const MatrixBatch* tensor,
                      const MatrixBatch* whole, Rows rows) noexcept nogil:
    grid.group_rows = group_along(tensor, whole, items.axes)
    grid.group_columns = group_along(tensor, whole, items.axes + 1)
    if rows == ROWS_OF_C and grid.group_rows > 1:
        rows = GROUPS_OF_ROWS
    attach(items, &grid.values, tensor, whole, rows)


cdef Py_ssize_t count_of(const Broadcast* items) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(items.axes):
        count *= items.shape[axis]
    return count


cdef inline rp_view* view_in(const Item* item, const Walker* walker) noexcept nogil:
    return <rp_view*>(<char*>item + walker.place)


cdef int innermost_axis(const Broadcast* items) noexcept nogil:
    """The axis longer than 1 along which a has the shortest stride, or -1."""
    cdef const Py_ssize_t* strides = &items.walkers[0].strides[0]
    cdef int axis, best = -1
    for axis in range(items.axes):
        if items.shape[axis] > 1 and (best < 0 or llabs(strides[axis]) < llabs(strides[best])):
            best = axis
    return best


cdef bint continues_rows(const Broadcast* items, const Walker* walker, int axis) noexcept nogil:
    cdef const rp_view* view = view_in(&items.first, walker)
    if walker.rows == DEPTH:
        return walker.strides[axis] == 0
    return (walker.rows == ROWS_OF_C and walker.groups[axis] == 1
            and (view.rows == 1 or walker.strides[axis] == view.rows * view.row_stride))


cdef void fuse(Broadcast* items) noexcept nogil:
    """Turns axes into further rows, from the innermost on, while that holds for every operand."""
    cdef int index, axis = innermost_axis(items)
    cdef rp_view* view
    while axis >= 0:
        for index in range(items.walker_count):
            if not continues_rows(items, &items.walkers[index], axis):
                return
        for index in range(items.walker_count):
            if items.walkers[index].rows == ROWS_OF_C:
                view = view_in(&items.first, &items.walkers[index])
                if view.rows == 1:
                    view.row_stride = items.walkers[index].strides[axis]
                view.rows *= items.shape[axis]
        items.shape[axis] = 1
        axis = innermost_axis(items)


cdef void copy_item(Item* item, const Broadcast* items) noexcept nogil:
    item[0] = items.first
    item.product.post_ops = item.post_ops
    if item.product.a_scaling:
        item.product.a_scaling = &item.a_scaling
    if item.product.b_scaling:
        item.product.b_scaling = &item.b_scaling


cdef void move_item(Item* item, const Broadcast* items, Py_ssize_t number) noexcept nogil:
    cdef const Walker* walker
    cdef Py_ssize_t position
    cdef int axis, index
    for index in range(items.walker_count):
        walker = &items.walkers[index]
        view_in(item, walker).data = view_in(&items.first, walker).data
    for axis in reversed(range(items.axes)):
        position = number
        if axis:
            position, number = number % items.shape[axis], number // items.shape[axis]
        for index in range(items.walker_count):
            walker = &items.walkers[index]
            view_in(item, walker).data += walker.strides[axis] * (
                position if walker.groups[axis] == 1 else position // walker.groups[axis])


cdef bint stays_aligned(const Broadcast* items) noexcept nogil:
    """Whether one blocking serves all items: it uses 32-bit words in place only if aligned."""
    cdef int axis, index
    for index in range(2):
        if rp_size_of(view_in(&items.first, &items.walkers[index]).format.type) == 4:
            for axis in range(items.axes):
                if items.walkers[index].strides[axis] % 4:
                    return False
    return True


cdef struct BatchJob:
    const Broadcast* items
    Blocking cuts
    Py_ssize_t count, tasks
    Py_ssize_t unwatched  # a mask: items whose number has any of its bits look for no signal
    char* scratch
    Py_ssize_t scratch_bytes  # for each thread


cdef void run_items(void* context, Py_ssize_t task, int worker) noexcept nogil:
    cdef const BatchJob* job = <BatchJob*>context
    cdef Py_ssize_t number, block
    cdef Item item
    copy_item(&item, job.items)
    for number in range(job.count * task // job.tasks, job.count * (task + 1) // job.tasks):
        if not number & job.unwatched and interrupted(item.product.watch, worker):
            return
        move_item(&item, job.items, number)
        for block in range(job.cuts.count):
            multiply_block(&job.cuts, &item.product, block,
                           job.scratch + worker * job.scratch_bytes, worker)


cdef Status multiply_in_turn(const Broadcast* items, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t number
    cdef Status status
    cdef Item item
    copy_item(&item, items)
    for number in range(count):
        move_item(&item, items, number)
        status = multiply(&item.product)
        if status != DONE:
            return status
    return DONE


cdef Status multiply_all(const Broadcast* items) noexcept nogil:
    """Threads share each product if those are few and large, and else take whole ones."""
    cdef const Product* p = &items.first.product
    cdef BatchJob job
    job.items, job.count = items, count_of(items)
    if job.count == 0 or p.c.rows == 0 or p.c.columns == 0:
        return DONE
    if job.count == 1:
        return multiply(p)
    cdef int threads = threads_for(job.count * (work_of(p) + ITEM_COST))
    if (job.count < ITEMS_PER_THREAD * threads and job.count % threads
            and threads_for(work_of(p)) == threads or not stays_aligned(items)):
        return multiply_in_turn(items, job.count)
    choose_blocking(&job.cuts, p, 1)
    job.unwatched = 255 if work_of(p) < BRIEF_WORK else 0
    job.tasks = threads = <int>min(<Py_ssize_t>threads, job.count)
    job.scratch_bytes = scratch_size(&job.cuts, p)
    job.scratch = <char*>borrow(<double>threads * job.scratch_bytes)
    if job.scratch == NULL:
        return NO_MEMORY
    parallel_for(run_items, &job, job.tasks, threads)
    give_back(job.scratch)
    return INTERRUPTED if p.watch and p.watch.stopped else DONE
