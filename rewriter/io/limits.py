"""The largest models that are accepted. docs/limits.md states the same numbers."""

from __future__ import annotations

from rewriter.base.diagnostics import ModelError, RewriterError

MOST_NODES = 1_000_000
"""Counting the nodes in bodies, and each call of a function as all that it expands to."""
DEEPEST_NESTING = 24
"""Of If, Loop and Scan. Protobuf reads about 31 levels, and a gradient needs a few of its own."""
DEEPEST_CALLS = 100
LARGEST_DENSE = 1 << 32
"""The bytes that a model's sparse tensors may have once their zeros are written out."""
LARGEST_FILE = (1 << 31) - 1
LARGEST_MESSAGE = LARGEST_FILE - (1 << 20)
"""A result with more bytes gets a data file. The margin is for readers that stop a little short of the limit."""


def too_deep() -> RewriterError:
    return ModelError(
        f"the model's subgraphs are nested too deeply: the limit is {DEEPEST_NESTING} levels; flatten its control flow"
    )


def too_many_nodes(through_functions: bool) -> RewriterError:
    counted = "the model's functions expand to" if through_functions else "the model has"
    return ModelError(
        f"{counted} too many nodes: the limit is {MOST_NODES:,}; export repeated steps as a Loop or a Scan"
    )
