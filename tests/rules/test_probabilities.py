"""The added losses on models that end in probabilities, however those are spelt, against PyTorch."""

import re

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from support import model, normal, run
from torch.nn import functional

import rewriter

Z, LABELS = 3 * normal(6, 4), np.int64([0, 3, 1, 2, 2, 0])
STORED = {
    "last": [1],
    "first": [0],
    "column": [-1, 1],
    "deep": [-1, 4, 1, 1],
    "step": np.float32(1 / 255),
    "zero": np.uint8(0),
    "one": np.float32(1),
    "unit": np.float32([1]),
    "two": np.float32(2),
    "half": np.float32(0.5),
    "tiny": np.float32(1e-9),
    "least": np.float32(-np.inf),
}
QUANTISED = "q = QuantizeLinear(p, step, zero) y = DequantizeLinear(q, step, zero)"


def choice(first, second, result="y"):
    def branch(name, nodes):
        last = re.findall(r"(\w+) = [A-Z]", nodes.partition("<then_branch")[0])[-1]
        return f"{name} () => (float[n, 4] {last}) {{ {nodes} }}"

    return f"{result} = If(c) <then_branch = {branch('a', first)}, else_branch = {branch('b', second)}>"


def ending(nodes, out="float[n, 4]", opset=18):
    text = f"g (float[n, 4] z, bool c) => ({out} y) {{ {nodes} }}"
    used = {name: value for name, value in STORED.items() if name in nodes}
    return model(text, opset, domains=["com.microsoft", "ai.onnx.ml"], **used)


