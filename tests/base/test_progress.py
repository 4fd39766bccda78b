"""Progress shows on a terminal, and only there."""

import io
import sys

import pytest
from support import model, normal

import rewriter
from rewriter.base import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, tmp_path):
    monkeypatch.setattr(sys, "stderr", stream)
    assert list(progress.track([1, 2, 3], "counting")) == [1, 2, 3]
    rewriter.apply(model("g (float[4] x) => (float[4] y) { y = Mul(x, w) }", w=normal(4))).save(tmp_path / "out.onnx")
    return stream.getvalue()


def test_long_work_shows_on_a_terminal(monkeypatch, tmp_path):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    text = shown(monkeypatch, Terminal(), tmp_path)
    assert "counting" in text and "writing out.onnx" in text and "\n" not in text


@pytest.mark.parametrize(("stream", "quiet"), [(io.StringIO, 0), (Terminal, 3600)])
def test_a_pipe_and_short_work_stay_quiet(monkeypatch, tmp_path, stream, quiet):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    assert shown(monkeypatch, stream(), tmp_path) == ""
