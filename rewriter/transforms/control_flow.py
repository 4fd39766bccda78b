"""Gradients through If, Scan and Loop.

The backward node's body computes the forward body again and differentiates that copy, so every rule applies inside
it. The forward node records only what cannot be computed again: each trip's carried values, and random draws.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from rewriter.base.diagnostics import Unknown
from rewriter.ir import copying, ordering
from rewriter.ir.copying import View
from rewriter.ir.facts import Fact
from rewriter.ir.program import describe
from rewriter.lang import bundle
from rewriter.transforms import recording, tangents
from rewriter.transforms.activity import Activity
from rewriter.transforms.bodies import Backward, Body, Sums, Terms, live_states
from rewriter.transforms.state import GradientEngine, Gradients

_BRANCHES = ("then_branch", "else_branch")


def differentiate(
    engine: GradientEngine, node: ir.Node, gradients: Gradients, flow: Activity, backward: Backward
) -> Terms:
    program = engine.program
    captured = [v for v in ordering.captured(node) if v in flow.varied and v not in program.stopped]
    with engine.op.inside(label=f"{describe(node)[-120:]}/gradient", share=True):
        terms = OPERATORS[node.op_type](engine, node, gradients, flow.edges[node], captured, backward)
    for value, term in terms:
        program.learn(term, program.fact(term)._replace(shape=program.fact(value).shape))
    return terms


def _if(
    engine: GradientEngine,
    node: ir.Node,
    gradients: Gradients,
    edges: list[int],
    captured: list[ir.Value],
    backward: Backward,
) -> Terms:
    op, program, condition = engine.op, engine.program, node.inputs[0]
    assert condition is not None
    forward = [node.attributes[name].value for name in _BRANCHES]
    drawn = recording.record_branches(engine, node, forward)
    if (known := program.fact(condition)).is_static and known.content:
        # The other branch need not even be valid for these shapes.
        taken, inline = forward[not known.content[0]], Body(engine, backward, op.graph)
        return list(inline.differentiate(View.of(taken), [], drawn[taken], gradients, captured).items())
    branches = [Body(engine, backward), Body(engine, backward)]
    found = [b.differentiate(View.of(g), [], drawn[g], gradients, captured) for b, g in zip(branches, forward)]
    reached = [value for value in captured if any(value in gradient for gradient in found)]
    if not reached:
        return []
    attributes = []
    for name, branch, gradient in zip(_BRANCHES, branches, found):
        attributes.append(ir.AttrGraph(name, branch.close([], [branch.or_zeros(gradient, v) for v in reached])))
    return list(zip(reached, op.node("", "If", [program.current(condition)], attributes, len(reached))))


class _Layout(NamedTuple):
    """How a Scan walks along one of its inputs or outputs."""

    axis: int = 0
    direction: int = 0

    def reversed(self) -> _Layout:
        return _Layout(self.axis, 1 - self.direction)


def _layouts(node: ir.Node, side: str, count: int) -> list[_Layout]:
    columns = (node.attributes.get_ints(f"scan_{side}_{kind}") or [0] * count for kind in ("axes", "directions"))
    return list(map(_Layout, *columns))


def _layout_attributes(side: str, layouts: list[_Layout]) -> list[ir.Attr]:
    columns = zip(("axes", "directions"), zip(*layouts))
    return [ir.AttrInt64s(f"scan_{side}_{kind}", list(values)) for kind, values in columns if any(values)]


class _ScanBody(Body):
    """The body of a Scan that takes the forward one's trips in reverse."""

    def __init__(self, engine: GradientEngine, backward: Backward, forward: ir.Graph) -> None:
        super().__init__(engine, backward)
        self.forward = forward
        self.stacks: dict[ir.Value, tuple[ir.Value, _Layout]] = {}
        """What each scanned input of the body is a slice of."""

    def each_trip(self, stack: ir.Value, like: ir.Value, layout: _Layout | None = None) -> ir.Value:
        piece = self.input_like(like, self.forward)
        self.stacks[piece] = stack, (layout or _Layout()).reversed()
        return piece

    def emit(
        self, carried: dict[ir.Value, ir.Value], results: list[ir.Value], layouts: list[_Layout]
    ) -> list[ir.Value]:
        """`carried` gives each carried input its start. `layouts` are those of the results that are stacked."""
        needed = self.reads(results)
        pieces = [piece for piece in self.stacks if piece in needed] or [next(iter(self.stacks))]
        stacks, walks = zip(*(self.stacks[piece] for piece in pieces))
        attributes = [
            ir.AttrGraph("body", self.close([*carried, *pieces], results)),
            ir.AttrInt64("num_scan_inputs", len(pieces)),
            *_layout_attributes("input", list(walks)),
            *_layout_attributes("output", layouts),
        ]
        operands = list(map(self.program.current, (*carried.values(), *stacks)))
        return list(self.op.node("", "Scan", operands, attributes, len(results)))


