"""The training and evaluation models of an artifact folder: making them, and finding the forward part again."""

from __future__ import annotations

import base64
import os
import warnings
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from rewriter.compat import graphs
from rewriter.compat.errors import TrainingError, as_training_error
from rewriter.model.weights import STATISTIC
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import opened
from rewriter.pipeline.report import Report

_BUFFER, _FLAG, _RESET = "_grad.accumulation.buffer", "_grad.accumulation.out", "lazy_reset_grad"
_LONGEST_SETTING = 8  # the scales of a Resize or the pads of a Pad, whose values a gradient may need


class Forward(NamedTuple):
    model: onnx.ModelProto
    """Its first output is the loss, and its parameters are inputs."""
    trainable: list[str]
    is_old: bool
    """onnxruntime-training wrote the file, after fusing and renaming parts of the user's model."""


def pass_on(report: Report) -> None:
    """Old programs print no summary, so what changes their numbers comes as a Python warning."""
    for message in (*(note for note in report.notes if any(map(graphs.RULES.rules.get, note.rules))), *report.warnings):
        warnings.warn(str(message), stacklevel=4)


def derive(
    model: onnx.ModelProto, parameters: Sequence[onnx.TensorProto], trainable: Collection[str]
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The training and evaluation models for a forward model whose first output is the loss."""
    inputs = [graphs.like(tensor) for tensor in parameters]
    large = [graphs.like(t) for t in parameters if t.name in trainable or np.prod(t.dims) > _LONGEST_SETTING]
    light = graphs.with_inputs(model, large)
    wrt = [tensor.name for tensor in parameters if tensor.name in trainable]
    result = graphs.rewritten(light, **({"loss": model.graph.output[0].name, "wrt": wrt} if wrt else {"no_grad": True}))
    pass_on(result.report)
    training = graphs.with_inputs(result.to_proto(), inputs)
    # A stored tensor that the training model holds anyway is not stored a second time.
    held = {tensor.name: graphs.like(tensor) for tensor in training.graph.initializer}
    shared = [held[t.name] for t in model.graph.initializer if held.get(t.name) == graphs.like(t)]
    forward = graphs.with_inputs(light, [*inputs, *shared]).SerializeToString(deterministic=True)
    packed = base64.b64encode(zlib.compress(forward)).decode()
    graphs.set_recipe(training, forward=packed, trainable=wrt, shared=graphs.names(shared))
    return training, graphs.with_inputs(for_evaluation(light), inputs)


def with_own_statistics(model: onnx.ModelProto) -> tuple[onnx.ModelProto, set[str]]:
    """The model with each running statistic as an initializer, and their names.

    An exporter that merges equal tensors makes a fresh running variance a copy of the scale. `apply` would split it
    off anew at each start, from the scale as trained by then, so that is done here, once for all artifacts.
    """
    with as_training_error():
        others = opened(ir.from_proto(model), Options(rules=(graphs.RULES,))).stored.others
    found = {value.name or "": value.const_value for value, what in others.items() if what == STATISTIC}
    computed = {name for node in model.graph.node for name in node.output}
    split = {name: tensor.numpy() for name, tensor in found.items() if name in computed and tensor is not None}
    return graphs.with_stored(model, split) if split else model, set(found)


def for_evaluation(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with standard operators and in evaluation mode; itself, at its own opset, if it is so already."""
    result = graphs.rewritten(model, no_grad=True, mode="eval")
    return result.to_proto() if result.report.rules else model


def read_evaluation(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The old tool switched `training_mode` off but left its outputs, which no checker or runtime accepts."""
    model = graphs.load(path)
    for node in model.graph.node:
        if any(attribute.name == "training_mode" and attribute.i == 0 for attribute in node.attribute):
            del node.output[1:]
    return model


def forward_part(path: str | os.PathLike[str]) -> Forward:
    model = graphs.load(path)
    if (recipe := graphs.recipe(model, path)) is not None and "forward" in recipe:
        try:
            forward = onnx.ModelProto.FromString(zlib.decompress(base64.b64decode(recipe["forward"])))
        except (ValueError, zlib.error) as error:
            raise TrainingError(f"{path} is damaged ({error}); generate the artifacts again") from None
        shared = set(recipe["shared"])
        weights = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name in shared}
        return Forward(graphs.with_weights(forward, weights), recipe["trainable"], False)
    inputs = graphs.names(model.graph.input)
    if _RESET not in inputs:
        raise TrainingError(f"{path} is no training model; pass the training_model.onnx that generate_artifacts wrote")
    outputs = [name for name in graphs.names(model.graph.output) if not name.endswith(_FLAG)]
    kept = {name for name in inputs if name != _RESET and not name.endswith(_BUFFER)}
    trainable = [name.removesuffix(_BUFFER) for name in inputs if name.endswith(_BUFFER)]
    return Forward(graphs.pruned(graphs.with_outputs(model, outputs), kept), trainable, True)
