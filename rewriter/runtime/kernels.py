"""Runs a graph that is being rewritten, a node at a time, so that every tensor in it can be looked at."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx.reference import ReferenceEvaluator

from rewriter.base import progress
from rewriter.io import protos
from rewriter.ir import facts, ordering, schemas
from rewriter.ir.facts import Fact
from rewriter.ir.inference import stored_tensor
from rewriter.ir.program import Program, all_values, subgraphs
from rewriter.runtime import execution, retyping
from rewriter.runtime.execution import CannotRun

Run = Callable[[Sequence[Any]], list[Any]]
_IR_VERSION = 10
_INNER_TYPE = "stash_type"
"""The attribute by which a normalisation computes in float32, whatever its input is."""


class NodeFailure(CannotRun):
    def __init__(self, node: ir.Node, message: str) -> None:
        super().__init__(message)
        self.node = node


class Kernel:
    """One node as a function. Each input is an argument of its own, and so is each tensor that its bodies read."""

    def __init__(self, program: Program, node: ir.Node, inputs: Sequence[ir.Value | None], libraries: Sequence[str]):
        for body in subgraphs(node):
            ordering.settle(program, body)
        self.node, self._libraries = node, tuple(libraries)
        self.operands = [value and program.current(value) for value in (*inputs, *ordering.captured(node))]
        self.outputs = [value for value in node.outputs if value.name]
        self._model = _as_model(program, node, self.operands, len(inputs))
        self.is_random = protos.is_random(self._model.graph.node)
        self._runs: dict[tuple[bool, bool], Run | str] = {}

    def exists(self) -> bool:
        """Whether onnxruntime has a kernel for the node."""
        return callable(_load(self._model.SerializeToString(), self._libraries, False, self.is_random))

    def native(self, arguments: Sequence[Any]) -> list[Any]:
        """In the model's own types: on onnxruntime, or on `onnx.reference` where that has no kernel."""
        try:
            return self.run(arguments, wide=False, reference=False)
        except CannotRun as failure:
            if isinstance(self._runs[False, False], str):
                with contextlib.suppress(CannotRun):
                    return self.run(arguments, wide=False, reference=True)
            raise NodeFailure(self.node, str(failure)) from None

    def run(self, arguments: Sequence[Any], wide: bool, reference: bool) -> list[Any]:
        """With `wide`, float32 is float64 throughout. Raises `CannotRun`."""
        if (wide, reference) not in self._runs:
            model = _widened(self._model) if wide else self._model
            self._runs[wide, reference] = _load(model.SerializeToString(), self._libraries, reference, self.is_random)
        if isinstance(run := self._runs[wide, reference], str):
            raise CannotRun(run)
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                return run(execution.widened(list(arguments)) if wide and _has_narrow(arguments) else arguments)
        except Exception as error:  # the runtimes' errors share no base class
            raise CannotRun(execution.brief(error)) from None


def _has_narrow(arguments: Sequence[Any]) -> bool:
    return any(part.dtype == np.float32 for argument in arguments for part in parts(argument))


def parts(value: Any) -> list[np.ndarray]:
    """The arrays of a tensor, a sequence or an optional."""
    if isinstance(value, list):
        return [array for item in value for array in parts(item)]
    return [] if value is None else [np.asarray(value)]


def _declare(declaration: onnx.ValueInfoProto, fact: Fact, with_rank: bool = False) -> None:
    if (kind := facts.onnx_type(fact)) is not None:
        declaration.ClearField("type")
        ir.serde.serialize_type_into(declaration.type, kind)
        if with_rank and fact.shape is not None and not fact.containers:
            declaration.type.tensor_type.shape.SetInParent()
            for _ in fact.shape:
                declaration.type.tensor_type.shape.dim.add()


