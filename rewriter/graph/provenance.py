"""What an exporter recorded of the program that a model came from: its modules, and its parameters' names."""

from __future__ import annotations

import re

import onnx_ir as ir

_SCOPES = "pkg.torch.onnx.name_scopes"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_NUMBERED = re.compile(r"onnx::\w+_\d+")  # how PyTorch's older exporter names a weight that it transposed or fused


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


def module_of(node: ir.Node) -> str | None:
    """The dotted name of the module that ran a node. Only PyTorch's newer exporter records it."""
    return next(reversed(_quoted(node.metadata_props.get(_SCOPES, ""))[:-1]), None)


def scope_of(node: ir.Node) -> list[str]:
    """Outermost first. Other exporters put it in the node's name."""
    if modules := _quoted(node.metadata_props.get(_SCOPES, ""))[:-1]:
        inner = [name.removeprefix(f"{outer}.") for outer, name in zip(["", *modules], modules)]
        return [name for name in inner if name]
    return [part for part in (node.name or "").split("/")[:-1] if part]


def parameters(graph: ir.Graph) -> set[str]:
    """The names of the program's parameters; empty where they are not recorded."""
    return set(re.findall(r": PARAMETER target='([^']*)'", graph.metadata_props.get(_SIGNATURE, "")))


def is_no_parameter(value: ir.Value, known: set[str]) -> bool:
    """Whether a stored tensor is recorded as a buffer, or as made of constants alone. `known` are the parameters."""
    if not known or value.name in known:
        return False
    if _FOLDED_FROM in value.metadata_props:
        return known.isdisjoint(_quoted(value.metadata_props[_FOLDED_FROM]))
    return value.metadata_props.get(_KIND) in ("BUFFER", "CONSTANT_TENSOR")


def former_names(value: ir.Value, known: set[str]) -> list[str]:
    """The parameters that a stored tensor was made of, where export left it with no more than a number.

    The older exporter does not say. There the name is that of the module that reads it, with `.weight`, or `.bias`
    for a vector.
    """
    if value.name in known:
        return []
    if _FOLDED_FROM in value.metadata_props:
        return [name for name in _quoted(value.metadata_props[_FOLDED_FROM]) if name in known]
    if value.const_value is None or not _NUMBERED.match(value.name or ""):
        return []
    last = "weight" if len(value.const_value.shape) > 1 else "bias"
    paths = (_dotted(scope) for node, _ in value.uses() if (scope := scope_of(node)))
    return list(dict.fromkeys(f"{path}.{last}" for path in paths))


def _dotted(scope: list[str]) -> str:
    """A Sequential's name comes again in those of its members: `mlp/mlp.0` is the module `mlp.0`."""
    return ".".join(part for part, after in zip(scope, [*scope[1:], ""]) if not after.startswith(f"{part}."))
