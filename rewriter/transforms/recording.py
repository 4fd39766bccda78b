"""Makes a forward If, Scan or Loop give out what its gradient cannot compute again."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from rewriter.base.diagnostics import Unknown
from rewriter.engine import firing, selection
from rewriter.ir import bodies, inference, ordering
from rewriter.ir.facts import Fact
from rewriter.ir.program import subgraphs
from rewriter.transforms.phases import DECOMPOSE
from rewriter.transforms.state import GradientEngine


def _random_nodes(engine: GradientEngine, body: ir.Graph) -> list[ir.Node]:
    nodes = ordering.ancestors(body, body.outputs)
    inner = [found for node in nodes for graph in subgraphs(node) for found in _random_nodes(engine, graph)]
    return inner + [node for node in nodes if engine.program.signature(node).is_random]


def random_draws(engine: GradientEngine, body: ir.Graph) -> list[ir.Value]:
    """The random tensors of a body. A decomposition rule first parts an operator's draw from its arithmetic."""
    for node in _random_nodes(engine, body):
        if match := selection.choose(engine, engine.under(DECOMPOSE).candidates(node), node):
            firing.rewrite(engine, match, DECOMPOSE)
    nodes = _random_nodes(engine, body)
    if any(node.graph is not body for node in nodes):
        raise Unknown("a body inside its body draws random numbers")
    return [value for node in nodes for value in node.outputs if firing.is_used(engine, value)]


def _give_out(engine: GradientEngine, body: ir.Graph, values: Sequence[ir.Value]) -> None:
    with engine.op.inside(body):
        body.outputs.extend(engine.op.copy(value) for value in values)
    body.meta["traced"] = True  # its facts stand


def _extend(engine: GradientEngine, node: ir.Node, count: int) -> list[ir.Value]:
    first = len(node.outputs)
    engine.program.extend_outputs(node, first + count)
    engine.program.spare_outputs.pop(node, None)
    inference.infer(engine.program, node, only_new=True)
    return list(node.outputs[first:])


def record_branches(
    engine: GradientEngine, node: ir.Node, branches: list[ir.Graph]
) -> dict[ir.Graph, dict[ir.Value, ir.Value]]:
    """For each branch, the outputs of the If that hold its draws. The other branch puts a zero there."""
    op, program = engine.op, engine.program
    draws = [draw for branch in branches for draw in random_draws(engine, branch)]
    for branch in branches:
        with op.inside(branch):
            zeros = [
                op.tensor(0, program.fact(draw).dtype, [1] * len(program.fact(draw).shape or ())) for draw in draws
            ]
        _give_out(engine, branch, [draw if draw.graph is branch else zero for draw, zero in zip(draws, zeros)])
    recorded = _extend(engine, node, len(draws))
    return {branch: {d: r for d, r in zip(draws, recorded) if d.graph is branch} for branch in branches}


def record_scan(engine: GradientEngine, node: ir.Node, values: Sequence[ir.Value]) -> list[ir.Value]:
    """A stack of each value's trips."""
    _give_out(engine, node.attributes["body"].value, values)
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attributes:
            node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].value, *[0] * len(values)])
    return _extend(engine, node, len(values))


def record_loop(
    engine: GradientEngine, node: ir.Node, values: Sequence[ir.Value]
) -> tuple[ir.Value, dict[ir.Value, ir.Value]]:
    """The number of trips, and each value's trips: a stack if its shape never changes, else a sequence."""
    op, program, body = engine.op, engine.program, node.attributes["body"].value
    shapes = {value: bodies.outside(program, value, body).shape for value in values}
    stacked = [value for value, shape in shapes.items() if shape is not None and None not in shape]
    ragged = [value for value in values if value not in stacked]
    count, start = len(body.inputs) - 2, len(program.emitted)
    starts = [op.tensor(0), *(op("SequenceEmpty", dtype=program.fact(value).dtype) for value in ragged)]
    counter, *sequences = (op.body_input(body, program.fact(value)._replace(content=None)) for value in starts)
    with op.inside(body, share=False):
        carried = [op("Add", counter, 1), *(op("SequenceInsert", s, value) for s, value in zip(sequences, ragged))]
        for index, value in enumerate(carried):
            body.outputs.insert(1 + count + index, op.copy(value))
    _give_out(engine, body, stacked)
    inputs = [*node.inputs, *[None] * (2 + count - len(node.inputs)), *starts]
    results = op.node("", "Loop", inputs, [node.attributes.pop("body")], len(body.outputs) - 1)
    trips, *records = results[count : count + len(starts)]
    program.learn(trips, Fact(ir.DataType.INT64, ()))
    own = [*results[:count], *results[count + len(starts) :]]
    firing.replace(engine, node, own, program.emitted[start:])
    return trips, dict(zip([*ragged, *stacked], [*records, *results[len(results) - len(stacked) :]]))
