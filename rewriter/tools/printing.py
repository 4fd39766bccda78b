"""Prints a traced graph as the source of an onnxscript function, which runs eagerly and converts to ONNX alike."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript

from rewriter.base.diagnostics import OptionError
from rewriter.ir import schemas
from rewriter.ir.facts import Fact
from rewriter.ir.inference import stored_tensor
from rewriter.ir.program import Program, all_nodes, subgraphs
from rewriter.tools.deferring import Parameter

INDENT = "    "
_RESERVED = re.compile(r"script|graph|ir|bool|float|int|str|Opset|Sequence|opset\d+|OPSET_\w+|WITHOUT_FUNCTION|__\w*__")
"""The names that printed code counts on."""
_LONGEST_INLINE = 48
_FIRST_WITH_NEW_BODIES = 19  # Loop and Scan changed in it, and all of opset 18 means the same there


class Names:
    """Hands out Python names that differ from each other and from those that printed code counts on."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)

    def new(self, wanted: str) -> str:
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII) or "x"
        stem = f"x{stem}" if stem[0].isdigit() or stem.startswith("__") else stem
        stem += "_" * bool(keyword.iskeyword(stem) or _RESERVED.fullmatch(stem))
        name = next(n for n in (stem, *(f"{stem}_{i}" for i in range(2, len(self.taken) + 3))) if n not in self.taken)
        self.taken.add(name)
        return name


class Imports:
    """What printed code needs at the top of its module."""

    def __init__(self) -> None:
        self.members: dict[str, set[str]] = {"onnxscript": {"script"}}
        self.opsets: dict[tuple[str, int], str] = {}

    def use(self, name: str, module: str = "onnxscript") -> str:
        self.members.setdefault(module, set()).add(name)
        return name

    def opset(self, domain: str, version: int) -> str:
        if not domain and hasattr(onnxscript, f"opset{version}"):
            return self.use(f"opset{version}")
        self.use("Opset", "onnxscript.values")
        label = f"OPSET_{len(self.opsets)}_{re.sub(r'[^A-Z0-9]', '_', domain.upper())}" if domain else f"opset{version}"
        return self.opsets.setdefault((domain, version), label)

    def __str__(self) -> str:
        modules = sorted(self.members, key=lambda module: (module.startswith("onnxscript"), module))
        lines = [f"from {module} import {', '.join(sorted(self.members[module]))}" for module in modules]
        opsets = [f"{name} = Opset({literal(domain)}, {version})" for (domain, version), name in self.opsets.items()]
        return "\n".join([*lines, *[""] * bool(opsets), *opsets])


def escaped(text: str) -> str:
    """Text that can stand between double quotes, or in a comment, and stays text there."""
    return "".join("\\" + c if c in '\\"' else c if c.isprintable() else ascii(c)[1:-1] for c in text)


def docstring(text: str) -> list[str]:
    first, *rest = map(escaped, text.replace("\t", INDENT).splitlines())
    return [f'"""{first}', *rest, '"""'] if rest else [f'"""{first}"""']


