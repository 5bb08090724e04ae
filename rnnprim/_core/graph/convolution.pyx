"""The step that convolves a block of a picture at a time, and finishes it while it is in cache.

    windows of x  ->  sums, in scratch  ->  a vector program, such as an activation  ->  a pool

Pictures are (N, lines, columns, channels), and the walk has the shape of the sums.
"""

import numpy as np

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from rnnprim._core.base.kernels cimport (
    RP_PANEL, divide_up, operand_of, rows_at, rp_dots, rp_gemm, rp_matrix, rp_operand, rp_round_up,
    rp_rows, rp_view, rp_view_of,
)
from rnnprim._core.base.memory cimport (
    Arena, arena_at, borrow, give_back, row_stride, take, take_operand,
)
from rnnprim._core.base.team cimport interrupted, threads_for
from rnnprim._core.graph.steps cimport (
    DOUBTED, FINISHED, FLUSHES, RP_DEPTHWISE_RUN, RP_FLUSHING_MODE, RP_GRADUAL_MODE,
    SHORT_OF_MEMORY, STOPPED, WATCHED_WORK, NativeStep, Outcome, Run, even_part, graph_kernels,
    rp_axis, rp_grid, rp_instruction, rp_map, rp_matrix_at, rp_place_of, rp_set_float_mode,
    rp_windows, tile_elements,
)
from rnnprim._core.product.matrix cimport Matrix

cnp.import_array()

cdef enum Way:
    ROWS  # a product whose rows are the pixels of x, read where they lie
    WINDOWS  # a product whose rows are gathered windows
    TILES  # Winograd's: a product for each element of a tile
    DEPTHWISE

WAYS = {"rows": <int>ROWS, "windows": <int>WINDOWS, "tiles": <int>TILES,
        "depthwise": <int>DEPTHWISE}

cdef enum:  # the places. Those of the vector program follow.
    X, START, POOLED, OWN_PLACES

cdef enum:  # the numbers: the channels, and then these for each axis
    SIZE, TAPS, STRIDE, DILATION, BEFORE, POOL, AXIS_NUMBERS

cdef enum:
    NEAR_FLOATS = 6 * 1024  # of a block's windows and sums, which should stay in L1
    TILES_FLOATS = 1 << 16  # of its transforms, which should stay in L2
    FEWEST_ROWS = 48  # of a product, to repay fetching its weights from L2
    FAR_WEIGHTS = 1 << 17  # from this many on they lie further off, and the rows double
    DEPTHWISE_LINES = 8  # of a block, which share their inputs
    DEPTHWISE_PIXELS = 128


cdef struct BlockScratch:  # one thread's scratch
    rp_grid sums, windows, spread, products, direct
    rp_operand narrowed


cdef struct PixelBlock:
    Py_ssize_t picture, pictures, line, lines, column, columns


