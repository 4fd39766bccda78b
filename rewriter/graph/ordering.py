"""Dependency order: walking it, and putting a rewritten graph back into it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from rewriter.diagnostics import RewriterError, listed
from rewriter.graph.program import Program, describe, subgraphs


def captured(node: ir.Node) -> list[ir.Value]:
    """The outer tensors that a node's bodies read."""
    found: dict[ir.Value, None] = {}
    for body in subgraphs(node):
        inner = ancestors(body, body.outputs)
        read = (*body.outputs, *(value for member in inner for value in operands(member)))
        found.update(dict.fromkeys(value for value in read if value.graph is not body))
    return list(found)


def operands(node: ir.Node) -> list[ir.Value]:
    """All that a node reads."""
    inputs = [value for value in node.inputs if value is not None]
    return inputs + captured(node) if node.attributes and subgraphs(node) else inputs


def ancestors(
    graph: ir.Graph | None,
    values: Iterable[ir.Value],
    cut: Collection[ir.Value] = (),
    reads: Callable[[ir.Node], list[ir.Value]] = operands,
) -> list[ir.Node]:
    """The nodes of `graph` that `values` depend on, producers first. The walk does not pass `cut`."""
    order: list[ir.Node] = []
    finished: dict[ir.Node, bool] = {}
    path: list[ir.Node] = []
    pending = [iter(values)]
    while pending:
        for value in pending[-1]:
            node = value.producer()
            if node is None or finished.get(node) or node.graph is not graph or value in cut:
                continue
            if node in finished:
                cycle = [describe(member) for member in path[path.index(node) :]]
                raise RewriterError(f"the graph has a cycle, through {listed(cycle)}; ONNX graphs may not have one")
            finished[node] = False
            path.append(node)
            pending.append(iter(reads(node)))
            break
        else:
            pending.pop()
            if path:
                finished[path[-1]] = True
                order.append(path.pop())
    return order


def in_order(graph: ir.Graph, roots: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes that `roots` need, as near to their present order as dependencies allow."""
    needed = set(ancestors(graph, roots))
    return ancestors(graph, (value for node in graph if node in needed for value in node.outputs[:1]))


def arrange(graph: ir.Graph, order: list[ir.Node]) -> None:
    """Make `order` the graph's nodes, and drop the others."""
    if len(order) == len(graph) and all(a is b for a, b in zip(order, graph)):
        return
    kept = set(order)
    dropped = [node for node in graph if node not in kept]
    for node in dropped:
        _detach(node)
    graph.remove(dropped)
    if any(a is not b for a, b in zip(order, graph)):
        graph.remove(order)
        graph.extend(order)


def _detach(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for body in subgraphs(node):
        for inner in body:
            _detach(inner)


def settle(program: Program, graph: ir.Graph, keep: Iterable[ir.Value] = ()) -> None:
    """Sort a graph and its bodies, and drop what neither an output nor `keep` needs."""
    order = in_order(graph, [*graph.outputs, *keep])
    arrange(graph, order)
    for node in order:
        for body in subgraphs(node):
            settle(program, body, [value for value in keep if value.graph is body])
