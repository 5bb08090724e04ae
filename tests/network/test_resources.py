"""Memory stays flat, and running out of it is an ordinary error."""

import ctypes
import gc
import sys

import numpy as np
import pytest
from cases import PRECISIONS, Case, same_bits

import rnnprim
from rnnprim._core.base import memory


class MallocInfo(ctypes.Structure):
    """glibc's mallinfo2: item 4 is the bytes in use in mapped blocks, and item 7 in the heap."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated():
    """Bytes in use, with Python's small objects at their least size.

    The resident size would not do: allocators, and above all AddressSanitizer, keep freed memory.
    """
    gc.collect()
    process = ctypes.CDLL(None)
    if sanitizer := getattr(process, "__sanitizer_get_current_allocated_bytes", None):
        sanitizer.restype = ctypes.c_size_t
        in_use = sanitizer()
    else:
        process.mallinfo2.restype = MallocInfo
        counts = process.mallinfo2().counts
        in_use = counts[4] + counts[7]
    return in_use + memory.bytes_in_pieces() + 16 * sys.getallocatedblocks()


def growth(work, times):
    """After a warm-up that fills the caches."""
    for index in range(min(times, 100)):
        work(index)
    before = allocated()
    for index in range(times):
        work(index)
    return allocated() - before


@pytest.mark.linux
def test_a_million_steps_leave_memory_flat():
    stream, frame = Case("lstm", hidden=4).net.stream(), np.ones(5, np.float32)
    references = sys.getrefcount(frame), sys.getrefcount(frame.dtype)
    assert growth(lambda _: stream.step(frame), 1_000_000) < 100_000
    assert np.allclose(references, (sys.getrefcount(frame), sys.getrefcount(frame.dtype)), atol=99)


@pytest.mark.linux
def test_ten_thousand_networks_leave_memory_flat():
    case = Case("vanilla_gru")
    x = case.uniform(2, 2, 5)

    def work(index):
        net = rnnprim.RNN(case.cell, **case.weights)
        if index % 20 < len(PRECISIONS):
            net.astype(PRECISIONS[index % 20]).stream(2)(x)
        net(x, lengths=[1, 2])

    assert growth(work, 10_000) < 100_000


@pytest.mark.linux
def test_refused_calls_leave_memory_flat():
    case = Case("lstm")
    x, given = case.inputs(ragged=True)

    def work(_):
        with pytest.raises(ValueError, match="out"):
            case.net(x, **given, out=x)

    assert growth(work, 3000) < 40_000


@pytest.mark.linux
def test_a_network_keeps_one_copy_of_its_weights(precision):
    size = {"f32": 4, "int8": 1}.get(precision, 2)
    before = allocated()
    net = Case("lstm", inputs=256, hidden=256, layers=2).in_precision(precision)
    assert 2**20 * size <= net.nbytes <= allocated() - before < 1.15 * 2**20 * size


def endless(*shape):
    return np.broadcast_to(np.float32(0), shape)


def test_a_failed_allocation_raises_memory_error():
    """Each size is beyond any address space, so that no overcommitted memory is ever touched."""
    case = Case("lstm", layers=2, direction="concat")
    x, given = case.inputs()
    expected = case.net(x, **given)
    wide = Case("lstm", inputs=1, hidden=2**16, projection=1).net
    for call in [
        lambda: rnnprim.RNN("rnn", endless(1, 1, 2**52, 1, 16), endless(1, 1, 16, 1, 16)),
        lambda: case.net(endless(2**52, 1, 5)),
        lambda: case.net(endless(0, 2**52, 5)),
        lambda: case.net.final_state(endless(2**52, 1, 5)),
        lambda: case.net.final_state(endless(2**55, 9, 5)),
        lambda: wide.stream(2**31 - 1),
    ]:
        with pytest.raises(MemoryError):
            call()
    assert same_bits(case.net(x, **given), expected)
