"""A result has an opset and an IR version that the installed onnxruntime loads."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import model, run, session

import rewriter
from rewriter.runtime import loadable

TEXT = "g (float[2] x) => (float loss) { p = Mul(x, w) loss = ReduceSum<keepdims=0>(p) }"


def weighted(opset, ir_version):
    return model(TEXT, opset, ir_version, w=np.float32([1, 2]))


def test_the_answer_is_the_last_that_loads():
    opset, version = loadable.opset(99), loadable.ir_version(99)
    session(weighted(opset, version))
    for beyond in (weighted(opset + 1, version), weighted(opset, version + 1)):
        with pytest.raises(Exception, match=r"(?i)opset|IR version"):
            session(beyond)


def test_a_model_with_the_newest_of_both_runs():
    result = rewriter.apply(weighted(onnx.defs.onnx_opset_version(), onnx.IR_VERSION))
    assert run(result, x=np.float32([3, 4]))["w_grad"].tolist() == [3, 4]


@pytest.mark.parametrize(("given", "wanted"), [((23, 11), (22, 10)), ((18, 11), (18, 10)), ((18, 8), (18, 8))])
def test_an_older_runtime_gets_what_it_loads(monkeypatch, given, wanted):
    monkeypatch.setattr(loadable, "_loads", lambda opset, version: opset <= 22 and version <= 10)
    result = rewriter.apply(weighted(*given))
    assert (result.report.opset, result.to_proto().ir_version) == wanted
    assert ("lowered the IR version from 11 to 10" in str(result.report)) == (given != wanted)
    assert run(result, x=np.float32([3, 4]))["w_grad"].tolist() == [3, 4]


def test_an_ordinary_model_does_not_import_the_runtime(tmp_path):
    onnx.save(weighted(loadable.SURE_OPSET, loadable.SURE_IR_VERSION), path := tmp_path / "m.onnx")
    program = "import sys, rewriter; rewriter.apply(sys.argv[1]); sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 0
