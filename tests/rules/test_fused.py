"""onnxruntime's fused operators: alone against its kernels, and in models that its optimizer saved."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from layer_support import assert_higher_orders, assert_right, one_node, operators
from support import model, normal, run

import rewriter

Level = onnxruntime.GraphOptimizationLevel
X, ROW = (2, 3, 4), (4,)
IDS = np.int32([[0, 2, 2], [1, 0, 3]])
FORMS = [
    ("FusedMatMul", [X, (5, 4)], {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [(4, 2, 3), (5, 2, 4)], {"transA": 1, "transB": 1, "transBatchA": 1, "transBatchB": 1}),
    ("FusedMatMul", [(4,), (2, 4, 3)], {"transA": 1}),
    ("FusedGemm", [(3, 2), (3, 4), ROW], {"transA": 1, "beta": 0.5, "activation": "Relu"}),
    ("FusedGemm", [(2, 3), (3, 4)], {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4}),
    ("FusedGemm", [(2, 3), (3, 4)], {"activation": "Selu", "activation_alpha": 1.2, "activation_gamma": 0.9}),
    (
        "FusedConv",
        [(1, 4, 3, 3), (2, 2, 2, 2), (2,)],
        {"group": 2, "activation": "Clip", "activation_params": [0.0, 1.0]},
    ),
    (
        "FusedConv",
        [(1, 2, 3, 3), (2, 2, 1, 1), (2,), (1, 2, 3, 3)],
        {"activation": "LeakyRelu", "activation_params": [0.2]},
    ),
    ("Gelu", [X], {}),
    ("BiasGelu", [X, ROW], {}),
    ("FastGelu", [X], {}),
    ("FastGelu", [X, ROW], {}),
    ("QuickGelu", [X], {"alpha": 1.0}),
    ("SkipLayerNormalization", [X, X, ROW], {}),
    ("SkipLayerNormalization", [X, (3, 4), ROW, ROW, ROW], {"outputs": ["o0", "", "", "o3"], "epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [X, (1, 3, 4), ROW, ROW], {"outputs": ["o0", "", "", "o3"]}),
    ("Attention", [X, (4, 12), (12,), np.int32([[1, 1, 0], [1, 0, 1]])], {"num_heads": 2}),
    ("Attention", [X, (4, 14), (14,), np.int32([3, 2])], {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 6], "scale": 0.4}),
    ("Attention", [X, (4, 12), (12,), None, None, (1, 2, 3, 3)], {"num_heads": 2, "unidirectional": 1}),
    ("EmbedLayerNormalization", [IDS, IDS % 2, (4, 4), (5, 4), (2, 4), ROW, ROW], {"outputs": ["o0", "", "o2"]}),
]


def arrays(shapes):
    return [0.8 * normal(*shape, seed=i) if isinstance(shape, tuple) else shape for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("operator", "shapes", "settings"), FORMS, ids=[form[0] for form in FORMS])
def test_agrees_with_the_kernel(operator, shapes, settings, symbolic):
    source, feed = one_node(f"com.microsoft::{operator}", arrays(shapes), symbolic=symbolic, **settings)
    if operator in ("FusedConv", "EmbedLayerNormalization"):  # their weights have fixed sizes
        for value in source.graph.input[operator == "FusedConv" :]:
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, 1, feed[value.name].shape))
    assert_right(source, feed, step=5e-4)


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize("operator", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_norms_that_onnxruntime_puts_in_the_default_domain(operator, opset):
    assert_right(*one_node(operator, arrays([X, (3, 4)]), opset=opset, symbolic=True, axis=1, epsilon=0.1))


def test_higher_orders():
    assert_higher_orders(*one_node("com.microsoft::SkipLayerNormalization", arrays([X, X, ROW, ROW])))


class Network(torch.nn.Module):
    """Has the patterns that the optimizer fuses."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.LayerNorm(8)
        self.first, self.second, self.head = (torch.nn.Linear(8, 8) for _ in range(3))
        self.scale = torch.nn.Parameter(torch.rand(8))

    def forward(self, x):
        x = self.conv(x).relu().flatten(2).transpose(1, 2)
        x = self.norm(x + self.second(torch.nn.functional.gelu(self.first(x))))
        x = self.scale * (x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        x = torch.nn.functional.silu(x @ x.transpose(1, 2) / 3) @ x
        return self.head(x.mean(1)).tanh()


def optimized(source, level, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(source, options)
    return onnx.load(options.optimized_model_filepath)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [13, 17, 20])
@pytest.mark.parametrize("level", [Level.ORT_ENABLE_BASIC, Level.ORT_ENABLE_EXTENDED, Level.ORT_ENABLE_ALL], ids=str)
def test_saved_by_the_optimizer(level, opset, tmp_path):
    torch.manual_seed(0)
    net, file, x = Network(), io.BytesIO(), torch.tensor(normal(2, 8, 2, 2), requires_grad=True)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(net, (x,), file, dynamo=False, opset_version=opset, **names)
    saved = optimized(file.getvalue(), level, tmp_path)
    if any(node.domain == "com.microsoft.nchwc" for node in saved.graph.node):
        with pytest.raises(rewriter.RewriterError, match="save it again with graph_optimization_level"):
            rewriter.apply(saved)
        return
    assert level == Level.ORT_ENABLE_BASIC or {"FusedConv", "FusedGemm", "FusedMatMul"} <= operators(saved)
    net(x).backward(torch.tensor(normal(2, 8)))
    wrt = {"x": x, "conv.weight": net.conv.weight, "first.bias": net.first.bias, "scale": net.scale}
    found = run(rewriter.apply(saved, wrt=list(wrt)), x=x.detach(), y_grad=normal(2, 8))
    for name, tensor in wrt.items():
        np.testing.assert_allclose(found[f"{name}_grad"], tensor.grad, rtol=1e-3, atol=1e-5, err_msg=name)


def test_a_frozen_operator_keeps_its_kernel():
    text = "g (float[n, 4] x) => (float[n, 4] y) { h = com.microsoft.Gelu(x)  y = Mul(h, w) }"
    assert "Gelu" in operators(rewriter.apply(model(text, domains=["com.microsoft"], w=normal(4))))
