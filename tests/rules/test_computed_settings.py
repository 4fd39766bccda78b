"""A bundled stop cuts only what is stored. A setting that the graph computes gets its true gradient."""

import io

import numpy as np
import onnx
import pytest
import torch
from layer_support import assert_higher_orders, assert_right, one_node
from onnx import helper
from support import model, normal, run

import rewriter
from rewriter.lang import bundle

IMAGE = normal(2, 2, 4, 5)
BOXES, OWNERS = np.float32([[0.33, 0.21, 4.42, 3.13], [2.23, 1.41, 6.34, 2.37]]), np.int64([1, 0])
LABELS = np.int64([[0, 2], [-1, 1], [2, 2]])
ROW = np.float32([0.7, 1.9])
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "axes": [2, 3], "extrapolation_value": 2.0}
WINDOW, SCALES = np.float32([0.11, 0.32, 0.83, 1.21]), np.float32([1.63, 0.71])


def computed(operator, inputs, edges, **settings):
    """One node, whose inputs at `edges` are made by a node before it."""
    source, feed = one_node(operator, inputs, **settings)
    for edge in edges:
        source.graph.node[-1].input[edge] = f"made{edge}"
        source.graph.node.insert(0, helper.make_node("Abs", [f"i{edge}"], [f"made{edge}"]))
    return source, feed


# For each bundled stop: a node, and the inputs that it cuts.
STOPS = {
    "batch_norm_mean": ("BatchNormalization", [IMAGE, ROW, ROW, ROW, ROW], [3], {}),
    "batch_norm_variance": ("BatchNormalization", [IMAGE, ROW, ROW, ROW, ROW], [4], {"epsilon": 0.1}),
    "class_weights": ("SoftmaxCrossEntropyLoss", [normal(3, 2), np.int64([0, 1, 1]), ROW], [2], {"reduction": "none"}),
    "dropout_ratio": ("Dropout", [IMAGE, np.float32(0.3), False], [1], {}),
    "region_boxes": ("RoiAlign", [IMAGE, BOXES, OWNERS], [1], {"output_height": 2}),
    "resize_settings": ("Resize", [IMAGE, None, SCALES], [2], {"mode": "linear", "axes": [2, 3]}),
}


def test_every_bundled_stop_is_audited_here():
    rules = (home.rules[name] for home in bundle.sets().values() for name in home.rules)
    assert {rule.name for rule in rules if rule.cut == "stop"} == set(STOPS)


@pytest.mark.parametrize("rule", STOPS)
def test_a_stop_cuts_a_stored_tensor_and_no_other(rule):
    operator, inputs, edges, settings = STOPS[rule]
    source, feed = one_node(operator, inputs, **settings)
    assert rewriter.apply(source, wrt=list(feed)).report.stops[f"i{edges[0]}"] == f"rule {rule}"
    source, feed = computed(operator, inputs, edges, **settings)
    wrt = ["i0", f"i{edges[0]}"]
    assert not rewriter.apply(source, wrt=wrt).report.stops
    assert_right(source, feed, wrt, step=5e-4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_batch_norm_without_running_statistics_agrees_with_pytorch(dynamo):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3, track_running_stats=False)).eval()
    x, seed = torch.tensor(IMAGE, requires_grad=True), normal(2, 3, 3, 4)
    net(x).backward(torch.tensor(seed))
    names, file = {"input_names": ["x"], "output_names": ["y"]}, io.BytesIO()
    if dynamo:
        source = torch.onnx.export(net, (x.detach(),), dynamo=True, verbose=False, **names).model_proto
    else:
        torch.onnx.export(net, (x.detach(),), file, dynamo=False, **names)
        source = onnx.load_from_string(file.getvalue())
    found = run(rewriter.apply(source, wrt="x"), x=IMAGE, y_grad=seed)
    np.testing.assert_allclose(found["x_grad"], x.grad, atol=1e-4)


def test_higher_orders_of_computed_statistics():
    assert_higher_orders(*computed("BatchNormalization", [IMAGE, ROW, ROW, ROW, ROW], [3, 4]))


def test_a_batch_norm_of_one_axis():
    assert_right(*computed("BatchNormalization", [normal(5), *[ROW[:1]] * 4], [3, 4]))


