"""Builds the body of a backward If, Scan or Loop, whose inputs are known only once it has been traced."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from rewriter.ir import bodies, copying, ordering
from rewriter.ir.facts import Fact
from rewriter.transforms import activity, tangents
from rewriter.transforms.state import GradientEngine, Gradients
from rewriter.transforms.tangents import Terms

Sums = dict[ir.Value, tuple[ir.Value, ir.Value]]
"""For each outer tensor that gets a gradient, its sum over the trips before and after this one."""
Backward = Callable[[GradientEngine, Sequence[ir.Node], Terms, Collection[ir.Value]], dict[ir.Value, ir.Value]]


class Body:
    def __init__(self, engine: GradientEngine, backward: Backward, graph: ir.Graph | None = None) -> None:
        self.engine, self.backward = engine, backward
        self.op, self.program = engine.op, engine.program
        self.graph = ir.Graph([], [], nodes=[], name=engine.op.label) if graph is None else graph

    def input(self, fact: Fact) -> ir.Value:
        return self.op.body_input(self.graph, fact._replace(content=None))

    def input_like(self, value: ir.Value, forward: ir.Graph) -> ir.Value:
        return self.input(bodies.outside(self.program, value, forward))

    def entry(self, record: ir.Value, trip: ir.Value, like: ir.Value, forward: ir.Graph) -> ir.Value:
        """One trip's part of a stack or a sequence."""
        found: ir.Value = self.op("SequenceAt" if self.program.fact(record).containers else "Gather", record, trip)
        self.program.learn(found, bodies.outside(self.program, like, forward))
        return found

    def differentiate(
        self,
        forward: copying.View,
        arguments: Sequence[ir.Value],
        given: dict[ir.Value, ir.Value],
        seeds: Gradients,
        wrt: Collection[ir.Value],
    ) -> dict[ir.Value, ir.Value]:
        """Compute the forward body again, but for the tensors that are `given`, and go backward through it."""
        op, program = self.op, self.program
        start = len(program.emitted)
        with op.inside(self.graph):
            outputs = copying.copy_graph(op, forward, arguments, {}, given=dict(given))
            pairs = [(y, op.copy(seed)) for y, seed in zip(outputs, seeds) if seed is not None]
            for y, seed in pairs:
                program.learn(seed, program.fact(seed)._replace(shape=program.fact(y).shape))
            return self.backward(
                self.engine, activity.emitted_since(self.engine, start, [y for y, _ in pairs]), pairs, wrt
            )

    def or_zeros(self, found: dict[ir.Value, ir.Value], value: ir.Value) -> ir.Value:
        with self.op.inside(self.graph):
            return found.get(value) or tangents.zeros_like(self.op, value)

    def running_sums(self, found: dict[ir.Value, ir.Value], captured: list[ir.Value]) -> Sums:
        sums = {}
        for value in captured:
            if value in found:
                before = self.input(self.program.fact(value))
                with self.op.inside(self.graph):
                    sums[value] = before, tangents.total(self.op, [before, found[value]])
        return sums

    def reads(self, results: list[ir.Value]) -> set[ir.Value]:
        results = [self.program.current(value) for value in results]
        return {*results, *(v for node in ordering.ancestors(self.graph, results) for v in ordering.operands(node))}

    def close(self, inputs: list[ir.Value], results: list[ir.Value]) -> ir.Graph:
        self.graph.inputs.clear()
        self.graph.inputs.extend(inputs)
        return self.op.close_body(self.graph, results)


def live_states(
    engine: GradientEngine,
    body: ir.Graph,
    first_input: int,
    first_output: int,
    count: int,
    edges: list[int],
    gradients: Gradients,
    captured: list[ir.Value],
) -> list[int]:
    """Which of the `count` carried values both vary and matter, on some trip."""
    inputs, outputs = list(body.inputs[first_input:]), list(body.outputs[first_output:])
    nodes = ordering.ancestors(body, outputs)
    varied = {inputs[edge] for edge in edges}
    while True:
        reached = activity.analyse(engine, nodes, [*varied, *captured]).varied
        if not (more := {x for x, y in zip(inputs[:count], outputs) if y in reached} - varied):
            break
        varied |= more
    useful = {y for y, g in zip(outputs, gradients) if g is not None}
    while True:
        read = {*useful, *(v for node in ordering.ancestors(body, useful) for v in ordering.operands(node))}
        if not (more := {y for x, y in zip(inputs[:count], outputs) if x in read} - useful):
            break
        useful |= more
    return [index for index in range(count) if inputs[index] in varied and outputs[index] in useful]
