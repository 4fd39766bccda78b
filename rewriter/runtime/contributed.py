"""The operators of onnxruntime's own domains, as the installed version describes them."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx_ir as ir

from rewriter.base.diagnostics import suggestion

DOMAINS = ("com.microsoft", "com.microsoft.nchwc", "com.microsoft.experimental", "com.ms.internal.nhwc")


@functools.cache
def _attributes() -> dict[str, dict[str, dict[str, str]]]:
    from onnxruntime.capi import onnxruntime_pybind11_state  # most runs of `apply` never need it

    found: dict[str, dict[str, dict[str, str]]] = {domain: {} for domain in DOMAINS}
    for schema in onnxruntime_pybind11_state.get_all_operator_schema():
        if schema.domain in found:
            found[schema.domain].setdefault(schema.name, {}).update(
                {n: a.type.name for n, a in schema.attributes.items()}
            )
    return found


def objection(domain: str, operator: str, attributes: Mapping[str, ir.Attr]) -> str:
    """Why onnxruntime would not load such a node, as far as names and the types of attributes show it."""
    if domain not in DOMAINS:
        near = suggestion(domain, DOMAINS) if domain.lower().startswith("com.mi") else ""
        return near and f"{domain}::{operator}, whose domain onnxruntime does not have; {near}"
    known = _attributes()[domain]
    if operator not in known:
        hint = suggestion(operator, known) or "the model needs a custom-op library or another runtime"
        return f"{domain}::{operator}, which onnxruntime does not have; {hint}"
    for name in (name for name in attributes if name not in known[operator]):
        hint = suggestion(name, known[operator]) or f"it has {', '.join(sorted(known[operator])) or 'none'}"
        return f"{domain}::{operator} with the attribute {name}, which onnxruntime does not know; {hint}"
    for name, attribute in attributes.items():
        if (wanted := known[operator][name]) != attribute.type.name:
            hint = "; write it with a point, as 1.0" * wanted.startswith("FLOAT")
            return f"{domain}::{operator} with {name} as {attribute.type.name}, where onnxruntime takes {wanted}{hint}"
    return ""
