"""Symbolic output shapes, for the operators whose sizes ONNX's own inference gives up on.

Each function returns one shape for each output. A size that it leaves as None keeps what ONNX inferred.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from rewriter.graph import sizes
from rewriter.graph.operands import Operands, Undetermined
from rewriter.graph.sizes import Dim, length, maximum, minimum, product

Shapes = list[list[Any]]
_FAR = 2**31 - 1  # exporters write "to the end" as the largest int32 or int64


def _broadcast(*shapes: list[Any]) -> list[Any]:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [None if None in column else sizes.broadcast(column) for column in columns][::-1]


def _elementwise(node: Operands) -> Shapes:
    return [_broadcast(*(node.shape(i) for i in range(len(node.inputs))))]


def _same(node: Operands) -> Shapes:
    return [node.shape()]


def _matmul(node: Operands) -> Shapes:
    a, b = node.shape(0), node.shape(1)
    return [[*_broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else [])]]


def _lengths(entries: list[Any]) -> list[Any]:
    return [None if entry is None else length(entry) for entry in entries]


def _reshape(node: Operands) -> Shapes:
    target, source = list(node.entries("shape")), node.fact(0).shape
    if not node.static("allowzero"):
        target = [(source[i] if source else None) if size == 0 else size for i, size in enumerate(target)]
    if -1 in target:
        index, rest = target.index(-1), [size for size in target if size != -1]
        target[index] = None
        if source is not None and None not in rest and 0 not in rest:
            left = list(source)
            for size in _lengths(rest):
                if size in left:
                    left.remove(size)
                    rest.pop(_lengths(rest).index(size))
            target[index] = product(left) // product(rest)
    return [_lengths(target)]


def _flatten(node: Operands) -> Shapes:
    shape, axis = node.shape(), node.static("axis")
    return [[product(shape[:axis]), product(shape[axis:])]]


def _concat(node: Operands) -> Shapes:
    shapes, axis = [node.shape(i) for i in range(len(node.inputs))], node.static("axis")
    result = [next((size for size in column if isinstance(size, int)), column[0]) for column in zip(*shapes)]
    result[axis] = sum(shape[axis] for shape in shapes)
    return [result]


def _split(node: Operands) -> Shapes:
    shape, count = node.shape(), node.output_count
    axis = node.static("axis") % len(shape)
    part = (shape[axis] + count - 1) // count
    parts = node.entries("split", [*[part] * (count - 1), shape[axis] - part * (count - 1)])
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in _lengths(parts)]


def _bound(index: Dim, size: Dim, lowest: int) -> Dim:
    """Where a slice starts or ends, once counted from the front and clamped."""
    if isinstance(index, int) and abs(index) >= _FAR:
        return size + lowest if index > 0 else lowest
    if isinstance(index, int) and index < 0:
        return maximum(size + index, lowest)
    if not sizes.never_negative(index):
        raise Undetermined
    return minimum(index, size + lowest)


def _slice(node: Operands) -> Shapes:
    shape, starts = node.shape(), node.entries("starts")
    axes, steps = node.static("axes", range(len(starts))), node.static("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, node.entries("ends"), steps):
        size, shape[axis] = shape[axis], None
        if start is None or end is None or (step < 0 and isinstance(size, int)):
            continue
        if step > 0 and all(isinstance(i, int) or sizes.never_negative(i) for i in (start, end)):
            first, last = _bound(start, size, 0), _bound(end, size, 0)
            ordered = first == 0 or last == size
            shape[axis] = length(((last - first if ordered else sizes.positive(last - first)) + step - 1) // step)
        elif step == -1 and start == -1 and isinstance(end, int) and end <= -_FAR:
            shape[axis] = size
    return [shape]


def _pad(node: Operands) -> Shapes:
    shape, pads = node.shape(), node.entries("pads")
    axes = node.static("axes", range(len(shape)))
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        shape[axis] = None if None in (before, after) else length(sizes.plain(shape[axis] + before + after))
    return [shape]


def _tile(node: Operands) -> Shapes:
    return [[None if n is None else size * length(n) for size, n in zip(node.shape(), node.entries("repeats"))]]


def _range(node: Operands) -> Shapes:
    (start,), (limit,), (delta,) = node.entries("start"), node.entries("limit"), node.static("delta")
    if None in (start, limit) or node.fact(0).is_float or delta <= 0:
        raise Undetermined
    return [[(sizes.positive(limit - start) + delta - 1) // delta]]


def _windows(node: Operands, kernel: list[Any]) -> list[tuple[Any, ...]]:
    """For each spatial axis: its size, the window's reach, the stride, and the padding at each end."""
    count = len(kernel)
    pads = node.static("pads", [0] * 2 * count)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, node.static("dilations", [1] * count))]
    return list(zip(node.shape()[2:], reach, node.static("strides", [1] * count), pads, pads[count:]))


