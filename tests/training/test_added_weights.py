"""Weights that rules and `--lora` add: they are trained, reported and exported."""

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from support import command, model, normal, rules_file, run
from training_support import stored

import rewriter

X, W, LABELS = normal(6, 4), normal(4, 4), np.int64([0, 1, 2, 2, 1, 0])
BATCH = {"x": X, "labels": LABELS}
GAIN = 'rule gain: Tanh(h) => 2 * Sigmoid(2 * h * (1 + weight("w_gain", [4], h))) - 1;'
HEAD = """rule head: Loss(f, kind="head") =>
    SoftmaxCrossEntropyLoss(MatMul(f, weight("head", [4, 3], f, spread=0.1)), input("labels", [dim(f, 0)], int64));"""


def source(opset=18):
    return model("g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w) y = Tanh(h) }", opset, w=W)


def gained(weights):
    return np.tanh(X @ weights.get("w", W) * (1 + weights["w_gain"]))


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("keywords", [{}, {"freeze": "w"}, {"wrt": "w"}])
def test_a_forward_rules_weight_is_exported_with_its_nodes(tmp_path, opset, keywords):
    onnx.save(source(opset), tmp_path / "m.onnx")
    rules = rules_file(tmp_path, GAIN)
    trainer = rewriter.Trainer(tmp_path / "m.onnx", rules=rules, loss_fn="cross_entropy", lr=0.1, **keywords)
    trainer.step(BATCH)
    trainer.export(tmp_path / "a.onnx")
    trainer.save(tmp_path / "run")
    assert (
        "added:      1 tensor: w_gain"
        in command("export", tmp_path / "m.onnx", tmp_path / "run", "-o", tmp_path / "b.onnx").out
    )
    assert trainer.weights()["w_gain"].all()
    for exported in (onnx.load(tmp_path / name) for name in ("a.onnx", "b.onnx")):
        onnx.checker.check_model(exported, full_check=True)
        assert [value.name for value in (*exported.graph.input, *exported.graph.output)] == ["x", "y"]
        np.testing.assert_allclose(run(exported, x=X)["y"], gained(trainer.weights()), atol=1e-5)


def test_the_state_of_a_step_graph_needs_its_rules_again(tmp_path):
    onnx.save(source(), tmp_path / "m.onnx")
    rules, path = rules_file(tmp_path, GAIN), tmp_path / "state.safetensors"
    step = rewriter.apply(source(), rules=rules, loss_fn="cross_entropy", optimizer="adam", lr=0.1, state=path)
    proto, state = step.to_proto(), safetensors.numpy.load_file(path)
    results = run(proto, state | BATCH)
    safetensors.numpy.save_file(state := {name: results.get(f"{name}_next", state[name]) for name in state}, path)
    arguments = ["export", tmp_path / "m.onnx", path, "-o", tmp_path / "t.onnx"]
    assert "stores no w_gain; left out" in command(*arguments).err
    assert command(*arguments, "--rules", rules).err == ""
    np.testing.assert_allclose(run(onnx.load(tmp_path / "t.onnx"), x=X)["y"], gained(state), atol=1e-5)


@pytest.mark.parametrize("keywords", [{}, {"freeze": "w"}, {"wrt": "w"}])
def test_a_loss_rules_head_is_trained_and_kept_in_the_file(tmp_path, keywords):
    rules = rules_file(tmp_path, HEAD + "rule faster: Tanh(h) => Softsign(h);")
    trainer = rewriter.Trainer(source(), rules=rules, loss_fn="head", optimizer="sgd", lr=1, **keywords)
    head = torch.tensor(trainer.weights()["head"], requires_grad=True)
    features = torch.nn.functional.softsign(torch.tensor(X @ W))
    torch.nn.functional.cross_entropy(features @ head, torch.tensor(LABELS)).backward()
    trainer.step(BATCH)
    with pytest.warns(UserWarning, match="no node of the exported model reads head"):
        trainer.export(tmp_path / "t.onnx")
    np.testing.assert_allclose(stored(tmp_path / "t.onnx")["head"], (head - head.grad).detach(), atol=1e-6)
    onnx.checker.check_model(exported := onnx.load(tmp_path / "t.onnx"), full_check=True)
    np.testing.assert_allclose(run(exported, x=X)["y"], np.tanh(X @ trainer.weights().get("w", W)), atol=1e-5)


def test_a_head_on_a_model_without_weights(tmp_path):
    bare = model("g (float[n, 4] x) => (float[n, 4] y) { y = Tanh(x) }")
    assert rewriter.Trainer(bare, rules=rules_file(tmp_path, HEAD), loss_fn="head").report.wrt == ["head"]


@pytest.mark.parametrize("cut", [{"stop": "a"}, {"prediction": "other"}, {"stop": "a", "wrt": "v"}])
def test_an_adapter_that_no_gradient_reaches_is_not_called_adapted(cut):
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        h = MatMul(x, w) a = Tanh(h) other = MatMul(x, v) y = Add(a, other) }"""
    with pytest.warns(UserWarning, match="no gradient reaches the adapters of w"):
        report = rewriter.apply(model(text, w=W, v=W.T), loss_fn="mse", lora="*", rank=2, **cut).report
    assert list(report.adapters) == ["v"] and report.left_out["w"] == "with no path to the loss"
