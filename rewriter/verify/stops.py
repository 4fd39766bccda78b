"""Audits the stops of a run. Differences hold a stopped tensor constant, so they cannot tell a wrong stop."""

from __future__ import annotations

from collections.abc import Iterator

from rewriter.base.diagnostics import listed
from rewriter.lang.rules import Rule
from rewriter.transforms.state import GradientEngine
from rewriter.verify.findings import wrong_gradient


def audit(engine: GradientEngine) -> Iterator[str]:
    """Raises `Found` if a bundled rule stops at a computed tensor. The user's may, and each that does gets a note."""
    program, inputs = engine.program, set(engine.program.graph.inputs)
    computed: dict[Rule, dict[str, None]] = {}
    for rule, node, tensor in engine.cuts:
        if rule is None or rule.cut != "stop" or tensor.is_initializer() or tensor in inputs:
            continue
        name = program.aliases.get(tensor) or tensor.name or ""
        if rule.trusted:
            why = "it depends on what is differentiated, and a bundled stop may cut only what is stored"
            raise wrong_gradient(engine, [rule], node, f"drops the gradient of the computed tensor {name}", why)
        computed.setdefault(rule, {})[name] = None
    for rule, names in computed.items():
        yield (
            f"rule {rule.name} stops at {listed(list(names), 3)}, which the graph computes, "
            "so the gradients are not the derivatives of the model as it is written"
        )
