"""Carries one random direction forward through a model by central differences, and holds the gradients against it.

If `t` is a tensor's change along the direction and `g` its gradient, then `g . t` is the same before and after every
node, and so is the same at the weights as at the loss. Differences are taken a node at a time, at the very values
that the gradient was computed from. So float32 noise does not add up, a kink stays at its node, and where the sum
breaks, the rule is known.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.base import progress
from rewriter.ir import ordering
from rewriter.ir.program import subgraphs
from rewriter.lang.rules import Rule
from rewriter.runtime.execution import CannotRun
from rewriter.runtime.kernels import Values
from rewriter.transforms.state import GradientEngine, Step, Sweep
from rewriter.verify.slopes import Slope, flat, norm, precision, slope, typical

TOLERANCE = 1e-3
_ROUNDINGS = 30
Place = tuple[ir.Node, ir.Value | None]
"""A node, and the tensor whose gradient is meant; None stands for all that it reads."""


@dataclass
class Balance:
    """One directional derivative, twice."""

    claimed: float = 0.0
    measured: float = 0.0
    scale: float = 0.0
    """How large a sum of these terms is when their signs are random."""
    doubt: float = 0.0
    noise: float = 0.0

    def add(self, other: Balance) -> None:
        self.claimed += other.claimed
        self.measured += other.measured
        self.scale = math.hypot(self.scale, other.scale)
        self.doubt += other.doubt
        self.noise += other.noise

    @property
    def holds(self) -> bool:
        slack = TOLERANCE * (self.scale + abs(self.measured) / 4) + 1.05 * self.doubt + self.noise
        return not abs(self.claimed - self.measured) > slack

    @property
    def is_vague(self) -> bool:
        return not self.doubt <= 0.05 * self.scale + self.noise


class Plan:
    """One sweep of reverse mode, laid over the forward graph as it is now, with decompositions in place."""

    def __init__(self, engine: GradientEngine, sweep: Sweep, independent: Collection[ir.Value] = ()) -> None:
        program, current = engine.program, engine.program.current
        self.engine, self.sweep, self.independent = engine, sweep, independent
        self.seeds = [(current(y), seed) for y, seed in sweep.seeds if y not in program.stopped]
        self.steps = {step.node: step for inner in all_sweeps(sweep) for step in inner.steps}
        self.cut = {node: edges for inner in all_sweeps(sweep) for node, edges in inner.cut.items()}
        self.zeros = {(node, current(value)): rule for rule, node, value in engine.cuts if rule and rule.cut == "zero"}
        self.nodes = ordering.ancestors(program.graph, [y for y, _ in self.seeds], independent, self._moving)
        self.replaced: dict[ir.Node | None, list[Step]] = {}
        """The steps that decomposed a node for some inputs and had rules for others, by the last node of each."""
        order = {node: index for index, node in enumerate(self.nodes)}
        for node, step in self.steps.items():
            if node in program.retired and any(f.node is node and f.tensor for f in step.firings):
                makers = [current(y).producer() for y in node.outputs if current(y).producer() in order]
                self.replaced.setdefault(max(makers, key=order.__getitem__, default=None), []).append(step)  # type: ignore[arg-type]

    def _moving(self, node: ir.Node) -> list[ir.Value]:
        program, deep = self.engine.program, self.steps.get(node)
        read = [*ordering.operands(node), *(program.current(x) for x, _ in (deep.terms if deep else ()))]
        return [value for value in read if program.fact(value).is_float and value not in program.stopped]

    def on_trust(self, step: Step) -> str:
        """Why differences say nothing about a step, if they do not."""
        own = [f for f in step.firings if f.node is step.node or step.node not in self.engine.program.retired]
        if rule := next((f.rule for f in own if f.rule and f.tensor and f.rule.syntax.inexact is not None), None):
            return f"rule {rule.name} is inexact ({rule.syntax.inexact})"
        inside = {node for sweep in step.inner for inner in all_sweeps(sweep) for node in inner.cut}
        stops = [cut for cut in self.engine.cuts if cut.node in inside and (not cut.rule or cut.rule.cut == "stop")]
        is_live = step.node not in self.engine.program.retired
        return "a gradient is stopped inside the node" if is_live and (stops and subgraphs(step.node)) else ""


def all_sweeps(sweep: Sweep) -> Iterator[Sweep]:
    yield sweep
    for step in sweep.steps:
        for inner in step.inner:
            yield from all_sweeps(inner)


@dataclass
class Outcome:
    whole: Balance = field(default_factory=Balance)
    places: dict[Place, Balance] = field(default_factory=dict)
    """In the order of the forward graph."""
    zero_rules: dict[Place, Rule] = field(default_factory=dict)
    kinks: dict[ir.Node, None] = field(default_factory=dict)
    unchecked: dict[ir.Node, str] = field(default_factory=dict)


def _dot(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """The inner product and the norm of its terms. A gradient that is not finite is looked for elsewhere."""
    if a.size != b.size:  # the zero gradient of a sequence may be an empty one
        return 0.0, 0.0
    terms = a * b
    terms = terms if np.isfinite(terms).all() else terms[np.isfinite(terms)]
    return float(terms.sum()), norm(terms)


class Walk:
    def __init__(self, plan: Plan, values: Values, rng: np.random.Generator, stretch: float) -> None:
        self.plan, self.values, self.rng, self.stretch = plan, values, rng, stretch
        self.program = plan.engine.program
        self.tangents: dict[ir.Value, np.ndarray] = {}
        self.doubts: dict[ir.Node, float] = {}
        self.outcome = Outcome()

    def run(self) -> Outcome:
        plan, whole, current = self.plan, self.outcome.whole, self.program.current
        waiting = {current(x): plan.sweep.gradients.get(x) for x in plan.sweep.wrt}
        sources = {value for node in plan.nodes for value in node.outputs} - set(plan.independent)
        self._start({x: g for x, g in waiting.items() if x not in sources})
        for node in progress.track(plan.nodes, "differences"):
            step = plan.steps.get(node)
            reason = plan.on_trust(step) if step else ""
            try:
                if not reason:
                    self._through(node, step)
            except CannotRun as failure:
                reason = f"it cannot be differenced: {failure}"
            if reason:
                self._skip(node, step, reason)
            for replaced in plan.replaced.get(node, ()):
                self._compare_whole(replaced)
            self._start({x: waiting[x] for x in node.outputs if x in waiting and x in sources})
        for y, seed in plan.seeds:
            measured, scale = _dot(flat(self.values[seed]), self.tangents.get(y, np.zeros(0)))
            whole.add(Balance(0.0, measured, scale))
        return self.outcome

    def _random(self, value: ir.Value) -> np.ndarray:
        x = flat(self.values[value])
        return self.rng.standard_normal(x.size) * min(typical(x) or 0.1, 1e3)

    def _start(self, gradients: dict[ir.Value, ir.Value | None]) -> None:
        for x, gradient in gradients.items():
            direction = self._random(x)
            claimed, scale = _dot(flat(self.values[gradient]), direction)
            self.outcome.whole.add(Balance(claimed, 0.0, scale))
            self.tangents[x] = direction + self.tangents.get(x, 0)

    def _skip(self, node: ir.Node, step: Step | None, reason: str) -> None:
        """Go on behind the node with a fresh direction, and take the gradient across it as it is."""
        self.outcome.unchecked[node] = reason
        for y in node.outputs:
            if y.name and self.program.fact(y).is_float:
                self.tangents[y] = self._random(y)
        if step is None:
            self.doubts[node] = self.outcome.whole.doubt = math.inf
        else:
            across = self._across(step)
            self.outcome.whole.add(Balance(0.0, across.claimed - across.measured, across.scale))

    def _across(self, step: Step) -> Balance:
        """From the tangents that are known on both sides of a step."""
        balance, current = Balance(), self.program.current
        for pairs, is_claim in ((step.terms, True), (zip(step.node.outputs, step.gradients), False)):
            for value, gradient in pairs:
                if gradient is not None and current(value) in self.tangents:
                    total, scale = _dot(flat(self.values[gradient]), self.tangents[current(value)])
                    noise = _ROUNDINGS * precision(self.values[gradient]) * scale
                    balance.add(Balance(total * is_claim, total * (not is_claim), scale, 0.0, noise))
        return balance

    def _compare_whole(self, step: Step) -> None:
        """For a step that stands for several nodes, whose own doubts it inherits."""
        current, balance = self.program.current, self._across(step)
        ends = {current(x) for x, _ in step.terms}
        region = ordering.ancestors(
            self.program.graph,
            [current(y) for y in step.node.outputs if y.name],
            ends,
            lambda node: [value for value in ordering.operands(node) if value in self.tangents],
        )
        balance.doubt = sum(self.doubts.get(node, 0.0) for node in region)
        if reason := self.plan.on_trust(step):
            self.outcome.unchecked[step.node], balance.doubt = reason, math.inf
        g = math.hypot(*(norm(np.nan_to_num(flat(self.values[g]))) for g in step.gradients))
        moved = max((typical(self.tangents[x]) for x in ends if x in self.tangents), default=0.0)
        balance.noise += _ROUNDINGS * max(precision(self.values[g]) for g in step.gradients) * g * moved
        if balance.is_vague:
            self.outcome.kinks[step.node] = None
        self.outcome.whole.doubt += balance.doubt
        self.outcome.places[step.node, None] = balance

    def _through(self, node: ir.Node, step: Step | None) -> None:
        kernel, plan = self.values.kernel(node), self.plan
        groups: dict[tuple[ir.Value, bool], list[int]] = {}
        for edge, x in enumerate(kernel.operands):
            if x in self.tangents and x not in self.program.stopped and self.tangents[x].any():
                groups.setdefault((x, edge in plan.cut.get(node, ())), []).append(edge)
        arguments, results = ([self.values[v] for v in side] for side in (kernel.operands, kernel.outputs))
        is_deep = step is not None and any(f.rule and f.rule.deep and f.node is node for f in step.firings)
        for (x, is_cut), edges in groups.items():

            def measure(direction: np.ndarray, stretch: float = self.stretch, edges: Any = edges) -> Slope:
                return slope(kernel, arguments, results, edges, direction, stretch)

            if is_cut:
                if rule := plan.zeros.get((node, x)):
                    with contextlib.suppress(CannotRun):
                        self._compare_zero((node, x), rule, measure(self.tangents[x]), measure(self.tangents[x], 0.1))
                continue
            found = measure(self.tangents[x])
            for y, tangent in zip(kernel.outputs, found.values):
                if self.program.fact(y).is_float:
                    self.tangents[y] = tangent + self.tangents[y] if y in self.tangents else tangent
            if step is None:  # a rule of several nodes leaps over it, so no gradient says what a kink here weighs
                if any(norm(d) > 0.01 * norm(v) for v, d in zip(found.values, found.doubts)):
                    self.doubts[node] = math.inf
                continue
            balance = self._balance(step, x, found)
            self.doubts[node] = self.doubts.get(node, 0.0) + balance.doubt
            self.outcome.whole.add(Balance(0.0, 0.0, 0.0, balance.doubt, balance.noise))
            is_served = subgraphs(node) or any(
                f.node is node and f.tensor and self.program.current(f.tensor) is x for f in step.firings
            )
            if is_deep or not is_served:
                continue
            if balance.is_vague:
                self.outcome.kinks[node] = None
                if found.doubts[0].size == found.direction.size:  # try again, beside the kinks
                    is_smooth = found.doubts[0] <= 0.01 * np.abs(found.direction)
                    beside = self._balance(step, x, measure(self.tangents[x] * is_smooth))
                    balance = beside if balance.holds else balance
            self.outcome.places[node, x] = balance
        if step is not None and is_deep:
            self._compare_whole(step)

    def _balance(self, step: Step, x: ir.Value, found: Slope) -> Balance:
        balance, size = Balance(), max(typical(found.direction, 0.75), 0.0)
        for value, term in step.terms:
            if self.program.current(value) is x:
                claimed, scale = _dot(flat(self.values[term]), found.direction)
                balance.add(Balance(claimed, 0.0, scale))
        gradients = dict(zip(step.node.outputs, step.gradients))
        for y, tangent, doubt in zip(self.values.kernel(step.node).outputs, found.values, found.doubts):
            if (g := flat(self.values[gradients.get(y)])).size != tangent.size:
                continue
            measured, scale = _dot(g, tangent)
            # A formula such as 1 - y * y has an error relative to what it subtracts, not to what is left.
            gain = typical(flat(self.values[y]), 0.25) / (typical(flat(self.values[x]), 0.25) or math.inf)
            noise = _ROUNDINGS * precision(self.values[y]) * norm(g) * size * min(max(gain, 1.0), 1e3)
            balance.add(Balance(0.0, measured, scale, float(np.dot(np.abs(g[g != 0]), doubt[g != 0])), noise))
        return balance

    def _compare_zero(self, place: Place, rule: Rule, first: Slope, second: Slope) -> None:
        """A true slope is the same for two steps; a jump is not."""
        a, b, doubt = (np.concatenate(side) for side in (first.values, second.values, first.doubts))
        is_steady = (np.abs(a - b) < 0.05 * np.abs(a)) & (np.abs(a) > 10 * doubt)
        self.outcome.zero_rules[place] = rule
        self.outcome.places[place] = Balance(0.0, norm(a[is_steady]))


def is_singular(values: Values, node: ir.Node, x: ir.Value) -> bool:
    """Whether the node's own derivative with respect to `x` is not finite, as that of a square root is at 0."""
    kernel, point = values.kernel(node), flat(values[x])
    edges: Sequence[int] = [edge for edge, value in enumerate(kernel.operands) if value is x]
    arguments, results = ([values[v] for v in side] for side in (kernel.operands, kernel.outputs))
    direction = np.random.default_rng(0).uniform(0.5, 1, point.size) * (typical(point) or 1.0)
    try:
        found = slope(kernel, arguments, results, edges, direction) if edges else None
    except CannotRun:
        return False
    return found is not None and not all(np.isfinite(doubt).all() for doubt in found.doubts)
