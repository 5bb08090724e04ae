"""Errors that name their file, and files that are written whole or not at all."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]
# The most bytes in an ONNX file. It also stands for a live model's size, which is slow to measure.
PROTOBUF_LIMIT = 2**31
HEAD_BYTES = 1024  # enough to tell what a file is, even a page that starts with blank lines
_MARKUP = (
    *(b"<!doctype", b"<html", b"<head", b"<body", b"<meta", b"<script", b"<title", b"<!--"),
    *(b"<?xml", b"<error>"),  # how stores of files refuse a request
)

# How HDF5, zlib, protobuf and the system word a failed allocation, in errors of other types.
_NO_MEMORY = re.compile(
    r"(cannot|can't|unable to) allocate|alloc(ation)? failed|out of memory|bad_alloc", re.IGNORECASE
)


def is_safetensors(head: bytes) -> bool:
    return head[6:9] == b"\0\0{"  # a 64-bit length, then JSON


def check_download(head: bytes) -> None:
    """Refuses what a failed download leaves in a model's place, from the file's first bytes."""
    start = head[:HEAD_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"version https://git-lfs.", b"version https://hawser.")):
        raise ValueError(
            "it is a Git LFS pointer, not the file itself; run `git lfs pull`, or download the file"
        )
    if start.startswith(_MARKUP):
        raise ValueError(
            "it is a web page (HTML or XML), not the file itself; the download failed, or its "
            "address was that of a page about the file"
        )


def check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; expected a string or a path")


@contextmanager
def blame(path: StrPath) -> Iterator[None]:
    """Turn whatever a parser raises on a bad file into a `ValueError` that starts with its path."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error)
        if not isinstance(error, ValueError):
            if getattr(error, "errno", None) == errno.ENOMEM or _NO_MEMORY.search(cause):
                raise MemoryError(f"{path}: {cause}") from error
            cause = f"the file is truncated or damaged ({type(error).__name__}: {cause})"
        raise ValueError(cause if cause.startswith(f"{path} ") else f"{path}: {cause}") from error


@contextmanager
def replace_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, and its permissions, once it is complete.

    On Linux it has no name until then, so that a process which is killed leaves nothing behind.
    """
    check_path(path)
    target = Path(path).resolve()
    if not os.path.basename(path) or (target.exists() and not target.is_file()):
        raise OSError(f"{os.fspath(path)!r} is not a regular file")
    scratch = target.with_name(f".rnnprim-{os.urandom(8).hex()}.tmp")
    try:
        unnamed = _open_unnamed(target.parent)
        with nullcontext() if unnamed else _removed_on_sigterm(scratch):
            with unnamed or scratch.open("xb") as file:
                handle = f"/proc/self/fd/{file.fileno()}" if unnamed else scratch
                if target.exists():
                    os.chmod(handle, stat.S_IMODE(target.stat().st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
                if unnamed:  # with a `src_dir_fd` Python calls linkat, which follows the handle
                    os.link(handle, scratch, src_dir_fd=file.fileno())
            scratch.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            scratch.chmod(0o600)  # Windows does not delete a read-only file
        with suppress(OSError):
            scratch.unlink()


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """None where the system or the file system has no such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


@contextmanager
def _removed_on_sigterm(path: Path) -> Iterator[None]:
    """By default SIGTERM ends Python without unwinding. Only the main thread may change that."""
    import signal
    import threading

    def remove_and_end(*_: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if not is_default or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, remove_and_end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
