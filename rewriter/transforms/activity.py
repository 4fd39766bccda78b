"""Which edges carry a gradient: the float edges that depend on the chosen tensors and that nothing cuts."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from rewriter.engine import selection
from rewriter.engine.state import CAPTURED, Cut, Engine
from rewriter.ir import ordering
from rewriter.lang.rules import GRADIENT, Rule


@dataclass
class Activity:
    varied: set[ir.Value]
    sources: frozenset[ir.Value]
    """The tensors at which the sweep ends, each of which needs its own gradient."""
    edges: dict[ir.Node, list[int]] = field(default_factory=dict)
    """The inputs of each node that need a gradient. A node whose bodies read a varied tensor may have none."""
    cut: dict[ir.Node, list[int]] = field(default_factory=dict)
    codes: set[ir.Value] = field(default_factory=set)
    """The integer tensors that hold varied ones in quantised form."""
    lost: dict[ir.Node, int] = field(default_factory=dict)
    """Where such a tensor turns into floats again, and no rule carries the gradient back."""


def analyse(engine: Engine, nodes: Sequence[ir.Node], wrt: Iterable[ir.Value]) -> Activity:
    sources = frozenset(wrt)
    program, activity = engine.program, Activity(set(sources), sources)
    varied = activity.varied
    for node in nodes:
        _follow_codes(engine, node, activity)
        if not any(program.fact(value).is_float for value in node.outputs):
            continue
        rules, edges = selection.candidates(engine, GRADIENT, node), []
        for edge, value in enumerate(node.inputs):
            if value is None or not (value in varied or _is_bridged(engine, rules, node, edge, varied)):
                continue
            rule = None if value in program.stopped else _cutting_rule(engine, rules, node, edge)
            if rule is None and value not in program.stopped:
                edges.append(edge)
            else:
                activity.cut.setdefault(node, []).append(edge)
                engine.cuts.append(Cut(rule, node, value))
        if activity.codes:
            handled = {*edges, *activity.cut.get(node, ())}
            read = [*enumerate(node.inputs), *((CAPTURED, value) for value in ordering.captured(node))]
            for edge, value in read:
                if value in activity.codes and edge not in handled and value not in program.stopped:
                    activity.lost[node] = edge
        if edges or node in activity.lost or not varied.isdisjoint(ordering.captured(node)):
            activity.edges[node] = edges
            varied.update(value for value in node.outputs if program.fact(value).is_float)
    return activity


def _follow_codes(engine: Engine, node: ir.Node, activity: Activity) -> None:
    """Sizes, indices and flags that are computed from codes are not codes."""
    program = engine.program
    if not node.outputs or (fact := program.fact(node.outputs[0])).is_float:
        return
    if fact.dtype in (ir.DataType.INT64, ir.DataType.BOOL):
        return
    for edge, value in enumerate(node.inputs):
        if value in program.stopped or not (value in activity.codes or value in activity.varied):
            continue
        if _cutting_rule(engine, selection.candidates(engine, GRADIENT, node), node, edge):
            continue
        if value in activity.codes:
            activity.codes.update(node.outputs)
        elif selection.role(engine, node, edge) == "quantised":
            activity.codes.add(node.outputs[0])


def _cutting_rule(engine: Engine, rules: list[Rule], node: ir.Node, edge: int) -> Rule | None:
    cuts = [rule for rule in rules if rule.cut]
    if not cuts or next(selection.matches(engine, cuts, node, edge), None) is None:
        return None
    match = selection.choose(engine, [rule for rule in rules if rule.cut or not rule.bundled], node, edge)
    return match.rule if match and match.rule.cut else None


def _is_bridged(engine: Engine, rules: list[Rule], node: ir.Node, edge: int, varied: Collection[ir.Value]) -> bool:
    """A rule of several nodes can carry a gradient across an integer tensor, as around quantisation."""
    deep = [rule for rule in rules if rule.deep]
    return bool(deep) and any(focus(match) in varied for match in selection.matches(engine, deep, node, edge))


def focus(match: selection.Match) -> ir.Value:
    assert match.found.focus is not None
    node, index = match.found.focus
    value = node.inputs[index]
    assert value is not None
    return value


def emitted_since(engine: Engine, start: int, results: Sequence[ir.Value]) -> list[ir.Node]:
    """Of the nodes emitted into the present graph since `start`, those that `results` need, in dependency order."""
    fresh = set(engine.program.emitted[start:])
    found = ordering.ancestors(engine.op.graph, results, reads=lambda n: ordering.operands(n) if n in fresh else [])
    return [node for node in found if node in fresh]
