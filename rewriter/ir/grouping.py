"""Gathers nodes into groups that can each become one node without making a cycle."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from rewriter.ir import ordering


@dataclass(eq=False)
class _Group:
    key: int | None
    members: list[ir.Node] = field(default_factory=list)
    awaited: dict[ir.Node, None] = field(default_factory=dict)
    """The nodes of other groups that it reads, and that are not placed yet."""


def convex(nodes: Sequence[ir.Node], key: Callable[[ir.Node], int | None]) -> list[tuple[int, list[ir.Node]]]:
    """The nodes of each key, from nodes in dependency order. A group that a path leaves and enters again is split."""
    keyed: dict[object, _Group] = {}
    home: dict[ir.Node, _Group] = {}
    sources: dict[ir.Node, list[ir.Node]] = {}
    waiting: dict[ir.Node, list[_Group]] = collections.defaultdict(list)
    for node in nodes:
        home[node] = group = keyed.setdefault(node if (found := key(node)) is None else found, _Group(found))
        group.members.append(node)
        producers = (value.producer() for value in ordering.operands(node))
        sources[node] = [producer for producer in producers if producer is not None and producer in home]
        for source in sources[node]:
            if home[source] is not group and source not in group.awaited:
                group.awaited[source] = None
                waiting[source].append(group)

    placed: set[ir.Node] = set()
    parts: list[tuple[int, list[ir.Node]]] = []
    ready = collections.deque(group for group in keyed.values() if not group.awaited)

    def free_part(group: _Group) -> list[ir.Node]:
        part: dict[ir.Node, None] = {}
        for node in group.members:
            if node not in placed and all(source in placed or source in part for source in sources[node]):
                part[node] = None
        return list(part)

    for earliest in nodes:
        while earliest not in placed:
            choices = [ready.popleft()] if ready else [*_cycle(home[earliest], home), home[earliest]]
            group = next(filter(free_part, choices))
            part = free_part(group)
            placed.update(part)
            parts += [] if group.key is None else [(group.key, part)]
            for node in part:
                for reader in waiting[node]:
                    del reader.awaited[node]
                    ready.extend([] if reader.awaited else [reader])
    return parts


def _cycle(group: _Group, home: dict[ir.Node, _Group]) -> list[_Group]:
    """Where every group waits, some groups that wait for each other."""
    path: dict[_Group, int] = {}
    while group not in path:
        path[group] = len(path)
        group = home[next(iter(group.awaited))]
    return list(path)[path[group] :]
