"""The nodes that a rule matched, taken out of their graph, so that they can be built again with less known of them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from rewriter.base.diagnostics import OptionError
from rewriter.engine.foreign import foreign_inference
from rewriter.ir import literals, schemas
from rewriter.ir.facts import Fact
from rewriter.ir.program import Program, subgraphs
from rewriter.lang import matching, tree
from rewriter.lang.matching import Found
from rewriter.lang.rules import Rule
from rewriter.pipeline.job import new_engine
from rewriter.pipeline.options import Options
from rewriter.tools import instances
from rewriter.tools.deferring import DeferringContext, Parameter
from rewriter.tools.printing import Names
from rewriter.tools.tracing import Site
from rewriter.transforms.state import GradientEngine

_PLAIN = {ir.AttributeType[kind + plural] for kind in ("INT", "FLOAT", "STRING") for plural in ("", "S")}


class Way(enum.Enum):
    """How a tensor gets into the function."""

    POSITION = enum.auto()
    KEYWORD = enum.auto()
    NUMBERS = enum.auto()
    """By keyword, as an integer or a list of them."""
    LITERAL = enum.auto()
    """The pattern spells it out."""
    GRADIENT = enum.auto()


class Leaf(NamedTuple):
    """Each size of its shape is a number, a name that equal sizes share, or None. An absent one has no fact."""

    name: str
    way: Way
    fact: Fact | None


class Setting(NamedTuple):
    """An attribute of one of the nodes."""

    name: str
    node: int
    attribute: str
    kind: ir.AttributeType
    value: Any
    default: Any
    """What leaving it out means; None if that is no single value."""
    is_open: bool = False
    """Whether the function serves every value."""
    is_implied: bool = False
    """Whether the node means the same without it."""


class Part(NamedTuple):
    """A node. Each input is absent, the index of a leaf, or the indices of an earlier part and of its output."""

    operator: schemas.OperatorId
    version: int | None
    inputs: tuple[int | tuple[int, int] | None, ...]
    outputs: tuple[ir.DataType | None, ...]
    others: tuple[ir.Attr, ...]
    """The attributes that hold a tensor or a type."""


@dataclass(frozen=True)
class Specimen:
    rule: Rule
    edge: int | None
    parts: tuple[Part, ...]
    """The root comes last."""
    leaves: tuple[Leaf, ...]
    """In the order of the pattern, and then a gradient for each output."""
    settings: tuple[Setting, ...]
    origin: GradientEngine = dataclasses.field(compare=False)
    """Its opsets, functions and options hold here too."""
    guarded: bool = False

    @property
    def float_type(self) -> ir.DataType | None:
        return next((leaf.fact.dtype for leaf in self.leaves if leaf.fact and leaf.fact.is_float), None)

    def retyped(self, new: ir.DataType) -> Specimen:
        def swapped(dtype: ir.DataType | None) -> ir.DataType | None:
            return new if dtype is self.float_type else dtype

        leaves = (leaf._replace(fact=(f := leaf.fact) and f._replace(dtype=swapped(f.dtype))) for leaf in self.leaves)
        parts = (part._replace(outputs=tuple(map(swapped, part.outputs))) for part in self.parts)
        return dataclasses.replace(self, leaves=tuple(leaves), parts=tuple(parts))

    def covers(self, other: Specimen) -> bool:
        """Whether a function for this one serves the other."""

        def frame(specimen: Specimen) -> Any:
            fixed = [(s.name, None if mine.is_open else s.value) for s, mine in zip(specimen.settings, self.settings)]
            kinds = [leaf.fact and (leaf.fact.dtype, leaf.fact.containers) for leaf in specimen.leaves]
            return specimen.edge, specimen.parts, len(specimen.settings), fixed, kinds

        if frame(self) != frame(other):
            return False
        named: dict[str, Any] = {}
        for mine, theirs in ((a.fact, b.fact) for a, b in zip(self.leaves, other.leaves) if a.fact and b.fact):
            if mine.shape is None:
                continue
            if theirs.shape is None or len(mine.shape) != len(theirs.shape):
                return False
            wanted = (named.setdefault(a, b) if isinstance(a, str) else a for a, b in zip(mine.shape, theirs.shape))
            if mine.content not in (None, theirs.content) or any(
                a not in (None, b) for a, b in zip(wanted, theirs.shape)
            ):
                return False
        return True


# ---- Taking one


class _Taker:
    def __init__(self, program: Program, pattern: tree.NodePattern) -> None:
        self.program = program
        nodes = (part for part in tree.walk(pattern) if isinstance(part, tree.NodePattern))
        self.makers = {name.text: part for part in nodes for name in part.outputs if name.text != "_"}
        self.parts: list[Part] = []
        self.leaves: list[Leaf] = []
        self.settings: list[Setting] = []
        self.seen: dict[ir.Node | str, int] = {}

    def part(self, pattern: tree.NodePattern, node: ir.Node, edge: int | None = None) -> int:
        if node in self.seen:
            return self.seen[node]
        if subgraphs(node):
            raise OptionError(f"it matches {node.op_type}, and a function cannot take the body of that")
        signature, placed = self.program.signature(node), _placed(pattern, len(node.inputs), edge)
        named = {i: part for part in pattern.named if (i := signature.position(part.name)) is not None}
        count = max((i + 1 for i, value in enumerate(node.inputs) if value is not None), default=0)
        inputs: list[int | tuple[int, int] | None] = []
        for index, value in enumerate(node.inputs[:count]):
            part, formal = named[index].pattern if index in named else placed.get(index), signature.formal(index)
            part = self.makers.get(part.name, part) if isinstance(part, tree.Capture) else part
            if isinstance(part, tree.NodePattern) and value is not None and (producer := value.producer()):
                inputs.append((self.part(part, producer), value.index() or 0))
            else:
                keyword = named[index].name if index in named else None
                inputs.append(self._leaf(part, value, keyword, formal.name.lower() if formal else "x"))
        others = tuple(a for a in node.attributes.values() if a.type not in _PLAIN)
        outputs = tuple(self.program.fact(value).dtype for value in node.outputs)
        self.parts.append(Part((node.domain, node.op_type), node.version, tuple(inputs), outputs, others))
        self.seen[node] = len(self.parts) - 1
        self.settings[:0] = _settings(pattern, node, signature, self.seen[node])
        return self.seen[node]

    def _leaf(self, part: tree.Pattern | None, value: ir.Value | None, keyword: str | None, formal: str) -> int | None:
        name = part.name if isinstance(part, tree.Capture) and part.name != "_" else None
        if name in self.seen:
            return self.seen[name]
        if value is None:
            self.leaves += [] if keyword or isinstance(part, tree.OneOf) else [Leaf(name or formal, Way.POSITION, None)]
            return None
        fact, way = portable(self.program.fact(value)), Way.KEYWORD if keyword else Way.POSITION
        if isinstance(part, tree.OneOf):
            is_number = not keyword and not any(isinstance(choice, list) for choice in part.values)
            fact, way = fact._replace(shape=()) if is_number else fact, Way.LITERAL
        elif keyword and fact.dtype is ir.DataType.INT64 and fact.shape is not None and len(fact.shape) < 2:
            way = Way.NUMBERS
        self.leaves.append(Leaf(keyword or name or formal, way, fact))
        self.seen.update({name: len(self.leaves) - 1} if name else {})
        return len(self.leaves) - 1


def portable(fact: Fact) -> Fact:
    """A fact that refers to no tensor."""
    if fact.containers or fact.shape is None:
        return Fact(fact.dtype, containers=fact.containers)
    shape = tuple(size if isinstance(size, int) else str(size) for size in fact.shape)
    return Fact(fact.dtype, shape, fact.content if fact.is_static else None)


def _placed(pattern: tree.NodePattern, count: int, edge: int | None) -> dict[int, tree.Pattern]:
    """The part of the pattern at each input, except for those in `*` lists."""
    parts = pattern.inputs
    rests = [i for i, part in enumerate(parts) if isinstance(part, tree.Capture) and part.rest]
    if not rests:
        return dict(enumerate(parts))
    placed = dict(enumerate(parts[: rests[0]])) | dict(
        enumerate(parts[rests[-1] + 1 :], count - len(parts) + rests[-1] + 1)
    )
    anchor = next((i for i, part in enumerate(parts) if matching.has_focus(part)), 0)
    start = (edge or 0) - anchor + rests[0] + 1
    return placed | dict(enumerate(parts[rests[0] + 1 : rests[-1]], start))


def _settings(pattern: tree.NodePattern, node: ir.Node, signature: schemas.Signature, index: int) -> list[Setting]:
    literal = {part.name: part.pattern.values[0] for part in pattern.named if isinstance(part.pattern, tree.OneOf)}
    named = [part.name for part in pattern.named if part.name in signature.attributes]
    found = []
    for name in sorted({*node.attributes, *named, *(signature.attributes if pattern.others else ())}):
        attribute, default = node.attributes.get(name), signature.default(name)
        if attribute is None and isinstance(default, int | float | str | list):
            attribute = literals.to_attribute(name, default, signature.attributes[name].type)
        if attribute is None or attribute.type not in _PLAIN:
            continue
        value, kind = schemas.attribute_value(attribute), attribute.type
        if kind is ir.AttributeType.INT and signature.schema is None and isinstance(default, float):
            value, kind = float(value), ir.AttributeType.FLOAT
        is_implied = default is None and signature.is_default(name, value)
        default = value if is_implied else literal.get(name, default)
        found.append(Setting(name, index, name, kind, value, default, is_implied=is_implied))
    return found


def take(rule: Rule, site: Site, edge: int | None, found: Found) -> Specimen:
    """From a site at which the rule fits."""
    engine, root, program = site.engine, site.node, site.engine.program
    found.bind_outputs(engine.op)
    matched = (p for p in rule.patterns if not matching.match_node(engine.op, p, root, Found(), edge))
    taker = _Taker(program, pattern := next(matched, rule.pattern))
    taker.part(pattern, root, edge)
    order = list(range(len(taker.leaves)))
    if pattern is not rule.patterns[0]:  # the arguments come in the order in which the rule is written
        written = instances.required(rule.pattern.inputs)
        order.sort(
            key=lambda i: (
                written.index(n if (n := taker.leaves[i].name) in written else "_")
                if {taker.leaves[i].name, "_"} & {*written}
                else 0
            )
        )
    leaves = [taker.leaves[i] for i in order]
    parts = [
        part._replace(inputs=tuple(order.index(i) if isinstance(i, int) else i for i in part.inputs))
        for part in taker.parts
    ]
    return _named(
        Specimen(
            rule,
            edge,
            tuple(parts),
            (*leaves, *_gradients(rule, site)),
            tuple(taker.settings),
            engine,
            rule.guard is not None,
        )
    )


def _gradients(rule: Rule, site: Site) -> list[Leaf]:
    """A `*` list has one for each output that is left, all with its name. Nothing reads those of `*_`."""
    program, outputs, leaves = site.engine.program, site.node.outputs, []
    for start, capture in enumerate(rule.carried):
        name = capture.name if capture.name != "_" else "others" if capture.rest else "g"
        for index in range(start, max(len(outputs), start + 1)) if capture.rest and capture.name != "_" else [start]:
            fact = program.fact(outputs[index]) if index < len(outputs) else Fact()
            if site.gradients and index < len(site.gradients) and (given := site.gradients[index]) is not None:
                fact = program.fact(given)
            present = fact.is_float and not (capture.rest and capture.name == "_")
            leaves.append(Leaf(name, Way.GRADIENT, portable(fact)._replace(content=None) if present else None))
    return leaves


def _named(specimen: Specimen) -> Specimen:
    """Keywords keep their names where they can, and the tensors that go by position give way."""
    names, leaves = Names(), list(specimen.leaves)
    settings = [setting._replace(name=names.new(setting.name)) for setting in specimen.settings]
    for index in sorted(range(len(leaves)), key=lambda i: leaves[i].way not in (Way.KEYWORD, Way.NUMBERS)):
        leaves[index] = leaves[index]._replace(name=names.new(leaves[index].name))
    return dataclasses.replace(specimen, leaves=tuple(leaves), settings=tuple(settings))


# ---- Building one


class Built(NamedTuple):
    site: Site
    op: DeferringContext
    tensors: Mapping[int, ir.Value]
    """For each leaf that is an argument and not absent."""


def build(specimen: Specimen) -> Built:
    """Raises `Fault` if the nodes are not valid."""
    op, engine = _engine_like(specimen.origin)
    program, sizes = engine.program, dict[str, Any]()

    def tensor(leaf: Leaf, fact: Fact) -> ir.Value:
        if leaf.way is Way.LITERAL and fact.dtype is not None:
            return op.constant(np.array(fact.content).astype(fact.dtype.numpy()).reshape(fact.shape or ()))
        shape = fact.shape and tuple(sizes.get(size) if isinstance(size, str) else size for size in fact.shape)
        value = op.add_input(leaf.name, fact._replace(shape=shape))
        own = program.fact(value).shape
        shape = own and tuple(
            sizes.setdefault(n, s) if isinstance(n, str) else s for n, s in zip(fact.shape or (), own)
        )
        program.variable.discard(value)
        program.learn(value, fact._replace(shape=shape))
        return value

    given = {i: leaf for i, leaf in enumerate(specimen.leaves) if leaf.way is not Way.GRADIENT}
    tensors = {index: tensor(leaf, leaf.fact) for index, leaf in given.items() if leaf.fact}
    nodes: list[ir.Node] = []
    for index, part in enumerate(specimen.parts):
        inputs = [
            i if i is None else tensors[i] if isinstance(i, int) else nodes[i[0]].outputs[i[1]] for i in part.inputs
        ]
        own = [setting for setting in specimen.settings if setting.node == index and not setting.is_implied]
        attributes = [
            ir.Attr(s.attribute, s.kind, tuple(s.value) if isinstance(s.value, list) else s.value) for s in own
        ]
        nodes.append(node := op.append(*part.operator, inputs, [*attributes, *part.others], len(part.outputs)))
        node.version = part.version
        for value, dtype in zip(node.outputs, part.outputs):
            value.type = ir.TensorType(dtype) if dtype and program.signature(node).schema is None else None
        op.infer_with(node, {s.attribute: Parameter(s.name, s.kind, s.value) for s in own if s.is_open})

    gradients: list[ir.Value | None] = []
    for index in range(len(given), len(specimen.leaves)):
        if (fact := specimen.leaves[index].fact) is not None:
            y = program.fact(nodes[-1].outputs[len(gradients)])._replace(content=None)
            own_shape = y._replace(shape=fact.shape)
            leaf = specimen.leaves[index]
            tensors[index] = tensor(leaf, own_shape) if y.shape is None else op.add_input(leaf.name, y)
        gradients.append(tensors.get(index))
    arguments = {index: value for index, value in tensors.items() if specimen.leaves[index].way is not Way.LITERAL}
    return Built(Site(engine, nodes[-1], specimen.edge, gradients or None), op, arguments)


def _engine_like(origin: GradientEngine) -> tuple[DeferringContext, GradientEngine]:
    model = origin.program.model
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports), name="function")
    engine = new_engine(
        ir.Model(graph, ir_version=10, functions=[*model.functions.values()]), origin.library, Options()
    )
    op = DeferringContext(engine.program, origin.op.options)
    op.pullback, engine.op = engine.op.pullback, op
    engine.program.foreign = foreign_inference(engine)
    return op, engine