def compare(source, reference, z=Z, labels=LABELS, c=True, **keywords):
    result = rewriter.apply(source, wrt="z", **{"loss_fn": "cross_entropy", **keywords})
    got, leaf = run(result, z=z, labels=labels, c=c), torch.tensor(z, dtype=torch.float64, requires_grad=True)
    target = torch.tensor(labels)
    (loss := reference(leaf, target.double() if target.is_floating_point() else target)).backward()
    np.testing.assert_allclose(got["loss"], loss.item(), rtol=1e-5)
    np.testing.assert_allclose(got["z_grad"], leaf.grad, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(got["y"], run(source, z=z, c=c)["y"], atol=1e-6)
    return result.report


SHIFTED = "m = ReduceMax(z, last) s = Sub(z, m) e = Exp(s)"
SOFTMAXES = {
    "keras": f"{SHIFTED} t = ReduceSum(e, last) y = Div(e, t)",
    "jax2tf": """m = ReduceMax<keepdims=0>(z, last) k = Max(least, m) r = Reshape(k, column) s = Sub(z, r) e = Exp(s)
        t = ReduceSum<keepdims=0>(e, last) u = Reshape(t, column) h = Shape(z) v = Expand(u, h) y = Div(e, v)""",
    "two exponentials": f"{SHIFTED} f = Exp(s) t = ReduceSum<keepdims=0>(f, last) u = Unsqueeze(t, last) y = Div(e, u)",
    "reciprocal": f"{SHIFTED} t = ReduceSum(e, last) u = Add(t, tiny) r = Reciprocal(u) y = Mul(e, r)",
    "norm": f"{SHIFTED} y = LpNormalization<p=1>(e)",
    "normalizer": 'p = Softmax(z) y = ai.onnx.ml.Normalizer<norm="L1">(p)',
    "exp of log": "l = LogSoftmax(z) y = Exp(l)",
    "naive bayes": "t = ReduceLogSumExp<keepdims=0>(z, last) u = Reshape(t, column) l = Sub(z, u) y = Exp(l)",
    "exp of spelt log": f"{SHIFTED} t = ReduceSum(e, last) u = Log(t) l = Sub(s, u) y = Exp(l)",
    "qdq": f"p = Softmax(z) {QUANTISED}",
    "dynamic": "p = Softmax(z) q, k, o = DynamicQuantizeLinear(p) y = DequantizeLinear(q, k, o)",
    "moved codes": """p = Softmax(z) q = QuantizeLinear(p, step, zero) r = Reshape(q, deep) f = Flatten(r)
        y = DequantizeLinear(f, step, zero)""",
    "if": choice("p = Softmax(z)", f"{SHIFTED} t = ReduceSum(e, last) r = Div(e, t)"),
    "if in if": choice("o = Softmax(z) " + choice("p = Identity(o)", "r = Softmax(z)", "i"), "j = Softmax(z)"),
    "if, then quantised": choice("i = Softmax(z)", "j = Softmax(z)", "p") + " " + QUANTISED,
    "only when not training": choice("p = Identity(z)", "r = Softmax(z)"),
    "logarithms when training": choice("p = LogSoftmax(z)", "r = Softmax(z)"),
    "last step": """u = Unsqueeze(z, last) p = Softmax(u) g = Gather<axis=1>(p, first) y = Squeeze(g, last)""",
    "picked": """u = Unsqueeze(z, last) p = Softmax(u) s = Slice(p, first, last, last)
        y = ReduceMean<keepdims=0>(s, last)""",
}


@pytest.mark.parametrize("c", [True, False])
@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_no_second_softmax_and_finite_at_any_logit(name, scale, c):
    report = compare(ending(SOFTMAXES[name]), functional.cross_entropy, scale * Z, c=c)
    assert "y comes from a Softmax" in str(report)


def test_the_settings_apply_to_a_spelt_softmax():
    def reference(z, t):
        return functional.cross_entropy(
            z, t, torch.tensor([1, 2, 0.5, 3]).double(), ignore_index=2, label_smoothing=0.1
        )

    compare(ending(SOFTMAXES["if"]), reference, class_weights=[1, 2, 0.5, 3], ignore_index=2, label_smoothing=0.1)


@pytest.mark.parametrize(
    ("nodes", "formula"),
    [
        ("p = Softmax(z) y = Clip(p, tiny)", lambda z: z.softmax(1)),
        (
            "h = Mul(z, half) p = Softmax(z) r = Softmax(h) y = Mean(p, r)",
            lambda z: (z.softmax(1) + (z / 2).softmax(1)) / 2,
        ),
        (
            "h = Neg(z) p = Softmax(z) r = Softmax(h) s = Add(p, r) y = Div(s, two)",
            lambda z: (z.softmax(1) + (-z).softmax(1)) / 2,
        ),
        (
            "p = Sigmoid(z) a = Abs(p) t = ReduceSum(a, last) y = Div(p, t)",
            lambda z: z.sigmoid() / z.sigmoid().sum(1, keepdim=True),
        ),
    ],
)
def test_other_probabilities_of_classes(nodes, formula):
    compare(ending(nodes), lambda z, t: functional.nll_loss(formula(z).log(), t), Z / 3)


@pytest.mark.parametrize(
    ("nodes", "formula"),
    [
        ("y = Exp(z)", torch.exp),
        ("y = Sigmoid(z)", torch.sigmoid),
        ("p = Softmax(z) y = Mul(p, two)", lambda z: 2 * z.softmax(1)),
        ("p = Softmax(z) y = Add(p, z)", lambda z: z.softmax(1) + z),
        (
            "e = Exp(z) h = Neg(z) f = Exp(h) t = ReduceSum(f, last) y = Div(e, t)",
            lambda z: z.exp() / (-z).exp().sum(1, True),
        ),
        ("t = ReduceL1(z, last) y = Div(z, t)", lambda z: z / z.abs().sum(1, True)),
        ("y = LogSoftmax(z)", lambda z: z),
        (choice("p = Identity(z)", "r = Neg(z)"), lambda z: z),
    ],
)
def test_what_only_resembles_a_softmax_is_taken_for_logits(nodes, formula):
    compare(ending(nodes), lambda z, t: functional.cross_entropy(formula(z), t), Z / 3)


@pytest.mark.parametrize(
    "nodes",
    [
        "e = Exp(z) t = ReduceSum(e, last) y = Div(e, t)",
        "t = ReduceLogSumExp(z, last) y = Sub(z, t)",
        "p = Softmax<axis=1>(z) " + QUANTISED,
        "p = Softmax<axis=1>(z) u = Unsqueeze(p, first) y = Squeeze(u, first)",
    ],
)
def test_the_spelling_tells_the_axis_of_the_classes(nodes):
    used = {name: value for name, value in STORED.items() if name in nodes}
    source = model(f"g (float[n, 4, 5] z, bool c) => (float[n, 4, 5] y) {{ {nodes} }}", **used)
    compare(source, functional.cross_entropy, normal(2, 4, 5), np.arange(10).reshape(2, 5) % 4)


def test_scores_overrules_the_graph():
    hidden = ending("p = Softmax(z) y = Abs(p)")
    compare(hidden, functional.cross_entropy, scores="probabilities")
    compare(ending("y = Softmax(z)"), lambda z, t: functional.cross_entropy(z.softmax(1), t), scores="logits")
    with pytest.raises(rewriter.RewriterError, match="--scores is logits or probabilities, not odds"):
        rewriter.apply(hidden, loss_fn="cross_entropy", scores="odds")


SIGMOIDS = {
    "reciprocal": "m = Neg(z) e = Exp(m) d = Add(e, one) y = Reciprocal(d)",
    "one-element constants": "m = Neg(z) e = Exp(m) d = Add(unit, e) y = Div(unit, d)",
    "quotient": "e = Exp(z) d = Add(one, e) y = Div(e, d)",
    "tanh": "h = Mul(z, half) t = Tanh(h) d = Add(t, one) y = Mul(half, d)",
    "complement": "m = Neg(z) p = Sigmoid(m) y = Sub(one, p)",
    "qdq": f"p = Sigmoid(z) {QUANTISED}",
    "if": choice("p = Sigmoid(z)", "r = Sigmoid(z)"),
    "mean of one": "u = Unsqueeze(z, last) p = Sigmoid(u) y = ReduceMean<keepdims=0>(p, last)",
    "heads": "a, b = Split<axis=1, num_outputs=2>(z) p = Sigmoid(a) r = Sigmoid(b) y = Concat<axis=1>(p, r)",
}


@pytest.mark.parametrize("kind", ["bce", "bce_with_logits"])
@pytest.mark.parametrize("name", SIGMOIDS)
def test_no_second_sigmoid_and_exact_where_it_saturates(name, kind):
    labels = (normal(6, 4, seed=1) > 0).astype(np.float32)
    compare(ending(SIGMOIDS[name]), functional.binary_cross_entropy_with_logits, 8 * Z, labels, loss_fn=kind)


def test_bce_takes_an_unknown_branch_for_probabilities():
    source, labels = ending(choice("p = Sigmoid(z)", "s = Sigmoid(z) r = Abs(s)")), np.eye(4, dtype=np.float32)[LABELS]
    compare(source, functional.binary_cross_entropy_with_logits, Z / 3, labels, c=False, loss_fn="bce")


def test_an_output_of_codes_gives_way_to_its_floats():
    codes = ending("p = Softmax(z) y = QuantizeLinear(p, step, zero)", "uint8[n, 4]")
    assert "the loss takes p" in str(compare(codes, functional.cross_entropy))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("last", "kind"), [("Softmax", "cross_entropy"), ("Sigmoid", "bce_with_logits")])
