"""The rules of one run: the user's files, checked at once, on top of the bundled ones, compiled when needed."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rewriter.base.diagnostics import RuleError, Source, suggestion
from rewriter.ir import schemas
from rewriter.ir.schemas import OperatorId, Signature
from rewriter.lang import bundle, tree
from rewriter.lang.checks import Checker
from rewriter.lang.expressions import Definition
from rewriter.lang.matching import ANY_OPERATOR
from rewriter.lang.parser import parse
from rewriter.lang.rules import Rule, compile_rule


@functools.cache
def bundled_definition(name: str) -> Definition | None:
    entry = bundle.index().definitions.get(name)
    return Definition(entry.item, bundled_definition) if entry and isinstance(entry.item, tree.Definition) else None


@functools.cache
def bundled_rule(name: str) -> Rule:
    syntax = bundle.index().rules[name].item
    assert isinstance(syntax, tree.Rule)
    return compile_rule(syntax, True, bundled_definition)


def _is_public(name: str) -> bool:
    """Users can call the prelude's definitions alone, so that all others are free to change."""
    entry = bundle.index().definitions.get(name)
    return entry is not None and entry.source.path == bundle.PRELUDE


class Declarations(Mapping[OperatorId, Signature]):
    """The operators that rule files declare, the user's first."""

    def __init__(self) -> None:
        self.own: dict[OperatorId, tree.Operator] = {}
        self._signatures: dict[OperatorId, Signature] = {}

    def syntax(self, key: OperatorId) -> tree.Operator:
        found = self.own.get(key) or bundle.index().operators[key].item
        assert isinstance(found, tree.Operator)
        return found

    def __getitem__(self, key: OperatorId) -> Signature:
        if key not in self._signatures:
            syntax = self.syntax(key)
            self._signatures[key] = Signature(
                tuple(schemas.Formal(part.name, part.optional, part.rest) for part in syntax.inputs),
                tuple(schemas.Formal(part.name, index > 0) for index, part in enumerate(syntax.outputs)),
                {
                    part.name: schemas.Attribute(None, part.value and _constant(part.value))
                    for part in syntax.attributes
                },
            )
        return self._signatures[key]

    def __iter__(self) -> Iterator[OperatorId]:
        return iter({**bundle.index().operators, **self.own})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _constant(expr: tree.Expr) -> Any:
    match expr:
        case tree.Literal(value=value):
            return value
        case tree.Unary(sign="-", operand=tree.Literal(value=int() | float() as value)):
            return -value
        case tree.Items(items=items):
            return [_constant(item.value) for item in items]
    raise RuleError(expr.span, "an attribute's default is a number, a string or a list of them")


class Library:
    """Without `bundled`, no bundled rule of `prepare` or `finish` applies."""

    def __init__(self, sources: Iterable[Source] = (), bundled: bool = True) -> None:
        self.bundled = bundled
        self.rules: dict[str, Rule] = {}
        self.definitions: dict[str, Definition] = {}
        self.examples: list[tree.Example] = []
        self.declarations = Declarations()
        self._candidates: dict[tuple[str, OperatorId], list[Rule]] = {}
        items = [item for source in sources for item in parse(source)]
        for item in items:
            self._add(item)
        checker = Checker(self.resolve, self._definition_names, self.declarations)
        for item in items:
            check_item(checker, self.rules[item.name] if isinstance(item, tree.Rule) else item)
        for rule in self.rules.values():
            self._check_priority(rule)

    def _add(self, item: tree.Item) -> None:
        earlier: tree.Rule | tree.Definition | tree.Operator
        match item:
            case tree.Example():
                return self.examples.append(item)
            case tree.Rule():
                earlier = self.rules.setdefault(item.name, compile_rule(item, False, self.resolve)).syntax
            case tree.Definition():
                earlier = self.definitions.setdefault(item.name, Definition(item, self.resolve)).syntax
            case tree.Operator():
                key = schemas.operator_id(item.name)
                if key[0] in ("", schemas.MARKER_DOMAIN) or key in schemas.versions():
                    hint = "write domain::Name"
                    raise RuleError(item.span, "only an operator of another domain can be declared", hint)
                earlier = self.declarations.own.setdefault(key, item)
        if earlier is not item:
            raise RuleError(item.span, f"{item.name} is defined twice", f"first at {earlier.span}")

    def _check_priority(self, rule: Rule) -> None:
        for name in rule.syntax.over:
            if name.text not in self.rules:  # the names of bundled rules may change, so no file may count on one
                hint = suggestion(name.text, self.rules)
                if name.text in bundle.index().rules:
                    hint = f"your rules always win over bundled ones; leave {name.text} out"
                raise RuleError(name.span, f"none of your rules is named {name.text}", hint)
            if (other := self.rules.get(name.text)) and other is not rule and self.outranks(other, rule):
                raise RuleError(name.span, f"{rule.name} and {name.text} are each declared over the other")

    def resolve(self, name: str) -> Definition | None:
        return self.definitions.get(name) or (bundled_definition(name) if _is_public(name) else None)

    def _definition_names(self) -> list[str]:
        return [*self.definitions, *filter(_is_public, bundle.index().definitions)]

    def outranks(self, rule: Rule, other: Rule) -> bool:
        """Whether `rule` is declared `over` another of the same origin, directly or through others."""
        seen, pending = set(), [name.text for name in rule.syntax.over]
        while pending:
            if (name := pending.pop()) not in seen and name in (bundle.index().rules if rule.bundled else self.rules):
                seen.add(name)
                pending += [n.text for n in (bundled_rule(name) if rule.bundled else self.rules[name]).syntax.over]
        return other.name in seen and other.bundled == rule.bundled

    def candidates(self, kind: str, operator: OperatorId) -> list[Rule]:
        """The rules that may fit a node, in the order in which they are tried."""
        if (found := self._candidates.get((kind, operator))) is None:
            keys = (operator, ("", ANY_OPERATOR))
            found = [rule for rule in self.rules.values() if rule.kind == kind and not rule.operators.isdisjoint(keys)]
            if self.bundled or kind not in ("prepare", "finish"):
                found += [
                    bundled_rule(name) for key in keys for name in bundle.index().by_operator.get((kind, key), ())
                ]
            beaten = {rule: sum(self.outranks(other, rule) for other in found if other.syntax.over) for rule in found}
            found.sort(key=lambda rule: (rule.bundled, rule.cut != "stop", beaten[rule]))
            self._candidates[kind, operator] = found
        return found

    def mentions(self, operator: OperatorId) -> bool:
        """Whether a pattern of the user's names this operator."""
        return operator in self._mentioned

    @functools.cached_property
    def _mentioned(self) -> set[OperatorId]:
        items: Sequence[Any] = [*self.rules.values(), *self.definitions.values()]
        patterns = (part for item in items for part in tree.walk(item.syntax) if isinstance(part, tree.NodePattern))
        return {schemas.operator_id(name.text) for pattern in patterns for name in pattern.operators}


def check_item(checker: Checker, item: Rule | tree.Definition | tree.Operator | tree.Example) -> None:
    match item:
        case Rule():
            checker.rule(item)
        case tree.Definition():
            checker.definition(item)
        case tree.Operator():
            checker.declared[schemas.operator_id(item.name)]
            checker.operator(item)
        case tree.Example():
            checker.example(item)
