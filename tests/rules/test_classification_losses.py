"""SoftmaxCrossEntropyLoss and NegativeLogLikelihoodLoss."""

import numpy as np
import pytest
import torch
from support import model, normal, run
from torch.nn import functional
from torch_reference import agree, ints, with_sizes

import rewriter

LOSSES = {"SoftmaxCrossEntropyLoss": functional.cross_entropy, "NegativeLogLikelihoodLoss": functional.nll_loss}
WEIGHTS = np.float32([0.5, 2, 1.25])


@pytest.mark.parametrize("operator", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("labels", "ignored", "weighted", "sizes"),
    [
        ([0, 2, 2, 1], None, True, "unranked"),
        ([[0, -100], [2, 1]], -100, True, "symbolic"),
        ([[0, 1], [2, 1]], 1, False, "static"),
    ],
)
def test_loss(operator, reduction, labels, ignored, weighted, sizes):
    def formula(x, labels):
        weights = torch.tensor(WEIGHTS).double() if weighted else None
        return LOSSES[operator](
            x, labels, weights, ignore_index=-1 if ignored is None else ignored, reduction=reduction
        )

    labels = ints(labels)
    settings = f'reduction = "{reduction}"' + ("" if ignored is None else f", ignore_index = {ignored}")
    nodes = f"y = {operator} <{settings}> (x, labels{', w' * weighted})"
    feed = {"x": normal(len(labels), 3, *labels.shape[1:]), "labels": labels}
    agree(nodes, formula, feed, {"w": WEIGHTS} if weighted else {}, sizes=sizes)


@with_sizes("use", ["Identity (log_p)", "Mul (log_p, mean)"])
def test_log_probabilities_carry_a_gradient(use, sizes):
    def formula(x, labels):
        return x.log_softmax(1) * (functional.cross_entropy(x, labels.long()) if "mean" in use else 1)

    feed = {"x": normal(2, 3), "labels": np.int32([2, 0])}
    agree(f"mean, log_p = SoftmaxCrossEntropyLoss (x, labels)  y = {use}", formula, feed, sizes=sizes)


def cross_entropy(inputs="x, labels", **weights):
    nodes = f"loss = SoftmaxCrossEntropyLoss <ignore_index = -100> ({inputs})"
    return model(f"g (float[n, 3] x, int64[n] labels) => (float loss) {{ {nodes} }}", **weights)


def test_class_weights_are_not_trained():
    assert set(run(rewriter.apply(cross_entropy("x, labels, w", w=WEIGHTS)), x=normal(1, 3), labels=[0])) == {
        "loss",
        "x_grad",
    }


def test_masked_and_saturated_logits():
    x = np.float32([[0, -np.inf, 0], [-np.inf] * 3, [1e4, -1e4, 0]])
    found = run(rewriter.apply(cross_entropy()), x=x, labels=[0, -100, 1])
    np.testing.assert_allclose(found["x_grad"], [[-0.25, 0, 0.25], [0, 0, 0], [0.5, -0.5, 0]], atol=1e-7)


def test_a_batch_that_is_wholly_ignored_has_gradient_zero():
    found = run(rewriter.apply(cross_entropy()), x=normal(2, 3), labels=[-100, -100])
    np.testing.assert_array_equal(found["x_grad"], np.zeros((2, 3)))
