"""If, Scan and Loop, against central differences in float64."""

import numpy as np
import pytest
from support import central_differences, model, normal, rules_file, run

import rewriter

HEAD = "g (double[N, 3] x, double[3, 3] w, int64 n) => (double loss)"
TAIL = "squares = Mul(y, y) loss = ReduceSum<keepdims=0>(squares)"
STEP = "p = MatMul(h, w) t = Tanh(p)"
BODIES = {
    "if": """zero = Constant<value_int=0>() c = Greater(n, zero)
        y = If(c) <then_branch = a () => (double[?, ?] r) { p = MatMul(x, w) r = Tanh(p) },
                   else_branch = b () => (double[?, ?] r) { r = Mul(x, x) }>""",
    "loop": f"""y = Loop(n, "", x) <body = b (int64 i, bool go, double[?, ?] h) => (bool on, double[?, ?] t)
        {{ on = Identity(go) {STEP} }}>""",
    "loop with a stacked output and the trip's number": f"""
        last, all = Loop(n, "", x) <body = b (int64 i, bool go, double[?, ?] h) => (bool on, double[?, ?] t, double s)
        {{ on = Identity(go) {STEP} f = Cast<to=11>(i) q = Mul(t, f) s = ReduceSum<keepdims=0>(q) }}>
        total = ReduceSum<keepdims=0>(all) y = Add(last, total)""",
    "while": """yes = Constant<value = bool {1}>() limit = Constant<value = double {400}>()
        y = Loop("", yes, x) <body = b (int64 i, bool go, double[?, ?] h) => (bool on, double[?, ?] t)
        { p = MatMul(h, w) s = Sin(p) d = Add(h, h) t = Add(d, s)
          q = ReduceSumSquare<keepdims=0>(t) on = Less(q, limit) }>""",
    "growing state": f"""y = Loop(n, "", x) <body = b (int64 i, bool go, double[?, ?] h) => (bool on, double[?, ?] u)
        {{ on = Identity(go) {STEP} u = Concat<axis=0>(h, t) }}>""",
    "states that feed each other": """
        y, z = Loop(n, "", w, x) <body = b (int64 i, bool go, double[?, ?] a, double[?, ?] h)
            => (bool on, double[?, ?] next_a, double[?, ?] next_h)
        { on = Identity(go) m = ReduceMean(h) next_a = Mul(a, m) next_h = Cos(h) }>""",
    "scan": """start = ReduceSum<keepdims=0>(w, axes)
        last, rows = Scan(start, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
            body = b (double[?] h, double[?] row) => (double[?] u, double[?] v)
            { p = MatMul(h, w) t = Tanh(p) u = Mul(t, row) v = Sin(u) }>
        back = Transpose(rows) mixed = Mul(back, x) y = Add(mixed, last)""",
    "if inside a loop inside a scan": f"""one = Constant<value_int=1>()
        y = Scan(x) <num_scan_inputs=1, body = s (double[?] row) => (double[?] out) {{
            out = Loop(n, "", row) <body = b (int64 i, bool go, double[?] h) => (bool on, double[?] u) {{
                on = Identity(go) c = Equal(i, one)
                u = If(c) <then_branch = a () => (double[?] r) {{ r = Mul(h, row) }},
                           else_branch = e () => (double[?] t) {{ {STEP} }}> }}> }}>""",
    "appending to a sequence": f"""empty = SequenceConstruct(x)
        last, all = Loop(n, "", x, empty) <body = b (int64 i, bool go, double[?, ?] h, seq(double[?, ?]) s)
            => (bool on, double[?, ?] t, seq(double[?, ?]) more)
        {{ on = Identity(go) {STEP} more = SequenceInsert(s, t) }}>
        y = ConcatFromSequence<axis=0>(all)""",
    "reading a carried sequence": f"""first = SequenceConstruct(x)
        all = Loop(n, "", first) <body = b (int64 i, bool go, seq(double[?, ?]) s) => (bool on, seq(double[?, ?]) more)
        {{ on = Identity(go) h = SequenceAt(s, i) {STEP} more = SequenceInsert(s, t) }}>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)""",
    "sequence map": f"""parts = SplitToSequence(x)
        mapped = SequenceMap(parts) <body = b (double[?, ?] h) => (double[?, ?] t) {{ {STEP} }}>
        y = ConcatFromSequence<axis=0>(mapped)""",
}


