"""`commutative`, `detach`, `output` and `node`; and files that use those words as names of their own."""

import numpy as np
import pytest
from support import command, model, normal, rules_file, run

import rewriter
from rewriter import RuleSet

X = normal(3)
ONES = np.ones(3, np.float32)


def graph(body, **weights):
    return model(f"g (float[3] x) => (float[3] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("inner", ["Add(e, x)", "Add(x, e)"])
@pytest.mark.parametrize("outer", ["Mul(s, x)", "Mul(x, s)"])
def test_a_commutative_rule_matches_each_order_at_each_level(inner, outer):
    source, pattern = graph(f"e = Exp(x) s = {inner} y = {outer}"), "Mul(Add(Exp(x), x), x) => Exp(x) * x + x * x;"
    result = rewriter.rewrite(source, RuleSet.parse(f"rule r commutative: {pattern}"))
    assert result.report.rules == {"r": 1}
    np.testing.assert_allclose(run(result, x=X)["y"], (np.exp(X) + X) * X, rtol=1e-5)
    as_written = (inner, outer) == ("Add(e, x)", "Mul(s, x)")
    assert bool(rewriter.rewrite(source, RuleSet.parse(f"rule r: {pattern}")).report.rules) == as_written


def test_the_guard_is_tried_on_each_order_and_other_operators_keep_theirs():
    rules = RuleSet.parse('rule r commutative: Add|Sub(a, b) when name(b) == "w" => Sum(a, b);')
    assert rewriter.rewrite(graph("y = Add(w, x)", w=X), rules).report.rules == {"r": 1}
    assert rewriter.rewrite(graph("y = Sub(w, x)", w=X), rules).report.rules == {}


def test_a_commutative_gradient_rule_serves_both_inputs(tmp_path):
    text = "rule product commutative: Grad(Mul(@a, b), g) => unbroadcast(g * b, a);"
    result = rewriter.apply(graph("s = Sin(x) y = Mul(x, s)"), rules=RuleSet.parse(text))
    assert result.report.rules["product"] == 2
    np.testing.assert_allclose(run(result, x=X, y_grad=ONES)["x_grad"], np.sin(X) + X * np.cos(X), rtol=1e-5)
    assert command("check", rules_file(tmp_path, text)).status == 0


def test_detach_keeps_the_value_and_cuts_the_gradient(tmp_path):
    text = "rule through: Round(x) => x + detach(Floor(x + 0.5) - x);"
    result = rewriter.apply(graph("r = Round(x) y = Mul(r, r)"), rules=RuleSet.parse(text))
    found = run(result, x=X, y_grad=ONES)
    np.testing.assert_allclose([found["y"], found["x_grad"]], [np.round(X) ** 2, 2 * np.round(X)], atol=1e-6)
    assert list(result.report.stops.values()) == ["rule through"]
    assert command("check", rules_file(tmp_path, text)).status == 0


@pytest.mark.parametrize(
    "rule",
    [
        "y: Tanh(_) => detach(y)",
        "Tanh(x) => Tanh(detach(x))",
        "Tanh(x) => detach(Tanh(x))",
        "Mul(a, b) => Mul(a, detach(b))",
    ],
)
def test_a_rule_that_only_marks_a_tensor_fires_once(rule):
    result = rewriter.apply(graph("t = Tanh(x) y = Mul(x, t)"), rules=RuleSet.parse(f"rule r: {rule};"))
    found = run(result, x=X, y_grad=ONES)
    np.testing.assert_allclose([found["y"], found["x_grad"]], [X * np.tanh(X), np.tanh(X)], rtol=1e-5)
    assert result.report.rules["r"] == 1


@pytest.mark.parametrize("rule", ['Sin(x) => output("seen", Sin(x))', 'y: Sin(_) => output("seen", y) * 1'])
def test_an_output_of_the_node_itself(rule):
    found = run(rewriter.rewrite(graph("a = Sin(x) y = Neg(a)"), RuleSet.parse(f"rule r: {rule};")), x=X)
    np.testing.assert_allclose([found["y"], found["seen"]], [-np.sin(X), np.sin(X)], rtol=1e-6)


def test_detach_in_a_loss():
    rules = RuleSet.parse('rule mine: Loss(p, kind="mine") => ReduceSum(p * detach(p), keepdims=0);')
    result = rewriter.apply(graph("y = Sin(x)"), loss_fn="mine", rules=rules)
    np.testing.assert_allclose(run(result, x=X)["x_grad"], np.sin(X) * np.cos(X), rtol=1e-5)


@pytest.mark.parametrize("phase", ["prepare", "finish"])
@pytest.mark.parametrize("job", [rewriter.rewrite, lambda m, r: rewriter.apply(m, rules=r)], ids=["rewrite", "apply"])
def test_output_and_node_make_a_probe(job, phase):
    rules = RuleSet.parse(f'phase {phase}; rule probe: y: Tanh(_) when node(y) != "" => output(node(y) + "_out", y);')
    found = run(
        result := job(graph("[first] a = Tanh(x) [second] b = Tanh(a) y = Neg(b)"), rules), x=X, **_seed(result)
    )
    np.testing.assert_allclose([found["first_out"], -found["second_out"]], [np.tanh(X), found["y"]], rtol=1e-6)
    assert result.report.rules["probe"] == 2 and next(iter(found)) == "y"


def _seed(result):
    return dict.fromkeys(result.report.added_inputs, ONES)


def test_a_gradient_and_a_part_of_a_loss_as_outputs():
    text = """rule seen: Grad(Neg(@_), g) => -output("arriving", g);
        rule mine: Loss(p, kind="mine") => ReduceSum(output("terms", p * p), keepdims=0);"""
    source = graph("a = Mul(x, w) y = Neg(a)", w=X)
    found = run(rewriter.apply(source, loss_fn="mine", rules=RuleSet.parse(text)), x=ONES)
    np.testing.assert_allclose([found["terms"], found["arriving"]], [X * X, -2 * X], rtol=1e-6)
    trainer = rewriter.Trainer(source, loss_fn="mine", rules=RuleSet.parse(text))
    np.testing.assert_allclose(trainer.backward({"x": ONES})["terms"], X * X, rtol=1e-6)


def test_an_output_never_takes_the_name_of_another():
    found = run(
        rewriter.rewrite(graph("a = Sin(x) y = Neg(a)"), RuleSet.parse('rule r: a: Sin(_) => output("y", a);')), x=X
    )
    np.testing.assert_allclose([found["y"], found["y2"]], [-np.sin(X), np.sin(X)], rtol=1e-6)


def test_node_names_the_models_own_node_in_a_gradient_rule():
    rules = RuleSet.parse('rule through inexact "a test": Grad(y: Round(@_), g) when node(y) == "wanted" => g;')
    result = rewriter.apply(graph("[wanted] a = Round(x) [other] b = Round(x) y = Add(a, b)"), rules=rules)
    assert run(result, x=X, y_grad=ONES)["x_grad"].tolist() == [1, 1, 1]


def test_a_file_may_use_the_new_words_as_its_own_names():
    text = """
        def node(output) = output * 2;
        def detach(setting, import=1) = setting * import;
        def commutative(export, of, question, family, phases) = export + of + question + family + phases;
        rule commutative inexact "a test" over output: Grad(Neg(@_), output) => {
            let commutative = commutative(output, 0, 0, 0, 1);
            node(detach(commutative, import=3))
        };
        rule output: Grad(node: Neg(@commutative), g) when rank(node) == rank(commutative) => -g;"""
    result = rewriter.apply(graph("y = Neg(x)"), rules=RuleSet.parse(text))
    assert run(result, x=X, y_grad=ONES)["x_grad"].tolist() == [12, 12, 12]
