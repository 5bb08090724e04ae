"""The steps that hand work to the products."""

from libc.stdlib cimport free, malloc

from rnnprim._core.base.kernels cimport (
    RP_DOT_F32, RP_PANEL, divide_up, rp_block, rp_kernels, rp_matrix, rp_round_up, rp_view,
)
from rnnprim._core.base.memory cimport Arena, arena_at, borrow, give_back
from rnnprim._core.base.targets cimport Target
from rnnprim._core.base.team cimport threads_for
from rnnprim._core.graph.steps cimport (
    FINISHED, RP_MAX_AXES, SHORT_OF_MEMORY, STOPPED, WATCHED_WORK, Outcome, NativeStep, Run,
    rp_matrix_at, rp_place, rp_place_of, rp_unravel,
)
from rnnprim._core.product.blocking cimport Blocking, Product, choose_blocking
from rnnprim._core.product.matrix cimport Matrix, take_matrix
from rnnprim._core.product.product cimport multiply_block, scratch_size
from rnnprim._core.rnn.schedule cimport STREAMING_ROWS

cdef enum:
    ANY_LINE = 64  # stands for an address that is not known yet, and starts a cache line


def granule_of(Target target):
    return target.kernels.granule


cdef rp_matrix packed_form(const rp_kernels* kernels, Py_ssize_t depth,
                           Py_ssize_t columns) noexcept nogil:
    cdef Arena arena = arena_at(NULL)
    return take_matrix(&arena, RP_DOT_F32, depth, rp_round_up(columns, kernels.granule))


