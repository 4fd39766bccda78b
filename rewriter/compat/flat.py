"""Reads and builds FlatBuffers tables by slot number. The Python library checks no bounds, so the reader does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

BOOL, INT32, INT64, FLOAT32 = (
    number_types.BoolFlags,
    number_types.Int32Flags,
    number_types.Int64Flags,
    number_types.Float32Flags,
)
_OFFSET, _SHORT = number_types.UOffsetTFlags, number_types.VOffsetTFlags


class Damage(Exception):
    """The bytes are not what the format says."""


class Record:
    """One table. An absent field reads as its default, an empty vector or None."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        """`pointer` is where the offset of the table is stored; the root's is at the start."""
        self._data = data
        position = pointer + self._number(_OFFSET, pointer)
        layout = position - self._number(INT32, position)
        size = self._number(_SHORT, layout)
        self._within(layout, size + size % 2)
        self._table = Table(data, position)

    def scalar(self, slot: int, kind: Any, default: Any = 0) -> Any:
        return default if (at := self._field(slot)) is None else self._number(kind, at)

    def array(self, slot: int, dtype: str) -> np.ndarray:
        start, count = self._vector(slot, np.dtype(dtype).itemsize)
        return np.frombuffer(self._data, dtype, count, start)

    def text(self, slot: int) -> str:
        try:
            return self.array(slot, "u1").tobytes().decode()
        except UnicodeDecodeError:
            raise Damage("a name or string is not UTF-8") from None

    def child(self, slot: int) -> Record | None:
        return None if (at := self._field(slot)) is None else Record(self._data, at)

    def children(self, slot: int) -> list[Record]:
        start, count = self._vector(slot, 4)
        return [Record(self._data, start + 4 * index) for index in range(count)]

    def _field(self, slot: int) -> int | None:
        offset = self._table.Offset(4 + 2 * slot)
        return self._table.Pos + offset if offset else None

    def _vector(self, slot: int, width: int) -> tuple[int, int]:
        if (at := self._field(slot)) is None:
            return 0, 0
        at += self._number(_OFFSET, at)
        count = self._number(_OFFSET, at)
        self._within(at + 4, count * width)
        return at + 4, count

    def _number(self, kind: Any, at: int) -> Any:
        self._within(at, kind.bytewidth)
        return Table(self._data, 0).Get(kind, at)

    def _within(self, start: int, size: int) -> None:
        if not 0 <= start <= len(self._data) - size:
            raise Damage(f"it has {len(self._data):,} bytes, but refers to a place outside them")


def table(builder: flatbuffers.Builder, *fields: int | tuple[Any, Any] | None) -> int:
    """Fields in slot order: the offset of something built before, a (kind, number) pair, or None for absent."""
    builder.StartObject(len(fields))
    for slot, field in enumerate(fields):
        if isinstance(field, tuple):
            builder.PrependSlot(field[0], slot, field[1], None)
        elif field is not None:
            builder.PrependUOffsetTRelativeSlot(slot, field, 0)
    return int(builder.EndObject())


def tables(builder: flatbuffers.Builder, offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())
