"""Builds a page that trains a classifier in the browser, and serves it on this machine. Needs npm the first time."""

import argparse
import contextlib
import functools
import http.server
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file

HERE = Path(__file__).resolve().parent
RUNTIME = HERE / "node_modules" / "onnxruntime-web" / "dist"
RUNTIME_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")

# The opset and IR version are ones that onnxruntime-web loads; onnx's own defaults are too new.
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
spirals (float[batch, 2] x) => (float[batch, 3] scores) {
    h1 = Gemm(x, w1, b1)
    a1 = Tanh(h1)
    h2 = Gemm(a1, w2, b2)
    a2 = Tanh(h2)
    scores = Gemm(a2, w3, b3)
}
"""


def untrained_model(random):
    model = onnx.parser.parse_model(MODEL)
    for layer, shape in enumerate([(2, 32), (32, 32), (32, 3)], 1):
        weights = {f"w{layer}": random.normal(0, shape[0] ** -0.5, shape), f"b{layer}": np.zeros(shape[1])}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(v.astype("float32"), k) for k, v in weights.items())
    return model


def spirals(random, count):
    """Points on three arms, labelled with their arm."""
    labels, radius = random.integers(3, size=count), random.uniform(0.08, 1, count)
    angle = 2 * np.pi * labels / 3 + 6 * radius + random.normal(0, 0.22, count)
    points = 2 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return {"x": points.astype(np.float32), "labels": labels.astype(np.int64)}


def install_runtime():
    if all((RUNTIME / name).exists() for name in RUNTIME_FILES):
        return
    if (npm := shutil.which("npm")) is None:
        sys.exit("error: onnxruntime-web comes from npm, which is not on PATH; install Node.js")
    if subprocess.run([npm, "install", "--omit=dev", "--no-audit", "--no-fund"], cwd=HERE).returncode:
        sys.exit("error: npm could not install onnxruntime-web")


def build(site):
    """Afterwards `site` is a static site, which any web server can host."""
    install_runtime()
    shutil.copytree(HERE / "page", site, dirs_exist_ok=True)
    for name in RUNTIME_FILES:
        shutil.copyfile(RUNTIME / name, site / name)
    random = np.random.default_rng(0)
    onnx.save(untrained_model(random), site / "model.onnx")
    save_file(spirals(random, 768), site / "train.safetensors")
    save_file(spirals(random, 512), site / "test.safetensors")
    command = (
        "apply model.onnx --loss-fn cross_entropy --optimizer adam --lr 0.01 --state state.safetensors -o step.onnx"
    )
    print("$ rewriter", command, flush=True)
    if status := subprocess.run([sys.executable, "-m", "rewriter", *command.split()], cwd=site).returncode:
        sys.exit(status)


class Handler(http.server.SimpleHTTPRequestHandler):
    def guess_type(self, path):
        """Browsers insist on these types, and the system's table may lack them."""
        types = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}
        return types.get(Path(path).suffix) or super().guess_type(path)

    def log_request(self, code="-", size="-"):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: 8000)")
    parser.add_argument("--out", type=Path, default=HERE / "out", help="the folder to build the site in")
    arguments = parser.parse_args()
    handler = functools.partial(Handler, directory=arguments.out)
    try:
        server = http.server.ThreadingHTTPServer(("127.0.0.1", arguments.port), handler)
    except (OSError, OverflowError) as error:
        sys.exit(f"error: cannot listen on port {arguments.port} ({error}); choose another with --port")
    with server, contextlib.suppress(KeyboardInterrupt):
        build(arguments.out)
        print(f"\nOpen http://127.0.0.1:{server.server_port}/ (Ctrl-C stops the server)", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
