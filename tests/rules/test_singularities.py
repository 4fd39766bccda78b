"""No NaN that the true derivative lacks: zeros, masks, saturation and empty tensors."""

import numpy as np
import pytest
import torch
from support import model, normal, rules_file, run
from torch.nn import functional
from torch_reference import SIZES, agree, ints, real

import rewriter

INF = np.inf
each_size = pytest.mark.parametrize("sizes", SIZES)
NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "third": 1 / 3, "minus": -1.0}


def constants(nodes, dtype=np.float64):
    words = nodes.replace(",", " ").replace("(", " ").replace(")", " ").split()
    found = {name: np.array(value, dtype) for name, value in NUMBERS.items() if name in words}
    return found | ({"last": ints([-1])} if "last" in words else {})


def summed(nodes, x, **options):
    """The gradient of the sum of `y`, in float32."""
    x = np.float32(x)
    text = f"g (float{list(x.shape)} x) => (float loss) {{ {nodes} loss = ReduceSum <keepdims = 0> (y) }}"
    return run(rewriter.apply(model(text, **constants(nodes, np.float32)), wrt="x", **options), x=x)


# ---- Powers and products


@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, 3.0, [2.0], [[4.0]], [0.0, 1.0, 3.0], ints(3)])
def test_pow_at_zero_and_below(exponent):
    def formula(x):
        powers = np.broadcast_to(exponent, np.broadcast_shapes(np.shape(exponent), x.shape))
        return torch.stack([base ** int(n) for base, n in zip(x, powers.flat)]).reshape(powers.shape)

    agree("y = Pow (x, p)", formula, {"x": [0.0, 0.0, -1.5]}, {"p": exponent})


def test_pow_of_an_exponent_that_is_fed():
    feed = {"x": [0.0, 0.0, 0.0, 1.5], "p": [2.0, 3.0, 2.5, -0.5]}
    agree("y = Pow (x, p)", torch.pow, feed, second=False)


def test_pow_has_its_mixed_derivative_at_exponent_zero():
    agree("y = Pow (x, p)", lambda x, p: (p * x.log()).exp(), {"x": [1.5, 0.5], "p": [0.0, 1.0]})


@each_size
def test_reduce_prod_with_zeros(sizes):
    feed = {"x": [[2.0, 0, 3], [0, 0, 5], [1, 2, -3], [0, 0, 0]]}
    nodes = "y = ReduceProd <keepdims = 0> (x, last)"
    agree(nodes, lambda x: x[:, 0] * x[:, 1] * x[:, 2], feed, constants(nodes), sizes=sizes)


# ---- Norms and clamps


@pytest.mark.parametrize(
    ("nodes", "order"),
    [
        ("y = ReduceL2 (x, last)", 2),
        ("y = ReduceL1 (x, last)", 1),
        ("s = ReduceSumSquare (x, last)  y = Sqrt (s)", 2),
        ("q = Mul (x, x)  s = ReduceSum (q, last)  y = Sqrt (s)", 2),
        ("q = Pow (x, two)  s = ReduceSum (q, last)  y = Pow (s, half)", 2),
        ("q = Pow (x, two)  m = ReduceMean (q, last)  s = Mul (m, two)  y = Sqrt (s)", 2),
        (
            "a, b = Split <axis=1, num_outputs=2> (x)  p = Mul (a, a)  q = Mul (b, b)  s = Add (p, q)  y = Sqrt (s)",
            2,
        ),
        ("a = Abs (x)  q = Pow (a, three)  s = ReduceSum (q, last)  y = Pow (s, third)", 3),
    ],
)
def test_a_norm_of_zero_has_gradient_zero(nodes, order):
    def formula(x):
        return torch.cat([x[:1, :1] * 0, torch.linalg.vector_norm(x[1:], order, 1, keepdim=True)])

    agree(nodes, formula, {"x": [[0.0, 0.0], [3.0, -4.0]]}, constants(nodes))


@pytest.mark.parametrize("order", [-0.5, -1.0, -2.0, -3.5])
def test_a_norm_of_negative_order_has_gradient_zero_beside_a_zero(order):
    """It stays zero while any other entry moves."""
    text = """g (float[3,2] x) => (float[3,1] y) {
        a = Abs (x)  q = Pow (a, p)  s = ReduceSum (q, last)  y = Pow (s, root) }"""
    x = np.float32([[0, 0], [0, 2], [3, -4]])
    source = model(text, p=np.float32(order), root=np.float32(1 / order), last=ints([-1]))
    found = run(rewriter.apply(source), x=x, y_grad=np.ones((3, 1), "f"))["x_grad"]
    row = torch.tensor(x[2], requires_grad=True)
    torch.linalg.vector_norm(row, order).backward()
    np.testing.assert_allclose(found, [[0, 0], [0, 0], row.grad], rtol=1e-5)


