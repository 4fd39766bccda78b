"""What `compile` makes of the optional parts of a pattern, and of `--model`."""

import inspect
import traceback

import numpy as np
import onnx
import pytest
from script_support import eagerly, imported, in_a_model
from support import command, model, normal, rules_file

RULES = """
rule fold: Mul(Conv(x, w, b?, ...rest), 2) => Conv(x, w * 2, if b == none then none else b * 2, ...rest);
example Conv(normal([1, 2, 4, 4]), normal([3, 2, 3, 3])) * 2;
rule norm: LayerNormalization(x, s, b?, axis=-1, epsilon=eps) => {
    let d = x - ReduceMean(x, axes=[-1]);
    d / Sqrt(ReduceMean(d * d, axes=[-1]) + eps) * s + (b ?? 0)
};
rule clamp: Clip(x, low?, high?) => Min(Max(x, low ?? -inf), high ?? inf);
rule handed: Neg(Gemm(a, b, c?)) => Gemm(a, b, c, alpha=-1.0, beta=-1.0);
rule flip: Neg(Transpose(x, perm=perm?)) => Transpose(-x, perm=perm ?? reversed_axes(x));
def reversed_axes(x) = [rank(x) - 1 - i for i in range(rank(x))];
rule affine commutative: Add(m: MatMul(a, b), c) when rank(a) == 2 and rank(b) == 2 and rank(c) == 1 => Gemm(a, b, c);
rule swish commutative: Mul(x, Sigmoid(x)) => x / (1 + Exp(-x));

setting delta of Loss: number > 0 "the threshold";
rule huber: Loss(p, kind="huber", delta=delta?) => {
    let d = delta ?? 1.0;
    let e = Abs(p - input("labels", shape(p), p));
    ReduceMean(Where(e < d, 0.5 * e * e, d * (e - 0.5 * d)), keepdims=0)
};
example normal([2, 3]) with loss_fn="huber", delta=0.5;
rule twice: Loss(p, kind="twice", gain=gain?) => ReduceSum(p * (gain ?? 2) + (gain ?? 3), keepdims=0);
rule heavy: Optimizer(w, g, lr, kind="heavy", rho=rho?, ahead=ahead?, weight_decay=decay?) => {
    let v = state(name(w) + "_v", shape(w), w);
    let g = if decay then g + decay * w else g;
    next v = (rho ?? 0.9) * v + g;
    w - lr * (if ahead ?? false then g + (rho ?? 0.9) * latest(v) else latest(v))
};
rule by_rank: Optimizer(w, g, lr, kind="by_rank") => w - lr * g * rank(w);
"""
BOTH_WAYS = pytest.mark.parametrize("way", [eagerly, in_a_model])
X, S, B = normal(2, 3, 4), normal(4, seed=1), normal(4, seed=2)


def compiled(folder, *arguments):
    outcome = command("compile", rules_file(folder, RULES), "-o", folder / "mine.py", *arguments)
    assert outcome.status == 0, outcome.err
    return imported(folder / "mine.py"), outcome.out


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("optional"))


@pytest.fixture(scope="module")
def mine(made):
    return made[0]


@BOTH_WAYS
def test_an_optional_tensor_can_be_given_or_not(mine, way):
    plain = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 1e-5) * S
    np.testing.assert_allclose(way(mine.norm, X, S, B), plain + B, atol=1e-5)
    for found in (mine.norm(X, S), mine.norm(X, S, None), way(mine.norm_without_b, X, S)):
        np.testing.assert_allclose(found, plain, atol=1e-5)
    assert "norm_without_b" in mine.norm.__doc__


def test_optional_tensors_are_independent(mine):
    low, high = np.array(-0.5, np.float32), np.array(0.25, np.float32)
    for bounds in ((low, high), (None, high), (low, None)):
        np.testing.assert_array_equal(mine.clamp(X, *bounds), np.clip(X, *bounds))
    np.testing.assert_array_equal(mine.clamp(X), X)
    np.testing.assert_array_equal(in_a_model(mine.clamp_without_low, X, high), np.minimum(X, high))


