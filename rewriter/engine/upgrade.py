"""Brings nodes of another opset to the model's.

Where an operator's meaning changed, a rule of the given pass says how. Otherwise its attributes are passed
by name to the new schema, which turns those that have become inputs into constants.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

import onnx_ir as ir

from rewriter.base.diagnostics import Fault, ModelError
from rewriter.engine import firing, worklist
from rewriter.engine.passes import Pass
from rewriter.engine.state import Engine
from rewriter.ir import schemas
from rewriter.ir.program import describe

_HINTS = ("consumed_inputs", "output_sequence")  # attributes of the first opsets that never changed a result


def upgrade(engine: Engine, pass_: Pass, nodes: Iterable[ir.Node]) -> None:
    program = engine.program
    others = [node for node in nodes if node.domain == "" and node.version not in (None, program.opset)]
    for node in others:
        for hint in _HINTS:
            node.attributes.pop(hint, None)
    unchanged = {node for node in others if not _has_changed(node, program.opset)}
    given = dataclasses.replace(pass_, rules=pass_.rules.only(lambda rule: not rule.trusted))
    for is_unchanged, run in itertools.groupby(others, unchanged.__contains__):
        worklist.sweep(engine, given if is_unchanged else pass_, run)
    for node in others:
        target = schemas.standard("", node.op_type, program.opset)
        if node in program.retired or (target is not None and _accepts(target, node)):
            node.version = None
            continue
        if not any(firing.is_used(engine, value) for value in node.outputs):
            continue
        settings = {name: schemas.attribute_value(attribute) for name, attribute in node.attributes.items()}
        start = len(program.emitted)
        try:
            with engine.op.inside(node.graph, describe(node), share=False):
                results = engine.op.call_op(node.op_type, node.inputs, settings, outputs=len(node.outputs))
        except Fault as fault:
            raise ModelError(
                f"cannot bring node {describe(node)!r} from opset {node.version} to {program.opset}: {fault}"
            ) from None
        if node in program.native:
            program.native.update(program.emitted[start:])
        firing.replace(engine, node, results if isinstance(results, list) else [results], program.emitted[start:])


def _has_changed(node: ir.Node, opset: int) -> bool:
    """A trusted rule for an old node counts on the next version of its operator, so that must lie on the way."""
    versions, low = schemas.versions().get(("", node.op_type)), min(node.version or opset, opset)
    return (
        not versions or low < versions[0] or any(low < version <= max(node.version or 0, opset) for version in versions)
    )


def _accepts(signature: schemas.Signature, node: ir.Node) -> bool:
    known = signature.attributes
    return all(name in known and known[name].type is attribute.type for name, attribute in node.attributes.items())
