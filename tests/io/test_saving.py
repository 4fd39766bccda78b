"""Large models are streamed, get a data file by themselves, and replace the old output all at once."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from support import ROOT, command, model, normal, run

import rewriter
from rewriter.io import limits, loading, saving, tensors

X = normal(2, 64)
SMALL_LIMIT = 20_000


def network(seed=0):
    text = """g (float[N,64] x) => (float loss) {
        a = MatMul(x, w1) b = Tanh(a) c = MatMul(b, w2) d = MatMul(c, fixed) loss = ReduceSum<keepdims=0>(d) }"""
    proto = model(text, w1=normal(64, 64, seed=seed), w2=normal(64, 64, seed=seed + 1))
    proto.graph.node.insert(
        0, helper.make_node("Constant", [], ["fixed"], value=numpy_helper.from_array(normal(64, 40)))
    )
    return proto


def saved(folder, seed=0, name="m.onnx"):
    folder.mkdir(exist_ok=True)
    apart = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(network(seed), folder / name, location=f"{name}.data", **apart)
    return folder / name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_right(path, seed=0):
    onnx.checker.check_model(str(path), full_check=True)
    expected = run(rewriter.apply(network(seed)), x=X)["w1_grad"]
    np.testing.assert_array_equal(run(str(path), x=X)["w1_grad"], expected)


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_MESSAGE", SMALL_LIMIT)
    monkeypatch.setattr(tensors, "PIECE", 4096)


def test_below_the_limit_the_result_is_one_file_with_the_bytes_of_to_proto(tmp_path):
    result = rewriter.apply(saved(tmp_path / "in"), freeze="fixed")
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == result.to_proto().SerializeToString(deterministic=True)
    shutil.rmtree(tmp_path / "in")
    assert os.listdir(tmp_path) == ["out.onnx"]
    assert_right(tmp_path / "out.onnx")


def test_the_limit_is_exact(tmp_path, monkeypatch):
    result = rewriter.apply(network())
    size = result.to_proto().ByteSize()
    for limit, count in ((size, 1), (size - 1, 2), (size, 1)):
        monkeypatch.setattr(limits, "LARGEST_MESSAGE", limit)
        result.save(tmp_path / "out.onnx")
        assert len(os.listdir(tmp_path)) == count


@pytest.mark.parametrize("flags", [[], ["--wrt", "w1"]])
@pytest.mark.parametrize("name", ["out.onnx", "mon modèle..onnx"])
def test_above_the_limit_it_gets_a_data_file_and_can_be_moved(tmp_path, small_limit, flags, name):
    source = saved(tmp_path / "in")
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        assert command("apply", source, "-o", tmp_path / folder / name, *flags).status == 0
    assert len(contents(tmp_path / "one")) == 2 and contents(tmp_path / "one") == contents(tmp_path / "two")
    assert (tmp_path / "one" / name).stat().st_size < 8000
    shutil.rmtree(tmp_path / "in")
    assert_right((tmp_path / "one").rename(tmp_path / "moved") / name)


def test_saving_leaves_the_result_whole(tmp_path, small_limit):
    result = rewriter.apply(network(), freeze="fixed")
    before = result.to_proto()
    result.save(tmp_path / "out.onnx")
    (data,) = tmp_path.glob("*.data")
    data.unlink()
    assert result.to_proto() == before


def test_a_new_output_removes_only_the_data_of_the_one_that_it_replaces(tmp_path, small_limit):
    rewriter.apply(network(0)).save(tmp_path / "out.onnx")
    (tmp_path / "out.onnx").rename(tmp_path / "kept.onnx")
    for seed in (2, 4, 4):
        rewriter.apply(network(seed)).save(tmp_path / "out.onnx")
    assert len(os.listdir(tmp_path)) == 4
    assert_right(tmp_path / "kept.onnx", 0)
    assert_right(tmp_path / "out.onnx", 4)


def test_the_input_and_its_data_are_never_touched(tmp_path, small_limit):
    source = saved(tmp_path)
    (tmp_path / "link.onnx").symlink_to(source)
    before = contents(tmp_path)
    for name in ("m.onnx", "m.onnx.data", "link.onnx"):
        for flags in (["-o", tmp_path / name], ["--state", tmp_path / name]):
            status, _, err = command("apply", source, *flags)
            assert status == 1 and "never overwritten" in err
    with pytest.raises(rewriter.RewriterError, match="never overwritten"):
        rewriter.apply(ir.load(source)).save(tmp_path / "m.onnx.data")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("same_weights", [True, False])
def test_data_that_the_input_shares_with_the_old_output_stays(tmp_path, small_limit, same_weights):
    rewriter.apply(network()).save(tmp_path / "out.onnx")
    shutil.copy(tmp_path / "out.onnx", tmp_path / "copy.onnx")
    loaded = loading.load(tmp_path / "copy.onnx")
    if not same_weights:
        loaded.graph.initializers["w1"].const_value = tensors.filled([64, 64], ir.DataType.FLOAT)
    for _ in range(2):
        saving.save(loaded, tmp_path / "out.onnx")
    assert len(os.listdir(tmp_path)) == 4 - same_weights
    assert_right(tmp_path / "copy.onnx")


def test_a_full_disk_changes_nothing(tmp_path, small_limit, monkeypatch):
    rewriter.apply(network(0)).save(tmp_path / "out.onnx")
    before, result = contents(tmp_path), rewriter.apply(network(2))
    for successes in (0, 1):
        calls = iter(range(successes))

        def fsync(descriptor, calls=calls):
            if next(calls, None) is None:
                raise OSError(28, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(rewriter.RewriterError, match=r"cannot write .*out\.onnx.*No space left"):
            result.save(tmp_path / "out.onnx")
        assert contents(tmp_path) == before


KILLER = f"""
import itertools, os, signal, sys
import rewriter
from rewriter.io import limits
limits.LARGEST_MESSAGE = {SMALL_LIMIT}
result = rewriter.apply(sys.argv[1])
for step, out in enumerate(sys.argv[2:]):
    if (child := os.fork()) == 0:
        count = itertools.count()
        def fatal(call):
            return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(count) == step else call(*a, **k)
        os.fsync, os.link, os.replace, os.unlink = map(fatal, (os.fsync, os.link, os.replace, os.unlink))
        result.save(out)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_kill_at_any_step_the_output_is_the_old_or_the_new(tmp_path, small_limit):
    outputs, old = [tmp_path / str(step) / "out.onnx" for step in range(11)], rewriter.apply(network(0))
    for output in outputs:
        output.parent.mkdir()
        old.save(output)
    before = outputs[0].read_bytes()
    done = subprocess.run([sys.executable, "-c", KILLER, saved(tmp_path, 2), *outputs], capture_output=True, text=True)
    statuses = list(map(int, done.stdout.split()))
    assert (statuses[0], statuses[-1]) == (-signal.SIGKILL, 0), done.stderr
    for output in outputs:
        assert_right(output, 0 if output.read_bytes() == before else 2)
    assert outputs[0].read_bytes() == before != outputs[-1].read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read as Linux reports it")
def test_memory_does_not_grow_with_the_weights():
    """The benchmark, scaled down: Python with its packages takes about 125 MB, and a layer 64 MB."""
    arguments = ["--megabytes", "128", "--cap", "180", "--quick"]
    done = subprocess.run([sys.executable, ROOT / "benchmarks/huge.py", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
