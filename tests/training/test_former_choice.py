"""A checkpoint of the first release, which trained an epsilon and a range that the default now leaves out."""

import shutil

import numpy as np
import onnx
import torch
from support import ROOT, command, model
from training_support import assert_same, stored

import rewriter

SAVED = ROOT / "tests" / "fixtures" / "version1_formulas.checkpoint"
"""After three steps on `BATCH`, with adam at 0.1 and two batches to an update."""
START = {
    "w": np.float32([[0.3, -0.2, 0.5, 0.1], [0.4, 0.7, -0.6, 0.2]]),
    "epsilon": np.float32([1e-5]),
    "bins": np.float32([[0], [1], [2], [3]]),
}
NODES = "h = MatMul(x, w) a = Relu(h) e = Add(a, epsilon) p = Softmax(e) y = MatMul(p, bins)"
SOURCE = model(f"g (float[n,2] x) => (float[n,1] y) {{ {NODES} }}", ir_version=9, **START)
BATCH = {"x": np.float32([[1, 2], [-1, 0.5]]), "labels": np.float32([[2], [0]])}


def after(updates):
    """Without the epsilon, whose true gradient is zero, so that Adam moves it by rounding alone."""
    w, bins = (torch.tensor(START[name], requires_grad=True) for name in ("w", "bins"))
    optimizer = torch.optim.Adam([w, bins], 0.1)
    for _ in range(updates):
        optimizer.zero_grad()
        y = (torch.tensor(BATCH["x"]) @ w).relu().softmax(1) @ bins
        torch.nn.functional.mse_loss(y, torch.tensor(BATCH["labels"])).backward()
        optimizer.step()
    return {"w": w, "bins": bins}


def assert_after(weights, updates):
    assert weights.keys() == START.keys()
    assert_same({name: weights[name] for name in ("w", "bins")}, after(updates), atol=1e-5)


def test_a_trainer_goes_on_with_all_of_it(tmp_path):
    assert rewriter.Trainer(SOURCE, loss_fn="mse").report.wrt == ["w"]
    trainer = rewriter.Trainer.load(SAVED)
    assert_after(trainer.weights(), 1)
    trainer.step(BATCH)
    trainer.save(tmp_path / "again")
    trainer = rewriter.Trainer.load(tmp_path / "again")
    assert_after(weights := trainer.weights(), 2)
    wanted = torch.tensor(BATCH["x"] @ weights["w"]).relu().softmax(1).numpy() @ weights["bins"]
    np.testing.assert_allclose(trainer.predict(BATCH)["y"], wanted, rtol=1e-5)


def test_export_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(SOURCE, "m.onnx")
    np.savez("d.npz", **BATCH)
    shutil.copy(SAVED, "t.checkpoint")
    assert command("export", "m.onnx", SAVED, "-o", "e.onnx").status == 0
    assert_after(stored("e.onnx"), 1)
    assert command("train", "m.onnx", "--data", "d.npz", "-o", "t.onnx", "--resume", "--epochs", 1).status == 0
    assert_after(stored("t.onnx"), 2)
