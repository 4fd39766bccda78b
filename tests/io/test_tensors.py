"""Tensors that are read in pieces hold what their whole arrays would."""

import numpy as np
import onnx_ir as ir
import pytest
import safetensors.numpy
from support import normal

from rewriter import RewriterError
from rewriter.io import tensor_files, tensors

ARRAY = normal(7, 9)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tensors, "PIECE", 32)


@pytest.mark.parametrize("array", [ARRAY, ARRAY.T, ARRAY[::2], ARRAY[:0], ARRAY[0, 0], ARRAY > 0])
def test_pieces_of_every_kind_of_tensor(array):
    plain = ir.Tensor(np.asarray(array))
    stored = ir.TensorProtoTensor(ir.serde.serialize_tensor(plain))
    for tensor in (plain, stored, ir.LazyTensor(lambda: stored, plain.dtype, plain.shape), tensors.alias(plain)):
        pieces = list(tensors.pieces(tensor))
        assert b"".join(pieces) == array.tobytes() and all(len(piece) <= 32 for piece in pieces)
        np.testing.assert_array_equal(tensors.alias(tensor).numpy(), array, strict=True)


def test_four_bit_tensors_stay_packed(tmp_path):
    packed = ir.tensor([[1, -2, 3]], ir.DataType.INT4)
    (tmp_path / "data").write_bytes(b"\0" + packed.tobytes())
    found = tensors.in_file(tmp_path / "data", 1, ir.DataType.INT4, [1, 3])
    assert found.tobytes() == packed.tobytes() and found.numpy().astype(int).tolist() == [[1, -2, 3]]


def test_made_and_converted_tensors():
    for shape in ([], [0, 3], [5, 5]):
        made = tensors.filled(shape, ir.DataType.FLOAT, 0.5).numpy()
        np.testing.assert_array_equal(made, np.full(shape, 0.5, np.float32), strict=True)
    half = tensors.converted(ir.Tensor(ARRAY), ir.DataType.FLOAT16)
    np.testing.assert_array_equal(half.numpy(), ARRAY.astype(np.float16), strict=True)
    sparse = tensors.scattered(ARRAY.shape, ir.DataType.FLOAT, np.flatnonzero(ARRAY > 0), ARRAY[ARRAY > 0])
    np.testing.assert_array_equal(sparse.numpy(), np.maximum(ARRAY, 0), strict=True)


def test_safetensors_files_agree_with_the_library(tmp_path):
    arrays = {
        "flag": np.array([True]),
        "вес": ARRAY,
        "step": np.array(3),
        "half": ARRAY[0].astype("f2"),
        "0": ARRAY[:0],
    }
    tensor_files.save_tensors({**arrays, "вес": ir.Tensor(ARRAY)}, tmp_path / "ours", {"format": "1"})
    safetensors.numpy.save_file(arrays, tmp_path / "theirs", {"format": "1"})
    opened, metadata = tensor_files.open_tensors(tmp_path / "theirs")
    assert metadata == tensor_files.open_tensors(tmp_path / "ours")[1] == {"format": "1"}
    for found in (safetensors.numpy.load_file(tmp_path / "ours"), {name: t.numpy() for name, t in opened.items()}):
        assert found.keys() == arrays.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(found[name], array, strict=True)


def test_broken_safetensors_files(tmp_path):
    with pytest.raises(RewriterError, match="no such file"):
        tensor_files.open_tensors(tmp_path / "cut")
    (tmp_path / "cut").write_bytes(safetensors.numpy.save({"w": ARRAY})[:-1])
    with pytest.raises(RewriterError, match="not a whole safetensors file"):
        tensor_files.open_tensors(tmp_path / "cut")
    with pytest.raises(RewriterError, match="cannot hold 'z'"):
        tensor_files.save_tensors({"z": np.zeros(1, np.complex128)}, tmp_path / "out")
