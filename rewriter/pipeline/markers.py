"""Marker nodes. The pipeline adds a `Loss` or an `Optimizer`, and the rule with that `kind` says what it computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from rewriter.base.diagnostics import OptionError, RuleError, suggestion
from rewriter.engine import selection, worklist
from rewriter.engine.state import Engine
from rewriter.ir import schemas
from rewriter.lang import bundle, tree
from rewriter.lang.matching import Mismatch
from rewriter.lang.rules import Rule
from rewriter.pipeline import options


def kinds(rule: Rule) -> list[str]:
    patterns = (named.pattern for named in rule.pattern.named if named.name == "kind")
    return [str(value) for pattern in patterns if isinstance(pattern, tree.OneOf) for value in pattern.values]


def known_kinds(engine: Engine, marker: str) -> list[str]:
    rules = engine.library.candidates("prepare", (schemas.MARKER_DOMAIN, marker))
    return sorted({name for rule in rules for name in kinds(rule)})


def expand(
    engine: Engine, marker: str, kind: str, inputs: Sequence[ir.Value], settings: Mapping[str, Any], flag: str
) -> ir.Value:
    """Emit a marker and rewrite it at once; return its result."""
    program = engine.program
    rules = engine.library.candidates("prepare", (schemas.MARKER_DOMAIN, marker))
    if kind not in (known := known_kinds(engine, marker)):
        hint = suggestion(kind, known)
        raise OptionError(
            f"{flag} {kind!r} is not known; {f'{hint} The' if hint else 'the'} choices are {', '.join(known)}"
        )
    patterns = [rule.pattern for rule in rules if kind in kinds(rule)]
    for name in settings:
        if not any(p.others is not None or any(named.name == name for named in p.named) for p in patterns):
            raise OptionError(f"{flag} {kind} has no setting {options.flag(name)}; leave it out")
    with engine.op.inside(label=marker.lower()):
        result = engine.op.call_op(marker, inputs, {"kind": kind, **settings}, domain=schemas.MARKER_DOMAIN)
    node = result.producer()
    program.pinned.add(result)
    try:
        worklist.run(engine, "prepare", [node])
    except RuleError as error:
        if error.span.source not in bundle.index().sources:
            raise
        raise OptionError(error.message) from None  # the fault is in the flags, not at that place in our rule
    if node not in program.retired:
        failures = [selection.attempt(engine, rule, node) for rule in rules if kind in kinds(rule)]
        reasons = dict.fromkeys(failure.reason for failure in failures if isinstance(failure, Mismatch))
        raise OptionError(f"no rule for {flag} {kind} fits: {'; '.join(reasons)}")
    return program.current(result)
