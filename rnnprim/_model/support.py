"""Names everything in a model that cannot run, by comparing nodes with operators' signatures."""

from __future__ import annotations

import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from .graph import DTYPES, Graph, Node, type_name
from .operators import OPERATORS
from .operators.table import Given
from .scope import Body

NEWEST_OPSET = 29
_FLOAT_FILE = "load the model's float32 file, and narrow it with astype or calibrate"
_ADVICE = {  # by a word of the problem
    "NBits": _FLOAT_FILE,
    "bfloat16": _FLOAT_FILE,
}


def check(graph: Graph, opset: int, found: Sequence[str] = ()) -> None:
    """Raises one ValueError for all problems, with those that the reader has `found`."""
    problems = list(found)
    if not 1 <= opset <= NEWEST_OPSET:
        problems.append(f"opset {opset}")
    declared = [port for port in graph.outputs if port.type != "tensor(undefined)"]
    for role, ports in ("input", graph.inputs), ("output", declared):
        problems += [f"type {p.type} of {role} {p.name!r}" for p in ports if p.type not in DTYPES]
    problems += _casts(graph, set())
    for node in graph.walk():
        problems += _problems(node, opset)
    if problems:
        listed = "; ".join(f"{problem:.300}" for problem in dict.fromkeys(problems))
        advice = dict.fromkeys(text for word, text in _ADVICE.items() if word in listed)
        raise ValueError(". ".join([f"rnnprim cannot run: {listed}", *map(_sentence, advice)]))
    if graph.captured:
        raise ValueError(f"the value {graph.captured[0]!r} is missing")


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _problems(node: Node, opset: int) -> Iterator[str]:
    name, operator = node.operator, OPERATORS.get(node.operator)
    if operator is None or opset < operator.since:
        yield f"operator {name}" + (f" of opset {opset}" if operator else "")
        return
    left_out = {place for place, value in enumerate(node.inputs) if not value}
    is_whole = not left_out if operator.is_variadic else left_out.isdisjoint(operator.required)
    if not (operator.least_inputs <= len(node.inputs) <= operator.most_inputs and is_whole):
        yield f"{name} with {len(list(filter(None, node.inputs)))} inputs"
    if len(node.outputs) > operator.most_outputs:
        yield f"{name} with {len(node.outputs)} outputs"
    faults = [
        f"{name} attribute {key}" + (f"={value!r:.60}" if type(value) is not Graph else "")
        for key, value in node.attributes.items()
        if key not in operator.attributes or not _fits(value, operator.attributes[key])
    ]
    faults += [f"{name} without its attribute {key}" for key in operator.needs - {*node.attributes}]
    yield from faults
    if operator.check and not faults:
        try:
            operator.check(node.attributes)
        except ValueError as error:
            yield f"{name}: {error}"


def _fits(value: Any, annotation: Any) -> bool:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Literal:
        return type(value) in (int, str) and value in arguments
    if annotation == Given:
        return type(value) in (int, float) or _fits(value, Sequence[int])
    if kind in (typing.Union, types.UnionType):
        return any(_fits(value, each) for each in arguments)
    if kind is Sequence:
        return type(value) is list and all(type(each) is arguments[0] for each in value)
    return type(value) is (Graph if kind is Body else kind)


def _casts(graph: Graph, outer: set[str]) -> Iterator[str]:
    """Weights and shapes are cast by NumPy, which has more types than a run does."""
    varying = {port.name for port in graph.inputs} | outer.intersection(graph.captured)
    for node in graph.nodes:
        varies = node.operator not in ("Shape", "Size") and not varying.isdisjoint(node.reads)
        if varies:
            varying.update(node.outputs)
        if node.operator == "Cast" and type(code := node.attributes.get("to")) is int:
            name = type_name(code)
            if f"tensor({name})" not in DTYPES and (varies or name != "double"):
                yield f"Cast to type {name}"
        for inner in node.graphs:
            yield from _casts(inner, varying)
