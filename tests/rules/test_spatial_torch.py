"""Pools, resampling and Fourier operators against PyTorch, with every size symbolic."""

import numpy as np
import onnx
import pytest
from random_nodes import Node, build, floats, ints
from support import model, normal, run

import rewriter

torch = pytest.importorskip("torch")
F = torch.nn.functional

LINE, IMAGE, VOLUME = normal(2, 3, 11), normal(2, 3, 7, 6), normal(1, 2, 4, 5, 4)
TIED = np.round(IMAGE)
GRID = normal(2, 4, 3, 2)
CORNERS = np.float32([[[[-1, -1], [1, -1], [0, 0]], [[-1, 1], [1, 1], [3, -3]]]] * 2)


def pool(operator, x, k, s, p, **more):
    n = x.ndim - 2
    return Node(operator, [x], {"kernel_shape": [k] * n, "strides": [s] * n, "pads": [p] * 2 * n} | more)


def resize(x, size, mode, mapping, **more):
    settings = {"mode": mode, "coordinate_transformation_mode": mapping, "axes": list(range(2, x.ndim))}
    return Node("Resize", [x, None, None, ints(size)], settings | more)


def grid_sample(x, grid, mode, padding, aligned):
    node = Node("GridSample", [x, grid], {"mode": mode, "padding_mode": padding, "align_corners": aligned}, 20)
    name = mode if mode == "nearest" else f"bi{mode}"
    return node, lambda x, grid: F.grid_sample(x, grid, name, padding, bool(aligned))


def as_complex(x):
    return torch.view_as_complex(x.contiguous())


