"""Gradients through If, Scan and Loop."""

from __future__ import annotations

from typing import Any

OPERATORS: tuple[str, ...] = ()


def differentiate(*arguments: Any) -> Any:
    raise NotImplementedError
