"""Rewrites inside a model's functions, which stay functions.

A body is rewritten for each kind of call, since rules decide on types, shapes and attributes. Calls that come to the
same body share it, and the first body keeps the function's name unless the old one is still called.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir

from rewriter.ir import facts, schemas
from rewriter.ir.program import Program, all_nodes

Rewrite = Callable[[ir.Model], bool]
"""Rewrites a model in place, and says whether it changed."""


class Variants:
    def __init__(self, model: ir.Model, is_wanted: Callable[[ir.Node], Any]) -> None:
        self.model, self._originals = model, dict(model.functions)
        self._called = self._reached()
        self._wanted = {key for key in self._originals if any(map(is_wanted, self._nodes_under(key)))}
        self._results: dict[Any, str] = {}
        self._bodies: dict[ir.OperatorIdentifier, dict[bytes, str]] = {}

    def operators(self) -> set[schemas.OperatorId]:
        return {(node.domain, node.op_type) for key in self._called for node in all_nodes(self._originals[key].graph)}

    def _reached(self, start: ir.Graph | None = None) -> set[ir.OperatorIdentifier]:
        found, pending = set[ir.OperatorIdentifier](), [self.model.graph if start is None else start]
        while pending:
            for key in {
                node.op_identifier() for node in all_nodes(pending.pop())
            } & self.model.functions.keys() - found:
                found.add(key)
                pending.append(self.model.functions[key].graph)
        return found

    def _nodes_under(self, key: ir.OperatorIdentifier) -> list[ir.Node]:
        keys = {key, *self._reached(self._originals[key].graph)}
        return [node for inner in keys for node in all_nodes(self._originals[inner].graph)]

    def specialise(self, program: Program, unread: Collection[ir.Node], rewrite: Rewrite) -> bool:
        """Point each call in the program at a rewritten body. Says whether any has changed."""
        changed = False
        for node in all_nodes(program.graph) if self._wanted else ():
            if (key := node.op_identifier()) in self._wanted and node not in unread:
                kinds = [None if value is None else str(program.fact(value)) for value in node.inputs]
                given = [ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values()]
                if (call := (key, *kinds, *given)) not in self._results:
                    self._results[call] = self._variant(program, node, rewrite)
                node.op_type, changed = self._results[call], changed or self._results[call] != node.op_type
        return changed

    def _variant(self, program: Program, call: ir.Node, rewrite: Rewrite) -> str:
        function = self._originals[key := call.op_identifier()].clone()
        graph, arguments = function.graph, {**function.attributes, **call.attributes}
        graph.opset_imports.setdefault("", self.model.opset_imports[""])
        references = [(node, a) for node in all_nodes(graph) for a in node.attributes.values() if a.is_ref()]
        for node, reference in references:
            del node.attributes[reference.name]
            if (given := arguments.get(reference.ref_attr_name or "")) is not None and given.value is not None:
                node.attributes[reference.name] = ir.Attr(reference.name, given.type, given.value)
        stated = [(value, value.type, value.shape) for value in graph.inputs]
        for value, operand in itertools.zip_longest(graph.inputs, call.inputs):
            if operand is None:
                value.replace_all_uses_with(None)  # type: ignore[arg-type]
            else:
                fact = program.fact(operand)
                sizes = (size if size is None or isinstance(size, int) else f"size {size}" for size in fact.shape or ())
                value.type, value.shape = facts.onnx_type(fact), None if fact.shape is None else ir.Shape(list(sizes))
        if not rewrite(ir.Model(graph, ir_version=self.model.ir_version, functions=list(self._originals.values()))):
            return call.op_type
        for value, kind, shape in stated:
            value.type, value.shape = kind, shape
        for node, reference in references:
            node.attributes[reference.name] = reference
        bodies = self._bodies.setdefault(key, {})
        if (text := ir.serde.serialize_function(function).SerializeToString()) not in bodies:
            names = (f"{call.op_type}_{serial}" for serial in itertools.count(2))
            function.name = next(name for name in names if (key[0], name, key[2]) not in self.model.functions)
            self.model.functions[function.identifier()], bodies[text] = function, function.name
            for domain, version in graph.opset_imports.items():
                self.model.opset_imports.setdefault(domain, version)
        return bodies[text]

    def settle(self) -> None:
        """Give their names back to the functions whose old bodies are no longer called."""
        functions, called = self.model.functions, self._reached()
        renamed = {(k[0], next(iter(b.values())), k[2]): k for k, b in self._bodies.items() if k not in called}
        for graph in (self.model.graph, *(function.graph for function in functions.values())) if renamed else ():
            for node in all_nodes(graph):
                node.op_type = renamed.get(node.op_identifier(), node.op_identifier())[1]
        for variant, key in renamed.items():
            functions[key] = functions.pop(variant)
            functions[key].name = key[1]

    def drop_uncalled(self) -> list[str]:
        called = self._reached()
        return [self.model.functions.pop(key).name for key in list(self.model.functions) if key not in called]
