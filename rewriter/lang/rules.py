"""A compiled rule: its kind, the node pattern that it starts from, and its guard and replacement as functions."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from rewriter.base.diagnostics import RuleError
from rewriter.ir import schemas
from rewriter.lang import tree
from rewriter.lang.context import Code
from rewriter.lang.expressions import Resolver, compile_expression
from rewriter.lang.matching import ANY_OPERATOR, has_focus

GRADIENT, ROLE = "Grad", "Role"
"""The kinds of rule that ask about one input of a node. A forward rule's kind is its phase."""


@dataclass(frozen=True, eq=False)
class Rule:
    syntax: tree.Rule
    bundled: bool
    resolve: Resolver
    kind: str
    pattern: tree.NodePattern
    gradients: tuple[tree.Capture, ...] = ()

    @property
    def name(self) -> str:
        return self.syntax.name

    @functools.cached_property
    def operators(self) -> frozenset[schemas.OperatorId]:
        return frozenset(schemas.operator_id(name.text) for name in self.pattern.operators)

    @functools.cached_property
    def cut(self) -> str | None:
        """ "stop" or "zero" for a gradient rule through which nothing flows."""
        body = self.syntax.body
        if self.kind == GRADIENT and isinstance(body, tree.Literal) and body.value == 0:
            return "zero"
        return "stop" if isinstance(body, tree.Stop) else None

    @functools.cached_property
    def deep(self) -> bool:
        """Whether the focus lies under an inner node of the pattern."""
        parts = (*self.pattern.inputs, *(named.pattern for named in self.pattern.named))
        return any(isinstance(part, tree.NodePattern) and has_focus(part) for part in parts)

    @functools.cached_property
    def _fixed_edge(self) -> int | None:
        for index, part in enumerate(self.pattern.inputs):
            if isinstance(part, tree.Capture) and part.rest:
                break
            if has_focus(part):
                return index
        return None

    def asks_for(self, option: str) -> bool:
        """Whether its guard reads this flag of `apply`."""
        parts = tree.walk(self.syntax.guard) if self.syntax.guard else ()
        calls = (part for part in parts if isinstance(part, tree.Call) and part.name == "option")
        return any(
            isinstance(part, tree.Literal) and part.value == option for call in calls for part in tree.walk(call)
        )

    def may_serve(self, edge: int) -> bool:
        """A quick test, before matching, of whether the focus can be at or under this input."""
        return self._fixed_edge in (None, edge)

    @functools.cached_property
    def guard(self) -> Code | None:
        return None if self.syntax.guard is None else compile_expression(self.syntax.guard, self.resolve)

    @functools.cached_property
    def replacement(self) -> Code:
        outputs = 1 if self.kind in (GRADIENT, ROLE) else max(1, len(self.pattern.outputs))
        return compile_expression(self.syntax.body, self.resolve, outputs)


def compile_rule(syntax: tree.Rule, bundled: bool, resolve: Resolver) -> Rule:
    head = syntax.pattern
    if not isinstance(head, tree.NodePattern):
        raise RuleError(head.span, "a rule starts with an operator", "for example: Grad(Relu(@x), g) or Log(Exp(x))")
    kind = head.operators[0].text
    if kind not in (GRADIENT, ROLE):
        return Rule(syntax, bundled, resolve, syntax.phase, head)
    usage = "write Grad(Operator(@x), g)" if kind == GRADIENT else "write Role(Operator(@x))"
    if len(head.operators) > 1 or head.named or head.others or head.outputs or not head.inputs:
        raise RuleError(
            head.span, f"{kind} takes a pattern{' and gradients' * (kind == GRADIENT)}, nothing else", usage
        )
    subject, *rest = head.inputs
    gradients = tuple(part for part in rest if isinstance(part, tree.Capture) and not part.focus)
    if len(gradients) != len(rest) or bool(rest) != (kind == GRADIENT) or any(g.rest for g in gradients[:-1]):
        wanted = "a name for each output's gradient" if kind == GRADIENT else "nothing"
        raise RuleError(head.span, f"after its pattern, {kind} takes {wanted}", usage)
    if isinstance(subject, tree.Capture) and subject.focus:
        if not isinstance(syntax.body, tree.Stop):
            raise RuleError(subject.span, "a rule for a tensor, whatever reads it, can only be `stop`", usage)
        rest_of_them = tree.Capture(subject.span, "_", rest=True)
        operator, others = tree.Name(subject.span, ANY_OPERATOR), tree.Others(subject.span, None)
        subject = tree.NodePattern(subject.span, (operator,), (rest_of_them, subject, rest_of_them), (), others)
    if not isinstance(subject, tree.NodePattern):
        raise RuleError(subject.span, "expected an operator with '@' before one input", usage)
    return Rule(syntax, bundled, resolve, kind, subject, gradients)
