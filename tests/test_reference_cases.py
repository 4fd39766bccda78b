"""The shared cases and the ONNX project's operator tests, judged by the shared tools."""

import importlib
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import SHARED, command, model, needs_shared, run

import rewriter

EVALUATOR_AT_FAULT = {"test_scatter_elements_mean", "test_scatternd_mean", "test_optional_get_element_optional_tensor"}
CASES = sorted(path.parent for path in SHARED.glob("cases/*/*/case.json"))


@needs_shared
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, monkeypatch):
    monkeypatch.syspath_prepend(SHARED / "tools")
    checker = importlib.import_module("check_cases")

    def apply_here(source, out, *flags):  # the tool starts a process for each case
        outcome = command("apply", source, "-o", out, *flags)
        assert outcome.status == 0, outcome.err
        onnx.checker.check_model(str(out), full_check=True)
        assert checker.foreign_operators(onnx.load(out)) <= checker.foreign_operators(onnx.load(source))

    monkeypatch.setattr(checker, "apply", apply_here)
    checker.check(case)


@needs_shared
def test_onnx_suite():
    done = subprocess.run([sys.executable, SHARED / "tools/onnx_suite.py"], capture_output=True, text=True)
    *failures, summary = done.stdout.splitlines()
    assert {line.split()[1].rstrip(":") for line in failures} <= EVALUATOR_AT_FAULT, done.stdout + done.stderr
    assert int(summary.split()[0]) > 700, summary


@pytest.mark.parametrize(("operator", "indices"), [("ScatterElements", [0, 0]), ("ScatterND", [[0], [0]])])
def test_onnxruntime_is_at_fault_in_the_suites_scatter_means(operator, indices):
    """The suite relabels them as opset 28, where onnxruntime takes the unknown reduction "mean" for "none"."""
    text = f'g (float[1] x, float[2] u) => (float[1] y) {{ y = {operator} <reduction="mean"> (x, i, u) }}'
    feed = {"x": np.float32([3]), "u": np.float32([6, 9])}
    assert ReferenceEvaluator(model(text, 29, i=indices)).run(None, feed)[0] == 6
    assert run(model(text, 28, i=indices), feed)["y"] == 9
    found = run(rewriter.apply(model(text, 28, i=indices)), feed)
    np.testing.assert_allclose([*found["y"], *found["x_grad"], *found["u_grad"]], [6, 1 / 3, 1 / 3, 1 / 3])


def test_the_reference_evaluator_is_at_fault_in_the_suites_optional_tensor():
    """onnxruntime has no kernel at the case's opset 28, and onnx.reference's Optional wraps its tensor in a list."""
    x = np.float32([1, 2, 3])
    round_trip = model("g (float[3] x) => (float[3] y) { o = Optional(x) y = OptionalGetElement(o) }")
    assert np.shape(ReferenceEvaluator(round_trip).run(None, {"x": x})[0]) == (1, 3)
    text = """g (optional(float[3]) o) => (float loss) {
        x = OptionalGetElement(o) loss = ReduceSumSquare <keepdims=0> (x) }"""
    np.testing.assert_array_equal(run(rewriter.apply(model(text)), o=x)["o_grad"], 2 * x, strict=True)
