"""What blocks do to the model under them: add nodes, stored tensors and inputs, under fresh names."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from rewriter.base.diagnostics import suggestion
from rewriter.compat import graphs
from rewriter.compat.errors import TrainingError, UnknownName

DOMAIN = "onnxblock"
"""The nodes of this domain stand for rules in losses.rules."""

_numbers = itertools.count(1)


def fresh_name(model: onnx.ModelProto, stem: str) -> str:
    taken = graphs.tensor_names(model)
    return next(name for number in _numbers if (name := f"onnx::{stem}::{number}") not in taken)


def add_node(
    model: onnx.ModelProto, operator: str, inputs: Sequence[str], stem: str = "", domain: str = "", **attributes: Any
) -> str:
    """Returns the name of the node's output. Attributes that are None are left out."""
    for name in inputs:
        if not isinstance(name, str):
            raise TrainingError(f"a block takes the names of tensors, but {operator} got {name!r}")
    if domain and all(entry.domain != domain for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(domain, 2 if domain == "ai.onnx.ml" else 1))
    output = fresh_name(model, stem or f"{operator.lower()}_output")
    name = fresh_name(model, operator)
    model.graph.node.append(onnx.helper.make_node(operator, inputs, [output], name, domain=domain, **attributes))
    return output


def add_stored(model: onnx.ModelProto, stem: str, value: Any, dtype: Any = np.float32) -> str:
    """Returns the new initializer's name; for None, the empty name of an absent input."""
    if value is None:
        return ""
    name = fresh_name(model, stem)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
    return name


def declaration(model: onnx.ModelProto, name: str) -> onnx.ValueInfoProto:
    """A private copy of a tensor's type and shape."""
    if name not in (existing := graphs.tensor_names(model)):
        raise UnknownName(f"the model has no tensor {name!r}; {suggestion(str(name), existing)}".rstrip("; "))
    found = graphs.declarations(model).get(name)
    if found is None or not found.type.tensor_type.elem_type:
        raise UnknownName(f"the type of {name!r} cannot be inferred; declare it in the graph's value_info")
    return onnx.ValueInfoProto(name=name, type=found.type)


def renamed(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=name, type=value.type)
