"""The old API replaces no file that it read, and exports no weight that is not finite."""

import os

import numpy as np
import onnx
import pytest
from ort_programs import linear, opened

from rewriter import compat
from rewriter.compat import api, artifacts


def generate(source, folder, **keywords):
    loss, optimizer = artifacts.LossType.MSELoss, artifacts.OptimType.SGD
    artifacts.generate_artifacts(source, ["w", "b"], [], loss, optimizer, folder, **keywords)


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["eval_model.onnx", "checkpoint", "nominal_checkpoint", "training_model.ort"])
@pytest.mark.parametrize("read", ["m.onnx", "m.data"])
def test_no_artifact_replaces_the_model_or_its_data(tmp_path, name, read):
    onnx.save(linear(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    os.symlink(read, tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(RuntimeError, match=f"would overwrite the model .*{read}"):
        generate(tmp_path / "m.onnx", tmp_path, nominal_checkpoint=True, ort_format=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["training_model.onnx", "eval_model.onnx", "optimizer_model.onnx", "checkpoint"])
def test_only_a_checkpoint_replaces_an_artifact_in_use(tmp_path, name):
    generate(linear(), tmp_path)
    (state, module, _), before = opened(compat, tmp_path), contents(tmp_path)
    with pytest.raises(RuntimeError, match="never overwritten"):
        module.export_model_for_inferencing(tmp_path / name, ["y"])
    if name != "checkpoint":
        with pytest.raises(RuntimeError, match="never overwritten"):
            api.CheckpointState.save_checkpoint(state, tmp_path / name)
    assert contents(tmp_path) == before
    state.parameters["b"] = np.float32([1, 2, 3])
    api.CheckpointState.save_checkpoint(state, tmp_path / "checkpoint")
    assert opened(compat, tmp_path)[0].parameters["b"].data.tolist() == [1, 2, 3]


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_only_an_infinity_that_was_loaded_is_exported(tmp_path, value):
    source = linear()
    bias = next(tensor for tensor in source.graph.initializer if tensor.name == "b")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([-np.inf, 0, 0]), "b"))
    generate(source, tmp_path)
    state, module, _ = opened(compat, tmp_path)
    module.export_model_for_inferencing(tmp_path / "tuned.onnx", ["y"])
    before = contents(tmp_path)
    state.parameters["b"].data[1] = value
    with pytest.raises(RuntimeError, match="NaN or inf in b"):
        module.export_model_for_inferencing(tmp_path / "tuned.onnx", ["y"])
    assert contents(tmp_path) == before
