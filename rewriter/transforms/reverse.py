"""Reverse mode: one sweep against the flow, in which a `Grad` rule is fired for each edge that carries a gradient.

A zero gradient is never built: it is the absence of a term. An edge without a rule is a blocker, never a zero.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir

from rewriter.base import progress
from rewriter.base.diagnostics import Fault, Unknown
from rewriter.engine import firing, functions, selection, worklist
from rewriter.engine.selection import Gradients, Match
from rewriter.engine.state import CAPTURED, Blocker, Engine, Step, Sweep
from rewriter.engine.upgrade import upgrade
from rewriter.ir import ordering
from rewriter.ir.program import describe
from rewriter.lang.matching import Mismatch
from rewriter.lang.rules import GRADIENT
from rewriter.transforms import activity, control_flow, tangents
from rewriter.transforms.activity import Activity, emitted_since, focus
from rewriter.transforms.bodies import Terms


def backward(
    engine: Engine, nodes: Sequence[ir.Node], seeds: Terms, wrt: Collection[ir.Value]
) -> dict[ir.Value, ir.Value]:
    """Emit the gradient of each of `wrt` that the seeds reach through `nodes`, which are in dependency order."""
    op, program = engine.op, engine.program
    flow = activity.analyse(engine, nodes, wrt)
    terms: dict[ir.Value, list[ir.Value]] = {}
    for value, seed in seeds:
        if value not in program.stopped:
            terms.setdefault(value, []).append(seed)

    def gradient(value: ir.Value) -> ir.Value | None:
        if value not in terms:
            return None
        if len(terms[value]) == 1:
            return program.current(terms[value][0])
        with op.inside(label=f"{(value.name or '')[-120:]}/accumulate", share=True):
            terms[value] = [tangents.total(op, terms[value])]
        return terms[value][0]

    steps = []
    for node in progress.track(nodes[::-1], "differentiating") if len(nodes) > 1000 else reversed(nodes):
        if node in flow.edges and any(gradients := [gradient(value) for value in node.outputs]):
            op.memo.clear()
            fired, swept = len(engine.trace), len(engine.sweeps)
            made = _through(engine, node, gradients, flow)
            steps.append(Step(node, gradients, made, engine.trace[fired:], engine.sweeps[swept:]))
            del engine.sweeps[swept:]
            for value, term in made:
                terms.setdefault(value, []).append(term)
    results = {value: found for value in wrt if (found := gradient(value)) is not None}
    engine.sweeps.append(Sweep(list(seeds), list(wrt), flow.cut, steps, results))
    return results


def pullback(engine: Engine, function: Callable[..., Any], x: ir.Value, g: Any) -> Any:
    """The builtin: the gradient of `function` at `x`, given the gradient `g` of its result."""
    op, memo = engine.op, engine.op.memo
    argument = op.copy(x)
    start = len(engine.program.emitted)
    result = function(argument)
    results, seeds = (result, g) if isinstance(result, list) else ([result], [g])
    if not isinstance(seeds, list) or len(seeds) != len(results):
        raise Fault("pullback needs one gradient for each result of its function")
    pairs = [(op.tensor(y), op.tensor(seed)) for y, seed in zip(results, seeds) if seed is not None]
    op.memo = {}
    try:
        found = backward(engine, emitted_since(engine, start, [y for y, _ in pairs]), pairs, [argument])
    finally:
        op.memo = memo
    return found.get(argument) or tangents.zeros_like(op, x)


def _through(engine: Engine, node: ir.Node, gradients: Gradients, flow: Activity) -> Terms:
    if node in flow.lost:
        reason = "this input is quantised, and no rule carries a gradient from here back to its quantiser"
        _blocked(engine, node, gradients, {flow.lost[node]: reason})
    if node.domain == "" and node.op_type in control_flow.OPERATORS:
        try:
            return control_flow.differentiate(engine, node, gradients, flow, backward)
        except Unknown as unknown:
            return _blocked(engine, node, gradients, {CAPTURED: str(unknown)})
    rules = selection.candidates(engine, "gradient", node)
    decomposition = selection.choose(engine, rules, node) if rules else None
    terms: Terms = []
    missing: dict[int, str] = {}
    if not flow.varied.isdisjoint(ordering.captured(node)):
        missing[CAPTURED] = "its body reads a tensor that needs a gradient"
    for edge in flow.edges[node]:
        chosen = _rules_for(engine, node, edge, gradients, flow)
        if not chosen or (decomposition and chosen[0].rule.bundled and not decomposition.rule.bundled):
            missing[edge] = ""
            continue
        try:
            terms += [term for match in chosen for term in _fire(engine, match)]
        except Fault as fault:
            if not (chosen[0].rule.bundled or isinstance(fault, Unknown)):
                raise selection.located(fault, chosen[0].rule, node) from None
            missing[edge] = f"rule {chosen[0].rule.name}: {fault}"
    return terms + _decomposed(engine, node, gradients, flow, missing, decomposition) if missing else terms


def _rules_for(engine: Engine, node: ir.Node, edge: int, gradients: Gradients, flow: Activity) -> list[Match]:
    """One rule for the edge; or rules of several nodes, if together they cover all that varies under it."""
    rules = [rule for rule in selection.candidates(engine, GRADIENT, node) if not rule.cut]
    deep: dict[Any, Match] = {}
    for match in selection.matches(engine, [rule for rule in rules if rule.deep], node, edge, gradients):
        if any(value in flow.sources for inner in _under(match, edge) for value in inner.outputs):
            continue  # it is made outside this body, where other tensors under it may vary
        if focus(match) in flow.varied and match.found.focus not in deep:
            deep[match.found.focus] = match
    usable = []
    for match in deep.values():
        under = _under(match, edge)
        leaves = [(n, i) for n, i in match.found.leaves if n in under and n.inputs[i] in flow.varied]
        open_leaves = [(n, i) for n, i in leaves if i not in flow.cut.get(n, ())]
        if all(leaf in deep for leaf in open_leaves) or node.inputs[edge] not in flow.varied:
            usable.append(match)
    best = selection.choose(
        engine, [r for r in rules if not r.deep or any(m.rule is r for m in usable)], node, edge, gradients
    )
    if best is None or not best.rule.deep:
        return [best] if best else []
    return [m for m in usable if m.found.focus and m.found.focus[1] not in flow.cut.get(m.found.focus[0], ())] or [best]


def _under(match: Match, edge: int) -> set[ir.Node]:
    """The inner nodes of a match that lie behind one input of its root."""
    inner, found, pending = set(match.found.inner), set(), [match.node.inputs[edge]]
    while pending:
        if (value := pending.pop()) is not None and (node := value.producer()) in inner and node not in found:
            assert node is not None
            found.add(node)
            pending += node.inputs
    return found


def _fire(engine: Engine, match: Match) -> Terms:
    rule, node, found = match
    x = focus(match)
    if x in engine.program.stopped:
        return []
    with firing.recorded(engine, rule, node, x, share=True):
        found.bind_outputs(engine.op)
        result = selection.evaluate(engine, rule, node, rule.replacement, found.bindings)
        term = tangents.conform(engine.op, result, x, rule.bundled)
    return [] if term is None else [(x, term)]


def _decomposed(
    engine: Engine, node: ir.Node, gradients: Gradients, flow: Activity, missing: dict[int, str], match: Match | None
) -> Terms:
    """The gradients of the `missing` inputs, by way of a decomposition rule or the operator's function body."""
    op, program = engine.op, engine.program
    function = None if match else functions.body_of(engine, node)
    if match is None and function is None:
        return _blocked(engine, node, gradients, missing)
    for edge, value in enumerate(node.inputs):  # no gradient may reach the other inputs a second time
        if value is not None and value in flow.varied and edge not in missing:
            with op.inside(node.graph, describe(node)):
                node.replace_input_with(edge, copy := op.copy(value))
            if edge in flow.cut.get(node, ()):
                program.stopped.add(copy)
    start, outputs = len(program.emitted), node.outputs
    try:
        if match is not None:
            emitted = firing.rewrite(engine, next(selection.matches(engine, [match.rule], node), match))
        else:
            assert function is not None
            emitted = functions.expand(engine, node, function)
    except Fault as fault:
        if match and not (match.rule.bundled or isinstance(fault, Unknown)):
            raise selection.located(fault, match.rule, node) from None
        return _blocked(engine, node, gradients, {edge: reason or str(fault) for edge, reason in missing.items()})
    upgrade(engine, emitted)
    worklist.run(engine, "prepare", program.emitted[start:])
    seeds = [(program.current(y), g) for y, g in zip(outputs, gradients) if g is not None]
    region = emitted_since(engine, start, [y for y, _ in seeds])
    read = [*(value for inner in region for value in ordering.operands(inner)), *(y for y, _ in seeds)]
    return list(backward(engine, region, seeds, [v for v in dict.fromkeys(read) if v in flow.varied]).items())


def _blocked(engine: Engine, node: ir.Node, gradients: Gradients, missing: dict[int, str]) -> Terms:
    """Record the blockers. Stand-ins for the gradients let the sweep go on, so that one run finds them all."""
    named = [*(step.node for step in (engine.origins[node].lineage() if node in engine.origins else ())), node]
    outputs = [value for value, g in zip(node.outputs, gradients) if g is not None]
    output = engine.program.current(named[-2].outputs[0] if len(named) > 1 else outputs[0]).name or ""
    terms = []
    for edge, reason in missing.items():
        rules = selection.candidates(engine, GRADIENT, node)
        failures = [(r, selection.attempt(engine, r, node, edge, gradients)) for r in rules if not r.cut and not r.deep]
        near = (f"rule {r.name}: {f.reason}" for r, f in failures if isinstance(f, Mismatch) and not f.elsewhere)
        engine.blockers.append(Blocker(node, edge, len(node.inputs), output, reason or next(near, "")))
        if edge != CAPTURED and (value := node.inputs[edge]) is not None:
            terms.append((value, engine.op.copy(value)))
    return terms
