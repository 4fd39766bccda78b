"""The time and memory of the `rewriter` command itself."""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


def write_chain(count: int, path: Path) -> None:
    """MatMul, Add, Tanh and a residual Add, over and over, with a symbolic batch size."""
    nodes, weights, x, rng = [], [], "x", np.random.default_rng(0)
    for i in range(count // 4):
        weights.append(numpy_helper.from_array(rng.normal(size=(4, 4)).astype(np.float32) / 8, f"w{i}"))
        weights.append(numpy_helper.from_array(rng.normal(size=4).astype(np.float32), f"b{i}"))
        nodes.append(helper.make_node("MatMul", [x, f"w{i}"], [f"product{i}"]))
        nodes.append(helper.make_node("Add", [f"product{i}", f"b{i}"], [f"sum{i}"]))
        nodes.append(helper.make_node("Tanh", [f"sum{i}"], [f"change{i}"]))
        nodes.append(helper.make_node("Add", [x, f"change{i}"], [x := f"x{i}"]))
    nodes.append(helper.make_node("ReduceSum", [x], ["loss"], keepdims=0))
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 4])]
    outputs = [helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, [])]
    graph = helper.make_graph(nodes, "chain", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)


def _seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def _cost(model: Path) -> tuple[float, float]:
    """Seconds and peak kilobytes of `apply`. The process reports its own peak, since `ru_maxrss` inherits ours."""
    program = "from rewriter.cli import main; assert not main(); print(open('/proc/self/status').read())"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", program, "apply", model], capture_output=True, text=True, check=True)
    return time.perf_counter() - start, float(done.stdout.partition("VmHWM:")[2].split()[0])


def _ratio(ours: tuple[object, ...], peer: tuple[object, ...]) -> str:
    a, b = (statistics.median(times) for times in zip(*((_seconds(*ours), _seconds(*peer)) for _ in range(3))))
    return f"{a / b:.2f}x ({a:.1f} s, {b:.1f} s)"


def report() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {count: Path(folder, f"chain{count}.onnx") for count in (8, 10_000, 100_000)}
        for count, path in paths.items():
            write_chain(count, path)
        apply = {count: ("-m", "rewriter", "apply", path) for count, path in paths.items()}
        print(f"rewriter\n  small model      {_ratio(apply[8], ('-c', 'import onnxscript'))} `import onnxscript`")
        if importlib.util.find_spec("onnx_ad"):
            peer = ("-m", "onnx_ad", "reverse", paths[10_000], Path(folder, "peer.onnx"))
            print(f"  10,000 nodes     {_ratio(apply[10_000], peer)} onnx-ad")
        else:
            print("  10,000 nodes     not compared: onnx-ad is not installed")
        (seconds, memory), (more_seconds, more_memory) = _cost(paths[10_000]), _cost(paths[100_000])
        growth = f"{more_seconds / seconds:.1f}x the time and {more_memory / memory:.1f}x the memory"
        print(f"  100,000 nodes    {growth} of 10,000")
        result = onnx.load(paths[100_000].with_suffix(".grad.onnx"))
        print(f"  result           {len(result.graph.node) / 100_000:.2f}x the nodes")
