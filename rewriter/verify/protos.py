"""Small edits of serialised models: another float type, other outputs, a readable form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rewriter.graph import schemas

FLOAT, DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype")


def copy(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body.node)


def reads(node: onnx.NodeProto) -> list[str]:
    """The tensors that a node reads, those that its bodies capture included."""
    names = list(node.input)
    for body in bodies(node):
        own = {value.name for value in (*body.input, *body.initializer)}.union(*(inner.output for inner in body.node))
        wanted = [*(name for inner in body.node for name in reads(inner)), *(value.name for value in body.output)]
        names += [name for name in wanted if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Of nodes in dependency order, those that the outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1]


def declaration(name: str, array: np.ndarray, shape: Any = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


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
            elif attribute.name in _TYPE_ATTRIBUTES and attribute.i == old:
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


def is_random(nodes: Iterable[onnx.NodeProto]) -> bool:
    histories = (schemas.history((node.domain, node.op_type)) for node in all_nodes(nodes))
    return any(versions[-1].is_random for versions in histories if versions)


def formula(nodes: Sequence[onnx.NodeProto], name: str, depth: int = 4) -> str:
    """How a tensor is computed, much as a rule would write it."""
    node = next((node for node in nodes if name in node.output), None)
    if node is None or not name:
        return name or "none"
    if node.op_type == "Constant":
        return _setting(helper.get_attribute_value(node.attribute[0]))
    parts = [formula(nodes, operand, depth - 1) for operand in node.input] if depth else ["..."]
    parts += [f"{a.name}={_setting(helper.get_attribute_value(a))}" for a in node.attribute]
    index = f"[{list(node.output).index(name)}]" if len(node.output) > 1 else ""
    return f"{schemas.operator_text(node.domain, node.op_type)}({', '.join(parts)}){index}"


def _setting(value: Any) -> str:
    if isinstance(value, onnx.TensorProto):
        return numbers(numpy_helper.to_array(value))
    if isinstance(value, bytes):
        return f'"{value.decode(errors="replace")}"'
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]"
    return f"{value:.6g}" if isinstance(value, int | float) else "..."


def numbers(array: np.ndarray, most: int = 24) -> str:
    """An array on one line."""
    if array.size > most:
        return f"{numbers(array.ravel()[:6])[:-1]}, ...] of shape {list(array.shape)}"
    if array.ndim:
        return f"[{', '.join(numbers(np.asarray(row)) for row in array)}]"
    return f"{array.item():.6g}" if isinstance(array.item(), float) else str(array.item()).lower()