def _slide(node: Operands, kernel: list[Any]) -> list[Any]:
    result = []
    for size, reach, stride, before, after in _windows(node, kernel):
        if node.static("auto_pad").startswith("SAME"):
            count = (size + stride - 1) // stride
        elif node.static("ceil_mode"):  # runtimes drop a last window that would start in the padding
            count = minimum(size + before + after - reach + stride - 1, size + before - 1) // stride + 1
        else:
            count = (sizes.plain(size) + before + after - reach) // stride + 1
        result.append(length(count))
    return result


def _conv(node: Operands) -> Shapes:
    weight = node.shape(1)
    if node.fact(0).shape is None:
        return [[None, weight[0], *[None] * (len(weight) - 2)]]
    return [[node.shape()[0], weight[0], *_slide(node, weight[2:])]]


def _pool(node: Operands) -> Shapes:
    return [[*node.shape()[:2], *_slide(node, node.static("kernel_shape"))]] * node.output_count


def _conv_transpose(node: Operands) -> Shapes:
    weight = node.shape(1)
    if node.static("output_shape") or node.static("auto_pad").startswith("SAME"):
        raise Undetermined
    windows = zip(_windows(node, weight[2:]), node.static("output_padding", [0] * len(weight)))
    spatial = [length(sizes.plain(s * (n - 1) + reach + extra - a - b)) for (n, reach, s, a, b), extra in windows]
    return [[node.shape()[0], weight[1] * node.static("group"), *spatial]]


def _resize(node: Operands) -> Shapes:
    shape = node.shape()
    axes, wanted = node.static("axes", range(len(shape))), node.entries("sizes")
    if node.static("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Undetermined
    if not wanted:
        if node.static("coordinate_transformation_mode") == "tf_crop_and_resize":
            raise Undetermined
        wanted = [shape[a] * int(s) if s and s == int(s) else None for a, s in zip(axes, node.entries("scales", []))]
    for axis, size in itertools.zip_longest(axes, _lengths(wanted)):
        shape[axis] = size
    return [shape]


def _squeeze(node: Operands) -> Shapes:
    return [[None] * (len(node.shape()) - len(node.entries("axes") or _undetermined()))]


def _reduce(node: Operands) -> Shapes:
    """Only the rank, for axes that are chosen at run time."""
    if node.static("keepdims"):
        return [[None] * len(node.shape())]
    return _squeeze(node)


def _undetermined() -> Any:
    raise Undetermined


_ELEMENTWISE = """Add Sub Mul Div Mod Pow Max Min Sum Mean Where And Or Xor Equal Less LessOrEqual Greater
    GreaterOrEqual BitShift BitwiseAnd BitwiseOr BitwiseXor"""
_REDUCTIONS = "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare"

SHAPES: dict[str, Callable[[Operands], Shapes]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), _same),
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS.split()},
    "Concat": _concat,
    "ConstantOfShape": lambda node: [_lengths(node.entries("input"))],
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Expand": lambda node: [_broadcast(node.shape(), _lengths(node.entries("shape")))],
    "Flatten": _flatten,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Unsqueeze": lambda node: [[None] * (len(node.shape()) + len(node.entries("axes")))],
}
