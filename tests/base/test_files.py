"""Files are replaced all at once, or not at all."""

import os
import stat
import threading

import pytest

from rewriter import RewriterError
from rewriter.base import files


@pytest.fixture(autouse=True, params=["nameless drafts", "named drafts"])
def drafts(request, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def write(path, content=b"new", batch=None):
    with files.atomic_write(path, batch) as stream:
        stream.write(content)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_file_is_replaced_and_keeps_its_mode(tmp_path):
    write(tmp_path / "a", b"old")
    (tmp_path / "a").chmod(0o640)
    write(tmp_path / "a")
    assert contents(tmp_path) == {"a": b"new"}
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o640


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    write(tmp_path / "a")
    assert contents(tmp_path) == {"a": b"new"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_failure_leaves_every_file_of_a_batch_as_it_was(tmp_path, failure):
    write(tmp_path / "a", b"old")
    with pytest.raises(failure), files.together() as batch:
        write(tmp_path / "a", batch=batch)
        with files.atomic_write(tmp_path / "b", batch):
            raise failure
    assert contents(tmp_path) == {"a": b"old"}


def test_new_files_are_taken_back_if_the_last_cannot_be_put_in_place(tmp_path):
    with pytest.raises(RewriterError, match="cannot write"), files.together() as batch:
        write(tmp_path / "data", batch=batch)
        write(tmp_path / "model", batch=batch)
        (tmp_path / "model").mkdir()
    assert os.listdir(tmp_path) == ["model"]


def test_one_name_for_two_outputs(tmp_path):
    with pytest.raises(RewriterError, match="two outputs"), files.together() as batch:
        write(tmp_path / "a", batch=batch)
        write(f"{tmp_path}/./a", batch=batch)
    assert contents(tmp_path) == {}


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "a").read_bytes() == b"new"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    write(pipe)
    reader.join(30)
    assert received == [b"new"] and pipe.is_fifo()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("", "is a folder"),
        ("new/", "is a folder"),
        ("no/a", "no folder"),
        ("a/b", "no folder"),
        ("x" * 300, "too long"),
    ],
)
def test_a_path_that_cannot_be_written(tmp_path, name, words):
    write(tmp_path / "a", b"old")
    with pytest.raises(RewriterError, match=f"cannot write .*{words}"):
        write(f"{tmp_path}/{name}")
    assert contents(tmp_path) == {"a": b"old"}


def test_read_only_places(tmp_path, monkeypatch):
    write(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # a mode would not stop the superuser
    for name in ("a", "b"):
        with pytest.raises(RewriterError, match="read-only"):
            write(tmp_path / name)
    assert contents(tmp_path) == {"a": b"old"}
