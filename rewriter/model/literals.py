"""Tells a number of a formula from a weight, where both are stored as a tensor of one element."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.base.diagnostics import Fault
from rewriter.engine import selection
from rewriter.engine.state import Engine
from rewriter.ir.inference import stored_tensor
from rewriter.model import provenance, roles

LITERAL = "Literal"
_LAYERS = {"weight", "bias", "scale", "slope", "table"}
_SINGULAR = {"root", "divisor", "logarithm"}
_EPSILON, _NO_WEIGHT = 1e-3, 1e-6
"""A round addend up to the first is an epsilon, and so is any up to the second."""


def is_literal(engine: Engine, value: ir.Value) -> bool:
    """One reader can prove it, since exporters store equal numbers once."""
    if is_in_layer(engine, value):
        return False
    number, uses = _Number(stored_tensor(value)), list(roles.edges(engine, value))
    return (
        provenance.is_made_up(value, number.is_round)
        or _is_exponent(engine, number, uses)
        or any(_is_epsilon(engine, number, *use) or _is_usual(engine, number, *use) for use in uses)
    )


def is_in_layer(engine: Engine, value: ir.Value) -> bool:
    """Whether a layer takes it as its own, or it is added to the product with a stored matrix."""
    return any(
        role in _LAYERS or (role == "addend" and any(_is_product(engine, x) for x in node.inputs if x))
        for node, role in roles.of(engine, value)
    )


def _is_product(engine: Engine, value: ir.Value) -> bool:
    node = roles.origin(engine, value).producer()
    return node is not None and any(
        x is not None and roles.at(engine, node, edge) == "weight" and _is_stored(engine, x)
        for edge, x in enumerate(node.inputs)
    )


def _is_stored(engine: Engine, value: ir.Value) -> bool:
    return stored_tensor(roles.origin(engine, value)) is not None


class _Number:
    """It compares in the precision in which it is stored."""

    def __init__(self, tensor: Any) -> None:
        self._type, self.value = tensor.dtype.numpy(), float(tensor.numpy().reshape(()))

    def equals(self, other: float, tolerance: float = 2e-7) -> bool:
        with np.errstate(over="ignore"):
            return math.isclose(self.value, float(np.array(other).astype(self._type)), rel_tol=tolerance)

    @property
    def is_round(self) -> bool:
        """Whether someone may have typed it, or its reciprocal."""
        return self.equals(float(f"{self.value:.3g}")) or self.equals(1 / float(f"{1 / self.value:.3g}"))


def _next_roles(engine: Engine, node: ir.Node) -> list[tuple[ir.Node, int, str | None]]:
    return list(roles.edges(engine, node.outputs[0]))


def _is_exponent(engine: Engine, number: _Number, uses: list[tuple[ir.Node, int, str | None]]) -> bool:
    """A power that another one undoes, as in generalised mean pooling, is there to be learnt."""
    inverses = [node for node, _, role in uses if role in ("divisor", "root") and _is_of_stored(engine, node)]
    later = [use for node in inverses for use in _next_roles(engine, node)]
    later += [use for node, _, role in later if role == "factor" for use in _next_roles(engine, node)]
    is_undone = any(role == "exponent" for _, _, role in later)
    return number.is_round and not is_undone and any(role == "exponent" for _, _, role in uses)


def _is_of_stored(engine: Engine, node: ir.Node) -> bool:
    return all(x is None or _is_stored(engine, x) for x in node.inputs)


def _is_epsilon(engine: Engine, number: _Number, node: ir.Node, _edge: int, role: str | None) -> bool:
    if role not in ("addend", "floor") or not number.value > 0:
        return False
    if number.value <= _NO_WEIGHT or (number.is_round and (number.value < _EPSILON or number.equals(_EPSILON))):
        return True
    after = {role for _, _, role in _next_roles(engine, node)}
    return number.is_round and not _is_of_stored(engine, node) and not after.isdisjoint(_SINGULAR)


def _is_usual(engine: Engine, number: _Number, node: ir.Node, edge: int, role: str | None) -> bool:
    """The factors of a product come in any order, so the next one is asked too."""
    later = [(n, e) for n, e, then in _next_roles(engine, node) if then == role] if role == "factor" else []
    return any(number.equals(usual, 1e-5) for use in [(node, edge), *later] for usual in _usual(engine, *use))


def _usual(engine: Engine, node: ir.Node, edge: int) -> list[float]:
    rule, answer = selection.ask(engine, LITERAL, node, edge) or (None, [])
    if rule is not None and not (isinstance(answer, list) and all(isinstance(x, int | float) for x in answer)):
        raise selection.located(Fault("a Literal rule gives a list of numbers"), rule, node)
    return list(answer)
