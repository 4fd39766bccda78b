"""Forward mode, from the same rules: the backward graph is linear in its seeds, so its own backward is the JVP."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from rewriter.ir import ordering
from rewriter.transforms import blockers, tangents
from rewriter.transforms.activity import emitted_since
from rewriter.transforms.reverse import backward
from rewriter.transforms.state import GradientEngine


class Linearisation:
    """The transposed Jacobian of `outputs`, built for seeds whose value does not matter."""

    def __init__(self, engine: GradientEngine, outputs: Sequence[ir.Value], wrt: Sequence[ir.Value]) -> None:
        op, program = engine.op, engine.program
        self.engine = engine
        with op.inside(label="rewriter/jvp"):
            self.seeds = [op.copy(tangents.zeros_like(op, y)) for y in outputs]
        for seed, y in zip(self.seeds, outputs):
            program.variable.add(seed)
            program.learn(seed, program.fact(y))
        self.start = len(program.emitted)
        self.gradients = backward(
            engine, ordering.ancestors(program.graph, outputs), list(zip(outputs, self.seeds)), wrt
        )
        blockers.raise_if_blocked(engine)

    def push(self, directions: dict[ir.Value, ir.Value]) -> list[ir.Value]:
        """The tangent of each output, given the tangent of each tensor that has a gradient."""
        engine, current = self.engine, self.engine.program.current
        terms = [(current(g), directions[x]) for x, g in self.gradients.items() if x in directions]
        found = backward(engine, emitted_since(engine, self.start, [g for g, _ in terms]), terms, self.seeds)
        return [found.get(seed) or seed for seed in self.seeds]
