"""Which rule fires, when rewriting ends, and what is said when it cannot go on."""

import numpy as np
import pytest
from support import model, normal, rules_file, run

import rewriter

X = normal(2, 3)


def graph(nodes, domains=()):
    return model(f"g (float[N, 3] x) => (float loss) {{ {nodes} loss = ReduceSum <keepdims=0> (y) }}", domains=domains)


def gradient(tmp_path, nodes, rules, **keywords):
    return run(rewriter.apply(graph(nodes), rules=rules_file(tmp_path, rules), **keywords), x=X)["x_grad"]


def test_rules_run_to_a_fixed_point(tmp_path):
    rules = "rule a: Sin(x) => Cos(Cos(x)); rule b: Cos(x) => Neg(Abs(x)); rule c: Abs(Neg(x)) => Abs(x);"
    result = rewriter.apply(graph("y = Sin(x)"), rules=rules_file(tmp_path, rules), no_grad=True)
    assert [node.op_type for node in result.to_proto().graph.node] == ["Abs", "Abs", "Neg", "ReduceSum"]


@pytest.mark.parametrize(
    ("rules", "cycle"),
    [
        ("rule swap: Add(a, b) => b + a;", "swap -> swap"),
        ("rule there: Add(a, b) => a - -b; rule back: Sub(a, Neg(b)) => a + b;", "back -> there|there -> back"),
        ("rule grow: Add(a, b) => (a + b) + (a + b);", "grow -> grow"),
        (
            """rule first: Grad(Add(@a, _), g) => pullback(fn(a) { acme::F(a) }, a, g);
               rule endless: Grad(acme::F(@a), g) => pullback(fn(a) { acme::F(a) }, a, g);""",
            "endless",
        ),
    ],
)
def test_a_runaway_rule_is_named(tmp_path, rules, cycle):
    with pytest.raises(rewriter.RewriterError, match=cycle):
        gradient(tmp_path, "t = Tanh(x) y = Add(x, t)", rules)


def test_overlap_is_an_error_until_a_priority_is_declared(tmp_path):
    both = "rule one: Grad(Tanh(@x), g) => g; rule two {}: Grad(Tanh(@x), g) => 2 * g;"
    with pytest.raises(rewriter.RewriterError, match=r"(?s)one and two both fit.*two over one"):
        gradient(tmp_path, "y = Tanh(x)", both.format(""))
    assert (gradient(tmp_path, "y = Tanh(x)", both.format("over one")) == 2).all()


def test_a_stop_wins_over_a_formula(tmp_path):
    rules = "rule one: Grad(Tanh(@x), g) => g; rule none_at_all: Grad(Tanh(@x), g) => stop;"
    assert (gradient(tmp_path, "t = Tanh(x) y = Add(x, t)", rules) == 1).all()


@pytest.mark.parametrize("pattern", ["Log(@x)", "Sigmoid(@x)", "Log(Sigmoid(@x))"])
def test_a_users_gradient_is_not_rewritten_away_by_a_bundled_rule(tmp_path, pattern):
    result = rewriter.apply(
        graph("s = Sigmoid(x) y = Log(s)"), rules=rules_file(tmp_path, f"rule mine: Grad({pattern}, g) => g;")
    )
    assert result.report.rules["mine"] == 1


def test_a_rule_of_several_nodes_fires_only_if_it_covers_all_that_varies(tmp_path):
    rules = "rule fused: Grad(Tanh(Mul(@a, _)), g) => g * 100;"
    assert (gradient(tmp_path, "c = Constant <value_float=2.0> () p = Mul(x, c) y = Tanh(p)", rules) == 100).all()
    found = gradient(tmp_path, "p = Mul(x, x) y = Tanh(p)", rules)
    np.testing.assert_allclose(found, 2 * X * (1 - np.tanh(X * X) ** 2), atol=1e-6)


def test_an_unmentioned_attribute_blocks_a_rule(tmp_path):
    rules = "rule mine: Grad(Elu(@x), g) => 7 * g;"
    assert (gradient(tmp_path, "y = Elu <alpha=1.0> (x)", rules) == 7).all()
    assert (gradient(tmp_path, "y = Elu <alpha=2.0> (x)", rules) < 3).all()


