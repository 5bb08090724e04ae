"""The steps that hand work to the GEMM and to the recurrent layers."""

from libc.stdlib cimport free, malloc
from libc.string cimport memset

from rnnprim._core.base.kernels cimport (
    RP_DOT_F32, RP_PANEL, divide_up, operand_of, rows_at, rp_block, rp_dots, rp_gemm, rp_matrix,
    rp_offset, rp_operand, rp_round_up, rp_rows, rp_view,
)
from rnnprim._core.base.memory cimport Arena, arena_at, take_operand
from rnnprim._core.base.targets cimport Target
from rnnprim._core.base.team cimport DONE, INTERRUPTED, Status
from rnnprim._core.graph.steps cimport (
    FINISHED, RP_MAX_AXES, SHORT_OF_MEMORY, STOPPED, Outcome, Run, Step, rp_matrix_at, rp_unravel,
)
from rnnprim._core.product.matrix cimport Matrix, take_matrix
from rnnprim._core.rnn.forward cimport forward, scratch_for
from rnnprim._core.rnn.network cimport Network
from rnnprim._core.rnn.scan cimport Call
from rnnprim._core.rnn.schedule cimport STREAMING_ROWS, work_of
from rnnprim._core.rnn.sequence cimport Sequence, sort_rows

cdef enum:
    SHARED_ROWS = 24  # threads that get fewer rows than this split the columns instead
    BAND_ROWS = 96  # of a, narrowed at a time
    MOST_BANDS = 16  # threads that have room for a band


def granule_of(Target target):
    return target.kernels.granule


cdef rp_matrix packed_form(Py_ssize_t depth, Py_ssize_t columns, double* size) noexcept:
    cdef Arena arena = arena_at(NULL)
    cdef rp_matrix matrix = take_matrix(&arena, RP_DOT_F32, depth, columns)
    size[0] = arena.size
    return matrix


def packed_floats(depth, columns):
    """The room that `Pack` needs for one matrix."""
    cdef double size
    packed_form(depth, columns, &size)
    return int(size) // 4


def band_floats(rows, depth):
    """The room that a `Product` needs to narrow its left operand."""
    cdef Arena arena = arena_at(NULL)
    take_operand(&arena, min(rows, BAND_ROWS), depth)
    return int(arena.size) // 4 * MOST_BANDS


cdef class Pack(Step):
    """Packs each matrix of the first place into the second, in f32."""

    cdef rp_matrix form

    def __cinit__(self, number, rank, table, Py_ssize_t columns):
        cdef double size
        self.form = packed_form(self.walk.shape[rank - 2], columns, &size)

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t[RP_MAX_AXES] index
        cdef Py_ssize_t matrix, panels = divide_up(self.form.columns, RP_PANEL)
        cdef Py_ssize_t first = panels * share // shares * RP_PANEL
        cdef Py_ssize_t last = min(panels * (share + 1) // shares * RP_PANEL,
                                   self.walk.shape[self.walk.rank - 1])
        cdef rp_matrix to = self.form
        cdef rp_view source
        for matrix in range(self.matrices if first < last else 0):
            rp_unravel(&self.walk, matrix, index)
            source = rp_matrix_at(&self.walk, 0, run.bases, index)
            source = rp_block(&source, 0, first, source.rows, last - first)
            to.data = rp_matrix_at(&self.walk, 1, run.bases, index).data
            run.kernels.pack(&to, 0, first, &source, NULL)


