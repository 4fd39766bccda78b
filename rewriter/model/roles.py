"""What the inputs of nodes are for, as `Role` rules say."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from rewriter.base.diagnostics import Fault
from rewriter.engine import selection
from rewriter.engine.state import Engine

ROLE = "Role"
PASSING = ("view", "quantised", "dequantised")
"""The roles at which a node gives the same numbers again, but for their order and precision."""


def at(engine: Engine, node: ir.Node, edge: int) -> str | None:
    rule, answer = selection.ask(engine, ROLE, node, edge) or (None, None)
    if rule is not None and not isinstance(answer, str):
        raise selection.located(Fault('a Role rule gives a string, such as "weight"'), rule, node)
    return answer


def edges(engine: Engine, value: ir.Value) -> Iterator[tuple[ir.Node, int, str | None]]:
    """Each input at which a node reads a tensor, with its role, seen through the nodes that only pass it on."""
    pending = [value]
    while pending:
        for node, edge in pending.pop().uses():
            if (kind := at(engine, node, edge)) in PASSING:
                pending += node.outputs[:1]
            else:
                yield node, edge, kind


def of(engine: Engine, value: ir.Value) -> list[tuple[ir.Node, str | None]]:
    return [(node, kind) for node, _, kind in edges(engine, value)]


def origin(engine: Engine, value: ir.Value) -> ir.Value:
    """The tensor behind the nodes that only pass it on."""
    while (node := value.producer()) and node.inputs and node.inputs[0] and at(engine, node, 0) in PASSING:
        value = node.inputs[0]
    return value
