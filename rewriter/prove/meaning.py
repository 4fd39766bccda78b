"""Finds what a model computes where it has custom operators: from local functions, kernels or decompositions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import onnx.version_converter

from rewriter.engine import functions, worklist
from rewriter.io import protos, saving
from rewriter.ir import ordering, schemas
from rewriter.lang.library import Library
from rewriter.lang.rules import Rule
from rewriter.pipeline.finishing import finish
from rewriter.pipeline.opening import open_job
from rewriter.pipeline.options import Options
from rewriter.prove.cases import Setup
from rewriter.runtime.arrays import Arrays
from rewriter.runtime.execution import CannotRun, run_stock
from rewriter.runtime.wide import Wide

_OLDEST_RUN = 7

Candidates = Callable[[str, schemas.OperatorId], list[Rule]]


class Meaningless(CannotRun):
    """Nothing says what a custom operator computes."""


class Meaning(NamedTuple):
    model: onnx.ModelProto
    """A model that runtimes can run."""
    function: Wide
    values: list[Any]
    defining: frozenset[Rule] = frozenset()
    """The decompositions that stand in for kernels, and so were compared with nothing."""


def view(library: Library, candidates: Candidates) -> Library:
    """The library, with other rules on offer."""
    changed = copy.copy(library)
    changed.candidates = candidates  # type: ignore[method-assign, assignment]
    return changed


def custom_operators(model: onnx.ModelProto) -> list[schemas.OperatorId]:
    keys = dict.fromkeys((node.domain, node.op_type) for node in protos.all_nodes(model.graph.node))
    return [key for key in keys if key not in schemas.versions()]


def evaluate(model: onnx.ModelProto, outputs: Sequence[str], feed: Arrays, setup: Setup) -> Meaning:
    """Raises `CannotRun`."""
    if next((entry.version for entry in model.opset_import if entry.domain == ""), _OLDEST_RUN) < _OLDEST_RUN:
        return _from_early_opset(model, outputs, feed, setup)
    if model.functions:
        model, _ = _expanded(model, setup, ())
    try:
        function = Wide(model, outputs, setup.kernels)
        return Meaning(model, function, function(feed))
    except CannotRun as failure:
        if not (custom := custom_operators(model)):
            raise
        unknown = [key for key in custom if f"{key[1]}(" in str(failure) and "not a registered" in str(failure)]
        unknown += [key for key in custom if key[0] == schemas.MARKER_DOMAIN and key not in unknown]
        if not unknown and "Could not find an implementation" not in str(failure):
            raise
    expanded, defining = _expanded(model, setup, unknown or custom)
    if not defining:
        raise Meaningless(
            f"nothing says what {schemas.operator_text(*(unknown or custom)[0])} computes; give it a decomposition, "
            "or name a model that has it as a function (--model) or a custom-op library (--custom-ops)"
        )
    if set(custom_operators(expanded)) >= set(custom):
        raise Meaningless(f"no decomposition of {schemas.operator_text(*(unknown or custom)[0])} fits every node")
    meaning = evaluate(expanded, outputs, feed, setup)
    return meaning._replace(defining=meaning.defining | defining)


def _from_early_opset(model: onnx.ModelProto, outputs: Sequence[str], feed: Arrays, setup: Setup) -> Meaning:
    """No runtime has these opsets. Where ONNX's own converter fails too, the upgrade rules are all that there is."""
    try:
        inferred = onnx.shape_inference.infer_shapes(model)
        _state_defaults(inferred)
        later = onnx.version_converter.convert_version(inferred, _OLDEST_RUN)
        run_stock(later, feed)
        return evaluate(later, outputs, feed, setup)
    except (RuntimeError, CannotRun, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        upgraded, defining = _expanded(model, setup, (), early=True)
        return evaluate(upgraded, outputs, feed, setup)._replace(defining=defining)


def _state_defaults(model: onnx.ModelProto) -> None:
    """The converter forgets that some defaults changed."""
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    for node in model.graph.node:
        old, new = (schemas.standard(node.domain, node.op_type, version) for version in (opset, _OLDEST_RUN))
        if old and old.schema and new:
            unstated = (old.attributes.keys() & new.attributes.keys()) - {a.name for a in node.attribute}
            changed = (name for name in sorted(unstated) if old.default(name) not in (None, new.default(name)))
            node.attribute.extend(old.schema.attributes[name].default_value for name in changed)


def _expanded(
    model: onnx.ModelProto, setup: Setup, operators: Sequence[schemas.OperatorId], early: bool = False
) -> tuple[onnx.ModelProto, frozenset[Rule]]:
    """The model with its functions inlined and these operators decomposed, and no other rule applied."""

    def candidates(kind: str, operator: schemas.OperatorId) -> list[Rule]:
        if kind == "upgrade" or (kind in ("prepare", "gradient") and operator in operators):
            return [rule for rule in setup.library.candidates(kind, operator) if operator in rule.operators]
        return []

    job = open_job(model, Options(no_grad=True), view(setup.library, candidates))
    engine, graph = job.engine, job.program.graph
    functions.inline(engine, worklist.inner_first(graph), everything=True)
    for phase in ("prepare", "gradient"):
        ordering.sort(graph)
        worklist.run(engine, phase, worklist.inner_first(graph))
    ordering.sort(graph)
    fired = frozenset(
        firing.rule for firing in engine.trace if firing.rule and (firing.rule.kind == "upgrade") == early
    )
    return saving.to_proto(finish(job)), fired
