"""`Trainer`: a model, its optimizer and their state, a batch at a time."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from rewriter.base import files
from rewriter.base.diagnostics import OptionError, Source, listed, suggestion
from rewriter.data import batches
from rewriter.io import loading, saving, tensors
from rewriter.ir import facts
from rewriter.lang.files import read_sources
from rewriter.pipeline.options import Options, normalised
from rewriter.pipeline.report import Report
from rewriter.training import checkpoints, export, graphs
from rewriter.training.runtime import Bank, Buffers, Runtime, Session, Wiring
from rewriter.training.schedule import Schedule, whole_number

Batch = Mapping[str, Any]
Arrays = dict[str, np.ndarray]


class Trainer:
    """Trains a model, which is left unchanged, on onnxruntime. Other keywords are those of `rewriter.apply`.

    `step` updates the weights after every `accumulate` batches, by their mean gradient. The rate rises over `warmup`
    updates and, with a `decay` of "linear" or "cosine", falls to zero at `total_steps`.
    """

    def __init__(
        self,
        model: loading.ModelLike,
        *,
        accumulate: int = 1,
        warmup: int = 0,
        decay: str | None = None,
        total_steps: int | None = None,
        provider: Any = None,
        threads: int | None = None,
        session_options: Any = None,
        **keywords: Any,
    ) -> None:
        options = Options.of(**{**keywords, "optimizer": keywords.get("optimizer") or "adam"})
        if options.state:
            raise OptionError("a Trainer keeps its state itself; leave `state` out, and call save(path)")
        self._options = dataclasses.replace(options, rules=tuple(read_sources(options.rules)))
        self._accumulate = whole_number("accumulate", accumulate, 1)
        self._schedule = Schedule(warmup, decay, total_steps)
        self._runtime = runtime = Runtime(provider, threads, session_options)
        self._model = loading.load(model)
        self._model_name = os.path.basename(model) if isinstance(model, str | os.PathLike) else None
        self._graph = graph = graphs.gradient_graph(self._model, self._options)
        self._weights = {name: name for name in graph.report.wrt}
        start = {name: graph.start.pop(name) for name in self._weights}
        zeros = {name: tensors.filled(tensor.shape, tensor.dtype) for name, tensor in start.items()}
        self._sum, self._fresh = Bank(runtime, zeros), Bank(runtime, zeros)
        self._update = update = graphs.update_graph(self._sum.kinds, self._options)
        self._rate_type = update.start.pop(update.report.rate_input or "").dtype.numpy()
        self._slots = {name: name for name in update.start}
        self._trained, self._statistics = Bank(runtime, start | update.start), Bank(runtime, graph.start)
        self._backward, self._optimizer = Session(runtime, graph.model), Session(runtime, update.model)
        self._evaluators: dict[bool, tuple[graphs.Graph, Session]] = {}
        self._lr = float(update.report.learning_rate or 0)
        self._steps = self._batches = self._pending = self._skipped = 0
        self._progress: dict[str, Any] = {}
        """Where `rewriter train` is in its data."""
        self._reader: checkpoints.Reader | None = None
        self.report: Report = dataclasses.replace(
            graph.report, optimizer=update.report.optimizer, learning_rate=self._lr, gradients={}, updates={}
        )
        """What is trained and what is left out, as `apply` reports it."""
        for message in self.report.warnings:
            warnings.warn(message, stacklevel=2)

    # ---- Training

    def step(self, batch: Batch) -> float:
        """Learn from a dict of arrays. Returns the loss before the update.

        A batch whose loss or gradient is not finite changes nothing, gives a RuntimeWarning and counts in `skipped`.
        """
        (loss,) = self._add_gradient(batch, [self._loss])
        if self._pending >= self._accumulate:
            self.update()
        return float(loss.sum(dtype=np.float64))

    def backward(self, batch: Batch) -> Arrays:
        """The first half of `step`: add the batch's gradient to the sum. Returns the model's outputs and the loss."""
        names = list(dict.fromkeys([self._loss, *self._graph.outputs]))
        return dict(zip(names, self._add_gradient(batch, names)))

    def update(self, *, mean: bool = True, keep: bool = False) -> None:
        """The second half: update the weights by the mean gradient so far, if there is one, or else by the sum.

        With `keep`, the sum is not cleared.
        """
        if not self._pending:
            return
        gradients, report = self._sum.current(), self._update.report
        if mean and self._pending > 1:
            gradients, factor = self._sum.spare(), {"factor": np.array(1 / self._pending)}
            self._scaler.run(factor, [self._numbered("a", self._sum.current())], [self._numbered("result", gradients)])
        rate = np.array(self._lr * self._schedule.factor(self._steps), self._rate_type)
        now, spare = self._trained.current(), self._trained.spare()
        reads = [Wiring(now, self._weights), Wiring(now, self._slots), Wiring(gradients, self._gradient_inputs)]
        self._optimizer.run({report.rate_input or "": rate}, reads, [Wiring(spare, self._next_outputs)])
        for name in self._constant_slots:
            spare[name].update_inplace(now[name].numpy())
        self._trained.flip()
        self._steps, self._pending = self._steps + 1, self._pending * keep

    def discard(self) -> None:
        """Clear the sum of gradients."""
        self._pending = 0

    def _add_gradient(self, batch: Batch, fetch: list[str]) -> list[np.ndarray]:
        target = (self._fresh if self._pending else self._sum).current()
        witness, *results = self._run_backward(batch, target, [self._graph.witness, *fetch])
        self._batches += 1
        if not (np.isfinite(results[0]).all() and math.isfinite(witness)):
            self._skipped += 1
            warnings.warn(self._why_skipped(batch, results[0], target), RuntimeWarning, stacklevel=3)
            return results
        if self._pending:
            reads = [self._numbered("a", self._sum.current()), self._numbered("b", target)]
            self._adder.run({}, reads, [self._numbered("result", self._sum.spare())])
            self._sum.flip()
        self._statistics.flip()
        self._pending += 1
        return results

    def _run_backward(self, batch: Batch, target: Buffers, fetch: list[str]) -> list[np.ndarray]:
        feed, statistics = batches.checked(self._graph.inputs, batch), self._statistics
        # Each batch has a seed of its own, so a resumed run draws the same Dropout masks as an unbroken one.
        onnxruntime.set_seed(zlib.crc32(f"{self._options.seed or 0} {self._batches}".encode()))
        reads = [Wiring(self._trained.current(), self._weights), Wiring(statistics.current(), self._statistic_inputs)]
        writes = [Wiring(target, self._gradient_outputs), Wiring(statistics.spare(), self._statistic_outputs)]
        return self._backward.run(feed, reads, writes, fetch)

    def _why_skipped(self, batch: Batch, loss: np.ndarray, gradients: Buffers) -> str:
        def spoilt(arrays: Iterable[tuple[str, Any]]) -> str:
            with np.errstate(all="ignore"):
                return listed([name for name, array in arrays if not np.isfinite(np.square(array).sum())])

        feed = batches.checked(self._graph.inputs, batch)
        if not np.isfinite(loss).all():
            cause = f"its loss is {loss.sum()}, which is not finite"
        elif names := spoilt((name, buffer.numpy()) for name, buffer in gradients.items()):
            cause = f"the gradient of {names} is not finite, or too large to square"
        else:
            cause = "it makes a running statistic not finite"
        names = listed([name for name, array in feed.items() if not np.isfinite(array).all()])
        hint = f"there is NaN or inf in {names}" if names else "if this goes on, lower --lr or use --clip-norm"
        return f"batch {self._batches} was skipped and changed nothing: {cause}; {hint}"

    # ---- Asking

    def gradients(self, batch: Batch) -> Arrays:
        """Each weight's gradient on this batch, before any clipping. Nothing is changed."""
        self._run_backward(batch, (self._fresh if self._pending else self._sum).current(), [])
        return {name: (self._fresh if self._pending else self._sum).array(name) for name in self._weights}

    def accumulated(self) -> Arrays:
        """The sum of the gradients since the last update."""
        if self._pending:
            return {name: self._sum.array(name) for name in self._weights}
        return {name: np.zeros(kind.shape, kind.dtype.numpy()) for name, kind in self._sum.kinds.items()}  # type: ignore

    def evaluate(self, batch: Batch) -> float:
        """The loss in eval mode: no Dropout, and BatchNormalization by its running statistics."""
        return float(self._forward(batch, True, [self._loss])[self._loss].sum(dtype=np.float64))

    def predict(self, batch: Batch) -> Arrays:
        """The model's outputs in eval mode, and the loss if the batch has the labels for it."""
        labels = self.report.added_inputs
        return self._forward(batch, not labels or (isinstance(batch, Mapping) and any(n in batch for n in labels)))

    def _forward(self, batch: Batch, with_loss: bool, fetch: list[str] | None = None) -> Arrays:
        if with_loss not in self._evaluators:
            state = [*self._weights, *self._statistics.kinds]
            graph = graphs.evaluation_graph(self._model, self._options, state, with_loss)
            graph.start = dict.fromkeys(graph.start)
            self._evaluators[with_loss] = graph, Session(self._runtime, graph.model)
        graph, session = self._evaluators[with_loss]
        reads = [
            Wiring(bank.current(), {name: name for name in names if name in graph.start})
            for bank, names in ((self._trained, self._weights), (self._statistics, self._statistic_inputs))
        ]
        fetch = fetch or graph.outputs
        return dict(zip(fetch, session.run(batches.checked(graph.inputs, batch), reads, (), fetch)))

    # ---- State

    @property
    def inputs(self) -> list[str]:
        """The names that a batch must have."""
        return [spec.name for spec in self._graph.inputs if spec.default is None]

    @property
    def lr(self) -> float:
        """The learning rate, before warm-up and decay."""
        return self._lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self._lr = normalised("lr", rate)

    @property
    def steps(self) -> int:
        """The number of updates so far."""
        return self._steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._steps = whole_number("steps", count, 0)
        if "step" in self._slots:
            self.assign({"step": self._steps})

    @property
    def skipped(self) -> int:
        """The number of batches that changed nothing because their loss or gradient was not finite."""
        return self._skipped

    def weights(self) -> Arrays:
        """Copies of the trained tensors."""
        return {name: self._trained.array(name) for name in self._weights}

    def statistics(self) -> Arrays:
        """Copies of the running statistics."""
        return {name: self._statistics.array(name) for name in self._statistics.kinds}

    def optimizer_state(self) -> Arrays:
        """Copies of the tensors that the optimizer's rule keeps."""
        return {name: self._trained.array(name) for name in self._slots}

    def assign(self, arrays: Mapping[str, Any], *, gradients: Mapping[str, Any] | None = None) -> None:
        """Replace weights, running statistics or optimizer state, by name. If one does not fit, none is replaced.

        `gradients` replaces the sum of gradients, and counts as one batch. Those that it lacks are zero.
        """
        wanted = [(self._statistics if n in self._statistics.kinds else self._trained, n, a) for n, a in arrays.items()]
        if gradients is not None:
            zeros = {name: np.zeros((), kind.dtype.numpy()) for name, kind in self._sum.kinds.items() if kind.dtype}
            blank = {name: np.broadcast_to(zero, self._sum.kinds[name].shape or ()) for name, zero in zeros.items()}
            wanted += [(self._sum, name, given) for name, given in {**blank, **gradients}.items()]
        changes = []
        for bank, name, given in wanted:
            if (kind := bank.kinds.get(name)) is None or kind.dtype is None:
                hint = suggestion(str(name), [*self._trained.kinds, *self._statistics.kinds])
                raise OptionError(f"this trainer has no weight, statistic or state {name!r}; {hint}".rstrip("; "))
            array = batches.checked([batches.Input(name, kind.dtype.numpy(), kind.shape)], {name: given})[name]
            changes.append((bank, name, ir.Tensor(array.copy())))
        for bank, name, tensor in changes:
            bank.put(name, tensor)
        self._pending = self._pending if gradients is None else 1

    # ---- Files

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the original model with the trained weights and running statistics. Adapters are merged."""
        export.export(self._model, self._model_state(), path, self._options.rules, "the trainer")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint: one file with all that `load` needs. A failure or a kill leaves the old one whole."""
        options = {
            key: value for key, value in vars(self._options).items() if value not in (None, ()) and value is not False
        }
        options["rules"] = [[os.path.basename(source.path), source.text] for source in self._options.rules]
        settings = {
            "options": options,
            "schedule": dataclasses.asdict(self._schedule),
            **{key: getattr(self, f"_{key}") for key in ("accumulate", *_RESTORED)},
        }
        checkpoint = checkpoints.Checkpoint(
            settings,
            self._model_state(),
            {name: self._trained.tensor(name) for name in self._slots},
            {name: self._sum.tensor(name) for name in self._weights if self._pending},
            checkpoints.pack(self._model),
        )
        checkpoints.save(checkpoint, path, saving.sources(self._model))
        if self._reader is not None and files.same_file(path, self._reader.path):
            self._reader.reopen()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        provider: Any = None,
        threads: int | None = None,
        session_options: Any = None,
    ) -> Trainer:
        """The trainer that `save` wrote, ready to go on."""
        return cls._resumed(
            checkpoints.Reader(path), None, provider=provider, threads=threads, session_options=session_options
        )

    @classmethod
    def _resumed(cls, reader: checkpoints.Reader, model: ir.Model | None, **runtime: Any) -> Trainer:
        saved, path = reader.checkpoint, reader.path
        try:
            settings, restored = saved.settings, {f"_{key}": saved.settings[key] for key in _RESTORED}
            options = settings["options"] | {"rules": [Source(*pair) for pair in settings["options"]["rules"]]}
            keywords = {"accumulate": settings["accumulate"], **settings["schedule"], **options, **runtime}
        except (KeyError, TypeError, ValueError) as error:
            raise OptionError(f"the settings in the checkpoint {path} are incomplete: {error!r}") from None
        trainer = cls(checkpoints.unpack(saved.model, path) if model is None else model, **keywords)
        groups: list[tuple[Bank, Iterable[str], dict[str, Any]]] = [
            (trainer._trained, trainer._weights, saved.state),
            (trainer._statistics, trainer._statistics.kinds, saved.state),
            (trainer._trained, trainer._slots, saved.optimizer),
            (trainer._sum, trainer._weights if settings["pending"] else (), saved.gradient),
        ]
        for bank, names, stored in groups:
            for name in names:
                if name not in stored or facts.of_tensor(stored[name], False) != bank.kinds[name]:
                    raise OptionError(f"the checkpoint {path} lacks {name!r} as {bank.kinds[name]}")
                bank.put(name, stored[name])
        vars(trainer).update(restored, _reader=reader)
        trainer.report.learning_rate = trainer.lr
        return trainer

    def _model_state(self) -> dict[str, Any]:
        banks = ((self._trained, self._weights), (self._statistics, self._statistics.kinds))
        return {name: bank.tensor(name) for bank, names in banks for name in names}

    # ---- Which buffer each input and output uses

    @property
    def _loss(self) -> str:
        return self.report.loss or ""

    @functools.cached_property
    def _gradient_outputs(self) -> dict[str, str]:
        return {output: name for name, output in self._graph.report.gradients.items()}

    @functools.cached_property
    def _gradient_inputs(self) -> dict[str, str]:
        return {given: name for name, given in self._update.report.gradients.items()}

    @functools.cached_property
    def _statistic_inputs(self) -> dict[str, str]:
        return {name: name for name in self._statistics.kinds}

    @functools.cached_property
    def _statistic_outputs(self) -> dict[str, str]:
        return {self._graph.report.updates[name]: name for name in self._statistics.kinds}

    @functools.cached_property
    def _next_outputs(self) -> dict[str, str]:
        return {output: name for name, output in self._update.report.updates.items()}

    @functools.cached_property
    def _constant_slots(self) -> list[str]:
        return [name for name in self._slots if name not in self._update.report.updates]

    @functools.cached_property
    def _adder(self) -> Session:
        return Session(self._runtime, graphs.sum_graph(self._sum.kinds, scaled=False))

    @functools.cached_property
    def _scaler(self) -> Session:
        return Session(self._runtime, graphs.sum_graph(self._sum.kinds, scaled=True))

    def _numbered(self, prefix: str, buffers: Buffers) -> Wiring:
        return Wiring(buffers, {f"{prefix}{index}": name for index, name in enumerate(self._weights)})


_RESTORED = ("lr", "steps", "batches", "pending", "skipped", "progress", "model_name")
