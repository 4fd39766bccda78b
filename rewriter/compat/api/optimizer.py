"""`Optimizer`, and the scheduler of its learning rate."""

from __future__ import annotations

import math
import os

import numpy as np

from rewriter.base.diagnostics import listed
from rewriter.compat import graphs, optimizer_model
from rewriter.compat.api.checkpoint_state import as_float32
from rewriter.compat.api.module import Module
from rewriter.compat.checkpoint_file import Group
from rewriter.compat.errors import TrainingError, WrongType, WrongValue, as_training_error
from rewriter.compat.store import GROUP, moments_of
from rewriter.training.schedule import Schedule


class Optimizer:
    """Updates a module's parameters. It goes on from the optimizer state in the checkpoint, if there is one."""

    def __init__(self, optimizer_uri: str | os.PathLike[str], module: Module) -> None:
        if not isinstance(module, Module):
            raise WrongType(f"an Optimizer takes a path and a Module, not {module!r}")
        self._link, self._settings = module._link, optimizer_model.settings_in(optimizer_uri)
        store, moments = self._link.store, moments_of(self._settings)
        store.sources += graphs.files_of(optimizer_uri)
        store.refresh()
        group = store.saved.groups.get(GROUP) or Group()
        trainable = sorted(self._link.forward.trainable)
        lacking = [name for name in trainable if not group.moments.get(name, {}).keys() >= set(moments)]
        if lacking and group.step and len(moments) > 1:
            raise TrainingError(
                f"the checkpoint's optimizer state has no AdamW moments for {listed(lacking)}, so it is another "
                "optimizer's; to start afresh, save the checkpoint without include_optimizer_state"
            )
        for name in lacking:
            group.moments[name] = {moment: np.zeros_like(store.saved.trainable[name]) for moment in moments}
        store.saved.groups[GROUP], store.informed = group, None
        self._group, self._rate = group, as_float32(group.learning_rate)
        self._link.settings = self._settings

    def step(self) -> None:
        """Update with the sum of the gradients since the last `lazy_reset_grad`."""
        self._link.settings = self._settings
        with self._link.trainer() as trainer:
            trainer.lr = self._rate
            trainer.update(mean=False, keep=True)
            self._group.step = trainer.steps

    def set_learning_rate(self, learning_rate: float) -> None:
        """The rate is saved with the optimizer state."""
        if not 0 <= as_float32(learning_rate) < math.inf:
            raise WrongValue(f"a learning rate is a finite number, 0 or above; got {learning_rate}")
        self._rate = self._group.learning_rate = as_float32(learning_rate)

    def get_learning_rate(self) -> float:
        return self._rate


class LinearLRScheduler:
    """The rate rises from 0 to `initial_lr` during the warm-up, then falls to 0 at `total_step_count`."""

    def __init__(self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float) -> None:
        if not 0 <= warmup_step_count <= total_step_count:
            raise WrongValue(
                f"warmup_step_count ({warmup_step_count}) must lie between 0 and total_step_count "
                f"({total_step_count}); if they were exchanged to suit onnxruntime-training, exchange them back"
            )
        optimizer.set_learning_rate(initial_lr)
        self._optimizer, self._peak = optimizer, optimizer.get_learning_rate()
        with as_training_error():
            self._schedule = Schedule(int(warmup_step_count), "linear", int(total_step_count))
        self.step()

    def step(self) -> None:
        """Set the rate for the number of updates that the optimizer has made."""
        self._optimizer._rate = as_float32(self._peak * self._schedule.factor(self._optimizer._group.step))
