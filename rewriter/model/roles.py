"""What the inputs of nodes are for, as `Role` rules say."""

from __future__ import annotations

import onnx_ir as ir

from rewriter.base.diagnostics import Fault
from rewriter.engine import selection
from rewriter.engine.state import Engine

ROLE = "Role"


def at(engine: Engine, node: ir.Node, edge: int) -> str | None:
    rule, answer = selection.ask(engine, ROLE, node, edge) or (None, None)
    if rule is not None and not isinstance(answer, str):
        raise selection.located(Fault('a Role rule gives a string, such as "weight"'), rule, node)
    return answer


def of(engine: Engine, value: ir.Value) -> list[tuple[ir.Node, str | None]]:
    """The role of a tensor at each node that reads it, seen through the nodes that give only a "view" of it."""
    found, pending = [], [value]
    while pending:
        for node, edge in pending.pop().uses():
            if (kind := at(engine, node, edge)) == "view":
                pending += node.outputs
            else:
                found.append((node, kind))
    return found
