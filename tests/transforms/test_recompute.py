"""--recompute gives the same gradients, and its work survives onnxruntime's optimizer."""

import collections

import numpy as np
import onnx
import onnxruntime
from support import SHARED, model, needs_shared, normal, run

import rewriter


def tower(layer):
    nodes = " ".join(layer.format(x=f"h{i}", y=f"h{i + 1}", i=i) for i in range(16))
    weights = {f"w{i}": normal(8, 8, seed=i) / 3 for i in range(16)}
    text = f"g (float[N, 8] h0) => (float loss) {{ {nodes} loss = ReduceSum <keepdims=0> (h16) }}"
    return model(text, ratio=np.float32(0.25), on=np.bool_(True), **weights)


def operators_after_optimizing(result, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    onnxruntime.InferenceSession(result.to_proto().SerializeToString(), options)
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def test_the_gradients_are_equal_and_the_runtime_does_not_merge_the_copies(tmp_path):
    forward = tower("p{i} = MatMul({x}, w{i}) {y} = Tanh(p{i})")
    plain, lean = rewriter.apply(forward), rewriter.apply(forward, recompute=True)
    expected, found = run(plain, h0=normal(5, 8)), run(lean, h0=normal(5, 8))
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)
    assert operators_after_optimizing(plain, tmp_path / "a.onnx")["Tanh"] == 16
    assert 16 + 6 <= operators_after_optimizing(lean, tmp_path / "b.onnx")["Tanh"] < 32


def test_random_draws_are_kept():
    """The network is homogeneous of degree 1 in each weight, so <w, w_grad> is the loss, if the masks agree."""
    forward = tower("p{i} = MatMul({x}, w{i}) d{i} = Dropout(p{i}, ratio, on) {y} = LeakyRelu <alpha=0.5> (d{i})")
    found = run(rewriter.apply(forward, recompute=True), h0=normal(5, 8))
    for i in range(16):
        np.testing.assert_allclose((found[f"w{i}_grad"] * normal(8, 8, seed=i) / 3).sum(), found["loss"], rtol=1e-3)


@needs_shared
def test_batch_norm_statistics_are_updated_once():
    case = SHARED / "cases/first/mobilenetv2_bn"
    feed = {key[6:]: value for key, value in np.load(case / "reference.npz").items() if key.startswith("input/")}
    expected, found = (run(rewriter.apply(case / "model.onnx", recompute=flag), feed) for flag in (False, True))
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6 + 1e-4 * np.abs(expected[name]).max())
