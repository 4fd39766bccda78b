"""The most memory that a graph's inner tensors need at one time, in the order in which onnxruntime runs them."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")  # these share their input's buffer


def _executed(path: Path, feed: dict[str, np.ndarray]) -> tuple[onnx.GraphProto, list[dict]]:
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.log_severity_level = True, 3
    options.profile_file_prefix = str(path.with_suffix(".profile"))
    options.optimized_model_filepath = str(path.with_suffix(".optimized.onnx"))
    session = onnxruntime.InferenceSession(path, options)
    session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    return onnx.load(options.optimized_model_filepath).graph, [event for event in events if event["cat"] == "Node"]


def peak_mb(path: Path, feed: dict[str, np.ndarray]) -> float:
    """Inputs, weights and outputs do not count."""
    graph, events = _executed(path, feed)
    nodes, outputs = {node.name: node for node in graph.node}, {value.name for value in graph.output}
    buffers: dict[str, list[int]] = {}  # for each tensor: its buffer's first step, last step and bytes
    events = [event for event in events if event["name"].removesuffix("_kernel_time") in nodes]  # a few have no name
    for step, event in enumerate(events):
        node = nodes[event["name"].removesuffix("_kernel_time")]
        for name in buffers.keys() & node.input:
            buffers[name][1] = step
        for name, described in zip(node.output, event["args"]["output_type_shape"]):
            ((kind, shape),) = described.items()
            if node.op_type in _VIEWS and node.input[0] in buffers:
                buffers[name] = buffers[node.input[0]]
            elif node.op_type not in _VIEWS and name not in outputs:
                buffers[name] = [step, step, math.prod(shape) * np.dtype(kind.replace("float", "float32")).itemsize]
    change = [0] * (len(events) + 1)
    for first, last, size in {id(buffer): buffer for buffer in buffers.values()}.values():
        change[first] += size
        change[last + 1] -= size
    return max(itertools.accumulate(change)) / 2**20
