"""The real onnxruntime-training 1.19.2, in an environment of its own, runs the same programs and our checkpoints."""

import json
import os
import subprocess
import warnings

import numpy as np
import ort_programs
import pytest
from support import SHARED, needs_shared

from rewriter import compat
from rewriter.compat import checkpoint_file

OLD = SHARED / "ort_artifacts"
PYTHON = os.environ.get("REWRITER_ORT_TRAINING_PYTHON")
pytestmark = pytest.mark.skipif(
    not PYTHON, reason="REWRITER_ORT_TRAINING_PYTHON names no Python with onnxruntime-training; see docs/migration.md"
)


def run_old_tool(job, folder):
    command = [PYTHON, ort_programs.__file__, job, folder, OLD]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=400)
    assert finished.returncode == 0, finished.stderr[-3000:]


def test_both_kinds_of_artifacts_give_its_numbers(tmp_path):
    run_old_tool("scenarios", tmp_path)
    for name, (model, loss, optimizer) in ort_programs.scenarios(compat).items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            ort_programs.generate(compat, tmp_path / "new" / name, model, loss, optimizer)
            new, old = (ort_programs.outcome(compat, folder / name, model) for folder in (tmp_path / "new", tmp_path))
        assert len(caught) == 2 * (name == "fault_final_sigmoid"), [str(warning.message) for warning in caught]
        theirs = np.load(tmp_path / name / "outcome.npz")
        # Where the old tool was at fault, its artifacts must give what new ones do, which other tests vouch for.
        expected = new if name.startswith("fault") else theirs
        assert np.allclose(old["losses"], theirs["losses"], atol=1e-3) != name.startswith("fault")
        for key in theirs:
            np.testing.assert_allclose([new[key], old[key]], [expected[key]] * 2, atol=1e-5, err_msg=f"{name}: {key}")

    _, module, _ = ort_programs.opened(compat, tmp_path / "bce")
    huge = np.full((1, 4), 1e4, np.float32), np.full((1, 3), 0.5, np.float32)
    assert 100 < module(*huge) == pytest.approx(module.eval()(*huge)) and np.isfinite(module(*huge))

    # The old tool cannot load this evaluation model of its own.
    model, outputs = ort_programs.normalised(), []
    for folder in (tmp_path, tmp_path / "new"):
        _, module, _ = ort_programs.opened(compat, folder / "batch_norm")
        outputs.append(module.eval()(*ort_programs.batches_for(model, module)[0]))
    np.testing.assert_allclose(*outputs, atol=1e-6)


@needs_shared
def test_it_goes_on_from_our_checkpoint(tmp_path, monkeypatch):
    recorded = np.load(OLD / "run.npz")
    state, module, optimizer = ort_programs.opened(compat, OLD)
    optimizer.set_learning_rate(0.01)
    ort_programs.train(module, optimizer, zip(recorded["x"][:3], recorded["labels"][:3]))
    properties = {"epoch": -(2**40), "best": 0.25, "note": "größer"}
    for name, value in properties.items():
        state.properties[name] = value
    state.save_checkpoint(state, tmp_path / "whole.checkpoint", True)
    monkeypatch.setattr(checkpoint_file, "MOST_INLINE_BYTES", 0)
    for _ in range(2):  # the second time, the tensors lie behind the first ones
        state.save_checkpoint(state, tmp_path / "split.checkpoint", True)
    run_old_tool("resume", tmp_path)
    for name in ("whole", "split"):
        theirs = np.load(tmp_path / f"{name}.npz")
        assert json.loads(str(theirs["properties"])) == properties
        np.testing.assert_allclose(theirs["losses"], recorded["losses"][3:], atol=1e-5, rtol=0)
        for weight, _ in state.parameters:
            np.testing.assert_allclose(theirs[weight], recorded[f"step6.{weight}"], atol=1e-5, rtol=0)
