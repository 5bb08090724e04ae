"""benchdnn's problem descriptor, such as `l2t30mb16_sic512slc256_n"enc"`."""

from __future__ import annotations

import re
from dataclasses import dataclass

_KEYS = ("l", "t", "mb", "sic", "slc", "dhc", "dic")
_PAIR = re.compile(f"({'|'.join(_KEYS)})(?:([+-]?[0-9]+)_?)?")
MAX_DIGITS = 18  # Every size fits 64 bits.


@dataclass(frozen=True)
class Descriptor:
    """A problem's sizes. `str` gives the complete form, which `parse` reads back."""

    l: int  # noqa: E741
    t: int
    mb: int
    sic: int
    slc: int
    dhc: int
    dic: int
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> Descriptor:
        """Read key-number pairs in any order, then perhaps `n` and a name."""
        sizes = dict.fromkeys(_KEYS, 0) | {"l": 1, "t": 1, "mb": 2}
        fault, at = f"descriptor {text!r}", 0
        while at < len(text) and text[at] != "n":
            pair = _PAIR.match(text, at)
            if not pair:
                keys = ", ".join(_KEYS)
                raise ValueError(f"{fault}: unrecognized {text[at:]!r}; the keys are {keys} and n")
            key, number = pair.groups()
            if number is None:
                raise ValueError(f"{fault}: {key} has no number")
            if len(number) > MAX_DIGITS:
                raise ValueError(f"{fault}: {key} has more than {MAX_DIGITS} digits")
            if int(number) < 0:
                raise ValueError(f"{fault}: {key} is negative")
            sizes[key], at = int(number), pair.end()
        if not sizes["sic"]:
            raise ValueError(f"{fault}: sic is missing or 0")
        for key, default in (("slc", "sic"), ("dhc", "sic"), ("dic", "dhc")):
            sizes[key] = sizes[key] or sizes[default]
        return cls(**sizes, name=text[at + 1 :])

    @property
    def wc(self) -> int:
        """The widest of the four channel counts."""
        return max(self.sic, self.slc, self.dhc, self.dic)

    def __str__(self) -> str:
        sizes = "".join(f"{key}{getattr(self, key)}" for key in _KEYS)
        return f"{sizes}n{self.name}" if self.name else sizes
