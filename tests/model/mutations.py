"""Damaged models. Each may only give results, or raise one of `REFUSALS`."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

import rnnprim
from rnnprim._model.operators import OPERATORS

REFUSALS = ValueError, TypeError, MemoryError
INTEGERS = [0, 1, -1, 2, -2, 3, 5, 7, 17, 64, 65, 2**16, 2**24, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-40, 1e30, float("inf"), float("nan")]
TYPES = [np.float32, np.int64, np.int32, np.uint8, np.uint64, np.bool_, np.float64, np.float16]


def integer(rng):
    return rng.choice(INTEGERS[:8] if rng.random() < 0.6 else INTEGERS)


def changed_array(rng, array):
    """With another value, shape or type."""
    array, way = np.array(array), rng.randrange(5)
    with np.errstate(all="ignore"):
        if way < 2 and array.size:
            value = rng.choice(FLOATS) if array.dtype.kind == "f" else integer(rng)
            array.flat[rng.randrange(array.size)] = np.array(value).astype(array.dtype)
            return array
        if way == 2:
            return array.astype(rng.choice(TYPES))
    shape = list(array.shape)
    at = rng.randrange(len(shape) + 1)
    shape[at : at + rng.choice([0, 1, 1])] = rng.choice([[], [0], [1], [2], [5], [1] * 15])
    return np.resize(array, shape[-32:])


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def edit_list(rng, items, new):
    at = rng.randrange(len(items) + 1)
    items[at : at + rng.choice([0, 1, 1, 1])] = [new] * rng.choice([0, 1, 1, 1])


def change_attribute(rng, node):
    """One that the operator may have, whether or not this node does."""
    if not onnx.defs.has(node.op_type):
        return
    known = sorted(onnx.defs.get_schema(node.op_type).attributes.items())
    for name, schema in rng.sample(known, min(len(known), 1)):
        old = next((each for each in node.attribute if each.name == name), None)
        values = list(old.ints) if old else [integer(rng)] * rng.randrange(3)
        edit_list(rng, values, integer(rng))
        kinds = {"INT": integer(rng), "FLOAT": rng.choice(FLOATS), "INTS": values or [1]}
        kinds["STRING"] = rng.choice(["", "SAME_LOWER", "VALID", "reverse", "reflect", "max"])
        value = kinds.get(schema.type.name if rng.random() < 0.9 else rng.choice(sorted(kinds)))
        if old:
            node.attribute.remove(old)
        if value is not None:
            node.attribute.append(helper.make_attribute(name, value))


def change_structure(rng, model, feeds):
    graph, way = rng.choice(list(graphs_in(model.graph))), rng.randrange(14)
    names = ["", *feeds, *(each.name for each in [*graph.input, *graph.initializer])]
    names += [name for node in graph.node for name in node.output]
    node = rng.choice(graph.node or [onnx.NodeProto()])
    if way < 4:
        change_attribute(rng, node)
    elif way < 7 and graph.initializer:
        tensor = rng.choice(graph.initializer)
        array = changed_array(rng, numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        if way == 6 and graph == model.graph:  # what is fed takes other paths than a constant
            feeds[tensor.name], kind = array, tensor.data_type
            graph.input.append(helper.make_tensor_value_info(tensor.name, kind, None))
            graph.initializer.remove(tensor)
    elif way < 9 and feeds:
        name = rng.choice(sorted(feeds))
        feeds[name] = changed_array(rng, feeds[name])
        kind = helper.np_dtype_to_tensor_dtype(feeds[name].dtype)
        for port in model.graph.input:
            if port.name == name:
                port.CopyFrom(helper.make_tensor_value_info(name, kind, None))
    elif way == 9:
        node.op_type = rng.choice(sorted(OPERATORS))
        del node.attribute[: rng.choice([0, 99])]
    elif way == 10:
        edit_list(rng, node.output, rng.choice(["", "spare", rng.choice(names)]))
    elif way == 11:
        model.opset_import[0].version = rng.randrange(1, 26)
    else:
        edit_list(rng, node.input, rng.choice(names))


def changed_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        data[at] = rng.choice([0, 1, 127, 255, rng.randrange(256), data[at] ^ 1])
    return bytes(data)


def changed_json(rng, value):
    """With one place, at any depth, holding something else."""
    if value and isinstance(value, list | dict) and rng.random() < 0.93:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = changed_json(rng, value[key])
        return value
    odd = [None, True, "", "x", [], {}, [value], {"graph": value}, {"tensor": value}, 10**30]
    return rng.choice([integer(rng), rng.choice(FLOATS), rng.choice(odd), rng.choice(odd)])


def changed_save(rng, model):
    """The bytes of a saved model whose header is damaged, and whose checksums are not."""
    settings, arrays = model._export()
    settings = json.loads(json.dumps(settings))
    if arrays and rng.random() < 0.2:
        name = rng.choice(sorted(arrays))
        arrays[name] = changed_array(rng, arrays[name])
    elif rng.random() < 0.8:
        settings["graph"]["nodes"] = changed_json(rng, settings["graph"]["nodes"])
    else:
        key = rng.choice(sorted(settings))
        settings[key] = changed_json(rng, settings[key])
    return rnnprim._storage.saved.dumps(settings, arrays)


def damaged(rng, target, original, feeds):
    """(bytes, feeds) for the target "structure", "bytes", "saved" or "saved bytes"."""
    feeds = dict(feeds)
    if target == "bytes":
        return changed_bytes(rng, original.SerializeToString()), feeds
    if target == "saved":
        return changed_save(rng, rnnprim.Model(original)), feeds
    if target == "saved bytes":
        return changed_bytes(rng, rnnprim.Model(original).__reduce__()[1][0]), feeds
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 3])):
        change_structure(rng, model, feeds)
    return model.SerializeToString(), feeds


def outcome(data, feeds, precision="f32"):
    try:
        rnnprim.Model(data).astype(precision).run(None, feeds)
    except REFUSALS:
        return "refused"
    return "ran"
