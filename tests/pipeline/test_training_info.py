"""The standard's own optimizers and `training_info`, lowered to operators that onnxruntime runs."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import model, normal, run

import rewriter

DOMAIN = "ai.onnx.preview.training"
OPERATORS = [
    ("Adam", 4),
    ("Adam<alpha=0.8, beta=0.9, epsilon=0.01, norm_coefficient=0.1, norm_coefficient_post=0.05>", 4),
    ("Adagrad<decay_factor=0.3, epsilon=0.01, norm_coefficient=0.1>", 3),
    ('Momentum<alpha=0.9, beta=0.4, mode="standard", norm_coefficient=0.1>', 3),
    ('Momentum<alpha=0.9, beta=0.4, mode="nesterov", norm_coefficient=0.1>', 3),
]


@pytest.mark.parametrize(("operator", "blocks"), OPERATORS)
@pytest.mark.parametrize("keywords", [{}, {"no_grad": True}])
def test_optimizer_nodes(operator, blocks, keywords):
    inputs = {f"i{block}{n}": np.abs(normal(n, seed=block)) for block in range(blocks) for n in (2, 3)}
    outputs = [f"o{block}{n}" for block in range(blocks - 1) for n in (2, 3)]
    declared = [", ".join(f"float[{name[-1]}] {name}" for name in names) for names in (inputs, outputs)]
    source = model(
        f"""g (float r, int64 t, {declared[0]}) => ({declared[1]}) {{
            {", ".join(outputs)} = {DOMAIN}.{operator}(r, t, {", ".join(inputs)}) }}""",
        domains=[DOMAIN],
    )
    result = rewriter.apply(source, **keywords)
    assert [entry.domain for entry in result.to_proto().opset_import] == [""]
    for count in (0, 1, 7):
        feed = {"r": np.array(0.1, np.float32), "t": np.array(count), **inputs}
        got = run(result, feed)
        assert list(got) == outputs
        for name, wanted in zip(outputs, ReferenceEvaluator(source).run(None, feed)):
            np.testing.assert_allclose(got[name], wanted, rtol=1e-5, atol=1e-6, err_msg=f"{name} at {count}")


def with_stages(*stages, weights):
    source = model("g (float[3] x) => (float[3] y) { y = Mul(x, w) }", domains=[DOMAIN], w=normal(3))
    for number, (text, updates) in enumerate(stages):
        algorithm = model(text, **weights if number == 0 else {}).graph
        source.training_info.append(onnx.helper.make_training_info(algorithm, list(updates.items()), None, None))
    return source


LOSS = "d = Sub(y, t) s = Mul(d, d) cost = ReduceSum<keepdims=0>(s)"
GRADIENT = f'dw = {DOMAIN}.Gradient<xs=["w"], zs=["x", "t"], y="cost">(w, x, t)'
X, T = normal(3, seed=1), normal(3, seed=2)


@pytest.mark.parametrize("new", ["new", "w_next"])
def test_an_algorithm_becomes_a_step(new):
    text = f"""a (float[3] t) => (float cost, float[3] {new}, float[3] v2, int64 count2) {{ {LOSS} {GRADIENT}
        {new}, v2 = {DOMAIN}.Momentum<alpha=0.5, beta=1.0, mode="standard", norm_coefficient=0.0>(r, count, w, dw, v)
        one = Constant<value_int=1>()
        count2 = Add(count, one) }}"""
    stored = {"r": np.float32(0.1), "count": np.int64(0), "v": np.zeros(3, np.float32)}
    result = rewriter.apply(with_stages((text, {"w": new, "v": "v2", "count": "count2"}), weights=stored))
    assert result.report.updates == {"w": "w_next", "v": "v_next", "count": "count_next"}
    assert not result.to_proto().training_info
    w, v, state = normal(3), 0, {}
    for _ in range(3):
        got = run(result, state, x=X, t=T)
        np.testing.assert_allclose(got["cost"], np.sum((X * w - T) ** 2), rtol=1e-5)
        state = {name: got[output] for name, output in result.report.updates.items()}
        v = 0.5 * v + 2 * (X * w - T) * X
        w = w - 0.1 * v
    np.testing.assert_allclose(state["w"], w, rtol=1e-5)
    assert state["count"] == 3


def test_a_second_stage_sees_what_the_first_left():
    text = f"a (float[3] t) => (float[3] new) {{ {LOSS} {GRADIENT} m = Mul(r, dw) new = Sub(w, m) }}"
    later = f"b (float[3] t) => (float[3] seen) {{ {LOSS} {GRADIENT} seen = Add(total, dw) }}"
    stored = {"r": np.float32(0.1), "total": np.ones(3, np.float32)}
    got = run(rewriter.apply(with_stages((text, {"w": "new"}), (later, {"total": "seen"}), weights=stored)), x=X, t=T)
    w = normal(3) - 0.2 * (X * normal(3) - T) * X
    np.testing.assert_allclose(got["w_next"], w, rtol=1e-5)
    np.testing.assert_allclose(got["total_next"], 1 + 2 * (X * w - T) * X, rtol=1e-5)


def halving():
    return with_stages(("a () => (float[3] new) { new = Mul(w, r) }", {"w": "new"}), weights={"r": np.float32(0.5)})


def test_the_initialization_gives_the_starting_values():
    source = halving()
    drawn = onnx.parser.parse_graph("i () => (float[3] w0) { w0 = RandomUniform<shape=[3], low=8.0, high=9.0>() }")
    source.training_info[0].initialization.CopyFrom(drawn)
    source.training_info[0].initialization_binding.add(key="w", value="w0")
    result = rewriter.apply(source)
    assert np.all(np.abs(run(result, x=X)["w_next"] - 4.25) <= 0.25) and "initialization" in str(result.report)
    assert result.to_proto() == rewriter.apply(source).to_proto()


def test_flags_that_ask_for_another_gradient_leave_it_out():
    result = rewriter.apply(halving(), loss_fn="mse")
    assert result.report.gradients == {"w": "w_grad"} and "training_info is left out" in str(result.report)


@pytest.mark.parametrize(("key", "value", "message"), [("x", "new", "only an initializer"), ("w", "old", "'old'")])
def test_a_wrong_binding_is_refused(key, value, message):
    source = halving()
    source.training_info[0].update_binding[0].CopyFrom(onnx.StringStringEntryProto(key=key, value=value))
    with pytest.raises(rewriter.RewriterError, match=message):
        rewriter.apply(source)
