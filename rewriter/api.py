"""`apply`, and its result."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Sequence

import onnx
import onnx_ir as ir

from rewriter.base import files
from rewriter.io import saving, tensor_files
from rewriter.io.loading import ModelLike
from rewriter.pipeline import optimization
from rewriter.pipeline.adapters import add_adapters
from rewriter.pipeline.differentiation import differentiate
from rewriter.pipeline.finishing import finish
from rewriter.pipeline.job import Job
from rewriter.pipeline.opening import attempt, prepare
from rewriter.pipeline.options import Options
from rewriter.pipeline.report import Report

Names = str | Iterable[str] | None
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
Watch = Callable[[str, Job], None]


class Result:
    """The model that `apply` made, and the `report` of what it did. Both ways to get it write the `state` file."""

    def __init__(self, model: ir.Model, report: Report, state: str | None = None) -> None:
        self._model, self._state_path = model, state
        self.report = report
        names = [*report.wrt, *report.updates, report.rate_input] if state else []
        self._state = optimization.take_stored(model, names)

    def to_proto(self) -> onnx.ModelProto:
        proto = saving.to_proto(self._model)
        self._save_state()
        return proto

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. The file that it came from is never overwritten."""
        with files.together() as batch:
            self._save_state(batch)
            saving.save(self._model, path, batch=batch)

    def _save_state(self, batch: files.Batch | None = None) -> None:
        if self._state_path is not None:
            tensor_files.save_tensors(self._state, self._state_path, keep=saving.sources(self._model), batch=batch)


def apply(
    model: ModelLike,
    *,
    loss: str | None = None,
    loss_fn: str | None = None,
    prediction: Names = None,
    wrt: Names = None,
    freeze: Names = None,
    stop: Names = None,
    rules: Paths = None,
    mode: str | None = None,
    no_grad: bool = False,
    jvp: bool = False,
    recompute: bool = False,
    class_weights: Sequence[float] | None = None,
    ignore_index: int | None = None,
    label_smoothing: float | None = None,
    pos_weight: float | Sequence[float] | None = None,
    class_axis: int | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    betas: Sequence[float] | None = None,
    epsilon: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    state: str | os.PathLike[str] | None = None,
    lora: Names = None,
    rank: int | None = None,
    seed: int | None = None,
) -> Result:
    """Add gradients to a model, which is left unchanged. The keywords mirror the flags of `rewriter apply`."""
    keywords = dict(locals())
    result = run(keywords.pop("model"), Options.of(**keywords))
    for message in result.report.warnings:
        warnings.warn(message, stacklevel=2)
    return result


def _ignore(stage: str, job: Job) -> None:
    pass


def run(model: ModelLike, options: Options, watch: Watch = _ignore) -> Result:
    def stages(job: Job) -> Result:
        run_stages(job, watch)
        return Result(finish(job), job.report, options.state)

    return attempt(model, options, stages)


def forward_stages(job: Job) -> None:
    optimization.lower_own_step(job)
    add_adapters(job)
    prepare(job)


def run_stages(job: Job, watch: Watch = _ignore) -> None:
    """All that lies between `open_job` and `finish`. `watch` sees the job between the stages."""
    watch("opened", job)
    forward_stages(job)
    watch("prepared", job)
    differentiate(job)
    watch("differentiated", job)
    optimization.optimize(job)
