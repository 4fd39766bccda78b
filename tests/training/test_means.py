"""Every mean is over the right count, and keeps its digits."""

import csv

import numpy as np
import onnx
import pytest
from support import model, normal, run
from train_command_support import interrupted, train
from training_support import WEIGHTS, assert_same, batch, classifier, stored, torch_weights, trainer

import rewriter
from rewriter.training import checkpoints

torch = pytest.importorskip("torch")
F = torch.nn.functional

CLASS_WEIGHTS = [0.2, 1.0, 5.0]
LOSSES = {
    "ignored": ({}, F.cross_entropy),
    "weighted": ({"class_weights": CLASS_WEIGHTS}, lambda z, t: F.cross_entropy(z, t, torch.tensor(CLASS_WEIGHTS))),
    "smoothed": (
        {"class_weights": CLASS_WEIGHTS, "label_smoothing": 0.2},
        lambda z, t: F.cross_entropy(z, t, torch.tensor(CLASS_WEIGHTS), label_smoothing=0.2),
    ),
    "mse": ({"loss_fn": "mse"}, F.mse_loss),
    "l1": ({"loss_fn": "l1"}, F.l1_loss),
    "bce": ({"loss_fn": "bce_with_logits"}, F.binary_cross_entropy_with_logits),
}


def rows_for(kind, rows=23, seed=0):
    given = batch(seed, rows)
    if "loss_fn" in LOSSES[kind][0]:
        return given | {"labels": np.abs(np.tanh(normal(rows, 3)))}
    given["labels"][[0, 1, 2, *range(5, rows, 3)]] = -100
    return given


def cut(given, *ends):
    return [{name: array[start:end] for name, array in given.items()} for start, end in zip((0, *ends), (*ends, None))]


def scores(weights, given):
    return torch.tanh(torch.tensor(given["x"]) @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]


def reference(kind, given):
    """PyTorch's loss and gradients on one large batch."""
    weights = torch_weights()
    (loss := LOSSES[kind][1](scores(weights, given), torch.tensor(given["labels"]))).backward()
    return loss.item(), {name: weight.grad.numpy() for name, weight in weights.items()}


