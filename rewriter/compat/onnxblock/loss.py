"""The loss blocks. They declare the target and the result; losses.rules has the formulas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from rewriter.compat import graphs
from rewriter.compat.errors import TrainingError
from rewriter.compat.onnxblock import editing
from rewriter.compat.onnxblock.blocks import Block

__all__ = ["BCEWithLogitsLoss", "CrossEntropyLoss", "L1Loss", "MSELoss"]


class _Loss(Block):
    _operator: str

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise TrainingError(f"reduction is mean, sum or none, not {reduction!r}")
        self._reduction = reduction

    def _add(
        self, terms: onnx.ValueInfoProto, target: onnx.ValueInfoProto, stored: Sequence[str], stem: str, **settings: Any
    ) -> str:
        """`terms` has the prediction's name, and the type of the loss before it is reduced."""
        if target.name not in graphs.tensor_names(self.base):
            self.base.graph.input.append(target)
        inputs, settings["reduction"] = [terms.name, target.name, *stored], self._reduction
        result = editing.renamed(
            terms, editing.add_node(self.base, self._operator, inputs, stem, editing.DOMAIN, **settings)
        )
        if self._reduction != "none":
            result.type.tensor_type.shape.CopyFrom(onnx.TensorShapeProto())
        self.base.graph.value_info.append(result)
        return result.name


class _Elementwise(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        prediction = editing.declaration(self.base, loss_input_name)
        stem = "loss" if self._reduction == "none" else f"reduce{self._reduction}_output"
        return self._add(prediction, editing.renamed(prediction, target_name), self._stored(), stem)

    def _stored(self) -> list[str]:
        return []


class MSELoss(_Elementwise):
    _operator = "MSELoss"


class L1Loss(_Elementwise):
    _operator = "L1Loss"


class BCEWithLogitsLoss(_Elementwise):
    _operator = "BCEWithLogitsLoss"

    def __init__(self, weight: Any = None, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction)
        self._weights = {"bceloss.weight": weight, "bceloss.pos_weight": pos_weight}

    def _stored(self) -> list[str]:
        return [editing.add_stored(self.base, stem, weight, None) for stem, weight in self._weights.items()]


class CrossEntropyLoss(_Loss):
    _operator = "CrossEntropyLoss"

    def __init__(self, weight: Any = None, reduction: str = "mean", ignore_index: int | None = None) -> None:
        super().__init__(reduction)
        self._weight, self._ignore_index = weight, ignore_index

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        terms = editing.declaration(self.base, scores_input_name)
        dims = terms.type.tensor_type.shape.dim
        if len(dims) < 2:
            raise TrainingError(f"CrossEntropyLoss needs scores of [batch, classes], which {terms.name!r} is not")
        given = graphs.declarations(self.base).get(labels_name)
        axis = _class_axis(_sizes(terms), given and _sizes(given))
        classes = dims.pop(axis).dim_value
        if self._weight is not None and classes and np.shape(self._weight) != (classes,):
            raise TrainingError(f"weight has the shape {np.shape(self._weight)}, but there are {classes} classes")
        labels = editing.renamed(terms, labels_name)
        labels.type.tensor_type.elem_type = onnx.TensorProto.INT64
        weight = editing.add_stored(self.base, "celoss.weight", self._weight, None)
        return self._add(terms, labels, [weight], "loss", class_axis=axis, ignore_index=self._ignore_index)


def _sizes(value: onnx.ValueInfoProto) -> list[int | str]:
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]


def _class_axis(scores: list[int | str], labels: list[int | str] | None) -> int:
    """The old block declared labels for classes on the last axis, and then read them on axis 1. Where both fit, it
    ran, and its axis is kept. Elsewhere the labels decide or, failing them, custom: [batch, sequence, classes]
    for three axes, and [batch, classes, height, width] for more."""
    last = len(scores) - 1
    if labels == [scores[0], *scores[2:]] or scores[1] == scores[last]:
        return 1
    return last if labels == scores[:last] or (last == 2 and isinstance(scores[last], int)) else 1
