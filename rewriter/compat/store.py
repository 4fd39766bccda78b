"""The arrays behind a CheckpointState, and how they are kept in step with a Trainer.

The old API lets a program hold a parameter's memory, and share one state among modules. A Trainer keeps its state in
the runtime. So values cross over on demand, and at every step only while the program holds a view of one.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.base.diagnostics import listed
from rewriter.compat import graphs, training_model
from rewriter.compat.checkpoint_file import Checkpoint, Group, Tensors
from rewriter.compat.errors import TrainingError, WrongValue, as_training_error
from rewriter.compat.optimizer_model import Settings
from rewriter.training.trainer import Trainer

GROUP = "group0"


class Store:
    def __init__(self, saved: Checkpoint, origin: str) -> None:
        self.saved = saved
        """Read its tensors only after `refresh`."""
        self.origin = origin
        """The checkpoint's file, which only another checkpoint may replace."""
        self.sources: list[str] = []
        """The files of the models that use this state, which nothing may replace."""
        self.gradients: Tensors = {}
        self.spoilt = False
        """Every batch since the gradients were reset was refused, so there is nothing to update with."""
        self.missing = {*saved.trainable, *saved.frozen} if saved.nominal else set()
        """The parameters of a nominal checkpoint that have no value yet."""
        self.ahead: Link | None = None
        """Its Trainer has newer values."""
        self.informed: Link | None = None
        """Its Trainer knows of every change made here."""
        self.views: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        floats = ((name, array) for name, array in self.weights.items() if array.dtype.kind == "f")
        self._masks = {name: mask for name, array in floats if (mask := np.isinf(array)).any()}
        """An infinity that a parameter was loaded with may be meant."""

    @property
    def weights(self) -> Tensors:
        return self.saved.trainable | self.saved.frozen

    @property
    def group(self) -> Group:
        return self.saved.groups[GROUP]

    def holder(self, name: str) -> Tensors:
        return self.saved.trainable if name in self.saved.trainable else self.saved.frozen

    def refresh(self) -> None:
        if self.ahead is not None:
            self.ahead.pull()
            self.ahead = None

    def require_values(self) -> None:
        if self.missing:
            raise TrainingError(
                f"the checkpoint is nominal, and {listed(sorted(self.missing))} got no value yet; "
                "call Module.copy_buffer_to_parameters(buffer, trainable_only=False) first"
            )

    def require_finite(self, names: Collection[str]) -> None:
        used = ((name, array) for name, array in self.weights.items() if name in names and array.dtype.kind == "f")
        if spoilt := [name for name, array in used if not (np.isfinite(array) | self._masks.get(name, False)).all()]:
            raise TrainingError(
                f"there is NaN or inf in {listed(spoilt)}, so nothing is exported; "
                "load an earlier checkpoint, and train with a lower learning rate"
            )

    def view(self, array: np.ndarray) -> np.ndarray:
        """`array`, for the program to read and write for as long as it likes."""
        self.refresh()
        self.informed = None
        # Whatever is sliced from an array over a buffer keeps that array alive, so its death ends all access.
        root = np.frombuffer(array.reshape(-1).view(np.uint8).data, array.dtype)
        self.views[id(root)] = root
        return root.reshape(array.shape)

    def assign(self, values: dict[str, Any]) -> None:
        """Set parameters: all of them or, on an error, none."""
        self.refresh()
        arrays = {name: as_array(value) for name, value in values.items()}
        for name, array in arrays.items():
            own = self.holder(name)[name]
            is_shaped = name not in self.missing or own.shape != (0,)
            if array.dtype != own.dtype or (is_shaped and array.shape != own.shape):
                raise WrongValue(
                    f"{name!r} is {own.dtype}{list(own.shape)}, so it cannot take {array.dtype}{list(array.shape)}"
                )
        for name, array in arrays.items():
            if self.holder(name)[name].shape == array.shape:
                self.holder(name)[name][...] = array
            else:
                self.holder(name)[name] = array.copy()
        self.missing -= arrays.keys()
        self.informed = None


def as_array(value: Any) -> np.ndarray:
    """An array from itself or from either kind of OrtValue."""
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


class Link:
    """A Trainer for one forward model, on the values of a store."""

    def __init__(self, store: Store, forward: training_model.Forward, **runtime: Any) -> None:
        self.store, self.forward, self.runtime = store, forward, runtime
        self.settings: Settings = {"optimizer": "sgd"}
        """The optimizer to build for. The old API names it only after the module exists."""
        self._trainer: Trainer | None = None
        self._built_for: Settings = {}
        self._constants: Tensors = {}
        self._moments: dict[str, tuple[str, str]] = {}
        self._changing: list[str] = []

    @contextlib.contextmanager
    def trainer(self) -> Iterator[Trainer]:
        store = self.store
        store.require_values()
        with as_training_error():
            if self._trainer is None or store.informed is not self or self.settings != self._built_for:
                self._trainer = self._informed()
            store.ahead = self
            try:
                yield self._trainer
            finally:
                store.informed = None if store.views else self
                if store.views:
                    store.refresh()

    def pull(self) -> None:
        store, trainer = self.store, self._trainer
        assert trainer is not None
        weights, newer = store.weights, trainer.weights() | trainer.statistics()
        for name in self._changing:
            weights[name][...] = newer[name]
        for name, gradient in trainer.accumulated().items():
            store.gradients[name][...] = gradient
        state = trainer.optimizer_state() if self._moments else {}
        for name, (weight, moment) in self._moments.items():
            store.group.moments[weight][moment] = state[name]

    def _informed(self) -> Trainer:
        store, trainer = self.store, self._trainer
        store.refresh()
        weights = store.weights
        is_current = all(value.tobytes() == weights[name].tobytes() for name, value in self._constants.items())
        if trainer is None or not is_current or self.settings != self._built_for:
            trainer = self._build()
        values = {name: weights[name] for name in self._changing}
        values |= {name: store.group.moments[weight][moment] for name, (weight, moment) in self._moments.items()}
        trainer.assign(values, gradients={name: store.gradients[name] for name in self.forward.trainable})
        if store.spoilt:
            trainer.discard()
        if GROUP in store.saved.groups:
            trainer.steps = store.group.step
        return trainer

    def _build(self) -> Trainer:
        weights, (model, trainable, is_old) = self.store.weights, self.forward
        group = self.store.saved.groups.get(GROUP)
        if not trainable:
            raise TrainingError("the model has no trainable parameter; name some in requires_grad, or call eval()")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # generate_artifacts gave them
            trainer = Trainer(
                ir.from_proto(graphs.with_weights(model, weights)),
                loss=model.graph.output[0].name,
                wrt=trainable,
                rules=graphs.RULES,
                seed=group.step if group else 0,  # or a resumed run would draw the first run's Dropout masks again
                **self.settings,
                **self.runtime,
            )
        if is_old and self._trainer is None:
            training_model.pass_on(trainer.report)
        updated = trainer.statistics()
        own = [name for name in graphs.names(model.graph.input) if name in weights]
        self._changing = [name for name in own if name in trainable or name in updated]
        self._constants = {name: weights[name].copy() for name in set(own).difference(self._changing)}
        moments = {f"{name}_{moment}": (name, moment) for name in trainable for moment in moments_of(self.settings)}
        self._moments = moments if self.settings["optimizer"] != "sgd" else {}
        self._built_for = self.settings
        return trainer


def moments_of(settings: Settings) -> list[str]:
    """The old SGD stored a first moment, though it never used one."""
    return ["momentum0"] if settings["optimizer"] == "sgd" else ["momentum0", "momentum1"]
