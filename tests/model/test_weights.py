"""The default `--wrt`, and what it leaves out."""

import json

import numpy as np
import pytest
from support import SHARED, model, needs_shared, normal, run

import rewriter

X, LOWER = normal(3, 3), np.tril(np.ones((3, 3), np.float32))


def report_of(body, **stored):
    text = f"g (float[3,3] x) => (float loss) {{ p = MatMul(x, w) {body} loss = ReduceSum<keepdims=0>(y) }}"
    result = rewriter.apply(model(text, w=X, **stored))
    assert set(run(result, x=X)) == {"loss", *(f"{name}_grad" for name in result.report.wrt)}
    return result.report


@pytest.mark.parametrize(
    ("body", "tensor", "reason"),
    [
        ("y = Mul(p, t)", np.float32(2), "scalars"),
        ("y = Mul(p, t)", LOWER, "masks"),
        ("y = Add(p, t)", (LOWER - 1) * 1e4, "masks"),
        ("y = Add(p, t)", np.where(LOWER, 0, -np.inf).astype(np.float32), "masks"),
        ("u = Transpose(t) y = Add(p, u)", (LOWER - 1) * np.finfo(np.float32).max, "masks"),
        ("y = Resize(p, , t)", np.float32([1, 2]), "settings of operators"),
        ("y = Identity(p)", X, "with no path to the loss"),
        ("s = Shape(t) y = Reshape(p, s)", X, "with no path to the loss"),
        ("c = Greater(p, t) y = Where(c, p, x)", X, "with no path to the loss"),
        ("y = Concat<axis=0>(p, t)", X[:0], "empty"),
    ],
)
def test_what_is_left_out_and_why(body, tensor, reason):
    report = report_of(body, t=tensor)
    assert (report.wrt, report.left_out) == (["w"], {"t": reason})
    assert f"{reason}: t" in str(report)


@pytest.mark.parametrize(
    ("body", "tensor"),
    [
        ("y = Add(p, t)", np.zeros(3, np.float32)),
        ("y = Add(p, t)", np.zeros(1, np.float32)),
        ("y = Mul(p, t)", np.ones(3, np.float32)),
        ("y = Mul(p, t)", np.float32([0, 1, np.nan])),
        ("y = MatMul(p, t)", np.eye(3, dtype=np.float32)),
        ("y = Gemm(p, x, t)", np.float32([0, 1, 0])),
    ],
)
def test_a_fresh_weight_is_no_mask(body, tensor):
    assert report_of(body, t=tensor).wrt == ["w", "t"]


def test_what_is_left_out_can_be_named():
    proto = model("g (float[3,3] x) => (float loss) { p = Mul(x, t) loss = ReduceSum<keepdims=0>(p) }", t=np.float32(2))
    np.testing.assert_allclose(run(rewriter.apply(proto, wrt="t"), x=X)["t_grad"], X.sum(), rtol=1e-6)


def test_a_model_without_weights_uses_its_float_inputs():
    text = "g (float[3] a, int64[2] i, float[2] b) => (float[2] y) { p = Gather(a, i) q = Mul(p, b) y = Mul(q, two) }"
    assert rewriter.apply(model(text, two=np.float32(2))).report.wrt == ["a", "b"]


def test_constant_nodes_beside_initializers_stay_constants_unless_a_layer_takes_them():
    constant = "t = Constant<value = float[3] {0.5, 0.25, 2}>()"
    assert report_of(f"{constant} y = Sub(p, t)").left_out == {"t": "in Constant nodes"}
    assert report_of(f"{constant} y = Gemm(p, x, t)").wrt == ["w", "t"]
    assert report_of("t = Constant<value = float[3] {1, 1, 1}>() y = LayerNormalization(p, t)").wrt == ["w"]


def test_a_weight_inside_a_body_can_be_fed():
    text = """g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] r) <float[2] w = {2, 3}> { r = Mul(x, w) },
        else_branch = b () => (float[2] s) { s = Neg(x) }> }"""
    found = run(rewriter.apply(model(text)), x=X[0, :2], c=True, w=X[1, :2], y_grad=X[2, :2])
    np.testing.assert_array_equal([found["y"], found["w_grad"]], X[0, :2] * X[1:, :2])


def test_weights_that_identity_nodes_share_train_as_one_with_a_warning():
    with pytest.warns(UserWarning, match="several layers share 1 weight: w"):
        assert report_of("t = Identity(w) y = MatMul(p, t)").wrt == ["w"]


@pytest.mark.parametrize(("body", "is_idle"), [("y = Relu(p)", True), ("y = Dropout(p)", False)])
def test_train_mode_without_a_node_to_switch(body, is_idle):
    source = model(f"g (float[3,3] x) => (float[3,3] y) {{ p = MatMul(x, w) {body} }}", w=X)
    assert ("--mode train changes nothing" in str(rewriter.apply(source, mode="train").report)) == is_idle


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"loss": "cross_entropy"}, "did you mean --loss-fn"),
        ({"learning_rate": 0.1}, "did you mean 'lr'"),
        (
            {"loss_fn": "cross_entropy", "class_weights": [1, 2]},
            "^--class-weights has 2 numbers, but there are 3 classes$",
        ),
    ],
)
def test_slips_get_a_hint(keywords, message):
    with pytest.raises(rewriter.RewriterError, match=message):
        rewriter.Trainer(model("g (float[3,3] x) => (float[3,3] y) { y = MatMul(x, w) }", w=X), **keywords)


@needs_shared
def test_exactly_the_weights_of_the_keras_transformer():
    case = SHARED / "cases/first/keras_transformer"
    weights = json.loads((case / "case.json").read_text())["weights"]
    assert len(weights) == 40
    assert sorted(rewriter.apply(case / "model.onnx", loss_fn="bce").report.wrt) == sorted(weights)
    assert rewriter.apply(case / "model.onnx", loss_fn="bce", wrt=weights[0]).report.wrt == weights[:1]
