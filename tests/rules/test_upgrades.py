"""A model of an old opset computes the same after it is raised, and has the gradient of what it computed."""

import numpy as np
import onnx
import pytest
from random_nodes import ROUNDINGS, Draw, Node, build, floats, ints
from support import central_differences, model, normal, run

import rewriter

d = Draw("upgrades")
IMAGE, EMPTY = d.data(2, 2, 5, 4), floats([])


def statistics(*shape):
    return [d.data(*shape), d.data(*shape), floats(d.data(*shape)), floats(d.uniform(shape, 1, 2))]


def tf_resize(mode, rounding, by_sizes, **more):
    settings = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "mode": mode, "nearest_mode": rounding}
    amounts = [EMPTY, ints([2, 2, 3, 8])] if by_sizes else [floats([1, 1, 1.5, 0.5])]
    return Node("Resize", [IMAGE, EMPTY, *amounts], settings | more, 11)


NODES = [
    *(Node(name, [IMAGE], axis, 11) for name in ("Softmax", "LogSoftmax", "Hardmax") for axis in ({}, {"axis": -2})),
    Node("Split", [IMAGE], {"axis": -1}, 11, 2),
    Node("Split", [IMAGE], {"axis": 2, "split": [2, 0, 3]}, 7, 3),
    Node("Split", [d.data(0, 3)], {}, 13, 2),
    Node("Squeeze", [d.data(1, 3, 1, 2)], {"axes": [0]}, 7),
    Node("Unsqueeze", [IMAGE], {"axes": [4, 0]}, 11),
    Node("ReduceSum", [IMAGE], {"axes": [1, -1], "keepdims": 0}, 11),
    Node("ReduceMean", [IMAGE], {"axes": [2]}, 17),
    Node("Pad", [IMAGE], {"pads": [0, 0, 1, -1, 0, 1, 0, 2], "value": 1.5}, 7),
    Node("Pad", [IMAGE], {"pads": [0, 0, 1, 2, 0, 0, 0, 2], "mode": "reflect"}, 10),
    Node("Pad", [IMAGE, ints([0, 0, 1, 2, 0, 0, 0, 2]), d.data()], {}, 11),
    *(Node("Clip", [IMAGE], bounds, 7) for bounds in ({}, {"min": -0.5}, {"max": 0.3}, {"min": 0.0, "max": 1.0})),
    Node("Slice", [IMAGE], {"starts": [1, -3], "ends": [2**63 - 1, -1], "axes": [3, 2]}, 9),
    Node("Slice", [IMAGE], {"starts": [1], "ends": [5]}, 7),
    Node("TopK", [IMAGE], {"k": 2, "axis": 2}, 9, 2),
    Node("TopK", [IMAGE, ints([2])], {}, 10, 2),
    Node("OneHot", [ints([0, 1, 2, 5]), ints([3]), d.data(2)], {}, 9),
    Node("Scatter", [d.data(3, 2), ints([[2, 0]]), d.data(1, 2)], {}, 9),
    Node("Dropout", [IMAGE], {"ratio": 0.3}, 7),
    Node("Dropout", [IMAGE], {}, 10),
    Node("Gemm", [d.data(2, 3), d.data(4, 3), d.data(4)], {"transB": 1, "beta": 0.5}, 7),
    Node("AveragePool", [IMAGE], {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]}, 7),
    Node("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}, 7),
    Node("RoiAlign", [IMAGE, floats([[0.3, 0.4, 3.1, 2.2]]), ints([1])], {"output_height": 2}, 10),
    Node("BatchNormalization", [IMAGE, *statistics(2)], {"spatial": 1, "epsilon": 0.1}, 7),
    Node("BatchNormalization", [IMAGE, *statistics(2, 5, 4)], {"spatial": 0}, 7),
    Node("BatchNormalization", [IMAGE, *statistics(2)], {"momentum": 0.8}, 9, 5),
    *(Node("Upsample", [IMAGE], {"scales": [1, 1, 2, 1.5], "mode": mode}, 7) for mode in ("nearest", "linear")),
    *(Node("Upsample", [IMAGE, floats([1, 1, 1.7, 3])], {"mode": mode}, 9) for mode in ("nearest", "linear")),
    *(
        Node("Resize", [IMAGE, floats([1, 1, *scales])], {"mode": mode}, 10)
        for mode in ("nearest", "linear")
        for scales in ((2, 1.5), (0.7, 0.8), (0.7, 2.5))
    ),
    Node("Resize", [IMAGE, EMPTY, EMPTY, ints([2, 2, 3, 7])], {"mode": "cubic"}, 11),
    Node("Resize", [IMAGE, EMPTY, floats([1, 1, 2, 2])], {}, 12),
    *(tf_resize("nearest", rounding, by_sizes) for rounding in ROUNDINGS for by_sizes in (False, True)),
    Node("Affine", [IMAGE], {"alpha": 2.0, "beta": 1.0}, 7),
    Node("Scale", [IMAGE], {"scale": 2.0}, 7),
    Node("ImageScaler", [IMAGE], {"scale": 0.5, "bias": [1.0, 2.0]}, 8),
    Node("ScaledTanh", [IMAGE], {"alpha": 2.0, "beta": 0.5}, 7),
    Node("ParametricSoftplus", [IMAGE], {"alpha": 2.0, "beta": 0.5}, 7),
    Node("ThresholdedRelu", [IMAGE], {"alpha": 0.3}, 8),
    Node("LayerNormalization", [IMAGE, d.data(4), d.data(4)], {}, 12),
    tf_resize("linear", "floor", True),
    tf_resize("cubic", "floor", False),
    tf_resize("cubic", "floor", True, exclude_outside=1, cubic_coeff_a=-0.5),
]


