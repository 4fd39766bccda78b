"""Traces a rule's replacement into a model of its own. A rule decides on shapes, so a trace is for one node."""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rewriter.autodiff import tangents
from rewriter.autodiff.activity import focus
from rewriter.autodiff.blockers import snake_case
from rewriter.compiler.library import Library
from rewriter.compiler.matching import ANY_OPERATOR, Found, Mismatch
from rewriter.compiler.rules import GRADIENT, Rule
from rewriter.diagnostics import Fault, RewriterError
from rewriter.engine import selection, worklist
from rewriter.engine.state import Engine
from rewriter.graph import ordering, saving, schemas
from rewriter.graph.facts import Fact
from rewriter.graph.program import all_nodes, all_values
from rewriter.pipeline import interface, weights
from rewriter.pipeline.finishing import finish
from rewriter.pipeline.job import Job, new_engine
from rewriter.pipeline.options import Options
from rewriter.syntax import tree
from rewriter.verify import meaning


@dataclass(frozen=True)
class Site:
    """A node that a rule is to be traced at, in a graph that the trace uses up."""

    engine: Engine
    node: ir.Node
    edge: int | None = None
    gradients: Sequence[ir.Value | None] | None = None


@dataclass(frozen=True)
class Trace:
    model: onnx.ModelProto
    names: dict[ir.Value, str]
    """The model's input for each tensor of the site."""
    settings: str
    """The attributes that are fixed in it."""


def attempt(rule: Rule, site: Site) -> tuple[int | None, Found] | Mismatch:
    edges = [site.edge] if site.edge is not None or rule.kind != GRADIENT else range(len(site.node.inputs))
    tried = [(edge, selection.attempt(site.engine, rule, site.node, edge, site.gradients)) for edge in edges]
    fitting = [(edge, found) for edge, found in tried if isinstance(found, Found)]
    failures = [failure for _, failure in tried if isinstance(failure, Mismatch)]
    absent = Mismatch(rule.pattern.span, "it has no inputs")
    return fitting[0] if fitting else min(failures, key=lambda failure: "'@'" in failure.reason, default=absent)


def trace(rule: Rule, site: Site) -> Trace:
    engine, node = site.engine, site.node
    op, program = engine.op, engine.program
    if isinstance(first := attempt(rule, site), Mismatch):
        raise RewriterError(f"rule {rule.name} does not fit these arguments: {first.reason}")
    edge, found = first
    gradients = site.gradients
    if rule.kind == GRADIENT and gradients is None:
        gradients = _gradients_for(rule, site, focus(selection.Match(rule, node, found)))
        if isinstance(again := selection.attempt(engine, rule, node, edge, gradients), Mismatch):
            raise RewriterError(f"rule {rule.name} does not fit: {again.reason}")
        found = again
    names = _parameters(engine, node, found, gradients or ())

    float_type = next((program.fact(v).dtype for v in names if program.fact(v).is_float), None)
    try:
        with op.inside(label=rule.name, share=True, float_type=float_type):
            found.bind_outputs(op)
            result: Any = 0 if rule.cut else selection.evaluate(engine, rule, node, rule.replacement, found.bindings)
            if rule.kind == GRADIENT:
                x = focus(selection.Match(rule, node, found))
                result = tangents.conform(op, result, x, trusted=True) or tangents.zeros_like(op, x)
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
    return Trace(_cut_out(engine, names, results, rule), names, ", ".join(settings))


def _is_plain(attribute: ir.Attr) -> bool:
    return isinstance(schemas.attribute_value(attribute), int | float | str | list)


def _gradients_for(rule: Rule, site: Site, x: ir.Value) -> list[ir.Value | None]:
    program, count = site.engine.program, len(site.node.outputs) if rule.gradients[-1].rest else len(rule.gradients)
    kinds = [program.fact(y) for y in site.node.outputs[:count]]
    kinds = [kind._replace(shape=program.fact(x).shape) if kind.shape is None else kind for kind in kinds]
    return [site.engine.op.add_input("gradient", kind) if kind.is_float else None for kind in kinds]


