"""The builtins with which an `example` makes its inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.base.diagnostics import Fault
from rewriter.ir import literals, sizes
from rewriter.lang.context import Context
from rewriter.lang.values import integer, sequence

LARGEST_SAMPLE = 100_000
KIND = "rewriter.sample"
"""The key in a sample's `meta` that says how the checker is to store it."""
RENAMED = "rewriter.renamed"


@dataclass(frozen=True)
class Sample:
    """An input of an example. Without a `dtype` it is a float of the checker's choice."""

    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator], np.ndarray]
    dtype: ir.DataType | None = None
    fixed_shape: bool = False
    """A short list of integers, such as axes, is as long in a model with symbolic sizes."""


def _shape(shape: Any) -> tuple[int, ...]:
    dims = tuple(integer(size) for size in sequence(shape))
    if min(dims, default=0) < 0 or len(dims) > 16 or sizes.product(max(1, size) for size in dims) > LARGEST_SAMPLE:
        raise Fault(f"an example's input needs a shape of at most {LARGEST_SAMPLE:,} elements, not {list(dims)}")
    return dims


def _bounds(low: Any, high: Any) -> None:
    if not (isinstance(low, int | float) and isinstance(high, int | float) and -1e18 < low < high < 1e18):
        raise Fault(f"expected two numbers, the lower first; got {literals.shown([low, high])}")


def _normal(op: Context, shape: Any) -> ir.Value:
    dims = _shape(shape)
    return op.sample(Sample(dims, lambda rng: rng.normal(size=dims)))


def _uniform(op: Context, shape: Any, low: Any, high: Any) -> ir.Value:
    dims = _shape(shape)
    _bounds(low, high)
    return op.sample(Sample(dims, lambda rng: rng.uniform(low, high, dims)))


def _type(dtype: Any) -> ir.DataType | None:
    if dtype is not None and not isinstance(dtype, ir.DataType):
        raise Fault(f"expected a type such as int64, got {literals.shown(dtype)}")
    return dtype


def _integers(op: Context, shape: Any, low: Any, high: Any, dtype: Any = ir.DataType.INT64) -> ir.Value:
    dims = _shape(shape)
    _bounds(integer(low), integer(high))
    literals.to_array([low, high - 1], _type(dtype) or ir.DataType.INT64)
    return op.sample(Sample(dims, lambda rng: rng.integers(low, high, dims), dtype))


def _given(op: Context, values: Any, dtype: Any = None) -> ir.Value:
    array = literals.to_array(values, _type(dtype) or ir.DataType.DOUBLE)
    return op.sample(Sample(array.shape, lambda rng: array, dtype, array.dtype.kind == "i" and array.ndim < 2))


def _stored_as(kind: str) -> Callable[[Context, Any], ir.Value]:
    def store(op: Context, sample: Any) -> ir.Value:
        if not (isinstance(sample, ir.Value) and KIND in sample.meta):
            raise Fault(f"{kind} takes what normal, uniform, integers or given made")
        sample.meta[KIND] = kind
        return sample

    return store


def _rename(op: Context, t: Any, name: Any) -> ir.Value:
    if not (isinstance(t, ir.Value) and isinstance(name, str) and name):
        raise Fault("rename takes a tensor and a name")
    op.program.christen(t, name)
    t.meta[RENAMED] = True
    return t


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "uniform": _uniform,
    "integers": _integers,
    "given": _given,
    "initializer": _stored_as("initializer"),
    "constant": _stored_as("constant"),
    "rename": _rename,
}
