"""The numbers and tables of a formula are not trained, and weights that resemble them are."""

import numpy as np
import onnx
import pytest
import torch
from support import command, model, normal, run

import rewriter

X, W = normal(5, 16), normal(16, 16) / 4


def source(nodes, **stored):
    text = (
        f"g (float[5, 16] x) => (float loss) {{ h = MatMul(x, w) a = Relu(h) {nodes} loss = ReduceSum<keepdims=0>(y) }}"
    )
    return model(text, w=W, **{name: np.float32(value) for name, value in stored.items()})


@pytest.mark.parametrize(
    ("nodes", "number"),
    [
        ("y = Pow(h, t)", [2]),
        ("p = Pow(h, t) y = Mul(p, t)", [[2]]),
        ("u = Identity(t) y = Pow(a, u)", [1 / 3]),
        ("e = Add(a, t) y = Sqrt(e)", [[1e-5]]),
        ("e = Add(t, a) y = Div(h, e)", [0.1]),
        ("e = Add(a, t) y = Log(e)", [1]),
        ("y = Max(a, t)", [1e-12]),
        ("y = Add(a, t)", [np.finfo(np.float32).eps]),
        ("e = Tanh(h) y = Add(t, e)", [1]),
        ("s = Sigmoid(h) y = Sub(t, s)", [1]),
        ("y = Add(a, t)", [3]),
        ("y = Div(a, t)", [6]),
        ("y = Div(h, t)", [2**0.5]),
        ("e = Erf(h) g = Add(e, e) m = Mul(h, t) y = Mul(m, g)", [0.5]),
    ],
)
def test_a_number_of_a_formula_is_left_out(nodes, number):
    report = rewriter.apply(source(nodes, t=number)).report
    assert (report.wrt, report.left_out) == (["w"], {"t": "numbers of formulas"})
    assert rewriter.apply(source(nodes, t=number), wrt=["*", "t"]).report.wrt == ["w", "t"]


@pytest.mark.parametrize("name", ["p2o.helper.constant.7", "model/mul/y:0"])
def test_a_number_that_the_exporter_named_is_left_out(name):
    proto = source("y = Mul(a, t)", t=[0.25])
    proto.graph.initializer[1].name = proto.graph.node[2].input[1] = name
    assert rewriter.apply(proto).report.wrt == ["w"]


@pytest.mark.parametrize(
    ("nodes", "number", "formula"),
    [
        ("y = Add(h, t)", 1e-5, lambda h, t: h + t),
        ("b = Add(h, t) s = Mul(b, b) y = Sqrt(s)", 1, lambda h, t: (h + t).abs()),
        ("y = Gemm(h, w, t)", 3, None),
        ("y = PRelu(h, t)", 0.25, torch.prelu),
        ("d = Div(h, t) y = Exp(d)", 1, lambda h, t: (h / t).exp()),
        ("y = Div(h, t)", 0.07, lambda h, t: h / t),
        ("y = Div(h, t)", 2, lambda h, t: h / t),
        ("e = Exp(t) y = Mul(h, e)", 1, lambda h, t: h * t.exp()),
        ("y = Mul(a, t)", 1e-5, lambda h, t: h.relu() * t),
        ("y = Add(a, t)", 0, lambda h, t: h.relu() + t),
        ("y = Add(a, t)", 0.000731942, lambda h, t: h.relu() + t),
        ("e = Exp(h) p = Pow(e, t) r = Reciprocal(t) y = Pow(p, r)", 3, None),
    ],
)
def test_a_weight_of_one_element_is_trained(nodes, number, formula):
    result = rewriter.apply(source(nodes, t=[number]))
    assert result.report.wrt == ["w", "t"]
    if formula:
        t = torch.tensor([float(number)], requires_grad=True)
        formula(torch.tensor(X @ W), t).sum().backward()
        np.testing.assert_allclose(run(result, x=X)["t_grad"], t.grad, rtol=1e-4)


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.slope, self.head = torch.nn.Linear(16, 8), torch.nn.PReLU(), torch.nn.Linear(8, 1)
        self.temperature = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("epsilon", torch.tensor([1e-5]))
        self.register_buffer("power", torch.tensor([2.0]))

    def forward(self, x):
        h = self.slope(self.hidden(x))
        h = h / (h.pow(self.power).mean(1, keepdim=True) + self.epsilon).sqrt()
        return 1 / (1 + torch.exp(-self.head(h) / self.temperature))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_exactly_pytorchs_parameters_with_its_gradients(tmp_path, dynamo):
    torch.manual_seed(0)
    net, x, labels = Tempered().eval(), torch.tensor(X), np.float32([[1], [0], [0], [1], [1]])
    torch.onnx.export(net, (x,), tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo, verbose=False)
    torch.nn.functional.binary_cross_entropy(net(x), torch.tensor(labels)).backward()
    found = rewriter.Trainer(tmp_path / "m.onnx", loss_fn="bce_with_logits").gradients({"x": X, "labels": labels})
    found = {"slope.weight" if name.startswith("val_") else name: value for name, value in found.items()}  # reshaped
    assert found.keys() == dict(net.named_parameters()).keys()
    for name, parameter in net.named_parameters():
        np.testing.assert_allclose(found[name].reshape(parameter.shape), parameter.grad, atol=1e-6)


ANGLES = 2 * np.pi * np.outer(np.arange(9), np.arange(16)) / 16
FOURIER = np.concatenate([np.cos(ANGLES), -np.sin(ANGLES)])
RATES = 1e4 ** (-np.arange(8) / 8)
POSITIONS = np.stack([f(np.outer(np.arange(5), RATES)) for f in (np.sin, np.cos)], -1).reshape(5, 16)
TRIANGLES = np.stack([np.interp(np.arange(16), np.geomspace(1, 15, 10)[i : i + 3], [0, 1, 0]) for i in range(8)], 1)
PRODUCT, TRANSPOSED = "y = MatMul(a, t)", "u = Transpose(t) y = MatMul(a, u)"