cdef inline rp_rows rows_of(rp_view view) noexcept nogil:
    return rows_at(<float*>view.data, view.row_stride // 4)


cdef enum:  # the places of a product
    A, B, C, START, BANDS


cdef class Product(Step):
    """c = start + a · b. The walk has c's shape, padded to whole granules.

    With `weights`, a list of packed constants, the address of the place b is four times the number
    of one of them. Otherwise b is what `Pack` made or, with a `row_stride`, dense rows.
    """

    cdef list weights
    cdef rp_matrix* forms
    cdef bint has_weights, has_start

    def __cinit__(self, number, rank, table, Py_ssize_t depth, list weights, Py_ssize_t row_stride,
                  bint has_start):
        cdef Py_ssize_t rows = self.walk.shape[rank - 2], columns = self.walk.shape[rank - 1]
        cdef double size
        self.weights, self.has_weights, self.has_start = weights, bool(weights), has_start
        self.forms = <rp_matrix*>malloc((len(weights) + 1) * sizeof(rp_matrix))
        if self.forms == NULL:
            raise MemoryError
        self.forms[0] = packed_form(depth, columns, &size)
        if row_stride:
            self.forms[0].panel_stride, self.forms[0].group_stride = 4 * RP_PANEL, 4 * row_stride
        for index, matrix in enumerate(weights):
            self.forms[index] = (<Matrix?>matrix).packed
        self.work = 2.0 * self.matrices * max(rows, <Py_ssize_t>STREAMING_ROWS) * columns * depth

    def __dealloc__(self):
        free(self.forms)

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t rows = self.walk.shape[self.walk.rank - 2], panels
        cdef Py_ssize_t first = 0, last = self.matrices * rows, matrix = 0
        cdef rp_gemm g
        memset(&g, 0, sizeof(g))
        g.last, g.last_first = self.forms[0].columns, run.turn
        if shares > 1:
            if rp_dots[<int>self.forms[0].precision].narrows:
                shares = min(shares, <Py_ssize_t>MOST_BANDS)
            if share >= shares:
                return
            panels = divide_up(g.last, RP_PANEL)
            if rows < SHARED_ROWS * shares and self.matrices < shares <= panels:
                g.first = panels * share // shares * RP_PANEL
                g.last = min(panels * (share + 1) // shares * RP_PANEL, g.last)
            else:
                first, last = last * share // shares, last * (share + 1) // shares
                matrix = first // rows
                first, last = first - matrix * rows, last - matrix * rows
        while first < last:
            self.multiply(run, &g, matrix, first, min(last, rows), share)
            matrix, first, last = matrix + 1, 0, last - rows

    cdef void multiply(self, Run* run, rp_gemm* g, Py_ssize_t matrix, Py_ssize_t first,
                       Py_ssize_t last, Py_ssize_t share) noexcept nogil:
        """Rows first to last of one matrix of the walk."""
        cdef Py_ssize_t[RP_MAX_AXES] index
        rp_unravel(&self.walk, matrix, index)
        cdef rp_view a = rp_matrix_at(&self.walk, A, run.bases, index)
        cdef char* address = rp_matrix_at(&self.walk, B, run.bases, index).data
        cdef rp_matrix b
        if self.has_weights:
            g.b = &self.forms[<size_t>address // 4]
        else:
            b, g.b = self.forms[0], &b
            b.data = address
        cdef Py_ssize_t band = last - first
        cdef rp_operand narrowed
        cdef Arena arena
        memset(&narrowed, 0, sizeof(narrowed))
        if rp_dots[<int>g.b.precision].narrows:
            band, arena = min(a.rows, <Py_ssize_t>BAND_ROWS), arena_at(self.view(run, BANDS).data)
            for _ in range(share + 1):
                narrowed = take_operand(&arena, band, g.b.depth)
        g.a_step = 0 if a.column_stride == 4 else a.column_stride
        while first < last:
            g.rows = min(band, last - first)
            g.a = operand_of(run.kernels, narrowed, rp_block(&a, first, 0, g.rows, g.b.depth),
                             g.b.precision, NULL)
            g.c = rp_offset(rows_of(rp_matrix_at(&self.walk, C, run.bases, index)), first, 0)
            if self.has_start:
                g.start = rp_offset(rows_of(rp_matrix_at(&self.walk, START, run.bases, index)),
                                    first, 0)
            run.kernels.gemm(g)
            first += g.rows


cdef enum:  # the places of a recurrent layer
    X, Y, FIRST_H, LAST_H, FIRST_C, LAST_C, LENGTHS, SCRATCH


cdef Call call_of(Network network, Py_ssize_t steps, Py_ssize_t rows) noexcept:
    cdef Call call
    memset(&call, 0, sizeof(call))
    call.stack, call.batch.steps, call.batch.rows, call.serial = &network.stack, steps, rows, True
    return call


cdef inline Py_ssize_t table_bytes(Py_ssize_t rows) noexcept nogil:
    """For the lengths as integers, and what `sort_rows` makes of them."""
    return rp_round_up((4 * rows + 1) * sizeof(Py_ssize_t), 64)


def scratch_floats(Network network, steps, rows):
    """The room that a `Recurrent` step needs on one thread. More threads borrow their own."""
    cdef Call call = call_of(network, steps, rows)
    call.y.view.data = <char*>&call  # any address: there is a y
    return (int(scratch_for(&call)) + table_bytes(rows)) // 4


cdef class Recurrent(Step):
    """A network's call. The walk's axes are steps (or layers), rows and channels.

    `widths` has the channels of each place, and 0 for one that is absent.
    """

    cdef Network network
    cdef Call call
    cdef Py_ssize_t[SCRATCH + 1] widths

    def __cinit__(self, number, rank, table, Network network, widths):
        self.network, self.widths = network, widths
        self.call = call_of(network, self.walk.shape[0], self.walk.shape[1])
        self.work = work_of(&network.stack, &self.call.batch)

    cdef void bind(self, const Run* run, Py_ssize_t place, Sequence* sequence) noexcept nogil:
        if self.widths[place]:
            sequence.view = self.view(run, place)
            sequence.view.columns = self.widths[place]
            sequence.step_stride = self.walk.places[place * (3 + self.walk.rank) + 3]

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef Call call = self.call
        cdef Py_ssize_t row, rows = call.batch.rows
        cdef Py_ssize_t* tables = <Py_ssize_t*>self.view(run, SCRATCH).data
        self.bind(run, X, &call.x)
        self.bind(run, Y, &call.y)
        self.bind(run, FIRST_H, &call.first_h)
        self.bind(run, LAST_H, &call.last_h)
        self.bind(run, FIRST_C, &call.first_c)
        self.bind(run, LAST_C, &call.last_c)
        if self.widths[<int>LENGTHS]:
            for row in range(rows):
                tables[row] = <Py_ssize_t>(<float*>self.view(run, LENGTHS).data)[row]
            sort_rows(&call.batch, tables, tables + rows)
        call.scratch = <char*>tables + table_bytes(rows)
        call.scratch_size = 4 * self.widths[<int>SCRATCH] - table_bytes(rows)
        call.serial, call.watch = run.serial, run.watch
        cdef Status status = forward(&call)
        return FINISHED if status == DONE else STOPPED if status == INTERRUPTED else SHORT_OF_MEMORY