cdef Py_ssize_t common_multiple(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    cdef Py_ssize_t multiple = a
    while multiple % b:
        multiple += a
    return multiple


cdef rp_grid take_grid(Arena* arena, Py_ssize_t outer, Py_ssize_t inner, Py_ssize_t width,
                       Py_ssize_t gap) noexcept nogil:
    cdef rp_grid grid
    grid.inner = row_stride(width)
    grid.outer = inner * grid.inner + gap
    grid.data = <float*>take(arena, outer * grid.outer + RP_PANEL, sizeof(float))
    return grid


cdef inline rp_grid grid_at(rp_grid grid, Py_ssize_t outer, Py_ssize_t inner) noexcept nogil:
    grid.data += outer * grid.outer + inner * grid.inner
    return grid


cdef class Convolution(NativeStep):
    """START is the bias, padded to whole panels, or any start for ROWS. A depthwise filter's taps
    follow its bias there. The other ways have packed `weights`: for TILES
    one for each element of a tile and, to mend outputs that are not finite, one more for the
    windows. Without that one, such a run is DOUBTED.

    The vector program reads the sums, and stores where it likes. Before a pool, it stores to the
    sums.
    """

    cdef Way way
    cdef list weights
    cdef rp_matrix* forms
    cdef Py_ssize_t planes  # elements of a tile
    cdef bint mends, pools, keeps_subnormals
    cdef int pool_operation
    cdef cnp.ndarray code
    cdef rp_map map

    # What `resize` finds.
    cdef rp_windows windows
    cdef PixelBlock most  # the size of a block
    cdef Py_ssize_t unit_lines, unit_columns, down, across, blocks, filters, depth

    # While it runs.
    cdef char* all_scratch
    cdef bint is_doubted

    def __cinit__(self, target, form, table, Way way, list weights, list code,
                  Py_ssize_t registers, bint keeps_subnormals, pool_operation):
        self.way, self.weights, self.keeps_subnormals = way, weights, keeps_subnormals
        self.forms = <rp_matrix*>malloc((len(weights) + 1) * sizeof(rp_matrix))
        if self.forms == NULL:
            raise MemoryError
        for index, matrix in enumerate(weights):
            self.forms[index] = (<Matrix?>matrix).packed
        self.planes = len(weights) // 4 * 4
        self.mends = way == TILES and len(weights) > self.planes
        self.pools, self.pool_operation = pool_operation is not None, pool_operation or 0
        self.code = np.array(code, np.int32)
        self.map.walk, self.map.code = self.walk, <rp_instruction*>self.code.data
        self.map.walk.places = <const Py_ssize_t*>rp_place_of(&self.walk, OWN_PLACES)
        self.map.length = cnp.PyArray_NBYTES(self.code) // sizeof(rp_instruction)
        self.map.tile_columns = tile_elements(max(registers, 1))
        self.map.register_bytes = 4 * self.map.tile_columns

    def __dealloc__(self):
        free(self.forms)

    cdef inline Py_ssize_t setting(self, Py_ssize_t axis, Py_ssize_t which) noexcept nogil:
        return self.numbers[1 + axis * AXIS_NUMBERS + which]

    cdef rp_axis axis_of(self, Py_ssize_t axis) noexcept nogil:
        return rp_axis(self.setting(axis, SIZE), rp_place_of(&self.walk, X).strides[1 + axis],
                       self.setting(axis, TAPS), self.setting(axis, STRIDE),
                       self.setting(axis, DILATION), -self.setting(axis, BEFORE), 0)

    cdef void resize(self) noexcept nogil:
        cdef const Py_ssize_t* shape = self.walk.shape
        cdef rp_windows* w = &self.windows
        w.channels, w.down, w.across = self.numbers[0], self.axis_of(0), self.axis_of(1)
        self.filters = rp_round_up(shape[3], self.kernels.granule)
        self.depth = w.down.taps * w.across.taps * (1 if self.way == DEPTHWISE else w.channels)
        self.choose_blocks()
        self.down = divide_up(shape[1], self.most.lines)
        self.across = divide_up(shape[2], self.most.columns)
        self.blocks = divide_up(shape[0], self.most.pictures) * self.down * self.across
        cdef BlockScratch own
        self.scratch = self.lay_out(&own, &self.most, NULL)
        self.work = 2.0 * shape[0] * shape[1] * shape[2] * shape[3] * (self.depth + 8)

    cdef void choose_blocks(self) noexcept nogil:
        """A block holds whole tiles and pools. It spans pictures only if it holds them whole."""
        cdef const Py_ssize_t* shape = self.walk.shape
        cdef const rp_windows* w = &self.windows
        cdef Py_ssize_t rows = FEWEST_ROWS * (2 if self.depth * self.filters >= FAR_WEIGHTS else 1)
        cdef Py_ssize_t pixels = max(rows, NEAR_FLOATS // (self.depth + self.filters)), lines = 1
        self.unit_lines = self.unit_columns = 1
        if self.way == TILES:
            self.unit_lines = 1 if w.down.taps == 1 else 2 * w.down.dilation
            self.unit_columns = 2 * w.across.dilation
            pixels = max(rows, TILES_FLOATS // (self.planes * (w.channels + self.filters)))
            pixels *= 2 if w.down.taps == 1 else 4
        elif self.way == DEPTHWISE:
            self.unit_columns = RP_DEPTHWISE_RUN
            lines = min(shape[1], <Py_ssize_t>DEPTHWISE_LINES)
            pixels = max(<Py_ssize_t>DEPTHWISE_PIXELS, NEAR_FLOATS // self.filters)
        cdef Py_ssize_t high = common_multiple(self.unit_lines, self.setting(0, POOL))
        cdef Py_ssize_t wide = common_multiple(self.unit_columns, self.setting(1, POOL))
        if self.way == ROWS or self.way == WINDOWS:
            wide = common_multiple(wide, self.kernels.tile_rows)
        self.most.columns = even_part(shape[2], max(pixels // max(high, lines), wide), wide)
        if self.way == ROWS:  # lines lie at no one stride
            pixels = 0
        self.most.lines = even_part(shape[1], max(pixels // self.most.columns, high), high)
        self.most.pictures = 1
        if self.most.lines == shape[1] and self.most.columns == shape[2]:
            self.most.pictures = even_part(shape[0], max(pixels // (shape[1] * shape[2]), 1), 1)

    cdef inline Py_ssize_t padded_lines(self, const PixelBlock* block) noexcept nogil:
        return rp_round_up(block.lines, self.unit_lines)

    cdef double lay_out(self, BlockScratch* own, const PixelBlock* block,
                        char* base) noexcept nogil:
        cdef Arena arena = arena_at(base)
        cdef Py_ssize_t lines = block.pictures * self.padded_lines(block), tiles
        cdef Py_ssize_t columns = rp_round_up(block.columns, self.unit_columns)
        own.sums = take_grid(&arena, lines, columns, self.filters, 0)
        if self.way == WINDOWS or self.mends:
            own.windows = take_grid(&arena, lines, columns, self.depth, 0)
        if self.mends:
            own.direct = take_grid(&arena, lines, columns, self.filters, 0)
        if self.way == TILES:  # an odd count of cache lines keeps the planes off each other's sets
            tiles = rp_round_up(lines * columns // (2 if self.planes == 4 else 4), 2)
            own.spread = take_grid(&arena, self.planes, tiles, self.windows.channels, RP_PANEL)
            own.products = take_grid(&arena, self.planes, tiles, self.filters, RP_PANEL)
        if self.way != DEPTHWISE and rp_dots[<int>self.forms[0].precision].narrows:
            own.narrowed = take_operand(&arena, lines * columns, self.depth)
        return arena.size

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef int threads = 1 if run.serial or self.work < WATCHED_WORK else threads_for(self.work)
        threads, self.is_doubted = <int>min(<Py_ssize_t>threads, self.blocks), False
        if threads == 1:
            self.all_scratch = run.scratch
            self.run_share(run, 0, 1)
        else:
            self.all_scratch = <char*>borrow(threads * self.scratch)
            if self.all_scratch == NULL:
                return SHORT_OF_MEMORY
            self.share_among(run, threads)
            give_back(self.all_scratch)
        if run.watch and run.watch.stopped:
            return STOPPED
        return DOUBTED if self.is_doubted else FINISHED

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef const Py_ssize_t* shape = self.walk.shape
        cdef Py_ssize_t number
        cdef PixelBlock block
        cdef BlockScratch own
        memset(&own, 0, sizeof(own))
        for number in range(self.blocks * share // shares, self.blocks * (share + 1) // shares):
            if self.work > 100 * WATCHED_WORK and interrupted(run.watch, 0):
                return
            block.picture = number // (self.down * self.across) * self.most.pictures
            block.line = number // self.across % self.down * self.most.lines
            block.column = number % self.across * self.most.columns
            block.pictures = min(self.most.pictures, shape[0] - block.picture)
            block.lines = min(self.most.lines, shape[1] - block.line)
            block.columns = min(self.most.columns, shape[2] - block.column)
            self.lay_out(&own, &block, self.all_scratch + share * <Py_ssize_t>self.scratch)
            if self.way == ROWS:
                self.multiply(own.sums, self.rows_in(run, START, &block),
                              self.rows_in(run, X, &block), block.columns, &own)
            elif self.way == WINDOWS:
                self.by_windows(run, &block, &own, own.sums)
            elif self.way == TILES:
                self.by_tiles(run, &block, &own)
            else:
                self.by_channels(run, &block, &own)
            self.finish(run, &block, &own)

    cdef rp_rows rows_in(self, const Run* run, Py_ssize_t place,
                         const PixelBlock* block) noexcept nogil:
        """The pixels of a block that has one line."""
        cdef Py_ssize_t[2] index = [block.picture, block.line]
        cdef rp_view line = rp_matrix_at(&self.walk, place, run.bases, index)
        return rows_at(<float*>(line.data + block.column * line.row_stride), line.row_stride // 4)

    cdef rp_windows windows_in(self, const Run* run, const PixelBlock* block,
                               Py_ssize_t picture) noexcept nogil:
        cdef Py_ssize_t[2] index = [block.picture + picture, 0]
        cdef rp_windows w = self.windows
        w.data = rp_matrix_at(&self.walk, X, run.bases, index).data
        w.down.start, w.down.count = w.down.start + block.line * w.down.stride, block.lines
        w.across.start += block.column * w.across.stride
        w.across.count = block.columns
        return w

    cdef void multiply(self, rp_grid sums, rp_rows start, rp_rows a, Py_ssize_t rows,
                       const BlockScratch* own) noexcept nogil:
        cdef rp_operand narrowed = own.narrowed
        cdef rp_gemm g
        memset(&g, 0, sizeof(g))
        g.b, g.start, g.c = &self.forms[self.planes], start, rows_at(sums.data, sums.inner)
        g.rows, g.last = rows, self.filters
        g.offsets = narrowed.has_zeros = g.b.zeros != NULL
        g.a = operand_of(self.kernels, narrowed, rp_view_of(a, rows, self.depth), g.b.precision,
                         NULL)
        self.kernels.gemm(&g)

    cdef void by_windows(self, const Run* run, const PixelBlock* block, const BlockScratch* own,
                         rp_grid sums) noexcept nogil:
        cdef Py_ssize_t picture, lines = self.padded_lines(block)
        cdef Py_ssize_t columns = rp_round_up(block.columns, self.unit_columns)
        cdef rp_windows w
        cdef rp_grid to
        for picture in range(block.pictures):
            w, to = self.windows_in(run, block, picture), grid_at(own.windows, picture * lines, 0)
            w.down.count, w.across.count = lines, columns
            graph_kernels(self).gather_windows(&to, &w)
        self.multiply(sums, rows_at(<float*>self.view(run, START).data, 0),
                      rows_at(own.windows.data, own.windows.inner),
                      block.pictures * lines * columns, own)

    cdef void by_tiles(self, const Run* run, const PixelBlock* block,
                       const BlockScratch* own) noexcept nogil:
        cdef const float* bias = <float*>self.view(run, START).data
        cdef Py_ssize_t picture, plane, tiles = 0
        cdef bint is_finite = True
        cdef rp_windows w
        cdef rp_grid to, source
        for picture in range(block.pictures):
            w, to = self.windows_in(run, block, picture), grid_at(own.spread, 0, picture * tiles)
            tiles = graph_kernels(self).spread_tiles(&to, &w)
        cdef rp_gemm g
        memset(&g, 0, sizeof(g))
        g.rows, g.last = block.pictures * tiles, self.filters
        for plane in range(self.planes):
            g.a.rows = rows_at(grid_at(own.spread, plane, 0).data, own.spread.inner)
            g.c = rows_at(grid_at(own.products, plane, 0).data, own.products.inner)
            g.b = &self.forms[plane]
            self.kernels.gemm(&g)
        for picture in range(block.pictures):
            to = grid_at(own.sums, picture * self.padded_lines(block), 0)
            source = grid_at(own.products, 0, picture * tiles)
            is_finite &= graph_kernels(self).join_tiles(&to, &source, &w, bias, self.filters)
        if not is_finite and self.mends:
            self.mend(run, block, own)
        elif not is_finite:
            self.is_doubted = True

    cdef void mend(self, const Run* run, const PixelBlock* block,
                   const BlockScratch* own) noexcept nogil:
        """In a tile an infinite input meets itself with both signs, and gives NaN."""
        cdef Py_ssize_t row, index, lines = block.pictures * self.padded_lines(block)
        self.by_windows(run, block, own, own.direct)
        for row in range(lines * own.sums.outer // own.sums.inner):
            for index in range(row * own.sums.inner, row * own.sums.inner + self.filters):
                if not isfinite(own.sums.data[index]):
                    own.sums.data[index] = own.direct.data[index]

    cdef void by_channels(self, const Run* run, const PixelBlock* block,
                          const BlockScratch* own) noexcept nogil:
        cdef rp_view rows = self.view(run, START)
        cdef rp_rows weights = rows_at(<float*>rows.data, rows.row_stride // 4)
        cdef Py_ssize_t picture
        cdef rp_windows w
        cdef rp_grid to
        for picture in range(block.pictures):
            w = self.windows_in(run, block, picture)
            to = grid_at(own.sums, picture * block.lines, 0)
            graph_kernels(self).depthwise(&to, &w, &weights)

    cdef void finish(self, const Run* run, const PixelBlock* block,
                     const BlockScratch* own) noexcept nogil:
        cdef Py_ssize_t high = self.setting(0, POOL), wide = self.setting(1, POOL), picture, line
        cdef Py_ssize_t[4] index
        cdef bint switches = self.keeps_subnormals and self.mode == FLUSHES
        cdef rp_grid sums
        cdef rp_view view
        if switches:
            rp_set_float_mode(RP_GRADUAL_MODE)
        for picture in range(block.pictures):
            for line in range(block.lines):
                sums = grid_at(own.sums, picture * self.padded_lines(block) + line, 0)
                index = [block.picture + picture, block.line + line, block.column, 0]
                if self.map.length:
                    view = rp_view_of(rows_at(sums.data, sums.inner), block.columns,
                                      self.walk.shape[3])
                    graph_kernels(self).map_held(&self.map, self.kernels, run.bases, index, &view)
                if self.pools and line % high == high - 1:
                    index[1], sums = index[1] // high, grid_at(sums, 1 - high, 0)
                    view = rp_matrix_at(&self.walk, POOLED, run.bases, index)
                    view.data += block.column // wide * view.row_stride
                    view.rows = block.columns // wide
                    graph_kernels(self).pool(self.pool_operation, &view, &sums, high, wide)
        if switches:
            rp_set_float_mode(RP_FLUSHING_MODE)
