"""Aligned memory, and a small cache of scratch blocks that spares calls their page faults."""

from libc.math cimport ceil, ilogb, ldexp
from libc.stdint cimport uint64_t
from libc.string cimport memmove

from rnnprim._core.base.claims cimport release, try_claim
from rnnprim._core.base.kernels cimport rp_round_up


cdef extern from * nogil:
    """
    #ifdef __SANITIZE_ADDRESS__
    #define BOUNDS_ARE_WATCHED 1
    #else
    #define BOUNDS_ARE_WATCHED 0
    #endif
    """
    const bint BOUNDS_ARE_WATCHED  # by AddressSanitizer, which sees only blocks from `malloc`

cdef extern from "rnnprim/os/system.h" nogil:
    const bint RP_HAS_HUGE_PAGES
    void* rp_allocate(size_t alignment, size_t size)
    void rp_free(void* block)
    uint64_t rp_physical_memory()
    size_t rp_page_size()
    void* rp_map_pages(size_t size)
    void rp_unmap_pages(void* pages, size_t size)
    void rp_advise_huge(void* pages, size_t size)

cdef enum:
    LINE = 64
    HUGE_PAGE = 2 << 20
    PADDED_BYTES = 64 << 10  # a smaller block comes from pages that malloc has in use
    SLAB_BYTES = 8 * HUGE_PAGE
    SMALLEST_PIECE = 32 << 10  # of a slab; each takes whole pages
    CACHE_BLOCKS = 64
    CACHE_BYTES = 256 << 20  # holds the tape of a large training step; older blocks are freed

cdef size_t* cached[CACHE_BLOCKS]  # oldest first; the first word of each is its size
cdef int cached_count = 0
cdef bint cache_busy = False  # nobody waits for it, so a fork in the middle cannot hang the child
cdef size_t cached_bytes = 0
cdef char* slab = NULL  # the part that has not been dealt out; `cache_busy` guards it too
cdef size_t slab_left = 0
cdef size_t piece_bytes = 0  # for tests


def physical_memory():
    """The machine's, in bytes."""
    return rp_physical_memory()


def bytes_in_pieces():
    """For tests: what has been cut from slabs and is in use. `malloc` does not count it."""
    return piece_bytes


cdef void* allocate(double size) noexcept nogil:
    """Memory for `rp_free`, or NULL. Huge pages spare streamed weights their TLB misses."""
    if size > 2.0 ** 52:
        return NULL
    cdef bint is_huge = RP_HAS_HUGE_PAGES and size >= HUGE_PAGE
    cdef void* block = rp_allocate(HUGE_PAGE if is_huge else LINE, <size_t>max(size, 1.0))
    if block and is_huge:
        rp_advise_huge(block, <size_t>size)
    return block


cdef char* cut_from_slab(size_t size) noexcept nogil:
    """Whole pages for `rp_unmap_pages`, or NULL. Pieces that are cut in a row share huge pages.

    L2 places a line by its physical address. Scattered small pages crowd some of its sets, so that
    weights which should fit it do not.
    """
    global slab, slab_left, piece_bytes
    cdef char* piece = NULL
    cdef size_t skipped
    if not try_claim(&cache_busy):
        return NULL
    if slab_left < size:
        if slab_left:
            rp_unmap_pages(slab, slab_left)
        slab_left = 0
        slab = <char*>rp_map_pages(SLAB_BYTES)
        if slab != NULL:
            skipped = -<size_t>slab % HUGE_PAGE
            if skipped:
                rp_unmap_pages(slab, skipped)
            slab, slab_left = slab + skipped, SLAB_BYTES - skipped
            rp_advise_huge(slab, slab_left)
    if slab_left >= size:
        piece, slab, slab_left = slab, slab + size, slab_left - size
        piece_bytes += size
    release(&cache_busy)
    return piece


cdef size_t* remove(int index) noexcept nogil:
    global cached_count, cached_bytes
    cdef size_t* block = cached[index]
    cached_count -= 1
    cached_bytes -= block[0]
    memmove(&cached[index], &cached[index + 1], (cached_count - index) * sizeof(size_t*))
    return block


cdef double size_class(double size) noexcept nogil:
    """One of four sizes in each doubling, so that a block also serves calls a little larger."""
    if not PADDED_BYTES <= size <= CACHE_BYTES:
        return size
    cdef double unit = ldexp(0.25, ilogb(size))
    return ceil(size / unit) * unit


cdef void* borrow(double size) noexcept nogil:
    """Memory for `give_back`, with old contents, or NULL."""
    cdef size_t* block = NULL
    cdef int index
    if try_claim(&cache_busy):
        for index in reversed(range(cached_count)):
            if size <= cached[index][0] <= 1.5 * size:
                block = remove(index)
                break
        release(&cache_busy)
    if block == NULL:
        size = size_class(size)
        block = <size_t*>allocate(size + LINE)
        if block == NULL:
            return NULL
        block[0] = <size_t>size
    return <char*>block + LINE


cdef void give_back(void* data) noexcept nogil:
    global cached_count, cached_bytes
    if data == NULL:
        return
    cdef size_t* block = <size_t*>(<char*>data - LINE)
    if block[0] > CACHE_BYTES or not try_claim(&cache_busy):
        rp_free(block)
        return
    while cached_count == CACHE_BLOCKS or cached_bytes + block[0] > CACHE_BYTES:
        rp_free(remove(0))
    cached[cached_count] = block
    cached_count += 1
    cached_bytes += block[0]
    release(&cache_busy)


cdef class Block:
    """Memory that lives as long as this object."""

    def __dealloc__(self):
        global piece_bytes
        if self.borrowed:
            give_back(self.data)
        elif self.mapped:
            piece_bytes -= self.mapped
            rp_unmap_pages(self.data, self.mapped)
        else:
            rp_free(self.data)


cdef Block new_block(double size, bint borrowed):
    cdef Block block = Block.__new__(Block)
    block.borrowed = borrowed
    block.data = <char*>(borrow(size) if borrowed else allocate(size))
    if block.data == NULL:
        raise MemoryError(f"rnnprim could not allocate {size:.0f} bytes")
    return block


cdef Block new_weights(double size):
    """A block that is made once, and then read again and again."""
    cdef Block block = Block.__new__(Block)
    cdef size_t pages
    if RP_HAS_HUGE_PAGES and SMALLEST_PIECE <= size < HUGE_PAGE and not BOUNDS_ARE_WATCHED:
        pages = rp_round_up(<Py_ssize_t>size, rp_page_size())
        block.data = cut_from_slab(pages)
        if block.data:
            block.mapped = pages
            return block
    return new_block(size, False)
