"""`Trainer`: accumulation, schedules, modes, seeds, and what it does with a bad batch."""

import numpy as np
import pytest
import torch
from support import model, normal, run
from training_support import (
    WEIGHTS,
    assert_same,
    batch,
    classifier,
    dropout_classifier,
    normalised_classifier,
    torch_loss,
    torch_weights,
    trainer,
    whole_state,
)

import rewriter


def test_gradients_and_evaluate_change_nothing():
    weights, trained = torch_weights(), trainer()
    (loss := torch_loss(weights, batch())).backward()
    before = whole_state(trained)
    assert_same(trained.gradients(batch()), {name: w.grad for name, w in weights.items()}, 1e-6)
    assert trained.evaluate(batch()) == pytest.approx(loss.item(), abs=1e-6)
    assert_same(trained.predict({"x": batch()["x"]}), run(classifier(), x=batch()["x"]), 1e-6)
    trained.update()
    assert_same(whole_state(trained), before)


def test_accumulation_equals_a_larger_batch():
    parts, whole = trainer(accumulate=3, lr=0.1, clip_norm=0.5), trainer(lr=0.1, clip_norm=0.5)
    for step in range(4):
        given = batch(step, 12)
        whole.step(given)
        for rows in np.split(np.arange(12), 3):
            assert parts.steps == step
            parts.gradients(batch(99))
            parts.step({name: array[rows] for name, array in given.items()})
    assert_same(parts.weights(), whole.weights(), 1e-5)


def test_the_two_halves_of_a_step():
    trained = trainer(optimizer="sgd", lr=0.5)
    total = {name: g + trained.gradients(batch(1, 3))[name] for name, g in trained.gradients(batch(0)).items()}
    assert set(trained.backward(batch(0))) == {"y", "loss"} and trained.backward(batch(1, 3))["y"].shape == (3, 3)
    trained.update(mean=False, keep=True)
    assert_same(trained.weights(), {name: WEIGHTS[name] - 0.5 * g for name, g in total.items()}, 1e-6)
    assert_same(trained.accumulated(), total, 1e-7)
    trained.discard()
    assert not trained.accumulated()["w1"].any()
    trained.assign(WEIGHTS, gradients={"b2": np.ones(3)})
    trained.update()
    assert_same(trained.weights(), WEIGHTS | {"b2": WEIGHTS["b2"] - 0.5})


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        (None, [0, 0.5, 1, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 2 / 3, 1 / 3, 0, 0]),
        ("cosine", [0, 0.5, 1, 0.75, 0.25, 0, 0]),
    ],
)
def test_warm_up_and_decay(decay, rates):
    source = model("g () => (float loss) { loss = ReduceSum<keepdims=0>(w) }", w=np.float32([0]))
    trained = rewriter.Trainer(source, optimizer="sgd", lr=2, warmup=2, decay=decay, total_steps=5)
    losses = [trained.step({}) for _ in range(8)]
    np.testing.assert_allclose(-np.diff(losses) / 2, rates, atol=1e-6)


def test_running_statistics_follow_the_mode():
    fixed, trained = trainer(normalised_classifier()), trainer(normalised_classifier(), mode="train", lr=0)
    a = torch.tensor(batch()["x"] @ WEIGHTS["w1"] + WEIGHTS["b1"])
    assert fixed.statistics() == {} and trained.evaluate(batch()) == pytest.approx(fixed.step(batch()))
    before = trained.evaluate(batch())
    assert trained.step(batch()) != pytest.approx(before) != trained.evaluate(batch())
    assert_same(trained.statistics(), {"mean": 0.1 * a.mean(0), "var": 0.9 + 0.1 * a.var(0, correction=0)}, 1e-6)


def test_dropout_follows_the_seed():
    def losses(seed):
        trained = trainer(dropout_classifier(), mode="train", seed=seed, lr=0)
        assert trained.evaluate(batch()) == trained.evaluate(batch())
        return [trained.step(batch()) for _ in range(3)]

    assert losses(1) == losses(1) != losses(2) and len(set(losses(1))) == 3


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_a_batch_that_is_not_finite_changes_nothing(accumulate, poison):
    clean, hit = (trainer(normalised_classifier(), mode="train", accumulate=accumulate) for _ in range(2))
    bad = batch() | {"x": np.where(np.eye(8, 4), poison, batch()["x"])}
    for step in range(4):
        with pytest.warns(RuntimeWarning, match="was skipped and changed nothing"):
            hit.step(bad)
        assert clean.step(batch(step)) == hit.step(batch(step))
    assert hit.skipped == 4
    assert_same(whole_state(hit), whole_state(clean))


