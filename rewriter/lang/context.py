"""What a compiled rule runs on: the builder, plus the state of one rewrite."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from rewriter.base.diagnostics import Fault
from rewriter.ir.builder import Builder
from rewriter.ir.program import Program

MOST_WORK = 1_000_000

Bindings = dict[str, Any]


def _unavailable(*arguments: Any) -> Any:
    raise Fault("this builtin is not available here")


class Context(Builder):
    def __init__(self, program: Program, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(program)
        self.options = dict(options or {})
        """What the builtin `option` reads."""
        self.notes: dict[str, int] = {}
        """Each text that a `note` statement gave, with how often."""
        self.memo: dict[Any, Any] = {}
        """The results of definitions, shared by the gradient rules of one node."""
        self.states: dict[str, ir.Value] = {}
        self.root: ir.Node | None = None
        self.work = 0
        self.calls = 0
        self.transparent: Callable[[ir.Value], bool] = lambda value: True
        """Whether a pattern may look through a tensor, at the node that made it."""
        self.pullback: Callable[..., Any] = _unavailable
        self.sample: Callable[..., ir.Value] = _unavailable
        """Makes an input of an `example`; see `samples.py`."""

    def charge(self, amount: int) -> None:
        self.work += amount
        if self.work > MOST_WORK:
            raise Fault(f"this rule passed the limit of {MOST_WORK:,} steps of work for one node")


Code = Callable[[Context, Bindings], Any]
"""An expression in onnxscript's trace form: given a builder and its variables, it emits nodes and returns a value."""
