"""Changes the float type of a serialised graph."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rewriter.ir import schemas

FLOAT, DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE


def retype(graph: onnx.GraphProto, old: int, new: int) -> None:
    """Change every tensor of one float type to another, in place."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        _retype_declaration(value.type, old, new)
    for tensor in graph.initializer:
        _retype_tensor(tensor, old, new)
    for node in graph.node:
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, np.float32))))
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.name in ("value_float", "value_floats"):
                array = np.array(helper.get_attribute_value(attribute), np.float32)
                attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
            if attribute.type == onnx.AttributeProto.TENSOR:
                _retype_tensor(attribute.t, old, new)
            elif attribute.type == onnx.AttributeProto.GRAPH:
                retype(attribute.g, old, new)
            elif attribute.type == onnx.AttributeProto.TYPE_PROTO:
                _retype_declaration(attribute.tp, old, new)
            elif attribute.name in schemas.TYPE_ATTRIBUTES and attribute.i == old:
                attribute.i = new


def _retype_declaration(kind: onnx.TypeProto, old: int, new: int) -> None:
    while (container := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, container).elem_type
    if kind.tensor_type.elem_type == old:
        kind.tensor_type.elem_type = new


def _retype_tensor(tensor: onnx.TensorProto, old: int, new: int) -> None:
    if tensor.data_type == old:
        with np.errstate(over="ignore"):
            array = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(new))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
