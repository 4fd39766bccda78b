"""Finds out when a replacement needs a later opset than the model has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from rewriter.engine import selection
from rewriter.engine.state import Engine
from rewriter.ir import schemas
from rewriter.ir.program import Program, all_nodes
from rewriter.ir.schemas import Signature
from rewriter.lang.rules import Rule

OUTDATED = "Outdated"


class NeedsOpset(Exception):
    """The job must start again, at this opset."""

    def __init__(self, opset: int, rule: str) -> None:
        self.opset, self.rule = opset, rule


def outdated(engine: Engine, nodes: Iterable[ir.Node] | None = None) -> dict[ir.Node, int]:
    """The nodes that mean something else than rules take them to, each with the opset from which they would not."""
    program = engine.program
    old = (node for node in (all_nodes(program.graph) if nodes is None else nodes) if not node.domain)
    old = (node for node in old if program.version(node) < schemas.OLDEST_TARGET and node not in program.retired)
    return {node: answer[1] for node in old if (answer := selection.ask(engine, OUTDATED, node))}


def check(engine: Engine, rule: Rule, emitted: Sequence[ir.Node]) -> None:
    """Raises `NeedsOpset` unless these nodes are valid at the model's opset, and mean there what the rule says."""
    program = engine.program
    nodes = [node for node in emitted if not node.domain and node.op_type != "Constant"]  # those become initializers
    for node in nodes if program.opset < schemas.OLDEST_TARGET else ():
        _state_defaults(program, node)
    needed = max([*outdated(engine, nodes).values(), *(_least_opset(program, node) for node in nodes), 0])
    if needed > program.opset:
        raise NeedsOpset(needed, rule.name)


def _state_defaults(program: Program, node: ir.Node) -> None:
    """What a rule leaves out has the default of opset 18."""
    own, meant = program.signature(node), schemas.standard("", node.op_type, schemas.OLDEST_TARGET)
    for name in own.attributes.keys() & meant.attributes.keys() - node.attributes.keys() if meant else ():
        if meant and meant.schema and meant.default(name) not in (None, own.default(name)):
            node.attributes[name] = ir.serde.deserialize_attribute(meant.schema.attributes[name].default_value)


def _least_opset(program: Program, node: ir.Node) -> int:
    """A node that no version takes is left to the runtime to judge."""
    later = (version for version in schemas.versions().get(("", node.op_type), ()) if version > program.opset)
    fitting = (v for v in (program.opset, *later) if _takes(program, schemas.standard("", node.op_type, v), node))
    return next(fitting, program.opset)


def _takes(program: Program, signature: Signature | None, node: ir.Node) -> bool:
    if signature is None or signature.schema is None:
        return False
    for index, value in enumerate(node.inputs):
        if (formal := signature.formal(index)) is None or (value is None and not formal.optional):
            return False
        fact = value and program.fact(value)
        if fact and fact.dtype and not fact.containers and f"tensor({fact.dtype.name.lower()})" not in formal.allowed:
            return False
    described = signature.schema.attributes
    for name, attribute in node.attributes.items():
        if name not in described:
            return False
        # A schema lists the words that an attribute takes only in prose.
        if isinstance(word := schemas.attribute_value(attribute), str) and word not in described[name].description:
            return False
    return True
