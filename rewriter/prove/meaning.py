"""Finds what a model computes where it has custom operators: from local functions, kernels or decompositions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
import onnx.version_converter

from rewriter.engine import functions, worklist
from rewriter.io import protos, saving
from rewriter.ir import ordering, schemas
from rewriter.lang.rules import Rule
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import CLOSING, opened
from rewriter.prove.cases import Setup
from rewriter.runtime.arrays import Arrays
from rewriter.runtime.execution import CannotRun, run_stock
from rewriter.runtime.wide import Wide
from rewriter.transforms.phases import DECOMPOSE, POLICIES, PREPARE, UPGRADE

_OLDEST_RUN = 7


class Meaningless(CannotRun):
    """Nothing says what a custom operator computes."""

    code = "meaningless"


class Meaning(NamedTuple):
    model: onnx.ModelProto
    """A model that runtimes can run."""
    function: Wide
    values: list[Any]
    defining: frozenset[Rule] = frozenset()
    """The decompositions that stand in for kernels, and so were compared with nothing."""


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

    def admits(rule: Rule) -> bool:
        return rule.kind == UPGRADE.phase or (
            POLICIES.get(rule.kind) in defining and not wanted.isdisjoint(rule.operators)
        )

    wanted, defining = set(operators), (PREPARE, DECOMPOSE)
    job = opened(model, Options(no_grad=True), setup.library.only(admits))
    engine, graph = job.engine, job.program.graph
    functions.inline(engine, ordering.inner_first(graph), everything=True)
    for policy in defining:
        nodes = [node for node in ordering.in_order(job.program) if (node.domain, node.op_type) in wanted]
        worklist.sweep(engine, engine.under(policy), nodes)
    fired = frozenset(
        firing.rule for firing in engine.trace if firing.rule and (firing.rule.kind == UPGRADE.phase) == early
    )
    return saving.to_proto(CLOSING.run(job).program.model), fired
