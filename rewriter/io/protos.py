"""Walks and small edits of serialised nodes, for what never becomes an onnx_ir graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rewriter.ir import schemas


def copy(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [body for item in node.attribute for body in ([item.g] if item.HasField("g") else item.graphs)]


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


def constant_array(node: onnx.NodeProto) -> np.ndarray | None:
    """The value of a Constant node that holds it as a tensor."""
    is_tensor = node.op_type == "Constant" and node.attribute[0].name == "value"
    return numpy_helper.to_array(node.attribute[0].t) if is_tensor else None


def declaration(name: str, array: np.ndarray, shape: Any = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def rename(nodes: Iterable[onnx.NodeProto], names: Mapping[Any, str]) -> None:
    """Rename tensors in place, in bodies too."""
    for node in all_nodes(nodes):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for value in (value for body in bodies(node) for value in body.output):
            value.name = names.get(value.name, value.name)


def is_random(nodes: Iterable[onnx.NodeProto]) -> bool:
    histories = (schemas.history((node.domain, node.op_type)) for node in all_nodes(nodes))
    return any(versions[-1].is_random for versions in histories if versions)
