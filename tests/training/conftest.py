import numpy as np
import onnx
import pytest
from training_support import batch, classifier


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder with the model and the data of `train_command_support.train`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "m.onnx")
    np.savez("d.npz", **batch(rows=100))
    return tmp_path
