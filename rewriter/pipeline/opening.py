"""The first stage: open the model and the rules, find what the flags name, and prepare the forward graph."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

import onnx_ir as ir

from rewriter.base.diagnostics import ModelError, RewriterError, listed
from rewriter.engine import functions, worklist
from rewriter.engine.state import Engine
from rewriter.engine.upgrade import upgrade
from rewriter.io import loading
from rewriter.ir import facts, inference, ordering, schemas
from rewriter.ir.program import Program, all_nodes, describe, subgraphs
from rewriter.lang.files import read_sources
from rewriter.lang.library import Library
from rewriter.model import statistics
from rewriter.pipeline import choices, opsets, training_info
from rewriter.pipeline.job import Job, new_engine
from rewriter.pipeline.options import Options
from rewriter.runtime import loadable
from rewriter.transforms import gradient_operator, precision

Outcome = TypeVar("Outcome")


def open_job(model: loading.ModelLike, options: Options, library: Library | None = None, strict: bool = False) -> Job:
    """Afterwards the graph has one opset and facts for every tensor; no rule of `prepare` has fired."""
    return _open(loading.load(model), options, library, strict)


def attempt(model: loading.ModelLike, options: Options, stages: Callable[[Job], Outcome]) -> Outcome:
    """Open a job and run `stages` on it.

    An initializer that is also an input can be overridden, so no rule may count on its value. Some exporters list
    every initializer, axes and shapes too. If the stages fail on such a model, they run again with those fixed.
    """
    collecting = gc.isenabled()
    gc.disable()  # nearly all that a job makes stays alive, and searching it for garbage takes a quarter of the time
    try:
        return _attempt(model, options, stages)
    finally:
        if collecting:
            gc.enable()


def _attempt(model: loading.ModelLike, options: Options, stages: Callable[[Job], Outcome]) -> Outcome:
    loaded = loading.load(model)
    may_fix = loaded.ir_version >= schemas.OVERRIDABLE_FROM and any(map(_is_small_default, loaded.graph.inputs))
    try:
        job = _open(loaded, options)
        job.may_retry = may_fix
        return stages(job)
    except RewriterError:
        if not may_fix:
            raise
    return stages(_open(loading.load(model), options, fix_defaults=True))


def _open(
    loaded: ir.Model, options: Options, library: Library | None = None, strict: bool = False, fix_defaults: bool = False
) -> Job:
    learns = not options.no_grad or bool(options.mode or options.loss_fn or options.lora)
    library = library or Library(read_sources(options.rules), learns)
    graph, opset = loaded.graph, loaded.opset_imports[""]
    if loaded.ir_version < schemas.OVERRIDABLE_FROM:
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    training_info.merge(loaded, options)
    engine = new_engine(loaded, library, options, strict)
    job, program = Job(engine, options, list(graph.inputs), list(graph.outputs)), engine.program
    job.report.nodes_before = sum(1 for _ in all_nodes(graph))
    if opset != program.opset:
        job.report.notes.append(f"raised the opset from {opset} to {program.opset}")
    _lift_initializers(graph)
    if functions.inline(engine, worklist.inner_first(graph), everything=False):
        ordering.sort(graph)
    job.requests = _find_requests(program)
    if learns and not job.requests and (made := statistics.separate(engine)):
        job.report.notes.append(
            f"the exporter merged running statistics with equal tensors; split off {listed(made, 2)}"
        )
    patterns = choices.find(job)
    if fix_defaults:
        _fix_defaults(job)
    _infer(program)
    choices.check(job, patterns)
    _lower_opset(job)
    if learns and (halves := precision.widen(engine.op)) is not None:
        job.halves = halves
        job.report.notes.append("the model's 16-bit floats are computed in float32")
        ordering.sort(graph)
        inference.infer_graph(program, graph)
    start = len(program.emitted)
    upgrade(engine, list(worklist.inner_first(graph)))
    if len(program.emitted) > start:
        ordering.sort(graph)
    return job


def prepare(job: Job) -> None:
    """The user's forward rules go over the whole graph first, so that no bundled one takes a node from them."""
    engine, graph = job.engine, job.program.graph
    if job.options.mode == "train" and not _has_modes(engine):
        job.report.notes.append(
            "--mode train changes nothing, since the model has no Dropout or BatchNormalization; "
            "exporters remove those in eval mode"
        )
    if any(rule.kind == "prepare" for rule in engine.library.rules.values()):
        worklist.run(engine, "prepare", worklist.inner_first(graph), bundled=False)
        ordering.sort(graph)
    worklist.run(engine, "prepare", worklist.inner_first(graph))