CASES = {
    "max-pool-ties": (pool("MaxPool", TIED, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "max-pool-dilated": (pool("MaxPool", LINE, 3, 1, 1, dilations=[2]), lambda x: F.max_pool1d(x, 3, 1, 1, 2)),
    "max-pool-ceil": (pool("MaxPool", VOLUME, 2, 2, 1, ceil_mode=1), lambda x: F.max_pool3d(x, 2, 2, 1, 1, True)),
    "average-blocks": (pool("AveragePool", IMAGE, 2, 2, 0), lambda x: F.avg_pool2d(x, 2)),
    "average-sliding": (pool("AveragePool", IMAGE, 3, 1, 1), lambda x: F.avg_pool2d(x, 3, 1, 1, False, False)),
    "average-ceil": (
        pool("AveragePool", IMAGE, 3, 2, 1, ceil_mode=1, count_include_pad=1),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True),
    ),
    "lp-pool": (pool("LpPool", IMAGE, 3, 2, 0), lambda x: F.lp_pool2d(x, 2, 3, 2)),
    "global-average": (Node("GlobalAveragePool", [VOLUME], {}), lambda x: F.adaptive_avg_pool3d(x, 1)),
    "global-max-ties": (Node("GlobalMaxPool", [TIED], {}), lambda x: F.adaptive_max_pool2d(x, 1)),
    "global-norm-of-zero": (
        Node("GlobalLpPool", [IMAGE * np.float32([1, 0, 1]).reshape(3, 1, 1)], {"p": 3}),
        lambda x: torch.linalg.vector_norm(x, 3, (2, 3), keepdim=True),
    ),
    "lrn": (Node("LRN", [IMAGE], {"size": 3, "alpha": 0.5}), lambda x: F.local_response_norm(x, 3, 0.5)),
    **{
        f"pad-{mode}": (
            Node("Pad", [IMAGE, ints([0, 0, 2, 1, 0, 0, 3, 4])], {"mode": mode}, 19),
            lambda x, name=name: F.pad(x, (1, 4, 2, 3), name),
        )
        for mode, name in {
            "constant": "constant",
            "reflect": "reflect",
            "edge": "replicate",
            "wrap": "circular",
        }.items()
    },
    "repeat": (
        Node("Resize", [IMAGE, None, floats([1, 1, 2, 3])], {}),
        lambda x: F.interpolate(x, scale_factor=(2, 3), mode="nearest-exact"),
    ),
    "nearest": (
        resize(IMAGE, [5, 8], "nearest", "asymmetric", nearest_mode="floor"),
        lambda x: F.interpolate(x, (5, 8)),
    ),
    "linear": (resize(LINE, [25], "linear", "half_pixel"), lambda x: F.interpolate(x, 25, mode="linear")),
    "trilinear": (
        resize(VOLUME, [3, 7, 6], "linear", "align_corners"),
        lambda x: F.interpolate(x, (3, 7, 6), mode="trilinear", align_corners=True),
    ),
    "bicubic": (resize(IMAGE, [9, 4], "cubic", "half_pixel"), lambda x: F.interpolate(x, (9, 4), mode="bicubic")),
    "antialias": (
        resize(IMAGE, [3, 2], "linear", "half_pixel", antialias=1, exclude_outside=1),
        lambda x: F.interpolate(x, (3, 2), mode="bilinear", antialias=True),
    ),
    "pixel-shuffle": (
        Node("DepthToSpace", [normal(2, 8, 2, 3)], {"blocksize": 2, "mode": "CRD"}),
        lambda x: F.pixel_shuffle(x, 2),
    ),
    "fold": (
        Node("Col2Im", [normal(2, 8, 12), ints([5, 4]), ints([2, 2])], {}),
        lambda x: F.fold(x, (5, 4), 2),
    ),
    **{
        f"grid-{mode}-{padding}": grid_sample(IMAGE, GRID, mode, padding, aligned)
        for aligned, mode in ((0, "linear"), (1, "cubic"), (0, "nearest"))
        for padding in ("zeros", "border", "reflection")
    },
    **{f"grid-corners-{p}": grid_sample(IMAGE, CORNERS, "linear", p, 1) for p in ("zeros", "border", "reflection")},
    "grid-volume": grid_sample(VOLUME, normal(1, 2, 3, 2, 3), "linear", "reflection", 1),
    "affine-grid": (
        Node("AffineGrid", [normal(2, 2, 3), ints([2, 1, 3, 4])], {}, 20),
        lambda theta: F.affine_grid(theta, (2, 1, 3, 4), align_corners=False),
    ),
    "rfft": (
        Node("DFT", [LINE[..., None], ints(8)], {"onesided": 1}, 20),
        lambda x: torch.view_as_real(torch.fft.rfft(x[..., 0], 8)),
    ),
    "irfft": (
        Node("DFT", [GRID, ints(9)], {"onesided": 1, "inverse": 1}, 20),
        lambda x: torch.fft.irfft(as_complex(x), 9)[..., None],
    ),
    "stft-as-exported": (
        Node("STFT", [LINE[0], ints(3), None, ints(4)], {}, 17),
        lambda x: torch.view_as_real(torch.stft(x, 4, 3, window=torch.ones(4), center=False, return_complex=True).mT),
    ),
    "stft": (
        Node("STFT", [LINE[0, ..., None], ints(2), normal(4)], {}, 17),
        lambda x, w: torch.view_as_real(torch.stft(x[..., 0], 4, 2, window=w, center=False, return_complex=True).mT),
    ),
}


def compare(node, reference, symbolic=True, dtype=np.float32):
    inputs = [item.astype(dtype) if isinstance(item, np.ndarray) else item for item in node.inputs]
    proto, feed, data = build(node._replace(inputs=inputs), symbolic)
    tensors = [torch.tensor(feed[name], dtype=torch.float64, requires_grad=True) for name in data]
    y = reference(*tensors)
    y.backward(torch.tensor(seed := normal(*y.shape, seed=1, dtype=dtype), dtype=torch.float64))
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", kind, [None] * y.ndim))
    found = run(rewriter.apply(proto, wrt=data), feed, y_grad=seed)
    tolerance = {np.float16: 2e-2, np.float32: 5e-5, np.float64: 1e-11}[dtype]
    np.testing.assert_allclose(found["y"], y.detach(), rtol=tolerance, atol=tolerance)
    for name, tensor in zip(data, tensors):
        np.testing.assert_allclose(found[f"{name}_grad"], tensor.grad, rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    compare(*CASES[name])


@pytest.mark.parametrize("name", ["max-pool-ties", "pad-reflect", "pixel-shuffle", "grid-cubic-reflection", "rfft"])
def test_float64(name):
    compare(*CASES[name], dtype=np.float64)


@pytest.mark.parametrize(
    "name", ["max-pool-ties", "average-sliding", "global-max-ties", "pad-edge", "linear", "bicubic"]
)
def test_float16(name):
    compare(*CASES[name], dtype=np.float16)


@pytest.mark.parametrize("name", ["max-pool-ceil", "average-ceil", "average-blocks", "repeat", "antialias", "irfft"])
def test_static_sizes(name):
    compare(*CASES[name], symbolic=False)


@pytest.mark.parametrize(
    "name", ["max-pool-ties", "average-blocks", "average-ceil", "global-average", "pad-edge", "repeat", "bicubic"]
)
def test_empty_batch(name):
    node, reference = CASES[name]
    compare(node._replace(inputs=[node.inputs[0][:0], *node.inputs[1:]]), reference)


@pytest.mark.parametrize("symbolic", [False, True])
def test_long_signal_is_resized_without_a_square_matrix(symbolic):
    node = Node("Resize", [normal(1, 1, 200_000), None, floats([1, 1, 2])], {"mode": "linear"})
    compare(node, lambda x: F.interpolate(x, scale_factor=2, mode="linear"), symbolic)


def test_window_that_ceil_mode_drops_does_not_upset_later_shapes():
    text = """g (float[2, 3, 5, 5] x) => (float[2, 3, 1, 1] y) {
        pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)
        bent = Tanh(pooled)
        y = GlobalAveragePool(bent)
    }"""
    x = torch.tensor(normal(2, 3, 5, 5), requires_grad=True)
    F.max_pool2d(x, 2, 2, 1, ceil_mode=True).tanh().mean((2, 3)).sum().backward()
    found = run(rewriter.apply(model(text), loss="y"), x=x.detach())
    np.testing.assert_allclose(found["x_grad"], x.grad, atol=1e-6)


def test_dilated_same_padding_follows_the_specification():
    node = Node("LpPool", [LINE], {"kernel_shape": [3], "dilations": [2], "auto_pad": "SAME_UPPER"})
    compare(node, lambda x: F.pad(x, (2, 2)).unfold(2, 5, 1)[..., ::2].norm(dim=-1), symbolic=False)
