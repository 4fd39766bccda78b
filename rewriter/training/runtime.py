"""onnxruntime's sessions, and the buffers in which a trainer's state stays between their runs."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from rewriter.base.diagnostics import RunError
from rewriter.io import saving, slots
from rewriter.ir import facts
from rewriter.runtime import loadable
from rewriter.training import providers
from rewriter.training.schedule import whole_number

_LARGEST_IN_MEMORY = 1 << 28  # bytes; beyond this, going through a file saves two copies of the weights
_OPENING = threading.Lock()
"""A caller's SessionOptions cannot be copied, so its count of threads is changed while a session opens."""

Buffers = dict[str, onnxruntime.OrtValue]


class Runtime:
    """Where graphs run."""

    def __init__(self, provider: Any = None, threads: int | None = None, options: Any = None) -> None:
        self.providers = providers.chosen(provider)
        self._provider, settings = self.providers[0]
        on_cuda = self._provider in providers.ON_CUDA
        self.device = ("cuda", int(settings.get("device_id", 0))) if on_cuda else ("cpu", 0)
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self.options = options or onnxruntime.SessionOptions()
        if options is None:
            self.options.log_severity_level = 4  # each failure is raised as well
            # Sessions take turns, and the idle threads of one would spin on the cores that the next one needs.
            self.options.add_session_config_entry("session.force_spinning_stop", "1")
        if on_cuda:  # or a missing driver would first show as a buffer that cannot be made
            self._check_start()

    def _check_start(self) -> None:
        try:
            session = self._created(loadable.smallest_model())
        except Exception as error:  # onnxruntime's errors have no common base
            raise providers.not_started(self._provider, error) from None
        if self._provider not in session.get_providers():
            raise providers.not_started(self._provider)

    def open(self, model: ir.Model) -> onnxruntime.InferenceSession:
        if sum(slot.tensor.nbytes for slot in slots.all_slots(model)) <= _LARGEST_IN_MEMORY:
            return self._session(saving.to_proto(model).SerializeToString())
        with tempfile.TemporaryDirectory(prefix="rewriter-", ignore_cleanup_errors=True) as folder:
            saving.save(model, path := os.path.join(folder, "step.onnx"))
            return self._session(path)

    def _session(self, source: str | bytes) -> onnxruntime.InferenceSession:
        try:
            session = self._created(source)
        except Exception as error:
            raise RunError(f"onnxruntime cannot load the training graph: {error}") from None
        if self._provider not in session.get_providers():
            raise providers.not_started(self._provider)
        return session

    def _created(self, source: str | bytes) -> onnxruntime.InferenceSession:
        with _OPENING:
            before = self.options.intra_op_num_threads
            self.options.intra_op_num_threads = self._threads or before
            try:  # with fallback, a failure is printed on standard output, and the CPU takes over
                return onnxruntime.InferenceSession(source, self.options, providers=self.providers, enable_fallback=0)
            finally:
                self.options.intra_op_num_threads = before

    def buffer(self, like: Any) -> onnxruntime.OrtValue:
        shape, kind = list(like.shape), like.dtype.numpy().type
        try:
            return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, kind, *self.device)
        except Exception as error:
            raise RunError(f"onnxruntime cannot make a buffer for {like} on {self.device[0]}: {error}") from None


class Bank:
    """Named tensors in two sets of buffers. A run reads one and writes the other, since writing over an input
    corrupts a step. Until `flip`, it has changed nothing. Each set is allocated when it is first needed."""

    def __init__(self, runtime: Runtime, start: Mapping[str, Any]) -> None:
        self._runtime, self._start = runtime, dict(start)
        self.kinds = {name: facts.Fact(tensor.dtype, tuple(tensor.shape)) for name, tensor in start.items()}
        self._sets: list[Buffers | None] = [None, None]

    def current(self) -> Buffers:
        if (buffers := self._sets[0]) is None:
            buffers = self._allocate()
            for name, tensor in self._start.items():
                buffers[name].update_inplace(np.asarray(tensor.numpy(), order="C"))
            self._sets[0], self._start = buffers, {}
        return buffers

    def spare(self) -> Buffers:
        if (buffers := self._sets[1]) is None:
            buffers = self._sets[1] = self._allocate()
        return buffers

    def _allocate(self) -> Buffers:
        return {name: self._runtime.buffer(kind) for name, kind in self.kinds.items()}

    def flip(self) -> None:
        self._sets.reverse()

    def trade_spare(self, buffers: Buffers) -> Buffers:
        """Hand out the spare buffers, and keep these of the same kinds in their place."""
        spare, self._sets[1] = self.spare(), buffers
        return spare

    def trade_current(self, other: Bank) -> None:
        """The spare buffers of another bank become the current ones here, in exchange for those."""
        self._sets[0] = other.trade_spare(self.current())

    def tensor(self, name: str) -> Any:
        """It may share its memory with a buffer, so it holds only until the next run."""
        return self._start[name] if self._sets[0] is None else ir.Tensor(self._sets[0][name].numpy())

    def array(self, name: str) -> np.ndarray:
        return np.array(self.tensor(name).numpy())

    def put(self, name: str, tensor: Any) -> None:
        if self._sets[0] is None:
            self._start[name] = tensor
        else:
            self._sets[0][name].update_inplace(np.asarray(tensor.numpy(), order="C"))


class Wiring(NamedTuple):
    """Buffers, and for each input or output of a graph that uses one, its key."""

    buffers: Buffers
    keys: Mapping[str, str]


class Session:
    """A graph, loaded when it first runs. The buffers of each way to run it are bound once."""

    def __init__(self, runtime: Runtime, model: ir.Model) -> None:
        self._runtime, self._model = runtime, model
        self._session: onnxruntime.InferenceSession | None = None
        self._bindings: dict[Any, Any] = {}

    def run(
        self,
        feed: Mapping[str, np.ndarray],
        reads: Sequence[Wiring],
        writes: Sequence[Wiring] = (),
        fetch: Sequence[str] = (),
    ) -> list[np.ndarray]:
        if self._session is None:
            self._session = self._runtime.open(self._model)
        key = (*(id(wiring.buffers) for wiring in (*reads, *writes)), len(writes), *fetch)
        if (binding := self._bindings.get(key)) is None:
            binding = self._bindings[key] = _bind(self._session, reads, writes, fetch)
        try:
            for name, array in feed.items():
                binding.bind_cpu_input(name, array)
            for name in fetch:  # anew, or it would have to keep its last shape
                binding.bind_output(name)
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        except Exception as error:
            given = ", ".join(f"{name} is {array.dtype}{list(array.shape)}" for name, array in feed.items())
            raise RunError(f"onnxruntime cannot run this batch, in which {given}: {error}") from None
        return [np.array(result.numpy()) for result in binding.get_outputs()[: len(fetch)]] if fetch else []


def _bind(session: Any, reads: Sequence[Wiring], writes: Sequence[Wiring], fetch: Sequence[str]) -> Any:
    binding = session.io_binding()
    for name in fetch:
        binding.bind_output(name)
    for wirings, bind in ((reads, binding.bind_ortvalue_input), (writes, binding.bind_ortvalue_output)):
        for buffers, keys in wirings:
            for name, key in keys.items():
                bind(name, buffers[key])
    return binding
