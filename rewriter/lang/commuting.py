"""The patterns that a `commutative` rule stands for."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator

from rewriter.base.diagnostics import RuleError
from rewriter.ir import schemas
from rewriter.lang import tree

MOST_ORDERS = 256


def orders(pattern: tree.NodePattern, commutative: Collection[schemas.OperatorId]) -> list[tree.NodePattern]:
    """The pattern as it is written, and then with the inputs of these operators in each other order."""

    def of(part: tree.Pattern) -> list[tree.Pattern]:
        return list(orders(part, commutative)) if isinstance(part, tree.NodePattern) else [part]

    def each() -> Iterator[tree.NodePattern]:
        free = tuple(name for name in pattern.operators if schemas.operator_id(name.text) in commutative)
        count = len(pattern.inputs)
        movable = free and all(not isinstance(p, tree.Capture) or not (p.rest or p.optional) for p in pattern.inputs)
        choices = [of(part) for part in pattern.inputs]
        for serial, order in enumerate(itertools.permutations(range(count)) if movable else [range(count)]):
            for inputs in itertools.product(*(choices[i] for i in order)):
                yield dataclasses.replace(pattern, operators=free if serial else pattern.operators, inputs=inputs)

    found = list(itertools.islice(each(), MOST_ORDERS + 1))
    if len(found) > MOST_ORDERS:
        hint = "match some of its inputs in the guard, with `match`"
        raise RuleError(pattern.span, f"this commutative pattern has more than {MOST_ORDERS} orders", hint)
    return found
