"""What `rewrite` must leave as it was: unused nodes and tensors, names, and what the model's training refers to."""

from __future__ import annotations

import onnx_ir as ir

from rewriter.io import protos, saving
from rewriter.ir import inference, ordering, schemas
from rewriter.ir.program import Program, all_nodes, all_values, subgraphs
from rewriter.transforms import gradient_operator


class Keeper:
    """Make it before the `Program`, which gives tensors distinct names."""

    def __init__(self, model: ir.Model) -> None:
        self.model, graph = model, model.graph
        self._names = {value: value.name for value in all_values(graph)}
        self._nodes = {node: node.name for node in all_nodes(graph)}
        self._inputs, self._distinct = list(graph.inputs), dict[str, str | None]()
        if model.ir_version < schemas.OVERRIDABLE_FROM:  # there, being listed does not make a tensor an input
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]

    def hold(self, program: Program) -> None:
        self._distinct = {value.name or "": name for value, name in self._names.items() if value.name != name}
        for node in self._nodes:
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                program.pinned.update(value for value in node.outputs if value.name)
        graphs = [program.graph, *(body for node in self._nodes for body in subgraphs(node))]
        program.pinned.update(value for graph in graphs for value in graph.initializers.values() if not value.uses())
        gradient_operator.find_requests(program)
        for stage in self.model.meta.get(saving.TRAINING_INFO, ()):
            bound = [binding.key for binding in (*stage.initialization_binding, *stage.update_binding)]
            read = [name for node in stage.algorithm.node for name in protos.reads(node)]
            read += [*(binding.value for binding in stage.update_binding), *(v.name for v in stage.algorithm.output)]
            program.pinned.update(filter(None, map(program.names.get, [*bound, *read])))
            program.variable.update(filter(None, map(program.names.get, bound)))

    def pass_on_names(self, program: Program) -> None:
        """A node that was only respelt for another opset keeps its name."""
        for node, name in self._nodes.items():
            heir = program.current(node.outputs[0]).producer() if node in program.retired else None
            if heir is not None and heir not in self._nodes:
                heir.name = name

    def restore(self, program: Program, may_store: bool) -> None:
        """Drop what rules made needless, and no more. If it `may_store` them, new constants become initializers."""
        graph = program.graph
        ordering.sort(graph)
        unread = ordering.unread(program) | program.retired
        for node in all_nodes(graph):
            is_new = node not in self._nodes and node not in unread and not program.is_held(node.outputs[0])
            if may_store and is_new and (tensor := inference.stored_tensor(node.outputs[0])) is not None:
                stored = ir.Value(const_value=tensor)
                program.move(node.outputs[0], stored, take_over=True)
                graph.register_initializer(stored)
                unread.add(node)
        _sweep(program, graph, unread)
        for distinct, name in self._distinct.items():
            if distinct in program.names:
                program.names[distinct].name = name
        if self.model.ir_version < schemas.OVERRIDABLE_FROM:
            self._list_initializers(graph)

    def _list_initializers(self, graph: ir.Graph) -> None:
        present = dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for value in graph.initializers.values():
            if value not in self._inputs and (tensor := value.const_value) is not None:
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        graph.inputs[:] = dict.fromkeys([*(value for value in self._inputs if value in present), *present])


def _sweep(program: Program, graph: ir.Graph, unread: set[ir.Node]) -> None:
    ordering.arrange(graph, [node for node in graph if node not in unread])
    for body in [body for node in graph for body in subgraphs(node)]:
        _sweep(program, body, unread)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or program.is_held(value)):
            del graph.initializers[name]


def transplant(program: Program, model: ir.Model) -> None:
    """Make the caller's model the rewritten copy of it. Stored tensors that are still there stay the same objects."""
    result = program.model
    for name, value in result.graph.initializers.items():
        if name in model.graph.initializers and value not in program.makers:
            value.const_value = model.graph.initializers[name].const_value
    model.graph, model.ir_version = result.graph, result.ir_version
    model.functions.clear()
    model.functions.update(result.functions)
