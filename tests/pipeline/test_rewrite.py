"""`rewrite`: the given rules run, and all else stays. Results are held against the original on onnxruntime."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper
from support import command, model, normal, rules_file, run

import rewriter
from rewriter import RuleSet

FUSION = """
rule fuse: BatchNormalization(c: Conv(x, w, b?, ...rest), scale, bias, mean, var, epsilon=epsilon, momentum=_)
    when uses(c) == 1
=> {
    let factor = scale / Sqrt(var + epsilon);
    Conv(x, w * reshape(factor, [-1, 1, 1, 1]), ((b ?? 0) - mean) * factor + bias, ...rest)
};"""
NO_NEGATIONS = "rule no_negations: Neg(Neg(x)) => x;"


def rewritten(source, text, feed=None, tolerance=1e-5):
    """Also checks that the result is valid, computes the same, and is a fixed point."""
    result = rewriter.rewrite(source, RuleSet.parse(text))
    proto = result.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    stored = {tensor.name for tensor in source.graph.initializer}
    shapes = {v.name: [d.dim_value or 2 for d in v.type.tensor_type.shape.dim] for v in source.graph.input}
    feed = {name: normal(*shape) for name, shape in shapes.items() if name not in stored} | (feed or {})
    after = run(proto, feed)
    for name, wanted in run(source, feed).items():
        np.testing.assert_allclose(after[name], wanted, rtol=tolerance, atol=tolerance)
    assert rewriter.rewrite(proto, RuleSet.parse(text)).report.rules == {}
    return proto, result.report


def operators(graph):
    return [node.op_type for node in graph.node]


def opset_of(proto):
    return next(entry.version for entry in proto.opset_import if not entry.domain)


def conv_and_norm(opset=18, ir_version=8, extra="", scale="s"):
    weights = dict(w=normal(3, 2, 3, 3), s=normal(3), b=normal(3, seed=1), m=normal(3, seed=2), v=normal(3) ** 2 + 1)
    text = f"""g (float[N, 2, 5, 5] x) => (float[N, 3, 3, 3] y) {{
        {extra} [conv] c = Conv(x, w)  [norm] y = BatchNormalization(c, {scale}, b, m, v) }}"""
    return model(text, opset, ir_version, **weights)


# ---- Folding


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 15, 18, 21])
def test_a_fusion_gives_one_conv_at_the_models_own_opset(opset):
    proto, report = rewritten(conv_and_norm(opset), FUSION)
    assert (operators(proto.graph), len(proto.graph.initializer), opset_of(proto)) == (["Conv"], 2, opset)
    assert (report.rules, report.notes, report.warnings) == ({"fuse": 1}, [], [])


def test_folding_reaches_through_the_models_own_nodes():
    proto, _ = rewritten(conv_and_norm(extra="t = Identity(s)", scale="t"), FUSION)
    assert operators(proto.graph) == ["Conv"]


def test_a_model_that_must_list_its_initializers_lists_the_new_ones():
    source = conv_and_norm(opset=7, ir_version=3)
    source.graph.input.extend(helper.make_tensor_value_info(t.name, 1, t.dims) for t in source.graph.initializer)
    proto, _ = rewritten(source, FUSION)
    assert (operators(proto.graph), proto.ir_version, len(proto.graph.input)) == (["Conv"], 3, 3)


def test_an_initializer_that_can_be_fed_still_can():
    source = conv_and_norm()
    source.graph.input.append(helper.make_tensor_value_info("s", 1, [3]))
    proto, report = rewritten(source, FUSION, {"s": normal(3, seed=9)})
    assert proto.graph.input == source.graph.input and [note.code for note in report.notes] == ["not-folded"]


def test_a_folded_tensor_is_stored_for_the_next_rule():
    source = model(
        "g (float[2] x) => (float[2] y) { a = Mul(x, p) b = Mul(a, q) y = Mul(b, p) }", p=normal(2), q=normal(2) + 1
    )
    proto, _ = rewritten(source, "rule r: Mul(Mul(x, a), b) when stored(a) and stored(b) => x * (a * b);")
    assert (operators(proto.graph), len(proto.graph.initializer)) == (["Mul"], 1)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_folding_keeps_the_type(dtype):
    kind = {np.float16: "float16", np.float64: "double"}[dtype]
    source = model(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = Div(x, w) }}", w=np.array([2, 4], dtype))
    proto, _ = rewritten(source, "rule r: Div(x, w) => x * (1 / w);", {"x": normal(2, dtype=dtype)})
    assert operators(proto.graph) == ["Mul"]


def test_random_draws_and_huge_results_are_not_folded():
    source = model("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2))
    noisy = rewriter.rewrite(source, RuleSet.parse('rule r inexact "noise": Add(x, w) => x - RandomNormalLike(w);'))
    assert operators(noisy.to_proto().graph) == ["RandomNormalLike", "Sub"]
    source = model("g (float[10000, 10000] x) => (float[10000, 10000] y) { y = Relu(x) }")
    huge = rewriter.rewrite(source, RuleSet.parse("rule r: Relu(x) => Max(x, zeros_like(x));"))
    assert huge.to_proto().ByteSize() < 1000 and "100,000,000 values" in huge.report.notes[0]


def test_folding_inside_a_body_and_of_an_output():
    text = """g (float[2] x, bool c) => (float[2] y, float[2] z) {
        y = If(c) <then_branch = a () => (float[2] p) { p = Div(x, w) },
                   else_branch = b () => (float[2] q) { q = Div(w, w) }>
        z = Div(w, w) }"""
    for taken in (True, False):
        proto, _ = rewritten(model(text, w=normal(2)), "rule r: Div(a, b) => a * (1 / b);", {"c": taken})
    branches = {attribute.name: operators(attribute.g) for attribute in proto.graph.node[0].attribute}
    assert branches == {"then_branch": ["Mul"], "else_branch": ["Constant"]}


def test_folding_tells_of_an_overflow_and_of_growth():
    rules = RuleSet.parse("rule r: Mul(Mul(x, w), s) => x * (w * s);")
    text = "g ({0}[N] x) => ({0}[N] y) {{ {1} a = Mul(x, w) y = Mul(a, s) }}"
    halves = model(text.format("float16", ""), w=np.float16([300]), s=np.float16(300))
    assert [w.code for w in rewriter.rewrite(halves, rules).report.warnings] == ["not-finite"]
    codes = model(text.format("float", "w = DequantizeLinear(q, s)"), q=np.ones(20000, np.int8), s=np.float32(2))
    assert [note.code for note in rewriter.rewrite(codes, rules).report.notes] == ["grown"]


# ---- All else stays


def furnished():
    source = model(
        """g (float[N] x, bool c) => (float[N] y) <float[N] e> {
            [unused] dead = Sin(x)  [first] e = Exp(x)  i = Identity(e)  l = Log(i)  f = local.F(l)
            y = If(c) <then_branch = a () => (float[N] t) { t = Abs(f) },
                       else_branch = b () => (float[N] t) { t = Cos(f) }> }
        <domain: "local", opset_import: ["" : 13]> F (p) => (q) { q = Tanh(p) }""",
        opset=13, ir_version=8, domains=["local"], spare=normal(3),
    )  # fmt: skip
    source.doc_string, source.producer_name, source.graph.node[1].doc_string = "words", "an exporter", "a node's words"
    helper.set_model_props(source, {"licence": "none"})
    return source


def test_a_model_that_no_rule_fits_stays_as_it_is():
    source = furnished()
    proto, report = rewritten(source, NO_NEGATIONS, {"c": True})
    assert onnx.printer.to_text(proto) == onnx.printer.to_text(source) and "no rule" in str(report)


def test_only_the_rewritten_nodes_change():
    source = furnished()
    proto, _ = rewritten(source, "rule r: Log(Identity(Exp(x))) => Neg(Neg(x));", {"c": True})
    assert operators(proto.graph) == ["Sin", "Neg", "Neg", "F", "If"]
    assert [onnx.printer.to_text(n) for n in proto.graph.node[3:]] == [
        onnx.printer.to_text(n) for n in source.graph.node[4:]
    ]
    assert (proto.metadata_props, opset_of(proto)) == (source.metadata_props, 13)
    assert onnx.printer.to_text(proto.functions[0]) == onnx.printer.to_text(source.functions[0])
    assert [tensor.name for tensor in proto.graph.initializer] == ["spare"]


def test_training_info_stays_with_all_that_it_reads():
    source = model("g (float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) y = Div(b, w) }", w=normal(2))
    stage = source.training_info.add(algorithm=onnx.parser.parse_graph("t () => (float[2] new) { new = Sub(w, a) }"))
    stage.update_binding.add(key="w", value="new")
    proto, _ = rewritten(source, NO_NEGATIONS + "rule r: Div(x, w) => x * Reciprocal(w);")
    assert proto.training_info == source.training_info and operators(proto.graph) == ["Neg", "Reciprocal", "Mul"]


def test_a_note_counts_the_rules_that_need_apply():
    others = """rule a: Grad(Neg(@x), g) => -g;  rule b: Loss(p, kind="mine") => ReduceSum(p);
        rule c: Role(Neg(@_)) => "weight";  phase gradient; rule d: Neg(x) => x * -1;"""
    _, report = rewritten(model("g (float[2] x) => (float[2] y) { a = Neg(x) y = Neg(a) }"), NO_NEGATIONS + others)
    (note,) = report.notes
    assert note.startswith("4 rules need `apply`") and note.rules == ("a", "b", "c", "d") and not report.warnings


# ---- Fixed points


def test_phases_run_in_order_and_each_to_its_end():
    source = model(
        "g (float[3] x) => (float[3] a, float[3] b) { e = Exp(x) l = Log(e) a = Cos(l) n = Neg(e) b = Sign(n) }"
    )
    text = """rule fold: Log(e: Exp(x)) when uses(e) == 1 => x;  rule negative: Sign(Neg(Exp(x))) => full_like(x, -1);
        phase finish; rule shifted: Cos(x) => Sin(x + pi / 2);"""
    proto, report = rewritten(source, text)
    assert list(report.rules) == ["negative", "fold", "shifted"] and "Exp" not in operators(proto.graph)


def test_what_a_firing_makes_known_lets_later_rules_fit():
    source = model("g (float[2] x) => (float[2] y) { p = Sqrt(w) q = Add(p, p) y = Mul(x, q) }", w=np.float32([0.25]))
    proto, _ = rewritten(source, "rule a: Sqrt(x) => x ** 0.5; rule b: Add(x, x) => x * 2; rule c: Mul(x, 1) => x;")
    assert operators(proto.graph) == ["Identity"]


# ---- The opset


@pytest.mark.parametrize(
    ("opset", "node", "rule", "wanted"),
    [
        (11, "Relu(x)", "Relu(x) => Max(x, 0)", 11),
        (11, "Sum(x)", "Sum(x) => x * (dim(x, 0) + 1) - x * dim(x, 0)", 11),
        (11, "LogSoftmax<axis=2>(x)", "LogSoftmax(x, axis=_) => Log(Softmax(x))", 11),
        (9, "Relu(x)", "Relu(x) => Clip(x, 0)", 11),
        (11, "Sum(x)", "Sum(x) => ReduceSum(Unsqueeze(x, axes=[0]), axes=[0], keepdims=0)", 11),
        (11, "Sum(x)", "Sum(x) => ReduceSum(Unsqueeze(x, axes=[0]), [0], keepdims=0)", 13),
        (11, "Sum(x)", "Sum(x) => x + Softmax(x, axis=1) - Exp(x) / ReduceSum(Exp(x), axes=[1])", 13),
        (11, "Softmax(x)", "Softmax(x, axis=a) => Exp(x) / ReduceSum(Exp(x), axes=[a])", 14),
        (13, "Sum(x)", "Sum(x) => x + HardSwish(x) - x * HardSigmoid(x, alpha=1 / 6)", 14),
        (13, "Sum(x)", "Sum(x) => x + cast(Relu(cast(x * 0, int32)), x)", 14),
        (18, "Sum(x)", 'Sum(x) => Pad(x, [0] * 6, mode="wrap")', 19),
        (13, "Sum(x)", "Sum(x) => x + Gelu(x) - x * (1 + Erf(x / sqrt(2))) / 2", 20),
    ],
)
def test_the_opset_rises_only_as_far_as_a_replacement_needs(opset, node, rule, wanted):
    source = model(f"g (float[N, 3, 4] x) => (float[N, 3, 4] y) {{ y = {node} }}", opset, 7)
    proto, report = rewritten(source, f"rule mine: {rule};")
    said = [f"raised the opset from {opset} to {wanted}, which rule mine needs"] * (wanted > opset)
    assert (opset_of(proto), report.notes) == (wanted, said)


def test_when_the_opset_rises_the_other_nodes_keep_their_meaning_and_names():
    text = """g (float[1, 2, 4, 2] x) =>
        (float[1, 2, 2, 4] a, float[1, 2, 4, 2] b, float[1, 2, 4, 2] c, float[1, 1, 4, 2] d) {
        t = Sigmoid(x)  e = Mul(x, t)  [sample] a = GridSample<mode="bicubic">(e, x)  [transform] b = DFT(x)
        [norm] c = GroupNormalization<num_groups=1>(x, s, s)  [mean] d = local.Mean(x) }
        <domain: "local", opset_import: ["" : 18]>
        Mean (p) => (q) { one = Constant<value_ints=[1]>()  q = ReduceMean(p, one) }"""
    source = model(text, 18, 8, ["local"], s=np.float32([2]))
    proto, _ = rewritten(source, "rule r: Mul(x, Sigmoid(x)) => Swish(x);")
    assert opset_of(proto) == opset_of(proto.functions[0]) == 24
    assert {"sample", "transform", "norm", "mean"} <= {node.name for node in proto.graph.node}


def test_a_slip_is_still_an_error_after_later_opsets_were_tried():
    with pytest.raises(rewriter.RewriterError, match=r"<text>:1:.*Relu"):
        rewriter.rewrite(
            model("g (float[2] x) => (float[2] y) { y = Abs(x) }", 11), RuleSet.parse("rule r: Abs(x) => Relu(x > 0);")
        )


def test_a_slip_does_not_lead_to_an_opset_that_cannot_be_loaded(monkeypatch):
    monkeypatch.setattr("rewriter.runtime.loadable.opset", lambda wanted: min(wanted, 23))
    source = model("g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = MatMul(x, w) }", w=normal(2, 2))
    with pytest.raises(rewriter.RewriterError, match="rank 2"):
        rewriter.rewrite(source, RuleSet.parse("rule r: MatMul(a, b) => Gemm(a, b);"))
    (warning,) = rewriter.rewrite(source, RuleSet.parse("rule r: MatMul(a, _) => Swish(a);")).report.warnings
    assert "needs opset 24" in warning


# ---- Functions

FUNCTIONS = """
<domain: "local", opset_import: ["" : 18]>
Inner <alpha> (p) => (q) { [kept] r = LeakyRelu<alpha: float = @alpha>(p)  q = Softsign(r) }
<domain: "local", opset_import: ["" : 18, "local" : 1]> Outer (p) => (q) { q = local.Inner<alpha=0.5>(p) }"""
SOFTSIGN = "rule r: Softsign(x) when rank(x) == 1 => x / (1 + Abs(x));"


def test_rules_fire_inside_functions_which_stay_functions():
    main = "g (float[2] x) => (float[2] y) { a = local.Inner<alpha=0.1>(x)  y = local.Outer(a) }"
    source = model(main + FUNCTIONS, domains=["local"])
    proto, report = rewritten(source, SOFTSIGN)
    assert [f.name for f in proto.functions] == ["Inner", "Outer"] and operators(proto.graph) == ["Inner", "Outer"]
    inner = proto.functions[0]
    assert "Softsign" not in operators(inner) and inner.node[0].attribute[0].ref_attr_name and not report.warnings


def test_calls_that_differ_get_bodies_of_their_own():
    main = """g (float[2] x, float[2, 2] z) => (float[2] a, float[2, 2] b) {
        a = local.Outer(x)  b = local.Outer(z) }"""
    proto, _ = rewritten(model(main + FUNCTIONS, domains=["local"]), SOFTSIGN)
    assert operators(proto.graph) == ["Outer_2", "Outer"] and len(proto.functions) == 4


def test_a_rule_may_replace_a_call():
    main = "g (float[2] x) => (float[2] y) { y = local.Outer(x) }"
    proto, _ = rewritten(
        model(main + FUNCTIONS, domains=["local"]), "rule r: local::Outer(x) => Softsign(LeakyRelu(x, alpha=0.5));"
    )
    assert operators(proto.graph) == ["LeakyRelu", "Softsign"]


# ---- The command, and the pass


def test_the_command(tmp_path):
    onnx.save(conv_and_norm(), path := tmp_path / "net.onnx")
    rules = rules_file(tmp_path, FUSION)
    outcome = command("rewrite", path, "--rules", rules)
    assert outcome.status == 0 and "fuse (1x)" in outcome.out and "2 nodes became 1" in outcome.out
    assert (tmp_path / "net.rewritten.onnx").read_bytes() == rewriter.rewrite(
        path, rules
    ).to_proto().SerializeToString()
    assert json.loads(command("rewrite", path, "--rules", rules, "--json").out)["rules"] == {"fuse": 1}
    for kept in (path, rules):
        before = kept.read_bytes()
        assert command("rewrite", path, "--rules", rules, "-o", kept).status == 1 and kept.read_bytes() == before
    assert command("rewrite", path).status == 2


def test_a_rule_set_is_a_pass_of_onnx_ir(tmp_path):
    source = conv_and_norm(extra="k = Relu(b) a = Neg(k) t = Neg(a)", scale="t")
    subject = ir.from_proto(source)
    manager = ir.passes.PassManager([RuleSet.parse(NO_NEGATIONS).as_pass(), ir.passes.common.CheckerPass()], steps=3)
    weight = subject.graph.initializers["w"].const_value
    outcome = manager(subject)
    assert outcome.modified and outcome.model is subject and subject.graph.initializers["w"].const_value is weight
    assert not manager(subject).modified and RuleSet.parse(FUSION).as_pass()(subject).modified
    ir.save(subject, tmp_path / "fused.onnx", external_data="fused.data", size_threshold_bytes=0)
    feed = {"x": normal(1, 2, 5, 5)}
    assert [node.op_type for node in subject.graph] == ["Conv"]
    np.testing.assert_allclose(run(str(tmp_path / "fused.onnx"), feed)["y"], run(source, feed)["y"], atol=1e-5)
