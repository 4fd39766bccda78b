"""What a standard operator's node must have before anything can be inferred from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx

from rewriter.ir import schemas


class Outline(NamedTuple):
    signature: schemas.Signature
    input_counts: range
    types: dict[str, int]
    """Of the attributes."""
    required: tuple[str, ...]

    def problem(self, node: onnx.NodeProto) -> str | None:
        given = {attribute.name: attribute.type for attribute in node.attribute}
        for name, kind in given.items():
            if kind and kind != self.types.get(name, kind):
                return wrong_type(name, self.types[name], kind)
        if "keepdims" in given and any(a.name == "keepdims" and a.i not in (0, 1) for a in node.attribute):
            return "takes keepdims as 0 or 1"  # runtimes disagree on other numbers
        for name in self.required:
            if name not in given:
                return f"lacks its attribute {name}"
        return self._operands(node) if onnx.AttributeProto.GRAPH in given.values() else None

    def _operands(self, node: onnx.NodeProto) -> str | None:
        """Of the other operators, ONNX's inference says this."""
        if unknown := [attribute.name for attribute in node.attribute if attribute.name not in self.types]:
            return f"has no attribute {unknown[0]}"
        if len(node.input) not in self.input_counts:
            return f"cannot take {len(node.input)} inputs"
        for index, name in enumerate(node.input):
            if not name and not ((formal := self.signature.formal(index)) and formal.optional):
                return f"lacks its input {index}"
        return None if node.output else "has no output"


def wrong_type(name: str, wanted: int, given: int) -> str:
    kinds = (onnx.AttributeProto.AttributeType.Name(kind) for kind in (wanted, given))
    return "takes the attribute {} as {}, not as {}".format(name, *kinds)


def of(domain: str, name: str, opsets: Mapping[str, int]) -> Outline | None:
    """None for an operator without a schema, and for Gradient, whose schema hand-built files bend."""
    signature = schemas.standard(domain, name, opsets.get(domain, 1))
    if signature is None and domain == "":  # it may be used ahead of its opset
        signature = next(iter(schemas.history((domain, name))), None)
    if signature is None or signature.schema is None or (domain, name) == schemas.GRADIENT_OPERATOR:
        return None
    schema, types = signature.schema, {key: int(spec.type or 0) for key, spec in signature.attributes.items()}
    required = tuple(key for key in types if schema.attributes[key].required)
    return Outline(signature, range(schema.min_input, schema.max_input + 1), types, required)
