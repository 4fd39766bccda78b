"""Reads the rule files inside an installed package: the bundled ones, or a pack's."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable

from rewriter.base.diagnostics import Source


def rule_files(folder: Traversable, path: str) -> Iterator[tuple[str, Traversable]]:
    """Each `.rules` file under a folder that is known as `path`, with its own path."""
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.is_dir():
            yield from rule_files(child, f"{path}/{child.name}")
        elif child.name.lower().endswith(".rules") and not child.name.startswith("."):
            yield f"{path}/{child.name}", child


@functools.cache
def bundled_sources() -> list[Source]:
    found = rule_files(resources.files("rewriter.rules"), "rules")
    return [Source(path, file.read_text(encoding="utf-8")) for path, file in found]
