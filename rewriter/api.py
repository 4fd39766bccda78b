"""`apply`, `rewrite`, and the rule sets that both take."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from rewriter.io.loading import ModelLike
from rewriter.lang import given
from rewriter.lang import settings as declarations
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import APPLY, OUTLINED, attempt
from rewriter.pipeline.result import Result
from rewriter.pipeline.sequence import Passes

Names = str | Iterable[str] | None
Rules = given.Given | Iterable[given.Given] | None


def apply(
    model: ModelLike,
    *,
    loss: str | None = None,
    loss_fn: str | None = None,
    prediction: Names = None,
    wrt: Names = None,
    freeze: Names = None,
    stop: Names = None,
    rules: Rules = None,
    mode: str | None = None,
    no_grad: bool = False,
    jvp: bool = False,
    recompute: bool = False,
    optimizer: str | None = None,
    lr: float | None = None,
    clip_norm: float | None = None,
    state: str | os.PathLike[str] | None = None,
    lora: Names = None,
    rank: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    functions: bool = False,
    **declared: Any,
) -> Result:
    """Add gradients to a model, which is left unchanged. The keywords mirror the flags of `rewriter apply`."""
    keywords = {key: value for key, value in locals().items() if key not in ("model", "functions", "declared")}
    for key in declared.keys() - declarations.bundled().keys():
        raise TypeError(f"apply() got an unexpected keyword argument {key!r}")
    return _announced(run(model, Options.of(**keywords, **declared), OUTLINED if functions else APPLY))


def _with_declared_settings(signature: inspect.Signature) -> inspect.Signature:
    *own, _ = signature.parameters.values()
    added = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in declarations.bundled())
    return signature.replace(parameters=[*own, *added])


apply.__signature__ = _with_declared_settings(inspect.signature(apply))  # type: ignore[attr-defined]


def run(model: ModelLike, options: Options, passes: Passes = APPLY) -> Result:
    job = attempt(model, options, passes.run)
    return Result(job.program.model, job.report, options.state)


def _announced(result: Result) -> Result:
    for message in result.report.warnings:
        warnings.warn(str(message), stacklevel=3)
    return result