@pytest.mark.parametrize(
    ("nodes", "table", "kind"),
    [
        (PRODUCT, np.arange(16)[:, None], "a range"),
        ("p = Softmax(h) y = MatMul(p, t)", np.linspace(-10, 10, 16), "a range"),
        ("y = Mul(a, t)", np.linspace(0, 1, 16), "a range"),
        ("y = Mul(a, t)", 1e4 ** (-np.arange(16) / 16), "a geometric series"),
        ("y = Mul(a, t)", torch.hann_window(16).numpy(), "a window"),
        (TRANSPOSED, FOURIER, "sinusoids"),
        (TRANSPOSED, FOURIER * np.hanning(16), "sinusoids"),
        (PRODUCT, (FOURIER * np.hamming(16)).T, "sinusoids"),
        (PRODUCT, np.cos(np.pi / 16 * np.outer(np.arange(16) + 0.5, np.arange(13))), "sinusoids"),
        ("y = Add(a, t)", POSITIONS[None], "sinusoids"),
        (PRODUCT, TRIANGLES, "a filter bank"),
        ("y = Sub(a, t)", np.tile(np.arange(4) + 0.5, 4), "a grid"),
    ],
)
def test_a_fixed_table_is_left_out_with_a_hint(nodes, table, kind):
    report = rewriter.apply(source(nodes, t=table)).report
    assert (report.wrt, report.left_out) == (["w"], {"t": "fixed tables"})
    assert f"t ({kind})" in str(report)
    assert rewriter.apply(source(nodes, t=table), wrt=["*", "t"]).report.wrt == ["w", "t"]


@pytest.mark.parametrize(
    ("nodes", "weight"),
    [
        (PRODUCT, np.arange(128).reshape(16, 8)),
        (PRODUCT, np.sin(np.arange(128)).reshape(16, 8)),
        (PRODUCT, np.linspace(-1, 1, 16)[:, None]),
        (PRODUCT, np.eye(16)),
        (PRODUCT, np.zeros((16, 8))),
        (PRODUCT, np.maximum(normal(16, 8), 0)),
        (TRANSPOSED, FOURIER + normal(18, 16) / 100),
        ("y = Add(h, t)", np.arange(16)),
        ("y = LayerNormalization(h, t)", np.linspace(0.5, 1.5, 16)),
        ("y = Mul(a, t)", np.full(16, 4)),
    ],
)
def test_a_weight_that_starts_regular_is_trained(nodes, weight):
    assert rewriter.apply(source(nodes, t=weight)).report.wrt == ["w", "t"]


def test_a_table_that_is_all_there_is_is_trained_with_a_hint():
    report = rewriter.apply(
        model("g (float[5, 16] x) => (float[5, 18] y) { y = MatMul(x, t) }", t=np.float32(FOURIER.T))
    ).report
    assert report.wrt == ["t"] and "look like fixed tables: t (sinusoids)" in str(report)


def test_a_weight_in_a_constant_node_gets_its_hint_too():
    text = """g (float[5, 1] x) => (float[5, 2] y) {
        w = Constant<value = float[1, 2] {0.3, 0.9}>() t = Constant<value = float[1] {0.731}>()
        h = MatMul(x, w) y = Mul(h, t) }"""
    assert "trained outside any layer: t" in str(rewriter.apply(model(text)).report)


def test_inspect_shows_what_apply_chooses(tmp_path):
    proto = source("p = Pow(h, e) s = Div(p, k) y = MatMul(s, t)", e=[2], k=[0.7], t=FOURIER.T)
    onnx.save(proto, tmp_path / "m.onnx")
    shown = " ".join(command("inspect", tmp_path / "m.onnx").out.split())
    for text in ("2 weights", "numbers of formulas: e", "fixed tables: t", "one element trained outside any layer: k"):
        assert text in shown


QUANTISED_AWARE = """a = QuantizeLinear(w, s, zero) b = DequantizeLinear(a, s, zero) z = MatMul(x, b)
    q = QuantizeLinear(z, s, zero)"""


@pytest.mark.parametrize(
    ("nodes", "kind", "is_rounded"),
    [
        ("y = DequantizeLinear(q, s, zero)", "float", True),
        ("r = Transpose(q) u = Transpose(r) y = DequantizeLinear(u, s, zero)", "float", True),
        ("y = Identity(q)", "int8", False),
    ],
)
def test_a_quantised_output_hides_no_weight(tmp_path, nodes, kind, is_rounded):
    def rounded(t):
        return torch.fake_quantize_per_tensor_affine(t, 0.125, 0, -128, 127)

    text = f"g (float[5, 16] x) => ({kind}[5, 16] y) {{ {QUANTISED_AWARE} {nodes} }}"
    proto, w = model(text, w=W, s=np.float32(0.125), zero=np.int8(0)), torch.tensor(W, requires_grad=True)
    z = torch.tensor(X) @ rounded(w)
    torch.nn.functional.mse_loss(rounded(z) if is_rounded else z, torch.tensor(X)).backward()
    np.testing.assert_allclose(run(rewriter.apply(proto, loss_fn="mse"), x=X, labels=X)["w_grad"], w.grad, atol=1e-5)
    found = rewriter.Trainer(proto, loss_fn="mse").gradients({"x": X, "labels": X})
    np.testing.assert_allclose(found["w"], w.grad, atol=1e-5)
    onnx.save(proto, tmp_path / "m.onnx")
    assert "weight at MatMul" in command("inspect", tmp_path / "m.onnx").out
