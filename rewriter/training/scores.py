"""Whether the model gives what the added loss takes it to give: logits, or probabilities."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rewriter.lang import bundle
from rewriter.pipeline import interface, objective
from rewriter.pipeline.job import Job

_SUM_TOLERANCE = 0.02  # probabilities of 8 bits sum to 1 only roughly
_FEWEST = 16
"""Fewer logits may all lie between 0 and 1 by chance."""


@dataclass(frozen=True)
class Assumption:
    """What the loss takes a tensor for, where the graph does not show it."""

    name: str
    kind: str
    """"class logits", "logits" or "probabilities"."""
    axis: int | None

    def are_class_probabilities(self, values: np.ndarray) -> bool:
        if self.kind != "class logits" or not values.size or not values.min() >= 0:
            return False
        return bool(np.abs(values.sum(self.axis, dtype=np.float64) - 1).max() <= _SUM_TOLERANCE)

    def objection(self, values: np.ndarray) -> str | None:
        """Why the assumption seems wrong for this batch, and what to do."""
        if self.are_class_probabilities(values):
            return (
                f"{self.name} holds probabilities, but cross_entropy takes them for logits and applies a second "
                "softmax; give --scores probabilities"
            )
        if not values.size or not np.isfinite(values).all():
            return None
        low, high = float(values.min()), float(values.max())
        span = f"{self.name} runs from {low:.3g} to {high:.3g} in the first batch"
        if self.kind == "probabilities" and (low < -_SUM_TOLERANCE or high > 1 + _SUM_TOLERANCE):
            return f"{span}, but bce needs probabilities; for logits use bce_with_logits"
        if self.kind == "logits" and values.size >= _FEWEST and 0 <= low < 0.5 < high <= 1:
            return f"{span}, like probabilities; if it holds those, use bce, since bce_with_logits adds a sigmoid"
        return None


def watch(job: Job) -> Assumption | None:
    """Call this once the loss is added. The tensor of the assumption becomes an output."""
    options, program = job.options, job.program
    fired = [firing.rule.name for firing in job.engine.trace if firing.rule and firing.rule.trusted]
    if not options.loss_fn or options.loss_fn not in fired:
        return None
    value, given = program.current(objective.predictions(job)[0]), options.attributes["Loss"]
    arguments = options.loss_fn, value, given.get("scores"), given.get("class_axis")
    if (found := bundle.call(job.engine.op, objective.LOSSES, "assumption", *arguments)) is None:
        return None
    if not value.is_graph_output():
        interface.add_output(job, value)
    return Assumption(value.name or "", *found)
