"""Pools, resampling and Fourier operators with random attributes, against differences of onnxruntime's results."""

import numpy as np
import onnx
import pytest
from random_nodes import SPATIAL, Draw, build
from support import run, session

import rewriter


def runnable(node, symbolic, fed_settings):
    """The model with its output declared, or None where onnxruntime rejects the draw or gives no finite result."""
    model, feed, data = build(node, symbolic, fed_settings)
    try:
        y = run(model, feed)["y"]
    except Exception:
        return None
    if y.size == 1 or not (np.abs(y) < 1e30).all():  # a single number would be taken for the loss
        return None
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * y.ndim))
    return model, feed, data, y


def assert_slopes(forward, feed, gradients, draw, label):
    """`forward` maps a feed to a number. One step may cross a kink, so the better of two counts."""
    for name, gradient in gradients.items():
        assert gradient.shape == feed[name].shape, label
        direction = draw.uniform(gradient.shape, -1, 1)
        moved = [[forward({**feed, name: np.asarray(feed[name] + s * direction)}) for s in (h, -h)] for h in STEPS]
        slopes = [(up - down) / (2 * h) for (up, down), h in zip(moved, STEPS)]
        error = min(abs(float((gradient * direction).sum()) - slope) for slope in slopes)
        assert error <= 5e-3 * (1 + np.linalg.norm(gradient)), f"{name} of {label}: {slopes}, off by {error}"


STEPS = (4e-3, 5e-4)


def is_misread(node):
    """Whether onnxruntime departs from ONNX here, so that `apply` may respell the node and change its result."""
    settings = node.attributes
    if node.operator == "DFT":
        return settings["inverse"] and settings["onesided"] and node.inputs[1] is not None
    return "SAME" in settings.get("auto_pad", "") and max(settings.get("dilations", [1])) > 1


def differentiated(operator, seed):
    """The draw, its model, the result of `apply`, a feed for that, and the names of the inputs; or None."""
    draw = Draw(operator, seed)
    node = SPATIAL[operator](draw)
    if (found := runnable(node, symbolic=seed % 2, fed_settings=seed % 4 > 1)) is None:
        return None
    model, feed, data, y = found
    label = f"{node}, seed {seed}"
    value = run(rewriter.apply(model, wrt=data, loss="y"), feed)["y"] if is_misread(node) else y
    first, feed = rewriter.apply(model, wrt=data), {**feed, "y_grad": draw.uniform(value.shape, -1, 1)}
    results = run(first, feed)
    np.testing.assert_allclose(results["y"], value, rtol=1e-4, atol=1e-4, err_msg=label)
    return draw, label, model, first.to_proto(), feed, {name: results[f"{name}_grad"] for name in data}


def names_axes(node):
    """Then the operands do not imply the rank."""
    return "axes" in node.attributes or (node.operator == "Pad" and node.inputs[3] is not None)


def check(operator, seed):
    """Whether the draw could be checked."""
    if (found := differentiated(operator, seed)) is None:
        return False
    draw, label, _, first, feed, gradients = found
    opened = session(first)
    assert_slopes(
        lambda at: (np.float64(opened.run(["y"], at)[0]) * feed["y_grad"]).sum(), feed, gradients, draw, label
    )
    return True


def check_higher(operator, seed):
    if (found := differentiated(operator, seed)) is None:
        return False
    draw, label, model, first, feed, gradients = found
    tangents = {name: draw.uniform(gradient.shape, -1, 1) for name, gradient in gradients.items()}

    given = {value.name: feed[value.name] for value in model.graph.input}
    pushed = run(
        rewriter.apply(model, wrt=list(tangents), jvp=True), given, **{f"{k}_tangent": v for k, v in tangents.items()}
    )
    pulled = sum((gradients[name] * tangent).sum() for name, tangent in tangents.items())
    assert (pushed["y_tangent"] * feed["y_grad"]).sum() == pytest.approx(pulled, rel=1e-3, abs=1e-3), label

    for name, tangent in tangents.items():
        first.graph.initializer.append(onnx.numpy_helper.from_array(tangent, f"{name}_along"))
        first.graph.node.append(onnx.helper.make_node("Mul", [f"{name}_grad", f"{name}_along"], [f"{name}_part"]))
        first.graph.node.append(onnx.helper.make_node("ReduceSum", [f"{name}_part"], [f"{name}_sum"], keepdims=0))
    first.graph.node.append(onnx.helper.make_node("Sum", [f"{name}_sum" for name in tangents], ["loss"]))
    first.graph.output.append(onnx.helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    again, opened = run(rewriter.apply(first, wrt=[*tangents, "y_grad"]), feed), session(first)

    def slope_along_tangents(at):
        found = opened.run([f"{name}_grad" for name in tangents], at)
        return sum((np.float64(gradient) * tangent).sum() for gradient, tangent in zip(found, tangents.values()))

    curvatures = {name: again[f"{name}_grad2"] for name in tangents} | {"y_grad": again["y_grad_grad"]}
    assert_slopes(slope_along_tangents, feed, curvatures, draw, label)
    return True


@pytest.mark.parametrize("operator", SPATIAL)
def test_gradient(operator):
    count = 4 if operator.startswith("Global") else 32 if operator == "Resize" else 12
    assert sum(check(operator, seed) for seed in range(count)) >= count // 2


@pytest.mark.parametrize("operator", SPATIAL)
def test_forward_mode_and_second_derivative(operator):
    assert sum(check_higher(operator, seed) for seed in range(4)) >= 1


@pytest.mark.parametrize("operator", [operator for operator in SPATIAL if operator != "DFT"])
def test_operand_of_unknown_rank(operator):
    """Exporters leave such tensors behind an If, or a Reshape to a computed shape."""
    nodes = {seed: SPATIAL[operator](Draw(operator, seed)) for seed in range(1, 80, 4)}
    draws = (differentiated(operator, seed) for seed, node in nodes.items() if not names_axes(node))
    _, label, model, _, feed, gradients = next(filter(None, draws))
    model.graph.node[0].input[0] = "hidden"
    model.graph.node.insert(0, onnx.helper.make_node("Reshape", ["x0", "sizes"], ["hidden"]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("sizes", onnx.TensorProto.INT64, ["rank"]))
    found = run(rewriter.apply(model, wrt=["x0"]), feed, sizes=feed["x0"].shape)
    np.testing.assert_allclose(found["x0_grad"], gradients["x0"], rtol=1e-4, atol=1e-5, err_msg=label)