cdef class Pack(NativeStep):
    """Packs each matrix of the first place into the second, in f32."""

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t[RP_MAX_AXES] index
        cdef Py_ssize_t matrix, columns = self.walk.shape[self.walk.rank - 1]
        cdef Py_ssize_t panels = divide_up(columns, RP_PANEL)
        cdef Py_ssize_t first = panels * share // shares * RP_PANEL
        cdef Py_ssize_t last = min(panels * (share + 1) // shares * RP_PANEL, columns)
        cdef rp_matrix to = packed_form(self.kernels, self.walk.shape[self.walk.rank - 2], columns)
        cdef rp_view source
        for matrix in range(self.matrices if first < last else 0):
            rp_unravel(&self.walk, matrix, index)
            source = rp_matrix_at(&self.walk, 0, run.bases, index)
            source = rp_block(&source, 0, first, source.rows, last - first)
            to.data = rp_matrix_at(&self.walk, 1, run.bases, index).data
            self.kernels.pack(&to, 0, first, &source, NULL)


cdef enum:  # the places of a product, and its numbers
    A, B, C, START

cdef enum:
    DEPTH, B_ROW_STRIDE


cdef class ProductStep(NativeStep):
    """c = start + a · b for each matrix of the walk, which has c's shape, by the driver of `Linear`
    and `matmul`. A b that `is_packed` is what `Pack` made; or, with a list of `weights`, its
    address is four times the number of one of those.
    """

    cdef list weights
    cdef rp_matrix* forms
    cdef bint has_weights, has_start
    cdef Product product
    cdef Blocking cuts

    # While threads share it.
    cdef Blocking shared_cuts
    cdef char* shared_scratch
    cdef Py_ssize_t scratch_of_each

    def __cinit__(self, target, form, table, list weights, bint is_packed, bint has_dots,
                  bint has_start):
        self.weights, self.has_weights, self.has_start = weights, bool(weights), has_start
        self.forms = <rp_matrix*>malloc((len(weights) + 1) * sizeof(rp_matrix))
        if self.forms == NULL:
            raise MemoryError
        for index, matrix in enumerate(weights):
            self.forms[index] = (<Matrix?>matrix).packed
        self.product.kernels, self.product.keeps_order = self.kernels, not has_dots
        self.product.packed = self.forms if is_packed else NULL
        self.product.precision = self.forms[0].precision if weights else RP_DOT_F32

    def __dealloc__(self):
        free(self.forms)

    cdef rp_view form_of(self, Py_ssize_t number, Py_ssize_t rows,
                         Py_ssize_t columns) noexcept nogil:
        cdef const rp_place* place = rp_place_of(&self.walk, number)
        cdef const Py_ssize_t* strides = place.strides + self.walk.rank - 2
        cdef rp_view view = self.product.c
        view.data = <char*>(ANY_LINE + (place.offset & (ANY_LINE - 1)))
        view.rows, view.columns = rows, columns
        view.row_stride, view.column_stride, view.format.multiplier = strides[0], strides[1], 1
        return view

    cdef void resize(self) noexcept nogil:
        NativeStep.resize(self)
        cdef Py_ssize_t rows = self.walk.shape[self.walk.rank - 2], depth = self.numbers[<int>DEPTH]
        cdef Py_ssize_t columns = self.walk.shape[self.walk.rank - 1]
        cdef Product* p = &self.product
        p.a, p.c = self.form_of(A, rows, depth), self.form_of(C, rows, columns)
        if self.has_start:
            p.bias = self.form_of(START, rows, columns)
        if p.packed == NULL:
            p.b = self.form_of(B, depth, columns)
            p.b.row_stride = self.numbers[<int>B_ROW_STRIDE]
        elif not self.has_weights:
            self.forms[0] = packed_form(self.kernels, depth, columns)
        choose_blocking(&self.cuts, p, 1)
        self.scratch = scratch_size(&self.cuts, p)
        self.work = 2.0 * self.matrices * max(rows, <Py_ssize_t>STREAMING_ROWS) * columns * depth

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef int threads = 1 if run.serial or self.work < WATCHED_WORK else threads_for(self.work)
        self.product.last_first = run.turn
        self.product.watch = run.watch if self.work > 100 * WATCHED_WORK else NULL
        if threads == 1:
            self.multiply(run, &self.product, &self.cuts, run.scratch, 0,
                          self.matrices * self.cuts.count)
        else:
            choose_blocking(&self.shared_cuts, &self.product,
                            1 if self.matrices >= 4 * threads else threads)
            self.scratch_of_each = scratch_size(&self.shared_cuts, &self.product)
            self.shared_scratch = <char*>borrow(<double>threads * self.scratch_of_each)
            if self.shared_scratch == NULL:
                return SHORT_OF_MEMORY
            self.share_among(run, threads)
            give_back(self.shared_scratch)
        return STOPPED if run.watch and run.watch.stopped else FINISHED

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Product own = self.product
        cdef Py_ssize_t blocks = self.matrices * self.shared_cuts.count
        self.multiply(run, &own, &self.shared_cuts,
                      self.shared_scratch + share * self.scratch_of_each,
                      blocks * share // shares, blocks * (share + 1) // shares)

    cdef inline void multiply(self, Run* run, Product* p, const Blocking* cuts, char* scratch,
                              Py_ssize_t first, Py_ssize_t last) noexcept nogil:
        """Some blocks, counted through all the matrices."""
        cdef Py_ssize_t[RP_MAX_AXES] index
        cdef Py_ssize_t matrix = first // cuts.count if first else 0, block, end
        cdef const rp_matrix* packed = p.packed
        cdef rp_matrix made
        first, last = first - matrix * cuts.count, last - matrix * cuts.count
        while first < last:
            rp_unravel(&self.walk, matrix, index)
            p.a.data = rp_matrix_at(&self.walk, A, run.bases, index).data
            p.b.data = rp_matrix_at(&self.walk, B, run.bases, index).data
            p.c.data = rp_matrix_at(&self.walk, C, run.bases, index).data
            if self.has_start:
                p.bias.data = rp_matrix_at(&self.walk, START, run.bases, index).data
            if self.has_weights:
                p.packed = &self.forms[<size_t>p.b.data // 4]
            elif packed:
                made, p.packed = self.forms[0], &made
                made.data = p.b.data
            end = min(last, cuts.count)
            for block in range(first, end):
                multiply_block(cuts, p, first + end - 1 - block if p.last_first else block, scratch,
                               0)
            matrix, first, last = matrix + 1, 0, last - cuts.count
        p.packed = packed
