"""The first stage: open the model and the rules, find what the flags name, and prepare the forward graph."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field

import onnx_ir as ir

from rewriter.autodiff import gradient_operator, reverse
from rewriter.compiler.context import Context
from rewriter.compiler.library import Library
from rewriter.diagnostics import RewriterError
from rewriter.engine import functions, worklist
from rewriter.engine.foreign import foreign_inference
from rewriter.engine.state import Engine
from rewriter.engine.upgrade import upgrade
from rewriter.graph import inference, loading, schemas
from rewriter.graph.program import Program, all_nodes, subgraphs
from rewriter.pipeline import names, weights
from rewriter.pipeline.options import Options
from rewriter.pipeline.report import Report
from rewriter.syntax.files import read_sources

_FIRINGS_PER_NODE, _SPARE_FIRINGS = 50, 50_000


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
    engine = Engine(op, library, strict, most_firings=_FIRINGS_PER_NODE * len(nodes) + _SPARE_FIRINGS)
    op.pullback = functools.partial(reverse.pullback, engine)
    op.program.foreign = foreign_inference(engine)
    return engine


def open_job(model: loading.ModelLike, options: Options, library: Library | None = None, strict: bool = False) -> Job:
    """Afterwards the graph has one opset and facts for every tensor; no rule of `prepare` has fired."""
    bundled = not options.no_grad or bool(options.mode or options.loss_fn)
    library = library or Library(read_sources(options.rules), bundled)
    loaded = loading.load(model)
    graph, opset = loaded.graph, loaded.opset_imports[""]
    if loaded.ir_version < 4:  # every initializer had to be listed, and none could be fed
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    engine = new_engine(loaded, library, options, strict)
    job, program = Job(engine, options, list(graph.inputs), list(graph.outputs)), engine.program
    job.report.nodes_before = sum(1 for _ in all_nodes(graph))
    if opset != program.opset:
        job.report.notes.append(f"raised the opset from {opset} to {program.opset}")
    _lift_initializers(graph)
    if functions.inline(engine, worklist.inner_first(graph), everything=False):
        loading.sort(graph)
    _find_named(job)
    inference.infer_graph(program, graph)
    _check_named(job)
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


def _find_named(job: Job) -> None:
    """This comes before inference, which may not read the stored value of anything that will be trained."""
    program, options = job.program, job.options
    job.requests = gradient_operator.find_requests(program)
    job.stored = weights.classify(job.engine)
    is_weight = set(job.stored.weights).__contains__
    prefer = (is_weight, weights.is_stored_float)
    job.frozen = set(names.matching(program, options.freeze, "--freeze"))
    job.named = [v for v in names.matching(program, options.wrt, "--wrt", prefer) if v not in job.frozen]
    if options.wrt and not job.named:
        raise RewriterError("--freeze takes out all that --wrt names, so nothing is left to differentiate")
    program.stopped.update(names.matching(program, options.stop, "--stop"))
    job.loss = None if options.loss is None else names.exactly(program, options.loss, "--loss")
    if not options.no_grad and (options.wrt or options.loss or options.loss_fn or not job.requests):
        job.named = [weights.as_initializer(program, value) for value in job.named]
        if not options.wrt:
            job.stored.weights = [
                v if v in job.frozen else weights.as_initializer(program, v) for v in job.stored.weights
            ]
    program.variable.update(job.named or (value for value in job.stored.weights if value not in job.frozen))
    program.variable.update(value for value, what in job.stored.others.items() if what == weights.STATISTIC)
    predictions = [names.exactly(program, name, "--prediction") for name in options.prediction]
    program.pinned.update([*job.named, *predictions, *filter(None, [job.loss])])


def _check_named(job: Job) -> None:
    program = job.program
    exact = set(job.options.wrt)
    for value in job.named:
        fact = program.fact(value)
        if not fact.is_float and value.name in exact:
            hint = (
                "to tune a quantised layer, add adapters with --lora"
                if value.is_initializer()
                else "only float tensors have one"
            )
            raise RewriterError(f"--wrt {value.name!r} is {fact}, so it has no gradient; {hint}")
    job.named = [value for value in job.named if program.fact(value).is_float]
    if job.options.wrt and not job.named:
        raise RewriterError(
            f"--wrt {', '.join(job.options.wrt)} matches no float tensor; to tune a quantised layer, use --lora"
        )
    for value in (*job.named, *filter(None, [job.loss])):
        if value.graph is not program.graph:
            raise RewriterError(f"{value.name!r} lies inside the body of an If, Loop or Scan; name a tensor outside it")
