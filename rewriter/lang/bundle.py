"""An index of the bundled rule files, so that a run parses only the items that its model needs.

It relies on their layout: an item starts at the margin, and a rule's head names its operators before any input.
A test holds the index against a full parse.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import resources
from importlib.resources.abc import Traversable

from rewriter.base.diagnostics import Source
from rewriter.ir import schemas
from rewriter.lang import tree
from rewriter.lang.parser import parse

PRELUDE = "rules/prelude.rules"
_ITEM = re.compile(r"^(rule|def|op|phase|example)\b[ ]*([\w.:]*?\w)?(?![\w.]|::)", re.MULTILINE)
_HEAD = re.compile(
    r'rule \w+(?:\s+inexact\s+"[^"]*")?[^:]*:\s*(?:(Grad|Role)\(\s*)?(?:(?:\w+|\([^()]*\)):\s+)?([\w.:|\s]+)\('
)


@dataclass(frozen=True, eq=False)
class Entry:
    source: Source
    start: int
    end: int
    phase: str

    @functools.cached_property
    def item(self) -> tree.Item:
        return parse(self.source, self.start, self.end, self.phase)[0]


@dataclass
class Index:
    sources: list[Source] = field(default_factory=list)
    rules: dict[str, Entry] = field(default_factory=dict)
    by_operator: dict[tuple[str, schemas.OperatorId], list[str]] = field(default_factory=dict)
    """The names of the rules of each kind for each operator."""
    definitions: dict[str, Entry] = field(default_factory=dict)
    operators: dict[schemas.OperatorId, Entry] = field(default_factory=dict)
    examples: list[Entry] = field(default_factory=list)


def _sources(folder: Traversable, path: str) -> Iterator[Source]:
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.name.endswith(".rules"):
            yield Source(f"{path}/{child.name}", child.read_text(encoding="utf-8"))
        elif child.is_dir():
            yield from _sources(child, f"{path}/{child.name}")


@functools.cache
def index() -> Index:
    found = Index(list(_sources(resources.files("rewriter.rules"), "rules")))
    for source in found.sources:
        starts, phase = list(_ITEM.finditer(source.text)), "prepare"
        for start, end in zip(starts, [*(start.start() for start in starts[1:]), len(source.text)]):
            (keyword, name), entry = start.groups(), Entry(source, start.start(), end, phase)
            if keyword == "phase":
                phase = name
            elif keyword == "def":
                found.definitions[name] = entry
            elif keyword == "op":
                found.operators[schemas.operator_id(name)] = entry
            elif keyword == "example":
                found.examples.append(entry)
            elif head := _HEAD.match(source.text, start.start()):
                found.rules[name] = entry
                for operator in head[2].split("|"):
                    key = head[1] or phase, schemas.operator_id(operator.strip())
                    found.by_operator.setdefault(key, []).append(name)
    return found
