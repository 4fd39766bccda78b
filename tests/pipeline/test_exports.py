"""Models as PyTorch's two exporters write them: renamed, folded and merged weights."""

import functools
import warnings

import numpy as np
import onnx
import pytest
import torch
from support import command, minilm, model, normal
from torch import nn

import rewriter

EXPORTERS = {"newer": {"verbose": False}, "older": {"dynamo": False}}
each_exporter = pytest.mark.parametrize("exporter", EXPORTERS)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)  # two equal copies
        self.head = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6, elementwise_affine=False), nn.Linear(6, 3))
        self.register_buffer("positions", torch.randn(5, 8))

    def forward(self, x):
        return self.head(self.body(x + self.positions)).mean(1)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(exporter, distinct=True):
        torch.manual_seed(0)
        module, path = Encoder().eval(), tmp_path_factory.mktemp(exporter) / "model.onnx"
        for parameter in module.parameters() if distinct else ():
            parameter.data += 0.01 * torch.randn_like(parameter)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (torch.randn(2, 5, 8),), path, input_names=["x"], **EXPORTERS[exporter])
        return module, path

    return export


def count(module, prefix=""):
    return sum(tensor.numel() for name, tensor in module.named_parameters() if name.startswith(prefix))


def test_only_what_was_a_parameter_is_trained_also_after_tuning(exported, tmp_path):
    module, path = exported("newer")
    trainer = rewriter.Trainer(path, loss_fn="cross_entropy")
    assert trainer.report.parameters == count(module)
    assert trainer.report.left_out["positions"] == "buffers and constants"
    trainer.step({"x": np.ones((2, 5, 8), np.float32), "labels": [0, 1]})
    trainer.save(tmp_path / "run.checkpoint")
    rewriter.Trainer.load(tmp_path / "run.checkpoint").export(tmp_path / "tuned.onnx")
    assert rewriter.apply(tmp_path / "tuned.onnx").report.wrt == trainer.report.wrt
    assert rewriter.apply(path, wrt="positions").report.wrt == ["positions"]


@each_exporter
@pytest.mark.parametrize("prefix", ["body.layers.1.", "head.0.", "body.layers.0.linear2.weight"])
def test_a_glob_finds_the_matrices_that_export_renamed(exported, exporter, prefix):
    module, path = exported(exporter)
    assert "head.0.weight" not in {tensor.name for tensor in onnx.load(path).graph.initializer}
    assert rewriter.apply(path, wrt=f"{prefix}*").report.parameters == count(module, prefix)
    rest = rewriter.apply(path, freeze=[f"{prefix}*", "positions"]).report
    assert rest.parameters == count(module) - count(module, prefix)


@each_exporter
def test_lora_and_inspect_know_the_former_names(exported, exporter):
    _, path = exported(exporter)
    assert len(rewriter.apply(path, lora="*.linear1.weight").report.adapters) == 2
    assert "formerly body.layers.1.linear1.weight;" in command("inspect", path).out


@each_exporter
def test_layers_that_export_merged_give_a_warning(exported, exporter, tmp_path):
    assert rewriter.apply(exported(exporter)[1]).report.warnings == []
    _, path = exported(exporter, distinct=False)
    with pytest.warns(UserWarning, match="several layers share 9 weights.*optimize=False"):
        rewriter.Trainer(path, loss_fn="cross_entropy")
    assert "several layers share 9 weights" in command("apply", path, "-o", tmp_path / "grad.onnx").err
    assert "is the weight of 2 layers" in command("inspect", path).err


@each_exporter
def test_train_mode_says_when_export_left_nothing_to_switch(exported, exporter):
    assert "--mode train changes nothing" in str(rewriter.apply(exported(exporter)[1], mode="train").report)


def test_a_module_that_is_called_twice_and_a_tied_embedding_give_no_warning(tmp_path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm, self.out = nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7, bias=False)
            self.out.weight = self.table.weight

        def forward(self, x):
            return self.out(self.norm(self.norm(self.table(x)).sin()))

    torch.onnx.export(Twice().eval(), (torch.tensor([1, 2]),), tmp_path / "twice.onnx", verbose=False)
    assert rewriter.apply(tmp_path / "twice.onnx").report.warnings == []


def test_a_layer_of_a_published_encoder_is_taken_whole():
    report = rewriter.apply(minilm("model.onnx"), wrt="encoder.layer.5.*").report
    width, inner = 384, 1536
    attention, feed_forward, norms = 4 * (width + 1) * width, 2 * width * inner + inner + width, 4 * width
    assert (len(report.wrt), report.parameters, report.warnings) == (16, attention + feed_forward + norms, [])


class Tied(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table, self.out = nn.Embedding(rows, 32), nn.Linear(32, rows, bias=False)
        self.out.weight = self.table.weight

    def forward(self, x):
        return self.out(self.table(x).sin())


@each_exporter
def test_a_tie_that_export_cut_gives_a_warning(exporter, tmp_path):
    torch.onnx.export(Tied(65).eval(), (torch.tensor([[1, 2]]),), tmp_path / "m.onnx", **EXPORTERS[exporter])
    report = rewriter.apply(tmp_path / "m.onnx").report
    assert len(report.wrt) == 2 and "is a transposed copy of" in report.warnings[0]
    assert "is a transposed copy of" in command("inspect", tmp_path / "m.onnx").err


def test_a_tied_weight_answers_to_both_names(tmp_path):
    torch.onnx.export(Tied(65).eval(), (torch.tensor([[1, 2]]),), tmp_path / "m.onnx", optimize=False, verbose=False)
    first, second = (rewriter.apply(tmp_path / "m.onnx", wrt=name).report for name in ("table.*", "out.weight"))
    assert first.wrt == second.wrt and (first.parameters, first.warnings) == (65 * 32, [])


def test_a_table_of_positions_that_is_resized_bicubically(tmp_path):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(1, 7, 7, 4))

        def forward(self, x):
            resized = nn.functional.interpolate(self.table.permute(0, 3, 1, 2), size=(3, 3), mode="bicubic")
            return x * resized.permute(0, 2, 3, 1)

    module, x = Positions().eval(), torch.randn(2, 3, 3, 4)
    torch.onnx.export(module, (x,), tmp_path / "m.onnx", input_names=["x"], optimize=False, verbose=False)
    module(x).square().mean().backward()
    found = rewriter.Trainer(tmp_path / "m.onnx", loss_fn="mse").gradients({"x": x.numpy(), "labels": 0 * x.numpy()})
    np.testing.assert_allclose(found["table"], module.table.grad, atol=1e-6)


def test_a_constant_that_an_optimiser_stored_is_no_weight():
    source = model("g (float[2,1] x) => (float[2,1] y) { p = MatMul(x, w) y = Add(p, k) }", w=normal(1, 1), k=normal(1))
    source.graph.initializer[1].name = source.graph.node[1].input[1] = "/block/Constant_9_output_0"
    assert rewriter.apply(source).report.wrt == ["w"]
