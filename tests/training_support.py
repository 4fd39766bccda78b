"""A small classifier and its data, in ONNX and in PyTorch, for the tests of training."""

import numpy as np
import onnx
from support import model, normal

import rewriter
from rewriter.training.learner import Learner

WEIGHTS = {"w1": normal(4, 6) / 2, "b1": normal(6) / 2, "w2": normal(6, 3) / 2, "b2": normal(3) / 2}


def classifier(rows="n", middle="Tanh(a)", opset=18, dtype="float", **more):
    text = f"""net ({dtype}[{rows}, 4] x) => ({dtype}[{rows}, 3] y) {{
        a = Gemm(x, w1, b1)
        h = {middle}
        y = Gemm(h, w2, b2)
    }}"""
    kind = {"float": np.float32, "double": np.float64, "float16": np.float16}[dtype]
    return model(text, opset, **{name: array.astype(kind) for name, array in WEIGHTS.items()} | more)


def normalised_classifier():
    starts = {"scale": 1, "shift": 0, "mean": 0, "var": 1}
    more = {name: np.full(6, start, np.float32) for name, start in starts.items()}
    return classifier(middle="BatchNormalization(a, scale, shift, mean, var)", **more)


def dropout_classifier():
    return classifier(middle="Dropout(a, ratio)", ratio=np.float32(0.5))


def batch(seed=0, rows=8):
    x = normal(rows, 4, seed=seed)
    return {"x": x, "labels": x[:, :3].argmax(1)}


def learner(source=None, **keywords):
    return Learner(source or classifier(), **{"loss_fn": "cross_entropy", "threads": 1, **keywords})


def trainer(source=None, **keywords):
    return rewriter.Trainer(source or classifier(), **{"loss_fn": "cross_entropy", "threads": 1, **keywords})


def torch_weights():
    import torch

    return {name: torch.tensor(array, requires_grad=True) for name, array in WEIGHTS.items()}


def torch_loss(weights, given):
    import torch

    scores = torch.tanh(torch.tensor(given["x"]) @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]
    return torch.nn.functional.cross_entropy(scores, torch.tensor(given["labels"]))


def stored(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def nodes(proto):
    return [onnx.printer.to_text(node) for node in proto.graph.node]


def whole_state(trained):
    return {**trained.weights(), **trained.statistics(), **trained.optimizer_state(), "steps": trained.steps}


def assert_same(got, wanted, atol=0.0):
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        value = value.detach().numpy() if hasattr(value, "detach") else value
        np.testing.assert_allclose(got[name], value, rtol=0, atol=atol, err_msg=name, equal_nan=False)
