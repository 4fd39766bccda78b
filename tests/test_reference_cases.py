"""The shared cases and the ONNX project's operator tests, judged by the shared tools."""

import importlib
import subprocess
import sys

import onnx
import pytest
from support import SHARED, command, needs_shared

CASES = sorted(path.parent for path in SHARED.glob("cases/*/*/case.json"))


@needs_shared
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, monkeypatch):
    monkeypatch.syspath_prepend(SHARED / "tools")
    checker = importlib.import_module("check_cases")

    def apply_here(source, out, *flags):  # the tool starts a process for each case
        outcome = command("apply", source, "-o", out, *flags)
        assert outcome.status == 0, outcome.err
        onnx.checker.check_model(str(out), full_check=True)
        assert checker.foreign_operators(onnx.load(out)) <= checker.foreign_operators(onnx.load(source))

    monkeypatch.setattr(checker, "apply", apply_here)
    checker.check(case)


@needs_shared
def test_onnx_suite():
    done = subprocess.run([sys.executable, SHARED / "tools/onnx_suite.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > 700, done.stdout
