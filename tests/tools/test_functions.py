import importlib.util
import re
import sys

import numpy as np
import onnx
import pytest
from support import ROOT, command, normal, rules_file, run

import rewriter

X, G = normal(2, 3), normal(2, 3, seed=1)
MINE = """
# The slope of a cube; "x" is its base.
rule cube: Grad(com.acme::Cube(@x), g) => { let square = x * x; 3 * g * square };  # not part of it;
rule square: Grad(Pow(@x, 2), g) => 2 * g * x;
rule log_sigmoid: Log(Sigmoid(x)) => -Softplus(-x);
rule leaky: Grad(LeakyRelu(@x, alpha=a), g) => Where(x > 0, g, g * a);
rule scaled: Grad(Add|Sub(*_, @x, *_), g) => unbroadcast(g, x);
rule parts: Grad(ys: Split(@_, _?, axis=axis), *gs) => Concat(*[g ?? zeros_like(y) for g, y in zip(gs, ys)], axis=axis);
rule mask: Grad(Exp(@x), g) => Where(x == -inf, 0, g * Exp(x));
rule hold: Grad(Mul(_, @_), g) => stop;
"""


@pytest.fixture
def mine(tmp_path):
    return rules_file(tmp_path, MINE)


def scripted(text, folder, monkeypatch):
    """The function that `show` printed, as onnxscript compiles it."""
    (path := folder / "shown.py").write_text(text[text.index("# Traced") :])
    spec = importlib.util.spec_from_file_location("shown", path)
    monkeypatch.setitem(sys.modules, "shown", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return next(value for name, value in vars(module).items() if name.endswith("_rule"))


def test_the_rule_is_printed_as_it_is_written(mine):
    out = command("show", "cube", "--rules", mine).out
    assert out.startswith(f"# {mine}:3\n" + MINE.lstrip().partition("  # not")[0] + "\n\n")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cube", 3 * G * X * X), ("tanh", G / np.cosh(X) ** 2), ("mask", G * np.exp(X)), ("square", 2 * G * X)],
)
def test_the_printed_source_is_an_onnxscript_function_with_the_rules_value(name, expected, mine, tmp_path, monkeypatch):
    function = scripted(command("show", name, "--rules", mine).out, tmp_path, monkeypatch)
    proto = function.to_model_proto(ir_version=10)
    onnx.checker.check_model(proto)
    (found,) = run(proto, dict(zip((value.name for value in proto.graph.input), (X, G)))).values()
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(rewriter.rule_function(name, rules=mine)(X, G), expected, atol=1e-5)


def test_an_operator_shows_all_its_rules_yours_first(mine):
    out = command("show", "Mul", "--rules", mine).out
    assert out.index("rule hold") < out.index("def mul_left_rule") and "def mul_right_rule" in out
    assert "it cuts an edge" in out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("conv_weight", "def conv_weight_rule("),
        ("mse", "labels: FLOAT"),
        ("bce_after_sigmoid", "Softplus"),
        ("adam", "def adam_rule("),
        ("lstm", "Scan"),
        ("sequence_at", "def sequence_at_rule("),
        ("If", "the engine differentiates its bodies"),
        ("ArgMax", "needs none"),
        ("unbroadcast", "def unbroadcast(g, x) ="),
    ],
)
def test_every_kind_of_rule_can_be_shown(name, text):
    assert text in command("show", name).out


def test_calls_follow_the_pattern(mine):
    def function(name, **choices):
        return rewriter.rule_function(name, rules=mine, **choices)

    np.testing.assert_allclose(function("log_sigmoid")(X), -np.logaddexp(0, -X), rtol=1e-6)
    np.testing.assert_allclose(function("leaky")(X, G, alpha=0.25), np.where(X > 0, G, G / 4))
    np.testing.assert_allclose(function("scaled", operator="Sub", input=1)(X, X[0], G), G.sum(0), rtol=1e-6)
    joined = function("parts")(X, [1, 2], [None, G[:, 1:]], axis=1)
    np.testing.assert_array_equal(joined, G * [0, 1, 1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_call_takes_any_shape_and_keeps_the_type(dtype):
    a, b, g = normal(3, 1, dtype=dtype), normal(2, 1, 4, dtype=dtype), normal(2, 3, 4, dtype=dtype)
    found = rewriter.rule_function("mul_left")(a, b, g)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, (g * b).sum((0, 2))[:, None], rtol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cube", (X,), r"takes \(x, g\)"),
        ("tanh", (X, X[0]), "its output's shape"),
        ("tanh", (X, "g"), "a gradient is a numpy array"),
        ("mul_left", (X, normal(4), G), "cannot take these arguments"),
        ("hold", (), "has no function"),
        ("tahn", (), "'tanh'"),
    ],
)
def test_bad_calls_say_what_is_wrong(name, arguments, message, mine):
    with pytest.raises(rewriter.RewriterError, match=message):
        rewriter.rule_function(name, rules=mine)(*arguments)


def test_the_example_in_the_docs_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tools.md").read_text(encoding="utf-8"), re.S)
    exec(code, names := {})
    assert names["bias"].shape == (2,)
