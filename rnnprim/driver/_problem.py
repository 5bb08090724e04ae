"""One problem: a descriptor, one value of each option, and what follows from them."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from .._network.settings import cell_name
from ._cells import GATES
from ._descriptor import Descriptor


class Types(NamedTuple):
    """The data types that a cfg stands for; `c` is also the type of the bias."""

    x: str
    h: str
    c: str
    y: str


CFGS = {
    "f32": Types("f32", "f32", "f32", "f32"),
    **{q + tail: Types(q, q, tail or q, q) for q in ("bf16", "f16") for tail in ("", "f32")},
    **{
        h + q + h + y: Types(q, h, "f32", y)
        for q in ("u8", "s8")
        for h in (q, "f32")
        for y in (q, "f32")
    },
}

# Each layout's axes, slowest first.
DATA_TAGS = {"abc": (0, 1, 2), "tnc": (0, 1, 2), "bac": (1, 0, 2), "ntc": (1, 0, 2)}
WEIGHTS_TAGS = {
    **dict.fromkeys(("abcde", "ldigo"), (0, 1, 2, 3, 4)),
    **dict.fromkeys(("abdec", "ldgoi"), (0, 1, 3, 4, 2)),
}
PLAIN_TAGS = ("any", "abx")


def _choice(default: str, *others: str) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


def spelling(name: str) -> str:
    """The option that sets the field of that name."""
    return "--" + name.replace("_", "-")


def _options(source: Any, everything: bool) -> list[str]:
    words = []
    for option in fields(source):
        value = getattr(source, option.name)
        if option.name not in ("descriptor", "settings") and (
            everything or value != option.default
        ):
            text = str(value).lower() if isinstance(value, bool) else value
            words.append(f"{spelling(option.name)}={text}")
    return words


@dataclass(frozen=True)
class Settings:
    """benchdnn's global options: single values, which `--reset` leaves alone."""

    mode: str = _choice("C", "P", "L")
    engine: str = _choice("cpu")
    isa: str = ""
    cpu_isa_hints: str = _choice("none", "no_hints", "prefer_ymm")
    threads: int = 0
    max_ms_per_prb: int = 3000
    fix_times_per_prb: int = 0
    perf_template: str = _choice("def", "csv")
    canonical: bool = False


@dataclass(frozen=True)
class Problem:
    """What one test runs. `str` gives its repro line, with the options in this order."""

    descriptor: Descriptor
    settings: Settings = field(default_factory=Settings)
    prop: str = _choice("FWD_I", "FWD_D", "BWD_DW")
    cfg: str = _choice(*CFGS)
    tag: str = "any"
    alg: str = _choice(
        "VANILLA_RNN", "VANILLA_LSTM", "VANILLA_GRU", "LBR_GRU", "VANILLA_AUGRU", "LBR_AUGRU"
    )
    direction: str = _choice("left2right", "right2left", "concat", "sum")
    activation: str = _choice("RELU", "LOGISTIC", "TANH", "UNDEF")
    skip_nonlinear: bool = False
    flags: str = _choice("", "O")
    with_peephole: bool = False
    with_projection: bool = False
    scaling: str = _choice("common", "per_oc")
    scaling_proj: str = _choice("common", "per_oc")
    trivial_strides: bool = True
    attr_fpmath: str = _choice("strict", "bf16", "f16", "tf32", "any")

    def __str__(self) -> str:
        return " ".join([*_options(self.settings, False), "--rnn", self._arguments])

    @property
    def _arguments(self) -> str:
        """The repro line after `--rnn`."""
        sizes = str(self.descriptor)
        if sizes.split() != [sizes]:  # A name with spaces must stay one word for the shell.
            sizes = shlex.quote(sizes)
        return " ".join([*_options(self, self.settings.canonical), sizes])

    @property
    def cell(self) -> str:
        """`alg` as `rnnprim.RNN` names it."""
        return cell_name(self.alg)

    @property
    def precision(self) -> str:
        """How products are formed: "f32", "bf16", "f16", "u8" or "s8"."""
        allowed = {"bf16": "bf16", "any": "bf16", "f16": "f16"}.get(self.attr_fpmath, "f32")
        return allowed if self.cfg == "f32" else CFGS[self.cfg].x

    @property
    def skip_reason(self) -> str | None:
        """Why the problem makes no mathematical sense, if it does not."""
        s = self.descriptor
        reasons = {
            "there is no layer": s.l == 0,
            "VANILLA_RNN needs an activation": self.cell == "rnn" and self.activation == "UNDEF",
            "only an LSTM has peepholes": self.with_peephole and self.cell != "lstm",
            "only an LSTM has a projection": self.with_projection and self.cell != "lstm",
            "dic differs from dhc without a projection": s.dic != s.dhc
            and not self.with_projection,
            "a GRU blends h with its gates, so sic must equal dhc": "gru" in self.cell
            and s.sic != s.dhc,
            "h feeds back unless t is 1, so sic must equal dic": s.t != 1 and s.sic != s.dic,
            "8-bit rounding has no gradient to train with": self._quantized
            and self.prop != "FWD_I",
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    @property
    def operations(self) -> int:
        """Multiplications and additions in the products, counted as benchdnn counts them."""
        steps = self.descriptor.t * self.descriptor.mb
        return 2 * steps * self._weight_count * (2 if self.prop == "BWD_DW" else 1)

    @property
    def _quantized(self) -> bool:
        return self.precision in ("u8", "s8")

    @property
    def _directions(self) -> int:
        return 2 if self.direction in ("concat", "sum") else 1

    @property
    def _weight_count(self) -> int:
        s = self.descriptor
        inputs = s.slc + (s.l - 1) * s.dic + s.l * s.sic
        projection = s.l * s.dhc * s.dic * self.with_projection
        return self._directions * (GATES[self.cell] * s.dhc * inputs + projection)

    @property
    def _memory(self) -> int:
        """A generous estimate of the bytes that running the problem takes."""
        s, cells = self.descriptor, self.descriptor.l * self._directions
        step = max(s.mb, 1) * max(s.wc, 16)  # Elements of one cell's step, with padding.
        kept = cells * (GATES[self.cell] + 2)  # What training keeps for each step.
        if self.settings.mode == "P":
            data = s.t * (4 if self.prop == "FWD_I" else 6 + 2 * kept) + 6 * cells
            return 4 * ((7 if self.prop == "BWD_DW" else 4) * self._weight_count + step * data)
        data = s.t * (24 if self.prop == "FWD_I" else 32 + 6 * kept) + 24 * cells
        overhead = 64  # Each of the reference's arrays is also a few Python objects.
        return 8 * (
            (16 if self.prop == "BWD_DW" else 8) * self._weight_count + (step + overhead) * data
        )
