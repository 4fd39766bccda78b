"""Traces a rule's replacement into a model of its own. A rule decides on shapes, so a trace is for one node."""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxscript

from rewriter.base.diagnostics import Fault, OptionError
from rewriter.engine import selection, worklist
from rewriter.ir import ordering, schemas
from rewriter.ir.inference import stored_tensor
from rewriter.ir.program import Program, all_values
from rewriter.lang.matching import Found, Mismatch
from rewriter.lang.rules import Rule
from rewriter.pipeline import interface, opsets
from rewriter.pipeline.job import Job
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import CLOSING
from rewriter.transforms import tangents
from rewriter.transforms.blockers import snake_case
from rewriter.transforms.phases import DECOMPOSE, GRADIENT, PREPARE
from rewriter.transforms.state import GradientEngine

_NEWEST_SCRIPTED = max(version for domain, version in onnxscript.onnx_opset.all_opsets if not domain)


@dataclass(frozen=True)
class Site:
    """A node that a rule is to be traced at, in a graph that the trace uses up."""

    engine: GradientEngine
    node: ir.Node
    edge: int | None = None
    gradients: Sequence[ir.Value | None] | None = None


@dataclass(frozen=True)
class Trace:
    program: Program
    names: dict[ir.Value, str]
    """The model's input for each tensor of the site."""
    settings: str
    """The attributes that are fixed in it."""

    @property
    def graph(self) -> ir.Graph:
        return self.program.graph


def attempt(rule: Rule, site: Site) -> tuple[int | None, Found] | Mismatch:
    if site.edge is not None:
        found = selection.attempt(site.engine, rule, site.node, site.edge, site.gradients)
        return found if isinstance(found, Mismatch) else (site.edge, found)
    fits = selection.attempt_each(site.engine, rule, site.node, site.gradients)
    return fits if isinstance(fits, Mismatch) else next(iter(fits.items()))


def trace(rule: Rule, site: Site, parameters: Mapping[ir.Value, str] | None = None) -> Trace:
    """`parameters` are the tensors that the trace starts from; by default, those at which the pattern ends."""
    engine, node = site.engine, site.node
    op, program = engine.op, engine.program
    if isinstance(first := attempt(rule, site), Mismatch):
        raise OptionError(f"rule {rule.name} does not fit these arguments: {first.reason}")
    edge, found = first
    gradients = site.gradients
    if rule.kind == GRADIENT and gradients is None:
        gradients = _gradients_for(rule, site, selection.Match(rule, node, found).focus)
        if isinstance(again := selection.attempt(engine, rule, node, edge, gradients), Mismatch):
            raise OptionError(f"rule {rule.name} does not fit: {again.reason}")
        found = again
    names = _parameters(engine, node, found, gradients or ()) if parameters is None else dict(parameters)

    float_type = next((program.fact(v).dtype for v in names if program.fact(v).is_float), None)
    try:
        with op.inside(label=rule.name, share=True, float_type=float_type):
            found.bind_outputs(op)
            result: Any = 0 if rule.cut else selection.evaluate(engine, rule, node, rule.replacement, found.bindings)
            if rule.kind == GRADIENT:
                x = selection.Match(rule, node, found).focus
                result = tangents.conform(op, result, x, rule.trusted) or tangents.zeros_like(op, x)
            several = isinstance(result, list) and any(isinstance(item, ir.Value) for item in result)
            results = [op.tensor(item) for item in (result if several else [result]) if item is not None]
    except Fault as fault:
        raise selection.located(fault, rule, node) from None
    results += [value for value in program.updates.values() if value not in results]
    needed = ordering.ancestors(program.graph, results, names)
    for value in (*results, *(value for member in needed for value in ordering.operands(member))):
        if value.producer() is None and value not in names:  # an input that the rule added, or found with `match`
            names[value] = _identifier(value.name or "", names)
    settings = [f"{name}={schemas.attribute_value(a)!r}" for name, a in node.attributes.items() if _is_plain(a)]
    recomputed = {(member.domain, member.op_type) for member in (node, *found.inner) if rule.kind == GRADIENT}
    _cut_out(engine, names, results, rule, recomputed - schemas.versions().keys())
    return Trace(program, names, ", ".join(settings))


