import errno
import os

import ml_dtypes
import numpy as np
import pytest
from support import SHARED, needs_shared, normal

from rewriter import RewriterError
from rewriter.compat import checkpoint_file
from rewriter.compat.checkpoint_file import Checkpoint, Group, read, write


def sample(seed=0):
    frozen = {"half": normal(3).astype(ml_dtypes.bfloat16), "count": np.array(7), "empty": np.zeros((0, 2), "f2")}
    group = Group(5, 0.25, {"größe": {"momentum0": normal(2, 3, seed=1), "momentum1": normal(2, 3, seed=2)}})
    return Checkpoint({"größe": normal(2, 3, seed=seed)}, frozen, False, {"group0": group}, {"a": 0, "b": 0.5, "c": ""})


@pytest.fixture(params=["whole", "split"])
def path(request, tmp_path, monkeypatch):
    if request.param == "split":
        monkeypatch.setattr(checkpoint_file, "MOST_INLINE_BYTES", 0)
    write(sample(), tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def test_round_trips(path):
    for seed in range(1, 5):
        write(sample(seed), path)
        assert repr(read(path)) == repr(sample(seed))
    assert sum(file.stat().st_size for file in path.parent.glob("*.data")) <= 2 * sum(
        a.nbytes for a in sample().arrays()
    )


def damages(file, stride=1):
    """Changes one byte of the file after another, and then cuts it ever shorter. Yields whether it is cut."""
    data = file.read_bytes()
    with file.open("r+b", buffering=0) as stream:
        for index in range(0, len(data), stride):
            stream.seek(0)
            stream.write(data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :])
            yield False
        stream.seek(0)
        stream.write(data)
        for index in reversed(range(0, len(data), stride)):
            stream.truncate(index)
            yield True
    file.write_bytes(data)


def test_every_cut_and_every_changed_byte_is_refused(path):
    for _ in damages(max(path.parent.iterdir())):  # the data file, if there is one
        with pytest.raises(RewriterError, match=r"checkpoint.* (damaged|cut short)"):
            read(path)


@needs_shared
def test_damage_to_an_old_file_is_refused_or_cannot_show(tmp_path):
    """Without a checksum a changed number passes, but no damage gives another error or loses a tensor by a cut."""
    path, data = tmp_path / "checkpoint", (SHARED / "ort_artifacts" / "checkpoint_step3").read_bytes()
    path.write_bytes(data)
    whole, refused = repr(read(path)), 0
    for is_cut in damages(path, 3):
        try:
            found = read(path)
        except RewriterError:
            refused += 1
        else:
            assert not is_cut or repr(found) == whole
    assert refused > len(data) // 3


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_save_keeps_the_former_checkpoint(path, monkeypatch, call):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    for seed in range(3):
        write(sample(seed), path)
        with monkeypatch.context() as patched, pytest.raises(RuntimeError, match=r"cannot write .*checkpoint"):
            patched.setattr(os, call, full)
            write(sample(9), path)
        assert repr(read(path)) == repr(sample(seed))


def test_what_is_no_checkpoint(tmp_path):
    (tmp_path / "text").write_text("some other file")
    for name, message in [("absent", "cannot read"), (".", "is a folder"), ("text", "identifier ODTC")]:
        with pytest.raises(RuntimeError, match=message):
            read(tmp_path / name)
