"""Keeps the optional tensors and settings of a pattern as parameters, whichever of them its node happened to have.

Nothing is guessed: each way to call the function is traced, and two ways count as one only if their traces are equal.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from rewriter.base.diagnostics import Fault
from rewriter.ir import literals, schemas
from rewriter.ir.facts import Fact
from rewriter.ir.program import all_nodes
from rewriter.lang import tree
from rewriter.lang.rules import Rule, reachable
from rewriter.tools import generalising, printing
from rewriter.tools.generalising import Formula, outline, tried
from rewriter.tools.specimens import Leaf, Setting, Specimen, Way

_MOST_SWITCHES = 3
"""Each doubles the function."""
_NUMBERS = (ir.AttributeType.INT, ir.AttributeType.FLOAT)
Formulas = Mapping[frozenset[str], Formula]


@dataclass(frozen=True)
class Family:
    switches: tuple[str, ...]
    """The tensors that may be absent and the settings that may be 0, where the formula depends on that."""
    formulas: Formulas
    """For each set of switches that are on."""
    handed_on: tuple[str, ...]
    """The tensors that may be absent under the same formula."""

    def serves(self, specimen: Specimen) -> bool:
        def like(mine: Specimen) -> Specimen:
            pairs = zip(mine.leaves, specimen.leaves)
            absent = {a.name for a, b in pairs if b.fact is None and a.name in self.handed_on}
            leaves = (leaf._replace(fact=None) if leaf.name in absent else leaf for leaf in mine.leaves)
            return dataclasses.replace(mine, leaves=tuple(leaves))

        return any(dataclasses.replace(f, specimen=like(f.specimen)).serves(specimen) for f in self.formulas.values())


def family(specimen: Specimen, plain: bool, refuted: Collection[str] = ()) -> Family:
    """`plain` is as for `generalising.widest`. The `refuted` settings get no default. Raises if no trace succeeds."""
    start = generalising.widest(_with_defaults(generalising.alone(specimen), refuted), plain)
    formulas: Formulas = {frozenset(): _handing_on(start)}
    switches: list[str] = []
    for name in _candidates(formulas[frozenset()].specimen):
        doubled = _doubled(formulas, name) if len(switches) < _MOST_SWITCHES else None
        if doubled and (_can_branch(doubled) or all(_is_handed_on(doubled, each) for each in (*switches, name))):
            formulas, switches = doubled, [*switches, name]
    if wrong := {name for formula in formulas.values() for name in _false_defaults(formula)}:
        return family(specimen, plain, {*refuted, *wrong})
    handed_on = [name for name in switches if _is_handed_on(formulas, name)]
    kept = {on - {*handed_on}: generalising.for_all_types(f) for on, f in formulas.items() if on >= {*handed_on}}
    return Family(tuple(name for name in switches if name not in handed_on), kept, tuple(handed_on))


def _with(specimen: Specimen, *parts: Leaf | Setting) -> Specimen:
    new: dict[str, Any] = {part.name: part for part in parts}
    leaves, settings = (tuple(new.get(old.name, old) for old in own) for own in (specimen.leaves, specimen.settings))
    return dataclasses.replace(specimen, leaves=leaves, settings=settings)


# ---- Settings that may be left out


def _with_defaults(formula: Formula, refuted: Collection[str]) -> Formula:
    for setting in formula.specimen.settings:
        if setting.is_optional and not setting.is_implied and setting.name not in refuted:
            fitting = (s for s in _fallbacks(formula.specimen.rule, setting) if _is_default(formula.specimen, s))
            if (found := next(fitting, None)) is not None:
                found = found if setting.value is None else found._replace(value=setting.value)
                formula = generalising.traced(_with(formula.specimen, found))
    return formula


def _is_default(specimen: Specimen, setting: Setting) -> bool:
    """A default is a value at which the rule emits what it emits without the setting."""
    given, absent = (tried(_with(specimen, setting._replace(value=v, is_open=False))) for v in (setting.default, None))
    return given is not None and absent is not None and outline(given) == outline(absent)


def _false_defaults(formula: Formula) -> Iterator[str]:
    """Those that held only at the sizes of the node, or on its side of a switch."""
    for setting in formula.specimen.settings:
        is_derived = setting.is_optional and not setting.is_implied and setting.default is not None
        if is_derived and not _is_default(formula.specimen, setting):
            yield setting.name


def _fallbacks(rule: Rule, setting: Setting) -> Iterator[Setting]:
    """With each constant that follows `??` in the rule, first where that follows the setting's own name; then 0."""
    named = (part for part in tree.walk(rule.pattern) if isinstance(part, tree.NamedPattern))
    captures = {getattr(part.pattern, "name", "_") for part in named if part.name == setting.attribute} - {"_"}
    parts = reachable(rule.syntax, rule.resolve) if captures else ()
    fallbacks = [part for part in parts if isinstance(part, tree.Binary) and part.sign == "??"]
    own = [part for part in fallbacks if getattr(part.left, "name", "") in {*captures, setting.attribute}]
    values = [value for part in own or fallbacks if (value := _constant(part.right)) is not None]
    for value in [*values, *[0] * (bool(captures) and _is_of_marker(rule) and not own)]:
        try:
            kind = None if setting.kind is ir.AttributeType.UNDEFINED else setting.kind
            attribute = literals.to_attribute(setting.attribute, value, kind)
        except Fault:
            continue
        is_flag = setting.is_flag or (isinstance(value, bool) and attribute.type is ir.AttributeType.INT)
        if kind is None and not is_flag and isinstance(value, int):  # `gamma ?? 2` may well be given 1.5
            yield setting._replace(kind=ir.AttributeType.FLOAT, value=float(value), default=float(value))
        value = schemas.attribute_value(attribute)
        yield setting._replace(kind=attribute.type, value=value, default=value, is_flag=is_flag)


