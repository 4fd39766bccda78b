"""Runs a whole model with every float32 tensor widened to float64.

A widened node runs on the first of these that works: onnxruntime's float64 kernel; `onnx.reference`, if it agrees
with onnxruntime's float32 kernel; that float32 kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rewriter.io import protos
from rewriter.runtime import retyping
from rewriter.runtime.arrays import Arrays, widened
from rewriter.runtime.execution import CannotRun, Endless
from rewriter.runtime.pieces import CHECKED_REFERENCE, NARROW, WIDE, Piece, Way, input_name, output_name


class _Step(NamedTuple):
    piece: Piece
    way: Way
    inputs: list[str]
    outputs: list[str]


class Wide:
    """Some outputs of a model, as a function of its inputs and initializers, in float64."""

    def __init__(self, model: onnx.ModelProto, outputs: Sequence[str], libraries: Sequence[str] = ()) -> None:
        self.outputs, self._libraries = list(outputs), libraries
        self._frame = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        self._nodes = list(helper.make_graph(protos.needed(model.graph.node, outputs), "copy", [], []).node)
        self._stored = {tensor.name: widened(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
        self._steps: list[_Step] | None = None

    def __call__(self, feed: Mapping[str, Any]) -> list[Any]:
        """Raises `CannotRun`."""
        values = self._stored | {name: widened(array) for name, array in feed.items()}
        if self._steps is None:
            self._steps = self._plan(values)
        else:
            for piece, way, inputs, outputs in self._steps:
                values.update(zip(outputs, widened(piece.run(_looked_up(values, inputs), way))))
        return _looked_up(values, self.outputs)

    def _plan(self, values: Arrays) -> list[_Step]:
        """The first run chooses the kernels: one for the whole graph if that works, else one for each node."""
        failures = []
        for plan in (
            lambda: [self._step(self._nodes, self.outputs, values, WIDE)],
            lambda: self._step_by_step(values),
            lambda: [self._step(self._nodes, self.outputs, values, NARROW)],  # some kernels insist on constants
        ):
            try:
                return plan()
            except Endless:
                raise
            except CannotRun as failure:
                failures.append(failure)
        raise failures[1]  # that of a single node tells most

    def _step_by_step(self, values: Arrays) -> list[_Step]:
        steps = []
        for node in self._nodes:
            if (array := protos.constant_array(node)) is not None:
                self._stored[node.output[0]] = values[node.output[0]] = widened(array)
            else:
                steps.append(self._step([node], node.output, values, WIDE, CHECKED_REFERENCE, NARROW))
        return steps

    def _step(self, nodes: list[onnx.NodeProto], wanted: Sequence[str], values: Arrays, *ways: Way) -> _Step:
        """Run the nodes in the first way that works, and add their results to `values`."""
        made = {name for node in nodes for name in node.output}
        inputs = [name for name in dict.fromkeys(n for node in nodes for n in protos.reads(node)) if name not in made]
        outputs = [name for name in dict.fromkeys(wanted) if name and name in made]
        arguments = _looked_up(values, inputs)
        piece = Piece(self._as_model(nodes, dict(zip(inputs, arguments)), outputs), self._libraries, is_timed=True)
        way, results = piece.choose(arguments, *ways)
        if len(results) != len(outputs):
            raise CannotRun(f"it gives {len(results)} results for {len(outputs)} outputs")
        values.update(zip(outputs, widened(results)))
        return _Step(piece, way, inputs, outputs)

    def _as_model(self, nodes: list[onnx.NodeProto], inputs: Arrays, outputs: list[str]) -> onnx.ModelProto:
        model = protos.copy(self._frame)
        model.graph.name = "piece"
        model.graph.node.extend(nodes)
        names = {name: input_name(index) for index, name in enumerate(inputs)}
        names |= {name: output_name(index) for index, name in enumerate(outputs)}
        for node in protos.all_nodes(model.graph.node):
            node.name = ""
        protos.rename(model.graph.node, names)
        model.graph.input.extend(_declaration(names[name], value) for name, value in inputs.items())
        model.graph.output.extend(onnx.ValueInfoProto(name=names[name]) for name in outputs)
        return model


def _declaration(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, np.ndarray):
        return protos.declaration(name, value)
    kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else retyping.DOUBLE
    return helper.make_tensor_sequence_value_info(name, kind, None)


def _looked_up(values: Arrays, names: Sequence[str]) -> list[Any]:
    try:
        return [values[name] for name in names]
    except KeyError as missing:
        raise CannotRun(f"nothing gives the tensor {missing}") from None
