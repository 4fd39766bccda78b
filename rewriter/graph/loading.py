"""Opens a model, without changing the caller's and without reading external weights."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from rewriter.diagnostics import RewriterError
from rewriter.graph import ordering, schemas
from rewriter.graph.program import all_nodes, describe, subgraphs

ModelLike = str | os.PathLike[str] | onnx.ModelProto | ir.Model


def load(model: ModelLike) -> ir.Model:
    """A private copy of the model, with its nodes in dependency order."""
    if isinstance(model, ir.Model):
        loaded = model.clone()
    elif isinstance(model, onnx.ModelProto):
        loaded = ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))
    elif isinstance(model, str | os.PathLike):
        loaded = _read(Path(model))
    else:
        raise RewriterError(f"a model is a path, an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")
    if "ai.onnx" in loaded.opset_imports:
        loaded.opset_imports.setdefault("", loaded.opset_imports.pop("ai.onnx"))
    if (opset := loaded.opset_imports.setdefault("", schemas.OLDEST_TARGET)) > schemas.NEWEST_OPSET:
        raise RewriterError(
            f"the model has opset {opset}, but the newest known here is {schemas.NEWEST_OPSET}; upgrade onnx"
        )
    for node in all_nodes(loaded.graph):
        for value in node.inputs:
            if (
                value is not None
                and value.producer() is None
                and not (value.is_graph_input() or value.is_initializer())
            ):
                raise RewriterError(f"node {describe(node)!r} reads {value.name!r}, which nothing defines")
    sort(loaded.graph)
    return loaded


def _read(path: Path) -> ir.Model:
    try:
        return ir.load(path)
    except OSError as error:
        raise RewriterError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:
        raise RewriterError(f"{path} is not an ONNX model: {error}") from None


def sort(graph: ir.Graph) -> None:
    """Put a graph and its bodies in dependency order, keeping every node."""
    ordering.arrange(graph, ordering.ancestors(graph, [value for node in graph for value in node.outputs[:1]]))
    for node in graph:
        for body in subgraphs(node) if node.attributes else ():
            sort(body)