def _constant(expr: tree.Expr) -> Any:
    if isinstance(expr, tree.Items):
        items = [None if item.spread else _constant(item.value) for item in expr.items]
        return None if None in items else items
    if isinstance(expr, tree.Unary) and expr.sign == "-":
        return -value if isinstance(value := _constant(expr.operand), int | float) else None
    return expr.value if isinstance(expr, tree.Literal) else None


def _is_of_marker(rule: Rule) -> bool:
    return any(schemas.is_marker(*operator) for operator in rule.operators)


def _handing_on(formula: Formula) -> Formula:
    """An attribute that the rule only hands on can be open and absent at once, which its value None says."""

    def opened(settings: list[Setting]) -> Formula | None:
        absent = [setting._replace(value=None, default=None, is_implied=False, is_open=False) for setting in settings]
        found = tried(_with(formula.specimen, *(setting._replace(is_open=True) for setting in absent)))
        other = found and tried(_with(formula.specimen, *absent))
        names = [setting.name for setting in settings]
        return found if found and other and outline(found, names) == outline(other) else None

    optional = (s for s in formula.specimen.settings if s.is_optional and generalising.can_open(s))
    candidates = [s for s in optional if s.default is None or s.is_implied]
    if candidates[1:] and (found := opened(candidates)):
        return found
    for setting in candidates:
        formula = opened([setting]) or formula
    return formula


# ---- Switches


def _candidates(specimen: Specimen) -> Iterator[str]:
    yield from (leaf.name for leaf in specimen.leaves if leaf.is_optional and leaf.way is Way.POSITION)
    if _is_of_marker(specimen.rule):
        fixed = (s for s in specimen.settings if not s.is_open and s.value is not None)
        yield from (setting.name for setting in fixed if setting.kind in _NUMBERS)


def _doubled(formulas: Formulas, name: str) -> Formulas | None:
    doubled = {}
    for on, formula in formulas.items():
        for side, specimens in zip((on, on | {name}), _sides(formula.specimen, name)):
            traces = (formula if specimen == formula.specimen else tried(specimen) for specimen in specimens)
            if (found := next(filter(None, traces), None)) is None or _interface(found) != _interface(formula):
                return None
            doubled[side] = found
    return doubled


def _sides(specimen: Specimen, name: str) -> tuple[list[Specimen], list[Specimen]]:
    """What to try for the switch when it is off, and when it is on."""
    for setting in (setting for setting in specimen.settings if setting.name == name):
        off, on = (setting._replace(value=type(setting.value)(number)) for number in (0, 1))
        on = on if setting.is_flag else on._replace(is_open=True, is_nonzero=True)
        return [_with(specimen, off)], [_with(specimen, on)]
    leaf = next(leaf for leaf in specimen.leaves if leaf.name == name)
    dtypes = filter(None, (specimen.float_type, ir.DataType.INT64))
    facts = [Fact(dtype, shape) for dtype in dtypes for shape in (None, (None,), ())]
    present = [specimen] if leaf.fact else [_with(specimen, leaf._replace(fact=fact)) for fact in facts]
    return [_with(specimen, leaf._replace(fact=None))], present


def _interface(formula: Formula) -> Any:
    """What the branches of one function must have in common."""
    graph, known = formula.trace.graph, {*formula.built.op.parameter_inputs().values()}
    own = {leaf.name for leaf in formula.specimen.leaves}
    added = [value.name for value in graph.inputs if value not in known and value.name not in own]
    return added, len(graph.outputs), printing.eager_opset(formula.trace.program), formula.specimen.float_type


def _can_branch(formulas: Formulas) -> bool:
    """Called eagerly, onnxscript does not find the body of a Loop or a Scan that stands inside an `if`."""
    nodes = (node for formula in formulas.values() for node in all_nodes(formula.trace.graph))
    return not any(printing.has_body(node) for node in nodes)


def _is_handed_on(formulas: Formulas, name: str) -> bool:
    def holds(present: Formula, absent: Formula) -> bool:
        facts = [leaf.fact for leaf in present.specimen.leaves if leaf.name == name]
        graph = present.trace.graph
        # Called eagerly, a body cannot read a None from outside.
        if any(use.node.graph is not graph for value in graph.inputs if value.name == name for use in value.uses()):
            return False
        return any(fact and fact.shape is None for fact in facts) and outline(present, [name]) == outline(absent)

    return all(holds(formulas[on], formulas[on - {name}]) for on in formulas if name in on)
