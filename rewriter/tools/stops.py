"""Finds where a `detach` was probably lost in export: where a gradient flows into a loss's targets or weights.

The analysis knows the graph's shape and the `Role` rules, and no name of a tensor or an operator.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from rewriter.ir import ordering
from rewriter.model import roles
from rewriter.transforms import activity
from rewriter.transforms.state import GradientEngine

# How far, in nodes, the parts of one formula lie from each other.
_NEAR = 12


@dataclass(frozen=True)
class Candidate:
    tensor: ir.Value
    uses: list[tuple[str, ir.Node]]
    """What the tensor serves as, and at which node."""


class _Suspect(NamedTuple):
    """An operand that is usually constant. `partner` is the operand beside it, which must keep its gradient."""

    tensor: ir.Value
    partner: ir.Value
    node: ir.Node
    what: str
    doubtful: bool = False
    """Whether the partner is just as likely to be the constant one."""


class _Flow:
    """The edges that carry a gradient from `starts` to `weights` while `stopped` are held constant."""

    def __init__(
        self,
        edges: dict[ir.Node, list[ir.Value]],
        weights: Collection[ir.Value],
        starts: Sequence[ir.Value],
        stopped: Collection[ir.Value],
    ) -> None:
        self.varied, reached = set(weights), set(starts)
        for node, operands in edges.items():
            if not self.varied.isdisjoint(operands):
                self.varied.update(value for value in node.outputs if value not in stopped)
        self.operands: dict[ir.Node | None, list[ir.Value]] = {}
        self.readers: dict[ir.Value, list[ir.Node]] = collections.defaultdict(list)
        for node, operands in reversed(edges.items()):
            if any(value in reached and value in self.varied for value in node.outputs):
                self.operands[node] = [value for value in dict.fromkeys(operands) if value in self.varied]
                reached.update(self.operands[node])
                for value in self.operands[node]:
                    self.readers[value].append(node)

    def chain(self, value: ir.Value) -> list[ir.Value]:
        """The tensor and, nearest first, those that all of its gradient goes on to."""
        found = [value]
        while len(operands := self.operands.get(found[-1].producer(), [])) == 1 and operands[0].producer():
            found += operands
        return found

    def behind(self, value: ir.Value, depth: int) -> set[ir.Value]:
        found: set[ir.Value] = set()
        front = {value}
        for _ in range(depth):
            front = {v for tensor in front for v in self.operands.get(tensor.producer(), ())} - found
            found |= front
        return found

    def ahead(self, node: ir.Node) -> list[ir.Node]:
        """The nearby nodes that vary only by way of this one."""
        found, values = [node], set(node.outputs)
        for member in found:
            for reader in (reader for value in member.outputs for reader in self.readers[value]):
                if reader not in found and len(found) <= _NEAR and values.issuperset(self.operands[reader]):
                    found.append(reader)
                    values.update(reader.outputs)
        return found[1:]


def find_candidates(engine: GradientEngine, weights: Sequence[ir.Value], starts: Sequence[ir.Value]) -> list[Candidate]:
    """Few tensors that cover all suspects, the one that covers most first."""
    nodes = ordering.ancestors(engine.program.graph, starts)
    edges = {
        node: [value for value in (*(node.inputs[i] for i in live), *ordering.captured(node)) if value is not None]
        for node, live in activity.analyse(engine, nodes, weights).edges.items()
    }
    layers = [node for value in weights if value.is_initializer() for node, _ in roles.of(engine, value)]
    network = set(ordering.ancestors(engine.program.graph, [v for node in layers for v in node.outputs]))
    found: dict[ir.Value, Candidate] = {}
    stopped: set[ir.Value] = set()
    while True:
        flow = _Flow(edges, weights, starts, stopped)
        covered: dict[ir.Value, list[_Suspect]] = collections.defaultdict(list)
        for node in flow.operands:
            assert node is not None
            for suspect in _suspects(engine, flow, node, node not in network, starts):
                shared = set(flow.chain(suspect.partner))
                for value in flow.chain(suspect.tensor):
                    if value in shared or value.producer() is None:
                        break
                    covered[value].append(suspect)
        # A chain lists its tensors from the loss backwards, and `max` takes the first of the best.
        ranks = {value: (sum(not s.doubtful for s in group), len(group)) for value, group in covered.items()}
        for value in sorted(ranks, key=ranks.__getitem__, reverse=True):
            left = _Flow(edges, weights, starts, {*stopped, value}).varied
            if value not in found and all(suspect.partner in left for suspect in covered[value]):
                found[value] = Candidate(value, list(dict.fromkeys((s.what, s.node) for s in covered[value][::-1])))
                if ranks[value][0]:
                    stopped.add(value)
                else:  # its twin stays a candidate, but the rest of its own chain does not
                    found.update((other, found[value]) for other in flow.chain(value) if other not in found)
                break
        else:
            return [candidate for value, candidate in found.items() if candidate.tensor is value]


def _roles(engine: GradientEngine, node: ir.Node | None) -> set[str]:
    edges = () if node is None else range(len(node.inputs))
    return {word for edge in edges if node for word in (roles.at(engine, node, edge) or "").split()}


def _suspects(
    engine: GradientEngine, flow: _Flow, node: ir.Node, in_loss: bool, starts: Sequence[ir.Value]
) -> Iterator[_Suspect]:
    if len(flow.operands[node]) != 2 or list(node.inputs) != flow.operands[node]:
        return
    a, b = flow.operands[node]
    role = roles.at(engine, node, 1)
    if role == "addend":
        for x, step in ((a, b), (b, a)):
            maker = step.producer()
            if maker and maker.inputs[1:] == (x,) and roles.at(engine, maker, 1) == "subtrahend":
                yield _Suspect(step, x, node, "the step of a straight-through estimator")
    if not in_loss:
        return

    def made_by(value: ir.Value) -> set[str]:
        return {word for tensor in flow.chain(value)[:_NEAR] for word in _roles(engine, tensor.producer())}

    ahead = flow.ahead(node)
    then = {word for reader in ahead for word in _roles(engine, reader)}
    is_summed = "total" in then or any(value in starts for reader in (node, *ahead) for value in reader.outputs)
    if role == "divisor" and "total" in _roles(engine, a.producer()):
        yield _Suspect(b, a, node, "the divisor of a total")
    elif role == "subtrahend" and "magnitude" in then and is_summed:
        yield from (_Suspect(x, y, node, "one side of an error", True) for x, y in ((b, a), (a, b)))
    elif role == "factor":
        for mark, what in (
            ("logarithm", "a target or weight of log-probabilities"),
            ("magnitude", "an error's weight"),
        ):
            marked = [value for value in (a, b) if mark in made_by(value)]
            if len(marked) == 1 and (is_summed or mark == "logarithm"):
                yield _Suspect(b if marked == [a] else a, marked[0], node, what)
                return
        for x, y in ((a, b), (b, a)):
            if y in flow.behind(x, 3) and y not in flow.chain(x):
                yield _Suspect(x, y, node, "a weight computed from the term that it multiplies")
                return
        if is_summed and then.isdisjoint(("magnitude", "logarithm")):
            yield from (_Suspect(x, y, node, "a factor of a summed term", True) for x, y in ((b, a), (a, b)))
