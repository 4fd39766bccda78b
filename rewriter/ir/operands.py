"""A node's operands as shape reasoning sees them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rewriter.ir.facts import Fact
from rewriter.ir.schemas import Signature
from rewriter.ir.sizes import Size, leaves, length

Shapes = list[list[Any]]
"""One shape for each output of a node. A size that is None keeps what ONNX inferred."""
UNPREDICTABLE = ...
"""In `Shapes`, a size on which runtimes disagree, or ONNX is wrong. It is read from the tensor when the model runs."""


class Undetermined(Exception):
    """A shape or content rule needs something that is not known."""


@dataclass(frozen=True)
class Operands:
    signature: Signature
    inputs: tuple[Fact | None, ...]
    attributes: dict[str, Any]
    output_count: int

    def __post_init__(self) -> None:
        # PyTorch exports STFT's signal without its last axis. onnxruntime accepts that, and a rule mends it later.
        schema, first = self.signature.schema, self.inputs[0] if self.inputs else None
        if schema and schema.name == "STFT" and first and first.shape and len(first.shape) == 2:
            object.__setattr__(self, "inputs", (first._replace(shape=(*first.shape, 1)), *self.inputs[1:]))

    def fact(self, index: int) -> Fact:
        if index >= len(self.inputs) or (fact := self.inputs[index]) is None:
            raise Undetermined
        return fact

    def shape(self, index: int = 0) -> list[Any]:
        if (shape := self.fact(index).shape) is None:
            raise Undetermined
        return list(shape)

    def entries(self, name: str, default: Any = None) -> Any:
        """An attribute, or an input's flat content with None for each entry that comes from data."""
        index = self.signature.position(name)
        if index is None:
            value = self.attributes.get(name, getattr(self.signature.attributes.get(name), "default", None))
            return default if value is None else value
        if index >= len(self.inputs) or (fact := self.inputs[index]) is None:
            return default
        if fact.content is not None:
            return [None if _from_data(entry) else entry for entry in fact.content]
        if fact.shape is None or not all(isinstance(size, int) and size <= 64 for size in fact.shape):
            raise Undetermined
        return [None] * (fact.shape[0] if fact.shape else 1)

    def static(self, name: str, default: Any = None) -> Any:
        """Like `entries`, for a setting that must be wholly known."""
        value = self.entries(name, default)
        if isinstance(value, list) and any(entry is None or isinstance(entry, Size) for entry in value):
            raise Undetermined
        return value


def _from_data(entry: Any) -> bool:
    return isinstance(entry, Size) and any(atom.kind == "entry" for atom in leaves(entry))


def lengths(entries: list[Any]) -> list[Any]:
    """The entries of a tensor that gives a shape, as sizes."""
    return [None if entry is None else length(entry) for entry in entries]
