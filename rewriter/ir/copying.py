"""Copies nodes into the builder's graph: for function calls, substitution, and recomputing a body."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from rewriter.ir import facts, inference, ordering
from rewriter.ir.builder import Builder

Substitution = dict[ir.Value, ir.Value | None]


class View(NamedTuple):
    """A graph with the inputs and outputs that it had at one time."""

    graph: ir.Graph
    inputs: list[ir.Value]
    outputs: list[ir.Value]

    @classmethod
    def of(cls, graph: ir.Graph) -> View:
        return cls(graph, list(graph.inputs), list(graph.outputs))


def copy_nodes(
    op: Builder,
    nodes: Iterable[ir.Node],
    values: Substitution,
    arguments: Mapping[str, ir.Attr] | None = None,
    versions: Mapping[str, int] | None = None,
    infer: bool = True,
) -> None:
    """Emit `nodes`, reading `values[v]` for each `v` that it has, and add each copy's outputs to `values`.

    `arguments` fills a function's attribute references, and `versions` are the opsets that it was written for.
    """
    program = op.program
    for node in nodes:
        attributes = []
        for name, attribute in node.attributes.items():
            if attribute.is_ref():
                if (given := (arguments or {}).get(attribute.ref_attr_name or "")) is not None:
                    attributes.append(ir.Attr(name, given.type, given.value))
            elif attribute.type is ir.AttributeType.GRAPH:
                attributes.append(
                    ir.AttrGraph(name, copy_body(op, View.of(attribute.value), values, arguments, versions))
                )
            else:
                attributes.append(attribute)
        inputs = [value and values.get(value, program.current(value)) for value in node.inputs]
        copy = op.append(node.domain, node.op_type, inputs, attributes, len(node.outputs))
        copy.overload, copy.version = node.overload, (versions or {}).get(node.domain, node.version)
        if node in program.native:
            program.native.add(copy)
        for old, new in zip(node.outputs, copy.outputs):
            values[old] = new
            program.aliases[new] = program.aliases.get(old, old.name or "")
            program.makers[new] = program.maker(old)
            new.type, new.shape = old.type, old.shape
            if not old.name:
                new.name = ""
            for marks in (program.stopped, program.detached, program.variable):
                if old in marks:
                    marks.add(new)
        if infer:
            inference.infer(program, copy)


def copy_graph(
    op: Builder,
    view: View,
    inputs: Sequence[ir.Value | None],
    values: Substitution,
    arguments: Mapping[str, ir.Attr] | None = None,
    versions: Mapping[str, int] | None = None,
    infer: bool = True,
    given: Substitution | None = None,
) -> list[ir.Value]:
    """Emit what a graph computes from `inputs`, and return its outputs. Tensors in `given` are not computed."""
    values.update(zip(view.inputs, [*inputs, *[None] * len(view.inputs)]))
    for value in view.graph.initializers.values():
        if value not in values:
            constant = op.append("", "Constant", [], [ir.AttrTensor("value", value.const_value)], 1)  # type: ignore[arg-type]
            op.program.learn(constant.outputs[0], facts.of_tensor(value.const_value))
            values[value] = constant.outputs[0]
    values.update(given or {})
    copy_nodes(op, ordering.ancestors(view.graph, view.outputs, given or ()), values, arguments, versions, infer)
    return [values.get(value) or value for value in view.outputs]


def copy_body(
    op: Builder,
    body: View,
    values: Substitution,
    arguments: Mapping[str, ir.Attr] | None = None,
    versions: Mapping[str, int] | None = None,
) -> ir.Graph:
    inputs = [ir.Value(type=value.type, shape=value.shape) for value in body.inputs]
    for value in inputs:
        op.program.christen(value, f"{op.label}/input")
    copy = ir.Graph(inputs, [], nodes=[], name=body.graph.name)
    with op.inside(copy):
        for value in copy_graph(op, body, inputs, values, arguments, versions, infer=False):
            if value.graph is not copy or value.is_graph_output():
                value = op.append("", "Identity", [value], [], 1).outputs[0]
            copy.outputs.append(value)
    return copy
