"""Models in the forms that skl2onnx writes."""

import numpy as np
import pytest
from support import model, normal

import rewriter

X, W = normal(4, 2), normal(2, 1)
SCALED = "s = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [0.5, 3.0]>(x)"
BINARY = f"{SCALED} z = MatMul(s, w) p = Sigmoid(z) q = Sub(one, p) y = Concat<axis = 1>(q, p)"
OPEN_WIDTH = "h = Mul(x, v) y = Compress<axis = 1>(h, keep)"


def trainer(body, loss, **stored):
    source = model(f"g (float[n,2] x) => (float[n,2] y) {{ {body} }}", domains=["ai.onnx.ml"], **stored)
    return rewriter.Trainer(source, loss_fn=loss)


def test_two_classes_from_one_sigmoid_give_the_log_loss():
    labels, features = np.array([0, 1, 1, 0]), (X - [1, 2]) * [0.5, 3]
    p = 1 / (1 + np.exp(-features @ W[:, 0]))
    trained, batch = trainer(BINARY, "cross_entropy", w=W, one=np.float32(1)), {"x": X, "labels": labels}
    assert trained.evaluate(batch) == pytest.approx(-np.log(np.where(labels, p, 1 - p)).mean(), rel=1e-5)
    np.testing.assert_allclose(trained.gradients(batch)["w"][:, 0], features.T @ (p - labels) / 4, rtol=1e-4)


@pytest.mark.parametrize("loss", ["mse", "l1", "bce", "bce_with_logits"])
@pytest.mark.parametrize("body", [BINARY, OPEN_WIDTH], ids=["known width", "open width"])
def test_one_column_of_labels_is_not_broadcast(body, loss):
    trained = trainer(body, loss, w=W, v=normal(2), one=np.float32(1), keep=[True, True])
    assert np.isfinite(trained.step({"x": X, "labels": np.ones((4, 2))}))
    with pytest.raises(rewriter.RewriterError, match="labels"):
        trained.step({"x": X, "labels": np.ones((4, 1))})


def test_a_linear_model_has_nothing_to_train():
    body = "y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0, 4.0], targets = 2>(x)"
    with pytest.raises(rewriter.RewriterError, match=r"stores no weights.*attributes"):
        trainer(body, "mse")
