"""`rewriter check`: reads rule files, tells the bundled ones from the user's, and has their rules proved."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import multiprocessing
import os
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from rewriter.base.diagnostics import RewriterError, RuleError, Source
from rewriter.io import loading, protos
from rewriter.ir import schemas
from rewriter.lang import bundle, tree
from rewriter.lang.checks import Checker
from rewriter.lang.files import read_sources
from rewriter.lang.library import Declarations, Library, bundled_definition, bundled_rule, check_item
from rewriter.lang.parser import parse
from rewriter.lang.rules import GRADIENT, Rule
from rewriter.prove import lint
from rewriter.prove.cases import Case, Setup
from rewriter.prove.findings import Findings
from rewriter.prove.proof import Prover
from rewriter.runtime.execution import kernel_library

Paths = Sequence[str | os.PathLike[str]]
_MOST_WORKERS = 8


def check(paths: Paths = (), models: Paths = (), custom_ops: Paths = ()) -> Findings:
    """With no `paths`, the bundled rules. The other two say what custom operators compute."""
    sources = read_sources(paths) if paths else bundle.index().sources
    twins = {source: _bundled_twin(source) for source in sources}
    findings = Findings()
    if own := [source for source, twin in twins.items() if twin is None]:
        findings.extend(check_sources(own, models, custom_ops))
    for found in _each_bundled([twin for twin in twins.values() if twin is not None]):
        findings.extend(found)
    return findings


def _bundled_twin(source: Source) -> Source | None:
    same = (s for s in bundle.index().sources if s.text == source.text and Path(s.path).name == Path(source.path).name)
    return next(same, None)


def _each_bundled(sources: Sequence[Source]) -> list[Findings]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (workers := min(cores, len(sources) // 4, _MOST_WORKERS)) < 2:
        return [check_bundled(source.path) for source in sources]
    longest_first = sorted(sources, key=lambda source: -len(source.text))
    with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {source: pool.submit(check_bundled, source.path) for source in longest_first}
        try:
            return [futures[source].result() for source in sources]
        except concurrent.futures.BrokenExecutor:
            raise RewriterError("a runtime crashed on an example; check the files one by one to find it") from None
        finally:
            pool.shutdown(cancel_futures=True)


def check_bundled(path: str) -> Findings:
    """`path` is as the index has it, such as "rules/gradient/shapes.rules"."""
    return bundled_prover(path).findings


def bundled_prover(path: str) -> Prover:
    """The prover of one bundled file, with its work done."""
    index, findings = bundle.index(), Findings()
    checker = Checker(bundled_definition, lambda: index.definitions, Declarations())
    try:
        items = parse(next(source for source in index.sources if source.path == path))
        for item in items:
            if isinstance(item, tree.Rule | tree.Definition):
                entry = (index.rules if isinstance(item, tree.Rule) else index.definitions).get(item.name)
                if entry is None or entry.item.span != item.span:
                    hint = f"also at {entry.item.span}" if entry else "start it at the margin"
                    raise RuleError(item.span, f"the index of bundled rules has another {item.name}, or none", hint)
            check_item(checker, bundled_rule(item.name) if isinstance(item, tree.Rule) else item)
            findings.warnings += lint.unused_variables(item)
    except RuleError as error:
        return Prover([], Setup(Library()), Findings(errors=[str(error)]))
    rules = [bundled_rule(item.name) for item in items if isinstance(item, tree.Rule)]
    examples = [Case(item, bundled_definition) for item in items if isinstance(item, tree.Example)]
    prover = Prover(rules, Setup(Library()), findings)
    prover.prove(examples)
    return prover


def check_sources(sources: Sequence[Source], models: Paths = (), custom_ops: Paths = ()) -> Findings:
    """The user's files are one library, as they are for `apply`."""
    library, findings = Library(sources), Findings()
    items = [item for source in sources for item in parse(source)]
    findings.warnings += [warning for item in items for warning in lint.unused_variables(item)]
    findings.warnings += lint.unused_definitions(items)
    findings.warnings += [f"{source.path} is empty" for source in sources if not source.text.strip()]
    _postpone_decompositions(library, findings)
    functions, nodes = _from_models(models)
    setup = Setup(library, functions, tuple(map(kernel_library, custom_ops)), nodes)
    examples = [Case(example, library.resolve) for example in library.examples]
    return Prover(list(library.rules.values()), setup, findings).prove(examples)


def _postpone_decompositions(library: Library, findings: Findings) -> None:
    """A custom operator that is always decomposed needs no gradient rule. One that has both gets both proved."""
    gradients = [rule for rule in library.rules.values() if rule.kind == GRADIENT]
    for rule in list(library.rules.values()):
        hidden = [other.name for other in gradients if other.operators & rule.operators]
        if hidden and rule.kind == "prepare" and _decomposes_custom_operator(rule):
            library.rules[rule.name] = dataclasses.replace(rule, kind="gradient")
            findings.warnings.append(
                f"{rule.syntax.span}: {rule.name} replaces the node before {', '.join(hidden)} can fire; to keep "
                f"the node and use that gradient, put `phase gradient;` above {rule.name}"
            )


def _decomposes_custom_operator(rule: Rule) -> bool:
    single = not any(isinstance(part, tree.NodePattern) for part in rule.pattern.inputs)
    return single and all(key[0] not in ("", schemas.MARKER_DOMAIN) for key in rule.operators)


def _from_models(paths: Paths) -> tuple[tuple[onnx.FunctionProto, ...], tuple[onnx.NodeProto, ...]]:
    functions: dict[ir.OperatorIdentifier, onnx.FunctionProto] = {}
    nodes: list[onnx.NodeProto] = []
    for model in map(loading.load, paths):
        functions |= {key: ir.serde.serialize_function(function) for key, function in model.functions.items()}
        custom = (node for node in ir.traversal.RecursiveGraphIterator(model.graph) if node.domain)
        nodes += map(ir.serde.serialize_node, custom)
    nodes += [node for function in functions.values() for node in protos.all_nodes(function.node) if node.domain]
    return tuple(functions.values()), tuple(nodes)
