"""Damaged ONNX files for the reader, made by changing fields of any kind at any depth."""

import warnings

import numpy as np
import onnx
from mutations import FLOATS, changed_bytes, integer
from onnx import helper, numpy_helper
from onnx_models import noise, with_constants

import rnnprim
from rnnprim.formats._files import files_read

FEEDS = {"x": noise(4, 2, 3), "flag": np.array(True)}
_TEXT = """<ir_version: 9, opset_import: ["": 21, "own": 1]>
g (float[T, N, 3] x, bool flag, float[3] shift) => (float[T, N, 3] y)
    <float scale = {0.5}, int64[1] axes = {1}> {
    w = DequantizeLinear(packed, scale)
    r = Cast<to = 1>(half)
    steps = RNN<hidden_size = 3, activations = ["Tanh"]>(x, w, r)
    h = Squeeze(steps, axes)
    mixed = own.Dense<slope = 0.1>(h, sparse, flag)
    tiny = Cast<to = 1>(eighth)
    y = Sum(mixed, shift, tiny)
}
<domain: "own", opset_import: ["": 21, "own": 1]>
Dense <slope> (x, w, flag) => (y) {
    h = MatMul(x, w)
    y = If(flag) <then_branch = yes () => (a) { a = own.Leak<slope: float = @slope>(h) },
                  else_branch = no () => (b) { k = Constant<value = float {1}>() b = Add(h, k) }>
}
<domain: "own", opset_import: ["": 21]>
Leak <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""


def original(folder):
    """It has a little of all that the reader knows. Its external data is written to the folder."""
    model = with_constants(onnx.parser.parse_model(_TEXT), {"half": noise(1, 3, 3).astype("f2")})
    tensors = model.graph.initializer
    tensors.add(name="packed", data_type=22, dims=[1, 3, 3], raw_data=b"\x12\xf3\x8e\x07\x01")
    tensors.add(name="eighth", data_type=17, dims=[3], int32_data=[1, 56, 200])
    shift = tensors.add(name="shift", data_type=1, dims=[3], data_location=1)
    for key, value in {"location": "m.data", "offset": "4", "length": "12"}.items():
        shift.external_data.add(key=key, value=value)
    noise(5).astype("<f4").tofile(folder / "m.data")
    parts = numpy_helper.from_array(noise(2), "sparse"), numpy_helper.from_array(np.int64([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3, 3]))
    helper.set_model_props(model, {"rate": "16000"})
    return model


def _places(message):
    """Each field that is set, here and further in, with the message that has it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if hasattr(value, "extend") else [value]:
                yield from _places(inner)


def _new_value(rng, field, texts):
    if field.type == field.TYPE_STRING:
        return rng.choice([*texts, "", "..", "/", "\0", "-1", str(2**70), "x" * 300])
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.randrange(40))
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type == field.TYPE_INT32:
        return rng.choice([rng.randrange(32), -1, 2**31 - 1])
    return abs(integer(rng)) if field.type == field.TYPE_UINT64 else integer(rng)


def _change_field(rng, model):
    places = list(_places(model))
    texts = [text for m, f in places if isinstance(text := getattr(m, f.name), str)]
    message, field = rng.choice(places)
    if rng.random() < 0.2:  # one that may not be set
        field = rng.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif field.message_type:  # another of its kind, which may be one that holds it
        others = [m for m, _ in places if m.DESCRIPTOR is field.message_type]
        data = rng.choice(others).SerializeToString() if others else b""
        (value.add() if hasattr(value, "add") else value).MergeFromString(data)
    elif hasattr(value, "extend"):
        items, at = list(value), rng.randrange(len(value) + 1)
        items[at : at + rng.choice([0, 1, 1])] = [_new_value(rng, field, texts)]
        value[:] = items
    else:
        setattr(message, field.name, _new_value(rng, field, texts))


def damaged(rng, model):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(changes := rng.choice([0, 1, 1, 1, 2, 4])):
        _change_field(rng, model)
    data = model.SerializeToString()
    return data if changes else changed_bytes(rng, data)


def _run(path):
    rnnprim.Model(path).run(None, FEEDS)


def outcomes(path):
    """Of each way to read the file. Any error but a refusal is raised, and so is any warning."""
    for read in _run, rnnprim.load, rnnprim.read_tensors, files_read:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                read(path)
            except (ValueError, TypeError) as error:
                assert not isinstance(error.__cause__, Warning), error
                yield read.__name__, "refused"
            else:
                yield read.__name__, "read"