def _is_plain(attribute: ir.Attr) -> bool:
    return isinstance(schemas.attribute_value(attribute), int | float | str | list)


def _gradients_for(rule: Rule, site: Site, x: ir.Value) -> list[ir.Value | None]:
    program, count = site.engine.program, len(site.node.outputs) if rule.carried[-1].rest else len(rule.carried)
    kinds = [program.fact(y) for y in site.node.outputs[:count]]
    kinds = [kind._replace(shape=program.fact(x).shape) if kind.shape is None else kind for kind in kinds]
    return [site.engine.op.add_input("gradient", kind) if kind.is_float else None for kind in kinds]


def _identifier(wanted: str, names: Mapping[Any, str]) -> str:
    name = snake_case(wanted).strip("_") or "x"
    name = f"x_{name}" if name[0].isdigit() else name + "_" * keyword.iskeyword(name)
    return next(n for n in (name, *(f"{name}{i}" for i in range(2, len(names) + 3))) if n not in names.values())


def _parameters(
    engine: GradientEngine, root: ir.Node, found: Found, gradients: Sequence[ir.Value | None]
) -> dict[ir.Value, str]:
    """The tensors at which the pattern ends, in its order, and then the gradients. Constants stay inside."""
    bound = {
        value: name
        for name, given in found.bindings.items()
        for value in (given if isinstance(given, list) else [given])
        if isinstance(value, ir.Value)
    }
    names: dict[ir.Value, str] = {}

    def visit(node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and (producer := value.producer()) in found.inner:
                visit(producer)
            elif value is not None and value not in names and (value.is_initializer() or stored_tensor(value) is None):
                formal = engine.program.signature(node).formal(index)
                names[value] = _identifier(bound.get(value) or (formal.name if formal else "x"), names)

    visit(root)
    for gradient in filter(None, gradients):
        names[gradient] = _identifier(bound.get(gradient, "g"), names)
    return names


def _cut_out(
    engine: GradientEngine,
    names: dict[ir.Value, str],
    results: list[ir.Value],
    rule: Rule,
    custom: set[schemas.OperatorId],
) -> None:
    """Make the engine's graph the function from `names` to `results`. Only markers and `custom` are decomposed."""
    op, program, graph = engine.op, engine.program, engine.program.graph
    graph.outputs.clear()
    graph.inputs.clear()
    program.pinned.clear()
    program.updates.clear()
    program.exposed.clear()
    for value in names:
        parameter = op.add_input("parameter", program.fact(value))
        program.move(value, parameter, take_over=False)
    results = [program.current(value) for value in results]
    results = [op.copy(v) if v.producer() is None or v in results[:i] else v for i, v in enumerate(results)]
    for value in results:
        interface.declare(program, value)
    graph.outputs.extend(results)
    engine.library = engine.library.only(
        lambda other: all(key[0] == schemas.MARKER_DOMAIN or key in custom for key in other.operators)
    )
    ordering.settle(program, graph)
    for policy in (PREPARE, DECOMPOSE) if custom else (DECOMPOSE,):
        worklist.run(engine, engine.under(policy))
    CLOSING.run(Job(engine, Options(no_grad=True), list(graph.inputs), list(graph.outputs)))
    if program.opset > _NEWEST_SCRIPTED:  # stock runtimes lag behind ONNX too
        opsets.lower(program, _NEWEST_SCRIPTED)
    taken = dict(zip(graph.inputs, names.values()))
    for value in graph.outputs:
        taken[value] = _identifier("gradient" if rule.kind == GRADIENT else "result", taken)
    for serial, value in enumerate(v for v in all_values(graph) if v not in taken):
        value.name = f"t{serial + 1}" + "_" * (f"t{serial + 1}" in names.values())
    for value, name in taken.items():
        value.name = name
