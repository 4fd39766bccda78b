"""Dropout that PyTorch's exporters spell out, and the draws that stay in eval mode."""

import copy
import warnings

import numpy as np
import onnx
import pytest
from support import command, model, normal, run
from training_support import trainer

import rewriter

torch = pytest.importorskip("torch")
nn = torch.nn

X = normal(6, 3, 2, 2)
SPELLINGS = {
    "scaled mask": lambda h, rows: h * h.new_empty(rows).bernoulli_(0.8).div_(0.8),
    "scaled product": lambda h, rows: h.new_empty(rows).bernoulli_(0.5) * h / 0.5,
    "floor": lambda h, rows: h.div(0.7) * (0.7 + torch.rand(rows)).floor(),
    "reciprocal": lambda h, rows: (torch.rand_like(h) > 0.25).float() * (1 / 0.75) * (h * 0.5) * 2,
    "bernoulli": lambda h, rows: h * torch.bernoulli(torch.full_like(h, 0.6)) / 0.6,
}


class Spelt(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, h):
        return SPELLINGS[self.name](h, (h.shape[0], 1, 1, 1)) if self.training else h


@pytest.mark.parametrize("exporter", ["dynamo", "optimized", "torchscript"])
def test_spelt_out_dropout_is_on_in_training_and_off_in_eval_mode(tmp_path, exporter):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    layers = [Spelt(name) for name in SPELLINGS]
    if exporter == "torchscript":  # it refuses the other layers in train mode
        keywords = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "dynamic_axes": {"x": {0: "n"}}}
        keywords["do_constant_folding"] = False
    else:
        layers += [nn.Dropout2d(0.3), nn.AlphaDropout(0.3), nn.FeatureAlphaDropout(0.1)]
        keywords = {"optimize": exporter == "optimized", "dynamic_shapes": ({0: "n"},), "verbose": False}
    net = nn.Sequential(*(part for layer in layers for part in (nn.Conv2d(3, 3, 1), nn.Tanh(), layer)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path, names = tmp_path / "m.onnx", {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(copy.deepcopy(net), (torch.tensor(X[:4]),), path, **names, **keywords)
    wanted = net.eval()(torch.tensor(X)).detach().numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        trained, given = trainer(path, loss_fn="mse", mode="train"), {"x": X, "labels": X}
        assert set(trained.weights()) == set(net.state_dict())
        assert np.abs(trained.backward(given)["y"] - wanted).max() > 0.1
        np.testing.assert_allclose(trained.predict(given)["y"], wanted, atol=1e-6)
        trained.export(tmp_path / "t.onnx")
    onnx.checker.check_model(tmp_path / "t.onnx", full_check=True)
    np.testing.assert_allclose(run(tmp_path / "t.onnx", x=X)["y"], wanted, atol=1e-6)
    assert "changes nothing" not in str(trained.report)


def network(middle, opset=18, functions=""):
    text = f"g (float[n, 4] x) => (float[n, 4] y) {{ z = MatMul(x, w) {middle} }} {functions}"
    return model(text, opset, domains=["local"] * bool(functions), w=normal(4, 4), on=np.bool_(True))


KEEP = "k = Constant<value = float {0.75}>() "
MASK = KEEP + "u = RandomUniformLike(z) b = Less(u, k) m = Cast<to = 1>(b) "
MASKED = MASK + "s = Div(m, k) y = Mul(z, s)"


@pytest.mark.parametrize(
    "source",
    [
        network(MASKED, 9),
        network("y = local.drop(z)", 18, f'<domain: "local", opset_import: ["" : 18]> drop (z) => (y) {{ {MASKED} }}'),
        network(
            f"y = If(on) <then_branch = a () => (float[n, 4] t) {{ {MASK} s = Div(m, k) t = Mul(z, s) }},"
            " else_branch = c () => (float[n, 4] e) { e = Neg(z) }>"
        ),
    ],
)
def test_a_mask_is_switched_off_wherever_it_stands(tmp_path, source):
    trained, x = trainer(source, loss_fn="mse"), normal(5, 4)
    trained.export(tmp_path / "t.onnx")
    for y in (trained.predict({"x": x})["y"], run(tmp_path / "t.onnx", x=x)["y"]):
        np.testing.assert_allclose(y, x @ normal(4, 4), atol=1e-5)


@pytest.mark.parametrize(
    "middle",
    [
        "u = RandomNormalLike(z) y = Add(z, u)",
        MASK + "y = Mul(z, m)",
        MASK + "half = Constant<value = float {0.5}>() s = Div(m, half) y = Mul(z, s)",
    ],
)
def test_a_draw_that_stays_is_named(tmp_path, middle):
    source, x = network(middle), normal(50, 4)
    trained = trainer(source, loss_fn="mse")
    with pytest.warns(UserWarning, match=r"in eval mode the model still draws random numbers, at u \(Random") as told:
        y = trained.predict({"x": x})["y"]
        trained.evaluate({"x": x, "labels": x})
    assert len(told) == 1 and np.abs(y - x @ normal(4, 4)).max() > 0.5
    with pytest.warns(UserWarning, match=r"the exported model still draws random numbers, at u \(Random"):
        trained.export(tmp_path / "t.onnx")
    assert "still draws" in str(rewriter.apply(source, mode="eval").report)


def test_train_claims_no_eval_mode_for_a_draw_that_stays(folder):
    onnx.save(network(MASK + "s = Div(m, k) h = Mul(z, s) e = RandomNormalLike(h) y = Add(h, e)"), "m.onnx")
    np.savez("d.npz", x=normal(8, 4), labels=normal(8, 4))
    done = command("train", "m.onnx", "--data", "d.npz", "--loss-fn", "mse", "--validation", "0.5", "--epochs", "2")
    assert done.err.count("still draws random numbers, at e (RandomNormalLike);") == 2
    assert "eval mode, except" in done.out


def test_a_long_chain_of_casts_is_no_mask():
    casts = " ".join(f"c{i + 1} = Cast<to = 1>(c{i})" for i in range(80))
    x = normal(5, 4)
    y = trainer(network(f"c0 = Identity(z) {casts} y = Mul(z, c80)"), loss_fn="mse").predict({"x": x})["y"]
    np.testing.assert_allclose(y, (x @ normal(4, 4)) ** 2, rtol=1e-4)