def test_a_finite_loss_with_an_infinite_gradient_is_skipped():
    source = model("g (float[2] x) => (float[2] loss) { p = Add(w, x) loss = Sqrt(p) }", w=np.float32([1, 2]))
    trained = rewriter.Trainer(source)
    with pytest.warns(RuntimeWarning, match="the gradient of w is not finite"):
        assert trained.step({"x": [-1.0, 2.0]}) == 2
    assert trained.weights()["w"].tolist() == [1, 2] and trained.steps == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None, "label": batch()["labels"]}, r"lacks the input 'labels'.*'label'.*did you mean 'labels'"),
        ({"w1": WEIGHTS["w1"]}, "has 'w1', which is no input; the inputs are x, labels"),
        ({"x": normal(8, 5)}, r"'x' must have the shape \['n', 4\], but it has \[8, 5\]"),
        ({"labels": np.int64([0])}, r"'labels' .* has \[1\], while 'n' is 8 in the input 'x'"),
        ({"labels": np.zeros((8, 1), int)}, r"'labels' must have the shape \['n'\], but it has \[8, 1\]"),
        ({"labels": np.zeros(8, np.float32)}, r"'labels' must be int64\[n\], but it is float32\[8\]"),
        ({"x": np.zeros((8, 4), np.uint8)}, r"'x' must be float32\[n, 4\], but it is uint8\[8, 4\]"),
        ({"x": np.full((8, 4), "a")}, "'x' must be float32"),
        ({"x": [[1.0], [1.0, 2.0]]}, "'x' must be an array"),
        ({"labels": np.arange(8)}, r"'labels' must hold classes from 0 to 2 .* it has 3 at \[3\]"),
        ({"labels": -np.ones(8, int)}, "it has -1 at"),
    ],
)
def test_a_wrong_batch_is_refused_by_name(change, message):
    trained = trainer()
    with pytest.raises(rewriter.RewriterError, match=message):
        trained.step({name: array for name, array in (batch() | change).items() if array is not None})
    assert trained.step(batch() | {"x": batch()["x"].astype(np.float64)}) == trainer().step(batch())


def test_the_ranges_of_ids_and_of_labels_are_found_in_the_graph():
    source = model(
        """g (int64[n, 2] ids, int64[n, 2] next) => (float loss) {
            scores = Gather(table, ids) flat = Reshape(scores, rows) wanted = Reshape(next, line)
            loss = SoftmaxCrossEntropyLoss<ignore_index=9>(flat, wanted) }""",
        table=normal(5, 3),
        rows=np.int64([-1, 3]),
        line=np.int64([-1]),
    )
    trained = rewriter.Trainer(source)
    assert np.isfinite(trained.step({"ids": [[4, -1]], "next": [[9, 2]]}))
    with pytest.raises(rewriter.RewriterError, match="'ids' must hold indices from -5 to 4, but it has 5"):
        trained.step({"ids": [[5, 0]], "next": [[0, 0]]})
    with pytest.raises(rewriter.RewriterError, match=r"'next' must hold classes from 0 to 2 \(or 9"):
        trained.evaluate({"ids": [[0, 0]], "next": [[0, 3]]})
    with pytest.raises(rewriter.RewriterError, match="must hold probabilities from 0 to 1, but it has 2"):
        trainer(loss_fn="bce_with_logits").step({"x": normal(1, 4), "labels": [[0, 1, 2]]})


def test_a_weight_that_no_gradient_reaches_stays():
    trained = trainer(wrt=["w1", "w2"], stop="h", optimizer="sgd", lr=1)
    trained.step(batch())
    assert (trained.weights()["w1"] == WEIGHTS["w1"]).all() and (trained.weights()["w2"] != WEIGHTS["w2"]).all()


def test_assign_is_all_or_nothing():
    trained = trainer()
    with pytest.raises(rewriter.RewriterError, match=r"'b2' must have the shape \[3\]"):
        trained.assign({"b1": np.zeros(6), "b2": np.zeros(4)})
    trained.steps = 5
    assert_same(trained.weights(), WEIGHTS)
    assert trained.optimizer_state()["step"] == 5


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"loss_fn": None}, "no loss to train on; add one with --loss-fn"),
        ({"wrt": "x"}, "only stored weights can be trained"),
        ({"provider": "abacus"}, "no provider 'abacus'; it has .*CPUExecutionProvider"),
        ({"decay": "cosine"}, "needs total_steps"),
        ({"accumulate": 0}, "accumulate takes an integer of 1 or more"),
        ({"learning_rate": 1}, "unknown option 'learning_rate'"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(rewriter.RewriterError, match=message):
        trainer(**keywords)


def test_a_provider_by_its_short_name():
    assert trainer(provider="cpu").step(batch()) == trainer(provider=[("CPUExecutionProvider", {})]).step(batch())
