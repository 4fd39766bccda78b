"""Exports the tensors that the user's rules added with `weight` or `state`, for which the model has no place."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from rewriter.io import tensors
from rewriter.ir import schemas
from rewriter.ir.program import Program
from rewriter.lang.rulesets import RuleSet
from rewriter.pipeline.job import Job
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import APPLY, attempt


def rewritten(model: ir.Model, rules: Sequence[RuleSet]) -> tuple[ir.Model, dict[str, ir.Value]]:
    """The model as the forward rules leave it, and the tensors that they added, as plain initializers."""

    def work(job: Job) -> tuple[ir.Model, dict[str, ir.Value]]:
        APPLY.until("prepare").run(job).program.updates.clear()
        graph = APPLY.since("publish").until("tidy").run(job).program.graph
        added = {name: value for name, value in job.engine.op.states.items() if value.uses()}
        graph.inputs[:] = [value for value in graph.inputs if value not in job.engine.op.states.values()]
        return job.program.model, added

    return attempt(model, Options(rules=tuple(rules), no_grad=True), work)


def place_for(model: ir.Model, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """Adds an initializer of the tensor's type and shape, which no node reads. A tensor inside gives up the name."""
    Program(model).claim(value := ir.Value(), name)
    value.const_value = tensors.filled(tensor.shape.numpy(), tensor.dtype)
    model.graph.register_initializer(value)
    model.ir_version = max(model.ir_version, schemas.OVERRIDABLE_FROM)
    return value