def test_in_training_mode_statistics_reach_only_their_next_values():
    source, feed = computed("BatchNormalization", [IMAGE, *[ROW] * 4], [3, 4], training_mode=1, momentum=0.8, outputs=3)
    found = run(rewriter.apply(source, wrt=["i3", "i4"]), feed, o0_grad=IMAGE, o1_grad=ROW, o2_grad=-ROW)
    np.testing.assert_allclose([found["i3_grad"], found["i4_grad"]], [0.8 * ROW, -0.8 * ROW], rtol=1e-6)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("operator", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
def test_class_weights(operator, reduction):
    inputs = [normal(3, 3, 2), LABELS, np.float32([0.5, 1.5, 0.8])]
    source, feed = computed(operator, inputs, [2], reduction=reduction, ignore_index=-1, symbolic=True)
    source.graph.node.append(helper.make_node("Mul", ["o0", "i0"] if reduction != "none" else ["o0", "o0"], ["y"]))
    source.graph.output[0].name = "y"  # of several elements, so that it takes a seed
    assert_right(source, feed)


def test_class_weights_get_zero_from_a_mean_over_no_label():
    source, feed = computed("SoftmaxCrossEntropyLoss", [normal(1, 2), np.int64([-1]), ROW], [2], ignore_index=-1)
    assert run(rewriter.apply(source, wrt="i2"), feed)["i2_grad"].tolist() == [0, 0]


def test_a_dropout_ratio_scales_what_is_kept():
    source, feed = computed("Dropout", [IMAGE, np.float32(0.25), True], [1], seed=3)
    found = run(rewriter.apply(source, wrt="i1"), feed, o0_grad=IMAGE)
    kept = IMAGE[found["o0"] != 0]
    np.testing.assert_allclose(found["i1_grad"], (kept * kept).sum() / 0.75**2, rtol=1e-5)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"sampling_ratio": 2, "spatial_scale": 0.8}, {"coordinate_transformation_mode": "output_half_pixel"}],
)
def test_boxes(mode, settings, symbolic):
    settings = {"mode": mode, "output_height": 2, "output_width": 3, "symbolic": symbolic, **settings}
    source, feed = computed("RoiAlign", [IMAGE, BOXES, OWNERS], [1], **settings)
    assert_right(source, feed, step=5e-4)
    assert "--stop" in " ".join(rewriter.apply(source, wrt="i1").report.notes)


@pytest.mark.parametrize("kernel", [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1}])
@pytest.mark.parametrize(
    "mapping", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
def test_scales(mapping, kernel):
    settings = {"coordinate_transformation_mode": mapping, "axes": [2, 3], "opset": 19, **kernel}
    assert_right(*computed("Resize", [IMAGE, None, SCALES], [2], **settings), step=5e-4)


def test_scales_that_leave_the_shape_change_nothing():
    assert_right(*computed("Resize", [IMAGE, None, np.float32([1.1, 1.05])], [2], mode="linear", axes=[2, 3]))


@pytest.mark.parametrize("sizes", [[3, 4], [1, 5]])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_window(mode, sizes):
    assert_right(*computed("Resize", [IMAGE, WINDOW, None, np.int64(sizes)], [1], mode=mode, **CROP), step=5e-4)


def test_scales_with_antialias_are_refused():
    source, _ = computed("Resize", [IMAGE, None, SCALES], [2], mode="linear", antialias=1, axes=[2, 3])
    with pytest.raises(rewriter.RewriterError, match=r"(?s)antialias.*--stop"):
        rewriter.apply(source, wrt="i2")


def test_what_a_setting_is_made_of_is_not_trained_by_default():
    text = """g (float[1,1,2,2] x) => (float[1,1,?,?] y) {
        h = Mul(x, w)  size = Shape <start=2> (h)  old = Cast <to=1> (size)  ratio = Div(target, old)
        scales = Concat <axis=0> (ones, ratio)  y = Resize <mode="linear"> (h, , scales) }"""
    report = rewriter.apply(model(text, w=normal(2, 2), ones=np.float32([1, 1]), target=np.float32([5, 7]))).report
    assert report.wrt == ["w"]
    assert report.left_out == {"ones": "settings of operators", "target": "settings of operators"}


def test_a_layer_that_makes_a_setting_is_trained():
    text = """g (float[2,2,4,5] x, float[2,3] u) => (float[2,2,1,1] y) {
        h = MatMul(u, w)  boxes = Add(h, b)  y = RoiAlign(x, boxes, owners) }"""
    assert rewriter.apply(model(text, w=normal(3, 4), b=BOXES[0], owners=OWNERS)).report.wrt == ["w", "b"]