def literal(value: Any, single: bool = False) -> str:
    """With `single`, a float has just the digits that float32 tells apart."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(literal(item, single) for item in value)}]"
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            value = float(str(np.float32(value))) if single else value
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, str | bytes):
        return f'"{escaped(value)}"' if isinstance(value, str) else repr(value)
    return repr(value if isinstance(value, bool) else int(value))


class Printer:
    """Prints one function. `typed` nodes give their result the type of the argument `like`."""

    def __init__(self, program: Program, imports: Imports, names: Names, typed: Collection[ir.Node] = ()) -> None:
        self.program, self.imports, self.names, self.typed = program, imports, names, typed
        self.like = ""
        self.texts: dict[ir.Value, str] = {}
        """A variable or a short expression for each tensor. The caller gives those of the inputs."""
        self.opset = imports.opset("", eager_opset(program))
        self._serial = 0

    def function(self, name: str, parameters: Sequence[str], lines: Sequence[str], returns: str = "") -> str:
        head = [f"@script(default_opset={self.opset})", f"def {name}({', '.join(parameters)}){returns}:"]
        return "\n".join([*head, *indented(lines)])

    def annotation(self, fact: Fact) -> str:
        """Empty where onnxscript has no way to say it."""
        if fact.dtype is None or fact.containers or not hasattr(onnxscript, fact.dtype.name):
            return ""
        sizes = ", ".join(str(size) if isinstance(size, int) else "None" for size in fact.shape or ())
        sizes = "..." if fact.shape is None else sizes + "," * (sizes == "None")
        return self.imports.use(fact.dtype.name) + (f"[{sizes}]" if sizes else "")

    def call(self, operator: str, *arguments: str, **attributes: str) -> str:
        return f"{self.opset}.{operator}({', '.join([*arguments, *map('='.join, attributes.items())])})"

    def cast(self, text: str, dtype: ir.DataType) -> str:
        return self.call("Cast", text, to=self._dtype(dtype))

    def constant(self, array: np.ndarray, dtype: ir.DataType) -> str:
        """onnxscript reads a bare number as an int64 or a float32."""
        is_bare = dtype in (ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.BOOL) and array.ndim < 2
        if is_bare and array.size and np.isfinite(array).all():
            return literal(array.tolist(), single=True)
        if array.size or array.ndim == 1:
            return self.call("Constant", value=self._tensor(array, dtype))
        return self.call("Reshape", self.constant(array.ravel(), dtype), literal(array.shape), allowzero="1")

    def statements(self, graph: ir.Graph) -> list[str]:
        return [line for node in graph for line in self._node(node)]

    def results(self, graph: ir.Graph) -> str:
        return ", ".join(self.texts[value] for value in graph.outputs)

    def _dtype(self, dtype: ir.DataType) -> str:
        return f"{self.imports.use('ir')}.DataType.{dtype.name}"

    def _tensor(self, array: np.ndarray, dtype: ir.DataType) -> str:
        if dtype is not ir.DataType.STRING:
            array = array.astype(
                np.float64 if dtype.is_floating_point() else array.dtype if array.dtype.kind in "biu" else np.int64
            )
        numbers = literal(array.tolist(), dtype is ir.DataType.FLOAT)
        return f"{self.imports.use('ir')}.tensor({numbers}, {self._dtype(dtype)})"

    def _variable(self, value: ir.Value | None) -> str:
        if value is None or not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            return self.names.new("unused")
        if value not in self.texts:
            self._serial += 1
            self.texts[value] = self.names.new(f"t{self._serial}")
        return self.texts[value]

    def _node(self, node: ir.Node) -> list[str]:
        if (tensor := stored_tensor(node.outputs[0])) is not None:
            return self._literal(node, tensor)
        inputs = ["None" if value is None else self._operand(node, value) for value in node.inputs]
        if "then_branch" in node.attributes:
            return self._branches(node, inputs[0])
        if node in self.typed and "to" in node.attributes:
            return [f"{self._variable(node.outputs[0])} = {self.call('CastLike', inputs[0], self.like)}"]
        lines: list[str] = []
        for name, attribute in node.attributes.items():
            inputs.append(f"{_word(name)}={self._attribute(attribute, lines)}")
        opset = self.imports.opset(node.domain, self.program.version(node)) if node.domain else self.opset
        text = f"{opset}.{_word(node.op_type)}({', '.join(inputs)})"
        text = self.call("CastLike", text, self.like) if node in self.typed else text
        outputs = [*node.outputs, *[None] * (self._eager_outputs(node) - len(node.outputs))]
        return [*lines, f"{', '.join(map(self._variable, outputs))} = {text}"]

    def _operand(self, node: ir.Node, value: ir.Value) -> str:
        """Called eagerly, a body takes all entries of an outer sequence to have the first one's shape.

        An entry of another rank, put in and taken out again, ends that belief.
        """
        text, fact, made = self.texts[value], self.program.fact(value), self.program.fact(node.outputs[0])
        if value.graph is node.graph or fact.containers != ("sequence",) or made.containers or not made.is_float:
            return text
        odd = self.call("Unsqueeze", self.call("SequenceAt", text, "0"), "[0]")
        return self.call("SequenceErase", self.call("SequenceInsert", text, odd))

    def _eager_outputs(self, node: ir.Node) -> int:
        """Called eagerly, an operator gives all its optional outputs, but for those that only training has."""
        signature = self.program.signature(node)
        is_inference = "training_mode" in signature.attributes and not node.attributes.get_int("training_mode")
        return 0 if signature.schema is None or is_inference else len(signature.outputs)

    def _literal(self, node: ir.Node, tensor: Any) -> list[str]:
        array, dtype, value = tensor.numpy(), tensor.dtype, node.outputs[0]
        if node in self.typed:
            with np.errstate(over="ignore"):
                is_exact = np.array_equal(array, array.astype(np.float32))
            dtype = ir.DataType.FLOAT if is_exact else dtype
        text = self.constant(array.astype(dtype.numpy()), dtype)
        text = self.call("CastLike", text, self.like) if node in self.typed else text
        if len(text) <= _LONGEST_INLINE and not value.is_graph_output():
            self.texts[value] = text
            return []
        return [f"{self._variable(value)} = {text if text.startswith(self.opset) else self.call('Identity', text)}"]

    def _branches(self, node: ir.Node, condition: str) -> list[str]:
        targets, lines = [self._variable(value) for value in node.outputs], []
        for head, name in ((f"if {self.call('Identity', condition)}:", "then_branch"), ("else:", "else_branch")):
            branch = node.attributes[name].value
            body = self.statements(branch)
            body += [f"{t} = {self.call('Identity', self.texts[v])}" for t, v in zip(targets, branch.outputs)]
            lines += [head, *indented(body)]
        return lines

    def _attribute(self, attribute: ir.Attr, before: list[str]) -> str:
        value = attribute.value
        if isinstance(value, Parameter):
            return value.name
        if attribute.type is ir.AttributeType.GRAPH:
            name = self.names.new(attribute.name)
            before += self._body(name, value)
            return name
        if attribute.type is ir.AttributeType.TENSOR:
            return self._tensor(value.numpy(), value.dtype)
        if attribute.name in schemas.TYPE_ATTRIBUTES and isinstance(value, int) and value in list(ir.DataType):
            return self._dtype(ir.DataType(value))
        if not all(
            isinstance(item, int | float | str | bytes)
            for item in (value if isinstance(value, tuple | list) else [value])
        ):
            raise OptionError(f"onnxscript has no way to write the attribute {attribute.name}")
        return literal(value, single=True)

    def _body(self, name: str, body: ir.Graph) -> list[str]:
        parameters = []
        for value in body.inputs:  # onnxruntime asks for the types of a Loop's counter and condition
            fact = self.program.fact(value)
            is_stated = fact.shape == () and fact.dtype in (ir.DataType.INT64, ir.DataType.BOOL) and not fact.containers
            parameters.append(self._variable(value) + (f": {self.annotation(fact)}" if is_stated else ""))
        lines = [*self.statements(body), f"return {self.results(body)}"]
        return ["", f"@{self.imports.use('graph')}()", f"def {name}({', '.join(parameters)}):", *indented(lines), ""]


def has_body(node: ir.Node) -> bool:
    """Whether it is printed with a nested function."""
    return "then_branch" not in node.attributes and any(True for _ in subgraphs(node))


def eager_opset(program: Program) -> int:
    """Called eagerly, a body runs at the opset in which its owner last changed, so that must be new enough for it."""

    def since(node: ir.Node) -> int:
        return getattr(program.signature(node).schema, "since_version", 0)

    owners = ((node, body) for node in all_nodes(program.graph) for body in subgraphs(node))
    lags = any(since(inner) > since(node) for node, body in owners for inner in all_nodes(body))
    return max(program.opset, _FIRST_WITH_NEW_BODIES * lags)


def _word(name: str) -> str:
    if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
        raise OptionError(f"Python has no way to write the name {name!r}")
    return name


def indented(lines: Iterable[str]) -> list[str]:
    return [line and INDENT + line for line in lines]