def _identifier(wanted: str, names: Mapping[Any, str]) -> str:
    name = snake_case(wanted).strip("_") or "x"
    name = f"x_{name}" if name[0].isdigit() else name + "_" * keyword.iskeyword(name)
    return next(n for n in (name, *(f"{name}{i}" for i in range(2, len(names) + 3))) if n not in names.values())


def _parameters(
    engine: Engine, root: ir.Node, found: Found, gradients: Sequence[ir.Value | None]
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
            elif (
                value is not None
                and value not in names
                and (value.is_initializer() or weights.stored_tensor(value) is None)
            ):
                formal = engine.program.signature(node).formal(index)
                names[value] = _identifier(bound.get(value) or (formal.name if formal else "x"), names)

    visit(root)
    for gradient in filter(None, gradients):
        names[gradient] = _identifier(bound.get(gradient, "g"), names)
    return names


def _cut_out(engine: Engine, names: dict[ir.Value, str], results: list[ir.Value], rule: Rule) -> onnx.ModelProto:
    """Make the engine's graph the function from `names` to `results`. Only markers are rewritten further."""
    op, program, graph = engine.op, engine.program, engine.program.graph
    graph.outputs.clear()
    graph.inputs.clear()
    program.pinned.clear()
    program.updates.clear()
    for value in names:
        parameter = op.add_input("parameter", program.fact(value))
        program.move(value, parameter, take_over=False)
    results = [program.current(value) for value in results]
    results = [op.copy(v) if v.producer() is None or v in results[:i] else v for i, v in enumerate(results)]
    for value in results:
        interface.declare(program, value)
    graph.outputs.extend(results)
    library = engine.library
    engine.library = meaning.view(
        library, lambda kind, key: library.candidates(kind, key) if key[0] == schemas.MARKER_DOMAIN else []
    )
    ordering.settle(program, graph)
    worklist.run(engine, "gradient", worklist.inner_first(graph))
    model = finish(Job(engine, Options(no_grad=True), list(graph.inputs), list(graph.outputs)))
    taken = dict(zip(graph.inputs, names.values()))
    for value in graph.outputs:
        taken[value] = _identifier("gradient" if rule.kind == GRADIENT else "result", taken)
    for serial, value in enumerate(v for v in all_values(graph) if v not in taken):
        value.name = f"t{serial + 1}" + "_" * (f"t{serial + 1}" in names.values())
    for member in all_nodes(graph):
        member.name = None
    for value, name in taken.items():
        value.name = name
    return saving.to_proto(model)


class _Instance:
    """Builds the nodes of a pattern on arrays."""

    def __init__(self, engine: Engine, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.engine, self.arguments, self.named = engine, list(arguments), dict(named)
        self.bound: dict[str, Any] = {}
        self.feed: dict[ir.Value, np.ndarray] = {}

    def tensor(self, argument: Any) -> Any:
        """Float arrays are inputs. All else is a constant, which rules may read."""
        if not isinstance(argument, np.ndarray | np.generic):
            return argument
        if (array := np.asarray(argument)).dtype.kind not in "biuf":
            raise RewriterError(f"an array of {array.dtype} is no argument for a rule; give numbers")
        if array.dtype.kind != "f":
            return self.engine.op.constant(array)
        value = self.engine.op.add_input("x", Fact(ir.DataType.from_numpy(array.dtype), array.shape))
        self.feed[value] = array
        return value

    def node(self, pattern: tree.NodePattern, operator: str, outputs: int = 1, later: int | None = None) -> Any:
        """`later` is the number of arguments that the rest of the pattern needs; the root has None."""
        inputs: list[Any] = []
        for position, part in enumerate(pattern.inputs):
            kept = (later or 0) + len(required(pattern.inputs[position + 1 :], self.bound))
            if isinstance(part, tree.NodePattern):
                inputs.append(self.node(part, part.operators[0].text, 1, kept))
            elif isinstance(part, tree.OneOf):
                inputs.append(part.values[0])
            elif part.name in self.bound:
                inputs.append(self.bound[part.name])
            elif part.rest or part.optional:
                spare = max(0, len(self.arguments) - kept)
                inputs += [self._next() for _ in range(spare)] if part.rest else [self._next() if spare else None]
            else:
                inputs.append(self._next())
                self.bound.update({} if part.name == "_" else {part.name: inputs[-1]})
        settings = {n.name: n.pattern.values[0] for n in pattern.named if isinstance(n.pattern, tree.OneOf)}
        for name in list(self.named) if later is None else [n.name for n in pattern.named if n.name in self.named]:
            value = self.named.pop(name)
            settings[name] = list(value) if isinstance(value, tuple) else self.tensor(value)
        inputs += [self._next() for _ in range(len(self.arguments))] if later is None else []
        domain, name = schemas.operator_id("Identity" if operator == ANY_OPERATOR else operator)
        formals = self.engine.program.signature_of(domain, name, self.engine.program.opset).outputs
        count = max(outputs, sum(not formal.optional for formal in formals))
        made = self.engine.op.call_op(name, inputs, settings, domain=domain, outputs=count)
        return made[0] if isinstance(made, list) else made

    def _next(self) -> Any:
        return self.tensor(self.arguments.pop(0))


def required(parts: Sequence[tree.Pattern], bound: Any = ()) -> list[str]:
    """The names of the arguments that these parts of a pattern cannot do without."""
    names: list[str] = []
    for part in parts:
        if isinstance(part, tree.NodePattern):
            names += required(part.inputs, [*bound, *names])
        elif isinstance(part, tree.Capture) and not (part.rest or part.optional):
            names += [part.name] * (part.name == "_" or part.name not in (*bound, *names))
    return names


def site_on(
    rule: Rule, library: Library, operator: str, arguments: Sequence[Any], named: Mapping[str, Any], edge: int | None
) -> tuple[Site, dict[ir.Value, np.ndarray]]:
    """The pattern's nodes on these arguments, and the arrays to feed."""
    wanted = [*required(rule.pattern.inputs), *(gradient.name for gradient in rule.gradients)]
    if len(arguments) < len(wanted):
        raise RewriterError(f"rule {rule.name} takes ({', '.join(wanted)}), but is given {len(arguments)} of them")
    split = len(arguments) - len(rule.gradients)
    given = list(arguments[split:])
    if rule.gradients and rule.gradients[-1].rest and isinstance(given[-1], list | tuple):
        given[-1:] = given[-1]
    if not all(gradient is None or isinstance(gradient, np.ndarray | np.generic) for gradient in given):
        raise RewriterError(f"a gradient is a numpy array or None; rule {rule.name} takes ({', '.join(wanted)})")
    emitted = (part.operator for part in tree.walk(rule.syntax) if isinstance(part, tree.Emit))
    keys = map(schemas.operator_id, (operator, *emitted))
    opset = max(schemas.OLDEST_TARGET, *(schemas.versions().get(key, [0])[0] for key in keys))
    history = schemas.history(schemas.operator_id(operator))
    having = (
        s.schema.since_version for s in history if s.schema and all(n in s.attributes or s.position(n) for n in named)
    )
    graph = ir.Graph([], [], nodes=[], opset_imports={"": max(opset, next(having, 0))}, name=rule.name)
    engine = new_engine(ir.Model(graph, ir_version=10), library, Options())
    instance = _Instance(engine, arguments[:split], named)
    count = instance.named.pop("outputs", max(1, len(given)))
    try:
        node = instance.node(rule.pattern, operator, count).producer()
    except Fault as fault:
        raise RewriterError(f"rule {rule.name} cannot take these arguments: {fault}") from None
    for y, gradient in zip(node.outputs, given):
        shape = engine.program.fact(y).shape
        if (
            gradient is not None
            and shape is not None
            and all(type(n) is int for n in shape)
            and shape != gradient.shape
        ):
            raise RewriterError(f"a gradient has its output's shape, {list(shape)}, not {list(gradient.shape)}")
    return Site(engine, node, edge, [*map(instance.tensor, given)] if given else None), instance.feed
