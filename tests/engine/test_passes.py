"""Passes: ranks that do not undo each other, new questions, and models that threads share."""

import concurrent.futures
import sys

import numpy as np
import onnx_ir as ir
import pytest
from support import model, normal, run

import rewriter
from rewriter import RuleSet
from rewriter.base.diagnostics import Source
from rewriter.engine import selection
from rewriter.lang import bundle, rulesets
from rewriter.lang.checks import checked
from rewriter.lang.library import Library
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import opened

PRODUCT = model("g (float[4, 3] x) => (float[4, 2] y) { y = MatMul(x, w) }", w=normal(3, 2))


@pytest.mark.parametrize(
    ("lowering", "is_gone"),
    [
        (
            "Gemm(a, b, c?, transB=1, ...rest) => Gemm(a, Transpose(b), c, ...rest)",
            lambda node: not any(a.name == "transB" and a.i for a in node.attribute),
        ),
        (
            "Gemm(a, b, c?, transA=1, ...rest) => Gemm(Transpose(a), b, c, ...rest)",
            lambda node: not any(a.name == "transA" and a.i for a in node.attribute),
        ),
    ],
)
def test_no_bundled_rule_undoes_a_lowering(lowering, is_gone):
    result = rewriter.apply(PRODUCT, wrt=["x", "w"], rules=RuleSet.parse(f"phase finish; rule lower: {lowering};"))
    assert result.report.rules["lower"] and all(map(is_gone, result.to_proto().graph.node))
    x, g = normal(4, 3), normal(4, 2)
    found = run(result, x=x, y_grad=g)
    np.testing.assert_allclose(found["x_grad"], g @ normal(3, 2).T, atol=1e-6)
    np.testing.assert_allclose(found["w_grad"], x.T @ g, atol=1e-6)


def test_no_bundled_rule_recognises_again_what_yours_spelt_out():
    text = """rule spell: SoftmaxCrossEntropyLoss(z, labels, ...rest) =>
        NegativeLogLikelihoodLoss(LogSoftmax(z, axis=1), labels, ...rest);"""
    report = rewriter.apply(PRODUCT, loss_fn="cross_entropy", rules=RuleSet.parse(text)).report
    assert report.rules["spell"] == 1 and "spelt_cross_entropy" not in report.rules


@pytest.mark.parametrize("phase", ["prepare", "finish"])
def test_a_phase_ends_at_a_fixed_point_where_a_guard_asks_for_uses(phase):
    source = model(
        "g (float[3] x) => (float[3] a, float[3] b) { e = Exp(x) l = Log(e) a = Cos(l) n = Neg(e) b = Sign(n) }"
    )
    text = "rule fold: Log(e: Exp(x)) when uses(e) == 1 => x; rule negative: Sign(Neg(Exp(x))) => full_like(x, -1);"
    report = rewriter.apply(source, no_grad=True, rules=RuleSet.parse(f"phase {phase}; {text}")).report
    assert report.rules == {"negative": 1, "fold": 1}


def test_a_fusion_does_not_fire_again_on_the_decomposition_of_its_node():
    rules = RuleSet.parse("rule silu: Mul(x, Sigmoid(x)) => com.microsoft::QuickGelu(x, alpha=1);")
    x = normal(3)
    result = rewriter.apply(model("g (float[3] x) => (float[3] y) { s = Sigmoid(x) y = Mul(x, s) }"), rules=rules)
    s = 1 / (1 + np.exp(-x))
    np.testing.assert_allclose(run(result, x=x, y_grad=np.ones_like(x))["x_grad"], s + x * s * (1 - s), rtol=1e-5)


def test_a_new_question_needs_only_rules():
    text = "question Cost(node);\nrule product: Cost(y: MatMul(a, _)) => 2 * product(shape(y)) * dim(a, -1);"
    costs = checked(rulesets.RuleSet("costs", [Source("costs.rules", text)], rulesets.BUNDLED, bundle.find, True))
    engine = opened(PRODUCT, Options(), Library([costs])).engine
    assert [selection.ask(engine, "Cost", node)[1] for node in engine.program.graph] == [2 * 4 * 2 * 3]


@pytest.mark.parametrize("operator", ["Concat<axis=0>", "Max"])
def test_the_gradient_of_a_wide_node_has_few_nodes_for_each_input(operator):
    steps, parts = " ".join(f"h{i + 1} = Sin(h{i})" for i in range(60)), ", ".join(f"h{i}" for i in range(61))
    result = rewriter.apply(model(f"g (float[N] h0) => (float[M] y) {{ {steps} y = {operator}({parts}) }}"))
    assert result.report.nodes_after < 12 * 60


def test_threads_may_share_a_model_of_onnx_ir():
    body = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(20))
    weights = {f"w{i}": normal(32, 32, seed=i) for i in range(20)}
    shared = ir.from_proto(model(f"g (float[N, 32] h0) => (float[N, 32] h20) {{ {body} }}", **weights))
    tensors, interval = [value.const_value for value in shared.graph.initializers.values()], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(lambda: rewriter.apply(shared).to_proto().SerializeToString()) for _ in range(8)]
            while not all(call.done() for call in calls):
                assert all(v.const_value is t for v, t in zip(shared.graph.initializers.values(), tensors))
    finally:
        sys.setswitchinterval(interval)
    assert len({call.result() for call in calls}) == 1
