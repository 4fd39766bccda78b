"""Errors that old programs catch by their built-in class, and new ones as `RewriterError`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rewriter.base.diagnostics import RewriterError


class TrainingError(RewriterError, RuntimeError):
    code = "compat"


class WrongType(RewriterError, TypeError):
    code = "option"


class WrongValue(TrainingError, ValueError):
    pass


class UnknownName(TrainingError, KeyError):
    __str__ = Exception.__str__  # KeyError's own shows the message in quotes


class NothingToTrain(TrainingError, IndexError):
    pass


@contextlib.contextmanager
def as_training_error() -> Iterator[None]:
    """What goes wrong in the layers below was a RuntimeError in onnxruntime-training."""
    try:
        yield
    except RewriterError as error:
        if isinstance(error, TrainingError | WrongType):
            raise
        raise TrainingError(str(error), code=error.code, rules=error.rules) from None
