"""Writes serialised nodes and arrays on one line, for messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rewriter.ir import schemas


def formula(nodes: Sequence[onnx.NodeProto], name: str, depth: int = 4) -> str:
    """How a tensor is computed, much as a rule would write it."""
    node = next((node for node in nodes if name in node.output), None)
    if node is None or not name:
        return name or "none"
    if node.op_type == "Constant":
        return _setting(helper.get_attribute_value(node.attribute[0]))
    parts = [formula(nodes, operand, depth - 1) for operand in node.input] if depth else ["..."]
    parts += [f"{a.name}={_setting(helper.get_attribute_value(a))}" for a in node.attribute]
    index = f"[{list(node.output).index(name)}]" if len(node.output) > 1 else ""
    return f"{schemas.operator_text(node.domain, node.op_type)}({', '.join(parts)}){index}"


def _setting(value: Any) -> str:
    if isinstance(value, onnx.TensorProto):
        return numbers(numpy_helper.to_array(value))
    if isinstance(value, bytes):
        return f'"{value.decode(errors="replace")}"'
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]"
    return f"{value:.6g}" if isinstance(value, int | float) else "..."


def numbers(array: np.ndarray, most: int = 24) -> str:
    """An array on one line."""
    if array.size > most:
        return f"{numbers(array.ravel()[:6])[:-1]}, ...] of shape {list(array.shape)}"
    if array.ndim:
        return f"[{', '.join(numbers(np.asarray(row)) for row in array)}]"
    return f"{array.item():.6g}" if isinstance(array.item(), float) else str(array.item()).lower()
