"""Runs the forward rules of one phase to a fixed point.

Patterns look only towards a node's inputs. So one pass in dependency order is enough, if what a rule emits is
visited before the nodes that follow: no node can match later because of a change behind it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from rewriter.base.diagnostics import Fault, Unknown
from rewriter.engine import firing, selection
from rewriter.engine.state import Engine
from rewriter.ir import schemas
from rewriter.ir.program import subgraphs


def inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in subgraphs(node):
            yield from inner_first(body)
        yield node


def run(engine: Engine, phase: str, nodes: Iterable[ir.Node], bundled: bool = True) -> None:
    """`nodes` are in dependency order. Without `bundled`, only the user's rules fire."""
    program, pending = engine.program, list(nodes)[::-1]
    while pending:
        node = pending.pop()
        rules = [rule for rule in selection.candidates(engine, phase, node) if bundled or not rule.bundled]
        if not rules or node in program.retired or not any(firing.is_used(engine, value) for value in node.outputs):
            continue
        if (match := selection.choose(engine, rules, node)) is None:
            continue
        engine.op.memo.clear()
        try:
            pending += reversed(firing.rewrite(engine, match))
        except Fault as fault:
            optional = phase == "finish" and match.rule.bundled and node.domain != schemas.MARKER_DOMAIN
            if not (optional and isinstance(fault, Unknown)):
                raise selection.located(fault, match.rule, node) from None
