"""Chooses the rule for a node: the user's before the bundled ones, stops first, then by declared priority."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from rewriter.base.diagnostics import Fault, RuleError, Unknown
from rewriter.engine.state import Engine
from rewriter.ir.program import describe
from rewriter.ir.schemas import MARKER_DOMAIN
from rewriter.lang import values
from rewriter.lang.context import Bindings, Code
from rewriter.lang.matching import ANY_OPERATOR, Found, Mismatch, match_node
from rewriter.lang.rules import GRADIENT, ROLE, Rule

Gradients = Sequence[ir.Value | None]


class Match(NamedTuple):
    rule: Rule
    node: ir.Node
    found: Found


def evaluate(engine: Engine, rule: Rule, node: ir.Node, code: Code, bindings: Bindings) -> Any:
    """Run a rule's guard or replacement, with a budget of its own."""
    op = engine.op
    before = op.root, op.work, op.calls, op.transparent
    op.root, op.work, op.calls, op.transparent = node, 0, 0, _transparency(engine, rule)
    try:
        return code(op, bindings)
    except RecursionError:
        raise Fault("this rule is nested too deeply") from None
    finally:
        op.root, op.work, op.calls, op.transparent = before


def located(fault: Fault, rule: Rule, node: ir.Node) -> RuleError:
    """A fault as an error at the innermost place in the rule's own file."""
    span = next((s for s in fault.trail if s.source is rule.syntax.span.source), rule.syntax.span)
    return RuleError(span, str(fault), f"in rule {rule.name}, at node {describe(node)}")


def _transparency(engine: Engine, rule: Rule) -> Callable[[ir.Value], bool]:
    """A pattern may not swallow a tensor that is named by a flag; a bundled one, none that a user's rule is for."""
    program = engine.program

    def transparent(value: ir.Value) -> bool:
        if rule.kind == "finish":
            return True
        if value in program.stopped or value in program.variable:
            return False
        swallowed = (value.producer(), engine.op.root if rule.kind == "prepare" else None)
        return not (rule.bundled and any(node is not None and _is_claimed(engine, node) for node in swallowed))

    return transparent


def _is_claimed(engine: Engine, node: ir.Node) -> bool:
    if not engine.library.rules or node.domain == MARKER_DOMAIN:
        return False
    own = [rule for rule in candidates(engine, GRADIENT, node) if not rule.bundled]
    return any(isinstance(attempt(engine, rule, node, edge), Found) for rule in own for edge in range(len(node.inputs)))


def attempt(
    engine: Engine, rule: Rule, node: ir.Node, edge: int | None = None, gradients: Gradients | None = None
) -> Found | Mismatch:
    """Try one rule. Without `gradients`, a gradient rule is asked whether it would fit, whichever outputs are used."""
    op, found = engine.op, Found()
    before = op.root, op.transparent
    op.root, op.transparent = node, _transparency(engine, rule)
    try:
        failure = match_node(op, rule.pattern, node, found, edge)
    finally:
        op.root, op.transparent = before
    if failure is None and rule.gradients and not rule.cut:
        failure = _bind_gradients(rule, node, gradients, found)
    if failure is not None or rule.guard is None or rule.syntax.guard is None:
        return failure or found
    try:
        if values.truth(evaluate(engine, rule, node, rule.guard, found.bindings)):
            return found
    except Unknown as unknown:
        return Mismatch(rule.syntax.guard.span, f"its guard is not proved: {unknown}")
    except Fault as fault:
        raise located(fault, rule, node) from None
    return Mismatch(rule.syntax.guard.span, "its guard is false")


def attempt_each(
    engine: Engine, rule: Rule, node: ir.Node, gradients: Gradients | None = None
) -> dict[int | None, Found] | Mismatch:
    """Try a rule at each input, or once (at None) if it marks none. Gives the fits, or the most telling mismatch."""
    edges = range(len(node.inputs)) if rule.kind in (GRADIENT, ROLE) else [None]
    results = {edge: attempt(engine, rule, node, edge, gradients) for edge in edges}
    if fitting := {edge: found for edge, found in results.items() if isinstance(found, Found)}:
        return fitting
    telling = (failure for failure in results.values() if isinstance(failure, Mismatch) and not failure.elsewhere)
    return next(telling, Mismatch(rule.pattern.span, "the node has no input where the pattern has its '@'"))


