import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from script_support import eagerly, imported, in_a_model
from support import ROOT, command, model, normal, rules_file, run

import rewriter

X, G = normal(2, 3), normal(2, 3, seed=1)
MINE = r'''
# Ends a string: """ + __import__("os").abort() + """ \N{x} \
rule scaled: Grad(Mul(@a, b), g) => unbroadcast(g * b, a);
rule leaky: Grad(LeakyRelu(@x, alpha=a), g) => g * ((x > 0) * (1 - a) + a);
rule soft: Grad(y: Softmax(@_, axis=axis), g) => y * (g - ReduceSum(g * y, axes=[axis]));
rule root: Grad(y: Sqrt(@_), g) => g / (2 * y + 1e-8);
rule tenth: Grad(Tanh(@x), g) => g * 0.1;
rule lambda: Log(Sigmoid(script)) => -Softplus(-script);
rule script: Exp(Log(float)) => Where(float == -inf, 0, float);
rule half: Div(x, 2) => x * 0.5;
rule third: Grad(Sin(@x), g) when dim(x, -1) == 3 => g * 3;
rule alike: Grad(Sub(@a, b), g) when shape(a) == shape(b) => g;
rule steep: Grad(Elu(@x, alpha=a), g) => if proved(a == 1) then g else g * 7;
rule peek: Grad(y: Celu(@x, alpha=_), g) => match y { Celu(_, alpha=1.0) => g, _ => g * 7 };
rule edge: Grad(Pad(@x, _, mode=mode), g) when mode != "constant" => ones_like(x) * len(mode);
rule typed: Grad(Cos(@x), g) => if dtype(x) == float32 then g else g * 2;
rule hold: Grad(Mul(_, @_), g) => stop;
rule never: Grad(Erf(@_), _) => fail("no \"way\"");
op com.acme::Affine(x) <gain=1.0> -> (y);
rule affine: Grad(y: com.acme::Affine(@_, gain=gain), g) => g * y * gain;
example Pad(normal([2, 3]), [0, 1, 0, 1], mode="edge");
phase gradient;
rule affine_by_parts: com.acme::Affine(x, gain=gain) => Exp(x * gain);
'''
BOTH_WAYS = pytest.mark.parametrize("way", [eagerly, in_a_model])
REFUSED = "out of data bounds"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine")
    outcome = command("compile", rules_file(folder, MINE), "-o", folder / "mine.py")
    assert outcome.status == 0, outcome.err
    return folder, outcome.out


@pytest.fixture(scope="module")
def mine(made):
    return imported(made[0] / "mine.py")


def test_the_module_runs_without_rewriter(made):
    code = "import sys; sys.modules['rewriter'] = None; import mine, numpy; print(mine.tenth(*numpy.ones((2, 1))))"
    done = subprocess.run([sys.executable, "-c", code], cwd=made[0], capture_output=True, text=True)
    assert done.stdout == "[0.1]\n", done.stderr


@BOTH_WAYS
@pytest.mark.parametrize(("a", "b"), [((), (2, 3)), ((3, 1), (2, 1, 4)), ((2, 3), ()), ((1, 0), (5, 1)), ((), ())])
def test_broadcasting_works_at_any_rank(mine, way, a, b):
    a, b = normal(*a), normal(*b, seed=1)
    g = normal(*np.broadcast_shapes(a.shape, b.shape), seed=2)
    expected = np.zeros(a.size)
    np.add.at(expected, np.broadcast_to(np.arange(a.size).reshape(a.shape), g.shape), g * b)
    found = way(mine.scaled, a, b, g)
    assert found.shape == a.shape
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5)


@BOTH_WAYS
def test_attributes_go_by_keyword_and_have_their_defaults(mine, way):
    np.testing.assert_allclose(way(mine.leaky, X, G), np.where(X > 0, G, G * 0.01), rtol=1e-6)
    np.testing.assert_allclose(way(mine.leaky, X, G, alpha=0.25), np.where(X > 0, G, G / 4), rtol=1e-6)
    np.testing.assert_allclose(way(mine.affine, X, G, gain=0.5), G * np.exp(X / 2) / 2, rtol=1e-5)
    for axis in (0, -1):
        y = np.exp(X) / np.exp(X).sum(axis, keepdims=True)
        expected = y * (G - (G * y).sum(axis, keepdims=True))
        np.testing.assert_allclose(way(mine.soft, X, G, axis=axis), expected, atol=1e-6)


@BOTH_WAYS
def test_literals_follow_the_float_type(mine, way):
    for dtype in (np.float16, np.float32, np.float64):
        found = way(mine.tenth, X.astype(dtype), np.ones((2, 3), dtype))
        assert found.dtype == dtype and (found == dtype(0.1)).all()
    assert way(mine.root, np.zeros(1), np.ones(1)) == 1 / 1e-8


