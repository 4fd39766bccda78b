"""Writes the two files beside it: an untrained 2-32-32-3 network, and 600 points on the three arms of a spiral."""

from pathlib import Path

import numpy as np
import onnx

HERE = Path(__file__).parent
GRAPH = """
<ir_version: 8, opset_import: ["" : 18]>
spiral (float[batch, 2] point) => (float[batch, 3] scores) {
    a = Gemm(point, w1, b1)
    b = Relu(a)
    c = Gemm(b, w2, b2)
    d = Relu(c)
    scores = Gemm(d, w3, b3)
}
"""


def main():
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(GRAPH)
    for layer, (rows, columns) in enumerate([(2, 32), (32, 32), (32, 3)], 1):
        for name, shape in {f"w{layer}": (rows, columns), f"b{layer}": columns}.items():
            values = rng.uniform(-1, 1, shape) / np.sqrt(rows)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, HERE / "model.onnx")

    arm, radius = rng.integers(0, 3, 600), rng.uniform(0.2, 2, 600)
    angle = 2 * np.pi * arm / 3 + 2.5 * radius + rng.normal(0, 0.25, 600)
    points = zip(radius * np.cos(angle), radius * np.sin(angle), arm)
    (HERE / "points.csv").write_text("x,y,arm\n" + "".join(f"{x:.4f},{y:.4f},{label}\n" for x, y, label in points))


if __name__ == "__main__":
    main()
