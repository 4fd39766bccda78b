"""Why a rule did or did not fire at a node."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from rewriter.base.diagnostics import RuleError, listed
from rewriter.engine import selection
from rewriter.engine.state import Engine
from rewriter.lang.matching import Mismatch
from rewriter.lang.rules import Rule
from rewriter.lang.rulesets import USER
from rewriter.tools.diagram import Diagram, Node, Tensor, Verdict
from rewriter.transforms.phases import DECOMPOSE, GRADIENT, PREPARE

KINDS = (PREPARE.phase, GRADIENT, DECOMPOSE.phase)
"""The kinds of rule that are tried on the model's own nodes."""


class Trials:
    """Tries rules at the stage at which the engine does, since afterwards their nodes may be gone."""

    def __init__(self, diagram: Diagram, rules_for: Callable[[ir.Node, Node], Sequence[Rule]]) -> None:
        self.diagram, self.engine = diagram, diagram.engine
        self.questions = [(rule, node) for node, shown in diagram.nodes.items() for rule in rules_for(node, shown)]
        self.results: dict[tuple[Rule, ir.Node], Mismatch | dict[int, ir.Value]] = {}

    def run(self, before_prepare: bool) -> None:
        for rule, node in self.questions:
            if node not in self.engine.program.retired and (before_prepare or rule.kind in KINDS[1:]):
                self.results[rule, node] = _attempt(self.engine, rule, node)

    def judge(self) -> None:
        gradients = {step.node: step.gradients for sweep in self.engine.sweeps for step in sweep.steps}
        for rule, node in self.questions:
            result = self.results[rule, node]
            if rule.kind == GRADIENT and node in gradients and node not in self.engine.program.retired:
                result = _attempt(self.engine, rule, node, gradients[node])
            shown = self.diagram.nodes[node]
            shown.verdicts[rule] = self._verdict(rule, node, shown, result)

    def _verdict(self, rule: Rule, node: ir.Node, shown: Node, result: Mismatch | dict[int, ir.Value]) -> Verdict:
        if has_fired(rule, shown):
            return Verdict("fired")
        if isinstance(result, Mismatch):
            return Verdict(f"does not match: {result.reason}", result.span)
        if rule.kind not in KINDS:
            return Verdict(f"matches, but a rule of the kind {rule.kind} is not applied at this stage")
        own = [firing for firing in shown.firings if firing.node is node]
        rewritten = next((f for f in own if f.tensor is None and f.rule and f.rule.kind == PREPARE.phase), None)
        if rewritten and rewritten.rule:
            priority = _priority(rewritten.rule, rule) if rule.kind == PREPARE.phase else ""
            return Verdict(f"matches, but rule {rewritten.name} rewrote the node first{priority}")
        if rule.kind == PREPARE.phase:
            return Verdict("matches the model as written, but other rules changed its inputs or readers first")
        if rule.kind == DECOMPOSE.phase:
            return Verdict("matches, but a decomposition is used only where a gradient is needed and no Grad rule fits")
        reasons = [
            self._unfired(rule, node, shown, self.diagram.tensors.get(value), edge) for edge, value in result.items()
        ]
        return Verdict("; ".join(f"matches input {edge}, but {reason}" for edge, reason in zip(result, reasons)))

    def _unfired(self, rule: Rule, node: ir.Node, shown: Node, tensor: Tensor | None, edge: int) -> str:
        rivals = [f.rule for f in shown.firings if f.node is node and f.tensor and f.rule]
        giving = [f.rule for f in shown.firings if f.tensor and self.diagram.tensors.get(f.tensor) is tensor]
        if winner := next((r for r in rivals if r in giving), None) or (tensor and shown.cuts.get(tensor)):
            return f"rule {winner.name} was taken{_priority(winner, rule)}"
        if failures := [b.reason for b in self.engine.blockers if b.node is node and rule.name in b.reason.rules]:
            return f"it could not be applied: {failures[0]}"
        if tensor is not None and tensor.state not in ("gradient", "blocked"):
            return f"{tensor.name} gets no gradient: {tensor.why}"
        if not any(output.state in ("start", "gradient", "blocked") for output in shown.outputs):
            return f"no gradient arrives at {shown.outputs[0].name}: {shown.outputs[0].why}"
        others = listed(list(dict.fromkeys(firing.name for firing in shown.firings)))
        return f"the node was differentiated by {others}" if others else "its gradient was not asked for"


def has_fired(rule: Rule, node: Node) -> bool:
    return any(firing.rule is rule for firing in node.firings) or rule in node.cuts.values()


def _priority(winner: Rule, loser: Rule) -> str:
    if winner.outranks(loser):
        return f" (it is declared over {loser.name})"
    if winner.rank > loser.rank:
        higher = "your rules" if winner.rank >= USER else "a pack's rules"
        return f" ({higher} win over {'bundled ones' if loser.trusted else 'those of a pack'})"
    return " (a stop wins)" if winner.cut == "stop" else ""


def _attempt(
    engine: Engine, rule: Rule, node: ir.Node, gradients: selection.Carried | None = None
) -> Mismatch | dict[int, ir.Value]:
    """The tensor in focus for each input that fits, or the most telling mismatch."""
    try:
        fits = selection.attempt_each(engine, rule, node, gradients)
    except RuleError as error:
        return Mismatch(error.span, error.message)
    if isinstance(fits, Mismatch):
        return fits
    return {edge: selection.Match(rule, node, found).focus for edge, found in fits.items() if edge is not None}
