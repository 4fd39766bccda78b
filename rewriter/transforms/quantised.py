"""Follows varied tensors through their quantised form, so that a gradient is never lost there in silence."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from rewriter.base.diagnostics import Message
from rewriter.ir import ordering
from rewriter.model import roles
from rewriter.transforms import blockers
from rewriter.transforms.state import CAPTURED, GradientEngine, Gradients

_LOST = Message("this input is quantised, and no rule carries a gradient from here back to its quantiser", "quantised")


class Codes:
    """The integer tensors that hold varied ones in quantised form."""

    def __init__(self, engine: GradientEngine) -> None:
        self.engine, self.tensors = engine, set[ir.Value]()

    def follow(self, node: ir.Node, varied: Collection[ir.Value], is_cut: Callable[[ir.Node, int], bool]) -> None:
        """Sizes, indices and flags that are computed from codes are not codes."""
        program = self.engine.program
        if not node.outputs or (fact := program.fact(node.outputs[0])).is_float:
            return
        if fact.dtype in (ir.DataType.INT64, ir.DataType.BOOL):
            return
        for edge, value in enumerate(node.inputs):
            if value in program.stopped or not (value in self.tensors or value in varied) or is_cut(node, edge):
                continue
            if value in self.tensors:
                self.tensors.update(node.outputs)
            elif roles.at(self.engine, node, edge) == "quantised":
                self.tensors.add(node.outputs[0])

    def lost_at(self, node: ir.Node, handled: Collection[int]) -> int | None:
        """An input by which a node with float outputs reads codes, and that no rule takes care of."""
        if not self.tensors:
            return None
        read = [*enumerate(node.inputs), *((CAPTURED, value) for value in ordering.captured(node))]
        stopped = self.engine.program.stopped
        return next((e for e, v in reversed(read) if v in self.tensors and e not in handled and v not in stopped), None)


def block_lost(engine: GradientEngine, node: ir.Node, gradients: Gradients, lost: Mapping[ir.Node, int]) -> None:
    if node in lost:
        blockers.record(engine, node, gradients, {lost[node]: _LOST})
