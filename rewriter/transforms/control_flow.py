"""Gradients through If, Scan and Loop.

The backward node's body computes the forward body again and differentiates that copy, so every rule applies inside
it. The forward node records only what cannot be computed again: each trip's carried values, and random draws.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from rewriter.base.diagnostics import Unknown
from rewriter.engine.selection import Gradients
from rewriter.engine.state import Engine
from rewriter.ir import copying, ordering
from rewriter.ir.copying import View
from rewriter.ir.facts import Fact
from rewriter.ir.program import describe
from rewriter.lang import bundle
from rewriter.transforms import recording, tangents
from rewriter.transforms.activity import Activity
from rewriter.transforms.bodies import Backward, Body, Terms, live_states

_BRANCHES = ("then_branch", "else_branch")


def differentiate(engine: Engine, node: ir.Node, gradients: Gradients, flow: Activity, backward: Backward) -> Terms:
    program = engine.program
    captured = [v for v in ordering.captured(node) if v in flow.varied and v not in program.stopped]
    with engine.op.inside(label=f"{describe(node)[-120:]}/gradient", share=True):
        terms = OPERATORS[node.op_type](engine, node, gradients, flow.edges[node], captured, backward)
    for value, term in terms:
        program.learn(term, program.fact(term)._replace(shape=program.fact(value).shape))
    return terms


def _if(
    engine: Engine, node: ir.Node, gradients: Gradients, edges: list[int], captured: list[ir.Value], backward: Backward
) -> Terms:
    op, program, condition = engine.op, engine.program, node.inputs[0]
    assert condition is not None
    forward = [node.attributes[name].value for name in _BRANCHES]
    drawn = recording.record_branches(engine, node, forward)
    known = program.fact(condition)
    branches, found = [Body(engine, backward), Body(engine, backward)], []
    for branch, graph, taken in zip(branches, forward, (True, False)):
        # The branch that is never taken need not even be valid for these shapes.
        dead = known.is_static and known.content != (taken,)
        found.append({} if dead else branch.differentiate(View.of(graph), [], drawn[graph], gradients, captured))
    reached = [value for value in captured if any(value in gradient for gradient in found)]
    if not reached:
        return []
    attributes = []
    for name, branch, gradient in zip(_BRANCHES, branches, found):
        attributes.append(ir.AttrGraph(name, branch.close([], [branch.or_zeros(gradient, v) for v in reached])))
    return list(zip(reached, op.node("", "If", [program.current(condition)], attributes, len(reached))))


def _scan(
    engine: Engine, node: ir.Node, gradients: Gradients, edges: list[int], captured: list[ir.Value], backward: Backward
) -> Terms:
    op, program, forward = engine.op, engine.program, node.attributes["body"].value
    inputs, outputs = [value for value in node.inputs if value], list(node.outputs)
    count = len(inputs) - node.attributes["num_scan_inputs"].value
    layouts = {
        side: list(
            zip(*(node.attributes.get_ints(f"scan_{side}_{kind}") or [0] * n for kind in ("axes", "directions")))
        )
        for side, n in (("input", len(inputs) - count), ("output", len(outputs) - count))
    }
    states = live_states(engine, forward, 0, 0, count, edges, gradients, captured)
    draws = recording.random_draws(engine, forward)
    stacks = recording.record_scan(engine, node, [*forward.inputs[:count], *draws])

    body = Body(engine, backward)
    scanned: list[tuple[ir.Value, ir.Value, int, int]] = []

    def each_trip(stack: ir.Value, like: ir.Value, axis: int = 0, direction: int = 0) -> ir.Value:
        scanned.append((stack, body.input_like(like, forward), axis, 1 - direction))
        return scanned[-1][1]

    arguments = [each_trip(stack, like) for stack, like in zip(stacks[:count], forward.inputs)]
    arguments += [
        each_trip(x, like, *at) for x, like, at in zip(inputs[count:], forward.inputs[count:], layouts["input"])
    ]
    given = {draw: each_trip(stack, draw) for draw, stack in zip(draws, stacks[count:])}
    carried = {index: body.input_like(forward.inputs[index], forward) for index in states}
    seeds = [carried.get(index) for index in range(count)]
    seeds += [
        g and each_trip(g, y, *at) for g, y, at in zip(gradients[count:], forward.outputs[count:], layouts["output"])
    ]
    sliced = [edge for edge in edges if edge >= count]
    found = body.differentiate(
        View.of(forward), arguments, given, seeds, [*(arguments[i] for i in (*states, *sliced)), *captured]
    )
    sliced = [edge for edge in sliced if arguments[edge] in found]
    sums = body.running_sums(found, captured)
    if not (states or sliced or sums):
        return []
    results = [*(body.or_zeros(found, arguments[i]) for i in states), *(after for _, after in sums.values())]
    results += [found[arguments[edge]] for edge in sliced]
    needed = body.reads(results)
    scanned = [entry for entry in scanned if entry[1] in needed] or scanned[:1]
    graph = body.close([*carried.values(), *(before for before, _ in sums.values()), *(s[1] for s in scanned)], results)
    starts = [gradients[i] or tangents.zeros_like(op, outputs[i]) for i in states]
    starts += [tangents.zeros_like(op, value) for value in sums]
    settings = {
        "scan_input_axes": [axis for _, _, axis, _ in scanned],
        "scan_input_directions": [direction for *_, direction in scanned],
        "scan_output_axes": [layouts["input"][edge - count][0] for edge in sliced],
        "scan_output_directions": [1 - layouts["input"][edge - count][1] for edge in sliced],
    }
    attributes = [ir.AttrGraph("body", graph), ir.AttrInt64("num_scan_inputs", len(scanned))]
    attributes += [ir.AttrInt64s(name, values) for name, values in settings.items() if any(values)]
    operands = [program.current(value) for value in (*starts, *(stack for stack, *_ in scanned))]
    targets = [*(inputs[i] if i in edges else None for i in states), *sums, *(inputs[edge] for edge in sliced)]
    return _terms(targets, op.node("", "Scan", operands, attributes, len(results)))


def _loop(
    engine: Engine, node: ir.Node, gradients: Gradients, edges: list[int], captured: list[ir.Value], backward: Backward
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
    results = [*(body.or_zeros(found, value) for value in wanted), *(after for _, after in sums.values())]
    if draws and not body.reads(results).isdisjoint(replayed):
        raise Unknown("its body both draws random numbers and reads a carried sequence")
    graph = body.close(
        [counter, condition, *carried.values(), *(before for before, _ in sums.values())], [condition, *results]
    )
    starts = [gradients[i] or tangents.zeros_like(op, program.current(outputs[i])) for i in states]
    starts += [tangents.zeros_like(op, value) for value in sums]
    operands = [trips, op.tensor(True), *map(program.current, starts)]
    targets = [*(inputs[i] if i in edges else None for i in states), *sums]
    return _terms(targets, op.node("", "Loop", operands, [ir.AttrGraph("body", graph)], len(results)))


def _terms(targets: Sequence[ir.Value | None], results: Sequence[ir.Value]) -> Terms:
    return [(target, result) for target, result in zip(targets, results) if target is not None]


OPERATORS = {"If": _if, "Scan": _scan, "Loop": _loop}
