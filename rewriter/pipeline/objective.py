"""Decides where the gradient starts."""

from __future__ import annotations

import onnx_ir as ir

from rewriter.base.diagnostics import OptionError, RewriterError, listed
from rewriter.ir import facts, sizes
from rewriter.pipeline import markers
from rewriter.pipeline.job import Job
from rewriter.transforms.phases import PREPARE


def float_outputs(job: Job) -> list[ir.Value]:
    outputs = dict.fromkeys(map(job.program.current, job.outputs))
    return [value for value in outputs if job.program.fact(value).is_float]


def has_one_element(job: Job, value: ir.Value) -> bool:
    fact = job.program.fact(value)
    shapes = (fact.shape, None if facts.contradict(fact, stated := facts.declared(value)) else stated.shape)
    return not fact.containers and any(shape is not None and all(size == 1 for size in shape) for shape in shapes)


def find_loss(job: Job) -> ir.Value | None:
    """The loss that the flags or the model's outputs point to, if any."""
    program, options = job.program, job.options
    if options.loss_fn:
        return _added_loss(job, options.loss_fn)
    outputs = [program.current(value) for value in job.outputs]
    loss = program.current(job.loss) if job.loss else next((v for v in outputs if v.name == "loss"), None)
    if loss is None:
        candidates = [value for value in float_outputs(job) if has_one_element(job, value)]
        if len(candidates) > 1:
            shown = listed([value.name or "" for value in candidates], 20)
            raise OptionError(f"several outputs could be the loss: {shown}; choose one with --loss NAME")
        return candidates[0] if candidates else None
    fact = program.fact(loss)
    if not fact.is_float or fact.containers:
        raise OptionError(f"the loss {loss.name!r} is {fact}, which has no gradient; name a float tensor with --loss")
    if not has_one_element(job, loss):
        several = "has" if fact.shape and isinstance(sizes.product(fact.shape), int) else "may have"
        job.note(
            "summed-loss", f"{loss.name} {several} several elements ({fact}), so the gradient is that of their sum"
        )
    return loss


def _added_loss(job: Job, kind: str) -> ir.Value:
    program = job.program
    predictions = [program.names[name] for name in job.options.prediction] or float_outputs(job)
    for value in predictions:
        if not program.fact(value).is_float:
            raise OptionError(f"--prediction {value.name!r} is {program.fact(value)}; a loss needs a float tensor")
    if not predictions:
        raise OptionError("the model has no float output; name the tensor for --loss-fn with --prediction NAME")
    try:
        loss = markers.expand(job, "Loss", predictions, PREPARE)
    except RewriterError as error:
        if len(predictions) == 1 or error.code != "extra-input":
            raise
        shown = listed([value.name or "" for value in predictions], 20)
        raise OptionError(f"--loss-fn {kind} takes fewer tensors than {shown}; choose with --prediction NAME") from None
    program.claim(loss, "loss")
    job.report.ignored_outputs = [v.name or "" for v in map(program.current, job.outputs) if v not in predictions]
    return loss
