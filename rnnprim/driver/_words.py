"""The words of a command line, with batch files spliced in."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# Totals for one command line, with a file counted each time that it is included.
MAX_FILES = 2000
MAX_CHARACTERS = 2_000_000


class Word(NamedTuple):
    text: str
    place: str = ""  # "file:line: " in a batch file.


def _split(text: str, path: Path) -> Iterator[Word]:
    """`#` starts a comment, and a trailing backslash joins a word to the next."""
    pieces: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        for piece in line.split():
            if piece.startswith("#"):
                break
            if not pieces:
                place = f"{path}:{number}: "
            pieces.append(piece.removesuffix("\\"))
            if not piece.endswith("\\"):
                yield Word("".join(pieces), place)
                pieces = []
    if pieces:
        raise ValueError(f"{place}the file ends after a backslash")


def _read(name: str, folders: Sequence[Path], limit: int) -> tuple[Path, str]:
    """The first file of that name in `folders`, and its text up to just past `limit`."""
    for path in (folder / name for folder in folders):
        try:
            with path.open(encoding="utf-8-sig") as file:
                return path, file.read(limit + 1)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise ValueError(f"cannot read batch file {name!r}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(f"batch file {name!r} is not UTF-8 text; save it as UTF-8") from None
    raise ValueError(f"batch file {name!r} is not in {', '.join(map(str, folders))}")


def words(argv: Sequence[str]) -> Iterator[Word]:
    """`argv`, with each `--batch=FILE` followed by the words of that file."""
    folders = {Path(): None}
    files, characters = MAX_FILES, MAX_CHARACTERS
    reading: dict[Path | None, Iterator[Word]] = {None: map(Word, argv)}  # The innermost is last.
    while reading:
        word = next(next(reversed(reading.values())), None)
        if word is None:
            reading.popitem()
            continue
        yield word
        if not word.text.startswith("--batch="):
            continue
        try:
            path, text = _read(word.text.removeprefix("--batch="), list(folders), characters)
            if path.resolve() in reading:
                raise ValueError(
                    f"batch file {str(path)!r} includes itself, perhaps through others"
                )
            files, characters = files - 1, characters - len(text)
            if files < 0 or characters < 0:
                limits = f"{MAX_FILES:,} inclusions or {MAX_CHARACTERS:,} characters"
                raise ValueError(f"{word.text} takes the batch files past {limits} in all")
        except ValueError as error:
            raise ValueError(f"{word.place}{error}") from None
        folders[path.parent] = None
        reading[path.resolve()] = _split(text, path)
