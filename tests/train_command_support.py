"""Runs `rewriter train` in the `folder` fixture."""

import signal

from support import command

from rewriter.training.learner import Learner

FLAGS = ["--loss-fn", "cross_entropy", "--lr", "0.05", "--batch-size", "16", "--threads", "1"]


def train(*flags, output="t.onnx"):
    return command("train", "m.onnx", "--data", "d.npz", "-o", output, *FLAGS, *flags)


def during(monkeypatch, at, action, *flags):
    """A run that calls `action` just before the batch that follows `at` others."""

    def step(self, given):
        if self.batches == at:
            action()
        return original(self, given)

    original = Learner.step
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", step)
        return train(*flags)


def interrupted(monkeypatch, at, *flags):
    return during(monkeypatch, at, lambda: signal.raise_signal(signal.SIGINT), *flags)
