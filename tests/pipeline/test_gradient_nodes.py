"""The standard Gradient operator, in full."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support import model, run

import rewriter

DOMAIN = "ai.onnx.preview.training"
A, B, C = np.float32([1, 2]), np.float32([3, -1]), np.float32([0.5, 4])


def lowered(outputs, body, **stored):
    declared = ", ".join(f"float[2] {name}" for name in outputs.split())
    body = body.replace("Gradient", f"{DOMAIN}.Gradient")
    text = f"g (float[2] a, float[2] b, float[2] c) => ({declared}) {{ h = Mul(a, a) y = Mul(h, b) {body} }}"
    result = rewriter.apply(model(text, domains=[DOMAIN], **stored))
    proto = result.to_proto()
    assert [entry.domain for entry in proto.opset_import] == [""]
    assert [value.name for value in proto.graph.output] == outputs.split()
    return result


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('d, e = Gradient<xs=["a", "b"], y="y">(a, b)', {"d": 2 * A * B, "e": A * A}),
        ('d = Gradient<xs=["b"], zs=["a"], y="y">(b, a)', {"d": A * A}),
        ('"", e = Gradient<xs=["a", "b"], y="y">(a, b)', {"e": A * A}),
        ('d = Gradient<xs=["a", "b"], y="y">(a, b)', {"d": 2 * A * B}),
        # Other values in the place of xs and zs.
        ('d = Gradient<xs=["a"], zs=["b"], y="y">(c, b)', {"d": 2 * C * B, "y": A * A * B}),
        ('d = Gradient<xs=["a"], zs=["b"], y="y">(a, c)', {"d": 2 * A * C}),
        ('d, e = Gradient<xs=["a", "b"], y="y">(b, a)', {"d": 2 * B * A, "e": B * B}),
        ('d, e = Gradient<xs=["a", "b"], y="y">(c, c)', {"d": 2 * C * C, "e": C * C}),
        ('d = Gradient<xs=["a"], zs=["b"], y="y">(y, b)', {"d": 2 * A * A * B * B}),
        # An inner tensor cuts the graph.
        ('d, e = Gradient<xs=["h", "b"], y="y">(h, b)', {"d": B, "e": A * A}),
        ('d, e = Gradient<xs=["h", "b"], y="y">(c, b)', {"d": B, "e": C}),
        ('z = Mul(h, a) d = Gradient<xs=["a"], zs=["h"], y="z">(a, h)', {"d": A * A}),
        ('d = Gradient<xs=["y"], y="y">(y)', {"d": A**0}),
        # Several nodes: side by side, one reading another, and higher orders.
        (
            'd = Gradient<xs=["a"], y="h">(a) e = Gradient<xs=["a"], zs=["b"], y="y">(a, b)',
            {"d": 2 * A, "e": 2 * A * B},
        ),
        ('d = Gradient<xs=["a"], y="h">(a) e = Gradient<xs=["a"], y="h">(d) f = Sub(a, e)', {"f": -3 * A}),
        (
            'e, f = Gradient<xs=["a", "b"], y="d">(a, b) d = Gradient<xs=["a"], zs=["b"], y="y">(a, b)',
            {"e": 2 * B, "f": 2 * A},
        ),
        (
            'd = Gradient<xs=["a"], zs=["b"], y="y">(a, b) e, f = Gradient<xs=["a", "b"], y="d">(c, a)',
            {"e": 2 * A, "f": 2 * C},
        ),
    ],
)
def test_lowering(body, expected):
    found = run(lowered(" ".join(expected), body), a=A, b=B, c=C)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, err_msg=name)


def test_a_weight_in_xs_can_be_fed_and_other_initializers_need_no_listing():
    result = lowered("d", 'p = Mul(w, w) z = Mul(p, k) d = Gradient<xs=["w"], y="z">(w)', w=A, k=B)
    np.testing.assert_allclose(run(result, a=A, b=B, c=C)["d"], 2 * A * B)
    np.testing.assert_allclose(run(result, a=A, b=B, c=C, w=C)["d"], 2 * C * B)


def test_no_path_gives_zeros_and_a_warning():
    result = lowered("d", 'd = Gradient<xs=["c"], zs=["a", "b"], y="y">(c, a, b)')
    assert not run(result, a=A, b=B, c=C)["d"].any() and "c has no path to y" in result.report.warnings[0]


def test_a_node_inside_a_body():
    text = f"""g (float[2] a, bool k) => (float[2] d) {{ d = If(k) <
        then_branch = t () => (float[2] r) {{ u = Mul(a, a) r = {DOMAIN}.Gradient<xs=["a"], y="u">(a) }},
        else_branch = f () => (float[2] s) {{ s = Neg(a) }}> }}"""
    np.testing.assert_allclose(run(rewriter.apply(model(text, domains=[DOMAIN])), a=A, k=True)["d"], 2 * A)


def test_a_name_that_two_bodies_share_is_refused():
    text = f"""g (float[2] a, bool k) => (float[2] d) {{ d = If(k) <
        then_branch = t () => (float[2] u) {{ u = Neg(a) }},
        else_branch = f () => (float[2] r) {{ u = Mul(a, a) r = {DOMAIN}.Gradient<xs=["a"], y="u">(a) }}> }}"""
    with pytest.raises(rewriter.RewriterError, match="another subgraph"):
        rewriter.apply(model(text, domains=[DOMAIN]))


def test_a_node_inside_a_function_is_refused():
    text = f"""g (float[2] a) => (float[2] d) {{ d = mine.Slope(a) }}
        <domain: "mine", opset_import: ["" : 18, "{DOMAIN}" : 1]>
        Slope (a) => (s) {{ q = Mul(a, a) s = {DOMAIN}.Gradient<xs=["a"], y="q">(a) }}"""
    with pytest.raises(rewriter.RewriterError, match="'Slope' has a Gradient node"):
        rewriter.apply(model(text, domains=[DOMAIN, "mine"]))


def test_the_hand_built_file_that_bends_the_specification():
    text = f"""g (float[2,2] left, float[2,2] right) => (float[2,2] out, float[2,2] d) {{
        out = Add(left, right) d = {DOMAIN}.Gradient<xs=["left"], y=["out"]>(left) }}"""
    square = np.float32([[1, 2], [3, 4]])
    found = run(rewriter.apply(model(text, 12, 7, [DOMAIN], left=square, right=square)))
    np.testing.assert_array_equal([found["out"], found["d"]], [2 * square, np.ones((2, 2))])


@pytest.mark.parametrize("name", ["test_gradient_of_add", "test_gradient_of_add_and_mul"])
def test_the_cases_of_the_onnx_project(name):
    case = Path(onnx.__file__).parent / "backend/test/data/simple" / name
    if not case.is_dir():
        pytest.skip("this build of onnx ships no test data")
    graph = onnx.load(case / "model.onnx").graph
    inputs, outputs = (
        {
            v.name: onnx.numpy_helper.to_array(onnx.load_tensor(case / f"test_data_set_0/{kind}_{i}.pb"))
            for i, v in enumerate(values)
        }
        for kind, values in (("input", graph.input), ("output", graph.output))
    )
    np.testing.assert_equal(run(rewriter.apply(case / "model.onnx"), inputs), outputs)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('d = Gradient<xs=["aa"], y="y">(a)', "names 'aa' in xs"),
        ('d = Gradient<xs=["a"]>(a)', "needs one tensor in y"),
        ('d = Gradient<xs=["a"], y="y">(a, b)', "one in xs or zs for each input"),
        ('d = Gradient<xs=["a"], y="d">(a)', "cycle"),
        ('i = ArgMax(y) d = Gradient<xs=["a"], y="i">(a)', "'i' to be a float tensor"),
    ],
)
def test_a_node_that_makes_no_sense(body, words):
    with pytest.raises(rewriter.RewriterError, match=words):
        lowered("d", body)
