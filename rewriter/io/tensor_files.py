"""Reads and writes safetensors files a piece at a time. The library's own calls hold every tensor in memory."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import safetensors

from rewriter.base import files, progress
from rewriter.base.diagnostics import StateError
from rewriter.io import tensors
from rewriter.ir import facts

_NAMES = {"F64": "DOUBLE", "F32": "FLOAT", "F16": "FLOAT16", "BF16": "BFLOAT16", "BOOL": "BOOL"}
_NAMES |= {f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)}
_TYPES = {code: ir.DataType[name] for code, name in _NAMES.items()}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_METADATA = "__metadata__"


def save_tensors(
    named: Mapping[str, Any],
    path: files.PathLike,
    metadata: Mapping[str, str] | None = None,
    keep: Iterable[files.PathLike] = (),
    batch: files.Batch | None = None,
) -> None:
    """Write arrays or onnx_ir tensors, all or nothing. The files in `keep` are never overwritten."""
    files.check_writable(path, keep)
    given = {name: tensors.wrapped(tensor) for name, tensor in named.items()}
    for name, tensor in given.items():
        if tensor.dtype not in _CODES or name == _METADATA:
            raise StateError(
                f"cannot write {path}: safetensors cannot hold {name!r} ({facts.dtype_name(tensor.dtype)})"
            )
    header: dict[str, Any] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    # The format allows no gaps, so only putting the widest types first keeps each tensor aligned.
    order, size = sorted(given, key=lambda name: (-given[name].dtype.bitwidth, name)), 0
    for name in order:
        tensor = given[name]
        span = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with files.atomic_write(path, batch) as stream, progress.meter(f"writing {Path(path).name}", size, "B") as advance:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            for piece in tensors.pieces(given[name]):
                advance(stream.write(piece))


def open_tensors(path: files.PathLike) -> tuple[dict[str, tensors.Streamed], dict[str, str]]:
    """The tensors of a file, which are read only when they are used, and its metadata."""
    if not os.path.isfile(path):
        raise StateError(f"cannot read {path}: {'it is not a file' if os.path.exists(path) else 'no such file'}")
    try:
        with safetensors.safe_open(path, "numpy"), open(path, "rb") as stream:  # the library checks the header
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except (OSError, safetensors.SafetensorError) as error:
        raise StateError(f"{path} is not a whole safetensors file: {error}") from None
    metadata, found = header.pop(_METADATA, None) or {}, {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise StateError(f"{name!r} in {path} has the type {entry['dtype']}, which is not supported")
        start = 8 + length + entry["data_offsets"][0]
        found[name] = tensors.in_file(path, start, _TYPES[entry["dtype"]], entry["shape"])
    return found, metadata