def test_a_plain_root_keeps_its_infinite_slope():
    assert summed("y = Sqrt (x)", [0, 4])["x_grad"].tolist() == [INF, 0.25]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("c = Relu (x)  y = Sqrt (c)", [0, 1, 0.25]),
        ("c = Clip (x, zero)  y = Sqrt (c)", [0, 1, 0.25]),
        ("c = Max (zero, x)  y = Pow (c, half)", [0, 1, 0.25]),
        ("c = Clip (x, minus, one)  y = Acos (c)", [0, -((15 / 16) ** -0.5), 0]),
    ],
)
def test_a_clamp_to_the_end_of_a_domain(nodes, expected):
    np.testing.assert_allclose(summed(nodes, [-2, 0.25, 4])["x_grad"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("c = Greater (x, zero)  f = Log (x)  y = Where (c, f, zero)", [0, 0, 0.01]),
        ("c = Greater (x, zero)  l = Log (x)  f = Mul (x, l)  y = Where (c, f, zero)", [0, 0, 1 + np.log(100)]),
        ("c = LessOrEqual (x, zero)  f = Sqrt (x)  y = Where (c, x, f)", [1, 1, 0.05]),
        ("c = Equal (x, zero)  f = Div (one, x)  y = Where (c, zero, f)", [-1, 0, -1e-4]),
        ("c = Greater (x, zero)  e = Exp (x)  f = Sub (e, one)  y = Where (c, x, f)", [np.exp(-1), 1, 1]),
        ("c = Greater (x, zero)  r = Sqrt (x)  f = Log (r)  y = Where (c, f, zero)", [0, 0, 0.005]),
    ],
)
def test_the_branch_that_is_not_taken_adds_no_nan(nodes, expected):
    np.testing.assert_allclose(summed(nodes, [-1, 0, 100])["x_grad"], expected, rtol=1e-5)


def test_the_angle_of_a_point_on_an_axis():
    agree("q = Div (a, b)  y = Atan (q)", torch.atan2, {"a": np.float32([2, -1]), "b": np.float32([0, 3])})


def test_a_rule_of_several_nodes_stays_inside_its_body():
    nodes = """q = Div (a, b)  c = Less (a, b)  y = If (c) <
        then_branch = g1 () => (float r) { t = Atan (q)  r = Add (t, a) },
        else_branch = g2 () => (float s) { s = Identity (a) }>"""
    agree(nodes, lambda a, b: torch.atan2(a, b) + a, {"a": np.float32(1), "b": np.float32(2)})


# ---- Masks

MASK = np.array([[0, -INF, 0], [-INF, -INF, -INF]])


@pytest.mark.parametrize(
    "replacement",
    [
        "bad = IsNaN (p)  y = Where (bad, zero, p)",
        "bad = IsNaN (p)  sizes = Shape (p)  zeros = Expand (zero, sizes)  y = Where (bad, zeros, p)",
        "top = ReduceMax (mask, last)  fine = Greater (top, minus)  y = Where (fine, p, zero)",
    ],
)
def test_a_wholly_masked_row_of_softmax_that_is_replaced(replacement):
    def formula(x):
        return torch.stack([(x[0] + torch.tensor(MASK[0])).softmax(0), x[1] * 0])

    nodes = f"z = Add (x, mask)  p = Softmax (z)  {replacement}"
    agree(nodes, formula, {"x": real(2, 3)}, constants(nodes) | {"mask": MASK})


@pytest.mark.parametrize("logarithm", ["l = LogSoftmax (z)", "p = Softmax (z)  l = Log (p)"])
def test_log_probabilities_beside_a_mask(logarithm):
    nodes = f"z = Add (x, mask)  {logarithm}  y = Gather <axis = 1> (l, last)"
    agree(nodes, lambda x: x[:, ::2].log_softmax(1)[:, 1:], {"x": real(2, 3)}, constants(nodes) | {"mask": MASK[0]})


@pytest.mark.parametrize("masking", ["z = Add (x, mask)", "z = Where (keep, x, lowest)"])
@pytest.mark.parametrize(("operator", "scale"), [("Mul", torch.mul), ("Div", torch.div)])
def test_a_trained_temperature_beside_a_mask(masking, operator, scale):
    nodes = f"{masking}  s = {operator} (z, t)  y = Softmax (s)"
    stored = {"mask": MASK[0]} if "mask" in masking else {"keep": MASK[0] == 0, "lowest": -INF}
    agree(nodes, lambda x, t: (scale(x, t) + torch.tensor(MASK[0])).softmax(1), {"x": real(2, 3), "t": 0.7}, stored)


