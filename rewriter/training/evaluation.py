"""Puts an exported model into eval mode, at its own opset, so that it predicts what a trainer does."""

from __future__ import annotations

import onnx_ir as ir

from rewriter.engine import functions, worklist
from rewriter.engine.passes import Pass
from rewriter.engine.state import Engine
from rewriter.ir import ordering
from rewriter.ir.program import all_nodes
from rewriter.lang.library import Library
from rewriter.pipeline import draws, opening
from rewriter.pipeline.job import new_engine
from rewriter.pipeline.options import Options
from rewriter.transforms.phases import PREPARE

_MODES = {"dropout_eval", "batch_norm_eval", *draws.MASK_RULES}
_RULES = {*_MODES, "bernoulli_as_specified"}


def switch(model: ir.Model) -> bool:
    """Returns whether it was in train mode. A model with nothing to change keeps its nodes and its functions."""
    engine, pass_ = _open(model)
    if not (_has_candidates(pass_, model.graph) or _has_inner_candidates(pass_, model)):
        return False
    if _has_inner_candidates(pass_, model):  # a function's mode may come from its caller
        trial = _open(model.clone())
        _inline(trial[0])
        if not _run(*trial):
            return False
        _inline(engine)
    _run(engine, pass_)
    return any(firing.name in _MODES for firing in engine.trace)


def bare_draws(model: ir.Model) -> list[str]:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return draws.bare(_engine(model, set()), (node for graph in graphs for node in all_nodes(graph)))


def _engine(model: ir.Model, rules: set[str]) -> Engine:
    return new_engine(model, Library(()).only(lambda rule: rule.name in rules), Options(mode="eval"), least=0)


def _open(model: ir.Model) -> tuple[Engine, Pass]:
    """The rules for masks start at operators that every model has, so they are left out where nothing is drawn."""
    engine = _engine(model, _RULES if bare_draws(model) else _RULES - draws.MASK_RULES)
    return engine, engine.under(PREPARE)


def _has_candidates(pass_: Pass, graph: ir.Graph) -> bool:
    return any(map(pass_.candidates, all_nodes(graph)))


def _has_inner_candidates(pass_: Pass, model: ir.Model) -> bool:
    return any(_has_candidates(pass_, function.graph) for function in model.functions.values())


def _inline(engine: Engine) -> None:
    graph = engine.program.graph
    functions.inline(engine, ordering.inner_first(graph), everything=False)
    ordering.settle(engine.program, graph)
    engine.program.model.functions.clear()


def _run(engine: Engine, pass_: Pass) -> bool:
    """Whether a node was switched."""
    program, before = engine.program, len(engine.trace)
    read = [value for value in program.graph.initializers.values() if value.uses()]
    opening.infer(program)
    worklist.run(engine, pass_)
    if fired := len(engine.trace) > before:
        ordering.settle(program, program.graph)
        for value in read:  # such as a Dropout's ratio; runtimes warn of an initializer that nothing reads
            if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                del program.graph.initializers[value.name or ""]
    return fired
