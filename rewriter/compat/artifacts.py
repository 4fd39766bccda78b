"""`generate_artifacts`: from a forward model to the files that `api` trains with."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx

from rewriter.base import files
from rewriter.base.diagnostics import listed
from rewriter.compat import graphs, onnxblock, optimizer_model
from rewriter.compat.errors import TrainingError, WrongType

__all__ = ["LossType", "OptimType", "generate_artifacts"]

AnyPath = str | bytes | os.PathLike[str]


class LossType(enum.Enum):
    """Each is the block of that name in `onnxblock.loss`, with its defaults."""

    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(enum.Enum):
    """Each is the block of that name in `onnxblock.optim`, with its defaults."""

    AdamW = 1
    SGD = 2


class _WithLoss(onnxblock.TrainingBlock):
    def build(self, loss: onnxblock.Block, operands: Sequence[str], extra: Sequence[str]) -> list[str]:
        made = loss(*operands)
        return [*([made] if isinstance(made, str) else made or ()), *extra]


def generate_artifacts(
    model: onnx.ModelProto | str | os.PathLike[str],
    requires_grad: Iterable[str] | None = None,
    frozen_params: Iterable[str] | None = None,
    loss: LossType | onnxblock.Block | None = None,
    optimizer: OptimType | onnxblock.Block | None = None,
    artifact_directory: AnyPath | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: AnyPath | None = None,
    additional_output_names: Iterable[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Iterable[str] | None = None,
) -> None:
    """Write training_model.onnx, eval_model.onnx, checkpoint and, with an optimizer, optimizer_model.onnx.

    The loss gets `loss_input_names`, or else all the model's outputs; with no loss, the first of those is the loss.
    The checkpoint holds `requires_grad` and `frozen_params`, and any other initializer stays in the models.
    Nothing is written until all of them are derived.
    """
    if not isinstance(model, onnx.ModelProto | str | os.PathLike):
        raise TrainingError(f"model is an onnx.ModelProto or a path, not {type(model).__name__}")
    source = None if isinstance(model, onnx.ModelProto) else os.fspath(model)
    forward = model if isinstance(model, onnx.ModelProto) else graphs.load(model)
    loss_block, optimizer_block = _loss_block(loss), _optimizer_block(optimizer)
    trainable, frozen = _names(requires_grad, "requires_grad"), _names(frozen_params, "frozen_params")
    if both := sorted(set(trainable) & set(frozen)):
        raise TrainingError(f"both requires_grad and frozen_params name {listed(both)}; keep each in one list")
    block = _WithLoss()
    for name in (*trainable, *frozen):
        block.requires_grad(name, name not in frozen)
    operands = _names(loss_input_names, "loss_input_names") or graphs.names(forward.graph.output)
    library = None if custom_op_library is None else Path(os.fsdecode(custom_op_library))
    registered = contextlib.nullcontext() if library is None else onnxblock.custom_op_library(library)
    with onnxblock.base(forward, source), registered:
        block(loss_block, operands, _names(additional_output_names, "additional_output_names"))
    models = dict(zip(("training_model", "eval_model"), block.to_model_proto()))
    if optimizer_block is not None:
        with onnxblock.empty_base() as built:
            optimizer_block(block.parameters())
        optimizer_model.settings_of(built.model, f"the graph of {type(optimizer_block).__name__}")
        models["optimizer_model"] = built.model

    folder = Path(os.fsdecode(artifact_directory or "."))
    paths = {name: folder / f"{prefix}{name}.onnx" for name in models}
    written = [*paths.values(), folder / f"{prefix}checkpoint"]
    written += [folder / f"{prefix}nominal_checkpoint"] if nominal_checkpoint else []
    written += [path.with_suffix(".ort") for path in paths.values() if ort_format]
    for read in graphs.files_of(source) if source else ():
        if any(files.same_file(path, read) for path in written):
            raise TrainingError(f"an artifact would overwrite the model {read}; give another directory or prefix")
    try:
        paths["eval_model"].parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TrainingError(f"cannot make the directory {folder}: {error.strerror}") from None
    for name, made in models.items():
        graphs.save(made, paths[name])
    onnxblock.save_checkpoint(block.parameters(), folder / f"{prefix}checkpoint")
    if nominal_checkpoint:
        onnxblock.save_checkpoint(block.parameters(), folder / f"{prefix}nominal_checkpoint", True)
    for path in paths.values() if ort_format else ():
        _compile(path, library)


def _names(given: Any, argument: str) -> list[str]:
    items = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    if isinstance(given, str) or not all(isinstance(item, str) for item in items):
        raise TrainingError(f"{argument} is a list of names, not {given!r}")
    return items


def _loss_block(loss: object) -> onnxblock.Block:
    if loss is None:
        return onnxblock.blocks.PassThrough()
    block = getattr(onnxblock.loss, loss.name)() if isinstance(loss, LossType) else loss
    if not isinstance(block, onnxblock.Block):
        raise TrainingError(f"loss is a LossType or an onnxblock.Block of rewriter.compat, not {loss!r}")
    return block


def _optimizer_block(optimizer: object) -> onnxblock.Block | None:
    block = getattr(onnxblock.optim, optimizer.name)() if isinstance(optimizer, OptimType) else optimizer
    if not (block is None or isinstance(block, onnxblock.Block)):
        raise WrongType(f"optimizer is an OptimType or an onnxblock.Block of rewriter.compat, not {optimizer!r}")
    return block


def _compile(path: Path, library: Path | None) -> None:
    from onnxruntime.tools.convert_onnx_models_to_ort import OptimizationStyle, convert_onnx_models_to_ort

    try:
        convert_onnx_models_to_ort(
            path, path.parent, optimization_styles=[OptimizationStyle.Fixed], custom_op_library_path=library
        )
    except Exception as error:
        raise TrainingError(f"onnxruntime cannot put {path} into its own format: {error}") from None
