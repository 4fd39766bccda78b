"""Models that mix the rows of a batch."""

import numpy as np
import onnx
import pytest
from support import command, model, normal
from training_support import WEIGHTS, batch, trainer

torch = pytest.importorskip("torch")
F = torch.nn.functional

MIDDLES = {
    "normalised": "m = ReduceMean<keepdims = 0>(a, axes) d = Sub(a, m) q = Mul(d, d)"
    " v = ReduceMean<keepdims = 0>(q, axes) h = BatchNormalization(a, scale, b1, m, v)",
    "softmax": "h = Softmax<axis = 0>(a)",
    "plain": "h = Tanh(a)",
    "dropout": "h = Dropout(a, ratio, on)",
}
MORE = {"axes": np.int64([0]), "scale": np.ones(6, np.float32), "ratio": np.float32(0.5), "on": np.bool_(True)}


def network(middle, rows=8, own_loss=False, **more):
    body = f"a = Gemm(x, w1, b1) {MIDDLES[middle]} y = Gemm(h, w2, b2)"
    if own_loss:
        text = f"(float[{rows}, 4] x, int64[{rows}] labels) => (float loss) {{ {body}"
        text += " loss = SoftmaxCrossEntropyLoss(y, labels) }"
    else:
        text = f"(float[{rows}, 4] x) => (float[{rows}, 3] y) {{ {body} }}"
    return model(f"g {text}", **WEIGHTS | {name: array for name, array in MORE.items() if name in body} | more)


def trained(source, rows, held, own_loss=False):
    onnx.save(source, "m.onnx")
    np.savez("d.npz", **batch(0, rows))
    np.savez("v.npz", **batch(1, held))
    flags = [] if own_loss else ["--loss-fn", "cross_entropy"]
    done = command("train", "m.onnx", "--data", "d.npz", "--validation", "v.npz", "--epochs", "2", *flags)
    assert done.status == 0, done.err
    return done


def torch_loss(given):
    w = {name: torch.tensor(array) for name, array in WEIGHTS.items()}
    h = F.batch_norm(torch.tensor(given["x"]) @ w["w1"] + w["b1"], None, None, None, w["b1"], training=True)
    return F.cross_entropy(h @ w["w2"] + w["b2"], torch.tensor(given["labels"])).item()


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize("middle", MIDDLES)
def test_filler_that_changes_a_result_is_told_once(folder, middle, own_loss):
    told, mixes = trained(network(middle, own_loss=own_loss), 19, 5, own_loss).err, middle in ("normalised", "softmax")
    assert told.count("mixes the rows") == told.count("validation results of the last 5 rows") == mixes
    assert ("gradient of the last 3 rows" in told) == (mixes and not own_loss)


def test_mixing_behind_a_layer_of_zeros_is_found(folder):
    assert trained(network("normalised", w2=np.zeros((6, 3), np.float32)), 16, 5).err.count("mixes the rows") == 1


@pytest.mark.parametrize(("size", "held"), [("n", 5), (8, 8)])
def test_without_filler_the_loss_is_pytorchs(folder, size, held):
    done = trained(network("normalised", size), 16, held)
    assert f"validation loss {torch_loss(batch(1, held)):#.5g}" in done.out and "mixes" not in done.err


def test_one_row_without_running_statistics_gives_one_warning(recwarn):
    own = trainer(network("normalised", "n"))
    own.step(batch(rows=2))
    assert not recwarn
    with pytest.raises(ValueError, match="more than 1 value"):
        torch_loss(batch(rows=1))
    for _ in range(2):
        own.step({"x": normal(1, 4), "labels": [0]})
    assert ["one value for each channel" in str(told.message) for told in recwarn] == [True]


def test_train_tells_of_a_last_batch_of_one_row(folder):
    assert trained(network("normalised", "n"), 33, 5).err.count("one value for each channel") == 1