def test_log_sum_exp_of_masked_rows():
    found = summed("y = ReduceLogSumExp (x, last)", [[0, -INF], [-INF, -INF], [-1e9, -1e9], [500, 500]])
    np.testing.assert_allclose(found["x_grad"], [[1, 0], [0, 0], [0.5, 0.5], [0.5, 0.5]], rtol=1e-6)


# ---- Saturation


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("nodes", "formula"),
    [
        ("p = Sigmoid (x)  y = Log (p)", functional.logsigmoid),
        ("p = Sigmoid (x)  q = Sub (one, p)  y = Log (q)", lambda x: functional.logsigmoid(-x)),
        ("p = Softmax (x)  q = Transpose (p)  y = Log (q)", lambda x: x.log_softmax(1).T),
        ("e = Exp (x)  s = Add (one, e)  y = Log (s)", lambda x: -functional.logsigmoid(-x)),
        ("e = Exp (x)  s = ReduceSum (e, last)  y = Log (s)", lambda x: x.logsumexp(1, keepdim=True)),
        ("n = Neg (x)  e = Exp (n)  s = Add (e, one)  y = Reciprocal (s)", torch.sigmoid),
        ("n = Neg (x)  e = Exp (n)  s = Add (one, e)  y = Div (x, s)", functional.silu),
    ],
)
def test_saturated_logits(nodes, formula, dtype):
    far = 120 if dtype is np.float32 else 900
    agree(nodes, formula, {"x": np.array([[-far, 0, 0.5], [far, 1, -far]], dtype)}, constants(nodes, dtype))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("rule log_sigmoid: Log(Sigmoid(x)) => 3 * x;", 3),
        ("rule mine: Grad(Sigmoid(@_), g) => g;", 2),
        ("rule mine: Grad(Log(@_), g) => g;", 0.25),
        ("rule mine: Sigmoid(x) => 5 * x + 1;", 5),
    ],
)
def test_your_rule_wins_over_a_stabilisation(rule, expected, tmp_path):
    found = summed("p = Sigmoid (x)  y = Log (p)", [0], rules=rules_file(tmp_path, rule))
    np.testing.assert_allclose(found["x_grad"], [expected])


def test_a_stop_inside_a_stabilisation_holds():
    found = summed("p = Sigmoid (x)  l = Log (p)  y = Add (l, x)", [0], stop="p")
    assert found["x_grad"] == 1


# ---- Reductions over nothing, and over axes that are fed

REDUCTIONS = {
    "Sum": torch.sum,
    "Mean": torch.mean,
    "SumSquare": lambda x, *axes: (x * x).sum(*axes),
    "L1": lambda x, *axes: x.abs().sum(*axes),
    "L2": lambda x, *axes: (x * x).sum(*axes).sqrt(),
    "LogSum": lambda x, *axes: x.sum(*axes).log(),
    "LogSumExp": torch.logsumexp,
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": lambda x, *axes: x.log().sum(*axes).exp(),
}


@pytest.mark.parametrize("kind", REDUCTIONS)
@pytest.mark.parametrize(
    ("axes", "noop", "sizes"), [([-1, 0], 0, "unranked"), ([], 0, "symbolic"), ([], 1, "symbolic")]
)
def test_axes_that_are_fed(kind, axes, noop, sizes):
    def formula(x, _):
        return REDUCTIONS[kind](x[None], [0]) if noop else REDUCTIONS[kind](x, axes or [0, 1, 2])

    nodes = f"y = Reduce{kind} <keepdims = 0, noop_with_empty_axes = {noop}> (x, axes)"
    agree(nodes, formula, {"x": np.abs(real(2, 3, 2)) + 0.1, "axes": ints(axes)}, sizes=sizes)


@pytest.mark.parametrize("kind", REDUCTIONS)
@pytest.mark.parametrize(("declared", "axis"), [("0, 3", 0), ("n, m", -2), ("n, 3", -1)])
def test_a_reduction_of_an_empty_tensor(kind, declared, axis):
    nodes = f"z = Mul (x, w)  y = Reduce{kind} (z, axes)  loss = ReduceSum <keepdims = 0> (y)"
    source = model(f"g (float[{declared}] x, float[3] w) => (float loss) {{ {nodes} }}", axes=ints([axis]))
    found = run(rewriter.apply(source), x=normal(0, 3), w=normal(3))
    assert found["x_grad"].shape == (0, 3)
    np.testing.assert_array_equal(found["w_grad"], np.zeros(3))


def test_a_mean_of_more_elements_than_float16_can_count():
    source = model(
        "g (float16[400, 400] x) => (float16 y) { m = ReduceMean <keepdims = 0> (x)  y = Mul (m, k) }",
        k=np.float16(1000),
    )
    found = run(rewriter.apply(source, wrt="x"), x=np.ones((400, 400), np.float16))
    np.testing.assert_allclose(found["x_grad"], 1000 / 160_000, rtol=1e-3)
