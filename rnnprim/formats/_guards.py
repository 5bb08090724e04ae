"""What stands between a reader and a bad file."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    import zipfile

MAX_NESTING = 100  # real files nest about ten deep; Python's stack holds a thousand frames
MAX_EXPANSION = 100  # trained weights barely compress, and are seldom tied more than twice
FREE_BYTES = 16 << 20  # lets a small file hold mostly zeros
_ZIP_TAIL = 22 + 0xFFFF  # a zip's closing record, and the longest comment

Members = dict[str, "zipfile.ZipInfo"]
"""The files of an archive by name, with forward slashes whichever system packed it."""


class Budget:
    """Bounds what a file unpacks to, by compression, sharing or broadcasting, by its own size."""

    def __init__(self, file_size: int) -> None:
        self._left = FREE_BYTES + MAX_EXPANSION * file_size

    def add_file(self, size: int) -> None:
        self._left += MAX_EXPANSION * size

    def spend(self, size: int, what: str) -> None:
        """Account for `size` bytes, before they are allocated."""
        self._left -= size
        if self._left < 0:
            raise ValueError(
                f"{what} claims more data than the file holds "
                f"(a file may unpack to {MAX_EXPANSION} times its size)"
            )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"its contents are nested more than {MAX_NESTING} deep")


def open_zip(file: BinaryIO, budget: Budget) -> tuple[zipfile.ZipFile, Members]:
    import zipfile  # here, since it is slow to import and a `Model` has no use for it

    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"the zip archive is truncated or damaged ({error})") from error
    listed = archive.infolist()
    budget.spend(sum(member.file_size for member in listed), "the zip directory")
    # One wrong length in the directory hides the entries after it, and zipfile does not count
    # them. The closing record has the count at byte 10, or 0xFFFF if that is too small.
    file.seek(max(0, file.seek(0, 2) - _ZIP_TAIL))
    count = int.from_bytes(file.read().rpartition(b"PK\x05\x06")[2][6:8], "little")
    if count not in (len(listed) & 0xFFFF, 0xFFFF):
        raise ValueError(f"the zip archive is damaged: it lists {len(listed)} of {count} members")
    members: Members = {}
    for member in listed:
        name = member.filename.replace("\\", "/")
        if name in members:
            raise ValueError(f"the zip archive has two members named {name!r}")
        if member.file_size or not name.endswith("/"):
            members[name] = member
    return archive, members


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where in the model a `ValueError` arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this format needs the {module} package: install rnnprim with its '{extra}' extra, "
            f"rnnprim[{extra}]"
        ) from error
