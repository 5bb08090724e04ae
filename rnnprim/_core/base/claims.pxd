# A flag that one thread holds at a time, with or without a GIL. Nobody ever waits for it.

cdef extern from * nogil:
    """
    #define rp_claim(flag) (!__atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE))
    #define rp_release(flag) __atomic_store_n(flag, 0, __ATOMIC_RELEASE)
    """
    bint try_claim "rp_claim"(bint* flag)
    void release "rp_release"(bint* flag)


cdef inline int claim_stream(bint* busy) except -1:
    if not try_claim(busy):
        raise RuntimeError("this stream is in use; a stream belongs to one thread at a time")
    return 0
