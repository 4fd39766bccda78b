"""examples/federated: a real SuperLink and two SuperNodes, as processes on loopback."""

import os
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from support import ROOT

import rewriter

pytest.importorskip("flwr", reason="Flower is absent; install the extra `flower`")
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the example's launcher needs process groups")


def stored(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def local_run(folder, device, start):
    """What the example's configuration asks of a node. With the data in one batch, its order does not matter."""
    trainer = rewriter.Trainer(
        folder / "model.onnx", loss_fn="cross_entropy", optimizer="momentum", lr=0.02, mode="train"
    )
    trainer.assign(start)
    for _ in range(5):
        trainer.step(dict(np.load(folder / f"{device}.npz")))
    return trainer.weights() | trainer.statistics()


def test_the_result_is_the_weighted_average_and_survives_a_node(tmp_path):
    command = [sys.executable, ROOT / "examples/federated/run.py", "--rounds", "2", "--batch-size", "480"]
    lines, first = [], None
    with subprocess.Popen([*command, "--out", tmp_path], stdout=subprocess.PIPE, text=True) as example:
        (watchdog := threading.Timer(600, example.terminate)).start()
        try:
            for line in example.stdout:
                lines.append(line)
                if line.startswith("round 1 of 2"):
                    groups = dict(re.findall(r"(\w+): process (\d+)", "".join(lines)))
                    os.killpg(int(groups["device2"]), signal.SIGKILL)
                    first = stored(tmp_path / "tuned.onnx")
            example.wait()
        finally:
            watchdog.cancel()
            example.terminate()
    printed = "".join(lines)
    assert example.returncode == 0, printed + (tmp_path / "run.log").read_text()
    assert re.findall(r"round \d of 2: loss \S+ on (\d)", printed) == ["2", "1"], printed

    listing = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
    assert not [row for row in map(str.split, listing.splitlines()) if row[0] in groups.values() and row[1][0] != "Z"]

    start = stored(tmp_path / "model.onnx")
    one, two = (local_run(tmp_path, device, start) for device in ("device1", "device2"))
    alone, last = local_run(tmp_path, "device1", first), stored(tmp_path / "tuned.onnx")
    assert one.keys() == start.keys() >= {"mean", "variance"}
    for name in start:
        assert np.abs(one[name] - two[name]).max() > 1e-3
        np.testing.assert_allclose(first[name], (480 * one[name] + 320 * two[name]) / 800, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(last[name], alone[name], atol=1e-5, err_msg=name)
