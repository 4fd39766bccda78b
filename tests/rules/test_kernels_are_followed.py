"""Where onnxruntime's kernel departs from the plain formula, the result keeps the kernel's values or says so."""

import numpy as np
import pytest
from layer_support import assert_right, backward, evaluator, one_node
from support import model, normal, run

import rewriter

LOWEST = float(np.finfo(np.float32).min)
STEP = 0.02


@pytest.mark.parametrize("sizes", ["1,2,4,5", "N,C,H,W"])
@pytest.mark.parametrize(
    "settings",
    [
        "kernel_shape=[3,2], strides=[2,2], ceil_mode=1, count_include_pad=1",
        "kernel_shape=[3,3], strides=[3,2], pads=[1,0,0,1], ceil_mode=1, count_include_pad=1",
        "kernel_shape=[2,2], strides=[2,3], pads=[0,1,1,1], ceil_mode=1, count_include_pad=1, channels_last=1",
        "kernel_shape=[3,2], strides=[2,2], ceil_mode=1",
        'kernel_shape=[1,3], strides=[4,2], auto_pad="SAME_UPPER"',
        'kernel_shape=[2,2], strides=[3,5], auto_pad="SAME_LOWER", ceil_mode=1, count_include_pad=1',
    ],
)
def test_a_quantised_average_pool(settings, sizes):
    text = f"""g (float[{sizes}] x) => (float[?,?,?,?] y) {{ q = QuantizeLinear(x, s, z)
        r = com.microsoft.QLinearAveragePool <{settings}> (q, s, z, s, z)  y = DequantizeLinear(r, s, z) }}"""
    source = model(text, domains=["com.microsoft"], s=np.float32(STEP), z=np.uint8(0))
    x = np.random.default_rng(0).uniform(1, 4, (1, 2, 4, 5)).astype(np.float32)
    wanted = run(source, x=x)["y"]
    found = run(rewriter.apply(source, wrt="x"), x=x, y_grad=np.ones_like(wanted))
    np.testing.assert_allclose(found["y"], wanted, atol=1.01 * STEP)
    # The pool is linear but for its rounding.
    np.testing.assert_allclose((found["x_grad"] * x).sum(), wanted.sum(), atol=STEP * wanted.size)


MASKS = {
    "left padding": [[0, 0, 1], [0, 1, 1]],
    "for each query": [[[0, 1, 1], [0, 0, 1], [1, 1, 0]]] * 2,
    "ends": [2, 3],
    "ends and starts": [3, 2, 2, 1],
    "one flag": [[0], [1]],
}


@pytest.mark.parametrize("hidden", [-3.0, -1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_the_masks_of_fused_attention(mask, causal, hidden):
    inputs = [normal(2, 3, 4), normal(4, 12) / 2, normal(12), np.int32(MASKS[mask])]
    settings = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": hidden, "symbolic": bool(causal)}
    source, feed = one_node("com.microsoft::Attention", inputs, **settings)
    wanted = evaluator(source)(feed)
    found, _ = backward(source, feed, wanted)
    np.testing.assert_allclose(found["o0"], wanted["o0"], atol=1e-4, equal_nan=False)
    assert all(np.isfinite(array).all() for array in found.values())
    if hidden == -3:
        assert_right(source, feed, step=5e-4)


@pytest.mark.parametrize("given", [{}, {"activation_alpha": [0.4]}, {"activation_beta": [0.6]}], ids=str)
@pytest.mark.parametrize("activation", ["Affine", "ThresholdedRelu", "ScaledTanh", "LeakyRelu", "HardSigmoid", "Elu"])
@pytest.mark.parametrize(("kind", "gates", "before"), [("RNN", 1, 0), ("GRU", 3, 1), ("LSTM", 4, 2)])
def test_the_default_parameters_of_recurrent_activations(kind, gates, before, activation, given):
    inputs = [normal(3, 2, 3), normal(1, 2 * gates, 3), normal(1, 2 * gates, 2) / 2]
    kinds = ["Sigmoid"] * before + [activation]
    assert_right(*one_node(kind, inputs, hidden_size=2, activations=kinds, **given), step=5e-4)


def test_a_negative_clip_of_an_rnn_clips_nothing():
    assert_right(*one_node("RNN", [normal(3, 2, 3), normal(1, 2, 3), normal(1, 2, 2)], hidden_size=2, clip=-1.0))


def notes(source):
    return " ".join(rewriter.apply(source, wrt="i0").report.notes)


def test_the_summary_says_where_attention_follows_the_specification():
    q, k, past = normal(1, 1, 1, 4), normal(1, 1, 2, 4), normal(1, 1, 3, 4)
    assert "lowest float" in notes(one_node("Attention", [q, k, k, np.full((1, 2), LOWEST, "f")], opset=23)[0])
    assert "kernel" not in notes(one_node("Attention", [q, k, k, np.bool_([[1, 0]])], opset=23)[0])
    cached = {"opset": 24, "is_causal": 1, "outputs": 3}
    assert "several new keys" in notes(one_node("Attention", [q, k, k, None, past, past], **cached)[0])
    assert "kernel" not in notes(one_node("Attention", [q, q, q, None, past, past], **cached)[0])


@pytest.mark.parametrize("kind", [np.int8, np.uint8])
def test_the_summary_says_where_an_integer_kernel_can_saturate(kind):
    text = """g (float[2,2] i0) => (float[2,2] y) { q = QuantizeLinear(i0, s, z)
        r = QLinearMatMul(q, s, z, w, s, wz, s, z)  y = DequantizeLinear(r, s, z) }"""
    source = model(text, s=np.float32(STEP), z=np.uint8(128), w=np.ones((2, 2), kind), wz=kind(0))
    assert ("saturate" in notes(source)) == (kind is np.int8)
