"""Computes a tensor from a model that has no inputs."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from rewriter.runtime.execution import CannotRun, brief, session


def computed(model: onnx.ModelProto) -> Any:
    """By onnxruntime or, for a type that has no kernel there, by ONNX's reference. Raises `CannotRun`."""
    try:
        (array,) = session(model.SerializeToString(), (), optimise=False).run(None, {})
        return ir.tensor(array)
    except Exception as error:  # onnxruntime's errors share no base class
        failure = brief(error)
    try:
        (array,) = ReferenceEvaluator(model).run(None, {})
        return ir.tensor(array)
    except Exception:  # nor do the evaluator's
        raise CannotRun(failure) from None