def declare_outputs(proto, arrays):
    for value in proto.graph.output:
        array = arrays[value.name]
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, kind, [None] * array.ndim))


@pytest.mark.parametrize("open_form", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("node", NODES, ids=lambda node: f"{node.operator}-{node.opset}")
def test_values_and_gradient(node, open_form):
    old, feed, data = build(node, symbolic=open_form, fed_settings=open_form)
    declare_outputs(old, before := run(old, {name: array.copy() for name, array in feed.items()}))
    seeds = {name: np.zeros_like(array) for name, array in before.items() if array.dtype == np.float32}
    seeds["y"] = normal(*before["y"].shape)
    after = run(rewriter.apply(old, wrt=data), feed, **{f"{name}_grad": seed for name, seed in seeds.items()})
    for name, array in before.items():
        np.testing.assert_allclose(after[name], array, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)
    for name in data:
        direction = np.clip(normal(*feed[name].shape, seed=1), -1, 1)
        up, down = (run(old, {**feed, name: np.asarray(feed[name] + step * direction)})["y"] for step in (2e-3, -2e-3))
        slope = ((np.float64(up) - down) * seeds["y"]).sum() / 4e-3
        assert (after[f"{name}_grad"] * direction).sum() == pytest.approx(slope, rel=5e-3, abs=5e-3), name


@pytest.mark.parametrize("lengths", [None, [4, 2]])
@pytest.mark.parametrize("direction", [0, 1])
def test_scan_with_a_batch_axis(lengths, direction):
    old = model(
        f"""g (double[B, 3] start, double[B, T, 3] x, double[3] w) => (double loss, double[B, T, 3] ys) {{
            last, ys = Scan<num_scan_inputs=1, directions=[{direction}], body=b (double[3] s, double[3] t)
                    => (double[3] next, double[3] y) {{
                scaled = Mul(s, w)
                next = Add(scaled, t)
                y = Mul(next, s)
            }}>({"lengths" if lengths else '""'}, start, x)
            a = ReduceSum<keepdims=0>(ys)
            b = ReduceSum<keepdims=0>(last)
            loss = Mul(a, b)
        }}""",
        opset=8,
        **({"lengths": lengths} if lengths else {}),
    )
    feed = {"start": normal(2, 3, dtype=float), "x": normal(2, 4, 3, dtype=float), "w": normal(3, dtype=float)}
    after = run(rewriter.apply(old, wrt=list(feed)), feed)
    np.testing.assert_allclose(after["ys"], run(old, feed)["ys"])
    for name in feed:
        np.testing.assert_allclose(after[f"{name}_grad"], central_differences(old, feed, name), rtol=1e-5, atol=1e-6)


def forward(text, opset, **feed):
    """onnxruntime runs few operators from before opset 7, so those are compared with their definitions."""
    result = rewriter.apply(model(text, opset=opset), loss="y", wrt=["x"])
    return run(result, feed)


def test_dropout_mask_keeps_the_type_of_the_data():
    x = normal(3)
    found = forward("g (float[3] x) => (float[3] y) { kept, mask = Dropout(x) y = Mul(kept, mask) }", 7, x=x)
    np.testing.assert_array_equal(found["y"], x)


def test_clip_of_halves_accepts_the_largest_float32():
    text = "g (float16[3] x) => (float16[3] y) { y = Clip<min=0.0, max=3.4028234e38>(x) }"
    np.testing.assert_array_equal(forward(text, 9, x=np.float16([-1, 2, 60000]))["y"], [0, 2, 60000])


def test_empty_list_of_parts_splits_evenly():
    old, feed, _ = build(Node("Split", [IMAGE, ints([])], {}, 13, 2), symbolic=True)
    declare_outputs(old, before := run(old, feed))
    np.testing.assert_array_equal(run(rewriter.apply(old, loss="y"), feed)["y1"], before["y1"], strict=True)


def test_unused_old_node_does_no_harm():
    text = "g (float[4] x) => (float[4] y) { top, at = TopK<k=2>(x) y = Neg(x) }"
    np.testing.assert_array_equal(forward(text, 9, x=normal(4))["x_grad"], [-1] * 4)


X, V = normal(2, 3, 3), normal(3)


@pytest.mark.parametrize(
    ("opset", "nodes", "wanted"),
    [
        (6, "y = Add<broadcast=1, axis=1>(x, v)", X + V[:, None]),
        (6, "y = Mul<broadcast=1>(x, v)", X * V),
        (6, "y = PRelu(x, v)", np.where(X > 0, X, X * V[:, None])),
        (6, "y = Dropout<is_test=1>(x)", X),
        (6, "u = Abs(v) y = BatchNormalization<is_test=1>(x, v, v, v, u)",
            (X - V[:, None]) / np.sqrt(abs(V) + 1e-5)[:, None] * V[:, None] + V[:, None]),
        (5, "y = Selu(x)", 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
        (3, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "r = Relu<consumed_inputs=[0]>(x) y = Reshape<shape=[3, 0, 2]>(r)", np.maximum(X, 0).reshape(3, 3, 2)),
    ],
)  # fmt: skip
def test_before_opset_7(opset, nodes, wanted):
    text = f"g (float[2, 3, 3] x, float[3] v) => (float[A, B, C] y) {{ {nodes} }}"
    np.testing.assert_allclose(forward(text, opset, x=X, v=V)["y"], wanted, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [("y = Tile(x, x, x)", "Tile"), ("y = Pad<paddings=[1, 1]>(x)", "paddings"), ('y = Cast<to="FLOAT">(x)', "to")],
)
def test_what_cannot_be_raised_is_refused(nodes, message):
    with pytest.raises(rewriter.RewriterError, match=message):
        rewriter.apply(model(f"g (float[1] x) => (float[N] y) {{ {nodes} }}", opset=1))
