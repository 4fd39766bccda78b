"""Says where the default choice of weights rests on a guess, and how to overrule it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from rewriter.base.diagnostics import counted, listed
from rewriter.model import weights


def of_choice(stored: weights.Stored, graph: ir.Graph, trained: Collection[ir.Value]) -> Iterator[tuple[str, str]]:
    """Each hint as a code and a text."""
    chosen = set(trained)
    tables = {value: f"{value.name} ({kind})" for value, kind in stored.tables.items()}
    if left := [text for value, text in tables.items() if value in stored.others]:
        fix = "to train one too, give --wrt '*' --wrt NAME"
        yield "fixed-tables", f"taken for fixed tables, and not trained: {listed(left, 3)}; {fix}"
    if kept := [text for value, text in tables.items() if value in chosen]:
        yield "trained-tables", f"trained, though they look like fixed tables: {listed(kept, 3)}; see --freeze"
    if single := [value.name or "" for value in stored.doubtful if value in chosen]:
        shown = f"{counted(len(single), 'tensor')} of one element"
        yield "single-numbers", f"{shown} trained outside any layer: {listed(single, 3)}; --freeze any constant"
    if packed := [v.name or "" for v in graph.initializers.values() if weights.is_quantised(v) and _is_matrix(v)]:
        yield "quantised-weights", f"quantised weights have no gradient: {listed(packed, 3)}; --lora tunes their layers"


def _is_matrix(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size > 1 and bool(value.uses())
