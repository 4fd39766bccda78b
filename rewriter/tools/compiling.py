"""`rewriter compile`: rules as a Python module of onnxscript functions."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rewriter.base.diagnostics import RewriterError, RuleError
from rewriter.engine import selection
from rewriter.io import loading
from rewriter.ir.program import all_nodes
from rewriter.lang.library import Library
from rewriter.lang.matching import Mismatch
from rewriter.lang.rules import Rule
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import opened
from rewriter.prove.checking import bundled_and_given
from rewriter.tools import functions, generalising, sites, specimens, tracing
from rewriter.tools.generalising import Formula
from rewriter.tools.printing import INDENT, Imports, Names, literal
from rewriter.tools.scripts import Script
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
    script: Script
    from_model: bool


@dataclass
class Module:
    imports: Imports = field(default_factory=Imports)
    functions: list[Function] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Each rule that has no function, with the reason."""

    def source(self) -> str:
        entries = [f"{INDENT}{literal(name)}: {literal(reason)}," for name, reason in self.left_out.items()]
        table = "\n".join(["WITHOUT_FUNCTION = {", *entries, "}"]) if entries else "WITHOUT_FUNCTION = {}"
        head = f"{_HEAD}\n\n{self.imports}\n\n# The rules that have no function, and why.\n{table}"
        return "\n\n\n".join([head, *(function.script.source(function.name) for function in self.functions)]) + "\n"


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
        scripts = [] if reasons else _scripts(rule, library, engine, module.imports, reasons)
        for serial, (script, from_model) in enumerate(scripts):
            module.functions.append(Function(names.new(own[rule]) if serial else own[rule], rule, script, from_model))
        if not scripts:
            key = own[rule] if rule.name in module.left_out else rule.name
            module.left_out[key] = next(iter(reasons), functions.NO_SAMPLE)
    return module


@contextlib.contextmanager
def _noting(reasons: list[str]) -> Iterator[None]:
    try:
        yield
    except RewriterError as error:
        reasons.append(error.message if isinstance(error, RuleError) else str(error))


def _scripts(
    rule: Rule, library: Library, engine: GradientEngine | None, imports: Imports, reasons: list[str]
) -> list[tuple[Script, bool]]:
    """The first gets the rule's own name. That is the one for a sample, if it has no conditions or stands alone."""
    found: list[tuple[Script, bool]] = []
    for site in itertools.islice(samples(rule, library), _MOST_SAMPLES):
        with _noting(reasons):
            if not isinstance(fit := tracing.attempt(rule, site), Mismatch):
                found.append(
                    (Script(generalising.widest(specimens.take(rule, site, *fit), plain=True), imports), False)
                )
                break
    formulas: list[Formula] = []
    for specimen in () if engine is None else in_model(rule, engine, reasons):
        if not any(formula.serves(specimen) for formula in formulas):
            with _noting(reasons):
                formulas.append(generalising.widest(specimen, plain=False))
                found.append((Script(formulas[-1], imports), True))
    if found[1:] and found[0][0].conditions and not found[0][1]:
        del found[0]
    distinct: dict[str, tuple[Script, bool]] = {}
    for script, from_model in found:
        distinct.setdefault(script.source(""), (script, from_model))
    return list(distinct.values())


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