def _has_modes(engine: Engine) -> bool:
    operators = {(node.domain, node.op_type) for node in all_nodes(engine.program.graph)}
    return any(rule.asks_for("mode") for key in operators for rule in engine.library.candidates("prepare", key))


def _lift_initializers(graph: ir.Graph) -> None:
    """A weight inside a body could not be fed. Names are unique by now."""
    for body in [body for node in all_nodes(graph) for body in subgraphs(node)]:
        for name, value in list(body.initializers.items()):
            if not (value.is_graph_input() or value.is_graph_output()):
                graph.register_initializer(body.initializers.pop(name))


def _find_requests(program: Program) -> dict[ir.Node, gradient_operator.Request]:
    requests = gradient_operator.find_requests(program)
    for node, request in requests.items():
        for value in (*request.xs, *request.zs, request.y):
            if value.graph is not program.graph and value.graph is not node.graph:
                raise ModelError(
                    f"the Gradient node {describe(node)!r} names {value.name!r}, which another subgraph defines; "
                    "give the tensors of each subgraph names of their own"
                )
    return requests


def _is_small_default(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size <= facts.LONGEST_CONTENT


def _fix_defaults(job: Job) -> None:
    program, kept = job.program, {*job.program.variable, *job.stored.weights}
    fixed = dict.fromkeys(value for value in job.inputs if _is_small_default(value) and value not in kept)
    if not fixed:
        return
    job.inputs = [value for value in job.inputs if value not in fixed]
    program.graph.inputs[:] = job.inputs
    shown = listed([value.name or "" for value in fixed], 3)
    job.report.warnings.append(f"the gradient needs fixed values, so these initializers are no longer inputs: {shown}")


def _infer(program: Program) -> None:
    """Where inference finds no rank, it takes the declared one. That will not do once the file has proved stale."""
    inference.infer_graph(program, program.graph)
    inner = [v for node in program.graph for v in node.outputs if v.shape is not None and not v.is_graph_output()]
    if any(facts.contradict(program.fact(value), facts.declared(value)) for value in inner):
        for value in inner:
            is_custom = program.signature(value.producer()).schema is None  # type: ignore[arg-type]
            value.shape = ir.Shape([None] * len(value.shape or ())) if is_custom else None
        inference.infer_graph(program, program.graph)


def _lower_opset(job: Job) -> None:
    """The opset and the IR version become ones that the installed onnxruntime loads."""
    model, opset = job.program.model, job.program.opset
    if (newest := loadable.opset(opset)) < opset:
        if newer := opsets.lower(job.program, newest):
            job.report.warnings.append(
                f"the result keeps opset {opset}, which {listed(newer)} needs; "
                f"{loadable.runtime_name()} loads up to {newest}"
            )
            return
        job.report.notes.append(f"lowered the opset from {opset} to {newest}, so that onnxruntime loads the result")
    version = loadable.ir_version(model.ir_version)
    if version < model.ir_version and version >= opsets.oldest_ir_version(newest):
        job.report.notes.append(
            f"lowered the IR version from {model.ir_version} to {version}, so that onnxruntime loads the result"
        )
        model.ir_version = version
