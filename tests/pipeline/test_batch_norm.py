"""BatchNormalization: its modes, its running statistics, and the forms in which exporters write it."""

import numpy as np
import pytest
from support import central_differences, model, normal, run

import rewriter

X, T, SCALE, BIAS, MEAN = (normal(*s, seed=i, dtype=np.float64) for i, s in enumerate([(6, 2, 3)] * 2 + [(2,)] * 3))
STORED = {"scale": SCALE, "bias": BIAS, "mean": MEAN, "var": np.array([0.5, 2.0])}
ONES, ZEROS = np.ones(2), np.zeros(2)
FORMS = {
    "inference": (18, "y = BatchNormalization<momentum=0.75>"),
    "training": (15, "y, m, v = BatchNormalization<momentum=0.75, training_mode=1>"),
    "old inference": (9, "y = BatchNormalization<momentum=0.75>"),
    "five outputs": (12, "y, m, v, saved_m, saved_v = BatchNormalization<momentum=0.75>"),
    "oldest five outputs": (7, "y, m, v, saved_m, saved_v = BatchNormalization<momentum=0.75>"),
}


def network(body, opset=18, outputs="", **stored):
    tail = "q = Mul(y, t) loss = ReduceSum<keepdims=0>(q)"
    return model(f"g (double[N,2,3] x, double[N,2,3] t) => (double loss{outputs}) {{ {body} {tail} }}", opset, **stored)


def normalised(x, scale, bias, mean=None, var=None):
    mean, var = (x.mean((0, 2)), x.var((0, 2))) if mean is None else (mean, var)
    return (x - mean[:, None]) / np.sqrt(var[:, None] + 1e-5) * scale[:, None] + bias[:, None]


def moved(mean, var, x, momentum):
    return [momentum * old + (1 - momentum) * new for old, new in ((mean, x.mean((0, 2))), (var, x.var((0, 2))))]


@pytest.mark.parametrize("mode", [None, "train", "eval"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_mode(form, mode):
    opset, call = FORMS[form]
    proto = network(f"{call}(x, scale, bias, mean, var)", opset, **STORED)
    trains = mode == "train" or (mode is None and "inference" not in form)
    report = rewriter.apply(proto, mode=mode).report
    assert report.wrt == ["scale", "bias"]
    assert report.left_out == dict.fromkeys(["mean", "var"], "running statistics")
    assert report.updates == ({"mean": "mean_next", "var": "var_next"} if trains else {})
    result, feed = rewriter.apply(proto, mode=mode, wrt=["x", "scale"]), {"x": X, "t": T, "scale": SCALE}
    found = run(result, feed)
    np.testing.assert_allclose(
        found["loss"], (T * normalised(X, *list(STORED.values())[: 2 if trains else 4])).sum(), 1e-6
    )
    for name in ("x", "scale"):
        np.testing.assert_allclose(found[f"{name}_grad"], central_differences(result, feed, name), atol=1e-5)
    if trains:
        again = run(result, feed, mean=found["mean_next"], var=found["var_next"])
        expected = moved(*moved(MEAN, STORED["var"], X, 0.75), X, 0.75)
        np.testing.assert_allclose([again["mean_next"], again["var_next"]], expected, 1e-6)


def test_the_statistics_are_stop_edges():
    result = rewriter.apply(
        network(f"{FORMS['training'][1]}(x, scale, bias, mean, var)", **STORED), wrt=["mean", "bias"]
    )
    assert not run(result, x=X, t=T)["mean_grad"].any() and "mean" in result.report.warnings[0]


def test_the_models_own_statistics_stay_outputs():
    body = f"{FORMS['five outputs'][1]}(x, scale, bias, mean, var)"
    found = run(rewriter.apply(network(body, 12, ", double[2] m, double[2] v", **STORED)), x=X, t=T)
    np.testing.assert_allclose([found["m"], found["v"]], moved(MEAN, STORED["var"], X, 0.75), 1e-6)
    np.testing.assert_array_equal(found["m"], found["mean_next"])


def test_statistics_in_constant_nodes_or_behind_a_read():
    body = """mean = Constant<value = double[2] {1, 2}>() read = Identity(var)
        y = BatchNormalization<momentum=0.75>(x, scale, bias, mean, read)"""
    found = run(rewriter.apply(network(body, scale=SCALE, bias=BIAS, var=ONES), mode="train"), x=X, t=T)
    np.testing.assert_allclose([found["mean_next"], found["var_next"]], moved(np.array([1, 2]), ONES, X, 0.75), 1e-6)


TWO_LAYERS = "h = BatchNormalization<momentum=0.75>(x, {}) e = Exp(h) y = BatchNormalization<momentum=0.75>(e, {})"


def assert_two_layers(result, first, second):
    found = run(result, x=X, t=T)
    for (mean, var), x in ((first, X), (second, np.exp(normalised(X, ONES, ZEROS)))):
        np.testing.assert_allclose(
            [found[f"{mean}_next"], found[f"{var}_next"]], moved(ZEROS, ONES, x, 0.75), 1e-6, 1e-9
        )
    return found


def test_tensors_that_an_exporter_merged_through_identity_nodes():
    """PyTorch keeps the first of all equal tensors. In a fresh model those are a scale and a bias."""
    layers = TWO_LAYERS.format("s1, b1, m1, v1", "s2, b2, m2, v2")
    sources = {"v1": "s1", "s2": "s1", "v2": "s1", "m1": "b1", "b2": "b1", "m2": "m1"}
    merged = network(" ".join(f"{a} = Identity({b})" for a, b in sources.items()) + layers, s1=ONES, b1=ZEROS)
    apart = network(layers, s1=ONES, b1=ZEROS, **{name: ONES * (name[0] in "sv") for name in sources})
    found = assert_two_layers(rewriter.apply(merged, mode="train"), ("m1", "v1"), ("m2", "v2"))
    np.testing.assert_equal(found, run(rewriter.apply(apart, mode="train"), x=X, t=T))
    np.testing.assert_equal(*(run(rewriter.apply(proto), x=X, t=T, s1=SCALE) for proto in (merged, apart)))


def test_tensors_that_an_exporter_merged_without_a_trace():
    proto = network(TWO_LAYERS.format("s, b, m, s", "s2, b2, m, s"), s=ONES, b=ZEROS, m=ZEROS, s2=SCALE, b2=BIAS)
    result = rewriter.apply(proto, mode="train")
    assert_two_layers(result, ("m", "s_statistic"), ("m_statistic", "s_statistic_2"))
    assert result.report.wrt == ["s", "b", "s2", "b2"]


def test_a_layer_that_is_called_twice_updates_its_statistics_twice():
    proto = network(TWO_LAYERS.format(*["scale, bias, mean, var"] * 2), **STORED)
    found = run(rewriter.apply(proto, mode="train"), x=X, t=T)
    expected = moved(*moved(MEAN, STORED["var"], X, 0.75), np.exp(normalised(X, SCALE, BIAS)), 0.75)
    np.testing.assert_allclose([found["mean_next"], found["var_next"]], expected, 1e-6)
