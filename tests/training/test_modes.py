"""Train and eval mode, from the training graph to the exported model."""

import numpy as np
import onnx
import onnx.reference
import pytest
from support import command, model, normal, run
from training_support import assert_same, nodes, stored, trainer

import rewriter

torch = pytest.importorskip("torch")
F = torch.nn.functional

LAYER = {
    "scale": 1 + normal(4) / 4,
    "bias": normal(4, seed=1),
    "mean": normal(4, seed=2),
    "var": np.float32([1, 2, 3, 4]),
}
SWITCHES = {"ratio": np.float32(0.5), "on": np.bool_(True)}
TRAINING = "h, m, v = BatchNormalization<training_mode = 1>(z, scale, bias, mean, var)"
PLAIN = "h = BatchNormalization(z, scale, bias, mean, var)"


def network(middle, rows="n", opset=18, functions="", **more):
    text = f"g (float[{rows}, 4] x) => (float[{rows}, 4] y) {{ z = MatMul(x, w) {middle} y = Tanh(h) }} {functions}"
    return model(text, opset, domains=["local"] * bool(functions), **{"w": normal(4, 4), **LAYER, **more})


def data(rows=6):
    return {"x": 1 + normal(rows, 4), "labels": normal(rows, 4, seed=1)}


def reference(given, training):
    """PyTorch's gradients, and the running mean afterwards."""
    t = {name: torch.tensor(array, requires_grad=name not in ("mean", "var")) for name, array in LAYER.items()}
    t["w"] = torch.tensor(normal(4, 4), requires_grad=True)
    h = F.batch_norm(torch.tensor(given["x"]) @ t["w"], t["mean"], t["var"], t["scale"], t["bias"], training)
    F.mse_loss(torch.tanh(h), torch.tensor(given["labels"])).backward()
    return {name: t[name].grad for name in ("w", "scale", "bias")}, t["mean"].numpy()


def assert_held(trained, given):
    assert_same(trained.gradients(given), reference(given, False)[0], 1e-5)
    trained.step(given)
    assert_same(trained.statistics(), {name: LAYER[name] for name in ("mean", "var")})


@pytest.mark.parametrize("middle", [PLAIN, TRAINING])
def test_a_fixed_batch_of_one_value_uses_the_running_statistics_and_says_so(middle):
    with pytest.warns(UserWarning, match="one value for each channel"):
        assert_held(trainer(network(middle, 1), loss_fn="mse", mode="train"), data(1))


def test_a_short_batch_of_one_value_uses_the_running_statistics():
    trained = trainer(network(PLAIN), loss_fn="mse", mode="train")
    assert_same(trained.gradients(data(3)), reference(data(3), True)[0], 1e-5)
    assert_held(trained, data(1))


def test_an_image_of_one_pixel_leaves_the_running_statistics():
    text = "g (float[n, 4, h, v] x) => (float[n, 4, h, v] y) { y = BatchNormalization(x, scale, bias, mean, var) }"
    step = rewriter.apply(model(text, **LAYER), loss_fn="mse", mode="train")
    for width in (1, 2):
        x = normal(1, 4, 1, width)
        wanted = LAYER["var"] if width == 1 else 0.9 * LAYER["var"] + 0.1 * x.var((0, 2, 3))
        np.testing.assert_allclose(run(step, x=x, labels=x)["var_next"], wanted, rtol=1e-6)


@pytest.mark.parametrize(("middle", "mode"), [(PLAIN, "train"), (TRAINING, None)])
@pytest.mark.parametrize("freeze", [["mean", "var"], ["va*"]])
def test_a_layer_with_frozen_statistics_is_in_eval_mode(middle, mode, freeze):
    assert_held(trainer(network(middle), loss_fn="mse", mode=mode, freeze=freeze), data())
    step = rewriter.apply(network(middle), loss_fn="mse", mode=mode, freeze=freeze, optimizer="sgd")
    assert set(step.report.updates) == {"w", "scale", "bias"}


def test_freezing_one_layer_leaves_another_in_train_mode():
    middle = "a = BatchNormalization(z, scale, bias, mean2, var2) h = BatchNormalization(a, scale, bias, mean, var)"
    source = network(middle, mean2=normal(4), var2=np.ones(4, np.float32))
    assert set(rewriter.apply(source, loss_fn="mse", mode="train", freeze="*2").report.updates) == {"mean", "var"}


