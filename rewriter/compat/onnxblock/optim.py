"""The optimizer blocks. They hold settings; the formulas are rules."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.compat import graphs, optimizer_model
from rewriter.compat.errors import TrainingError, WrongValue
from rewriter.compat.onnxblock.blocks import Block
from rewriter.compat.onnxblock.onnxblock import ForwardBlock, Parameters

__all__ = ["SGD", "AdamW", "ClipGradNorm"]


class ClipGradNorm(Block):
    """As `clip_grad` of an optimizer, scales all gradients so that their joint norm is at most `max_norm`."""

    def __init__(self, max_norm: float) -> None:
        super().__init__()
        if not max_norm > 0:
            raise WrongValue(f"max_norm must be above 0, not {max_norm}")
        self._max_norm = float(max_norm)

    def build(self, gradients_name: str) -> str:
        raise TrainingError(
            "ClipGradNorm cannot stand alone, since no standard operator changes its input in place; "
            "pass it as clip_grad to AdamW or SGD"
        )


class _Optimizer(ForwardBlock):
    def __init__(self, settings: optimizer_model.Settings, clip_grad: ClipGradNorm | None) -> None:
        super().__init__()
        if clip_grad is not None and type(clip_grad).build is not ClipGradNorm.build:
            raise TrainingError(
                f"clip_grad is a ClipGradNorm, not {type(clip_grad).__name__}: there is no sequence of gradients "
                "for another block to work on; edit Parameter.grad before the step instead"
            )
        self._settings = settings if clip_grad is None else settings | {"clip_norm": clip_grad._max_norm}

    def build(self, parameters: Parameters) -> tuple[str, ...]:
        if self.base.graph.node:
            raise TrainingError("an optimizer is a model of its own; call it inside `with onnxblock.empty_base():`")
        self.base.CopyFrom(optimizer_model.derive(parameters[0], self._settings))
        return tuple(graphs.names(self.base.graph.output))


class AdamW(_Optimizer):
    """The AdamW of onnxruntime-training, which is not PyTorch's."""

    def __init__(
        self,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clip_grad: ClipGradNorm | None = None,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise WrongValue(f"betas are two numbers from 0 up to, but not including, 1; got {betas}")
        super().__init__(optimizer_model.adamw(bias_correction, betas, eps, weight_decay), clip_grad)


class SGD(_Optimizer):
    def __init__(self, clip_grad: ClipGradNorm | None = None) -> None:
        super().__init__({"optimizer": "sgd"}, clip_grad)
