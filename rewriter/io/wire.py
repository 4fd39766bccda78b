"""Protobuf's encoding, for the jobs in which its library needs too much memory or gives no reason."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

GRAPH, NODE, INITIALIZER, RAW_DATA = 7, 1, 5, 9  # field numbers in onnx.proto
_FUNCTION, _FUNCTION_NODE, _ATTRIBUTE, _BODY = 25, 7, 5, 6
_VARINT, _SIZED, _FOUR_BYTES = 0, 2, 5  # the kinds of field that a model has, outside its tensors

Parts = list[Any]
"""Bytes, and tensors that stand for their bytes."""


def spliced(message: Any, number: int, entries: list[Parts]) -> Parts:
    """The encoding of `message`, which is used up, with `entries` as its field `number`."""
    later = type(message)(**{field.name: value for field, value in message.ListFields() if field.number > number})
    for field, _ in message.ListFields():
        if field.number >= number:
            message.ClearField(field.name)
    parts = [message.SerializeToString(deterministic=True)]
    for entry in entries:
        parts += [_encoded(number << 3 | _SIZED) + _encoded(length(entry)), *entry]
    return [*parts, later.SerializeToString(deterministic=True)]


def length(parts: Parts) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)


def has_more_nodes(model: bytes, most: int) -> bool:
    """Counts the main graph's nodes without parsing them. What is malformed is left for the parser to report."""
    nodes = (node for graph in _entries(model, GRAPH, 0, len(model)) for node in _entries(model, NODE, *graph))
    try:
        return next(itertools.islice(nodes, most, None), None) is not None
    except (IndexError, ValueError):
        return False


def is_nested_deeper(model: bytes, most: int) -> bool:
    """For a message that the parser refuses, since not every version of it says why."""

    def inside(spans: list[tuple[int, int]], number: int) -> list[tuple[int, int]]:
        return [entry for span in spans for entry in _entries(model, number, *span)]

    whole = [(0, len(model))]
    try:
        nodes = inside(inside(whole, GRAPH), NODE) + inside(inside(whole, _FUNCTION), _FUNCTION_NODE)
        for _ in range(most):
            nodes = inside(inside(inside(nodes, _ATTRIBUTE), _BODY), NODE)
        return bool(inside(inside(nodes, _ATTRIBUTE), _BODY))
    except (IndexError, ValueError):
        return False


def _entries(data: bytes, number: int, position: int, end: int) -> Iterator[tuple[int, int]]:
    while position < end:
        tag, position = _decoded(data, position)
        if tag & 7 == _FOUR_BYTES:
            position += 4
            continue
        value, position = _decoded(data, position)
        if tag < 8 or tag & 7 not in (_VARINT, _SIZED):
            raise ValueError
        if tag & 7 == _SIZED:
            if tag >> 3 == number:
                yield position, position + value
            position += value


def _decoded(data: bytes, position: int) -> tuple[int, int]:
    if (first := data[position]) < 0x80:
        return first, position + 1
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise ValueError
