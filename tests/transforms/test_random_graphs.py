"""Random graphs with random --wrt and --stop, against PyTorch. REWRITER_SEEDS=START:END runs other seeds."""

import os
import random

import numpy as np
import onnxruntime
import pytest
import torch
from random_graphs import INVALID, random_model
from support import run
from torch_interpreter import Interpreter
from torch_reference import assert_close, gradients, real, with_slope

import rewriter

SEEDS = range(*map(int, os.environ.get("REWRITER_SEEDS", "0:40").split(":")))


def reference(model, feed, wrt, stop):
    """The loss, and for each of `wrt` a zero that was added to it, whose gradient is the tensor's."""
    nudges = {}

    def mark(name, tensor):
        if name in wrt:
            nudges[name] = torch.zeros_like(tensor, requires_grad=True)
            tensor = tensor + nudges[name]
        return tensor.detach() if name in stop else tensor

    (loss,) = Interpreter(mark).graph(model.graph, [torch.tensor(x) for x in feed.values()], {})
    return loss, [nudges[name] for name in wrt]


def fits(model, feed):
    """Whether the forward model has these sizes, and the same loss on both runtimes: rounding can flip a branch."""
    try:
        expected, _ = reference(model, feed, [], [])
        found = run(model, feed)["loss"]
    except (*INVALID, onnxruntime.capi.onnxruntime_pybind11_state.Fail):
        return False
    return bool(np.isclose(found, expected.item(), rtol=1e-10, atol=1e-12))


def drawn(seed):
    for attempt in range(10):
        model, feeds, tensors = random_model(seed * 10 + attempt)
        if feeds := [feed for feed in feeds if fits(model, feed)]:
            return model, feeds, tensors
    raise AssertionError("no valid graph was drawn")


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_and_tangents(seed):
    model, feeds, tensors = drawn(seed)
    rng = random.Random(seed)
    wrt = sorted({rng.choice(list(feeds[0])), *rng.sample(tensors, rng.randint(1, 4))})
    stop = rng.sample(tensors, rng.choice([0, 1, 2]))
    backward, forward = (rewriter.apply(model, wrt=wrt, stop=stop, jvp=jvp) for jvp in (False, True))
    for feed in feeds:
        loss, nudges = reference(model, feed, wrt, stop)
        found, expected = run(backward, feed), gradients(loss, nudges)
        assert_close(found["loss"], loss, "loss")
        for name, gradient in zip(wrt, expected):
            assert_close(found[f"{name}_grad"], gradient, f"gradient of {name}")
        tangents = {f"{name}_tangent": real(*x.shape, seed=i) for i, (name, x) in enumerate(zip(wrt, nudges))}
        slope = sum((g * torch.tensor(v)).sum() for g, v in zip(expected, tangents.values()))
        assert_close(run(forward, feed | tangents)["loss_tangent"], slope, "JVP")


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_second_derivatives(seed):
    model, (feed, *_), _ = drawn(seed)
    wrt = list(feed)
    loss, nudges = reference(model, feed, wrt, [])
    directions = {name: real(*feed[name].shape, seed=i) for i, name in enumerate(wrt)}
    slope = sum((g * torch.tensor(v)).sum() for g, v in zip(gradients(loss, nudges), directions.values()))
    second = with_slope(rewriter.apply(model, wrt=wrt), directions)
    found, expected = run(rewriter.apply(second, loss="slope", wrt=wrt), feed), gradients(slope, nudges)
    for name, gradient in zip(wrt, expected):
        assert_close(found[f"{name}_grad2"], gradient, f"second derivative in {name}")
