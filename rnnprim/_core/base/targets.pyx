"""The kernel tables of this build, the CPU's flags, and the table that each thread uses."""

cdef extern from "rnnprim/targets.h":
    const rp_kernels* rp_targets[]

cdef extern from "rnnprim/os/cpuinfo.h":
    ctypedef void (*rp_flag_sink)(void* context, const char* flag, int usable) noexcept
    void rp_probe_cpu(rp_flag_sink found, void* context)

cdef extern from * nogil:
    """static __thread const rp_kernels *thread_choice;"""
    const rp_kernels* thread_choice

cdef const rp_kernels* process_choice = NULL


cdef class Target:
    """One ISA's kernels."""

    def __init__(self):
        raise TypeError("targets are not made from Python")

    @property
    def name(self):
        return self.kernels.name.decode()

    @property
    def flags(self):
        return frozenset(self.kernels.flags.decode().split())


cdef list wrap_targets():
    cdef list targets = []
    cdef Target target
    while rp_targets[len(targets)]:
        target = Target.__new__(Target)
        target.kernels = rp_targets[len(targets)]
        targets.append(target)
    return targets


cdef list built = wrap_targets()
BUILT = tuple(built)


cdef void collect(void* flags, const char* flag, int usable) noexcept:
    if usable:
        (<set>flags).add(flag.decode())


def probe():
    """The flags that both the CPU and the operating system support."""
    flags = set()
    rp_probe_cpu(collect, <void*>flags)
    return frozenset(flags)


cdef const rp_kernels* active_kernels() noexcept nogil:
    return thread_choice if thread_choice else process_choice


cpdef Target active():
    cdef Target target
    for target in built:
        if target.kernels == active_kernels():
            return target
    raise RuntimeError("no ISA has been chosen")


def choose_for_process(Target target not None):
    global process_choice
    process_choice = target.kernels


def choose_for_thread(Target target):
    """Sets this thread's choice, None for the process's. Returns the one before."""
    global thread_choice
    before = active() if thread_choice else None
    thread_choice = NULL
    if target is not None:
        thread_choice = target.kernels
    return before
