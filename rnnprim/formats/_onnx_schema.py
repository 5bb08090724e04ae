"""The fields of onnx.proto that rnnprim reads, as classes of the protobuf library.

They have their names in onnx.proto, so an `onnx.ModelProto` is read by the same code. Strings
that are not UTF-8 come as bytes, and enumerations as their numbers.
"""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory

# Each message's fields, as "type name number". `*` marks a list, and `|` one of a choice.
_MESSAGES = {
    "Model": """int64 ir_version 1, string producer_name 2, string domain 4, int64 model_version 5,
        string doc_string 6, Graph graph 7, *Opset opset_import 8, *Entry metadata_props 14,
        *Function functions 25""",
    "Opset": "string domain 1, int64 version 2",
    "Entry": "string key 1, string value 2",
    "Function": """string name 1, *string input 4, *string output 5, *Node node 7,
        *Opset opset_import 9, string domain 10, *Attribute attribute_proto 11,
        *Value value_info 12, string overload 13""",
    "Graph": """*Node node 1, string name 2, *Tensor initializer 5, string doc_string 10,
        *Value input 11, *Value output 12, *Value value_info 13, *Sparse sparse_initializer 15""",
    "Node": """*string input 1, *string output 2, string name 3, string op_type 4,
        *Attribute attribute 5, string domain 7, string overload 8""",
    "Attribute": """string name 1, float f 2, int64 i 3, bytes s 4, Tensor t 5, Graph g 6,
        *float floats 7, *int64 ints 8, *bytes strings 9, int32 type 20, string ref_attr_name 21,
        Sparse sparse_tensor 22""",
    "Tensor": """*int64 dims 1, int32 data_type 2, *float float_data 4, *int32 int32_data 5,
        *int64 int64_data 7, string name 8, bytes raw_data 9, *double double_data 10,
        *uint64 uint64_data 11, *Entry external_data 13, int32 data_location 14""",
    "Sparse": "Tensor values 1, Tensor indices 2, *int64 dims 3",
    "Value": "string name 1, Type type 2",
    "Type": """|TensorType tensor_type 1, |bytes sequence_type 4, |bytes map_type 5,
        |bytes opaque_type 7, |bytes sparse_tensor_type 8, |bytes optional_type 9""",
    "TensorType": "int32 elem_type 1, Shape shape 2",
    "Shape": "*Axis dim 1",
    "Axis": "|int64 dim_value 1, |string dim_param 2",
}
_PACKAGE = "rnnprim.onnx"


def _classes() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name=f"{_PACKAGE}.proto", package=_PACKAGE)
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        if "|" in fields:
            message.oneof_decl.add(name="value")
        for marked, name, number in map(str.split, fields.split(",")):
            field, kind = message.field.add(name=name, number=int(number)), marked.lstrip("*|")
            field.label = field.LABEL_REPEATED if marked[0] == "*" else field.LABEL_OPTIONAL
            if marked[0] == "|":
                field.oneof_index = 0
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])


# All are kept, since protobuf 4 crashes on a message whose class has been freed.
_CLASSES = _classes()
MODEL = _CLASSES[f"{_PACKAGE}.Model"]