def after_sgd(gradients, rate=1.0):
    return {name: WEIGHTS[name] - rate * gradient for name, gradient in gradients.items()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", LOSSES)
def test_accumulated_batches_are_one_large_batch_also_across_checkpoints(tmp_path, kind):
    trained, given = trainer(optimizer="sgd", lr=1.0, accumulate=5, **LOSSES[kind][0]), rows_for(kind)
    for part in cut(given, 3, 6, 9, 21):
        trained.save(tmp_path / "c")
        (trained := rewriter.Trainer.load(tmp_path / "c", threads=1)).step(part)
    assert (trained.steps, trained.skipped) == (1, 0)
    assert_same(trained.weights(), after_sgd(reference(kind, given)[1]), 1e-6)


def test_each_update_has_weights_of_its_own():
    parted, whole = trainer(accumulate=3, lr=0.05), trainer(lr=0.05)
    for seed, ends in enumerate([(4, 9), (8, 16), (1, 2), (20, 21)]):
        whole.step(given := batch(seed, 24))
        for part in cut(given, *ends):
            parted.step(part)
    assert_same(parted.weights(), whole.weights(), 1e-5)


def test_the_sum_of_uneven_batches_stays_a_plain_sum():
    trained, parts = trainer(optimizer="sgd", lr=1.0), cut(batch(rows=12), 2, 5)
    for part in parts:
        trained.backward(part)
    total = {name: sum(reference("ignored", part)[1][name] for part in parts) for name in WEIGHTS}
    assert_same(trained.accumulated(), total, 1e-6)
    trained.update(mean=False)
    assert_same(trained.weights(), after_sgd(total), 1e-6)


def test_a_checkpoint_without_weights_weighs_its_batches_like_the_next(tmp_path):
    trained, parts = trainer(optimizer="sgd", lr=1.0, accumulate=3), cut(batch(rows=12), 4, 8)
    trained.step(parts[0])
    trained.step(parts[1])
    trained.save(tmp_path / "c")
    saved = checkpoints.Reader(tmp_path / "c").checkpoint
    del saved.settings["pending_weight"], saved.settings["idle"]
    checkpoints.save(saved, tmp_path / "old")
    (trained := rewriter.Trainer.load(tmp_path / "old")).step(parts[2])
    assert_same(trained.weights(), after_sgd(reference("ignored", batch(rows=12))[1]), 1e-6)


def test_an_update_without_a_label_names_that_cause():
    text = """g (float[n, 4] x, int64[n] labels) => (float loss) {
        z = MatMul(x, w) loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(z, labels) }"""
    cases = [
        (trainer(), -100),
        (trainer(class_weights=[0, 1, 1]), 0),
        (trainer(ignore_index=2), 2),
        (trainer(model(text, w=normal(4, 3)), loss_fn=None), -100),
    ]
    for trained, label in cases:
        with pytest.warns(
            RuntimeWarning, match="labels are ignored or have the weight 0, so there is nothing to learn$"
        ):
            trained.step({"x": normal(2, 4), "labels": [label, label]})
        assert (trained.steps, trained.skipped) == (0, 1)


def logged():
    with open("t.log.csv", newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize(("size", "held"), [("n", 11), (1, 11), (8, 15), (8, 3)])
@pytest.mark.parametrize("kind", ["weighted", "mse"])
def test_an_epoch_and_its_validation_are_one_large_batch_each(folder, kind, size, held):
    given, aside = rows_for(kind), rows_for(kind, held + 3, 1)
    aside = cut(aside, 3)[1] if held < 8 else aside
    onnx.save(classifier(size), "m.onnx")
    np.savez("d.npz", **given)
    np.savez("v.npz", **aside)
    flags = ["--loss-fn", "mse"] if kind == "mse" else ["--class-weights", "0.2,1,5"]
    done = train(
        *flags, "--optimizer", "sgd", "--batch-size", "8", "--accumulate", "3", "--epochs", "1", "--validation", "v.npz"
    )
    loss, gradients = reference(kind, given)
    assert_same(stored("t.onnx"), after := after_sgd(gradients, 0.05), 1e-6)
    z, labels = scores({name: torch.tensor(array) for name, array in after.items()}, aside), aside["labels"]
    (row,) = logged()
    assert float(row["loss"]) == pytest.approx(loss, rel=1e-5) and "warning" not in done.err
    assert float(row["validation_loss"]) == pytest.approx(LOSSES[kind][1](z, torch.tensor(labels)).item(), rel=1e-5)
    if kind != "mse":
        right = (z.argmax(1).numpy() == labels)[labels >= 0].mean()
        assert float(row["validation_accuracy"]) == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize("at", [1, 3, 5])
def test_a_run_resumes_among_the_rows_that_fill_no_batch(folder, monkeypatch, at):
    onnx.save(classifier(8), "m.onnx")
    np.savez("d.npz", **rows_for("weighted", 39))
    flags = ["--class-weights", "0.2,1,5", "--epochs", "2", "--decay", "linear"]
    train(*flags)
    whole, log = stored("t.onnx"), logged()
    interrupted(monkeypatch, at + 2 * (at > 3), *flags)
    assert "resumed" in train(*flags, "--resume").out
    assert_same(stored("t.onnx"), whole)
    assert logged() == log


@pytest.mark.parametrize("shape", [(3_000_001,), (3_000_000, 1), (4, 3, 500, 500)])
def test_a_mean_of_millions_keeps_seven_digits(shape):
    sizes = ", ".join(["n", *map(str, shape[1:])])
    source = model(f"g (float[{sizes}] x) => (float[{sizes}] y) {{ y = Mul(x, w) }}", w=np.float32([1]))
    step = rewriter.apply(source, loss_fn="l1", wrt="w")
    for x in (np.abs(normal(*shape)), np.full(shape, 0.1, np.float32)):
        assert run(step, x=x, labels=np.zeros_like(x))["loss"] == pytest.approx(x.mean(dtype=np.float64), rel=4e-7)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_cross_entropy_of_millions_keeps_seven_digits(smoothing):
    source = model("g (float[n, 3, h, v] x) => (float[n, 3, h, v] y) { y = Add(x, w) }", w=np.zeros((3, 1, 1), "f"))
    x, labels = normal(2, 3, 1000, 1000), np.random.default_rng(0).integers(0, 3, (2, 1000, 1000))
    step = rewriter.apply(source, loss_fn="cross_entropy", class_weights=CLASS_WEIGHTS, label_smoothing=smoothing)
    weights = torch.tensor(CLASS_WEIGHTS, dtype=torch.float64)
    wanted = F.cross_entropy(torch.tensor(x).double(), torch.tensor(labels), weights, label_smoothing=smoothing)
    assert run(step, x=x, labels=labels)["loss"] == pytest.approx(wanted.item(), rel=4e-7)
