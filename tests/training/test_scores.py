"""The look at a first batch, for outputs whose kind the graph does not show."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from support import command, model, normal, run
from training_support import stored

import rewriter

X, W = normal(32, 4), normal(4, 3)
LABELS = X[:, :3].argmax(1)
HIDDEN = "p = Softmax(z) y = Abs(p)"


def ending(nodes, out="float[n, 3]"):
    return model(f"g (float[n, 4] x) => ({out} y) {{ z = MatMul(x, w) {nodes} }}", w=W)


def train(folder, source, *flags, kind="cross_entropy", epochs=2):
    onnx.save(source, folder / "m.onnx")
    np.savez(folder / "d.npz", x=X, labels=LABELS if kind == "cross_entropy" else np.eye(3)[LABELS])
    options = ["--loss-fn", kind, "--optimizer", "sgd", "--lr", 0.5, "--epochs", epochs, *flags]
    return command("train", folder / "m.onnx", "--data", folder / "d.npz", "-o", folder / "t.onnx", *options)


def descended(steps, scores=lambda z: z):
    w = torch.tensor(W, requires_grad=True)
    for _ in range(steps):
        loss = torch.nn.functional.cross_entropy(scores(torch.tensor(X) @ w), torch.tensor(LABELS))
        w = w - 0.5 * torch.autograd.grad(loss, w)[0]
    return w.detach()


def test_train_takes_probabilities_for_what_they_are_also_after_a_resume(tmp_path):
    assert "y holds probabilities" in train(tmp_path, ending(HIDDEN)).out
    np.testing.assert_allclose(stored(tmp_path / "t.onnx")["w"], descended(2), atol=1e-5)
    assert train(tmp_path, ending(HIDDEN), "--resume", epochs=3).err == ""
    np.testing.assert_allclose(stored(tmp_path / "t.onnx")["w"], descended(3), atol=1e-5)


def test_train_looks_at_an_inner_prediction(tmp_path):
    train(tmp_path, ending("p = Softmax(z) a = Abs(p) y = Neg(a)"), "--prediction", "a")
    np.testing.assert_allclose(stored(tmp_path / "t.onnx")["w"], descended(2), atol=1e-5)


def test_train_does_as_scores_says(tmp_path):
    assert "probabilities" not in train(tmp_path, ending(HIDDEN), "--scores", "logits").out
    np.testing.assert_allclose(stored(tmp_path / "t.onnx")["w"], descended(2, lambda z: z.softmax(1)), atol=1e-5)


def test_train_on_a_quantised_output(tmp_path):
    source = ending("p = Softmax(z) s = Constant<value_float = 0.004>() y = QuantizeLinear(p, s)", "uint8[n, 3]")
    train(tmp_path, source)
    np.testing.assert_allclose(stored(tmp_path / "t.onnx")["w"], descended(2), atol=1e-5)


def test_train_refuses_logits_for_bce(tmp_path):
    outcome = train(tmp_path, ending("y = Identity(z)"), kind="bce")
    assert outcome.status and "use bce_with_logits" in outcome.err and not (tmp_path / "t.onnx").exists()


@pytest.mark.parametrize(
    ("nodes", "kind", "message"),
    [
        (HIDDEN, "cross_entropy", "--scores probabilities"),
        ("p = Sigmoid(z) y = Abs(p)", "bce_with_logits", "use bce,"),
        ("y = Identity(z)", "bce", "use bce_with_logits"),
        ("p = Sigmoid(z) y = Abs(p)", "bce", None),
        ("y = Relu(z)", "cross_entropy", None),
        ("y = Identity(z)", "bce_with_logits", None),
    ],
)
def test_a_trainer_warns_once(nodes, kind, message):
    trainer = rewriter.Trainer(ending(nodes), loss_fn=kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            trainer.step({"x": X, "labels": LABELS if kind == "cross_entropy" else np.eye(3)[LABELS]})
    assert [message in str(warning.message) for warning in caught] == [True] * bool(message)


SHARES = "p = Softmax(z) t = Add(z, z) q = Softmax(t) c = Constant<value_float = {}>() d = Constant<value_float = {}>()"
SHARES += " a = Mul(c, p) b = Mul(q, d) y = Add(a, b)"


def test_a_weighted_mixture_of_softmaxes_gets_no_second_one():
    result = rewriter.apply(ending(SHARES.format(0.7, 0.3)), loss_fn="cross_entropy")
    z = torch.tensor(X @ W)
    wanted = torch.nn.functional.nll_loss((0.7 * z.softmax(1) + 0.3 * (2 * z).softmax(1)).log(), torch.tensor(LABELS))
    np.testing.assert_allclose(run(result, x=X, labels=LABELS)["loss"], wanted, rtol=1e-5)


@pytest.mark.parametrize(
    "nodes", [SHARES.format(70.0, 30.0), "p = Softmax(z) c = Constant<value_float = 100.0>() y = Mul(p, c)"]
)
def test_scaled_probabilities_are_told_of(nodes):
    assert "y is scaled probabilities" in str(rewriter.apply(ending(nodes), loss_fn="cross_entropy").report)
