"""Tells a model's weights from its other stored tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.engine import selection
from rewriter.engine.state import Engine
from rewriter.graph import facts, inference
from rewriter.graph.builder import CONSTANT_PREFIX
from rewriter.graph.program import Program, all_nodes

STATISTIC = "running statistics"
_CHUNK = 1 << 16
_MASKED = -1e4  # the mildest value that attention masks use for "never"


@dataclass
class Stored:
    """The float tensors that the model file holds."""

    weights: list[ir.Value] = field(default_factory=list)
    others: dict[ir.Value, str] = field(default_factory=dict)
    """Initializers that are no weights, each with what it is instead."""


def stored_tensor(value: ir.Value) -> Any:
    """The data of an initializer or of a Constant node's output."""
    node = value.producer()
    if node is None:
        return value.const_value
    return inference.constant_tensor(node) if (node.domain, node.op_type) == ("", "Constant") else None


def is_stored_float(value: ir.Value) -> bool:
    return (tensor := stored_tensor(value)) is not None and tensor.dtype in facts.FLOATS


def classify(engine: Engine) -> Stored:
    graph, stored = engine.program.graph, Stored()
    for value in filter(is_stored_float, graph.initializers.values()):
        if (reason := _not_a_weight(engine, value)) is None:
            stored.weights.append(value)
        else:
            stored.others[value] = reason
    # Most Constant nodes are constants. They count only where a layer takes one as its weight matrix, and then, if
    # the model keeps no weights elsewhere, all do.
    outputs = (node.outputs[0] for node in all_nodes(graph) if node.outputs and node not in engine.program.retired)
    constants = [v for v in outputs if is_stored_float(v) and not (v.name or "").startswith(CONSTANT_PREFIX)]
    constants = [value for value in constants if _not_a_weight(engine, value) is None]
    matrices = [
        value
        for value in constants
        if len(stored_tensor(value).shape) > 1 and any(role == "weight" for _, role in selection.roles(engine, value))
    ]
    stored.weights += constants if matrices and not stored.weights else matrices
    return stored


def _not_a_weight(engine: Engine, value: ir.Value) -> str | None:
    tensor = stored_tensor(value)
    if len(tensor.shape) == 0:
        return "scalars"
    roles = {role for _, role in selection.roles(engine, value)}
    if roles and roles <= {"statistic", "setting", "loss weight"}:
        return STATISTIC if "statistic" in roles else "settings of operators"
    if tensor.size == 0:
        return "empty"
    return "masks" if roles.isdisjoint({"weight", "bias", "scale"}) and _is_mask(tensor) else None


def _is_mask(tensor: Any) -> bool:
    """Zeros and ones, or zeros and a hugely negative number; both must occur, or it may be a fresh bias or scale."""
    flat = tensor.numpy().reshape(-1)
    seen: set[float] = set()
    for start in range(0, flat.size, _CHUNK):
        seen.update(np.unique(flat[start : start + _CHUNK].astype(np.float64))[:3].tolist())
        if len(seen) > 2:
            break
    del flat
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return seen == {0.0, 1.0} or (len(seen) <= 2 and min(seen) <= _MASKED and max(seen) <= 0)


def as_initializer(program: Program, value: ir.Value) -> ir.Value:
    """Turn a Constant node into an initializer of the same name, so that it can be fed."""
    if (node := value.producer()) is None or (tensor := stored_tensor(value)) is None:
        return value
    if value.is_graph_output() and value.graph is not program.graph:
        return value
    lifted = ir.Value()
    program.move(value, lifted, take_over=True)
    program.retire(node)
    lifted.const_value = tensor
    program.graph.register_initializer(lifted)
    return lifted
