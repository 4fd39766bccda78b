"""Symbolic output shapes of the operators on images and signals: windows, resampling and transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rewriter.ir import sizes
from rewriter.ir.operands import UNPREDICTABLE, Operands, Shapes, Undetermined, lengths
from rewriter.ir.sizes import Dim, length, minimum, positive, product

# ---- Windows


def _windows(node: Operands, kernel: list[Any]) -> list[tuple[Any, ...]]:
    """For each spatial axis: its size, the window's reach, the stride, and the padding at each end."""
    count = len(kernel)
    pads = [0] * 2 * count if node.static("auto_pad") == "VALID" else node.static("pads", [0] * 2 * count)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, node.static("dilations", [1] * count))]
    return list(zip(node.shape()[2:], reach, node.static("strides", [1] * count), pads, pads[count:]))


def _is_same_padded(node: Operands) -> bool:
    return str(node.static("auto_pad")).startswith("SAME")


def _conv(node: Operands, weight_index: int = 1) -> Shapes:
    weight = node.shape(weight_index)
    if node.fact(0).shape is None:
        return [[None, weight[0], *[None] * (len(weight) - 2)]]
    spatial = [
        (n + stride - 1) // stride if _is_same_padded(node) else (sizes.plain(n) + before + after - reach) // stride + 1
        for n, reach, stride, before, after in _windows(node, node.static("kernel_shape") or weight[2:])
    ]
    return [[node.shape()[0], weight[0], *lengths(spatial)]]


def _pool(node: Operands) -> Shapes:
    kernel, spatial = node.static("kernel_shape"), []
    for k, (n, reach, stride, before, after) in zip(kernel, _windows(node, kernel)):
        room = sizes.plain(n) + before + after - reach
        if _is_same_padded(node):  # onnxruntime pads as if the window were not dilated
            count = (n + stride - 1) // stride if reach == k else UNPREDICTABLE
        elif node.static("ceil_mode"):  # runtimes drop a last window that would start in the padding
            count = minimum(room + stride - 1, sizes.plain(n) + before - 1) // stride + 1
        elif stride == 1 or reach - before - after <= 1:
            count = room // stride + 1
        else:  # onnxruntime divides towards zero, so it keeps one window that is slightly too large
            count = positive(room) // stride + 1 - (positive(-room) // stride if reach - before - after > stride else 0)
        spatial.append(count if count is UNPREDICTABLE else length(count))
    return [[*node.shape()[:2], *spatial]] * node.output_count


def _conv_transpose(node: Operands) -> Shapes:
    weight = node.shape(1)
    windows = zip(_windows(node, weight[2:]), node.static("output_padding", [0] * len(weight)))
    spatial: list[Any] = []
    for (n, reach, stride, before, after), extra in windows:
        if not _is_same_padded(node):
            spatial.append(length(sizes.plain(stride * (n - 1) + reach + extra - before - after)))
        else:  # with a window shorter than the stride, the padding would be negative
            spatial.append(n * stride if isinstance(reach, int) and reach + extra >= stride else UNPREDICTABLE)
    stated = node.static("output_shape") or spatial
    return [[node.shape()[0], weight[1] * node.static("group"), *stated[len(stated) - len(spatial) :]]]


def _max_unpool(node: Operands) -> Shapes:
    if (stated := node.entries("output_shape")) is not None:
        return [lengths(stated)]
    windows = _windows(node, node.static("kernel_shape"))
    return [[*node.shape()[:2], *(length(s * (n - 1) + reach - a - b) for n, reach, s, a, b in windows)]]


