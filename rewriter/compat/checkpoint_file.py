"""The checkpoint file of onnxruntime-training: a FlatBuffer with the identifier ODTC.

The format has no checksum. Files written here end with one, in bytes that the old reader never looks at.
"""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import flatbuffers
import numpy as np
import onnx

from rewriter.base.files import atomic_write
from rewriter.compat import flat
from rewriter.compat.errors import TrainingError, as_training_error
from rewriter.compat.flat import BOOL, FLOAT32, INT32, INT64, Damage, Record

Tensors = dict[str, np.ndarray]

MOST_INLINE_BYTES = 1800 << 20
"""A FlatBuffer ends at 2 GiB. Above this size the tensors go to NAME.data."""

_IDENTIFIER, _VERSION = b"ODTC", 2
_SEAL, _SEAL_SIZE = b"\0SHA256\0", 8 + 32
# A file says twice that it is sealed, here and at its end, so that no single fault hides the checksum.
_SEALED_SLOT = 15


@dataclass
class Group:
    """An optimizer's state."""

    step: int = 0
    """The number of finished updates."""
    learning_rate: float = 0.001
    moments: dict[str, Tensors] = field(default_factory=dict)
    """For each parameter, `momentum0` and perhaps `momentum1`."""


@dataclass
class Checkpoint:
    trainable: Tensors = field(default_factory=dict)
    frozen: Tensors = field(default_factory=dict)
    nominal: bool = False
    """The tensors have names and types, but no values."""
    groups: dict[str, Group] = field(default_factory=dict)
    properties: dict[str, int | float | str] = field(default_factory=dict)

    def arrays(self) -> Iterator[np.ndarray]:
        """Every tensor, in the order of the file."""
        yield from (*self.trainable.values(), *self.frozen.values())
        for group in self.groups.values():
            for moments in group.moments.values():
                yield from moments.values()


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _digest(body: bytes | bytearray | memoryview, outside: Iterable[np.ndarray]) -> bytes:
    digest = hashlib.sha256(body)
    for array in outside:
        digest.update(_bytes(array).data)
    return digest.digest()


# ---- Reading


def read(path: str | os.PathLike[str]) -> Checkpoint:
    if os.path.isdir(path):
        raise TrainingError(
            f"{path} is a folder, not a checkpoint; name the file in it, or, if it dates from before "
            "onnxruntime-training 1.16, generate the artifacts again"
        )
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise TrainingError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    if data[4:8] != _IDENTIFIER:
        what = "is cut short" if len(data) < 8 else "is damaged, or is no checkpoint of onnxruntime-training"
        raise TrainingError(f"{path} {what}: it lacks the identifier {_IDENTIFIER.decode()}")
    try:
        return _Reader(data, path).checkpoint()
    except Damage as damage:
        raise TrainingError(f"the checkpoint {path} is damaged or cut short: {damage}; use an earlier copy") from None


