"""Expands a node into its function body: the model's own, or the one in the operator's ONNX schema."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

from rewriter.base.diagnostics import Fault, ModelError
from rewriter.engine import firing
from rewriter.engine.state import Engine
from rewriter.ir import copying, facts, inference, ordering
from rewriter.ir.program import describe, subgraphs


def body_of(engine: Engine, node: ir.Node) -> ir.Function | None:
    program = engine.program
    if (local := program.model.functions.get(node.op_identifier())) is not None:
        return local
    schema: Any = program.signature(node).schema  # its type stubs leave out the function bodies
    if schema is None:
        return None
    version = program.version(node)
    if usable := [v for v in schema.context_dependent_function_opset_versions if v <= version]:
        types = [onnx.TypeProto() if v is None else inference.type_proto(program.fact(v), {}) for v in node.inputs]
        for value in (v for body in subgraphs(node) for v in (*body.inputs, *body.outputs) if v.type is None):
            value.type = facts.onnx_type(program.fact(value))  # the function is built from these types
        call = ir.serde.serialize_node(node).SerializeToString()
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                max(usable), call, [kind.SerializeToString() for kind in types]
            )
        except (ValueError, RuntimeError):
            return None
    elif usable := [v for v in schema.function_opset_versions if v <= version]:
        text = schema.get_function_with_opset_version(max(usable))
    else:
        return None
    proto = onnx.FunctionProto.FromString(text)
    # A body made for a node such as SequenceMap reads, by name, the tensors that the node's own body does.
    proto.input.extend(value.name or "" for value in ordering.captured(node))
    made = {name for inner in proto.node for name in inner.output}.union(proto.input)
    while proto.output and proto.output[-1] not in made:  # a body leaves out the optional outputs that the node does
        del proto.output[-1]
    for index, name in enumerate(proto.output):
        if name not in made:
            proto.output[index] = proto.input[0]
    return ir.serde.deserialize_function(proto) if proto.node else None


def call(engine: Engine, node: ir.Node, function: ir.Function, infer: bool = True) -> list[ir.Value]:
    """Emit the body for this node's inputs and attributes."""
    program, schema = engine.program, engine.program.signature(node).schema
    stated = [a.default_value for a in schema.attributes.values() if a.default_value.type] if schema else []
    defaults = [*map(ir.serde.deserialize_attribute, stated), *function.attributes.values()]
    arguments = {a.name: a for a in (*defaults, *node.attributes.values()) if a.value is not None}
    if len(node.inputs) > len(function.inputs) or (len(node.outputs) > len(function.outputs) and schema is None):
        raise ModelError(f"node {describe(node)!r} has more inputs or outputs than its function {function.name}")
    for domain, version in function.opset_imports.items():
        program.model.opset_imports.setdefault(domain, version)
    versions = {"": function.opset_imports.get("", program.opset)}
    inputs = [*node.inputs, *ordering.captured(node)]
    return copying.copy_graph(engine.op, copying.View.of(function.graph), inputs, {}, arguments, versions, infer)


def expand(engine: Engine, node: ir.Node, function: ir.Function, infer: bool = True) -> list[ir.Node]:
    """Put the body in the node's place, and return the emitted nodes."""
    with firing.recorded(engine, None, node) as emitted:
        results = call(engine, node, function, infer)
    firing.replace(engine, node, results, emitted)
    return emitted


def inline(engine: Engine, nodes: Iterable[ir.Node], everything: bool) -> list[ir.Node]:
    """Expand calls of the model's functions, and return what was emitted.

    Unless `everything` is asked for, facts are not known yet, and a function that a rule of the user's names stays.
    """
    functions, emitted = engine.program.model.functions, []
    pending = list(nodes)[::-1] if functions else []
    while pending:
        node = pending.pop()
        function = None if node in engine.program.retired else functions.get(node.op_identifier())
        if function is not None and (everything or not engine.library.mentions((node.domain, node.op_type))):
            try:
                body = expand(engine, node, function, infer=everything)
            except Fault as fault:
                raise ModelError(f"the function of node {describe(node)!r} is not valid: {fault}") from None
            emitted += body
            pending += reversed(body)
    return emitted
