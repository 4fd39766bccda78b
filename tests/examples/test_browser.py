"""examples/browser in headless Chromium, against native onnxruntime."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import ROOT, command, model, normal, run, session

import rewriter

EXAMPLE = ROOT / "examples" / "browser"
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
VERSIONS = {"newest.onnx": (26, 13), "opset_too_new.onnx": (27, 13), "ir_too_new.onnx": (21, 14)}


def scaled(opset, ir_version):
    text = "g (float[2] x) => (float[2] y) { y = Mul(x, w) }"
    return rewriter.apply(model(text, opset, ir_version, w=normal(2)), loss_fn="mse")


def warns_of_web(name):
    return any("onnxruntime-web" in warning for warning in scaled(*VERSIONS[name]).report.warnings)


def test_apply_warns_of_versions_beyond_the_browser():
    assert [name for name in VERSIONS if warns_of_web(name)] == ["opset_too_new.onnx", "ir_too_new.onnx"]


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    if CHROMIUM is None or shutil.which("node") is None:
        pytest.skip("Chromium or Node.js is not on PATH")
    if not all((EXAMPLE / "node_modules" / name).is_dir() for name in ("onnxruntime-web", "playwright-core")):
        pytest.skip("onnxruntime-web or playwright-core is absent; run `npm install` in examples/browser")
    site, saved = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("saved")
    for name, versions in VERSIONS.items():
        scaled(*versions).save(site / name)
    serve = [sys.executable, EXAMPLE / "serve.py", "--port", "0", "--out", site]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next((found[0] for line in server.stdout if (found := re.search(r"http://\S+", line))), None)
            assert address, "serve.py ended before it served"
            drive = ["node", Path(__file__).with_name("drive_page.mjs"), CHROMIUM, address, saved, *VERSIONS]
            driven = subprocess.run(drive, capture_output=True, text=True, timeout=400)
        finally:
            server.terminate()
    assert driven.returncode == 0, driven.stderr
    return SimpleNamespace(site=site, saved=saved, address=address, **json.loads(driven.stdout))


def test_the_page_trains_as_native_onnxruntime_does(visit):
    """One test, since each worker of a parallel run would start a browser of its own."""
    assert visit.errors == []
    assert all(request.startswith((visit.address, "blob:", "data:")) for request in visit.requests)
    assert visit.drewCurve and visit.wasReset

    losses = np.loadtxt(visit.saved / "losses.csv", delimiter=",", skiprows=1)[:, 1]
    step, state = session(str(visit.site / "step.onnx")), load_file(visit.site / "state.safetensors")
    data, native = load_file(visit.site / "train.safetensors"), []
    updated = [name for name in state if name != "learning_rate"]
    for index in range(len(losses)):
        batch = {name: array[index * 64 % len(array) :][:64] for name, array in data.items()}
        loss, *values = step.run(["loss", *(f"{name}_next" for name in updated)], state | batch)
        state.update(zip(updated, values))
        native.append(loss)
    assert len(losses) == 400
    np.testing.assert_allclose(losses, native, atol=1e-4)

    tuned = visit.saved / "tuned.onnx"
    exported = command("export", visit.site / "model.onnx", visit.saved / "weights.safetensors", "-o", tuned)
    assert exported.status == 0, exported.err
    test = load_file(visit.site / "test.safetensors")
    scores = run(str(tuned), x=test["x"])["scores"]
    np.testing.assert_allclose(scores, step.run(["scores"], state | test)[0], atol=1e-2)
    accuracy = np.mean(scores.argmax(1) == test["labels"])
    assert accuracy > 0.95 and visit.accuracy == f"{accuracy:.1%}"

    assert visit.loads == {name: not warns_of_web(name) for name in VERSIONS}
