"""Moves weights between TensorProtos and a checkpoint file."""

from __future__ import annotations

import os

import onnx

from rewriter.compat import checkpoint_file, graphs
from rewriter.compat.errors import TrainingError
from rewriter.compat.onnxblock.onnxblock import Parameters


def save_checkpoint(
    parameters: Parameters, path_to_checkpoint: str | os.PathLike[str], nominal_checkpoint: bool = False
) -> None:
    """`parameters` are the trainable and the frozen ones. A nominal checkpoint has their names but no values."""
    if parameters is None or len(parameters) != 2:
        raise TrainingError("parameters is the pair (trainable, frozen) that TrainingBlock.parameters returns")
    trainable, frozen = ({t.name: onnx.numpy_helper.to_array(t) for t in tensors} for tensors in parameters)
    checkpoint_file.write(checkpoint_file.Checkpoint(trainable, frozen, nominal_checkpoint), path_to_checkpoint)


def load_checkpoint_to_model(path_to_checkpoint: str | os.PathLike[str], model: onnx.ModelProto) -> None:
    """Give each initializer of `model` the value of that name in the checkpoint. On an error nothing changes."""
    saved = checkpoint_file.read(path_to_checkpoint)
    if saved.nominal:
        raise TrainingError(f"{path_to_checkpoint} is a nominal checkpoint, which holds no values")
    weights = saved.trainable | saved.frozen
    stored = [tensor for tensor in model.graph.initializer if tensor.name in weights]
    if weights and not stored:
        raise TrainingError(f"the model has no initializer that {path_to_checkpoint} names, such as {min(weights)!r}")
    loaded = [onnx.numpy_helper.from_array(weights[tensor.name], tensor.name) for tensor in stored]
    for tensor, new in zip(stored, loaded):
        if graphs.like(tensor) != graphs.like(new):
            was, comes = (onnx.helper.printable_type(graphs.like(t).type) for t in (tensor, new))
            raise TrainingError(f"{tensor.name!r} is {was} in the model, but {comes} in {path_to_checkpoint}")
    for tensor, new in zip(stored, loaded):
        tensor.CopyFrom(new)
