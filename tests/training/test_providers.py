"""The ways to name a provider, and the causes of a missing GPU. The GPU's runtime is a mock."""

import onnxruntime
import pytest
from train_command_support import train
from training_support import batch, trainer

from rewriter import RewriterError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@pytest.mark.parametrize("provider", [(CPU,), ("cpu", CPU), (CPU, {}), ((CPU, {}),), ((CPU, {}), CPU), [[CPU, {}]]])
def test_providers_are_named_as_onnxruntime_takes_them(provider):
    assert trainer(provider=provider).step(batch()) == trainer().step(batch())


def test_the_callers_session_options_are_used_and_left_as_they_were(monkeypatch):
    def opened(source, options, **keywords):
        seen.append((options.intra_op_num_threads, options.logid))
        return original(source, options, **keywords)

    seen, original, options = [], onnxruntime.InferenceSession, onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.logid = 3, "mine"
    monkeypatch.setattr(onnxruntime, "InferenceSession", opened)
    trainer(session_options=options, threads=1).step(batch())
    assert set(seen) == {(1, "mine")} and options.intra_op_num_threads == 3


@pytest.mark.parametrize("fault", ["overwritten", "raises", "falls back"])
def test_a_missing_gpu_is_an_error_that_names_both_causes(folder, monkeypatch, fault):
    def opened(source, options, **_):
        if fault == "raises":
            raise RuntimeError("CUDA failure 35")
        return original(source, options, providers=[CPU])

    original = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", opened)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU] + [CUDA] * (fault != "overwritten"))
    outcome = train("--provider", "cuda")
    assert outcome.status == 1 and "pip install onnxruntime-gpu" in outcome.err and "NVIDIA driver" in outcome.err
    assert ("could not start" in outcome.err) == (fault != "overwritten")
    assert ("CUDA failure 35" in outcome.err) == (fault == "raises")


def test_a_missing_openvino_names_its_package(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    with pytest.raises(RewriterError, match="pip install onnxruntime-openvino"):
        trainer(provider="openvino")
