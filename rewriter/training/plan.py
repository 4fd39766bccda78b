"""What `rewriter train` is asked to do, and the trainer for it: a new one, or the one in a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rewriter.base import files
from rewriter.base.diagnostics import OptionError, RewriterError
from rewriter.io import loading, saving, tensor_files
from rewriter.lang.files import read_sources
from rewriter.pipeline.options import flag, normalised
from rewriter.training import checkpoints
from rewriter.training.schedule import whole_number
from rewriter.training.trainer import Trainer

Say = Callable[[str, str], None]
"""Takes a label, such as "warning", and a text."""


@dataclass(frozen=True)
class Course:
    """How a run goes through its data. A checkpoint keeps this. None stands for "not given"."""

    epochs: int | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    warmup: int | None = None
    decay: str | None = None
    validation: float | str | None = None
    """A share of the data, or a file."""
    label: list[str] | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name, least in {"epochs": 1, "batch_size": 1, "accumulate": 1, "warmup": 0}.items():
            if getattr(self, name) is not None:
                whole_number(flag(name), getattr(self, name), least)
        if isinstance(self.validation, float) and not 0 <= self.validation < 1:
            raise OptionError(f"--validation takes a share from 0 to below 1, or a file, not {self.validation:g}")


@dataclass(frozen=True)
class Plan:
    model: str
    data: str
    output: str
    checkpoint: str
    log: str
    plot: str | None = None
    resume: bool = False
    course: Course = field(default_factory=Course)
    keywords: dict[str, Any] = field(default_factory=dict)
    """Those of `apply`."""
    runtime: dict[str, Any] = field(default_factory=dict)


def open_trainer(plan: Plan, say: Say) -> tuple[Trainer, Course]:
    """Each file that will be written is checked first, so that no training is done in vain."""
    model = loading.load(plan.model)
    held_out = [plan.course.validation] if isinstance(plan.course.validation, str) else []
    outputs = {"-o": plan.output, "--checkpoint": plan.checkpoint, "--log": plan.log, "--plot": plan.plot}
    given = [(name, path) for name, path in outputs.items() if path is not None]
    for _, path in given:
        files.check_writable(path, [*saving.sources(model), plan.data, *held_out, *plan.keywords.get("rules", ())])
    for (first, a), (second, b) in itertools.combinations(given, 2):
        if files.same_file(a, b) and a != os.devnull:
            raise OptionError(f"{first} and {second} are both {a}; give each a name of its own")
    if plan.resume and os.path.exists(plan.checkpoint):
        reader = checkpoints.Reader(plan.checkpoint)
        checkpoints.check_model(reader.checkpoint, model, plan.checkpoint)
        return _resumed(plan, Trainer._resumed(reader, model, **plan.runtime), say)
    if plan.resume:
        say("warning", f"there is no checkpoint {plan.checkpoint} to resume, so training starts from the beginning")
    trainer = Trainer(model, **plan.runtime, **plan.keywords)
    trainer._model_name = os.path.basename(plan.model)
    return trainer, plan.course


def _resumed(plan: Plan, trainer: Trainer, say: Say) -> tuple[Trainer, Course]:
    """A flag that is left out keeps its saved value. Only --epochs and --lr may differ from it."""
    saved = {**vars(trainer._options), **trainer._progress.get("course", {})}
    saved |= {"seed": saved["seed"] or 0, "rules": [source.text for source in saved["rules"]]}
    given = {key: normalised(key, value) for key, value in plan.keywords.items()}
    if "rules" in given:
        given["rules"] = [source.text for source in read_sources(given["rules"])]
    course = {key: value for key, value in dataclasses.asdict(plan.course).items() if value is not None}
    for key, value in {**given, **course}.items():
        names_data = key in ("label", "decimal", "encoding") or (key == "validation" and isinstance(value, str))
        if key not in ("epochs", "lr") and not names_data and saved.get(key, value) != value:
            before = f"without {flag(key)}" if saved[key] in (None, (), [], False) else f"with {flag(key)} {saved[key]}"
            before = "with other rules" if key == "rules" else before
            raise OptionError(
                f"the run in the checkpoint {plan.checkpoint} was begun {before}; "
                f"leave out {flag(key)} to go on with it, or leave out --resume to start anew"
            )
    if given.get("lr", trainer.lr) != trainer.lr:
        say("note", f"the learning rate changes from {trainer.lr:g} to {given['lr']:g}")
        trainer.lr = trainer.report.learning_rate = given["lr"]
    own = {"accumulate": trainer._accumulate, "warmup": trainer._schedule.warmup, "decay": trainer._schedule.decay}
    return trainer, Course(**{**(trainer._progress.get("course") or own), **course})


def spare_old_checkpoint(path: str, say: Say) -> None:
    """A new run is about to save to `path`. Whoever forgot --resume must not lose the run that lies there."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return
    try:
        named, metadata = tensor_files.open_tensors(path)
    except RewriterError:
        named, metadata = {}, {}
    if not checkpoints.is_checkpoint(named, metadata):
        raise OptionError(f"--checkpoint {path} exists, and is damaged or no checkpoint; delete it, or name another")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        progress = json.loads(metadata["settings"])["progress"]
        if len(progress["history"]) >= progress["course"]["epochs"]:
            return
    with files.atomic_write(f"{path}.previous") as copy, open(path, "rb") as source:
        shutil.copyfileobj(source, copy)
    say("warning", f"{path} holds an unfinished run, which --resume would go on with; it is kept as {path}.previous")
