"""Writes a model."""

from __future__ import annotations

import os

import onnx
import onnx_ir as ir

from rewriter.files import atomic_write


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside."""
    ir.external_data.load_to_model(model)
    return ir.to_proto(model)


def save(model: ir.Model, path: str | os.PathLike[str]) -> None:
    with atomic_write(path) as stream:
        stream.write(to_proto(model).SerializeToString(deterministic=True))