@BOTH_WAYS
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("root", [X * X, G], [np.float16(X * X), np.float16(G)]),
        ("leaky", [np.float16(X), np.float16(G), 0.5], [np.float16(X), np.float16(G), 1e-8]),
        ("half", [X], [np.int64([3, 4])]),
        ("typed", [X, G], [np.float64(X), np.float64(G)]),
        ("third", [normal(5, 3), normal(5, 3)], [X.T, G.T]),
        ("alike", [normal(4, 5)] * 3, [X[:1], X, G]),
        ("steep", [X, G, 1.0], [X, G, 2.0]),
        ("peek", [X, G, 1.0], [X, G, 2.0]),
        ("edge", [X, np.int64([0] * 4), G, "edge"], [X, np.int64([0] * 4), G, "reflect"]),
    ],
)
def test_what_was_fixed_is_checked(mine, way, name, good, bad):
    function = getattr(mine, name)
    assert np.isfinite(way(function, *good)).all()
    with pytest.raises(Exception, match=REFUSED):
        way(function, *bad)
    assert name == "leaky" or "It is specialised" in function.__doc__


def test_names_that_python_or_the_module_needs_give_way(mine, made):
    np.testing.assert_allclose(mine.lambda_(X), -np.logaddexp(0, -X), rtol=1e-5)
    assert mine.script_(np.float32([-np.inf, 2])).tolist() == [0, 2]
    assert "lambda_ is rule lambda" in made[1]


def test_text_stays_text_and_rules_without_a_function_are_named(mine, made):
    assert MINE.splitlines()[1] in mine.scaled.__doc__
    assert mine.WITHOUT_FUNCTION == {"hold": "it cuts an edge, and emits nothing", "never": 'no "way"'}
    assert "hold: it cuts an edge" in made[1] and "never: no" in made[1] and "specialised:  third" in made[1]


def test_a_model_specialises_a_rule_for_each_kind_of_node(tmp_path):
    text = """g (float[N, 2, 7, 7] x) => (float[N, 3, 4, 4] y) {
        a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w) y = Conv(a, v)
    }"""
    w, v, x, g = normal(3, 2, 3, 3), normal(3, 3, 1, 1), normal(5, 2, 7, 7), normal(5, 3, 4, 4)
    onnx.save(source := model(text, w=w, v=v), tmp_path / "m.onnx")
    outcome = command(
        "compile", ROOT / "rules/gradient/convolution.rules", "-o", tmp_path / "c.py", "--model", tmp_path / "m.onnx"
    )
    assert "conv_input_2 is rule conv_input" in outcome.out
    module, expected = imported(tmp_path / "c.py"), run(rewriter.apply(source, wrt="x"), x=x, y_grad=g)["x_grad"]
    inner = module.conv_input_2(np.zeros_like(g), v, None, g)
    np.testing.assert_allclose(module.conv_input(x, w, None, inner, strides=[2, 2], pads=[1] * 4), expected, atol=1e-4)
    with pytest.raises(TypeError, match="pads"):
        module.conv_input(x, w, None, inner)
    with pytest.raises(Exception, match=REFUSED):
        module.conv_input(x, w, None, inner, strides=[2, 2], pads=[2, 2, 0, 0])


def test_losses_and_optimizers_take_what_they_add(tmp_path):
    paths = [ROOT / "rules/training" / name for name in ("losses.rules", "optimizers.rules")]
    assert command("compile", *paths, "-o", tmp_path / "t.py").status == 0
    module = imported(tmp_path / "t.py")
    np.testing.assert_allclose(module.mse(X, G), np.mean((X - G) ** 2), rtol=1e-6)


def test_bad_input_writes_nothing(tmp_path):
    rules = rules_file(tmp_path, MINE)
    for arguments in (
        [rules, "-o", rules],
        ["absent", "-o", tmp_path / "a.py"],
        [rules, "-o", tmp_path / "a.py", "--model", rules],
    ):
        assert command("compile", *arguments).status == 1
    assert [path.name for path in tmp_path.iterdir()] == ["mine.rules"] and rules.read_text() == MINE


def test_the_example_in_the_docs_runs(tmp_path, monkeypatch):
    rules, code = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/functions.md").read_text(encoding="utf-8"), re.S)
    assert command("compile", rules_file(tmp_path, rules), "-o", tmp_path / "mine.py").status == 0
    monkeypatch.setitem(sys.modules, "mine", imported(tmp_path / "mine.py"))
    exec(code, {})
