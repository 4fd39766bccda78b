"""The options of `apply`, checked against each other."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rewriter.base.diagnostics import OptionError, Source, suggestion

LOSS_SETTINGS = ("class_weights", "ignore_index", "label_smoothing", "pos_weight", "class_axis")
OPTIMIZER_SETTINGS = ("betas", "epsilon", "momentum", "weight_decay")
"""Those that are given become attributes of the `Loss` and `Optimizer` markers. The rules hold the defaults."""

USUAL_NAMES = {"learning_rate": "lr", "eps": "epsilon"}
"""What other libraries call some options, for hints."""

_TEXTS = ("loss", "loss_fn", "optimizer", "mode")
_LISTS = ("prediction", "wrt", "freeze", "stop", "rules", "lora")
_NUMBER_LISTS = ("betas", "class_weights", "pos_weight")
_NUMBERS: dict[str, tuple[type, Callable[[float], bool], str]] = {
    "lr": (float, lambda x: x >= 0, "a number of 0 or more"),
    "betas": (float, lambda x: 0 <= x < 1, "two numbers from 0 to below 1"),
    "epsilon": (float, lambda x: x >= 0, "a number of 0 or more"),
    "momentum": (float, lambda x: x >= 0, "a number of 0 or more"),
    "weight_decay": (float, lambda x: x >= 0, "a number of 0 or more"),
    "clip_norm": (float, lambda x: x > 0, "a number above 0"),
    "class_weights": (float, lambda x: x >= 0, "numbers of 0 or more"),
    "pos_weight": (float, lambda x: x >= 0, "numbers of 0 or more"),
    "label_smoothing": (float, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "ignore_index": (int, lambda x: abs(x) < 2**63, "an integer"),
    "class_axis": (int, lambda x: abs(x) < 64, "an axis"),
    "rank": (int, lambda x: 0 < x <= 65536, "an integer from 1 to 65536"),
    "seed": (int, lambda x: 0 <= x < 2**63, "an integer of 0 or more"),
}
_NEEDS = {
    **dict.fromkeys(LOSS_SETTINGS, "loss_fn"),
    **dict.fromkeys((*OPTIMIZER_SETTINGS, "lr", "clip_norm"), "optimizer"),
    "rank": "lora",
}
_CLASHES = {
    "loss": ("loss_fn",),
    "no_grad": ("loss", "wrt", "freeze", "stop", "jvp", "optimizer", "recompute"),
    "jvp": ("optimizer", "recompute"),
}


@dataclass(frozen=True)
class Options:
    loss: str | None = None
    loss_fn: str | None = None
    prediction: tuple[str, ...] = ()
    wrt: tuple[str, ...] = ()
    freeze: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    rules: tuple[Any, ...] = ()
    """Paths, or the `Source`s that were read from them."""
    mode: str | None = None
    no_grad: bool = False
    jvp: bool = False
    recompute: bool = False
    class_weights: tuple[float, ...] | None = None
    ignore_index: int | None = None
    label_smoothing: float | None = None
    pos_weight: tuple[float, ...] | None = None
    class_axis: int | None = None
    optimizer: str | None = None
    lr: float | None = None
    betas: tuple[float, ...] | None = None
    epsilon: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    state: str | None = None
    lora: tuple[str, ...] = ()
    rank: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, "train", "eval"):
            raise OptionError(f"--mode is train or eval, not {self.mode!r}")
        if self.prediction and not self.loss_fn:
            raise OptionError("--prediction picks the input of --loss-fn; give --loss-fn too, or use --loss")
        if self.betas is not None and len(self.betas) != 2:
            raise OptionError(f"--betas takes two numbers, such as 0.9,0.999, not {len(self.betas)}")
        for setting, owner in _NEEDS.items():
            if getattr(self, setting) is not None and not getattr(self, owner):
                raise OptionError(f"{flag(setting)} is a setting of {flag(owner)}; give that too")
        for first, others in _CLASHES.items():
            for second in others:
                if getattr(self, first) and getattr(self, second):
                    raise OptionError(f"{flag(first)} and {flag(second)} do not go together; leave one out")

    @classmethod
    def of(cls, **keywords: Any) -> Options:
        """From keywords as users write them: None for "not given", and one name in place of a list."""
        known = [field.name for field in dataclasses.fields(cls)]
        for key in keywords:
            if key not in known:
                raise OptionError(
                    f"unknown option {key!r}; {suggestion(USUAL_NAMES.get(key, key), known)}".rstrip("; ")
                )
        return cls(**{key: normalised(key, value) for key, value in keywords.items() if value is not None})

    @property
    def asks_for_gradient(self) -> bool:
        """Without such an option, a model that describes its own training is only lowered to standard operators."""
        return bool(self.loss or self.loss_fn or self.wrt or self.jvp or self.optimizer or self.lora)

    def without_step(self) -> Options:
        """The same gradients, as outputs."""
        settings: dict[str, Any] = {key: None for key, owner in _NEEDS.items() if owner == "optimizer"}
        return dataclasses.replace(self, optimizer=None, state=None, **settings)

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of `names` that are set, as rules see them."""
        values = ((name, getattr(self, name)) for name in names)
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values if v is not None}


def normalised(key: str, value: Any) -> Any:
    """One option's value, in the form that `Options` holds."""
    if key in _NUMBER_LISTS:
        items = value.replace(",", " ").split() if isinstance(value, str) else value
        items = items.tolist() if hasattr(items, "tolist") else items
        return tuple(_number(key, item) for item in (items if isinstance(items, list | tuple) and items else [items]))
    if key in _NUMBERS:
        return _number(key, value)
    try:
        if key in _LISTS:
            items = [value] if isinstance(value, str | os.PathLike | Source) else value
            return tuple(item if isinstance(item, Source) else os.fspath(item) for item in items)
        return os.fspath(value) if key in (*_TEXTS, "state") else value
    except TypeError:
        raise OptionError(f"{key} takes a string{' or a list of strings' * (key in _LISTS)}, not {value!r}") from None


def _number(key: str, value: Any) -> Any:
    kind, allowed, expected = _NUMBERS[key]
    try:
        number = kind(value)
        exact = kind is float or isinstance(value, str | numbers.Integral)
        if exact and not isinstance(value, bool) and math.isfinite(number) and allowed(number):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise OptionError(f"{flag(key)} takes {expected}, not {value!r}")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
