"""A pass: rule sets, and the policy under which their forward rules of one phase run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from rewriter.lang.library import Library
from rewriter.lang.rules import Rule


@dataclass(frozen=True)
class Policy:
    phase: str
    shares: bool = False
    """Whether equal float nodes may be one, since none will be told apart later."""
    final: bool = False
    """Whether the marks on tensors have served, so that patterns may look through any."""
    optional: bool = False
    """Whether the model is sound without these rules, so that a trusted one which cannot be proved is passed over."""
    defers: bool = False
    """Whether higher ranks go over the whole graph first, and keep from lower ones the nodes that they answer for."""
    respells: bool = False
    """Whether what trusted rules emit counts as the model's own."""
    defines: bool = False
    """Whether its rules say what an operator without a schema computes."""


@dataclass(frozen=True)
class Pass:
    rules: Library
    policy: Policy
    after: Callable[[Rule, Sequence[ir.Node], Sequence[ir.Node]], None] | None = None
    """Is called after each firing with the rule, the nodes that it matched, and those that it emitted."""

    def candidates(self, node: ir.Node) -> list[Rule]:
        return self.rules.candidates(self.policy.phase, (node.domain, node.op_type))
