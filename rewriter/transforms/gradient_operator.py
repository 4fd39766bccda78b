"""Replaces `ai.onnx.preview.training.Gradient` nodes by standard operators."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from rewriter.base.diagnostics import Message, ModelError, suggestion
from rewriter.engine import firing
from rewriter.ir import copying, ordering, schemas
from rewriter.ir.program import Program, all_nodes, describe
from rewriter.lang import bundle
from rewriter.transforms import tangents
from rewriter.transforms.reverse import backward
from rewriter.transforms.state import GradientEngine


@dataclass(frozen=True)
class Request:
    """The tensors that one node's attributes name."""

    xs: list[ir.Value]
    zs: list[ir.Value]
    y: ir.Value


def find_requests(program: Program) -> dict[ir.Node, Request]:
    """Read the Gradient nodes, and keep their tensors from being folded or rewritten away."""
    requests = {}
    for node in all_nodes(program.graph):
        if (node.domain, node.op_type) != schemas.GRADIENT_OPERATOR or node in program.retired:
            continue
        xs, zs, ys = (_tensors(program, node, name) for name in ("xs", "zs", "y"))
        if not xs or len(ys) != 1 or len(node.outputs) > len(xs) or len(node.inputs) > len(xs + zs):
            raise ModelError(
                f"the Gradient node {describe(node)!r} needs one tensor in y, one in xs for each output, "
                "and one in xs or zs for each input"
            )
        program.variable.update([*xs, *zs])
        program.pinned.update([*xs, *zs, *ys])
        requests[node] = Request(xs, zs, ys[0])
    return requests


def _tensors(program: Program, node: ir.Node, attribute: str) -> list[ir.Value]:
    given = schemas.attribute_value(node.attributes[attribute]) if attribute in node.attributes else []
    names = [str(name) for name in (given if isinstance(given, list) else [given])]
    for name in names:
        if name not in program.names:
            problem = (
                f"the Gradient node {describe(node)!r} names {name!r} in {attribute}, but the model has no such tensor"
            )
            raise ModelError(f"{problem}; {suggestion(name, program.names)}".rstrip("; "))
    return [program.names[name] for name in names]


def lower(engine: GradientEngine, requests: dict[ir.Node, Request]) -> list[Message]:
    """Lower every node, those that others differentiate first. Returns warnings."""
    program, warnings = engine.program, []
    for graph in dict.fromkeys(node.graph for node in requests):

        def reads(node: ir.Node) -> list[ir.Value]:
            return ordering.operands(node) + ([program.current(requests[node].y)] if node in requests else [])

        for node in ordering.ancestors(graph, [v for n in requests for v in n.outputs], reads=reads):
            if node in requests:
                warnings += _lower(engine, node, requests[node])
    return warnings


def _lower(engine: GradientEngine, node: ir.Node, request: Request) -> list[Message]:
    op, program = engine.op, engine.program
    named, y = [program.current(value) for value in (*request.xs, *request.zs)], program.current(request.y)
    xs, start = named[: len(request.xs)], len(program.emitted)
    for value in (y, *(x for x, output in zip(xs, node.outputs) if output.name)):
        if not program.fact(value).is_float:
            raise ModelError(f"the Gradient node {describe(node)!r} needs {value.name!r} to be a float tensor")
    nodes = ordering.ancestors(node.graph, [y], set(named))
    with op.inside(node.graph, describe(node)):
        if any(given not in (None, value) for given, value in zip(node.inputs, named)):
            # The function is evaluated anew at the given values. Each gets a copy, since two may be one tensor.
            places: copying.Substitution = {
                v: op.copy(given or v) for v, given in zip(named, [*node.inputs, *[None] * len(named)])
            }
            arguments = dict(places)
            affected = _affected(nodes, set(named))
            copying.copy_nodes(op, affected, places)
            xs, y = [arguments[x] or x for x in xs], arguments.get(y) or places.get(y) or y
            nodes = ordering.ancestors(node.graph, [y], set(arguments.values()))  # type: ignore[arg-type]
        wanted = [x for x, output in zip(xs, node.outputs) if output.name]
        found = backward(engine, nodes, [(y, bundle.prelude(op, "full_like", y, 1))], wanted)
        results = [(found.get(x) or tangents.zeros_like(op, x)) if x in wanted else None for x in xs]
    unreached = [value.name for value, x in zip(named, xs) if x in wanted and x not in found]
    firing.replace(engine, node, results, program.emitted[start:])
    return [Message(f"{n} has no path to {request.y.name}, so its gradient is zero", "unreached") for n in unreached]


def _affected(nodes: list[ir.Node], changed: set[ir.Value]) -> list[ir.Node]:
    found = []
    for node in nodes:
        if not changed.isdisjoint(ordering.operands(node)):
            found.append(node)
            changed.update(node.outputs)
    return found