def build(body):
    return model(f"{HEAD} {{ axes = Constant<value_ints=[0]>() {body} {TAIL} }}")


def feed(trips):
    return {"x": normal(2, 3, dtype=np.float64), "w": normal(3, 3, dtype=np.float64) / 2, "n": np.array(trips)}


@pytest.mark.parametrize("name", BODIES)
def test_gradient(name):
    forward = build(BODIES[name])
    result = rewriter.apply(forward)
    for trips in (0, 1, 3):
        found = run(result, feed(trips))
        np.testing.assert_allclose(found["loss"], run(forward, feed(trips))["loss"], rtol=1e-12)
        for tensor in ("x", "w"):
            expected = central_differences(forward, feed(trips), tensor)
            np.testing.assert_allclose(found[f"{tensor}_grad"], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", BODIES)
def test_second_derivative_and_jvp(name):
    forward, given = build(BODIES[name]), feed(2)
    first = rewriter.apply(forward).to_proto()
    second = run(rewriter.apply(first, loss="x_grad", wrt="w"), given)["w_grad2"]
    np.testing.assert_allclose(second, central_differences(first, given, "w", "x_grad"), rtol=1e-4, atol=1e-5)
    direction = normal(3, 3, seed=1, dtype=np.float64)
    tangent = run(rewriter.apply(forward, jvp=True, wrt="w"), given, w_tangent=direction)["loss_tangent"]
    np.testing.assert_allclose(tangent, (run(first, given)["w_grad"] * direction).sum(), rtol=1e-9)


DROP = "ratio = Constant<value_float=0.5>() on = Constant<value = bool {1}>()"
RANDOM = {
    "if": "y = If(on) <then_branch = a () => (float[?] r) { r = Dropout(x, ratio, on) },"
    " else_branch = b () => (float[?] r) { r = Neg(x) }>",
    "loop": 'two = Constant<value_int=2>() y = Loop(two, "", x) <body = b (int64 i, bool go, float[?] h)'
    " => (bool more, float[?] r) { more = Identity(go) r = Dropout(h, ratio, on) }>",
    "scan": "y = Scan(x) <num_scan_inputs=1, body = b (float h) => (float r)"
    " { u = RandomUniformLike(h) r = Mul(h, u) }>",
}


@pytest.mark.parametrize("name", RANDOM)
def test_the_gradient_uses_the_forward_draws(name):
    forward = model(f"g (float[64] x) => (float[64] y) {{ {DROP} {RANDOM[name]} }}")
    found = run(rewriter.apply(forward), x=np.ones(64, np.float32), y_grad=np.ones(64, np.float32))
    assert len(set(found["y"])) > 1
    np.testing.assert_allclose(found["x_grad"], found["y"], rtol=1e-6)


def test_draws_two_bodies_deep_are_refused():
    inner = RANDOM["if"].replace("y =", "r2 =").replace("(x", "(h")
    text = f"""g (float[4] x) => (float[4] y) {{ {DROP} two = Constant<value_int=2>()
        y = Loop(two, "", x) <body = b (int64 i, bool go, float[?] h) => (bool more, float[?] r2)
        {{ more = Identity(go) {inner} }}> }}"""
    with pytest.raises(rewriter.RewriterError, match="a body inside its body draws random numbers"):
        rewriter.apply(model(text))


def test_rules_and_stops_apply_inside_bodies(tmp_path):
    forward, given = build(BODIES["loop"]), feed(1)
    plain = run(rewriter.apply(forward), given)["w_grad"]
    doubled = rules_file(tmp_path, "rule twice: Grad(y: Tanh(@x), g) => 2 * g * (1 - y * y);")
    np.testing.assert_allclose(run(rewriter.apply(forward, rules=doubled), given)["w_grad"], 2 * plain)
    by_name = rules_file(tmp_path, 'rule cut: Grad(@t, _) when name(t) == "p" => stop;')
    for keywords in ({"stop": "p"}, {"rules": by_name}):
        assert not run(rewriter.apply(forward, wrt="w", **keywords), given)["w_grad"].any()
