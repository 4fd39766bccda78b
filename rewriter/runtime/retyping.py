"""Changes the float type of a serialised graph."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rewriter.io import protos
from rewriter.ir import schemas

FLOAT, DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_INNER_TYPE = "stash_type"
"""The attribute by which a normalisation computes in float32, whatever its input is."""


def widen(model: onnx.ModelProto) -> None:
    """Make a model compute in float64 wherever it does in float32, in place."""
    _retype_model(model, FLOAT, DOUBLE)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in protos.all_nodes(model.graph.node):
        signature = schemas.standard(node.domain, node.op_type, opsets.get(node.domain, 1))
        if signature is not None and _INNER_TYPE in signature.attributes:
            kept = [attribute for attribute in node.attribute if attribute.name != _INNER_TYPE]
            node.ClearField("attribute")
            node.attribute.extend([*kept, helper.make_attribute(_INNER_TYPE, DOUBLE)])


def narrow(model: onnx.ModelProto) -> None:
    _retype_model(model, DOUBLE, FLOAT)


def _retype_model(model: onnx.ModelProto, old: int, new: int) -> None:
    retype(model.graph, old, new)
    for function in model.functions:
        body = helper.make_graph(function.node, "body", [], [])
        retype(body, old, new)
        function.ClearField("value_info")
        function.ClearField("node")
        function.node.extend(body.node)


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
