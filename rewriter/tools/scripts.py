"""A formula as the body of an onnxscript function: its parameters, what it was fixed to, and the checks of that."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from rewriter.ir import facts, literals, schemas
from rewriter.ir.facts import Fact
from rewriter.tools import printing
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
    def __init__(self, formula: Formula, imports: Imports, switches: Collection[str] = ()) -> None:
        """`switches` are the parameters by which the function has already chosen this formula."""
        self.switches = switches
        self.formula, self.specimen, self.graph = formula, formula.specimen, formula.trace.graph
        specimen, built = formula.specimen, formula.built
        self.names = Names([*(leaf.name for leaf in specimen.leaves), *(setting.name for setting in specimen.settings)])
        self.printer = Printer(formula.trace.program, imports, self.names, formula.typed)
        self.call, self.inputs = self.printer.call, dict(zip(formula.trace.names, self.graph.inputs))
        self.tensors = {index: self.inputs[value] for index, value in built.tensors.items()}
        self.opening: list[str] = []
        self.added = self._bind()
        self.on_shapes = [*self._shapes()]
        self.conditions = [*self.on_shapes, *self._presence(), *self._settings(), *self._types()]
        self.lines, self.results = self._lines()

    # ---- Parameters

    def _bind(self) -> list[str]:
        """Gives the printer each input, and returns the names of those that the rule added."""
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
        ordered = (self.tensors[i] for i in sorted(self.tensors, key=lambda i: specimen.leaves[i].is_optional))
        floats = (value for value in ordered if self._fact(value)[::3] == (specimen.float_type, ()))
        self.printer.like = next((texts[value] for value in floats), "")
        return [*added.values()]

    def parameters(self, without: Collection[str] = ()) -> list[str]:
        """An optional tensor can be left out of a call if all that follows it can."""
        leaves = [leaf for i, leaf in enumerate(self.specimen.leaves) if i not in self.listed[1:]]

        def of(*ways: Way) -> list[Leaf]:
            return [leaf for leaf in leaves if leaf.way in ways and leaf.name not in without]

        tensors = [*(leaf.name for leaf in of(Way.POSITION, Way.GRADIENT)), *self.added]
        tensors += [leaf.name for leaf in of(Way.KEYWORD)]
        numbers = [f"{leaf.name}: {self._python_type(_kind_of(leaf))}" for leaf in of(Way.NUMBERS)]
        settings = sorted((s for s in self.specimen.settings if is_parameter(s)), key=self._has_default)
        spare = {leaf.name for leaf in of(Way.POSITION) if leaf.fact is None or leaf.name in self.switches}
        if not numbers and all(map(self._has_default, settings)):
            count = len([*itertools.takewhile(spare.__contains__, reversed(tensors))])
            tensors = [name + "=None" * (i >= len(tensors) - count) for i, name in enumerate(tensors)]
        return [*tensors, *numbers, *map(self._keyword, settings)]

    def test(self, switch: str) -> str:
        """Whether a tensor is given, or a setting is not 0."""
        kinds = {setting.name: setting.kind for setting in self.specimen.settings}
        if switch in kinds:
            return self.printer.cast(self._constant(switch, kinds[switch]), ir.DataType.BOOL)
        return self.call("OptionalHasElement", switch)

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
        default = f" = {_literal(setting, setting.default)}" if self._has_default(setting) else ""
        return f"{setting.name}: {'bool' if setting.is_flag else self._python_type(setting.kind)}{default}"

    def _has_default(self, setting: Setting) -> bool:
        """Leaving a keyword out means what it means to the rule. One fixed to another value must be given."""
        if setting.default is None:
            return setting.value is None
        return setting.is_open or setting.name in self.switches or schemas.same_setting(setting.default, setting.value)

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
            if leaf.name in self.switches:
                continue
            if leaf.fact and leaf.is_optional:
                yield Condition(f"{leaf.name} is given", [])
            if leaf.fact is None and index not in (*self.listed, *self.ignored):
                check = self.call("Equal", self.call("OptionalHasElement", leaf.name), "[False]")
                yield Condition(f"{leaf.name} is None", [check])
        if self.listed:
            name, count = leaves[self.listed[0]].name, len(self.listed)
            yield Condition(f"{name} is a list of {count}", [self._equal(self.call("SequenceLength", name), [count])])

    def _settings(self) -> Iterator[Condition]:
        for setting in self.specimen.settings:
            if setting.is_open or setting.value is None or setting.name in self.switches:
                continue
            given, is_list = self._constant(setting.name, setting.kind), isinstance(setting.value, list)
            values = setting.value if is_list else [setting.value]
            checks = [self._equal(self.call("Shape", given), [len(values)])] * is_list
            if values and setting.kind.name.startswith("STRING"):
                checks.append(self._equal(self._occurrences(values, self.call("Reshape", given, "[-1]")), [1.0]))
            elif values:
                dtype = SINGLE if setting.kind.name.startswith("FLOAT") else INTEGER
                checks.append(self.call("Equal", given, self.printer.constant(np.array(values, dtype.numpy()), dtype)))
            yield Condition(f"{setting.name} is {_literal(setting, setting.value)}", checks)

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

    def _lines(self) -> tuple[list[str], list[str]]:
        """A failed check makes an index run out of range. The results hang on it, so that no runtime skips it.

        Python shows the line that fails, so that line says what was checked.
        """
        lines = self.printer.statements(self.graph)
        checks = [(check, condition.text) for condition in self.conditions for check in condition.checks]
        vanishing = dict.fromkeys(self._vanishing(), "no attribute becomes 0 in this type")
        results = self.printer.results(self.graph).split(", ")
        if not checks and not vanishing:
            return [*self.opening, *lines], results
        holds, fits = self.names.new("holds"), self.names.new("fits")
        entries = [f"{INDENT}{check},  # {printing.escaped(text)}" for check, text in (*checks, *vanishing.items())]
        misfits = self.call("ReduceSum", self.printer.cast(self.call("Not", holds), INTEGER), keepdims="0")
        checking = [f"{holds} = {self.printer.opset}.Concat(", *entries, f"{INDENT}axis=0,", ")"]
        wanted = printing.escaped("; ".join(dict.fromkeys(text for _, text in (*checks, *vanishing.items()))))
        checking.append(f"{fits} = {self.call('Gather', '[True]', misfits)}  # fails unless: {wanted}")
        checked = [self.names.new(f"checked_{result}") for result in results]
        copies = [f"{INDENT}{new} = {self.call('Identity', old)}" for new, old in zip(checked, results)]
        ending = [f"if {fits}:  # so that no runtime skips the checks", *copies, "else:", *copies]
        body = [*lines, *checking] if vanishing else [*checking, *lines]
        return [*self.opening, *body, *ending], checked


def _kind_of(leaf: Leaf) -> ir.AttributeType:
    return ir.AttributeType.INTS if leaf.fact and leaf.fact.shape else ir.AttributeType.INT


def is_parameter(setting: Setting) -> bool:
    return setting.is_open or setting.value is not None


def _literal(setting: Setting, value: Any) -> str:
    if value is None or setting.is_flag:
        return repr(value if value is None else bool(value))
    return literal(float(value) if setting.kind is ir.AttributeType.FLOAT else value, single=True)
