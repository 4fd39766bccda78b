"""A formula as an onnxscript function: its signature, what it was fixed to, and the checks that hold it to that."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from rewriter.ir import facts, literals, schemas
from rewriter.ir.facts import Fact
from rewriter.ir.program import all_nodes
from rewriter.lang import tree
from rewriter.tools import catalog, printing
from rewriter.tools.generalising import DOUBLE, HALF, INTEGER, SINGLE, Formula
from rewriter.tools.printing import INDENT, Imports, Names, Printer, literal
from rewriter.tools.specimens import Leaf, Setting, Way

_PYTHON_TYPES = {"INT": "int", "FLOAT": "float", "STRING": "str"}
_THIRD = np.array([1 / 3])
"""Each type rounds it in its own way."""


class Condition(NamedTuple):
    text: str
    checks: list[str]
    """Expressions for lists of bools, all of which must be true."""


class Script:
    def __init__(self, formula: Formula, imports: Imports) -> None:
        self.formula, self.specimen, self.graph = formula, formula.specimen, formula.trace.graph
        specimen, built = formula.specimen, formula.built
        self.names = Names([*(leaf.name for leaf in specimen.leaves), *(setting.name for setting in specimen.settings)])
        self.printer = Printer(formula.trace.program, imports, self.names, formula.typed)
        self.call, self.inputs = self.printer.call, dict(zip(formula.trace.names, self.graph.inputs))
        self.tensors = {index: self.inputs[value] for index, value in built.tensors.items()}
        self.opening: list[str] = []
        self.parameters = self._bind()
        self.on_shapes = [*self._shapes()]
        self.conditions = [*self.on_shapes, *self._presence(), *self._settings(), *self._types()]
        self.lines = self._lines()

    def source(self, name: str) -> str:
        return self.printer.function(name, self.parameters, [*printing.docstring(self._description()), *self.lines])

    @property
    def subject(self) -> str:
        """Which of the nodes that the pattern allows it is for."""
        root, edge = self.specimen.parts[-1], self.specimen.edge
        return ("" if edge is None else f"input {edge} of ") + schemas.operator_text(*root.operator)

    def _description(self) -> str:
        specimen, span = self.specimen, self.specimen.rule.syntax.span
        lines = [f"Rule {specimen.rule.name} of {os.path.basename(span.source.path)}, for {self.subject}.", ""]
        lines += [INDENT + line for line in catalog.text_of(specimen.rule.syntax).splitlines()]
        if texts := [condition.text for condition in self.conditions if condition.text]:
            lines += ["", "It is specialised, and fails unless:", *(f"- {text}" for text in texts)]
        return "\n".join([*lines, *(line for remark in self._remarks() for line in ("", remark))])

    def _remarks(self) -> Iterator[str]:
        specimen, program = self.specimen, self.formula.trace.program
        parts = list(tree.walk(specimen.rule.pattern))
        if specimen.parts[1:]:
            yield f"Inner nodes: {', '.join(schemas.operator_text(*part.operator) for part in specimen.parts[:-1])}."
        if any(isinstance(part, tree.OneOf) and part.values[1:] for part in parts):
            for leaf in (leaf for leaf in specimen.leaves if leaf.way is Way.LITERAL):
                yield f"{leaf.name} is the constant {literals.shown([*((leaf.fact or Fact()).content or ())])}."
        for attribute in (attribute for part in specimen.parts for attribute in part.others):
            yield f"The attribute {attribute.name} is that of the node it was compiled for."
        if any(program.signature(node).is_random for node in all_nodes(self.graph)):
            yield "It draws random numbers of its own, which are not those of a forward pass."
        if specimen.guarded:
            yield "The guard was decided when compiling. What it asks about other nodes or names is not checked."
        if custom := {n.op_type for n in all_nodes(self.graph) if program.signature(n).schema is None}:
            yield f"It uses {', '.join(sorted(custom))}, and so runs only in a model, on a runtime that has the kernel."

    # ---- Parameters

    def _bind(self) -> list[str]:
        """Gives the printer each input, and returns the signature."""
        specimen, texts, rule = self.specimen, self.printer.texts, self.specimen.rule
        gradients = [index for index, leaf in enumerate(specimen.leaves) if leaf.way is Way.GRADIENT]
        is_list = bool(rule.carried) and rule.carried[-1].rest and rule.carried[-1].name != "_"
        self.listed = gradients[len(rule.carried) - 1 :] if is_list else []
        self.ignored = gradients[-1:] if rule.carried and rule.carried[-1].rest and not is_list else []
        for index, value in self.tensors.items():
            leaf = specimen.leaves[index]
            texts[value] = leaf.name
            if index in self.listed:
                entry = str(self.listed.index(index))
                self._define(value, leaf.name, self.call("SequenceAt", specimen.leaves[self.listed[0]].name, entry))
            elif leaf.way is Way.NUMBERS:
                self._define(value, leaf.name, self._constant(leaf.name, _kind_of(leaf)))
        for parameter, source in self.formula.built.op.parameter_inputs().items():
            self._define(source, parameter.name, self._constant(parameter.name, parameter.kind))
        added = {value: self.names.new(value.name or "") for value in self.graph.inputs if value not in texts}
        texts.update(added)
        for value, name in zip(self.graph.outputs, (value.name or "" for value in self.graph.outputs)):
            texts[value] = self.names.new(name)
        floats = (value for value in self.tensors.values() if self._fact(value)[::3] == (specimen.float_type, ()))
        self.printer.like = next((texts[value] for value in floats), "")

        def of(*ways: Way) -> list[Leaf]:
            return [leaf for i, leaf in enumerate(specimen.leaves) if leaf.way in ways and i not in self.listed[1:]]

        tensors = [*(leaf.name for leaf in of(Way.POSITION, Way.GRADIENT)), *added.values()]
        tensors += [leaf.name for leaf in of(Way.KEYWORD)]
        numbers = [f"{leaf.name}: {self._python_type(_kind_of(leaf))}" for leaf in of(Way.NUMBERS)]
        return [*tensors, *numbers, *map(self._keyword, sorted(specimen.settings, key=_has_default))]

    def _fact(self, value: ir.Value) -> Fact:
        return self.formula.trace.program.fact(value)

    def _define(self, value: ir.Value, name: str, text: str) -> None:
        self.printer.texts[value] = self.names.new(f"{name}_value")
        self.opening.append(f"{self.printer.texts[value]} = {text}")

    def _constant(self, name: str, kind: ir.AttributeType) -> str:
        return self.call("Constant", **{f"value_{kind.name.lower()}": name})

    def _python_type(self, kind: ir.AttributeType) -> str:
        if kind.name in _PYTHON_TYPES:
            return _PYTHON_TYPES[kind.name]
        return f"{self.printer.imports.use('Sequence', 'typing')}[{_PYTHON_TYPES[kind.name[:-1]]}]"

    def _keyword(self, setting: Setting) -> str:
        default = f" = {_literal(setting.default, setting.kind)}" if _has_default(setting) else ""
        return f"{setting.name}: {self._python_type(setting.kind)}{default}"

    # ---- Conditions

    def _equal(self, text: str, numbers: Any) -> str:
        return self.call("Equal", text, literal(numbers))

    def _shapes(self) -> Iterator[Condition]:
        leaves, texts = self.specimen.leaves, self.printer.texts
        stated = {i: fact for i in self.tensors if (fact := leaves[i].fact) and fact.shape is not None}
        if any(leaves[i].way is not Way.NUMBERS for i in stated):  # then a gradient's sizes were relied on too
            derived = (i for i in self.tensors if leaves[i].way is Way.GRADIENT and i not in stated)
            known = {i: fact for i in derived if (fact := self._fact(self.tensors[i])).shape is not None}
            stated |= {
                i: f._replace(shape=tuple(n if isinstance(n, int) else None for n in f.shape or ()))
                for i, f in known.items()
                if not f.containers
            }
        ties: dict[str, list[str]] = {}
        for index, fact in stated.items():
            for axis, size in enumerate(fact.shape or ()):
                if isinstance(size, str):
                    ties.setdefault(size, []).append(self._sizes(texts[self.tensors[index]], [axis]))
        labels = {name: f"n{i + 1}" for i, name in enumerate(name for name, places in ties.items() if places[1:])}
        for index, fact in stated.items():
            leaf, text, shape = leaves[index], texts[self.tensors[index]], fact.shape or ()
            if (
                leaf.way is Way.NUMBERS
                and fact.content is None
                and not any(n in labels or isinstance(n, int) for n in shape)
            ):
                continue
            checks = [self._equal(self.call("Shape", self.call("Shape", text)), [len(shape)])]
            if fixed := {axis: size for axis, size in enumerate(shape) if isinstance(size, int)}:
                checks.append(self._equal(self._sizes(text, [*fixed]), [*fixed.values()]))
            own = [(ties[size][0], self._sizes(text, [axis])) for axis, size in enumerate(shape) if size in labels]
            checks += [self.call("Equal", first, other) for first, other in own if first != other]
            shown = ", ".join(str(size) if isinstance(size, int) else labels.get(size, "?") for size in shape)
            words = f"{leaf.name} has the shape [{shown}]"
            if fact.content:
                dtype = SINGLE if fact.is_float else INTEGER
                wanted = self.printer.constant(np.array(fact.content).astype(dtype.numpy()), dtype)
                checks.append(self.call("Equal", self.printer.cast(self.call("Reshape", text, "[-1]"), dtype), wanted))
                words += f" and holds {literals.shown([*fact.content])}"
            yield Condition(words, checks)

    def _sizes(self, text: str, axes: list[int]) -> str:
        return self.call("Gather", self.call("Shape", text), literal(axes))

    def _presence(self) -> Iterator[Condition]:
        leaves = self.specimen.leaves
        for index, leaf in enumerate(leaves):
            if leaf.fact is None and index not in (*self.listed, *self.ignored):
                check = self.call("Equal", self.call("OptionalHasElement", leaf.name), "[False]")
                yield Condition(f"{leaf.name} is None", [check])
        if self.listed:
            name, count = leaves[self.listed[0]].name, len(self.listed)
            yield Condition(f"{name} is a list of {count}", [self._equal(self.call("SequenceLength", name), [count])])

    def _settings(self) -> Iterator[Condition]:
        for setting in (setting for setting in self.specimen.settings if not setting.is_open):
            given, is_list = self._constant(setting.name, setting.kind), isinstance(setting.value, list)
            values = setting.value if is_list else [setting.value]
            checks = [self._equal(self.call("Shape", given), [len(values)])] * is_list
            if values and setting.kind.name.startswith("STRING"):
                checks.append(self._equal(self._occurrences(values, self.call("Reshape", given, "[-1]")), [1.0]))
            elif values:
                dtype = SINGLE if setting.kind.name.startswith("FLOAT") else INTEGER
                checks.append(self.call("Equal", given, self.printer.constant(np.array(values, dtype.numpy()), dtype)))
            yield Condition(f"{setting.name} is {_literal(setting.value, setting.kind)}", checks)

    def _occurrences(self, words: list[str], text: str) -> str:
        """Equal takes strings only from opset 19 on."""
        lengths = dict.fromkeys(("min_gram_length", "max_gram_length"), str(len(words)))
        pool = {"pool_strings": literal(words), "ngram_counts": literal([0] * len(words)), "ngram_indexes": "[0]"}
        return self.call("TfIdfVectorizer", text, mode='"TF"', max_skip_count="0", **lengths, **pool)

    def _types(self) -> Iterator[Condition]:
        printer, refused = self.printer, self.formula.refused
        if not printer.like:
            return
        if refused:
            refused += (ir.DataType.BFLOAT16,) * (HALF in refused)
            thirds = np.concatenate([_THIRD.astype(dtype.numpy()).astype(np.float64) for dtype in refused])
            is_one = self.call(
                "Equal", self._rounded(printer.constant(_THIRD, DOUBLE)), printer.constant(thirds, DOUBLE)
            )
            names = " or ".join("an integer" if dtype is INTEGER else facts.dtype_name(dtype) for dtype in refused)
            yield Condition(f"{printer.like} is not {names}", [self.call("Not", is_one)])

    def _rounded(self, text: str) -> str:
        return self.printer.cast(self.call("CastLike", text, self.printer.like), DOUBLE)

    def _vanishing(self) -> Iterator[str]:
        """An attribute such as 1e-8 would become 0 beside float16. These checks follow the statements."""
        settings = set(self.formula.built.op.parameter_inputs().values())
        for node in self.graph if HALF not in self.formula.refused and self.formula.typed else ():
            given = [value for value in node.inputs if value is not None]
            if node in self.formula.typed and given and given[0] in settings and self._fact(given[0]).is_float:
                both = (self.printer.cast(self.printer.texts[v], ir.DataType.BOOL) for v in (*given, *node.outputs))
                yield self.call("Reshape", self.call("Equal", *both), "[1]")
            elif node not in self.formula.typed and any(value in settings for value in given):
                settings.update(value for value in node.outputs if self._fact(value).shape == ())

    # ---- The body

    def _lines(self) -> list[str]:
        """A failed check makes an index run out of range. The results hang on it, so that no runtime skips it."""
        lines = self.printer.statements(self.graph)
        checks = [(check, condition.text) for condition in self.conditions for check in condition.checks]
        vanishing = dict.fromkeys(self._vanishing(), "no attribute becomes 0 in this type")
        results = self.printer.results(self.graph).split(", ")
        if not checks and not vanishing:
            return [*self.opening, *lines, f"return {', '.join(results)}"]
        holds, fits = self.names.new("holds"), self.names.new("fits")
        entries = [f"{INDENT}{check},  # {printing.escaped(text)}" for check, text in (*checks, *vanishing.items())]
        misfits = self.call("ReduceSum", self.printer.cast(self.call("Not", holds), INTEGER), keepdims="0")
        checking = [f"{holds} = {self.printer.opset}.Concat(", *entries, f"{INDENT}axis=0,", ")"]
        checking.append(f"{fits} = {self.call('Gather', '[True]', misfits)}  # fails unless all of these hold")
        checked = [self.names.new(f"checked_{result}") for result in results]
        copies = [f"{INDENT}{new} = {self.call('Identity', old)}" for new, old in zip(checked, results)]
        ending = [f"if {fits}:  # so that no runtime skips the checks", *copies, "else:", *copies]
        body = [*lines, *checking] if vanishing else [*checking, *lines]
        return [*self.opening, *body, *ending, f"return {', '.join(checked)}"]


def _kind_of(leaf: Leaf) -> ir.AttributeType:
    return ir.AttributeType.INTS if leaf.fact and leaf.fact.shape else ir.AttributeType.INT


def _has_default(setting: Setting) -> bool:
    """Leaving a keyword out means what it means in ONNX, so one that was fixed to another value must be given."""
    return setting.default is not None and (setting.is_open or schemas.same_setting(setting.default, setting.value))


def _literal(value: Any, kind: ir.AttributeType) -> str:
    return literal(float(value) if kind is ir.AttributeType.FLOAT else value, single=True)
