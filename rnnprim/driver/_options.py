"""From benchdnn's arguments to a list of problems."""

import difflib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import Field, fields, replace
from typing import Any

import rnnprim
from rnnprim._runtime.threads import MAX_THREADS

from ._descriptor import MAX_DIGITS, Descriptor
from ._problem import DATA_TAGS, PLAIN_TAGS, WEIGHTS_TAGS, Problem, Settings, spelling
from ._words import words

MAX_PROBLEMS = 200_000

_SIZES = ("l", "t", "mb")
_NESTING = (  # Of the loops over the lists, outermost first.
    *("prop", "cfg", "tag", "alg", "with_peephole", "with_projection", "scaling", "scaling_proj"),
    *("direction", "activation", "skip_nonlinear", "trivial_strides", "flags", *_SIZES),
    "attr_fpmath",
)
GLOBALS = {spelling(option.name): option for option in fields(Settings)}
LISTS = {
    spelling(option.name): option
    for option in (*fields(Problem), *fields(Descriptor))
    if option.name in _NESTING
}
_WITHOUT_EFFECT = {  # oneDNN's converter of verbose logs writes these, so they are accepted.
    "--allow-enum-tags-only": ("true", "false", "1", "0"),
    "--attr-scratchpad": ("library", "user"),
}
_FOREIGN = {  # Families of benchdnn's other options, by a pattern for their names.
    "--ctx-.*": "use --threads",
    "--(skip-)?impl|--check-ref-impl": "use --isa",
    "--attr-.*": "the only attribute is --attr-fpmath",
    "-v.*|--verbose|--summary": "the report has one level of detail",
    "--(buffer-prefix|cold-cache|execution-mode|fast-ref|match|mem-check"
    "|memory-kind|mode-modifier|num-streams|repeats-per-prb|start|stream-kind)": "leave it out",
}


def default(option: Field[Any]) -> Any:
    return 0 if option.name in _SIZES else option.default


def choices(option: Field[Any]) -> Sequence[str]:
    """The words that an option takes, default first; none for a number or a tag."""
    if isinstance(option.default, bool):
        return ("true", "false") if option.default else ("false", "true")
    return rnnprim.isa.available() if option.name == "isa" else option.metadata.get("choices", ())


def _tag(text: str) -> str:
    data, weights = (*PLAIN_TAGS, *DATA_TAGS), (*PLAIN_TAGS, *WEIGHTS_TAGS)
    match text.lower().split(":"):
        case [one] if one in data or one in weights:
            return one
        case [src, middle, dst] if src in data and middle in weights and dst in data:
            return "any" if src == middle == dst == "any" else text.lower()
    raise ValueError(
        f"--tag is {text!r}; expected one layout or src:weights:dst, with src and dst from "
        f"{', '.join(data)} and weights from {', '.join(weights)}"
    )


def _value(option: Field[Any], text: str) -> Any:
    """One value of an option; an empty one is the default."""
    if not text:
        return default(option)
    if option.name == "tag":
        return _tag(text)
    allowed = choices(option)
    if allowed:
        boolean = isinstance(option.default, bool)
        word = {"0": "false", "1": "true"}.get(text, text) if boolean else text
        for choice in allowed:
            if choice.lower() == word.lower():
                return choice == "true" if boolean else choice
        expected = ", ".join(choice or "nothing" for choice in allowed)
    else:
        top = MAX_THREADS if option.name == "threads" else 10**MAX_DIGITS - 1
        if re.fullmatch(rf"\+?[0-9]{{1,{MAX_DIGITS}}}", text) and int(text) <= top:
            return int(text)
        expected = f"a whole number from 0 to {top}"
    raise ValueError(f"{spelling(option.name)} is {text!r}; expected {expected}")


def _unknown(name: str) -> str:
    for pattern, advice in _FOREIGN.items():
        if re.fullmatch(pattern, name):
            return f"benchdnn's option {name!r} has no meaning here: {advice}"
    close = difflib.get_close_matches(
        name, [*GLOBALS, *LISTS, *_WITHOUT_EFFECT, "--batch", "--reset"], 1, 0.75
    )
    return f"unknown option {name!r}; " + (f"did you mean {close[0]}?" if close else "see --help")


class _State:
    """The options as they stand at one point of the arguments."""

    def __init__(self) -> None:
        self.settings = Settings()
        self.lists: dict[str, list[Any]] = {}

    def set(self, word: str) -> None:
        name, equals, text = word.partition("=")
        if name in ("--rnn", "--reset"):
            if equals:
                raise ValueError(f"{name} takes no value, but has {text!r}")
            if name == "--reset":
                self.lists.clear()
        elif name not in (*GLOBALS, *LISTS, *_WITHOUT_EFFECT, "--batch"):
            raise ValueError(_unknown(name))
        elif not equals or word == "--batch=":
            raise ValueError(f"{name} needs a value, written {name}=VALUE with no spaces")
        elif name in _WITHOUT_EFFECT:
            if not {*text.lower().split(",")} <= {"", *_WITHOUT_EFFECT[name]}:
                raise ValueError(f"{name} is {text!r}; expected {', '.join(_WITHOUT_EFFECT[name])}")
        elif name in GLOBALS:
            option = GLOBALS[name]
            self.settings = replace(self.settings, **{option.name: _value(option, text)})
        elif name in LISTS:
            self.lists[LISTS[name].name] = [_value(LISTS[name], item) for item in text.split(",")]

    def expand(self, word: str, room: int) -> Iterator[Problem]:
        """The product of the lists, for one descriptor."""
        descriptor = Descriptor.parse(word)
        lists = {name: self.lists[name] for name in _NESTING if name in self.lists}
        if math.prod(map(len, lists.values())) > room:
            raise ValueError(f"descriptor {word!r} takes the run past {MAX_PROBLEMS:,} problems")
        for values in itertools.product(*lists.values()):
            options = dict(zip(lists, values, strict=True))
            sizes = {name: size for name in _SIZES if (size := options.pop(name, 0))}
            yield Problem(replace(descriptor, **sizes), self.settings, **options)


def parse(argv: Sequence[str]) -> list[Problem]:
    """The problems that benchdnn's arguments describe, in its order.

    A fault raises `ValueError`, which starts with the file and line if it is in a batch file.
    """
    state, problems, idle = _State(), list[Problem](), None
    for word in words(argv):
        try:
            if word.text.startswith("-"):
                state.set(word.text)
                idle = idle or (None if word.place else word.text)
            else:
                problems += state.expand(word.text, MAX_PROBLEMS - len(problems))
                idle = None
        except ValueError as error:
            raise ValueError(f"{word.place}{error}") from None
    if problems and idle:
        raise ValueError(
            f"no problem follows {idle!r}; options apply to the descriptors after them"
        )
    return problems