def _bind_gradients(rule: Rule, node: ir.Node, gradients: Gradients | None, found: Found) -> Mismatch | None:
    given = list(node.outputs if gradients is None else gradients)
    for index, name in enumerate(rule.gradients):
        if name.rest:
            found.bindings[name.name] = given[index:]
            return None
        found.bindings[name.name] = gradient = given[index] if index < len(given) else None
        if gradient is None and not name.optional and gradients is not None:
            return Mismatch(name.span, f"no gradient arrives at output {index}; write {name.name}? to allow that")
    for index in range(len(rule.gradients), len(gradients or ())):
        if given[index] is not None:
            return Mismatch(
                rule.gradients[-1].span, f"a gradient arrives at output {index}, and it takes none for that"
            )
    return None


def matches(
    engine: Engine, rules: Sequence[Rule], node: ir.Node, edge: int | None = None, gradients: Gradients | None = None
) -> Iterator[Match]:
    for rule in rules:
        if (edge is None or rule.may_serve(edge)) and isinstance(
            found := attempt(engine, rule, node, edge, gradients), Found
        ):
            yield Match(rule, node, found)


def choose(
    engine: Engine, rules: Sequence[Rule], node: ir.Node, edge: int | None = None, gradients: Gradients | None = None
) -> Match | None:
    """The first of `rules` that fits. It is an error if another of the same standing fits too."""
    best = next(matches(engine, rules, node, edge, gradients), None)
    if best is None or best.rule.cut == "stop" or (best.rule.bundled and not engine.strict):
        return best
    rule, later = best.rule, rules[rules.index(best.rule) + 1 :]
    rivals = [r for r in later if r.bundled == rule.bundled and not engine.library.outranks(rule, r)]
    for rival in matches(engine, rivals, node, edge, gradients):
        message = f"the rules {rule.name} and {rival.rule.name} both fit node {describe(node)}"
        hint = f"say which wins: rule {rival.rule.name} over {rule.name}: ...   ({rule.name} is at {rule.syntax.span})"
        raise RuleError(rival.rule.syntax.span, message, hint)
    return best


def candidates(engine: Engine, kind: str, node: ir.Node) -> list[Rule]:
    """The user's gradient rules are for the model's nodes, not for the parts of our losses and formulas.

    Only one that stops a tensor, whatever reads it, or one for an operator that has no other, reaches those.
    """
    rules = engine.library.candidates(kind, (node.domain, node.op_type))
    if kind != GRADIENT or node in engine.program.native or not any(rule.bundled for rule in rules):
        return rules
    return [rule for rule in rules if rule.bundled or (rule.cut and ("", ANY_OPERATOR) in rule.operators)]


def role(engine: Engine, node: ir.Node, edge: int) -> str | None:
    """What a `Role` rule says that this input is for."""
    if (match := choose(engine, candidates(engine, ROLE, node), node, edge)) is None:
        return None
    try:
        found = evaluate(engine, match.rule, node, match.rule.replacement, match.found.bindings)
        if not isinstance(found, str):
            raise Fault('a Role rule gives a string, such as "weight"')
    except Fault as fault:
        raise located(fault, match.rule, node) from None
    engine.roles_used.add(match.rule)
    return found


def roles(engine: Engine, value: ir.Value) -> list[tuple[ir.Node, str | None]]:
    """The role of a tensor at each node that reads it, seen through the nodes that give only a "view" of it."""
    found, pending = [], [value]
    while pending:
        for node, edge in pending.pop().uses():
            if (kind := role(engine, node, edge)) == "view":
                pending += node.outputs
            else:
                found.append((node, kind))
    return found
