"""Gives each layer its own running statistics. Exporters merge equal tensors, and fresh statistics are all equal."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from rewriter.engine.state import Engine
from rewriter.io import tensors
from rewriter.ir.program import Program
from rewriter.model import roles, weights


def separate(engine: Engine) -> list[str]:
    """Returns the names of the initializers that this makes."""
    program, made = engine.program, []
    pending = [value for value in program.graph.initializers.values() if weights.is_stored_float(value)]
    for value in pending:
        if len(value.uses()) < 2 and not weights.copies(value):
            continue
        if all(role != "statistic" for _, role in roles.of(engine, value)):
            continue
        while len(value.uses()) == 1 and (only := weights.copies(value)) and not only[0].is_graph_output():
            _bypass(program, only[0], value)
        # A statistic is never tied on purpose. So every copy was a tensor of its own, also one that is a weight.
        lifted = [weights.as_initializer(program, copy) for copy in weights.copies(value)]
        pending += lifted
        made += [copy.name or "" for copy in (*lifted, *_split_readers(engine, value))]
    return made


def _bypass(program: Program, copy: ir.Value, value: ir.Value) -> None:
    node: Any = copy.producer()
    program.move(copy, value, take_over=False)
    program.retire(node)
    program.names[copy.name or ""] = value


def _split_readers(engine: Engine, value: ir.Value) -> list[ir.Value]:
    """Where the merging left no Identity nodes. Readers with the same other inputs are one layer, called again."""
    program = engine.program
    layers: dict[Any, list[tuple[ir.Node, int]]] = {}
    others = [use for use in value.uses() if roles.at(engine, *use) != "statistic"]
    for node, edge in value.uses():
        if (node, edge) not in others:
            layers.setdefault((edge, tuple(node.inputs[1:])), []).append((node, edge))
    made = []
    for uses in list(layers.values())[0 if others else 1 :]:
        made.append(own := ir.Value())
        program.christen(own, f"{value.name}_statistic")
        own.const_value = tensors.alias(value.const_value)
        program.graph.register_initializer(own)
        for node, edge in uses:
            node.replace_input_with(edge, own)
    return made