def test_statistics_that_the_graph_computes_are_not_switched():
    middle = "centre = Neg(opposite) h = BatchNormalization(z, scale, bias, centre, var)"
    source = network(middle, opposite=-LAYER["mean"])
    trained = trainer(source, loss_fn="mse", mode="train", wrt=["w", "scale", "bias"])
    assert_same(trained.gradients(data()), reference(data(), False)[0], 1e-5)


def test_statistics_in_another_shape_and_type_are_updated(tmp_path):
    middle = "flat = Squeeze(kept) centre = Cast<to = 1>(flat) h = BatchNormalization(z, scale, bias, centre, var)"
    trained = trainer(network(middle, kept=LAYER["mean"].astype(np.float64)[None]), loss_fn="mse", mode="train")
    gradients, mean = reference(data(), True)
    assert_same(trained.gradients(data()), gradients, 1e-5)
    trained.step(data())
    trained.export(tmp_path / "t.onnx")
    np.testing.assert_allclose(stored(tmp_path / "t.onnx")["kept"], mean[None], atol=1e-6)


DROPOUTS = {
    "graph": "h = Dropout(z, ratio, on)",
    "unread mask": "h, mask = Dropout<seed = 1>(z, ratio, on)",
    "function": "h = local.drop(z, ratio, on)",
    "branch": "h = If(on) <then_branch = a () => (float[n, 4] t) { d = Dropout(z, ratio, on) t = Relu(d) },"
    " else_branch = b () => (float[n, 4] e) { e = Neg(z) }>",
}
FUNCTIONS = """
    <domain: "local", opset_import: ["" : 18]> drop (a, p, is_on) => (b) { b = Dropout(a, p, is_on) }
    <domain: "local", opset_import: ["" : 18]> norm (a, s, c, m, v) => (b) {
        b, m2, v2 = BatchNormalization<training_mode = 1>(a, s, c, m, v) }"""


@pytest.mark.parametrize("place", DROPOUTS)
def test_a_stock_session_keeps_a_dropout_that_no_gradient_passes(place):
    functions = FUNCTIONS * (place == "function")
    source = network(DROPOUTS[place], functions=functions, w=np.abs(normal(4, 4)), **SWITCHES)
    y = run(rewriter.apply(source, no_grad=True, mode="train"), x=np.ones((1000, 4), np.float32))["y"]
    assert (y == 0).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("middle", "opset"),
    [
        *((middle, 18) for middle in DROPOUTS.values()),
        (DROPOUTS["graph"], 12),
        (TRAINING, 14),
        ("h = local.norm(z, scale, bias, mean, var)", 18),
        ("h, a, b, c, d = BatchNormalization(z, scale, bias, mean, var)", 11),
    ],
)
def test_an_exported_model_predicts_what_the_trainer_does(tmp_path, middle, opset):
    source = network(middle, opset=opset, functions=FUNCTIONS * ("local" in middle), **SWITCHES)
    trained, x = trainer(source, loss_fn="mse", lr=0.05), normal(3, 4, seed=3)
    for _ in range(3):
        trained.step(data())
    trained.export(tmp_path / "t.onnx")
    trained.save(tmp_path / "c")
    onnx.save(source, tmp_path / "m.onnx")
    command("export", tmp_path / "m.onnx", tmp_path / "c")
    for exported in (onnx.load(tmp_path / name) for name in ("t.onnx", "m.tuned.onnx")):
        onnx.checker.check_model(exported, full_check=True)
        assert exported.opset_import[0].version == opset
        got = (
            onnx.reference.ReferenceEvaluator(exported).run(None, {"x": x})[0]
            if "Norm" not in middle
            else run(exported, x=x)["y"]
        )
        np.testing.assert_allclose(got, trained.predict({"x": x})["y"], atol=1e-5)


def test_a_model_in_eval_mode_is_exported_with_its_own_nodes_and_functions(tmp_path):
    middle = "a = local.drop(z, ratio, on) b = Dropout(a, ratio, on) h = BatchNormalization(b, scale, bias, mean, var)"
    source = network(middle, functions=FUNCTIONS, ratio=np.float32(0.5), on=np.bool_(False))
    trainer(source, loss_fn="mse", mode="train").export(tmp_path / "t.onnx")
    exported = onnx.load(tmp_path / "t.onnx")
    assert nodes(exported) == nodes(source) and len(exported.functions) == 2
