"""Makes a model's `training_info` part of its graph: each update binding becomes an output `NAME_next`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from rewriter.base.diagnostics import Message, ModelError, suggestion
from rewriter.io import protos, saving
from rewriter.ir import ordering, schemas
from rewriter.ir.program import all_values
from rewriter.pipeline.options import Options
from rewriter.pipeline.report import Report

LOWERED = "rewriter.training_info"
"""The key in a model's `meta` of a `Report` with what `merge` did."""


def merge(model: ir.Model, options: Options) -> None:
    """Call this on a freshly loaded model. Options that ask for a gradient of their own leave the algorithm out."""
    stages: list[onnx.TrainingInfoProto] = list(model.meta.pop(saving.TRAINING_INFO, None) or ())
    if not stages:
        return
    report = model.meta[LOWERED] = Report()
    if options.asks_for_gradient:
        text = "the model's training_info is left out, since the flags ask for another gradient"
        report.notes.append(Message(text, "training-info"))
        return
    graph, taken = model.graph, {value.name for value in all_values(model.graph)}
    forward = [ir.serde.serialize_node(node) for node in graph] if len(stages) > 1 else []
    added, latest = onnx.GraphProto(), dict[str, str]()
    for number, stage in enumerate(stages, 1):
        latest |= _add_stage(
            added, stage, forward if number > 1 else [], latest, taken, f"_stage{number}" * (number > 1)
        )
    outputs = {key: _unused(f"{key}_next", taken) for key in latest}
    added.node.extend(onnx.helper.make_node("Identity", [latest[key]], [name]) for key, name in outputs.items())
    _graft(graph, added)
    known = {value.name: value for value in all_values(graph)}
    for key, name in outputs.items():
        stored = _bound(graph, key)
        if not stored.is_graph_input():
            stored.type, stored.shape = (
                ir.TensorType(stored.const_value.dtype),
                ir.Shape(stored.const_value.shape.numpy()),
            )
            graph.inputs.append(stored)
        known[name].type, known[name].shape = stored.type, stored.shape
        graph.outputs.append(known[name])
    if reset := [key for stage in stages for key in _initialise(model, stage)]:
        text = f"the starting values of {', '.join(reset)} come from the initialization in training_info"
        report.notes.append(Message(text, "training-info"))
    if any(node.domain == schemas.TRAINING_DOMAIN for node in added.node):
        model.opset_imports.setdefault(schemas.TRAINING_DOMAIN, 1)
    report.kind, report.updates = "training_step", outputs
    ordering.sort(graph)


def _unused(name: str, taken: set[Any]) -> str:
    found = next(c for serial in range(1, len(taken) + 3) if (c := name + str(serial) * (serial > 1)) not in taken)
    taken.add(found)
    return found


def _add_stage(
    added: onnx.GraphProto,
    stage: onnx.TrainingInfoProto,
    forward: list[onnx.NodeProto],
    latest: Mapping[str, str],
    taken: set[Any],
    suffix: str,
) -> dict[str, str]:
    """A later stage runs the model anew, on what the earlier ones left. Returns the stage's new values."""
    algorithm = stage.algorithm
    nodes = [*forward, *algorithm.node]
    made = [name for node in nodes for name in node.output if name]
    bound = {binding.value for binding in stage.update_binding}
    needed = {f"{binding.key}_next" for binding in stage.update_binding}  # by the result's outputs
    names = {name: _unused(name + ("_inner" if name in needed else suffix * (name in taken)), taken) for name in made}
    names |= latest
    added.node.extend(_renamed(node, names) for node in nodes)
    added.input.extend(value for value in algorithm.input if value.name not in taken)
    added.initializer.extend(tensor for tensor in algorithm.initializer if tensor.name not in taken)
    taken.update(value.name for value in (*algorithm.input, *algorithm.initializer))
    for value in algorithm.output:
        if value.name not in bound or names.get(value.name) == value.name:
            added.output.append(value)
            added.output[-1].name = names.get(value.name, value.name)
    return {binding.key: names.get(binding.value, binding.value) for binding in stage.update_binding}


def _renamed(original: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    copy = onnx.NodeProto.FromString(original.SerializeToString())
    protos.rename([copy], names)
    for node in protos.all_nodes([copy]):
        for attribute in node.attribute if (node.domain, node.op_type) == schemas.GRADIENT_OPERATOR else ():
            attribute.strings[:] = [names.get(text.decode(), text.decode()).encode() for text in attribute.strings]
            if attribute.s:
                attribute.s = names.get(attribute.s.decode(), attribute.s.decode()).encode()
    return copy


def _graft(graph: ir.Graph, added: onnx.GraphProto) -> None:
    """Move all of `added`, which reads tensors of `graph` by name, into it."""
    outer = {value.name or "": value for value in (*graph.inputs, *graph.initializers.values())}
    outer |= {value.name: value for node in graph for value in node.outputs if value.name}
    defined = {*outer, "", *(value.name for value in (*added.input, *added.initializer))}
    defined.update(name for node in added.node for name in node.output)
    for name in (*(name for node in added.node for name in node.input), *(value.name for value in added.output)):
        if name not in defined:
            hint = suggestion(name, defined)
            raise ModelError(f"the model's training_info uses {name!r}, which nothing defines; {hint}".rstrip("; "))
    added.input.extend(onnx.ValueInfoProto(name=name) for name in outer)
    part = ir.serde.deserialize_graph(added)
    inputs, initializers, nodes, outputs = (
        list(part.inputs),
        list(part.initializers.values()),
        list(part),
        list(part.outputs),
    )
    part.outputs.clear()
    part.inputs.clear()
    part.initializers.clear()
    part.remove(nodes)
    for value in inputs:
        if value.name in outer:
            value.replace_all_uses_with(outer[value.name])
        else:
            graph.inputs.append(value)
    for value in initializers:
        graph.register_initializer(value)
    graph.extend(nodes)
    results = (outer.get(value.name or "", value) for value in outputs)
    graph.outputs.extend(value for value in dict.fromkeys(results) if not value.is_graph_output())


def _bound(graph: ir.Graph, key: str) -> Any:
    if key not in graph.initializers:
        raise ModelError(f"the model's training_info binds {key!r}, but only an initializer can be bound")
    return graph.initializers[key]


def _initialise(model: ir.Model, stage: onnx.TrainingInfoProto) -> list[str]:
    if not stage.initialization_binding:
        return []
    from onnx.reference import ReferenceEvaluator

    opsets = [onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()]
    proto = onnx.helper.make_model(stage.initialization, opset_imports=opsets)
    for index, node in enumerate(protos.all_nodes(proto.graph.node)):  # the result must be the same on every run
        signature = schemas.standard(node.domain, node.op_type, model.opset_imports.get(node.domain, 1))
        if signature and signature.is_random and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(index + 1)))
    try:
        results: Any = ReferenceEvaluator(proto).run([binding.value for binding in stage.initialization_binding], {})
    except Exception as error:  # the evaluator raises many kinds
        raise ModelError(f"the initialization in the model's training_info cannot be run: {error}") from None
    for binding, array in zip(stage.initialization_binding, results):
        stored = _bound(model.graph, binding.key)
        if tuple(array.shape) != tuple(stored.const_value.shape):
            raise ModelError(f"the model's training_info initialises {binding.key!r} with the shape {array.shape}")
        stored.const_value = ir.Tensor(array.astype(stored.const_value.dtype.numpy()), name=binding.key)
    return [binding.key for binding in stage.initialization_binding]
