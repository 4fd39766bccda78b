"""Runs a model as stock onnxruntime does, or with every float32 tensor widened to float64.

A widened node runs on the first of these that works: onnxruntime's float64 kernel; `onnx.reference`, if it agrees
with onnxruntime's float32 kernel; that float32 kernel.
"""

from __future__ import annotations

import functools
import math
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from rewriter.base.diagnostics import OptionError, RunError
from rewriter.io import protos
from rewriter.ir import schemas
from rewriter.runtime import retyping

LONGEST_RUN = 10
"""In seconds."""

Arrays = dict[str, Any]
Kernel = Callable[[Arrays], list[Any]]


class CannotRun(RunError):
    """No runtime here can compute this."""


class Endless(CannotRun):
    """A Loop ran past the time limit."""


class Erf(OpRun):
    """The one in `onnx.reference` rounds to float32."""

    def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
        return (np.asarray(np.vectorize(math.erf, otypes=[np.float64])(x), x.dtype),)


def brief(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text.rpartition("Status Message: ")[2].rpartition(" was false. ")[2][-400:] or type(error).__name__


def kernel_library(path: str | os.PathLike[str]) -> str:
    """The absolute path of a custom-op library that onnxruntime can load. It would look for a bare name elsewhere."""
    if not os.path.isfile(path):
        raise OptionError(f"cannot read the custom-op library {path}: there is no such file")
    try:
        onnxruntime.SessionOptions().register_custom_ops_library(absolute := os.path.abspath(path))
    except Exception as error:  # onnxruntime's errors share no base class
        raise OptionError(f"{path} is not a custom-op library for onnxruntime: {brief(error)}") from None
    return absolute


def session(model: bytes | str, libraries: Sequence[str], optimise: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_cpu_mem_arena = False
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in libraries:
        options.register_custom_ops_library(library)
    # With fallback, a model that fails to load is loaded again, after a complaint on standard output.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def run_stock(model: onnx.ModelProto, feed: Mapping[str, Any], libraries: Sequence[str] = ()) -> Arrays:
    """The outputs of the model as it is, on onnxruntime with its default optimisations."""
    inputs = {value.name for value in model.graph.input}
    try:
        opened = session(model.SerializeToString(), libraries, optimise=True)
        results = opened.run(None, {name: array for name, array in feed.items() if name in inputs})
    except Exception as error:  # onnxruntime's errors share no base class
        raise CannotRun(brief(error)) from None
    return {value.name: result for value, result in zip(model.graph.output, results)}


def converted(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, list):
        return [converted(item, old, new) for item in value]
    if value is None:
        return None
    array = np.asarray(value)
    with np.errstate(over="ignore"):
        return array.astype(new) if array.dtype == old else array


def widened(value: Any) -> Any:
    return converted(value, np.float32, np.float64)


def is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def first_difference(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> tuple[int, ...] | None:
    """Where two arrays of one shape differ most, if by more than the tolerance, which is relative to their scale."""
    if not is_float(wanted):
        excess = np.asarray(found != wanted, float)
    else:
        a, b = np.asarray(found, np.float64), wanted.astype(np.float64)
        sizes = np.abs(b[np.isfinite(b)])
        scale = max(float(np.median(sizes)), 0.1) if sizes.size else 1.0
        with np.errstate(invalid="ignore"):
            excess = np.abs(a - b) - tolerance * (np.abs(b) + scale)
        excess = np.where((a == b) | np.isnan(b), 0, np.nan_to_num(excess, nan=np.inf))
    if not excess.size or excess.max() <= 0:
        return None
    return tuple(int(i) for i in np.unravel_index(excess.argmax(), excess.shape))


def _agree(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_agree, found, wanted))
    if found is None or wanted is None:
        return found is wanted
    return np.shape(found) == wanted.shape and first_difference(found, wanted, 1e-3) is None


class Wide:
    """Some outputs of a model, as a function of its inputs and initializers, in float64."""

    def __init__(self, model: onnx.ModelProto, outputs: Sequence[str], libraries: Sequence[str] = ()) -> None:
        self.outputs, self._libraries = list(outputs), tuple(libraries)
        self._frame = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        graph = helper.make_graph(protos.needed(model.graph.node, outputs), "wide", [], [])
        retyping.retype(graph, retyping.FLOAT, retyping.DOUBLE)
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        for node in protos.all_nodes(graph.node):
            signature = schemas.standard(node.domain, node.op_type, opsets.get(node.domain, 1))
            if signature and signature.is_random and not any(attribute.name == "seed" for attribute in node.attribute):
                is_integer = signature.attributes["seed"].type is ir.AttributeType.INT
                node.attribute.append(helper.make_attribute("seed", 1 if is_integer else 1.0))
        self._nodes = list(graph.node)
        self._stored = {tensor.name: widened(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
        self._steps: list[tuple[list[str], list[str], Kernel]] = []

    def __call__(self, feed: Mapping[str, Any]) -> list[Any]:
        values = self._stored | {name: widened(array) for name, array in feed.items()}
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                if not self._steps:
                    self._plan(values)
                else:
                    for inputs, outputs, kernel in self._steps:
                        values.update(zip(outputs, kernel({f"i{i}": values[name] for i, name in enumerate(inputs)})))
        except CannotRun:
            self._steps = []
            raise
        except Exception as error:  # the runtimes' errors share no base class
            raise CannotRun(brief(error)) from None
        return [values[name] for name in self.outputs]

    def _plan(self, values: Arrays) -> None:
        """The first run chooses the kernels: one for the whole graph if that works, else one for each node."""
        try:
            self._add_step(self._nodes, self.outputs, values, [_in_float64])
        except Endless:
            raise
        except CannotRun:
            try:
                for node in self._nodes:
                    if (array := protos.constant_array(node)) is not None:
                        self._stored[node.output[0]] = values[node.output[0]] = array
                    else:
                        self._add_step([node], node.output, values, [_in_float64, _by_reference, _in_float32])
            except Endless:
                raise
            except CannotRun as failure:  # some kernels insist on inputs that are constants
                self._steps = []
                try:
                    self._add_step(self._nodes, self.outputs, values, [_in_float32])
                except CannotRun:
                    raise failure from None

    def _add_step(self, nodes: list[onnx.NodeProto], outputs: Any, values: Arrays, ways: list[Any]) -> None:
        made = {name for node in nodes for name in node.output}
        inputs = [name for name in dict.fromkeys(n for node in nodes for n in protos.reads(node)) if name not in made]
        outputs = [name for name in dict.fromkeys(outputs) if name and name in made]
        feed = {f"i{i}": values[name] for i, name in enumerate(inputs)}
        piece = _piece(self._frame, nodes, inputs, outputs, feed)
        failure = ""
        for way in ways:
            try:
                kernel = way(piece, self._libraries, feed)
                values.update(zip(outputs, kernel(feed), strict=True))
            except Endless:
                raise
            except Exception as error:  # the runtimes' errors share no base class
                failure = brief(error)
            else:
                return self._steps.append((inputs, outputs, kernel))
        raise CannotRun(failure)


def _piece(
    frame: onnx.ModelProto, nodes: list[onnx.NodeProto], inputs: list[str], outputs: list[str], feed: Arrays
) -> bytes:
    """The nodes as a model. Its names are canonical, so that equal nodes share a session."""
    piece = protos.copy(frame)
    piece.graph.name = "piece"
    piece.graph.node.extend(nodes)
    names = {name: f"i{i}" for i, name in enumerate(inputs)} | {name: f"o{i}" for i, name in enumerate(outputs)}
    for node in protos.all_nodes(piece.graph.node):
        node.name = ""
    protos.rename(piece.graph.node, names)
    for name, value in feed.items():
        if isinstance(value, np.ndarray):
            piece.graph.input.append(protos.declaration(name, value))
        else:
            kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else retyping.DOUBLE
            piece.graph.input.append(helper.make_tensor_sequence_value_info(name, kind, None))
    piece.graph.output.extend(onnx.ValueInfoProto(name=names[name]) for name in outputs)
    return bytes(piece.SerializeToString())


@functools.lru_cache(maxsize=1024)
def _opened(piece: bytes, libraries: tuple[str, ...]) -> Kernel | str:
    try:
        opened = session(piece, libraries, optimise=False)
    except Exception as error:  # onnxruntime's errors share no base class
        return brief(error)
    nodes = onnx.ModelProto.FromString(piece).graph.node
    run = _run_in_time if any(node.op_type == "Loop" for node in protos.all_nodes(nodes)) else _run
    if protos.is_random(nodes):  # only a new session repeats its draws
        return lambda feed: run(session(piece, libraries, optimise=False), feed)
    return lambda feed: run(opened, feed)


def _run(opened: onnxruntime.InferenceSession, feed: Arrays, options: Any = None) -> list[Any]:
    return list(widened(opened.run(None, feed, options)))


def _run_in_time(opened: onnxruntime.InferenceSession, feed: Arrays) -> list[Any]:
    options = onnxruntime.RunOptions()
    timer = threading.Timer(LONGEST_RUN, setattr, (options, "terminate", True))
    timer.start()
    try:
        return _run(opened, feed, options)
    except Exception:
        if options.terminate:
            raise Endless(f"a Loop was still running after {LONGEST_RUN} seconds") from None
        raise
    finally:
        timer.cancel()


def _in_float64(piece: bytes, libraries: tuple[str, ...], feed: Arrays) -> Kernel:
    if isinstance(kernel := _opened(piece, libraries), str):
        raise CannotRun(kernel)
    return kernel


def _in_float32(piece: bytes, libraries: tuple[str, ...], feed: Arrays) -> Kernel:
    model = onnx.ModelProto.FromString(piece)
    retyping.retype(model.graph, retyping.DOUBLE, retyping.FLOAT)
    kernel = _in_float64(model.SerializeToString(), libraries, feed)
    return lambda feed: kernel({name: converted(value, np.float64, np.float32) for name, value in feed.items()})


def _by_reference(piece: bytes, libraries: tuple[str, ...], feed: Arrays) -> Kernel:
    def kernel(feed: Arrays) -> list[Any]:
        return list(widened(list(evaluator.run(None, {name: _copied(value) for name, value in feed.items()}))))

    model = onnx.ModelProto.FromString(piece)
    evaluator = ReferenceEvaluator(model, new_ops=[Erf])
    try:
        narrow = _in_float32(piece, libraries, feed)
    except CannotRun:
        return kernel
    expected = narrow(feed)  # first, since this one checks its inputs and its time
    if not _agree(kernel(feed), expected):
        raise CannotRun("onnx.reference and onnxruntime disagree")
    return kernel


def _copied(value: Any) -> Any:
    """Some reference kernels write into their inputs."""
    return None if value is None else value.copy()
