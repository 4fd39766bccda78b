"""The builtin `weight`, by which a rule adds a trained tensor to the model."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.base.diagnostics import Fault
from rewriter.ir import facts
from rewriter.ir.literals import shown
from rewriter.lang.context import Context
from rewriter.lang.values import integer, sequence


def new_weight(op: Context, name: Any, shape: Any, like: Any, spread: Any = 0) -> ir.Value:
    """One tensor for each name. It starts uniform in ±`spread`, drawn from the name and `--seed` alone."""
    program = op.program
    dtype = program.fact(program.current(like)).dtype if isinstance(like, ir.Value) else like
    dims = [integer(size) for size in sequence(shape)]
    if not isinstance(name, str) or not isinstance(spread, int | float) or min(dims, default=0) < 0:
        raise Fault(f"weight takes a name, a shape, a type and a number, not {shown([name, shape, like, spread])}")
    if not isinstance(dtype, int) or dtype not in facts.FLOATS:
        raise Fault("a weight must have a float type")
    if name not in op.states:
        kind, seed = ir.DataType(dtype), [op.options.get("seed") or 0, zlib.crc32(name.encode())]

        def draw() -> ir.Tensor:
            return ir.Tensor(np.random.default_rng(seed).uniform(-abs(spread), abs(spread), dims).astype(kind.numpy()))

        value = op.add_input(name, facts.Fact(kind, tuple(dims)), ir.LazyTensor(draw, kind, ir.Shape(dims)))
        value.shape = ir.Shape(dims)
        op.states[name] = value
        program.added_weights.append(value)
    return op.states[name]
