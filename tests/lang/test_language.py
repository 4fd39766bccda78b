"""What expressions and patterns mean."""

import numpy as np
import pytest
from support import model, run

import rewriter
from rewriter.base.diagnostics import Source

X = np.array([[1.5, -2.5, 3.0], [0.5, 4.0, -1.0]], np.float32)
NEG = "g (float[N, 3] x) => (float[N, 3] y) { y = Neg (x) }"


def rewritten(rules, text=NEG, **weights):
    return rewriter.apply(model(text, **weights), rules=[Source("mine.rules", rules)], no_grad=True)


@pytest.mark.parametrize(
    ("expression", "shown"),
    [
        ("1 + 2 * 3 - 4", "3"),
        ("[-2 ** 2, 2 ** 3 ** 2, 2 ** -1]", "[-4, 512, 0.5]"),
        ("[7 / 2, 7 // 2, -7 // 2, -7 % 3]", "[3.5, 3, -4, 2]"),
        ("[none ?? 4, 0 ?? 4, none ?? none ?? 5]", "[4, 0, 5]"),
        ('[not 1 == 2, 0 or [], false and fail("no"), true or fail("no")]', "[true, false, false, true]"),
        ('[2 in [1, 2], "ar" in "bark", [1] == [1], none == 0]', "[true, true, true, false]"),
        ("[[1, 2] + [3], [0] * 2, [*[1, 2], 3], (4, 5)]", "[[1, 2, 3], [0, 0], [1, 2, 3], [4, 5]]"),
        ("[range(5)[-1], range(5)[1:3], range(5)[:-3], range(6, 0, -2)]", "[4, [1, 2], [0, 1], [6, 4, 2]]"),
        ("[a * b for a in [1, 2] for b in [10, 20] when a * b != 20]", "[10, 40]"),
        ("[i + n for i, n in enumerate([5, 6])]", "[5, 7]"),
        ("{ let a, b = [1, 2]; let a = a + b; a }", "3"),
        ("{ let k = 1; let f = fn(a) { a + k }; let k = 5; f(k) }", "6"),
        ("fold(fn(total, n) { total * 10 + n }, 0, [1, 2, 3])", "123"),
        ('match 2 { 0 | 1 => "few", n when n > 5 => "many", _ => "some" }', "some"),
        ('match x { Neg(_) => "negated", _ => "an input" }', "an input"),
        ("[twice(3), twice(3, by=5), factorial(5)]", "[6, 15, 120]"),
        ('join(split(lower("A.B"), "."), "/") + str(1)', "a/b1"),
        ('[glob("head.w", "head.*"), positions([1, 0, 1], 1), sorted([2, 1])]', "[true, [0, 2], [1, 2]]"),
        ("[shape(x), rank(x), dim(x, -1), dtype(x), name(x), opset()]", "[[N, 3], 2, 3, float32, 'x', 18]"),
        ("[known(dim(x, 0)), known(dim(x, 1)), known(value(x))]", "[false, true, false]"),
        ("[proved(dim(x, 0) == 1), proved(dim(x, 0) != 1), proved(dim(x, 0) >= 0)]", "[false, false, true]"),
        ("product(shape(x)) - 2 * dim(x, 0) - dim(x, 0)", "0"),
    ],
)
def test_values_computed_while_rewriting(expression, shown):
    rules = f"""
        def twice(n, by=2) = n * by;
        def factorial(n) = if n < 2 then 1 else n * factorial(n - 1);
        rule r: Neg(x) => {{ note {expression}; x }};
    """
    assert rewritten(rules).report.notes == [shown]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2 * x - x / 4 + x ** 2", 2 * X - X / 4 + X**2),
        ("x // 2 + x % 2", X // 2 + X % 2),
        ("x * (x > 0 and not x >= 3)", X * ((X > 0) & (X < 3))),
        ("x * [1, 2, 3]", X * [1, 2, 3]),
        ("x * 1e-30", X * 1e-30),
        ("x / cast(dim(x, 0), x)", X / 2),
        ("x * cast(select(dim(x, 0) > 1, 10, 20), x)", X * 10),
        ("x + ReduceSum(x, axes=[0])", X + X.sum(0)),
        ("{ let top, _ = TopK(x, [1]); x - top }", X - X.max(1, keepdims=True)),
        ("Scan(cast([0, 0, 0], x), x, num_scan_inputs=1, body=fn(s, t) { (s + t, s + t) })[1]", X.cumsum(0)),
        ("pullback(fn(t) { Sin(t) }, x, x)", X * np.cos(X)),
    ],
)
def test_arithmetic_on_tensors_emits_nodes(expression, expected):
    result = rewritten(f"rule r: Neg(x) => {expression};")
    assert result.report.rules["r"] == 1
    np.testing.assert_allclose(run(result, x=X)["y"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "pattern", "fires"),
    [
        ("y = LeakyRelu (x)", "LeakyRelu(x)", True),
        ("y = LeakyRelu <alpha = 0.01> (x)", "LeakyRelu(x)", True),
        ("y = LeakyRelu <alpha = 0.2> (x)", "LeakyRelu(x)", False),
        ("y = LeakyRelu <alpha = 0.2> (x)", "LeakyRelu(x, ...)", True),
        ("y = LeakyRelu <alpha = 0.2> (x)", "LeakyRelu(x, alpha=0.1|0.2)", True),
        ("y = LeakyRelu (x)", "LeakyRelu(x, alpha=a) when a < 0.1", True),
        ("y = Clip (x, two)", "Clip(x)", False),
        ("y = Clip (x, two)", "Clip(x, _, _)", False),
        ("y = Clip (x, two)", "Clip(x, _?, high?) when high == none", True),
        ("y = Clip (x, two)", "Clip(x, min=low) when low == 2", True),
        ("y = Pow (x, two)", "Pow(x, 2)", True),
        ("y = Pow (x, two)", "Pow(x, 2.00001)", False),
        ("y = Mul (x, x)", "Mul(x, x)", True),
        ("y = Mul (x, two)", "Mul(x, x)", False),
        ("y = Mul (two, x)", "Mul(x, 2)", False),
        ("y = Sum (x, two, x)", "Sum(x, *rest) when len(rest) == 2", True),
        ("t = Exp (x)  y = Sin (t)", "Sin|Cos(Exp(x))", True),
        ("t = Abs (x)  y = Sin (t)", "Sin(Exp(x))", False),
        ("y = Sin (x)", "Sin(x) when dim(x, 0) > 1", False),
    ],
)
def test_what_a_pattern_matches(nodes, pattern, fires):
    text = f"g (float[N, 3] x) => (float[N, 3] y) {{ {nodes} }}"
    result = rewritten(f"rule r: {pattern} => Atan(x);", text, two=np.float32(2))
    assert ("r" in result.report.rules) == fires


def test_a_declared_priority_beats_the_order_of_the_file():
    result = rewritten("rule a: Neg(x) => x * 2; rule b over a: Neg(x) when rank(x) == 2 => x * 3;")
    np.testing.assert_array_equal(run(result, x=X)["y"], X * 3)


def test_a_size_that_is_open_cannot_decide_an_if():
    with pytest.raises(rewriter.RewriterError, match="not known before the model runs"):
        rewritten("rule r: Neg(x) => if dim(x, 0) > 1 then x else x * 2;")
