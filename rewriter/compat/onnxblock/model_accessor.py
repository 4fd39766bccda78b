"""The model that blocks are building on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

import onnx

from rewriter.compat.errors import TrainingError, as_training_error
from rewriter.runtime.execution import kernel_library

_OPSET = 21  # what onnxruntime-training's onnx gave by default; today's default is too new for any runtime
_current: ContextVar[ModelAccessor | None] = ContextVar("onnxblock", default=None)


class ModelAccessor:
    def __init__(self, model: onnx.ModelProto, model_path: str | None = None) -> None:
        self.model, self._path = model, model_path

    @property
    def has_path(self) -> bool:
        return self._path is not None

    @property
    def path(self) -> str:
        if self._path is None:
            raise TrainingError("this model has no path; give one to onnxblock.base")
        return self._path


def current() -> onnx.ModelProto:
    if (accessor := _current.get()) is None:
        raise TrainingError("a block needs a model to build on; call it inside `with onnxblock.base(model):`")
    return accessor.model


@contextlib.contextmanager
def base(model: onnx.ModelProto, model_path: str | None = None) -> Iterator[ModelAccessor]:
    """Blocks that are called inside add to a copy of `model`."""
    if _current.get() is not None:
        raise TrainingError("onnxblock.base and empty_base cannot be nested; leave the outer one first")
    if not isinstance(model, onnx.ModelProto):
        raise TrainingError(f"onnxblock.base takes an onnx.ModelProto, not {type(model).__name__}")
    accessor = ModelAccessor(onnx.ModelProto(), model_path)
    accessor.model.CopyFrom(model)
    if model_path is not None:
        onnx.load_external_data_for_model(accessor.model, os.path.dirname(model_path))
    token = _current.set(accessor)
    try:
        yield accessor
    finally:
        _current.reset(token)


def empty_base(opset_version: int | None = None) -> contextlib.AbstractContextManager[ModelAccessor]:
    """Blocks that are called inside build a model from nothing."""
    graph, opsets = onnx.GraphProto(name="graph"), [onnx.helper.make_opsetid("", opset_version or _OPSET)]
    return base(onnx.helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="rewriter"))


@contextlib.contextmanager
def custom_op_library(custom_op_library_path: str | os.PathLike[str]) -> Iterator[str | os.PathLike[str]]:
    """Checks that the library loads. Deriving a gradient runs no kernel, so only a Module's session needs it."""
    with as_training_error():
        kernel_library(custom_op_library_path)
    yield custom_op_library_path