def _col2im(node: Operands) -> Shapes:
    block, (batch, rows, _) = node.entries("block_shape"), node.shape()
    return [[batch, None if None in block else rows // product(block), *lengths(node.entries("image_shape"))]]


# ---- Resampling


def _scaled(size: Dim, scale: float | None) -> Any:
    """Runtimes multiply in float32 and ONNX's inference in float64, which can differ by a pixel."""
    if scale is None or scale == int(scale):
        return None if scale is None else size * int(scale)
    return int(np.float32(size) * np.float32(scale)) if isinstance(size, int) else None


def _resize(node: Operands) -> Shapes:
    shape, scales = node.shape(), node.entries("scales")
    axes, wanted = node.static("axes", range(len(shape))), lengths(node.entries("sizes", []))
    if wanted and node.static("keep_aspect_ratio_policy", "stretch") != "stretch":
        wanted = [UNPREDICTABLE] * len(wanted)
    elif not wanted and not scales:
        raise Undetermined
    elif not wanted and node.static("coordinate_transformation_mode") == "tf_crop_and_resize":
        roi = node.entries("roi") or [None] * 2 * len(scales)  # only some runtimes scale the region's length
        whole = [(start, end) == (0, 1) for start, end in zip(roi, roi[len(scales) :])]
        wanted = [_scaled(shape[a], s) if is_whole else UNPREDICTABLE for a, s, is_whole in zip(axes, scales, whole)]
    elif not wanted:
        wanted = [_scaled(shape[axis], scale) for axis, scale in zip(axes, scales)]
    for axis, size in zip(axes, wanted):
        shape[axis] = size
    return [shape]


def _center_crop_pad(node: Operands) -> Shapes:
    shape = node.shape()
    for axis, size in zip(node.static("axes", range(len(shape))), lengths(node.entries("shape"))):
        shape[axis] = size
    return [shape]


def _affine_grid(node: Operands) -> Shapes:
    batch, _, *spatial = lengths(node.entries("size"))
    return [[batch, *spatial, len(spatial)]]


def _depth_to_space(node: Operands) -> Shapes:
    (batch, channels, height, width), block = node.shape(), node.static("blocksize")
    return [[batch, channels // block**2, height * block, width * block]]


def _space_to_depth(node: Operands) -> Shapes:
    (batch, channels, height, width), block = node.shape(), node.static("blocksize")
    return [[batch, channels * block**2, height // block, width // block]]


# ---- Transforms


def _dft(node: Operands) -> Shapes:
    shape, inverse, onesided = node.shape(), node.static("inverse"), node.static("onesided")
    shape[-1] = 1 if inverse and onesided else 2
    axis = node.entries("axis", -2)
    axis = axis[0] if isinstance(axis, list) else axis
    if not isinstance(axis, int):
        return [[*[UNPREDICTABLE] * (len(shape) - 1), shape[-1]]]
    (n,) = node.entries("dft_length", [2 * (shape[axis] - 1) if inverse and onesided else shape[axis]])
    shape[axis] = UNPREDICTABLE if n is None else length(n // 2 + 1 if onesided and not inverse else n)
    return [shape]


def _stft(node: Operands) -> Shapes:
    (batch, samples, *_), (step,) = node.shape(), node.entries("frame_step")
    has_window = len(node.inputs) > 2 and node.inputs[2] is not None
    (n,) = node.shape(2) if has_window else node.entries("frame_length", [samples])
    frames = UNPREDICTABLE if None in (n, step) else length((samples - n) // step + 1)
    return [[batch, frames, UNPREDICTABLE if n is None else length(n // 2 + 1 if node.static("onesided") else n), 2]]


IMAGE_SHAPES: dict[str, Callable[[Operands], Shapes]] = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    "AffineGrid": _affine_grid,
    "CenterCropPad": _center_crop_pad,
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvInteger": _conv,
    "ConvTranspose": _conv_transpose,
    "DeformConv": lambda node: [[node.shape()[0], node.shape(1)[0], *node.shape(2)[2:]]],
    "DepthToSpace": _depth_to_space,
    "DFT": _dft,
    "MaxUnpool": _max_unpool,
    "QLinearConv": lambda node: _conv(node, 3),
    "Resize": _resize,
    "SpaceToDepth": _space_to_depth,
    "STFT": _stft,
    "Upsample": _resize,
}