def test_what_onnxruntime_quantised(tmp_path, form, last, kind):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": Z}])

        def get_next(self):
            return next(self.batches, None)

    w = normal(4, 4) / 3
    onnx.save(model(f"g (float[n, 4] x) => (float[n, 4] y) {{ z = MatMul(x, w) y = {last}(z) }}", w=w), tmp_path / "a")
    settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(tmp_path / "a", tmp_path / "b", Reader(), **settings)
    labels = LABELS if last == "Softmax" else np.eye(4, dtype=np.float32)[LABELS]
    reference = functional.cross_entropy if last == "Softmax" else functional.binary_cross_entropy_with_logits
    got = run(rewriter.apply(tmp_path / "b", loss_fn=kind), x=Z, labels=labels)["loss"]
    assert got == pytest.approx(reference(torch.tensor(Z @ w), torch.tensor(labels)).item(), rel=0.02)  # 8 bits
    with pytest.raises(rewriter.RewriterError, match=r"all quantised.*--lora"):
        rewriter.Trainer(tmp_path / "b", loss_fn=kind)


@pytest.mark.parametrize("wrong", [-1, -4, -5, 4, 2**40, -100])
@pytest.mark.parametrize("nodes", ["y = Identity(z)", "y = Softmax(z)"])
@pytest.mark.parametrize("settings", [{}, {"class_weights": [1, 2, 3, 4], "label_smoothing": 0.1}])
def test_a_label_out_of_range_fails_a_step(wrong, nodes, settings):
    source = model(f"g (float[n, 4] x) => (float[n, 4] y) {{ z = MatMul(x, w) {nodes} }}", w=normal(4, 4))
    step = rewriter.apply(source, loss_fn="cross_entropy", optimizer="sgd", ignore_index=-2, **settings)
    assert np.isfinite(run(step, x=Z[:2], labels=[3, -2])["w_next"]).all()
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(step, x=Z[:2], labels=[3, wrong])


def test_a_label_out_of_range_fails_the_models_own_loss_too():
    text = "g (float[n, k] z, int64[n] t) => (float loss) { loss = SoftmaxCrossEntropyLoss(z, t) }"
    result = rewriter.apply(model(text))
    assert np.isfinite(run(result, z=Z, t=LABELS)["z_grad"]).all()
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(result, z=Z, t=LABELS - 1)
