"""What `rewrite` must leave as it was: unused nodes and tensors, names, and what the model's training refers to."""

from __future__ import annotations

import onnx_ir as ir

from rewriter.io import loading, protos, saving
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
        program.pinned.update(value for value in self._names if not value.uses() and value.is_initializer())
        if schemas.TRAINING_DOMAIN in self.model.opset_imports:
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
        for node in program.emitted if may_store else ():
            value = node.outputs[0]
            is_kept = node.graph is not None and value.uses() and not program.is_held(value)
            if is_kept and (tensor := inference.stored_tensor(value)) is not None:
                program.move(value, stored := ir.Value(const_value=tensor), take_over=True)
                graph.register_initializer(stored)
        if program.retired or program.emitted:
            _sweep(program)
        for name, value in graph.initializers.items():
            if not (
                name in self.model.meta.get(loading.DECLARED, ()) or value.is_graph_input() or value.is_graph_output()
            ):
                value.type = value.shape = None
        for distinct, former in self._distinct.items():
            if distinct in program.names:
                program.names[distinct].name = former
        if self.model.ir_version < schemas.OVERRIDABLE_FROM:
            self._list_initializers(graph)

    def _list_initializers(self, graph: ir.Graph) -> None:
        present = dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for value in graph.initializers.values():
            if value not in self._inputs and (tensor := value.const_value) is not None:
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        graph.inputs[:] = dict.fromkeys([*(value for value in self._inputs if value in present), *present])


def _sweep(program: Program) -> None:
    """Drop the nodes and stored tensors that nothing reads or holds, and put the rest in order."""

    def is_needless(node: ir.Node) -> bool:
        return node.graph is not None and not any(value.uses() or program.is_held(value) for value in node.outputs)

    nodes = list(ordering.inner_first(program.graph))
    pending, graphs = list(nodes), {node.graph for node in nodes}
    while pending:
        if is_needless(node := pending.pop()):
            inside = [node, *(inner for body in subgraphs(node) for inner in all_nodes(body))]
            pending += filter(None, (value.producer() for inner in inside for value in inner.inputs if value))
            for inner in inside:
                program.retire(inner)
            node.graph.remove(node)  # type: ignore[union-attr]
    for graph in (graph for graph in graphs | {program.graph} if graph is not None):
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_input() or program.is_held(value)):
                del graph.initializers[name]
    places = {node: place for place, node in enumerate(nodes)}
    touched = [value for node in program.emitted for value in (*node.inputs, *node.outputs) if value is not None]
    touched += [program.current(value) for node in program.retired for value in node.outputs]
    made = ((places[maker], value) for value in set(touched) if (maker := value.producer()) in places and maker)
    if any(places.get(reader, place) < place for place, value in made for reader, _ in value.uses()):
        ordering.sort(program.graph)


def transplant(program: Program, model: ir.Model) -> None:
    """Make the caller's model the rewritten copy of it. Stored tensors that are still there stay the same objects."""
    result = program.model
    for name, value in result.graph.initializers.items():
        if name in model.graph.initializers and value not in program.makers:
            value.const_value = model.graph.initializers[name].const_value
        if (tensor := value.const_value) is not None and value.type is None:  # other passes count on these
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    model.graph, model.ir_version = result.graph, result.ir_version
    model.functions.clear()
    model.functions.update(result.functions)
