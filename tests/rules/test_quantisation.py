"""Straight-through gradients: against PyTorch's fake quantisation, and on what onnxruntime's quantiser writes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from layer_support import assert_higher_orders, assert_right, one_node, operators
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from support import minilm, model, normal, run

import rewriter

PAIR = """g (float[n, 4] x) => (float[n, 4] y) {{
    q = QuantizeLinear{settings}(x, scale, zero)
    y = DequantizeLinear{settings}(q, scale, zero)
}}"""


def test_a_pair_is_pytorchs_learnable_fake_quantisation():
    x, g, scale, zero = 3 * normal(6, 4), normal(6, 4, seed=1), np.float32([0.01, 0.02, 0.03, 0.1]), [0, 100, -50, 3]
    result = rewriter.apply(model(PAIR.format(settings=""), scale=scale, zero=np.int8(zero)), wrt=["x", "scale"])
    found = run(result, x=x, y_grad=g)
    tx, step, shift = torch.tensor(x, requires_grad=True), torch.tensor(scale, requires_grad=True), torch.tensor(zero)
    torch.fake_quantize_per_channel_affine(tx, step.detach(), shift.int(), 1, -128, 127).backward(torch.tensor(g))
    np.testing.assert_allclose(found["x_grad"], tx.grad, rtol=1e-6)
    assert 0 < (found["x_grad"] == 0).sum() < x.size
    steps = torch.tensor(x) / step
    codes = (steps + (steps.round() - steps).detach() + shift).clamp(-128, 127)
    ((codes - shift) * step).backward(torch.tensor(g))
    np.testing.assert_allclose(found["scale_grad"], step.grad, rtol=1e-3, atol=1e-3)
    assert any("straight through" in note for note in result.report.notes)


RANGES = {
    **{f"INT{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 4, 8, 16)},
    **{f"UINT{bits}": (0, 2**bits - 1) for bits in (2, 4, 8, 16)},
    **{"FLOAT8E4M3FN": (-448, 448), "FLOAT8E4M3FNUZ": (-240, 240), "FLOAT4E2M1": (-6, 6)},
    **{"FLOAT8E5M2": (-57344, 57344), "FLOAT8E5M2FNUZ": (-57344, 57344)},
}


@pytest.mark.parametrize("kind", RANGES)
def test_the_range_of_each_type(kind):
    low, high = RANGES[kind]
    zero = np.zeros((), ir.DataType[kind].numpy())
    source = model(PAIR.format(settings=""), opset=25, ir_version=13, scale=np.float32(0.5), zero=zero)
    feed = {"x": np.float32([[low - 1, low, high, high + 1]]) / 2, "y_grad": np.float32([[1, 2, 3, 4]])}
    result = rewriter.apply(source)
    if kind == "FLOAT4E2M1":  # onnxruntime has no kernel
        (found,) = ReferenceEvaluator(result.to_proto()).run(["x_grad"], feed)
    else:
        found = run(result, feed)["x_grad"]
    np.testing.assert_array_equal(found, [[0, 2, 3, 0]])


def test_blocks():
    scale = np.float32([[0.01, 1], [1, 0.01]])
    text = PAIR.format(settings="<axis=-1, block_size=3>")
    result = rewriter.apply(model(text, opset=21, scale=scale, zero=np.zeros((2, 2), np.int8)), wrt=["x", "scale"])
    found = run(result, x=np.full((2, 4), 2.25, np.float32), y_grad=np.ones((2, 4), np.float32))
    np.testing.assert_allclose(found["x_grad"], [[0, 0, 0, 1], [1, 1, 1, 0]])
    np.testing.assert_allclose(found["scale_grad"], [[3 * 127, -0.25], [3 * -0.25, 127]])


@pytest.mark.parametrize(
    ("shape", "settings"), [((), {}), ((3,), {"axis": 0}), ((3, 2), {"axis": 1, "block_size": 3})], ids=str
)
def test_the_scale_of_stored_codes(shape, settings):
    inputs = [np.int8(9 * normal(3, 5)), normal(*shape), np.int8(3 * normal(*shape, seed=1))]
    assert_right(*one_node("DequantizeLinear", inputs, opset=21, symbolic=True, **settings))


NETWORK = """g (float[n, 2, 6, 6] x) => (float[n, 3] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)
    b = Relu(a)
    c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
    d = Conv(c, w2)
    e = Sigmoid(d)
    f = Mul(d, e)
    h = Add(f, c)
    i = Concat<axis=1>(h, c)
    j = AveragePool<kernel_shape=[2, 2]>(i)
    k = Transpose<perm=[0, 2, 3, 1]>(j)
    l = Reshape(k, sizes)
    m = MatMul(l, w3)
    o = LeakyRelu<alpha=0.3>(m)
    y = Gemm<transB=1>(o, w4, b4)
}"""


def network():
    shapes = {"w1": (4, 2, 3, 3), "b1": (4,), "w2": (4, 4, 1, 1), "w3": (32, 16), "w4": (3, 16), "b4": (3,)}
    weights = {name: 0.3 * normal(*shape) for name, shape in shapes.items()}
    return model(NETWORK, opset=17, ir_version=8, sizes=np.int64([-1, 32]), **weights)


class Batches(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.left = iter([feed])

    def get_next(self):
        return next(self.left, None)


def unsigned(quantised):
    """The same model, with each int8 weight and zero point raised by 128. Without VNNI, x86 saturates on int8."""
    copy = onnx.ModelProto.FromString(quantised.SerializeToString())
    for tensor in copy.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            raised = onnx.numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(raised.astype(np.uint8), tensor.name))
    return copy


def assert_resembles(quantised, original, feed, least=0.97, exact=None):
    """Quantisation moves a few kinks, so the gradients are alike but not equal."""
    values = run(exact or quantised, feed)
    seeds = {f"{name}_grad": normal(*y.shape) for name, y in values.items()}
    found, wanted = (run(rewriter.apply(m, wrt=list(feed)), feed, **seeds) for m in (quantised, original))
    for name, y in values.items():
        np.testing.assert_allclose(found[name], y, atol=0.02 * np.abs(y).max())
    for name in feed:
        a, b = found[f"{name}_grad"].ravel(), wanted[f"{name}_grad"].ravel()
        assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) > least
        assert np.linalg.norm(a) == pytest.approx(np.linalg.norm(b), rel=0.05)


FEED = {"x": normal(8, 2, 6, 6)}
per_channel_or_not = pytest.mark.parametrize("per_channel", [False, True])


def statically_quantised(folder, form, kind, per_channel):
    kinds = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType[kind])
    form, path = quantization.QuantFormat[form], folder / "quantised.onnx"
    wider = Batches({"x": np.concatenate([FEED["x"], 1.2 * FEED["x"]])})  # keeps every value off the ends of its range
    quantization.quantize_static(network(), path, wider, quant_format=form, per_channel=per_channel, **kinds)
    return onnx.load(path)


@per_channel_or_not
def test_sixteen_bits_give_the_float_models_gradient(per_channel, tmp_path):
    assert_resembles(statically_quantised(tmp_path, "QDQ", "QInt16", per_channel), network(), FEED, 0.9999)


@per_channel_or_not
def test_integer_operators_give_the_gradient_of_their_pairs(per_channel, tmp_path):
    chain, pairs = (statically_quantised(tmp_path, form, "QUInt8", per_channel) for form in ("QOperator", "QDQ"))
    assert {"QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearConcat", "QGemm"} <= operators(chain)
    assert_resembles(chain, pairs, FEED, 0.999, exact=unsigned(chain))
    assert rewriter.apply(chain).report.wrt == ["x"]


@per_channel_or_not
def test_dynamic_quantisation(per_channel, tmp_path):
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType.QUInt8}
    quantization.quantize_dynamic(network(), tmp_path / "q.onnx", **options)
    quantised = onnx.load(tmp_path / "q.onnx")
    assert {"ConvInteger", "MatMulInteger"} <= operators(quantised)
    assert_resembles(quantised, network(), FEED)
    assert sorted(rewriter.apply(quantised).report.wrt) == ["b1", "b4"]


def test_a_product_of_two_dynamically_quantised_tensors(tmp_path):
    original = model("g (float[n, 3, 8] a, float[8, 5] b) => (float[n, 3, 5] y) { y = MatMul(a, b) }")
    quantization.quantize_dynamic(original, tmp_path / "q.onnx", extra_options={"MatMulConstBOnly": False})
    original = model("g (float[n, 3, 8] a, float[8, 5] b) => (float[n, 3, 5] y) { y = MatMul(a, b) }")
    assert_resembles(onnx.load(tmp_path / "q.onnx"), original, {"a": normal(2, 3, 8), "b": normal(8, 5)}, 0.999)


def test_a_dynamically_quantised_lstm(tmp_path):
    def original():
        text = "g (float[4, n, 8] x) => (float[4, 1, n, 4] y) { y = LSTM<hidden_size=4>(x, w, r) }"
        return model(text, w=0.4 * normal(1, 16, 8), r=0.4 * normal(1, 16, 4))

    quantization.quantize_dynamic(original(), tmp_path / "q.onnx", per_channel=True, reduce_range=True)
    quantised = onnx.load(tmp_path / "q.onnx")
    assert "DynamicQuantizeLSTM" in operators(quantised)
    assert_resembles(quantised, original(), {"x": normal(4, 2, 8)}, 0.99)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, scale, zero, bias)",
        "q, s, z = DynamicQuantizeLinear(x)  y = com.microsoft.MatMulIntegerToFloat(q, w, s, scale, z, zero, bias)",
    ],
)
def test_fused_dynamic_products(nodes):
    w, scale, zero = np.uint8(128 + 30 * normal(4, 3)), np.float32([0.1, 0.2, 0.3]), np.uint8([120, 128, 130])
    text = f"g (float[n, 2, 4] x) => (float[n, 2, 3] y) {{ {nodes} }}"
    source = model(text, domains=["com.microsoft"], w=w, scale=scale, zero=zero, bias=normal(3))
    x, g, real = normal(5, 2, 4), normal(5, 2, 3), (np.float32(w) - zero) * scale
    found = run(rewriter.apply(source, wrt=["x", "bias"]), x=x, y_grad=g)
    np.testing.assert_allclose(found["y"], run(source, x=x)["y"], atol=1e-4)
    np.testing.assert_allclose(found["x_grad"], g @ real.T, atol=1e-4)
    np.testing.assert_allclose(found["bias_grad"], g.sum((0, 1)), atol=1e-5)
    tangent = run(rewriter.apply(source, wrt=["x"], jvp=True), x=x, x_tangent=x)["y_tangent"]
    np.testing.assert_allclose(tangent, x @ real, atol=1e-4)
    assert rewriter.apply(source).report.wrt == ["bias"]


def n_bits(bits, zeros, groups=None, k=40):
    rng = np.random.default_rng(bits)
    packed, points = (rng.integers(0, 256, shape, np.uint8) for shape in [(3, 3, 2 * bits), (3, -(-3 * bits // 8))])
    zeros = {"none": None, "packed": points, "float": normal(3, 3, seed=2)}[zeros]
    inputs = [normal(2, 2, k), packed, normal(3, 3) / 2**bits, zeros, groups, normal(3)]
    return one_node("com.microsoft::MatMulNBits", inputs, K=k, N=3, bits=bits, block_size=16)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, "packed"), (4, "none"), (4, "packed"), (4, "float"), (8, "none"), (8, "packed")]
)
@pytest.mark.parametrize("wrt", [["i0", "i5"], None], ids=["frozen", "scales"])
def test_matmul_n_bits(bits, zeros, wrt):
    assert_right(*n_bits(bits, zeros), wrt=wrt, step=1e-2)


def test_matmul_n_bits_with_groups():
    assert_right(*n_bits(4, "none", np.arange(48, dtype=np.int32) % 3, k=48), step=1e-2)


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_four_bit_weights_from_onnxruntimes_quantiser(form):
    """A runtime that fused the backward product into an integer kernel would round the gradient."""
    source = model("g (float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, w) }", opset=21, w=normal(64, 32))
    quantiser = MatMulNBitsQuantizer(source, block_size=32, quant_format=quantization.QuantFormat[form])
    quantiser.process()
    quantised, g = quantiser.model.model, normal(64, 32, seed=1)
    found = run(rewriter.apply(quantised), x=np.eye(64, dtype=np.float32), y_grad=g)
    np.testing.assert_allclose(found["x_grad"], g @ found["y"].T, atol=1e-4)
    np.testing.assert_allclose(found["y"], normal(64, 32), atol=0.3)


def test_higher_orders_of_matmul_n_bits():
    assert_higher_orders(*n_bits(4, "packed"), wrt=["i0", "i2"])


def test_second_derivatives_pass_straight_through():
    text = """g (float[4] x) => (float loss) {
        q = QuantizeLinear(x, scale)
        y = DequantizeLinear(q, scale)
        loss = ReduceSumSquare<keepdims=0>(y)
    }"""
    once = rewriter.apply(model(text, scale=np.float32(0.1))).to_proto()
    found = run(rewriter.apply(once, loss="x_grad", wrt=["x"]), x=np.float32([-1, 1, 2, 30]))
    np.testing.assert_allclose(found["x_grad2"], [0, 2, 2, 0], rtol=1e-6)


def test_an_unknown_path_through_the_integers_is_refused():
    text = """g (float[4] x) => (float[4] y) {
        q = QuantizeLinear(x, scale)
        r = BitwiseNot(q)
        s = Identity(r)
        y = DequantizeLinear(s, scale)
    }"""
    with pytest.raises(rewriter.RewriterError, match="quantised"):
        rewriter.apply(model(text, scale=np.float32(0.1)), wrt=["x"])


def test_quantised_minilm_has_the_gradients_of_the_float_model():
    paths = [minilm("model_quantized.onnx"), minilm("model.onnx")]
    ids = np.int64([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102], [101, 2073, 2003, 1996, 7205, 3345, 2276, 102]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    feed["last_hidden_state_grad"] = normal(2, 1, 384).repeat(8, axis=1)
    found, wanted = (run(rewriter.apply(path, wrt=["*LayerNorm.weight"]), feed) for path in paths)
    assert len(found) == 14
    for name in found:
        a, b = found[name].ravel(), wanted[name].ravel()
        assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) > 0.9, name
