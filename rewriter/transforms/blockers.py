"""The one message that lists every operator without a gradient rule, and both remedies for each."""

from __future__ import annotations

import difflib
import re
import shlex
import string

from rewriter.base.diagnostics import RewriterError, counted
from rewriter.engine.state import CAPTURED, Blocker, Engine
from rewriter.ir import schemas
from rewriter.ir.program import all_nodes, describe


class MissingGradient(RewriterError):
    pass


def raise_if_blocked(engine: Engine) -> None:
    groups: dict[tuple[str, int, str], list[Blocker]] = {}
    for blocker in reversed(engine.blockers):  # they were found against the flow
        operator = schemas.operator_text(blocker.node.domain, blocker.node.op_type)
        groups.setdefault((operator, blocker.edge, blocker.reason), []).append(blocker)
    lines = []
    for (operator, edge, reason), blockers in sorted(groups.items()):
        nodes = counted(len({blocker.node for blocker in blockers}), "node")
        place = operator if edge == CAPTURED else f"{operator}, input {edge}"
        lines.append(f"no gradient for {place} ({nodes}, first {describe(blockers[0].node)})")
        reason = reason or _misspelt(engine, operator)
        lines += [f"  because:        {reason}"] if reason else []
        lines += [f"  write a rule:   {starting_rule(engine, blockers[0])}"] if edge != CAPTURED else []
        lines.append(f"  or cut it off:  --stop {shlex.quote(blockers[0].output)}")
    if lines:
        raise MissingGradient("\n".join(lines))


def _misspelt(engine: Engine, operator: str) -> str:
    """A rule of the user's for an operator that is nearly this one, and that the model lacks."""
    present = {(node.domain, node.op_type) for node in all_nodes(engine.program.graph)}
    rules = engine.library.rules.values()
    idle = {schemas.operator_text(*key): rule for rule in rules for key in sorted(rule.operators - present) if key[0]}
    near = difflib.get_close_matches(operator, idle, 1, 0.9)
    return f"your rule {idle[near[0]].name} is for {near[0]}, which the model does not have" if near else ""


def snake_case(name: str) -> str:
    return re.sub(r"\W", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name), flags=re.A).lower()


def starting_rule(engine: Engine, blocker: Blocker) -> str:
    """A rule whose pattern fits the blocked node."""
    node, signature = blocker.node, engine.program.signature(blocker.node)
    letters = "x" if blocker.arity == 1 else string.ascii_lowercase.replace("g", "")
    names = [letters[i] if i < len(letters) else f"x{i}" for i in range(blocker.arity)]
    parts = [
        "@" * (i == blocker.edge) + name + "?" * (value is None)
        for i, (name, value) in enumerate(zip(names, node.inputs))
    ]
    settings = [key for key, a in node.attributes.items() if not signature.is_default(key, schemas.attribute_value(a))]
    parts += [f"{key}={snake_case(key)}" for key in settings]
    name = snake_case(node.op_type) + (f"_{names[blocker.edge]}" if blocker.arity > 1 else "")
    gradients = "g" if sum(engine.program.fact(value).is_float for value in node.outputs) < 2 else "*gs"
    operator = schemas.operator_text(node.domain, node.op_type)
    return f"rule {name}: Grad({operator}({', '.join(parts)}), {gradients}) => ...;"