def test_a_gradient_of_the_wrong_shape_is_never_passed_on(tmp_path):
    path = rules_file(tmp_path, "rule careless: Grad(Mul(@a, b), g) => g * b;")
    text = "g (float[{}, 3] a, float[N, 3] b) => (float[N, 3] y) {{ y = Mul(a, b) }}"
    with pytest.raises(rewriter.RewriterError, match="unbroadcast"):
        rewriter.apply(model(text.format(1).replace("N", "2")), rules=path)
    with pytest.raises(Exception, match="Reshape"):
        run(rewriter.apply(model(text.format("M")), rules=path), a=X[:1], b=X, y_grad=X)


def test_all_blockers_come_in_one_message_whose_rules_fit(tmp_path):
    forward = graph("a = acme.Cube(x) b = acme.Cube(a) y = acme.Mix <rate=2.0> (b, x)", ["acme"])
    with pytest.raises(rewriter.RewriterError) as caught:
        rewriter.apply(forward)
    message = str(caught.value)
    assert "no gradient for acme::Cube, input 0 (2 nodes, first " in message
    assert "acme::Mix, input 0" in message and "acme::Mix, input 1" in message and "--stop y" in message
    offered = [line.partition(":")[2].replace("...;", "g;") for line in message.splitlines() if "write a rule" in line]
    assert rewriter.apply(forward, rules=rules_file(tmp_path, "\n".join(offered))).report.wrt == ["x"]


def test_a_decomposition_keeps_the_stop_on_one_input(tmp_path):
    rules = "rule hold: Grad(acme::Mix(_, @_), g) => stop; phase gradient; rule mix: acme::Mix(a, b) => a * Exp(b);"
    result = rewriter.apply(graph("y = acme.Mix(x, x)", ["acme"]), rules=rules_file(tmp_path, rules))
    np.testing.assert_allclose(run(result, x=X)["x_grad"], np.exp(X), rtol=1e-6)


def test_a_literal_is_never_rounded_away(tmp_path):
    with pytest.raises(rewriter.RewriterError, match=r"0\.5 would become 0"):
        gradient(tmp_path, "y = Tanh(x)", "rule r: Grad(Tanh(@x), g) => cast(cast(g, int64) * 0.5, g);")


def test_emitted_nodes_are_named_after_their_node_and_rule():
    forward = graph("y = Tanh(x)")
    forward.graph.node[0].name = "layer"
    assert any(node.name.startswith("layer/tanh/") for node in rewriter.apply(forward).to_proto().graph.node)


def test_a_blocker_inside_a_forward_rule_is_reported(tmp_path):
    path = rules_file(tmp_path, "rule r: Neg(x) => pullback(fn(t) { acme::Foo(t) }, x, x);")
    with pytest.raises(rewriter.RewriterError, match="no gradient for acme::Foo"):
        rewriter.apply(graph("y = Neg(x)"), rules=path, no_grad=True)


MEDDLING = """rule hold: Grad(Mul(_, @_), g) => stop;
    rule reverse: Grad(Identity(@_), g) => -g;
    rule twice: Grad(Add(*_, @_, *_), g) => 2 * g;"""


@pytest.mark.parametrize("keywords", [{"loss_fn": "bce_with_logits"}, {"jvp": True}])
def test_a_users_gradient_rule_does_not_reach_into_our_losses_and_formulas(tmp_path, keywords):
    nodes = "s = Softmax(x) t = Tanh(x) c = Constant <value = int64[2] {1, 1}> () p = Tile(t, c) y = Sub(s, p)"
    forward = model(f"g (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}")
    feed = {"x": X, "x_tangent" if "jvp" in keywords else "labels": np.abs(X) / 4}
    expected = run(rewriter.apply(forward, **keywords), feed)
    found = run(rewriter.apply(forward, rules=rules_file(tmp_path, MEDDLING), **keywords), feed)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name])


def test_a_users_gradient_rule_reaches_a_node_whose_opset_is_raised(tmp_path):
    forward = model("g (float[2, 3] x) => (float y) { y = ReduceMax <axes=[0, 1], keepdims=0> (x) }", 11)
    rules = rules_file(tmp_path, "rule all: Grad(ReduceMax(@x, ...), g) => expand_like(g, x);")
    assert (run(rewriter.apply(forward, rules=rules), x=X)["x_grad"] == 1).all()


def test_swapped_letters_are_the_nearest_name(tmp_path):
    with pytest.raises(rewriter.RewriterError, match="did you mean 'Tanh'"):
        gradient(tmp_path, "y = Tanh(x)", "rule r: Grad(Tahn(@x), g) => g;")
