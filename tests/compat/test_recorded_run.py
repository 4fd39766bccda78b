"""The six steps that onnxruntime-training 1.19.2 recorded, from its own artifacts and from new ones."""

import numpy as np
import onnx
import pytest
from ort_programs import opened, train, weights_of
from support import SHARED, needs_shared, run

from rewriter import compat
from rewriter.compat import api, artifacts

pytestmark = needs_shared
OLD = SHARED / "ort_artifacts"
TRAINABLE = ["w1", "b1", "w2", "b2"]


@pytest.fixture(scope="module")
def recorded():
    return dict(np.load(OLD / "run.npz"))


@pytest.fixture(scope="module", params=["old", "new"])
def folder(request, tmp_path_factory):
    if request.param == "old":
        return OLD
    made, loss = tmp_path_factory.mktemp("artifacts"), artifacts.LossType.CrossEntropyLoss
    artifacts.generate_artifacts(OLD / "forward_model.onnx", TRAINABLE, ["gain"], loss, artifacts.OptimType.AdamW, made)
    return made


def steps(recorded, first, end):
    return zip(recorded["x"][first:end], recorded["labels"][first:end])


def assert_weights(state, recorded, prefix):
    assert len(state.parameters) == 5
    for name, value in weights_of(state).items():
        np.testing.assert_allclose(value, recorded[f"{prefix}.{name}"], atol=1e-5, rtol=0, err_msg=name)


def test_six_steps(folder, recorded):
    state, module, optimizer = opened(compat, folder)
    assert optimizer.get_learning_rate() == pytest.approx(0.001)
    optimizer.set_learning_rate(recorded["learning_rate"])
    losses = train(module, optimizer, steps(recorded, 0, 1))
    for name in TRAINABLE:
        np.testing.assert_allclose(state.parameters[name].grad, recorded[f"grad1.{name}"], atol=1e-5, rtol=0)
    losses += train(module, optimizer, steps(recorded, 1, 3))
    assert_weights(state, recorded, "step3")
    losses += train(module, optimizer, steps(recorded, 3, 6))
    assert_weights(state, recorded, "step6")
    np.testing.assert_allclose(losses, recorded["losses"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("prefix", ["resumed", "resumed_default_lr"])
def test_resuming_from_the_old_checkpoint(folder, recorded, prefix):
    state, module, optimizer = opened(compat, folder, OLD / "checkpoint_step3")
    assert dict(iter(state.properties)) == {"epoch": 3, "best_loss": 0.625, "note": "after three steps"}
    if prefix == "resumed":
        optimizer.set_learning_rate(recorded["learning_rate"])
    losses = train(module, optimizer, steps(recorded, 3, 6))
    np.testing.assert_allclose(losses, recorded[f"{prefix}.losses"], atol=1e-5, rtol=0)
    assert_weights(state, recorded, f"{prefix}.step6")


def test_the_rate_survives_a_checkpoint(folder, recorded, tmp_path):
    state, module, optimizer = opened(compat, folder)
    optimizer.set_learning_rate(recorded["learning_rate"])
    train(module, optimizer, steps(recorded, 0, 3))
    api.CheckpointState.save_checkpoint(state, tmp_path / "saved", include_optimizer_state=True)
    state, module, optimizer = opened(compat, folder, tmp_path / "saved")
    train(module, optimizer, steps(recorded, 3, 6))
    assert_weights(state, recorded, "step6")


def test_evaluation_and_export(folder, recorded, tmp_path):
    state, module, _ = opened(compat, folder, OLD / "checkpoint_step3")
    x, labels = recorded["x"][3], recorded["labels"][3]
    assert module.eval()(x, labels) == pytest.approx(recorded["losses"][3], abs=1e-5)
    assert module.input_names() == ["x", "labels"]
    module.export_model_for_inferencing(tmp_path / "tuned.onnx", ["logits"])
    tuned, expected = onnx.load(tmp_path / "tuned.onnx"), onnx.load(OLD / "forward_model.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    assert tuned.graph.input == expected.graph.input and tuned.graph.output == expected.graph.output
    assert tuned.opset_import == expected.opset_import
    compat.onnxblock.load_checkpoint_to_model(OLD / "checkpoint_step3", expected)
    np.testing.assert_array_equal(run(tuned, x=x)["logits"], run(expected, x=x)["logits"])
    assert_weights(state, recorded, "step3")