class _Reader:
    def __init__(self, data: bytes, path: str | os.PathLike[str]) -> None:
        self.data, self.path, self.nominal = data, path, False
        self.outside: list[np.ndarray] = []

    def checkpoint(self) -> Checkpoint:
        root = Record(self.data)
        if (version := root.scalar(0, INT32)) not in (1, _VERSION):
            raise Damage(f"its format version is {version}, and only 1 and {_VERSION} exist")
        if (module := root.child(1)) is None:
            raise Damage("it has no parameters")
        self.nominal = module.scalar(2, BOOL, False)
        found = Checkpoint(self._tensors(module, 0), self._tensors(module, 1), self.nominal)
        for group in root.children(2):
            moments = {state.text(0): self._tensors(state, 1) for state in group.children(3)}
            found.groups[group.text(0)] = Group(group.scalar(1, INT64), group.scalar(2, FLOAT32, 0.0), moments)
        if (bag := root.child(3)) is not None:
            found.properties |= {item.text(0): item.scalar(1, INT64) for item in bag.children(0)}
            found.properties |= {item.text(0): item.scalar(1, FLOAT32, 0.0) for item in bag.children(1)}
            found.properties |= {item.text(0): item.text(1) for item in bag.children(2)}
        if root.scalar(_SEALED_SLOT, BOOL, False) or self.data[-_SEAL_SIZE:].startswith(_SEAL):
            body = memoryview(self.data)[:-_SEAL_SIZE]
            if self.data[-_SEAL_SIZE:] != _SEAL + _digest(body, self.outside):
                raise Damage("its checksum does not match")
        _check_agreement(found)
        return found

    def _tensors(self, holder: Record, slot: int) -> Tensors:
        records = holder.children(slot)
        found = {record.text(0): self._tensor(record) for record in records}
        if len(found) < len(records) or "" in found:
            raise Damage("a tensor's name is missing or occurs twice")
        return found

    def _tensor(self, record: Record) -> np.ndarray:
        name, dims, code = record.text(0), record.array(2, "<i8").tolist(), record.scalar(3, INT32)
        if code not in onnx.helper.get_all_tensor_dtypes() or code == onnx.TensorProto.STRING:
            raise Damage(f"{name!r} has the type {code}, which no parameter can have")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        if self.nominal:
            return np.empty(0, dtype)
        if len(dims) > 32 or min(dims, default=0) < 0 or math.prod(filter(None, dims)) >= 1 << 48:
            raise Damage(f"{name!r} has an impossible shape")
        size, offset = math.prod(dims) * dtype.itemsize, record.scalar(6, INT64, -1)
        raw = record.array(4, "u1").copy() if offset < 0 else self._external(name, offset, size)
        if raw.size != size:
            raise Damage(f"{name!r} is {dtype}{dims}, which takes {size:,} bytes, but it has {raw.size:,}")
        return raw.view(dtype).reshape(dims)

    def _external(self, name: str, offset: int, size: int) -> np.ndarray:
        beside = f"{os.fspath(self.path)}.data"
        try:
            if offset + size > os.path.getsize(beside):
                raise Damage(f"{name!r} lies beyond the end of {beside}")
            self.outside.append(np.fromfile(beside, np.uint8, size, offset=offset))
        except OSError as error:
            raise Damage(f"its tensors are in {beside}, which cannot be read ({error.strerror})") from None
        return self.outside[-1]


def _check_agreement(found: Checkpoint) -> None:
    """Without a checksum, what the parts say of each other is all that can reveal damage."""
    if both := found.trainable.keys() & found.frozen.keys():
        raise Damage(f"{min(both)!r} is both trainable and frozen")
    for group in found.groups.values():
        if group.step < 0 or not math.isfinite(group.learning_rate):
            raise Damage(f"its optimizer has the step count {group.step} and the rate {group.learning_rate}")
        for name, moments in group.moments.items():
            weight = found.trainable.get(name, found.frozen.get(name))
            if weight is None or any(moment.shape != weight.shape for moment in moments.values()):
                raise Damage(f"its optimizer state for {name!r} fits no parameter")


# ---- Writing


