"""Holds a rule file against the ONNX schemas and its own names, before any of it runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rewriter.base.diagnostics import RuleError, Span, counted, suggestion
from rewriter.ir import schemas
from rewriter.ir.schemas import OperatorId, Signature
from rewriter.lang import builtins, samples, tree
from rewriter.lang.expressions import QUESTIONS, Resolver, builtin_signature
from rewriter.lang.matching import ANY_OPERATOR, has_focus
from rewriter.lang.rules import GRADIENT, ROLE, Rule

Scope = frozenset[str]


@dataclass(frozen=True)
class Checker:
    resolve: Resolver
    definition_names: Callable[[], Iterable[str]]
    declared: Mapping[OperatorId, Signature]
    in_example: bool = False

    # ---- Items

    def rule(self, rule: Rule) -> None:
        syntax = rule.syntax
        scope = self.pattern(rule.pattern)
        marks = [part for part in tree.walk(rule.pattern) if isinstance(part, tree.Capture) and part.focus]
        if rule.kind in (GRADIENT, ROLE) and not marks:
            raise RuleError(rule.pattern.span, "no input is marked", "put '@' before the input that this rule is for")
        if extra := marks[1 if rule.kind in (GRADIENT, ROLE) else 0 :]:
            hint = "write one rule for each input" if len(marks) > 1 else "it belongs inside Grad(...)"
            raise RuleError(extra[0].span, "this '@' is one too many", hint)
        for gradient in rule.gradients:
            if gradient.name in scope:
                raise RuleError(gradient.span, f"{gradient.name} is already a name in this pattern")
        named = frozenset(gradient.name for gradient in rule.gradients) - {"_"}
        if syntax.guard is not None:
            self.expression(syntax.guard, scope if rule.cut else scope | named)
        if rule.cut and rule.kind == GRADIENT and rule.deep:
            raise RuleError(marks[0].span, "a rule that gives `stop` or 0 marks an input of its outermost operator")
        if not (rule.cut and rule.kind == GRADIENT):
            self.expression(syntax.body, scope | named)

    def definition(self, definition: tree.Definition) -> None:
        scope: Scope = frozenset()
        for parameter in definition.parameters:
            if parameter.name in scope and parameter.name != "_":
                raise RuleError(parameter.span, f"{parameter.name} is a parameter twice")
            if parameter.value is not None:
                self.expression(parameter.value, scope)
            scope |= {parameter.name}
        dataclasses.replace(self, in_example=True).expression(definition.body, scope)  # an example may call it

    def operator(self, operator: tree.Operator) -> None:
        scope = frozenset([*(part.name for part in operator.inputs), *(part.name for part in operator.attributes)])
        if len(scope - {"_"}) < sum(p.name != "_" for p in operator.inputs) + len(operator.attributes):
            raise RuleError(operator.span, "two inputs or attributes of this operator have one name")
        for output in operator.outputs:
            if output.value is not None:
                self.expression(output.value, scope)

    def example(self, example: tree.Example) -> None:
        for expr in (example.body, *(setting.value for setting in example.settings if setting.value)):
            Checker(self.resolve, self.definition_names, self.declared, True).expression(expr, frozenset())

    # ---- Operators

    def signatures(self, name: str, span: Span) -> list[Signature]:
        """Every version of an operator; none for one that nothing describes."""
        operator = schemas.operator_id(name)
        if name in (GRADIENT, ROLE):
            raise RuleError(span, f"{name} can only start a rule", "inside a replacement, differentiate with pullback")
        found = schemas.history(operator) or ([self.declared[operator]] if operator in self.declared else [])
        if not found and name != ANY_OPERATOR and operator[0] in {domain for domain, _ in schemas.versions()}:
            known = [schemas.operator_text(*key) for key in (*schemas.versions(), *self.declared)]
            hint = suggestion(name, [*known, GRADIENT, ROLE, *schemas.MARKERS])
            raise RuleError(
                span, f"unknown operator {name}", hint or f"an operator of your own is written domain::{name}"
            )
        return found

    def operands(self, name: str, span: Span, count: int, named: Sequence[tuple[str, Span]], exact: bool) -> None:
        """`count` inputs stand by position; unless `exact`, there may be more."""
        if not (versions := self.signatures(name, span)):
            return
        takes = f"{name} takes ({', '.join(formal.name for formal in versions[-1].inputs)})"
        if count and all(version.formal(count - 1) is None for version in versions):
            raise RuleError(span, f"{name} cannot have {counted(count, 'input')}", takes)
        seen: set[str] = set()
        for key, place in named:
            if not any(key in version.attributes or version.position(key) is not None for version in versions):
                known = [*versions[-1].attributes, *versions[-1].positions]
                raise RuleError(
                    place,
                    f"{name} has no attribute or input {key}",
                    suggestion(key, known) or f"it has {', '.join(known)}",
                )
            if key in seen or ((position := versions[-1].position(key)) is not None and position < count):
                raise RuleError(place, f"{key} is given twice")
            seen.add(key)
        recent = [v for v in versions if v.schema is None or v.schema.since_version > 6] or versions
        fewest = min(sum(not formal.optional for formal in version.inputs) for version in recent)
        if exact and count + sum(any(v.position(key) is not None for v in recent) for key in seen) < fewest:
            raise RuleError(span, f"{name} needs {counted(fewest, 'input')}", takes)

    # ---- Patterns

    def pattern(self, pattern: tree.Pattern) -> Scope:
        if not isinstance(pattern, tree.NodePattern):
            return frozenset([pattern.name] if isinstance(pattern, tree.Capture) else []) - {"_"}
        rests = [i for i, part in enumerate(pattern.inputs) if isinstance(part, tree.Capture) and part.rest]
        if len(rests) > 1 and not (len(rests) == 2 and any(map(has_focus, pattern.inputs[rests[0] : rests[1]]))):
            raise RuleError(pattern.inputs[rests[-1]].span, "two '*' lists need the '@' input between them")
        certain = [
            part for part in pattern.inputs if not (isinstance(part, tree.Capture) and (part.rest or part.optional))
        ]
        for operator in pattern.operators:
            exact = not rests and not pattern.others and len(certain) == len(pattern.inputs)
            self.operands(operator.text, operator.span, len(certain), [(n.name, n.span) for n in pattern.named], exact)
        names = {name.text for name in pattern.outputs} | {pattern.others.name or "_" if pattern.others else "_"}
        parts = (*pattern.inputs, *(named.pattern for named in pattern.named))
        return frozenset(names).union(*map(self.pattern, parts)) - {"_"}

    # ---- Expressions

    def expression(self, expr: tree.Syntax, scope: Scope) -> None:
        match expr:
            case tree.Stop():
                raise RuleError(
                    expr.span, "`stop` can only be the whole replacement of a Grad rule", "put a condition after `when`"
                )
            case tree.Variable(name=name) if (
                name not in scope and name not in builtins.CONSTANTS and not self.resolve(name)
            ):
                hint = suggestion(name, [*sorted(scope), *builtins.CONSTANTS]) or (
                    f"in reach: {', '.join(sorted(scope))}" if scope else ""
                )
                hint += "; a pattern names a node's output like this: y: Tanh(@x)" * (name == "y" and "reach" in hint)
                raise RuleError(expr.span, f"unknown name {name}", hint)
            case tree.Call() if expr.name not in scope:
                self.call(expr)
            case tree.Emit(operator=name, arguments=arguments):
                if name == ANY_OPERATOR:
                    raise RuleError(expr.span, f"{ANY_OPERATOR} can only stand in a pattern")
                named = [(a.name, a.span) for a in arguments if a.name not in (None, "outputs") and a.name]
                count = sum(a.name is None and not a.spread for a in arguments)
                self.operands(name, expr.span, count, named, not any(a.spread for a in arguments))
            case tree.Items(items=items):
                for item in items:
                    if item.name or item.spread == "...":
                        raise RuleError(item.span, "a list has no named entries")
            case tree.Function():
                scope |= {name.text for name in expr.parameters}
            case tree.Arm():
                if has_focus(expr.pattern):
                    raise RuleError(expr.span, "'@' has no meaning in a match")
                scope |= self.pattern(expr.pattern)
            case tree.Block() | tree.Comprehension():
                return self.sequence(expr, scope)
        for child in tree.children(expr):
            self.expression(child, scope)

    def sequence(self, expr: tree.Block | tree.Comprehension, scope: Scope) -> None:
        """Each step may bind names for those after it."""
        steps = (
            (*expr.statements, expr.result) if isinstance(expr, tree.Block) else (*expr.loops, expr.guard, expr.item)
        )
        for step in steps:
            if step is not None:
                self.expression(step, scope)
            if isinstance(step, tree.Let | tree.Loop):
                scope |= {name.text for name in step.names} - {"_"}

    def call(self, call: tree.Call) -> None:
        functions = {**builtins.FUNCTIONS, **(samples.FUNCTIONS if self.in_example else {})}
        count = sum(argument.name is None for argument in call.arguments)
        named = [argument.name for argument in call.arguments if argument.name]
        if (definition := self.resolve(call.name)) is not None:
            parameters = [(p.name, p.value is None) for p in definition.syntax.parameters]
        elif call.name in QUESTIONS:
            if len(call.arguments) != 1 or named or call.arguments[0].spread:
                raise RuleError(call.span, f"{call.name} takes one argument")
            return
        elif call.name in functions:
            formal = list(builtin_signature(call.name).parameters.values())[1:]
            if any(p.kind is p.VAR_POSITIONAL for p in formal):
                return
            parameters = [(p.name, p.default is p.empty) for p in formal]
        elif call.name in samples.FUNCTIONS:
            raise RuleError(call.span, f"{call.name} makes an input of an example, and can stand only there")
        else:
            operators = [name for domain, name in schemas.versions() if not domain]
            hint = suggestion(call.name, [*functions, *QUESTIONS, *self.definition_names(), *operators])
            raise RuleError(call.span, f"unknown function {call.name}", hint)
        rest = dict(parameters[count:])
        wrong = count > len(parameters) or set(named) - set(rest) or any(rest[key] for key in set(rest) - set(named))
        if wrong and not any(argument.spread for argument in call.arguments):
            takes = f"it takes ({', '.join(name for name, _ in parameters)})"
            raise RuleError(call.span, f"these are not the arguments of {call.name}", takes)