def _scan(
    engine: GradientEngine,
    node: ir.Node,
    gradients: Gradients,
    edges: list[int],
    captured: list[ir.Value],
    backward: Backward,
) -> Terms:
    forward = node.attributes["body"].value
    inputs, outputs = list(filter(None, node.inputs)), list(node.outputs)
    count = len(inputs) - node.attributes["num_scan_inputs"].value
    reading, writing = _layouts(node, "input", len(inputs) - count), _layouts(node, "output", len(outputs) - count)
    states = live_states(engine, forward, 0, 0, count, edges, gradients, captured)
    draws = recording.random_draws(engine, forward)
    stacks = recording.record_scan(engine, node, [*forward.inputs[:count], *draws])

    body = _ScanBody(engine, backward, forward)
    arguments = list(map(body.each_trip, stacks[:count], forward.inputs))
    arguments += map(body.each_trip, inputs[count:], forward.inputs[count:], reading)
    given = dict(zip(draws, map(body.each_trip, stacks[count:], draws)))
    carried = {index: body.input_like(forward.inputs[index], forward) for index in states}
    seeds = list(map(carried.get, range(count)))
    seeds += [g and body.each_trip(g, y, at) for g, y, at in zip(gradients[count:], forward.outputs[count:], writing)]
    sliced = [edge for edge in edges if edge >= count]
    wanted = [arguments[index] for index in (*states, *sliced)]
    found = body.differentiate(View.of(forward), arguments, given, seeds, [*wanted, *captured])

    sliced = [edge for edge in sliced if arguments[edge] in found]
    sums = body.running_sums(found, captured)
    if not (states or sliced or sums):
        return []
    results = _carried_results(body, found, wanted[: len(states)], sums) + [found[arguments[edge]] for edge in sliced]
    starts = _carried_starts(engine, carried, gradients, outputs, sums)
    made = body.emit(starts, results, [reading[edge - count].reversed() for edge in sliced])
    return _terms([*_carried_targets(inputs, states, edges, sums), *(inputs[edge] for edge in sliced)], made)


def _loop(
    engine: GradientEngine,
    node: ir.Node,
    gradients: Gradients,
    edges: list[int],
    captured: list[ir.Value],
    backward: Backward,
) -> Terms:
    op, program, forward = engine.op, engine.program, node.attributes["body"].value
    inputs, outputs, carried_inputs = node.inputs[2:], list(node.outputs), list(forward.inputs[2:])
    count, edges = len(inputs), [edge - 2 for edge in edges]
    states = live_states(engine, forward, 2, 1, count, edges, gradients, captured)
    draws = recording.random_draws(engine, forward)
    forward_outputs = list(forward.outputs[1:])
    tensors = [value for value in carried_inputs if not program.fact(value).containers]
    original = View.of(forward)
    trips, records = recording.record_loop(engine, node, [*tensors, *draws])

    body = Body(engine, backward)
    counter, condition = body.input(Fact(ir.DataType.INT64, ())), body.input(Fact(ir.DataType.BOOL, ()))
    carried = {index: body.input_like(carried_inputs[index], forward) for index in states}
    with op.inside(body.graph):
        trip = op("Sub", op("Sub", trips, 1), counter)
        saved = {value: body.entry(record, trip, value, forward) for value, record in records.items()}
        replayed: Sequence[ir.Value] = ()
        if len(tensors) < count:  # a sequence cannot be recorded in a sequence, so if one is needed, run up to it
            again = ir.AttrGraph("body", copying.copy_body(op, original, {}))
            replayed = op.node("", "Loop", [trip, op.tensor(True), *inputs], [again], len(outputs))
        arguments = [
            bundle.prelude(op, "reshape_like", *pair) for pair in zip((trip, op.tensor(True)), original.inputs)
        ]
        arguments += [saved.get(value) or replayed[index] for index, value in enumerate(carried_inputs)]
        seeds = [None, *(carried.get(index) for index in range(count))]
        seeds += [g and body.entry(g, trip, y, forward) for g, y in zip(gradients[count:], forward_outputs[count:])]
    wanted = [arguments[2 + index] for index in states]
    found = body.differentiate(original, arguments, {d: saved[d] for d in draws}, seeds, [*wanted, *captured])
    sums = body.running_sums(found, captured)
    if not (states or sums):
        return []
    results = _carried_results(body, found, wanted, sums)
    if draws and not body.reads(results).isdisjoint(replayed):
        raise Unknown("its body both draws random numbers and reads a carried sequence")
    starts = _carried_starts(engine, carried, gradients, outputs, sums)
    graph = body.close([counter, condition, *starts], [condition, *results])
    operands = [trips, op.tensor(True), *map(program.current, starts.values())]
    made = op.node("", "Loop", operands, [ir.AttrGraph("body", graph)], len(results))
    return _terms(_carried_targets(inputs, states, edges, sums), made)


# A backward Scan or Loop carries the gradient of each live state, and then the running sums.


def _carried_starts(
    engine: GradientEngine, carried: dict[int, ir.Value], gradients: Gradients, outputs: list[ir.Value], sums: Sums
) -> dict[ir.Value, ir.Value]:
    """Each carried input of the backward body, with its value on the first trip."""
    op, current = engine.op, engine.program.current
    starts = {value: gradients[i] or tangents.zeros_like(op, current(outputs[i])) for i, value in carried.items()}
    return starts | {before: tangents.zeros_like(op, value) for value, (before, _) in sums.items()}


def _carried_results(body: Body, found: dict[ir.Value, ir.Value], states: list[ir.Value], sums: Sums) -> list[ir.Value]:
    return [*(body.or_zeros(found, value) for value in states), *(after for _, after in sums.values())]


def _carried_targets(
    inputs: Sequence[ir.Value | None], states: list[int], edges: list[int], sums: Sums
) -> list[ir.Value | None]:
    """Whose gradient each carried value is at the end. A state may be live though its start does not vary."""
    return [*(inputs[index] if index in edges else None for index in states), *sums]


def _terms(targets: Sequence[ir.Value | None], results: Sequence[ir.Value]) -> Terms:
    return [(target, result) for target, result in zip(targets, results) if target is not None]


OPERATORS = {"If": _if, "Scan": _scan, "Loop": _loop}
