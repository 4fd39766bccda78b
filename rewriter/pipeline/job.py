"""The first stage: open the model and the rules, find what the flags name, and prepare the forward graph."""

from __future__ import annotations

import dataclasses
import functools
import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar

import onnx_ir as ir

from rewriter.autodiff import gradient_operator, reverse
from rewriter.compiler.context import Context
from rewriter.compiler.library import Library
from rewriter.diagnostics import RewriterError, listed
from rewriter.engine import functions, worklist
from rewriter.engine.foreign import foreign_inference
from rewriter.engine.state import Engine
from rewriter.engine.upgrade import upgrade
from rewriter.graph import facts, inference, loading, schemas
from rewriter.graph.program import Program, all_nodes, describe, subgraphs
from rewriter.pipeline import names, opsets, precision, statistics, training_info, weights
from rewriter.pipeline.options import Options
from rewriter.pipeline.report import Report
from rewriter.syntax.files import read_sources

_FIRINGS_PER_NODE, _SPARE_FIRINGS = 50, 50_000
_OVERRIDABLE_FROM = 4  # before this IR version, every initializer had to be listed as an input and none could be fed

Outcome = TypeVar("Outcome")


@dataclass(eq=False)
class Job:
    """One run of `apply`. Rewriting replaces tensors, so read those held here through `program.current`."""

    engine: Engine
    options: Options
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    """The model's own inputs and outputs."""
    report: Report = field(default_factory=Report)
    stored: weights.Stored = field(default_factory=weights.Stored)
    named: list[ir.Value] = field(default_factory=list)
    """What `--wrt` names."""
    frozen: set[ir.Value] = field(default_factory=set)
    requests: dict[ir.Node, gradient_operator.Request] = field(default_factory=dict)
    loss: ir.Value | None = None
    gradients: dict[ir.Value, ir.Value] = field(default_factory=dict)
    halves: precision.Halves = field(default_factory=dict)
    declared: set[ir.Value] = field(default_factory=set)
    """The added inputs and outputs whose types are declared already."""
    may_retry: bool = False
    """Whether a failure leads to a second attempt, with more of the model fixed."""

    @property
    def program(self) -> Program:
        return self.engine.program


def new_engine(model: ir.Model, library: Library, options: Options, strict: bool = False) -> Engine:
    """An engine for a loaded model, whose opset it raises to the oldest that rules may count on."""
    nodes, opset = list(all_nodes(model.graph)), model.opset_imports[""]
    model.opset_imports[""] = max(opset, schemas.OLDEST_TARGET)
    for node in nodes:
        node.version = opset if node.domain == "" and opset < schemas.OLDEST_TARGET else None
    op = Context(Program(model, library.declarations), dataclasses.asdict(options))
    size = max(len(nodes), model.meta.get(loading.NODES, 0))
    engine = Engine(op, library, strict, most_firings=_FIRINGS_PER_NODE * size + _SPARE_FIRINGS)
    op.pullback = functools.partial(reverse.pullback, engine)
    op.program.foreign = foreign_inference(engine)
    return engine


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
    may_fix = loaded.ir_version >= _OVERRIDABLE_FROM and any(map(_is_small_default, loaded.graph.inputs))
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
    if loaded.ir_version < _OVERRIDABLE_FROM:
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    training_info.merge(loaded, options)
    engine = new_engine(loaded, library, options, strict)
    job, program = Job(engine, options, list(graph.inputs), list(graph.outputs)), engine.program
    job.report.nodes_before = sum(1 for _ in all_nodes(graph))
    if opset != program.opset:
        job.report.notes.append(f"raised the opset from {opset} to {program.opset}")
    _lift_initializers(graph)
    if functions.inline(engine, worklist.inner_first(graph), everything=False):
        loading.sort(graph)
    job.requests = _find_requests(program)
    if learns and not job.requests and (made := statistics.separate(engine)):
        job.report.notes.append(
            f"the exporter merged running statistics with equal tensors; split off {listed(made, 2)}"
        )
    patterns = _find_named(job)
    if fix_defaults:
        _fix_defaults(job)
    _infer(program)
    _check_named(job, patterns)
    _lower_opset(job)
    if learns and (halves := precision.widen(engine.op)) is not None:
        job.halves = halves
        job.report.notes.append("the model's 16-bit floats are computed in float32")
        loading.sort(graph)
        inference.infer_graph(program, graph)
    start = len(program.emitted)
    upgrade(engine, list(worklist.inner_first(graph)))
    if len(program.emitted) > start:
        loading.sort(graph)
    return job


