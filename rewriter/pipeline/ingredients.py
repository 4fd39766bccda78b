"""Finds the stored tensors from which a model computes nothing but settings, such as the ones in a Resize's scales.

A bundled stop keeps a stored setting from being trained, and lets the gradient through a computed one. That gradient
is for the layers behind the setting, not for these.
"""

from __future__ import annotations

import onnx_ir as ir

from rewriter.engine import selection
from rewriter.engine.state import Engine
from rewriter.ir.inference import stored_tensor
from rewriter.ir.program import all_nodes
from rewriter.lang.matching import Mismatch
from rewriter.model import roles
from rewriter.model.weights import SETTING, Stored
from rewriter.transforms.phases import GRADIENT


def set_aside(engine: Engine, stored: Stored) -> None:
    """Take them out of the weights."""
    found = _ingredients(engine)
    stored.others.update((value, SETTING) for value in stored.weights if value in found)
    stored.weights = [value for value in stored.weights if value not in found]


def _ingredients(engine: Engine) -> set[ir.Value]:
    ends = {(node, edge) for node in all_nodes(engine.program.graph) for edge in _computed_settings(engine, node)}
    found: set[ir.Value] = set()
    pending = [node.inputs[edge] for node, edge in ends]
    while pending:
        value = pending.pop()
        if value is None or value in found or value.is_graph_output() or not ends.issuperset(value.uses()):
            continue
        found.add(value)
        node = value.producer()
        if node and all(y in found or not y.uses() for y in node.outputs) and not _is_part_of_layer(engine, node):
            ends.update((node, edge) for edge in range(len(node.inputs)))
            pending += node.inputs
    return found


def _computed_settings(engine: Engine, node: ir.Node) -> list[int]:
    """The inputs that a bundled stop would cut if they were stored."""
    if not (stops := [r for r in selection.candidates(engine, GRADIENT, node) if r.trusted and r.cut == "stop"]):
        return []
    computed = [edge for edge, x in enumerate(node.inputs) if x and x.producer() and stored_tensor(x) is None]
    attempts = ((edge, selection.attempt(engine, rule, node, edge)) for edge in computed for rule in stops)
    return [edge for edge, result in attempts if isinstance(result, Mismatch) and result.code == "guard"]


def _is_part_of_layer(engine: Engine, node: ir.Node) -> bool:
    """A layer's bias may be added by the node after it."""
    near = filter(None, [node, *(x.producer() for x in node.inputs if x)])
    return any(roles.at(engine, n, edge) in ("weight", "scale") for n in near for edge in range(len(n.inputs)))
