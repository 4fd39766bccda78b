"""Conv, ConvTranspose and the norms against PyTorch, through the general rules and through each fast one."""

import numpy as np
import pytest
import torch
from support import model, normal, run
from torch.nn import functional as F
from torch_reference import SIZES, agree, real

import rewriter

CONV = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def random_geometry(seed):
    rng = np.random.default_rng(seed)
    n, group = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 3]))
    kernel, strides, dilations = (rng.integers(1, top, n).tolist() for top in (4, 4, 3))
    channels = [int(c) for c in rng.choice([1, 1, 2, 8], 2)]
    sizes = [(k - 1) * d + int(rng.integers(1, 6)) for k, d in zip(kernel, dilations)]
    return n, group, kernel, strides, dilations, rng.integers(0, 3, 2 * n).tolist(), channels, sizes


def torch_pads(pads):
    return [p for pair in reversed(list(zip(pads, pads[len(pads) // 2 :]))) for p in pair]


@pytest.mark.parametrize("seed", range(18))
def test_conv(seed):
    n, group, kernel, strides, dilations, pads, (inner, outer), sizes = random_geometry(seed)
    weight = normal(outer * group, inner, *kernel) / 4
    agree(
        f"y = Conv <group={group}, strides={strides}, dilations={dilations}, pads={pads}> (x, w, b)",
        lambda x, w, b: CONV[n](F.pad(x, torch_pads(pads)), w, b, strides, 0, dilations, group),
        {"x": normal(2, inner * group, *sizes), "w": weight, "b": normal(outer * group)},
        sizes=SIZES[seed % 2] if seed < 12 else "static",
    )


@pytest.mark.parametrize("seed", range(10))
def test_conv_transpose(seed):
    n, group, kernel, strides, dilations, pads, (inner, outer), sizes = random_geometry(seed)
    extra, sizes = [s - 1 for s in strides], [size + 4 for size in sizes]
    settings = f"group={group}, strides={strides}, dilations={dilations}, pads={pads}, output_padding={extra}"
    agree(
        f"y = ConvTranspose <{settings}> (x, w)",
        lambda x, w: F.pad(
            TRANSPOSED[n](x, w, None, strides, 0, extra, group, dilations), [-p for p in torch_pads(pads)]
        ),
        {"x": normal(1, inner * group, *sizes), "w": normal(inner * group, outer, *kernel) / 4},
        sizes=SIZES[seed % 2],
    )


@pytest.mark.parametrize(
    ("rule", "x", "w", "stride", "pad", "group"),
    [
        ("conv_input_winograd", (32, 7, 10), (40, 32, 3, 3), 1, 1, 1),
        ("conv_weight_winograd", (33, 14, 17), (32, 33, 3, 3), 1, 1, 1),
        ("conv_weight_winograd", (32, 13, 13), (32, 32, 3, 3), 1, 0, 1),
        ("conv_weight_small_plane", (5, 4, 5), (80, 5, 3, 3), 2, 1, 1),
        ("conv_weight_by_taps", (8, 9, 7), (4, 8, 3, 3), 2, 1, 1),
        ("conv_weight_pointwise", (6, 5, 5), (4, 6, 1, 1), 2, 0, 1),
        ("conv_input_banded", (4, 8, 7), (4, 1, 3, 3), 2, 1, 4),
        ("conv_weight_banded", (4, 9, 9), (4, 1, 5, 5), 3, 2, 4),
        ("conv_weight_banded", (3, 6, 30), (3, 1, 7, 7), 1, 3, 3),
        ("conv_weight_depthwise", (4, 7, 7), (4, 1, 3, 3), 2, 1, 4),
    ],
)
def test_each_fast_formula_with_any_batch_size(rule, x, w, stride, pad, group):
    node = f"y = Conv <group={group}, strides={[stride] * 2}, pads={[pad] * 4}> (x, w)"
    forward = model(f"g (float[N, {x[0]}, {x[1]}, {x[2]}] x) => (float[N, ?, ?, ?] y) {{ {node} }}", w=normal(*w))
    result = rewriter.apply(forward, wrt=["x", "w"])
    assert rule in result.report.rules
    for batch in (1, 3):
        tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (normal(batch, *x), normal(*w))]
        y = F.conv2d(*tensors, None, stride, pad, 1, group)
        found = run(result, x=normal(batch, *x), y_grad=normal(*y.shape, seed=1))
        for name, expected in zip(
            "xw", torch.autograd.grad(y, tensors, torch.tensor(normal(*y.shape, seed=1)).double())
        ):
            np.testing.assert_allclose(found[f"{name}_grad"], expected, atol=1e-5 * expected.abs().max().item())


STATISTICS = {"mean": normal(6), "var": np.abs(normal(6, seed=1)) + 0.5}


@pytest.mark.parametrize("sizes", SIZES[:2])
@pytest.mark.parametrize("channels", [2, 4])
def test_conv_then_batch_norm_then_relu6(sizes, channels):
    agree(
        """c = Conv (x, w)  n, m, v = BatchNormalization <training_mode=1> (c, scale, bias, mean, var)
           y = Clip (n, lo, hi)""",
        lambda x, w, scale, bias: F.relu6(F.batch_norm(F.conv2d(x, w), None, None, scale, bias, True)),
        {
            "x": normal(3, channels, 3, 2) + 1,
            "w": normal(6, channels, 1, 1),
            "scale": normal(6) * 3,
            "bias": normal(6) + 3,
        },
        {**STATISTICS, "lo": np.float32(0), "hi": np.float32(6)},
        sizes=sizes,
    )


def rms_norm(x, scale, bias):
    return F.rms_norm(x, [4], scale, 1e-5) + bias


@pytest.mark.parametrize("sizes", SIZES[:2])
@pytest.mark.parametrize(
    ("nodes", "formula", "width", "make"),
    [
        ("y = LayerNormalization (x, s, b)", lambda x, s, b: F.layer_norm(x, [4], s, b), 4, normal),
        ("n = RMSNormalization (x, s)  y = Add (n, b)", rms_norm, 4, normal),
        ("y = InstanceNormalization (x, s, b)", lambda x, s, b: F.instance_norm(x, weight=s, bias=b), 6, normal),
        ("y = GroupNormalization <num_groups=2> (x, s, b)", lambda x, s, b: F.group_norm(x, 2, s, b), 6, normal),
        (
            "n = Mul (x, s)  m = Add (n, b)  y = LpNormalization (m)",
            lambda x, s, b: F.normalize(x * s + b, dim=-1),
            4,
            real,
        ),
    ],
)
def test_norms(nodes, formula, width, make, sizes):
    agree(nodes, formula, {"x": make(2, 6, 4), "s": make(width), "b": make(width, seed=1)}, opset=23, sizes=sizes)


@pytest.mark.parametrize("opset", [18, 20])
def test_spelt_out_layers_are_recognised(opset):
    nodes = """m = ReduceMean (x, last)  d = Sub (x, m)  q = Pow (d, two)  v = ReduceMean (q, last)  e = Add (v, eps)
        r = Sqrt (e)  u = Div (d, r)  t = Mul (u, s)  n = Add (t, b)
        z = Div (n, root)  f = Erf (z)  p = Add (f, one)  h = Mul (n, p)  a = Mul (h, half)  y = MatMul (a, w)"""
    numbers = {"two": 2, "eps": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}
    constants = {"last": np.array([-1]), **{name: np.float32(value) for name, value in numbers.items()}}
    feed = {"x": normal(2, 3, 4), "s": normal(4), "b": normal(4, seed=1), "w": normal(4, 2)}
    agree(nodes, lambda x, s, b, w: F.gelu(F.layer_norm(x, [4], s, b)) @ w, feed, constants, opset=opset)
    forward = model(
        f"g (float[2, 3, 4] x) => (float[2, 3, 2] y) {{ {nodes} }}", opset, **constants, **dict(list(feed.items())[1:])
    )
    assert {"spelt_layer_norm", "spelt_gelu"} <= set(rewriter.apply(forward).report.rules)
    assert "spelt_gelu" not in rewriter.apply(forward, stop="f").report.rules


def test_batch_norm_layers_do_not_share_their_statistics():
    """onnxruntime writes the statistics over the node's inputs, so two layers must never be given one tensor."""
    nodes = """a, m1, v1 = BatchNormalization <training_mode=1> (x, s, s, mean, var)  t = Exp (a)
        y, m2, v2 = BatchNormalization <training_mode=1> (t, s, s, mean2, var2)"""
    agree(
        nodes,
        lambda x, s: F.batch_norm(F.batch_norm(x, None, None, s, s, True).exp(), None, None, s, s, True),
        {"x": normal(5, 6), "s": normal(6) / 2},
        {**STATISTICS, "mean2": STATISTICS["mean"], "var2": STATISTICS["var"]},
    )