@BOTH_WAYS
def test_a_tensor_that_is_handed_on_needs_no_second_function(mine, way):
    a, b = normal(2, 3), normal(3, 4)
    np.testing.assert_allclose(way(mine.handed, a, b, B), -(a @ b + B), atol=1e-5)
    np.testing.assert_allclose(way(mine.handed, a, b, None), -(a @ b), atol=1e-5)
    assert not hasattr(mine, "handed_without_c")


@BOTH_WAYS
def test_the_rest_of_the_attributes_are_keywords(mine, way):
    x, w, b = normal(1, 2, 5, 5), normal(3, 2, 1, 1), normal(3)
    expected = 2 * (np.einsum("nchw,oc->nohw", x, w[..., 0, 0]) + b[:, None, None])
    np.testing.assert_allclose(way(mine.fold, x, w, b), expected, atol=1e-5)
    np.testing.assert_allclose(way(mine.fold, x, w, b, strides=[2, 3]), expected[..., ::2, ::3], atol=1e-5)
    np.testing.assert_allclose(way(mine.fold, x, w, b, pads=[1, 0, 0, 0])[:, :, 1:], expected, atol=1e-5)


@BOTH_WAYS
def test_a_setting_has_the_default_that_its_rule_gives(mine, way):
    for named, d in (({}, 1), ({"delta": 0.3}, 0.3)):
        expected = np.where(abs(X) < d, X * X / 2, d * (abs(X) - d / 2)).mean()
        np.testing.assert_allclose(way(mine.huber, X, 0 * X, **named), expected, rtol=1e-5)


@BOTH_WAYS
@pytest.mark.parametrize("named", [{}, {"rho": 0.5}, {"ahead": True}, {"ahead": True, "weight_decay": 0.25}])
@pytest.mark.parametrize("shape", [(5,), (2, 1, 4)])
def test_an_optimizer_takes_any_shape_and_the_settings_that_it_tests(mine, way, named, shape):
    w, g, v = (normal(*shape, seed=seed) for seed in range(3))
    found = way(mine.heavy, w, g, np.array(0.1, np.float32), v, **named)
    rho, g = named.get("rho", 0.9), g + named.get("weight_decay", 0) * w
    v = rho * v + g
    np.testing.assert_allclose(found, (w - 0.1 * (g + rho * v if named.get("ahead") else v), v), atol=1e-6)


def test_what_is_left_out_is_listed(made):
    mine, summary = made
    assert "gain" not in inspect.signature(mine.twice.function).parameters  # no one value means its absence
    assert "left out:     twice: gain" in summary and "leaves out: gain" in mine.twice.__doc__
    assert "left out:     flip: perm" in summary


def test_a_rule_for_products_needs_no_example(mine):
    a, b = normal(5, 3), normal(3, 4)
    np.testing.assert_allclose(mine.affine(a, b, B), a @ b + B, atol=1e-5)


def test_the_traceback_of_a_failed_check_says_what_was_fixed(mine):
    with pytest.raises(Exception, match="out of data bounds") as caught:
        mine.affine(X, normal(4, 4), B)
    assert "fails unless: a has the shape [?, ?]" in "".join(traceback.format_tb(caught.tb))


def test_a_model_adds_only_the_functions_that_it_needs(tmp_path):
    text = """g (float[N, 2, 5, 5] x) => (float[N, 3, 3, 3] y) {
        two = Constant<value = float {2}>()
        a = Conv<strides = [2, 2]>(x, w, b) c = Mul(a, two) s = Sigmoid(c) d = Mul(s, c)
        e = Conv<strides = [1, 1]>(d, v) f = Mul(e, two) y = Transpose<perm = [0, 1, 3, 2]>(f)
    }"""
    source = model(text, w=normal(3, 2, 1, 1), b=normal(3), v=normal(3, 3, 1, 1))
    source.opset_import[0].version = 20
    onnx.save(source, tmp_path / "m.onnx")
    mine, summary = compiled(tmp_path, "--model", tmp_path / "m.onnx")
    assert [name for name in vars(mine) if name.endswith("_2")] == ["by_rank_2"]
    assert "not in model: norm, clamp, handed, flip, affine (" in summary
    for function, w in ((mine.by_rank, normal(3, 2, 1, 1)), (mine.by_rank_2, normal(3))):
        np.testing.assert_allclose(function(w, w, np.array(0.5, np.float32)), w - w * w.ndim / 2, atol=1e-6)
