"""The place of a node among the modules of the program that it was exported from."""

from __future__ import annotations

import re

import onnx_ir as ir

_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"


def scope_of(node: ir.Node) -> list[str]:
    """Outermost first. PyTorch's newer exporter records it in metadata; the others put it in the node's name."""
    if modules := re.findall(r"'([^']*)'", node.metadata_props.get(_TORCH_SCOPES, ""))[:-1]:
        inner = [name.removeprefix(f"{outer}.") for outer, name in zip(["", *modules], modules)]
        return [name for name in inner if name]
    return [part for part in (node.name or "").split("/")[:-1] if part]