def prepare(job: Job) -> None:
    """The user's forward rules go over the whole graph first, so that no bundled one takes a node from them."""
    engine, graph = job.engine, job.program.graph
    if any(rule.kind == "prepare" for rule in engine.library.rules.values()):
        worklist.run(engine, "prepare", worklist.inner_first(graph), bundled=False)
        loading.sort(graph)
    worklist.run(engine, "prepare", worklist.inner_first(graph))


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
                raise RewriterError(
                    f"the Gradient node {describe(node)!r} names {value.name!r}, which another subgraph defines; "
                    "give the tensors of each subgraph names of their own"
                )
    return requests


def _find_named(job: Job) -> dict[str, list[ir.Value]]:
    """This comes before inference, which may not read the stored value of anything that will be trained.

    Returns what each pattern of `--wrt` matches.
    """
    program, options = job.program, job.options
    stored = job.stored = weights.classify(job.engine)
    prefer = (set(stored.weights).__contains__, weights.is_quantised, weights.is_stored_float)
    wanted = {pattern: names.matching(program, [pattern], "--wrt", prefer) for pattern in options.wrt}
    named = dict.fromkeys(value for values in wanted.values() for value in values)
    _freeze(job, named or {*stored.weights, *(() if stored.weights else job.inputs)})
    job.named = [value for value in named if value not in job.frozen]
    if options.wrt and not job.named:
        raise RewriterError("--freeze takes out all that --wrt names, so nothing is left to differentiate")
    program.stopped.update(names.matching(program, options.stop, "--stop"))
    loss = None if options.loss is None else names.exactly(program, options.loss, "--loss")
    predictions = [names.exactly(program, name, "--prediction") for name in options.prediction]
    running = [value for value, what in stored.others.items() if what == weights.STATISTIC]
    if options.mode == "train" or not options.no_grad:
        running = [weights.as_initializer(program, value) for value in running]
    trained = job.named or [value for value in stored.weights if value not in job.frozen and not options.lora]
    if not options.no_grad and (options.wrt or options.loss or options.loss_fn or not job.requests):
        for value in filter(weights.is_stored_float, trained):
            weights.as_initializer(program, value)
        _note_merged(job, trained)
    job.named, stored.weights, trained = ([*map(program.current, v)] for v in (job.named, stored.weights, trained))
    stored.others = {program.current(value): what for value, what in stored.others.items()}
    job.loss = loss and program.current(loss)
    program.variable.update([*trained, *running])
    program.pinned.update([*trained, *map(program.current, predictions), *filter(None, [job.loss])])
    return wanted


def _freeze(job: Job, candidates: Collection[ir.Value]) -> None:
    for pattern in job.options.freeze:
        hits = names.matching(job.program, [pattern], "--freeze")
        job.frozen.update(hits)
        if not job.options.lora and not any(value in candidates or value in job.stored.others for value in hits):
            shown = listed([value.name or "" for value in hits], 2)
            job.report.warnings.append(
                f"--freeze {pattern!r} changes nothing: it matches {shown}, but no tensor that would get a gradient"
            )


def _note_merged(job: Job, trained: list[ir.Value]) -> None:
    merged = [value.name or "" for value in trained if len(value.uses()) > 1 and weights.copies(value)]
    if merged := [name for name in merged if job.program.names[name].is_initializer()]:
        job.report.notes.append(
            f"Identity nodes share {listed(merged, 2)} among layers, which train as one; if the exporter merged "
            "weights that are merely equal, export in training mode"
        )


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
    opset, loadable = job.program.opset, opsets.NEWEST_LOADABLE
    if opset <= loadable:
        return
    if newer := opsets.lower(job.program):
        job.report.warnings.append(
            f"the result keeps opset {opset}, which {listed(newer)} needs; onnxruntime 1.32 loads up to {loadable}"
        )
    else:
        job.report.notes.append(f"lowered the opset from {opset} to {loadable}, so that onnxruntime loads the result")


def _check_named(job: Job, patterns: dict[str, list[ir.Value]]) -> None:
    program = job.program
    for pattern, values in patterns.items():
        first, *_ = values = [program.current(value) for value in values]
        if not any(program.fact(value).is_float or value in job.frozen for value in values):
            what = "is" if first.name == pattern else f"matches no float tensor: {first.name!r} is"
            hint = "only float tensors have one"
            if weights.stored_tensor(first) is not None:
                hint = "to tune a quantised layer, add LoRA adapters with --lora"
            raise RewriterError(f"--wrt {pattern!r} {what} {program.fact(first)}, so it has no gradient; {hint}")
    job.named = [value for value in job.named if program.fact(value).is_float]
    if patterns and not job.named:
        raise RewriterError("--freeze takes out every float tensor that --wrt names, so none is left to differentiate")
    for value in (*job.named, *filter(None, [job.loss]), *(program.names[name] for name in job.options.prediction)):
        if value.graph is not program.graph:
            raise RewriterError(f"{value.name!r} lies inside the body of an If, Loop or Scan; name a tensor outside it")
