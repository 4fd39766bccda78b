"""The first half of `verify`: the forward model must run, give a finite loss, and be left unchanged by the rules."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.base.diagnostics import counted
from rewriter.engine.state import Firing
from rewriter.ir import ordering
from rewriter.ir.program import describe, subgraphs
from rewriter.pipeline.job import Job
from rewriter.runtime.arrays import parts
from rewriter.runtime.execution import CannotRun
from rewriter.runtime.kernels import Kernel, NodeFailure, Values
from rewriter.runtime.pieces import WIDE, WIDE_REFERENCE
from rewriter.verify import feeds
from rewriter.verify.findings import (
    BROKEN_FORWARD,
    UNVERIFIED,
    FailedToRun,
    Findings,
    Found,
    broken_forward,
    failed_to_run,
    model_node,
    place,
    wrong_gradient,
)
from rewriter.verify.slopes import agree, flat, typical

Originals = Mapping[ir.Node, Sequence[ir.Value | None]]
"""The model's nodes with their inputs, which a node loses when it is replaced."""
_SAME_VALUE = 2e-3
_DEEPEST_PATTERN = 4


class Forward:
    def __init__(self, job: Job, originals: Originals, values: Values, starts: Sequence[ir.Value]) -> None:
        self.job, self.engine, self.program = job, job.engine, job.program
        self.originals, self.values, self.starts = originals, values, starts
        self.rewrites: dict[ir.Node, list[Firing]] = {}
        for firing in self.engine.trace:
            chain = list(firing.lineage())
            own = next((step.node for step in chain if step.node in originals), None)
            if own is not None and not any(step.tensor for step in chain):
                self.rewrites.setdefault(own, []).append(firing)

    def settle_inputs(self, given: Mapping[ir.Value, Any], seed: int) -> None:
        """Leave `values` at inputs on which the model works. Raises `Found` if there are none."""
        inputs = [v for v in self.program.graph.inputs if v not in given and not v.is_initializer()]
        guessed = [value for value in inputs if value in self.job.inputs]
        failure, furthest, tried = None, -1, set()
        for recipe in feeds.recipes(self.job, guessed):
            self.values.known.clear()
            self.values.known.update(given)
            self.values.supply = feeds.supplier(self.job, self.values, recipe, seed)
            arrays = [array for value in guessed for array in parts(self.values[value])]
            key = tuple((array.shape, zlib.crc32(array.tobytes())) for array in arrays)
            if key in tried:
                continue
            tried.add(key)
            try:
                return self._run()
            except Found as found:
                if found.findings.status != BROKEN_FORWARD:
                    raise
                # The guess on which the model came furthest tells most.
                if len(self.values.known) > furthest:
                    failure, furthest = found, len(self.values.known)
        assert failure is not None
        findings, shapes = failure.findings, [self.program.fact(value).shape or () for value in guessed]
        if isinstance(failure, FailedToRun) and not all(isinstance(size, int) for shape in shapes for size in shape):
            findings.status = UNVERIFIED  # the sizes were guessed, so the model may well be sound
            findings.lines[0] = f"the forward model runs on no made-up input: {findings.lines[0]}"
        advice = "they may not suit the model, so give real ones with --data FILE.npz"
        made_up = f"{counted(len(tried), 'set')} of inputs were made up; {advice}"
        failure.findings.lines.append(made_up if guessed else "no gradient was computed yet, so no rule is at fault")
        raise failure

    def _run(self) -> None:
        try:
            self.values.compute(self.starts, "forward")
        except NodeFailure as failure:
            own = model_node(self.engine, failure.node)
            if own is not failure.node and own in self.rewrites and next(self._as_written(own), None) is not None:
                rules = [firing.rule for firing in self.engine.origins[failure.node].lineage()]
                raise wrong_gradient(self.engine, rules, own, "emits a node that fails", str(failure)) from None
            if failure.node.domain and not self.values.kernel(failure.node).exists():
                advice = "name its library with --custom-ops, or give it a decomposition in your rules"
                lines = [f"onnxruntime cannot run {place(self.engine, failure.node)}; {advice}", str(failure)]
                raise Found(Findings(UNVERIFIED, lines, [], describe(own))) from None
            raise failed_to_run(self.engine, failure) from None
        self._compare_rewrites()
        for start in self.starts:
            if not np.isfinite(flat(self.values[start])).all():
                raise self._first_not_finite(start)

    def _first_not_finite(self, start: ir.Value) -> Found:
        """An infinity is harmless in a mask, so where there is a NaN, that is what is followed."""
        word, test = ("NaN", np.isnan) if np.isnan(flat(self.values[start])).any() else ("an infinity", np.isinf)
        value = start
        while (node := value.producer()) is not None:
            if (
                earlier := next((v for v in ordering.operands(node) if test(flat(self.values[v])).any()), None)
            ) is None:
                ranges = [f"{v.name} is {_extent(self.values[v])}" for v in ordering.operands(node)[:3]]
                return broken_forward(self.engine, node, f"makes {word}, which reaches {start.name}", *ranges)
            value = earlier
        return Found(Findings(BROKEN_FORWARD, [f"{value.name} holds {word}, which reaches {start.name}"]))

    def _compare_rewrites(self) -> None:
        current = self.program.current
        for node in self.originals:
            firings = self.rewrites.get(node, ())
            used = [
                y
                for y in node.outputs
                if current(y) in self.values.known and (current(y).uses() or current(y) in self.starts)
            ]
            if not (firings and used) or any(f.rule and f.rule.syntax.inexact is not None for f in firings):
                continue
            wrong = None
            for results, floor in self._as_written(node):
                differing = [y for y in used if not agree(self.values[y], results[y], _SAME_VALUE, floor)]
                if not differing:
                    break
                wrong = wrong or (differing[0], results[differing[0]])
            else:
                if wrong is not None:
                    both = f"{current(wrong[0]).name} {_contrast(self.values[wrong[0]], wrong[1])}"
                    hint = 'if that is meant, declare the rule `inexact "why"`'
                    rules = [firing.rule for firing in firings]
                    raise wrong_gradient(self.engine, rules, node, "changes the forward value", both, hint)

    def _as_written(self, node: ir.Node) -> Iterator[tuple[dict[ir.Value, Any], float]]:
        """What a replaced node computes, with the error that rounding its inputs may cause.

        A rule for stability is more exact than the nodes that it replaces, so ever more of those go to float64.
        """
        if subgraphs(node) or (kernel := self._kernel(node)).is_random:
            return
        for depth in range(-1, _DEEPEST_PATTERN):
            with contextlib.suppress(CannotRun):
                arguments = [self._exactly(value, depth) for value in self.originals[node]]
                results = kernel.native(arguments) if depth < 0 else _widest(kernel, arguments)
                floor = 1e-6 * min((typical(flat(argument)) for argument in arguments[:1]), default=0.0)
                yield dict(zip(kernel.outputs, results)), floor

    def _kernel(self, node: ir.Node) -> Kernel:
        return Kernel(self.program, node, self.originals[node], self.values.libraries)

    def _exactly(self, value: ir.Value | None, depth: int) -> Any:
        if depth <= 0 or value is None or (node := value.producer()) is None:
            return self.values[value]
        if not self.originals.get(node) or subgraphs(node):
            return self.values[value]
        if (kernel := self._kernel(node)).is_random:
            return self.values[value]
        results = _widest(kernel, [self._exactly(operand, depth - 1) for operand in self.originals[node]])
        return results[kernel.outputs.index(value)]


def _widest(kernel: Kernel, arguments: Sequence[Any]) -> list[Any]:
    return kernel.choose(arguments, WIDE, WIDE_REFERENCE)[1]


def _extent(value: Any) -> str:
    vector = flat(value)
    return f"from {vector.min():.6g} to {vector.max():.6g}" if vector.size else "empty"


def _contrast(found: Any, wanted: Any) -> str:
    if np.shape(found) != np.shape(wanted):
        return f"has shape {list(np.shape(found))} after rewriting, and {list(np.shape(wanted))} before"
    a, b = flat(found), flat(wanted)
    worst = int(np.where(np.isfinite(b), np.nan_to_num(np.abs(a - b), nan=np.inf), 0).argmax())
    return f"has {a[worst]:.6g} after rewriting where it had {b[worst]:.6g} before"
