"""Seeded single-node models with random attributes, for tests of shapes and of gradients."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Node(NamedTuple):
    """An input is an array (fed), a `Setting`, or None (left out)."""

    operator: str
    inputs: list
    attributes: dict
    opset: int = 18
    outputs: int = 1

    def __str__(self):
        inputs = [getattr(item, "shape", item) for item in self.inputs]
        return f"{self.operator}-{self.opset}{inputs} {self.attributes}"


class Setting(NamedTuple):
    """An input that gets no gradient. It is stored in the model, or fed."""

    value: np.ndarray


def ints(values):
    return Setting(np.asarray(values, np.int64))


def floats(values):
    return Setting(np.asarray(values, np.float32))


def build(node, symbolic=False, fed_settings=False):
    """The model, its feed, and the names of the inputs that are not settings."""
    names, declared, stored, feed, data = [], [], [], {}, []
    for index, item in enumerate(node.inputs):
        names.append(name := "" if item is None else f"x{index}")
        is_setting = isinstance(item, Setting)
        if is_setting and not fed_settings:
            stored.append(numpy_helper.from_array(item.value, name))
        elif item is not None:
            feed[name] = array = item.value if is_setting else item
            shape = [f"{name}_{i}" for i in range(array.ndim)] if symbolic and not is_setting else array.shape
            declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
            data += [] if is_setting else [name]
    while names[-1:] == [""]:
        names.pop()
    results = ["y", *(f"y{i}" for i in range(1, node.outputs))]
    made = helper.make_node(node.operator, names, results, **node.attributes)
    graph = helper.make_graph([made], "test", declared, [onnx.ValueInfoProto(name=name) for name in results], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", node.opset)], ir_version=10), feed, data


class Draw:
    def __init__(self, *seed):
        self.rng = np.random.default_rng([part if isinstance(part, int) else sum(part.encode()) for part in seed])

    def int(self, low, high):
        """Both bounds are included."""
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def axes(self, rank, count=None):
        chosen = self.rng.permutation(rank)[: count or self.int(1, rank)]
        return [int(axis) - rank * self.int(0, 1) for axis in chosen]

    def uniform(self, shape, low, high):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def data(self, *shape):
        """Distinct values that are not near each other or zero, so that a small step crosses no kink."""
        count = int(np.prod(shape))
        spaced = (self.rng.permutation(count) - count // 2 + 0.4) * max(0.02, 3 / max(count, 1))
        return spaced.reshape(shape).astype(np.float32)

    def image(self, dimensions, low=1, high=6):
        return self.data(*self.ints(2, 1, 2), *self.ints(dimensions, low, high))


def window(d, n, dilated=True):
    kernel = d.ints(n, 1, 3)
    settings = {"kernel_shape": kernel, "strides": d.pick(kernel, [1] * n, d.ints(n, 1, 3))}
    if dilated and d.int(0, 2) == 0:
        settings["dilations"] = d.ints(n, 1, 2)
    padding = d.pick("none", "pads", "pads", "SAME_UPPER", "SAME_LOWER", "VALID")
    if padding == "pads":
        settings["pads"] = [d.int(0, k - 1) for k in kernel * 2]
    elif padding != "none":
        settings["auto_pad"] = padding
    return settings


def pool(operator, more):
    def draw(d):
        n, opset = d.int(1, 3), d.pick(18, 19, 22)
        settings = window(d, n, operator != "AveragePool" or opset > 18) | {"ceil_mode": d.int(0, 1)}
        return Node(operator, [d.image(n, 2, 7 - n // 2)], settings | more(d), opset)

    return draw


def max_unpool(d):
    x = d.image(n := d.int(1, 3), 1, 3)
    shape = [*x.shape[:2], *(2 * size for size in x.shape[2:])]
    indices = ints(d.rng.integers(0, np.prod(shape), x.shape))
    wanted = d.pick(None, ints([*shape[:-1], shape[-1] + 1]))
    return Node("MaxUnpool", [x, indices, wanted], {"kernel_shape": [2] * n, "strides": [2] * n})


def boxes(d, count):
    corner = d.uniform((count, 2), -2, 5)
    return np.concatenate([corner, corner + d.uniform((count, 2), -0.5, 7)], 1)


def max_roi_pool(d):
    x, count = d.image(2, 2), d.int(1, 3)
    regions = np.concatenate([d.rng.integers(0, len(x), (count, 1)), boxes(d, count)], 1)
    return Node(
        "MaxRoiPool", [x, floats(regions)], {"pooled_shape": d.ints(2, 1, 3), "spatial_scale": d.pick(1.0, 0.5)}
    )


def roi_align(d):
    x, count = d.image(2), d.int(0, 4)
    settings = {
        "mode": d.pick("avg", "max"),
        "coordinate_transformation_mode": d.pick("half_pixel", "output_half_pixel"),
        "output_height": d.int(1, 3),
        "output_width": d.int(1, 3),
        "sampling_ratio": d.int(0, 2),
        "spatial_scale": d.pick(1.0, 0.5, 0.7),
    }
    return Node("RoiAlign", [x, floats(boxes(d, count)), ints(d.ints(count, 0, len(x) - 1))], settings)


def pad(d):
    x = d.data(*d.ints(d.int(1, 4), 2, 5))
    axes = d.pick(None, d.axes(x.ndim))
    pads = d.ints(2 * len(axes or x.shape), -1, d.pick(1, 3))
    settings = {"mode": d.pick("constant", "reflect", "edge", "wrap")}
    return Node("Pad", [x, ints(pads), d.pick(None, d.data()), axes and ints(axes)], settings, 19)


def center_crop_pad(d):
    x = d.data(*d.ints(d.int(1, 3), 1, 6))
    axes = d.pick(None, d.axes(x.ndim))
    return Node("CenterCropPad", [x, ints(d.ints(len(axes or x.shape), 1, 6))], {"axes": axes} if axes else {})


def col2im(d):
    n = d.int(1, 3)
    image, block, pads = d.ints(n, 3, 5), d.ints(n, 1, 2), d.ints(2 * n, 0, 1)
    strides = d.ints(n, 1, 2)
    dilations = d.ints(n, 1, 2 if n == 2 else 1)  # with these, onnxruntime reads the wrong channel unless n is 2
    counts = [
        (image[i] + pads[i] + pads[n + i] - (block[i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in range(n)
    ]
    x = d.data(d.int(1, 2), d.int(1, 2) * int(np.prod(block)), int(np.prod(counts)))
    return Node("Col2Im", [x, ints(image), ints(block)], {"pads": pads, "strides": strides, "dilations": dilations})


def depth_to_space(d):
    b = d.int(1, 3)
    x = d.data(d.int(1, 2), d.int(1, 2) * b * b, *d.ints(2, 1, 3))
    return Node("DepthToSpace", [x], {"blocksize": b, "mode": d.pick("DCR", "CRD")})


def space_to_depth(d):
    b, mode = d.int(1, 3), d.pick({}, {"mode": "CRD"})
    x = d.data(*d.ints(2, 1, 2), d.int(1, 2) * b, d.int(1, 2) * b)
    return Node("SpaceToDepth", [x], {"blocksize": b} | mode, 28 if mode else 18)


MAPPINGS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def resize(d):
    mode = d.pick("nearest", "linear", "cubic")
    n = 2 if mode == "cubic" else d.pick(1, 2, 2, 3)
    x = d.image(n, 1, 9 - n)
    mapping = d.pick(*MAPPINGS, "tf_crop_and_resize")
    settings = {"mode": mode, "coordinate_transformation_mode": mapping, "nearest_mode": d.pick(*ROUNDINGS)}
    if mode != "nearest":
        settings["antialias"] = d.pick(0, 0, 1)
    if mode == "cubic":
        settings |= {"exclude_outside": d.int(0, 1), "cubic_coeff_a": d.pick(-0.5, -0.75)}
    lead = d.pick(0, 2)
    if not lead:
        settings["axes"] = [axis + 2 * (axis >= 0) for axis in d.axes(n, n)]
    roi = scales = sizes = None
    if mapping == "tf_crop_and_resize":
        roi = floats([*[0] * lead, *d.uniform(n, -0.2, 0.4), *[1] * lead, *d.uniform(n, 0.6, 1.2)])
        settings["extrapolation_value"] = 1.5
    if d.int(0, 1):
        choices = d.pick((1, 2, 3), (0.3, 0.5, 0.7, 1, 1.1, 1.5, 2, 2.4))
        scales = floats([1] * lead + [d.pick(*choices) for _ in range(n)])
    else:
        sizes = ints([*x.shape[:lead], *d.ints(n, 1, 8)])
        settings["keep_aspect_ratio_policy"] = "stretch" if lead else d.pick("stretch", "not_larger", "not_smaller")
        if settings["keep_aspect_ratio_policy"] != "stretch":  # onnxruntime then ignores a negative axis
            settings["axes"] = [axis % x.ndim for axis in settings["axes"]]
    return Node("Resize", [x, roi, scales, sizes], settings, 19)


def resize_other_layouts(d):
    """Channels last, and tensors without a batch."""
    mode = d.pick("nearest", "linear")
    changed = d.pick([0, 1, 1, 0], [1, 1], [1, 1, 1], [1] if mode == "nearest" else [0, 1])
    x = d.data(*d.ints(len(changed), 2, 4))
    scales = floats([d.pick(0.6, 1.2, 2, 2.5) if is_changed else 1 for is_changed in changed])
    return Node("Resize", [x, None, scales], {"mode": mode, "coordinate_transformation_mode": d.pick(*MAPPINGS)}, 19)


def grid_sample(d):
    n, opset = d.pick((2, 16), (2, 20), (3, 22))
    x, mode = d.image(n, 1, 4), d.pick("linear", "nearest", "cubic" if n == 2 else "linear")
    settings = {
        "mode": f"bi{mode}" if opset < 20 and mode != "nearest" else mode,
        "padding_mode": d.pick("zeros", "border", "reflection"),
        "align_corners": d.int(0, 1),
    }
    reach = d.pick(1.2, 4)
    return Node("GridSample", [x, d.uniform((len(x), *d.ints(n, 1, 2), n), -reach, reach)], settings, opset)


def affine_grid(d):
    n, batch = d.int(2, 3), d.int(1, 2)
    size = ints([batch, 3, *d.ints(n, 2, 4)])
    return Node("AffineGrid", [d.data(batch, n, n + 1), size], {"align_corners": d.int(0, 1)}, 20)


def deform_conv(d):
    batch, group, parts = d.ints(3, 1, 2)
    size, kernel, strides, dilations, pads = d.ints(2, 3, 4), *(d.ints(2, 1, 2) for _ in range(3)), d.ints(4, 0, 1)
    out = [(size[i] + pads[i] + pads[2 + i] - (kernel[i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in range(2)]
    taps = parts * kernel[0] * kernel[1]
    offset = (d.uniform((batch, 2 * taps, *out), 0.1, 0.9) + d.rng.integers(-2, 2, (batch, 2 * taps, *out))).astype("f")
    bias, mask = d.pick(None, d.data(2)), d.pick(None, d.data(batch, taps, *out))
    settings = {"group": group, "offset_group": parts, "strides": strides, "dilations": dilations, "pads": pads}
    return Node(
        "DeformConv", [d.data(batch, 2, *size), d.data(2, 2 // group, *kernel), offset, bias, mask], settings, 19
    )


def dft(d):
    inverse, onesided, opset = d.int(0, 1), d.int(0, 1), d.pick(17, 20)
    x = d.data(*d.ints(d.int(2, 3), 2, 6), 1 + inverse if onesided else d.int(1, 2))
    axis = d.pick(None, d.int(1, x.ndim - 2), d.int(1 - x.ndim, -2), 0)
    settings, length = {"inverse": inverse, "onesided": onesided}, d.pick(None, ints(d.int(1, 8)))
    if opset == 17:
        return Node("DFT", [x, length], settings | ({} if axis is None else {"axis": axis}), opset)
    return Node("DFT", [x, length, None if axis is None else ints(axis)], settings, opset)


def stft(d):
    onesided, length = d.int(0, 1), d.int(2, 6)
    x = d.data(d.int(1, 2), d.int(6, 12), 1 if onesided else d.int(1, 2))
    shape, stated = d.pick((d.data(length), None), (None, ints(length)), (d.data(length), ints(length)))
    return Node("STFT", [x, ints(d.int(1, 4)), shape, stated], {"onesided": onesided}, 17)


SPATIAL = {
    "MaxPool": pool("MaxPool", lambda d: {"storage_order": d.int(0, 1)}),
    "AveragePool": pool("AveragePool", lambda d: {"count_include_pad": d.int(0, 1)}),
    "LpPool": pool("LpPool", lambda d: {"p": d.int(1, 4)}),
    "GlobalAveragePool": lambda d: Node("GlobalAveragePool", [d.image(d.int(1, 3))], {}),
    "GlobalMaxPool": lambda d: Node("GlobalMaxPool", [d.image(d.int(1, 3))], {}),
    "GlobalLpPool": lambda d: Node("GlobalLpPool", [d.image(d.int(1, 3), 1, 3)], {"p": d.int(1, 4)}),
    "LRN": lambda d: Node(
        "LRN", [d.data(2, d.int(1, 6), 2, 2)], {"size": d.pick(1, 3, 5), "alpha": 0.7, "beta": 0.6, "bias": 1.5}
    ),
    "MaxUnpool": max_unpool,
    "MaxRoiPool": max_roi_pool,
    "RoiAlign": roi_align,
    "Pad": pad,
    "CenterCropPad": center_crop_pad,
    "Col2Im": col2im,
    "DepthToSpace": depth_to_space,
    "SpaceToDepth": space_to_depth,
    "Resize": resize,
    "Resize, other layouts": resize_other_layouts,
    "GridSample": grid_sample,
    "AffineGrid": affine_grid,
    "DeformConv": deform_conv,
    "DFT": dft,
    "STFT": stft,
}