def _as_model(program: Program, node: ir.Node, operands: list[ir.Value | None], count: int) -> onnx.ModelProto:
    """Its names are canonical, so that equal nodes share a session."""
    proto = ir.serde.serialize_node(node)
    names = {value.name: f"in:{index}" for index, value in enumerate(operands) if value and index >= count}
    inner = {value.name: value for body in subgraphs(node) for value in all_values(body)}
    for member in protos.all_nodes([proto]):
        member.name = member.doc_string = ""
        member.ClearField("metadata_props")
        for body in protos.bodies(member):
            body.ClearField("value_info")
            for declaration in (*body.input, *body.output):
                if declaration.name in inner:
                    _declare(declaration, program.fact(inner[declaration.name]), declaration in body.input)
    protos.rename([proto], names)
    proto.input[:] = [f"in:{index}" if value else "" for index, value in enumerate(operands[:count])]
    proto.output[:] = [f"out:{index}" if value.name else "" for index, value in enumerate(node.outputs)]
    graph = helper.make_graph([proto], "node", [], [onnx.ValueInfoProto(name=name) for name in proto.output if name])
    for index, value in enumerate(operands):
        if value is not None:
            _declare(graph.input.add(name=f"in:{index}"), program.fact(value), with_rank=True)
    domains = {"", *(member.domain for member in protos.all_nodes([proto]))}
    functions = [] if domains == {""} else list(map(ir.serde.serialize_function, program.model.functions.values()))
    imports = [
        helper.make_opsetid(*item) for item in program.model.opset_imports.items() if functions or item[0] in domains
    ]
    return helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=imports, functions=functions)


def _widened(model: onnx.ModelProto) -> onnx.ModelProto:
    wide, opsets = protos.copy(model), {entry.domain: entry.version for entry in model.opset_import}
    retyping.retype(wide.graph, retyping.FLOAT, retyping.DOUBLE)
    for node in protos.all_nodes(wide.graph.node):
        signature = schemas.standard(node.domain, node.op_type, opsets.get(node.domain, 1))
        if signature is not None and _INNER_TYPE in signature.attributes:
            kept = [attribute for attribute in node.attribute if attribute.name != _INNER_TYPE]
            node.ClearField("attribute")
            node.attribute.extend([*kept, helper.make_attribute(_INNER_TYPE, retyping.DOUBLE)])
    for function in wide.functions:
        body = helper.make_graph(function.node, "body", [], [])
        retyping.retype(body, retyping.FLOAT, retyping.DOUBLE)
        function.ClearField("value_info")
        function.ClearField("node")
        function.node.extend(body.node)
    return wide


@functools.lru_cache(maxsize=2048)
def _load(model: bytes, libraries: tuple[str, ...], reference: bool, is_random: bool) -> Run | str:
    """A function that runs the model, or the reason why there is none."""
    try:
        if reference:
            opened: Any = ReferenceEvaluator(onnx.ModelProto.FromString(model), new_ops=[execution.Erf])
        else:
            opened = execution.session(model, libraries, optimise=False)
    except Exception as error:  # the runtimes' errors share no base class
        return execution.brief(error)

    def run(arguments: Sequence[Any]) -> list[Any]:
        feed = {f"in:{index}": value for index, value in enumerate(arguments) if value is not None}
        if reference:  # some of its kernels write into their inputs
            results = opened.run(None, {name: value.copy() for name, value in feed.items()})
            return [value if isinstance(value, list | None) else np.asarray(value) for value in results]
        # Only a new session repeats its draws.
        return list((execution.session(model, libraries, optimise=False) if is_random else opened).run(None, feed))

    return run


class Values:
    """The tensors of the main graph for one set of inputs, each computed when it is first needed."""

    def __init__(self, program: Program, libraries: Sequence[str]) -> None:
        self.program, self.libraries = program, libraries
        self.known: dict[ir.Value, Any] = {}
        self.supply: Callable[[ir.Value], Any] = self.known.__getitem__
        """Gives the value of an input that has none yet."""
        self._kernels: dict[ir.Node, Kernel] = {}

    def kernel(self, node: ir.Node) -> Kernel:
        if node not in self._kernels:
            self._kernels[node] = Kernel(self.program, node, node.inputs, self.libraries)
        return self._kernels[node]

    def __getitem__(self, value: ir.Value | None) -> Any:
        """Raises `NodeFailure`."""
        if value is None:
            return None
        if (value := self.program.current(value)) not in self.known:
            if (tensor := stored_tensor(value)) is not None:
                self.known[value] = tensor.numpy()
            elif value.producer() is None:
                self.known[value] = self.supply(value)
            else:
                self.compute([value])
        return self.known[value]

    def compute(self, values: Iterable[ir.Value], label: str = "") -> None:
        nodes = ordering.ancestors(self.program.graph, map(self.program.current, values), self.known)
        for node in progress.track(nodes, label) if label else nodes:
            if stored_tensor(node.outputs[0]) is None:
                kernel = self.kernel(node)
                results = kernel.native([self[value] for value in kernel.operands])
                for output, result in zip(kernel.outputs, results):
                    self.known.setdefault(output, result)
