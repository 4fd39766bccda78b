"""The engine's state, and its record of what it did."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from rewriter.base.diagnostics import Message
from rewriter.engine.passes import Pass, Policy
from rewriter.ir.program import Program
from rewriter.lang.context import Context
from rewriter.lang.library import Library
from rewriter.lang.matching import Mismatch
from rewriter.lang.rules import Rule

CAPTURED = -1
"""In place of an input's index: the outer tensors that a node's bodies read."""


class Firing(NamedTuple):
    """One application of a rule. Without a `rule`, the node's function body was used."""

    rule: Rule | None
    node: ir.Node
    tensor: ir.Value | None = None
    """The tensor that a question was about."""
    cause: Firing | None = None
    """The firing that emitted the node."""
    depth: int = 0

    @property
    def name(self) -> str:
        return self.rule.name if self.rule else f"the body of {self.node.op_type}"

    def lineage(self) -> Iterator[Firing]:
        firing: Firing | None = self
        while firing is not None:
            yield firing
            firing = firing.cause

    def __repr__(self) -> str:
        return f"Firing({self.name}, {self.node.name})"


class Cut(NamedTuple):
    """An edge along which no gradient flows: by a `stop` or `0` rule or, without a rule, by `--stop`."""

    rule: Rule | None
    node: ir.Node
    tensor: ir.Value


class Blocker(NamedTuple):
    """An input that needs a gradient and has no rule. `reason` says why a rule for its operator did not serve."""

    node: ir.Node
    edge: int
    arity: int
    output: str
    reason: Message


class Step(NamedTuple):
    """What a sweep did at one node: from the `gradients` of its outputs, it made `terms` for what the node reads."""

    node: ir.Node
    gradients: list[ir.Value | None]
    terms: list[tuple[ir.Value, ir.Value]]
    firings: list[Firing]
    inner: list[Sweep]
    """The sweeps through the node's decomposition or bodies, and those of `pullback`."""


class Sweep(NamedTuple):
    """One run of reverse mode. `cut` holds the inputs of each node that a stop or a zero rule cuts."""

    seeds: list[tuple[ir.Value, ir.Value]]
    wrt: list[ir.Value]
    cut: dict[ir.Node, list[int]]
    steps: list[Step]
    gradients: dict[ir.Value, ir.Value]


@dataclass(eq=False)
class Engine:
    op: Context
    library: Library
    policies: Mapping[str, Policy]
    """The usual policy of each phase."""
    strict: bool = False
    """Whether trusted rules, like all others, may not overlap without a declared priority."""
    trace: list[Firing] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)
    """The outermost sweeps; the others are in their steps."""
    answered: set[Rule] = field(default_factory=set)
    """The rules that answered a question without emitting anything."""
    tried: dict[Rule, tuple[ir.Node, Mismatch | None]] = field(default_factory=dict)
    """For each rule that is not trusted, the node at which it came closest to fitting."""
    spent: dict[ir.Node, list[Rule]] = field(default_factory=dict)
    """The rules that fired at a node and left it in place."""
    origins: dict[ir.Node, Firing] = field(default_factory=dict)
    """The firing that emitted each node."""
    firing: Firing | None = None
    """The firing that is being evaluated."""
    most_firings: int = 0

    @property
    def program(self) -> Program:
        return self.op.program

    def under(self, policy: Policy) -> Pass:
        """All its rule sets, as a pass."""
        return Pass(self.library, policy)
