"""ONNX's own cases, restated without the types and the sequences that a model's ports lack."""

import dataclasses
import re

import numpy as np
import onnx
from node_cases import as_array
from onnx import helper

RETYPED = {"Cast", "CastLike", "Einsum"}  # most of their cases have types that a run lacks
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9}


def as_arrays(value):
    return list(map(as_arrays, value)) if isinstance(value, list | tuple) else as_array(value)


def port(name, array):
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


def restated(case, nodes, inputs, outputs):
    """The case with these nodes, and with ports for these arrays by name."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    ports = ([port(*pair) for pair in named.items()] for named in (inputs, outputs))
    model.graph.CopyFrom(helper.make_graph(nodes, case.name, *ports, model.graph.initializer))
    return dataclasses.replace(
        case, model=model, data_sets=[([*inputs.values()], [*outputs.values()])]
    )


def by_name(ports, values):
    return {each.name: value for each, value in zip(ports, values, strict=True)}


def widened(array):
    """Any float as float32, and integers of a few bits as bytes."""
    name = array.dtype.name
    return array.astype(np.float32 if "float" in name else re.sub(r"int[24]$", "int8", name))


def retyped(case):
    """It stays as it is, and is refused, if its point is the rounding to a type of a few bits."""
    (node,), (given, (result,)) = case.model.graph.node, as_arrays(*case.data_sets)
    if all(array.dtype in (np.float16, np.float32) for array in [*given, result]):
        return case
    if re.search(r"float[468]_|int[24]$", result.dtype.name):
        return case
    node = onnx.NodeProto.FromString(node.SerializeToString())
    for attribute in node.attribute:
        if attribute.name == "to":
            attribute.i = helper.np_dtype_to_tensor_dtype(widened(result).dtype)
    inputs = by_name(case.model.graph.input, map(widened, given))
    case = dataclasses.replace(case, rtol=TOLERANCES.get(result.dtype.name, case.rtol))
    return restated(case, [node], inputs, {node.output[0]: widened(result)})


def without_sequence_ports(case):
    """A sequence goes in as its items, and comes out as its items and its length."""
    graph, inputs, outputs = case.model.graph, {}, {}
    nodes, (given, results) = list(graph.node), as_arrays(*case.data_sets)
    for name, value in by_name(graph.input, given).items():
        if isinstance(value, list):
            inputs |= (items := {f"{name}[{i}]": item for i, item in enumerate(value)})
            operator = "SequenceConstruct" if items else "SequenceEmpty"
            nodes.insert(0, helper.make_node(operator, list(items), [name]))
        else:
            inputs[name] = value
    for name, value in by_name(graph.output, results).items():
        if isinstance(value, list):
            nodes.append(helper.make_node("SequenceLength", [name], [f"len({name})"]))
            outputs[f"len({name})"] = np.array(len(value), np.int64)
            for i, item in enumerate(value):
                nodes.append(helper.make_node("Constant", [], [f"{name}:{i}"], value_int=i))
                nodes.append(
                    helper.make_node("SequenceAt", [name, f"{name}:{i}"], [f"{name}[{i}]"])
                )
                outputs[f"{name}[{i}]"] = item
        else:
            outputs[name] = value
    return restated(case, nodes, inputs, outputs)


def runnable(case):
    graph = case.model.graph
    kinds = {each.type.WhichOneof("value") for each in [*graph.input, *graph.output]}
    if RETYPED.issuperset(node.op_type for node in graph.node):
        return retyped(case)
    if "sequence_type" in kinds and "optional_type" not in kinds:
        return without_sequence_ports(case)
    return case
