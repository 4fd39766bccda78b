"""Peak memory and time of each command on a model with 2.5 GB of external weights.

    python benchmarks/huge.py [--megabytes 2560] [--cap 500] [--folder DIR] [--quick]

It needs Linux, and free disk space of seven times the weights. Each command runs in a process of its own, and writes
to another folder than the model's. The exit status is 1 if a command fails or passes the cap.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

WIDTH = 4096
LAYER_BYTES = 4 * WIDTH * WIDTH
# The kernel's own figure for a child starts from its parent's, so each command reports its own high-water mark.
MEASURED = """
import re, sys
from rewriter.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def weight(name, shape, offset):
    tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=shape, data_location="EXTERNAL")
    for key, value in {"location": "model.onnx.data", "offset": offset, "length": 4 * np.prod(shape)}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def build(folder, layers):
    """An embedding table with half of the weights, and then residual layers with the rest."""
    block = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH
    with open(folder / "model.onnx.data", "wb") as data:
        for index in range(layers):
            np.roll(block, index).tofile(data)
    first = layers // 2
    weights = [weight("table", [first * WIDTH, WIDTH], 0)]
    nodes = [helper.make_node("Gather", ["table", "ids"], [f"h{first}"])]
    for i in range(first, layers):
        weights.append(weight(f"w{i}", [WIDTH, WIDTH], i * LAYER_BYTES))
        nodes.append(helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"p{i}"]))
        nodes.append(helper.make_node("Tanh", [f"p{i}"], [f"t{i}"]))
        nodes.append(helper.make_node("Add", [f"h{i}", f"t{i}"], [f"h{i + 1}"]))
    weights.append(onnx.numpy_helper.from_array(block[:, :10] * WIDTH, "head"))
    nodes.append(helper.make_node("MatMul", [f"h{layers}", "head"], ["y"]))
    inputs = [helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, ["N"])]
    outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", 10])]
    graph = helper.make_graph(nodes, "huge", inputs, outputs, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), folder / "model.onnx"
    )
    return folder / "model.onnx"


def predict(path):
    """The output `y` on stock onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(str(path), options)
    feed = {"ids": np.array([1, WIDTH - 1]), "labels": np.zeros((2, 10), np.float32)}
    return session.run(["y"], {given.name: feed[given.name] for given in session.get_inputs()})[0]


def measure(arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", MEASURED, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode or done.stderr:
        sys.exit(f"{arguments[0]} failed or was not quiet: {done.stderr}")
    return int(done.stdout.split()[-1]) / 1024, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=2560, help="the size of the weights")
    parser.add_argument("--cap", type=int, default=500, help="the most megabytes that a command may use")
    parser.add_argument("--folder", help="where to put the files, which are deleted afterwards")
    parser.add_argument("--quick", action="store_true", help="only three commands, and do not run the results")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=parsed.folder) as name:
        folder = Path(name)
        source = build(folder, max(2, (parsed.megabytes << 20) // LAYER_BYTES))
        out, state, head = folder / "out/result.onnx", folder / "state.safetensors", folder / "head.safetensors"
        apply = ["apply", source, "-o", out, "--loss-fn", "mse"]
        cases = {
            "inspect": ["inspect", source],
            "apply, all trained": apply,
            "apply, the head trained": [*apply, "--wrt", "head"],
            "apply --optimizer adam, all": [*apply, "--optimizer", "adam"],
            "apply --optimizer adam --state, the head": [
                *apply,
                "--optimizer",
                "adam",
                "--wrt",
                "head",
                "--state",
                head,
            ],
            "apply --optimizer adam --state, all": [*apply, "--optimizer", "adam", "--state", state],
            "export, the head": ["export", source, head, "-o", out],
            "export, all": ["export", source, state, "-o", out],
        }
        if parsed.quick:
            cases = {label: cases[label] for label in ("inspect", "apply --optimizer adam --state, all", "export, all")}
        expected, peaks = None if parsed.quick else predict(source), []
        print("| Command | Peak memory | Time | Written |\n|---|---|---|---|")
        for label, arguments in cases.items():
            out.parent.mkdir()
            peak, seconds = measure(arguments)
            files = [*out.parent.iterdir(), *arguments[-1:] * ("--state" in arguments)]
            written = sum(path.stat().st_size for path in files)
            print(f"| {label} | {peak:.0f} MB | {seconds:.1f} s | {written / 2**30:.1f} GB |", flush=True)
            if expected is not None and out.exists() and "--optimizer" not in arguments:
                onnx.checker.check_model(str(out), full_check=True)
                np.testing.assert_allclose(predict(out), expected, rtol=1e-4, atol=1e-6)
            peaks.append(peak)
            shutil.rmtree(out.parent)
    return int(max(peaks) > parsed.cap)


if __name__ == "__main__":
    sys.exit(main())
