"""Training the reference cases, and the example that needs no download."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import ROOT, SHARED, command, needs_shared, run

import rewriter

CASES = SHARED / "cases" / "first"


def inputs(case):
    with np.load(CASES / case / "reference.npz") as stored:
        return {key.removeprefix("input/"): stored[key] for key in stored if key.startswith("input/")}


@needs_shared
@pytest.mark.parametrize("loss", ["bce", "bce_with_logits"])
def test_the_keras_transformer_follows_the_curve_that_keras_recorded(loss):
    trained = rewriter.Trainer(CASES / "keras_transformer" / "model.onnx", loss_fn=loss, lr=3e-5, threads=1)
    given, curve = inputs("keras_transformer"), np.load(CASES / "keras_transformer" / "reference.npz")["curve"]
    assert len(trained.report.wrt) == 40 and len(curve) == 30
    np.testing.assert_allclose([trained.step(given) for _ in curve], curve, rtol=0, atol=2e-3)


@needs_shared
@pytest.mark.parametrize(("case", "epochs"), [("mobilenetv2_bn", 6), ("yolov8n_loss", 15)])
def test_the_loss_is_halved_and_the_exported_file_runs(case, epochs, tmp_path):
    source, given, output = CASES / case / "model.onnx", inputs(case), tmp_path / "tuned.onnx"
    np.savez(tmp_path / "d.npz", **given)
    flags = [*json.loads((CASES / case / "case.json").read_text())["args"], "--epochs", epochs, "--threads", 1]
    outcome = command("train", source, "--data", tmp_path / "d.npz", "-o", output, *flags)
    assert outcome.status == 0, outcome.err
    original, tuned = onnx.load(source), onnx.load(output)
    # These files are in train mode, and the exported ones in eval mode, whose running statistics lag after a few steps.
    new = {tensor.name: tensor for tensor in tuned.graph.initializer}
    for tensor in (in_train_mode := onnx.load(source)).graph.initializer:
        tensor.CopyFrom(new[tensor.name])
    assert run(in_train_mode, given)["loss"].sum() < run(original, given)["loss"].sum() / 2
    trained = rewriter.Trainer.load(tmp_path / "tuned.checkpoint", threads=1)
    assert run(tuned, given)["loss"].sum() == pytest.approx(trained.evaluate(given), rel=1e-4)
    assert "eval mode" in outcome.out
    assert (tuned.graph.input, tuned.graph.output) == (original.graph.input, original.graph.output)
    assert [entry.version for entry in tuned.opset_import] == [17]


def test_the_digits_example(tmp_path):
    pytest.importorskip("sklearn")
    arguments = [sys.executable, ROOT / "examples" / "digits.py", "--folder", tmp_path]
    printed = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    before, after = map(float, re.search(r"([\d.]+)% before, ([\d.]+)% after", printed).groups())
    assert before < 30 and after > 93
