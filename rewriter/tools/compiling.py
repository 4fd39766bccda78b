"""`rewriter compile`: rules as a Python module of onnxscript functions."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rewriter.base.diagnostics import RewriterError, RuleError
from rewriter.engine import selection
from rewriter.io import loading
from rewriter.ir import schemas
from rewriter.ir.facts import Fact
from rewriter.ir.program import all_nodes
from rewriter.lang.library import Library
from rewriter.lang.matching import Mismatch
from rewriter.lang.rules import Rule
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import opened
from rewriter.prove.checking import bundled_and_given
from rewriter.tools import functions, optionals, sites, specimens, tracing
from rewriter.tools.definitions import Definition, shorter_name
from rewriter.tools.optionals import Family
from rewriter.tools.printing import INDENT, Imports, Names, literal
from rewriter.tools.specimens import Specimen
from rewriter.tools.tracing import Site
from rewriter.transforms.state import GradientEngine

_MOST_SAMPLES = 6
_HEAD = '''"""Rules as onnxscript functions, written by `rewriter compile`.

Each takes the tensors of its pattern in order, then the gradients. Attributes and named inputs go by keyword.
"""'''


@dataclass(frozen=True)
class Function:
    name: str
    rule: Rule
    definition: Definition


@dataclass
class Module:
    imports: Imports = field(default_factory=Imports)
    functions: list[Function] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Each rule that has no function, with the reason."""
    not_in_model: list[str] = field(default_factory=list)
    """The rules that fit no node of the model."""

    def source(self) -> str:
        bodies = [function.definition.source(function.name) for function in self.functions]  # these add imports
        entries = [f"{INDENT}{literal(name)}: {literal(reason)}," for name, reason in self.left_out.items()]
        table = "\n".join(["WITHOUT_FUNCTION = {", *entries, "}"]) if entries else "WITHOUT_FUNCTION = {}"
        head = f"{_HEAD}\n\n{self.imports}\n\n# The rules that have no function, and why.\n{table}"
        return "\n\n\n".join([head, *bodies]) + "\n"


def compile_rules(paths: Sequence[str | os.PathLike[str]], model: loading.ModelLike | None = None) -> Module:
    """`paths` are files, folders or packs. A rule that must be specialised is so for each node of `model`."""
    bundled, given = bundled_and_given(paths)
    return module_of([rule for home in (*given, *bundled) for rule in home.rules.values()], Library(given), model)


def module_of(rules: Sequence[Rule], library: Library, model: loading.ModelLike | None = None) -> Module:
    module, names = Module(), Names()
    engine = None if model is None else opened(model, Options(no_grad=True), library).engine
    # A name that Python takes as it is goes to its own rule, before any other rule is renamed.
    own = {rule: names.new(rule.name) for rule in sorted(rules, key=lambda r: Names().new(r.name) != r.name)}
    for rule in rules:
        reasons: list[str] = list(filter(None, [functions.why_no_function(rule)]))
        definitions = [] if reasons else _definitions(rule, library, engine, module, reasons)
        for serial, definition in enumerate(definitions):
            module.functions.append(Function(name := names.new(own[rule]) if serial else own[rule], rule, definition))
            for without in definition.shorter():
                shorter = Definition(definition.family, module.imports, without)
                module.functions.append(Function(names.new(shorter_name(name, without)), rule, shorter))
        if not definitions:
            key = own[rule] if rule.name in module.left_out else rule.name
            module.left_out[key] = next(iter(reasons), functions.NO_SAMPLE)
    return module


@contextlib.contextmanager
def _noting(reasons: list[str]) -> Iterator[None]:
    try:
        yield
    except RewriterError as error:
        reasons.append(error.message if isinstance(error, RuleError) else str(error))


def _from_sample(rule: Rule, library: Library, reasons: list[str]) -> tuple[Specimen, Family] | None:
    for site in itertools.islice(samples(rule, library), _MOST_SAMPLES):
        with _noting(reasons):
            if not isinstance(fit := tracing.attempt(rule, site), Mismatch):
                specimen = specimens.take(rule, site, *fit)
                return specimen, optionals.family(specimen, plain=True)
    return None


def _definitions(
    rule: Rule, library: Library, engine: GradientEngine | None, module: Module, reasons: list[str]
) -> list[Definition]:
    """The first gets the rule's own name. That is the one for a sample, if it has no conditions or stands alone."""
    sample = _from_sample(rule, library, reasons)
    general = [Definition(sample[1], module.imports)] if sample else []
    if engine is None:
        return general
    if not any(schemas.is_marker(*operator) for operator in rule.operators):
        nodes = [*in_model(rule, engine, reasons)]
    elif sample is None or general[0].is_generic:
        return general
    else:
        nodes = [*_marked(sample[0], engine)]
    found = [definition for definition in general if not definition.conditions]
    for specimen in nodes:
        if not any(definition.family.serves(specimen) for definition in found):
            with _noting(reasons):
                found.append(Definition(optionals.family(specimen, plain=False), module.imports))
    module.not_in_model += [rule.name] * (not nodes)
    distinct: dict[str, Definition] = {}
    for definition in found or general:
        distinct.setdefault(definition.source("").replace(definition.fullest.printer.opset, ""), definition)
    return list(distinct.values())


def _marked(sample: Specimen, engine: GradientEngine) -> Iterator[Specimen]:
    """No model holds a marker. A loss would read its outputs, and the others its weights."""
    graph, first = engine.program.graph, sample.leaves[0].fact
    is_loss = sample.parts[-1].operator == schemas.operator_id("Loss")
    for value in graph.outputs if is_loss else graph.initializers.values():
        fact = specimens.portable(engine.program.fact(value))
        if first and fact.dtype and fact.is_float and fact.shape:
            new = Fact(first.dtype, fact.shape)
            leaves = (x._replace(fact=new) if x.fact and x.fact[:2] == first[:2] else x for x in sample.leaves)
            yield dataclasses.replace(sample, leaves=tuple(leaves)).retyped(fact.dtype)


def samples(rule: Rule, library: Library) -> Iterator[Site]:
    """`rule_function` takes the first of a pattern's operators, and so does this where it can."""
    first = rule.pattern.operators[0].text
    yield from itertools.islice(sites.sample_sites(rule, library, first), _MOST_SAMPLES // 2)
    yield from sites.sample_sites(rule, library)


def in_model(rule: Rule, engine: GradientEngine, reasons: list[str]) -> Iterator[Specimen]:
    """One for each node of the model that the rule fits, and for each float input of it."""
    for node in list(all_nodes(engine.program.graph)):
        if (node.domain, node.op_type) in rule.operators:
            with _noting(reasons):
                fits = selection.attempt_each(engine, rule, node)
                for edge, found in () if isinstance(fits, Mismatch) else fits.items():
                    if edge is None or engine.program.fact(selection.Match(rule, node, found).focus).is_float:
                        yield specimens.take(rule, Site(engine, node), edge, found)
