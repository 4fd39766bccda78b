"""`CheckpointState`: parameters, optimizer state and the program's own properties."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from rewriter.base import files
from rewriter.base.diagnostics import suggestion
from rewriter.compat import checkpoint_file
from rewriter.compat.errors import UnknownName, WrongType, WrongValue, as_training_error
from rewriter.compat.store import Store

Property = int | float | str


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UnknownName(f"there is no {kind} {name!r}; {suggestion(str(name), known)}".rstrip("; "))


class Parameter:
    """`data` and `grad` are views: they follow the training, and writing to them changes it."""

    def __init__(self, name: str, store: Store) -> None:
        self._name, self._store = name, store

    @property
    def name(self) -> str:
        return self._name

    @property
    def requires_grad(self) -> bool:
        return self._name in self._store.saved.trainable

    @property
    def data(self) -> np.ndarray:
        if self._name in self._store.missing:
            self._store.require_values()
        return self._store.view(self._store.holder(self._name)[self._name])

    @data.setter
    def data(self, value: np.ndarray) -> None:
        self._store.assign({self._name: value})

    @property
    def grad(self) -> np.ndarray | None:
        """None for a frozen parameter, and until a Module uses the state."""
        gradient = self._store.gradients.get(self._name)
        return None if gradient is None else self._store.view(gradient)

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, requires_grad={self.requires_grad})"


class Parameters:
    """Iterates as (name, Parameter) pairs, sorted by name."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __contains__(self, name: object) -> bool:
        return name in self._store.saved.trainable or name in self._store.saved.frozen

    def __getitem__(self, name: str) -> Parameter:
        if name not in self:
            _require("parameter", name, self._store.weights)
        return Parameter(name, self._store)

    def __setitem__(self, name: str, value: np.ndarray) -> None:
        self[name].data = value

    def __iter__(self) -> Iterator[tuple[str, Parameter]]:
        return ((name, self[name]) for name in sorted(self._store.weights))

    def __len__(self) -> int:
        return len(self._store.weights)

    def __repr__(self) -> str:
        return f"Parameters({sorted(self._store.weights)})"


class Properties:
    """Integers, floats (kept as float32) and strings. Iterates as (name, value) pairs."""

    def __init__(self, values: dict[str, Property]) -> None:
        self._values = values

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Property:
        _require("property", name, self._values)
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if not isinstance(name, str) or not isinstance(value, numbers.Real | str):
            raise WrongType(f"a property is an int, a float or a str under a str; got {value!r} under {name!r}")
        if isinstance(value, numbers.Integral) and not -(1 << 63) <= int(value) < 1 << 63:
            raise WrongValue(f"the property {name!r} does not fit in 64 bits; store it as a str")
        kept: Any = int if isinstance(value, numbers.Integral) else str if isinstance(value, str) else as_float32
        self._values[name] = kept(value)

    def __iter__(self) -> Iterator[tuple[str, Property]]:
        return iter(sorted(self._values.items()))

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Properties({dict(iter(self))})"


def as_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


class CheckpointState:
    """Make one with `load_checkpoint`."""

    def __init__(self, state: Store) -> None:
        if not isinstance(state, Store):
            raise WrongType(f"make a CheckpointState with CheckpointState.load_checkpoint(path), not from {state!r}")
        self._store = state

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: str | os.PathLike[str]) -> CheckpointState:
        return cls(Store(checkpoint_file.read(checkpoint_uri), os.path.abspath(checkpoint_uri)))

    @classmethod
    def save_checkpoint(
        cls, state: CheckpointState, checkpoint_uri: str | os.PathLike[str], include_optimizer_state: bool = False
    ) -> None:
        """A failure or a kill leaves the former file whole. onnxruntime-training can read the new one."""
        store = store_of(state)
        with as_training_error():
            files.check_writable(checkpoint_uri, store.sources)
        store.refresh()
        saved = store.saved
        nominal = saved.nominal and store.missing == store.weights.keys()
        if not nominal:
            store.require_values()
        snapshot = dataclasses.replace(
            saved,
            trainable=dict(sorted(saved.trainable.items())),
            frozen=dict(sorted(saved.frozen.items())),
            nominal=nominal,
            groups=saved.groups if include_optimizer_state and not nominal else {},
        )
        checkpoint_file.write(snapshot, checkpoint_uri)

    @property
    def parameters(self) -> Parameters:
        return Parameters(self._store)

    @property
    def properties(self) -> Properties:
        return Properties(self._store.saved.properties)


def store_of(state: CheckpointState) -> Store:
    if not isinstance(state, CheckpointState):
        raise WrongType(f"expected what CheckpointState.load_checkpoint returns, not {state!r}")
    return state._store
