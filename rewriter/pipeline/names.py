"""Finds the tensors that a flag names."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable

import onnx_ir as ir

from rewriter.diagnostics import RewriterError, suggestion
from rewriter.graph.program import Program


def exactly(program: Program, name: str, flag: str) -> ir.Value:
    if not name or name not in program.names:
        raise _no_match(program, name, flag)
    return program.names[name]


def matching(
    program: Program, patterns: Iterable[str], flag: str, prefer: Iterable[Callable[[ir.Value], bool]] = ()
) -> list[ir.Value]:
    """Each pattern is an exact name if the graph has one, else a glob.

    A glob takes only the tensors that pass the first test of `prefer` that any of its matches passes.
    """
    found: dict[ir.Value, None] = {}
    for pattern in patterns:
        if pattern and pattern in program.names:
            found[program.names[pattern]] = None
            continue
        hits = [program.names[name] for name in fnmatch.filter(filter(None, program.names), pattern)]
        hits = [value for value in hits if value.producer() not in program.retired]
        if not hits:
            raise _no_match(program, pattern, flag)
        found.update(dict.fromkeys(next(filter(None, (list(filter(test, hits)) for test in prefer)), hits)))
    return list(found)


def _no_match(program: Program, pattern: str, flag: str) -> RewriterError:
    outputs = [node.outputs[0].name for node in program.graph if node.name == pattern and node.outputs]
    hint = (
        f"that is a node; its output is {outputs[0]!r}" if outputs else suggestion(pattern.strip("*"), program.names, 3)
    )
    return RewriterError(f"{flag} {pattern!r} matches no tensor; {hint or '`rewriter inspect` lists the names'}")
