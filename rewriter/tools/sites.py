"""Finds a small node that a rule fits, so that it can be traced."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from rewriter.base.diagnostics import RewriterError
from rewriter.ir import inference, schemas
from rewriter.lang.context import Bindings, Code, Context
from rewriter.lang.library import Library
from rewriter.lang.matching import Mismatch
from rewriter.lang.rules import Rule
from rewriter.pipeline.job import new_engine
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import APPLY, opened
from rewriter.prove import cases, generation
from rewriter.prove.cases import Case, Setup
from rewriter.prove.proof import bundled_examples
from rewriter.tools import instances, tracing
from rewriter.tools.tracing import Site


def sample_sites(rule: Rule, library: Library, operator: str | None = None) -> Iterator[Site]:
    wanted = {schemas.operator_id(operator)} if operator else rule.operators
    for site in _candidates(rule, library, operator or rule.pattern.operators[0].text):
        fits = False
        with contextlib.suppress(RewriterError):
            fits = (site.node.domain, site.node.op_type) in wanted and not isinstance(
                tracing.attempt(rule, site), Mismatch
            )
        if fits:
            yield site


def _candidates(rule: Rule, library: Library, operator: str) -> Iterator[Site]:
    """The examples that follow the rule come first, and what takes longest to find comes last."""
    setup, span = Setup(library), rule.syntax.span
    examples = [*cases.examples(library.given), *bundled_examples()]
    own = [case for case in examples if case.syntax.span.source is span.source]
    own.sort(key=lambda case: (case.syntax.span.start < span.start, case.syntax.span.start))
    for case in (case for case in own if case.operators & rule.operators):
        yield from _as_written(case, setup)
    for case in own if schemas.operator_id(operator)[0] == schemas.MARKER_DOMAIN else ():
        yield from _when_fired(rule, case, setup)  # no schema would tell that made-up shapes are wrong
    arrays = [np.ones((2, 3), np.float32)] * (len(instances.required(rule.pattern.inputs)) + len(rule.carried))
    with contextlib.suppress(RewriterError):
        yield instances.site_on(rule, library, operator, arrays, {}, None)[0]
    for case in (case for case in examples if case not in own and case.operators & rule.operators):
        yield from _as_written(case, setup)
    for case in own:
        yield from _when_fired(rule, case, setup)
    trials = generation.search(rule, setup, thorough=False).trials
    for case, _ in (trials or generation.search(rule, setup, thorough=True).trials)[::-1]:
        yield from _as_written(case, setup)
        yield from _when_fired(rule, case, setup)


def _as_written(case: Case, setup: Setup) -> list[Site]:
    try:
        forward = cases.build(case, setup).forward
        engine = new_engine(ir.from_proto(forward.model()), setup.library, Options.of(**forward.options))
        inference.infer_graph(engine.program, engine.program.graph)
    except RewriterError:
        return []
    return [Site(engine, node) for node in engine.program.graph]


class _Fired(Exception):
    def __init__(self, node: Any) -> None:
        self.node = node


class _Probe(Rule):
    """A rule that, instead of firing, stops the run with the graph as it is."""

    @property
    def replacement(self) -> Code:
        def stop(op: Context, bindings: Bindings) -> None:
            raise _Fired(op.root)

        return stop


def _when_fired(rule: Rule, case: Case, setup: Setup) -> list[Site]:
    """For a rule whose nodes only the pipeline or other rules make."""
    library, probe = setup.library, _Probe(*(getattr(rule, field.name) for field in dataclasses.fields(rule)))
    try:
        forward = cases.build(case, setup).forward
        wrt = None if "lora" in forward.options or "no_grad" in forward.options else forward.variables
        job = opened(forward.model(), Options.of(**forward.options, wrt=wrt), library)
    except RewriterError:
        return []
    job.engine.library = library.changed(lambda other: probe if other is rule else other)
    try:
        APPLY.after("upgrade").run(job)
    except _Fired as fired:
        job.engine.library = library
        return [Site(job.engine, fired.node)] * (fired.node.graph is job.program.graph)
    except RewriterError:
        pass
    return []
