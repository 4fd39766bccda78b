"""`apply`, and its result."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from rewriter.diagnostics import RewriterError
from rewriter.graph import saving
from rewriter.graph.loading import ModelLike
from rewriter.pipeline.differentiation import differentiate
from rewriter.pipeline.finishing import finish
from rewriter.pipeline.job import open_job, prepare
from rewriter.pipeline.options import Options
from rewriter.pipeline.report import Report

Names = str | Iterable[str] | None
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


class Result:
    """The model that `apply` made, and the `report` of what it did."""

    def __init__(self, model: ir.Model, report: Report, source: Path | None) -> None:
        self._model, self._source = model, source
        self.report = report

    def to_proto(self) -> onnx.ModelProto:
        return saving.to_proto(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. The file that it came from is never overwritten."""
        if self._source is not None and os.path.exists(path) and self._source.exists() and self._source.samefile(path):
            raise RewriterError(f"{path} is the input model, which is never overwritten; choose another name")
        saving.save(self._model, path)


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
) -> Result:
    """Add gradients to a model, which is left unchanged. The keywords mirror the flags of `rewriter apply`."""
    keywords = dict(locals())
    return run(keywords.pop("model"), Options.of(**keywords))


def run(model: ModelLike, options: Options) -> Result:
    job = open_job(model, options)
    prepare(job)
    differentiate(job)
    return Result(finish(job), job.report, Path(model).absolute() if isinstance(model, str | os.PathLike) else None)