def write(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """A failure or a kill at any moment leaves the former checkpoint whole."""
    arrays = [] if checkpoint.nominal else list(checkpoint.arrays())
    size = sum(array.nbytes for array in arrays)
    with as_training_error():
        if size <= MOST_INLINE_BYTES:
            _write_sealed(_Writer(checkpoint, size).finished(), [], path)
        else:
            _write_with_data_file(checkpoint, arrays, size, path)


def _write_sealed(body: bytearray, outside: list[np.ndarray], path: str | os.PathLike[str]) -> None:
    with atomic_write(path) as stream:
        stream.write(body)
        stream.write(_SEAL + _digest(body, outside))


def _write_with_data_file(
    checkpoint: Checkpoint, arrays: list[np.ndarray], size: int, path: str | os.PathLike[str]
) -> None:
    """The format fixes the data file's name, and two files cannot be replaced at once. So the new tensors go
    into a stretch that the present checkpoint does not use, and replacing the small file switches over to them."""
    beside = f"{os.fspath(path)}.data"
    try:
        with open(os.open(beside, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+b") as stream:
            start = 0 if size <= _first_offset_in_use(path) else stream.seek(0, os.SEEK_END)
            stream.seek(start)
            for array in arrays:
                stream.write(_bytes(array).data)
            stream.flush()
            os.fsync(stream.fileno())
            _write_sealed(_Writer(checkpoint, 0, start).finished(), arrays, path)
            stream.truncate(start + size)
    except OSError as error:
        raise TrainingError(f"cannot write {beside}: {error.strerror or error}") from None


def _first_offset_in_use(path: str | os.PathLike[str]) -> float:
    try:
        root = Record(Path(path).read_bytes())
        module = root.child(1)
        records = [*module.children(0), *module.children(1)] if module else []
        records += [item for group in root.children(2) for state in group.children(3) for item in state.children(1)]
        return min((at for record in records if (at := record.scalar(6, INT64, -1)) >= 0), default=math.inf)
    except FileNotFoundError:
        return math.inf
    except Damage:
        return 0


class _Writer:
    def __init__(self, checkpoint: Checkpoint, size: int, offset: int | None = None) -> None:
        """With an `offset`, the tensors lie one after the other in the data file, from there on."""
        self.checkpoint, self.offset = checkpoint, offset
        self.builder = flatbuffers.Builder(size + size // 64 + (1 << 16))

    def finished(self) -> bytearray:
        builder, checkpoint = self.builder, self.checkpoint
        parameters = [self._tensors(checkpoint.trainable), self._tensors(checkpoint.frozen)]
        module = flat.table(builder, *parameters, (BOOL, checkpoint.nominal), (BOOL, self.offset is not None))
        groups = flat.tables(builder, [self._group(name, group) for name, group in checkpoint.groups.items()])
        bag = flat.table(builder, *[self._properties(kind) for kind in (int, float, str)])
        fields: list[int | tuple[type, int]] = [(INT32, _VERSION), module, groups, bag]
        root = flat.table(builder, *fields, *[None] * (_SEALED_SLOT - len(fields)), (BOOL, True))
        builder.Finish(root, _IDENTIFIER)
        return builder.Output()

    def _tensors(self, tensors: Tensors) -> int:
        return flat.tables(self.builder, [self._tensor(name, array) for name, array in tensors.items()])

    def _tensor(self, name: str, array: np.ndarray) -> int:
        builder, nominal = self.builder, self.checkpoint.nominal
        names = builder.CreateString(name), builder.CreateString("")
        dims = builder.CreateNumpyVector(np.array([] if nominal else array.shape, np.int64))
        code = INT32, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        if self.offset is None:
            raw = builder.CreateByteVector(b"" if nominal else array.tobytes())
            return flat.table(builder, *names, dims, code, raw)
        start, self.offset = self.offset, self.offset + array.nbytes
        return flat.table(builder, *names, dims, code, None, None, (INT64, start))

    def _group(self, name: str, group: Group) -> int:
        builder = self.builder
        states = [
            flat.table(builder, builder.CreateString(parameter), self._tensors(moments))
            for parameter, moments in group.moments.items()
        ]
        numbers = (INT64, group.step), (FLOAT32, group.learning_rate)
        return flat.table(builder, builder.CreateString(name), *numbers, flat.tables(builder, states))

    def _properties(self, kind: type) -> int:
        builder, items = self.builder, []
        for name, value in sorted(self.checkpoint.properties.items()):
            if isinstance(value, kind):
                stored = builder.CreateString(value) if kind is str else (INT64 if kind is int else FLOAT32, value)
                items.append(flat.table(builder, builder.CreateString(name), stored))
        return flat.tables(builder, items)
