import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir
import pytest
from support import command, model, normal, rules_file, run

import rewriter
from rewriter.ir import grouping

LAYERS = model(
    """g (float[N, 3] x) => (float[N, 2] y) {
        a = MatMul(x, w) b = Add(a, bias) c = Tanh(b) d = Tanh(c) e = Add(d, c) f = Add(e, d) y = MatMul(f, v)
    }""",
    w=normal(3, 4),
    bias=normal(4),
    v=normal(4, 2),
)
BODIES = model(
    """g (float[N, 3] x) => (float loss) {
        zero = Constant<value = float[3] {0, 0, 0}>()
        last, all = Scan<num_scan_inputs = 1, body = step (float[3] h, float[3] t) => (float[3] n, float[3] o) {
            a = Add(h, t) b = Mul(a, w) n = Tanh(b) o = Sin(n)
        }>(zero, x)
        total = ReduceSum<keepdims = 0>(all)
        nought = Constant<value = float {0}>()
        positive = Greater(total, nought)
        loss = If<
            then_branch = yes () => (float p) { p = Atan(total) }, else_branch = no () => (float q) { q = Cos(total) }
        >(positive)
    }""",
    w=normal(3),
)
RECURRENT = model(
    "g (float[4, 2, 3] x) => (float z) { y = LSTM<hidden_size = 2>(x, w, r) z = ReduceSumSquare<keepdims = 0>(y) }",
    w=normal(1, 8, 3),
    r=normal(1, 8, 2),
)
LABELS = {"x": normal(5, 3), "labels": normal(5, 2)}


@pytest.mark.parametrize(
    ("source", "options", "feed", "names"),
    [
        (LAYERS, {}, {"x": normal(5, 3), "y_grad": normal(5, 2)}, {"tanh", "add", "matmul_layer_weight"}),
        (LAYERS, {"loss_fn": "mse", "optimizer": "adam"}, LABELS, {"mse", "adam"}),
        (LAYERS, {"loss_fn": "mse", "recompute": True}, LABELS, {"tanh"}),
        (LAYERS, {"jvp": True, "wrt": "x"}, {"x": normal(5, 3), "x_tangent": normal(5, 3, seed=1)}, {"mul_left"}),
        (BODIES, {}, {"x": normal(5, 3)}, {"tanh", "sin", "atan", "cos"}),
        (RECURRENT, {}, {"x": normal(4, 2, 3)}, {"lstm"}),
    ],
)
def test_calls_give_the_same_numbers_and_the_same_bytes(source, options, feed, names):
    kept = rewriter.apply(source, **options, functions=True)
    expected, found = run(rewriter.apply(source, **options), feed), run(kept, feed)
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name])
    assert names <= {function.name for function in kept.to_proto().functions}
    assert (
        kept.to_proto().SerializeToString()
        == rewriter.apply(source, **options, functions=True).to_proto().SerializeToString()
    )


def test_each_firing_is_one_call_and_equal_bodies_are_shared():
    result = rewriter.apply(LAYERS, functions=True)
    proto = result.to_proto()
    calls = [node.op_type for node in proto.graph.node if node.domain]
    assert calls.count("add") == result.report.rules["add"] == 6 and calls.count("tanh") == 2
    bodies = {(f.name, f.domain): [node.op_type for node in f.node] for f in proto.functions}
    assert [key for key in bodies if key[0] == "tanh"] == [("tanh", "rewriter.rules")]
    assert sorted(body for key, body in bodies.items() if key[0] == "add") == [["Constant", "ReduceSum"], ["Identity"]]
    feed = {"x": normal(5, 3), "y_grad": normal(5, 2)}
    for found, expected in zip(onnx.reference.ReferenceEvaluator(proto).run(None, feed), run(result, feed).values()):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_result_can_be_differentiated_again():
    cube = model("g (double[3] x) => (double loss) { a = Mul(x, x) b = Mul(a, x) loss = ReduceSum<keepdims = 0>(b) }")
    first = rewriter.apply(cube, functions=True).to_proto()
    x = np.float64([1, 2, 3])
    second = rewriter.apply(first, loss="x_grad", wrt="x", functions=True)
    np.testing.assert_allclose(run(second, x=x)[second.report.gradients["x"]], 6 * x)


def test_a_pullback_calls_the_rules_that_it_fired(tmp_path):
    rules = rules_file(tmp_path, "rule mine: Grad(Tanh(@x), g) => 2 * pullback(fn(t) { Sin(t * 3) }, x, g);")
    source = model("g (float[3] x) => (float[3] y) { y = Tanh(x) }")
    result, x = rewriter.apply(source, rules=rules, functions=True), normal(3)
    (mine,) = (function for function in result.to_proto().functions if function.name == "mine")
    assert [node.op_type for node in mine.node if node.domain] == ["sin", "mul_left"]
    np.testing.assert_allclose(run(result, x=x, y_grad=x)["x_grad"], 6 * x * np.cos(3 * x), rtol=1e-5)


@pytest.mark.parametrize(
    "rule",
    [
        "phase finish; rule fused: Mul(x, Sigmoid(x)) => com.microsoft::QuickGelu(x, alpha=1.0);",
        "phase finish; rule fused: Mul(x, Sigmoid(x)) => -com.microsoft::QuickGelu(-x, alpha=-1.0);",
        "rule fused: Grad(Sin(@x), g) => g * com.microsoft::Gelu(x);",
        """rule fused: Grad(Sin(@x), g) => 2 * pullback(fn(t) { Cos(t * 3) }, x, g);
        phase finish; rule inner: Neg(x) => com.microsoft::Gelu(x);""",
    ],
)
def test_a_call_that_holds_an_operator_unknown_to_onnx_passes_the_checker(tmp_path, rule):
    text = "g (float[3] x) => (float[3] y) { a = Tanh(x) s = Sigmoid(a) m = Mul(a, s) b = Sin(m) y = Tanh(b) }"
    options, feed = {"rules": rules_file(tmp_path, rule)}, {"x": normal(3), "y_grad": normal(3, seed=1)}
    kept = rewriter.apply(model(text), **options, functions=True)
    onnx.checker.check_model(kept.to_proto(), full_check=True)
    (fused,) = (function for function in kept.to_proto().functions if function.name == "fused")
    assert "com.microsoft" in {node.domain for node in fused.node}
    np.testing.assert_array_equal(
        run(kept, feed)["x_grad"], run(rewriter.apply(model(text), **options), feed)["x_grad"]
    )


def test_a_group_that_a_path_leaves_and_enters_again_is_split():
    text = "g (float x) => (float e) { p = Neg(x) a = Neg(x) b = Abs(a) c = Exp(b) d = Add(a, c) e = Add(p, d) }"
    keys = {"a": 1, "b": 1, "d": 1, "p": 2, "e": 2}
    parts = grouping.convex(list(ir.from_proto(model(text)).graph), lambda node: keys.get(node.outputs[0].name))
    assert ["".join(node.outputs[0].name for node in part) for _, part in parts] == ["ab", "d", "pe"]


def test_the_flag_belongs_to_apply_alone(tmp_path):
    onnx.save(LAYERS, path := tmp_path / "m.onnx")
    assert "calls of" in command("apply", path, "--functions").out
    assert onnx.load(tmp_path / "m.grad.onnx").functions
    assert "does not take --functions" in command("verify", path, "--functions").err
