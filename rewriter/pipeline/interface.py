"""The inputs and outputs of the result, and their declared types."""

from __future__ import annotations

import onnx_ir as ir

from rewriter.graph import facts
from rewriter.graph.facts import Fact
from rewriter.graph.program import Program
from rewriter.graph.sizes import Size
from rewriter.pipeline.job import Job


def _declared_shape(program: Program, fact: Fact) -> ir.Shape | None:
    """A symbolic size keeps its name where an input of the model gave it one."""

    def size(dim: int | Size | None) -> int | str | None:
        if not isinstance(dim, Size):
            return dim
        if dim.atom is None or dim.atom.kind != "axis" or dim.atom.operands[0].graph is not program.graph:
            return None
        source, axis = dim.atom.operands
        return (facts.declared(source).shape or {axis: None})[axis] if source.is_graph_input() else None

    return None if fact.shape is None else ir.Shape([size(dim) for dim in fact.shape])


def declare(program: Program, value: ir.Value, like: ir.Value | None = None) -> None:
    """Declare a value as `like` is declared. Where that is missing or false, declare what is proved of it."""
    like = like or value
    fact, stated = program.fact(like), facts.declared(like)
    public = like.is_graph_input() or like.is_graph_output()
    value.type = like.type if public and fact.dtype in (None, stated.dtype) else facts.onnx_type(fact)
    if public and stated.shape is not None and not facts.contradict(fact, stated):
        sizes = [size if not isinstance(size, int) or size >= 0 else None for size in like.shape or ()]
        value.shape = like.shape if None not in sizes else ir.Shape(sizes)
    else:
        value.shape = _declared_shape(program, fact)


def add_input_like(job: Job, like: ir.Value, name: str) -> ir.Value:
    value = job.engine.op.add_input(name, job.program.fact(like))
    declare(job.program, value, like)
    return value


def make_feedable(job: Job, value: ir.Value) -> None:
    if value.is_initializer() and not value.is_graph_input():
        declare(job.program, value)
        job.program.graph.inputs.append(value)


def add_output(job: Job, value: ir.Value, name: str | None = None, like: ir.Value | None = None) -> str:
    """Make `value` an output, under `name` if one is given. Returns the name that it got."""
    program, op = job.program, job.engine.op
    value = program.current(value)
    if name is not None:
        node = value.producer()
        is_ours = node in job.engine.origins and job.engine.origins[node].tensor is not None  # type: ignore[index]
        if value.is_graph_output() or value in program.pinned or not is_ours:
            with op.inside(label=name):
                value = op.copy(value)
        program.claim(value, name)
    declare(program, value, like)
    program.graph.outputs.append(value)
    return value.name or ""
