"""Builds the nodes of a rule's pattern on given arrays, so that the rule can be traced there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.base.diagnostics import Fault, OptionError
from rewriter.ir import schemas
from rewriter.ir.facts import Fact
from rewriter.lang import tree
from rewriter.lang.library import Library
from rewriter.lang.matching import ANY_OPERATOR
from rewriter.lang.rules import Rule
from rewriter.pipeline.job import new_engine
from rewriter.pipeline.options import Options
from rewriter.tools.tracing import Site
from rewriter.transforms.state import GradientEngine


class _Instance:
    """Builds the nodes of a pattern on arrays."""

    def __init__(self, engine: GradientEngine, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.engine, self.arguments, self.named = engine, list(arguments), dict(named)
        self.bound: dict[str, Any] = {}
        self.feed: dict[ir.Value, np.ndarray] = {}

    def tensor(self, argument: Any) -> Any:
        """Float arrays are inputs. All else is a constant, which rules may read."""
        if not isinstance(argument, np.ndarray | np.generic):
            return argument
        if (array := np.asarray(argument)).dtype.kind not in "biuf":
            raise OptionError(f"an array of {array.dtype} is no argument for a rule; give numbers")
        if array.dtype.kind != "f":
            return self.engine.op.constant(array)
        value = self.engine.op.add_input("x", Fact(ir.DataType.from_numpy(array.dtype), array.shape))
        self.feed[value] = array
        return value

    def node(self, pattern: tree.NodePattern, operator: str, outputs: int = 1, later: int | None = None) -> Any:
        """`later` is the number of arguments that the rest of the pattern needs; the root has None."""
        inputs: list[Any] = []
        for position, part in enumerate(pattern.inputs):
            kept = (later or 0) + len(required(pattern.inputs[position + 1 :], self.bound))
            if isinstance(part, tree.NodePattern):
                inputs.append(self.node(part, part.operators[0].text, 1, kept))
            elif isinstance(part, tree.OneOf):
                inputs.append(part.values[0])
            elif part.name in self.bound:
                inputs.append(self.bound[part.name])
            elif part.rest or part.optional:
                spare = max(0, len(self.arguments) - kept)
                inputs += [self._next() for _ in range(spare)] if part.rest else [self._next() if spare else None]
            else:
                inputs.append(self._next())
                self.bound.update({} if part.name == "_" else {part.name: inputs[-1]})
        settings = {n.name: n.pattern.values[0] for n in pattern.named if isinstance(n.pattern, tree.OneOf)}
        for name in list(self.named) if later is None else [n.name for n in pattern.named if n.name in self.named]:
            value = self.named.pop(name)
            settings[name] = list(value) if isinstance(value, tuple) else self.tensor(value)
        inputs += [self._next() for _ in range(len(self.arguments))] if later is None else []
        domain, name = schemas.operator_id("Identity" if operator == ANY_OPERATOR else operator)
        formals = self.engine.program.signature_of(domain, name, self.engine.program.opset).outputs
        count = max(outputs, sum(not formal.optional for formal in formals))
        made = self.engine.op.call_op(name, inputs, settings, domain=domain, outputs=count)
        return made[0] if isinstance(made, list) else made

    def _next(self) -> Any:
        return self.tensor(self.arguments.pop(0))


def required(parts: Sequence[tree.Pattern], bound: Any = ()) -> list[str]:
    """The names of the arguments that these parts of a pattern cannot do without."""
    names: list[str] = []
    for part in parts:
        if isinstance(part, tree.NodePattern):
            names += required(part.inputs, [*bound, *names])
        elif isinstance(part, tree.Capture) and not (part.rest or part.optional):
            names += [part.name] * (part.name == "_" or part.name not in (*bound, *names))
    return names


def site_on(
    rule: Rule, library: Library, operator: str, arguments: Sequence[Any], named: Mapping[str, Any], edge: int | None
) -> tuple[Site, dict[ir.Value, np.ndarray]]:
    """The pattern's nodes on these arguments, and the arrays to feed."""
    wanted = [*required(rule.pattern.inputs), *(gradient.name for gradient in rule.carried)]
    if len(arguments) < len(wanted):
        raise OptionError(f"rule {rule.name} takes ({', '.join(wanted)}), but is given {len(arguments)} of them")
    split = len(arguments) - len(rule.carried)
    given = list(arguments[split:])
    if rule.carried and rule.carried[-1].rest and isinstance(given[-1], list | tuple):
        given[-1:] = given[-1]
    if not all(gradient is None or isinstance(gradient, np.ndarray | np.generic) for gradient in given):
        raise OptionError(f"a gradient is a numpy array or None; rule {rule.name} takes ({', '.join(wanted)})")
    emitted = (part.operator for part in tree.walk(rule.syntax) if isinstance(part, tree.Emit))
    keys = map(schemas.operator_id, (operator, *emitted))
    opset = max(schemas.OLDEST_TARGET, *(schemas.versions().get(key, [0])[0] for key in keys))
    history = schemas.history(schemas.operator_id(operator))
    having = (
        s.schema.since_version for s in history if s.schema and all(n in s.attributes or s.position(n) for n in named)
    )
    graph = ir.Graph([], [], nodes=[], opset_imports={"": max(opset, next(having, 0))}, name=rule.name)
    engine = new_engine(ir.Model(graph, ir_version=10), library, Options())
    instance = _Instance(engine, arguments[:split], named)
    count = instance.named.pop("outputs", max(1, len(given)))
    try:
        node = instance.node(rule.pattern, operator, count).producer()
    except Fault as fault:
        raise OptionError(f"rule {rule.name} cannot take these arguments: {fault}") from None
    for y, gradient in zip(node.outputs, given):
        shape = engine.program.fact(y).shape
        if (
            gradient is not None
            and shape is not None
            and all(type(n) is int for n in shape)
            and shape != gradient.shape
        ):
            raise OptionError(f"a gradient has its output's shape, {list(shape)}, not {list(gradient.shape)}")
    return Site(engine, node, edge, [*map(instance.tensor, given)] if given else None), instance.feed
