"""The options of `apply`, checked against each other."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from rewriter.diagnostics import RewriterError, suggestion

_LISTS = ("prediction", "wrt", "freeze", "stop", "rules")


@dataclass(frozen=True)
class Options:
    loss: str | None = None
    loss_fn: str | None = None
    prediction: tuple[str, ...] = ()
    wrt: tuple[str, ...] = ()
    freeze: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    mode: str | None = None
    no_grad: bool = False
    jvp: bool = False

    def __post_init__(self) -> None:
        if self.mode not in (None, "train", "eval"):
            raise RewriterError(f"--mode is train or eval, not {self.mode!r}")
        if self.prediction and not self.loss_fn:
            raise RewriterError("--prediction picks the input of --loss-fn; give --loss-fn too, or use --loss")
        clashes = {"loss": ("loss_fn",), "no_grad": ("loss", "wrt", "freeze", "stop", "jvp")}
        for first, others in clashes.items():
            for second in others:
                if getattr(self, first) and getattr(self, second):
                    raise RewriterError(f"{flag(first)} and {flag(second)} do not go together; leave one out")

    @classmethod
    def of(cls, **keywords: Any) -> Options:
        """From keywords as users write them: None for "not given", and one name in place of a list."""
        known = [field.name for field in dataclasses.fields(cls)]
        given = {key: value for key, value in keywords.items() if value is not None}
        for key, value in given.items():
            if key not in known:
                raise RewriterError(f"unknown option {key!r}; {suggestion(key, known)}".rstrip("; "))
            if key in _LISTS:
                try:
                    given[key] = tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
                except TypeError:
                    raise RewriterError(f"{key} takes a string or a list of strings, not {value!r}") from None
        return cls(**given)


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
