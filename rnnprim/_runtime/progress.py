"""A one-line progress counter, shown only where standard error is a terminal."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Yield `items`, showing "label 3/10" meanwhile and erasing it at the end."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return
    line = ""
    try:
        for number, item in enumerate(items, 1):
            line = f"{label} {number}/{len(items)}"
            print(line, end="\r", file=sys.stderr, flush=True)
            yield item
    finally:
        print(" " * len(line), end="\r", file=sys.stderr, flush=True)
