"""Runs a guessed model in another process first: some onnxruntime kernels abort on inputs that they do not expect."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

_LONGEST_RUN = 20


@functools.cache
def _process() -> subprocess.Popen[bytes]:
    # Run as a script, it imports onnxruntime alone; -P keeps its folder's modules from hiding others.
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-P", __file__], **pipes)
    atexit.register(_end, process)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(OSError, ValueError):
        process.communicate()


def survives(model: bytes, feed: Mapping[str, Any], libraries: Sequence[str] = ()) -> bool:
    """Whether onnxruntime comes back from this model, with results or with an error."""
    process = _process()
    assert process.stdin and process.stdout
    with contextlib.suppress(OSError):
        pickle.dump((model, dict(feed), list(libraries)), process.stdin)
        process.stdin.flush()
        if process.stdout.read(1):
            return True
    _end(process)
    _process.cache_clear()
    return False


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # a kernel may print
    import onnxruntime

    while True:
        try:
            model, feed, libraries = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        timer = threading.Timer(_LONGEST_RUN, os._exit, (1,))
        timer.start()
        with contextlib.suppress(Exception):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            for library in libraries:
                options.register_custom_ops_library(library)
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
            session.run(None, {value.name: feed[value.name] for value in session.get_inputs()})
        timer.cancel()
        answers.write(b".")


if __name__ == "__main__":
    _serve()
