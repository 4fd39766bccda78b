"""The stage of `--lora`: each chosen weight gets a `LowRank` marker, and the rules of the phase `lora` do the rest."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterator

import onnx_ir as ir

from rewriter.base.diagnostics import OptionError, listed, suggestion
from rewriter.engine import firing, worklist
from rewriter.engine.passes import Pass
from rewriter.engine.state import Engine
from rewriter.ir import ordering, schemas
from rewriter.ir.inference import stored_tensor
from rewriter.ir.program import Program, all_nodes
from rewriter.model import weights
from rewriter.model.names import former_names
from rewriter.pipeline.job import Job

FACTORS = ("_lora_left", "_lora_right")
"""An adapted float weight `W` stands for `W + W_lora_left @ W_lora_right`."""
_DEEPEST_VIEW = 3  # such as a Transpose of a Cast of a DequantizeLinear


def add_adapters(job: Job, pass_: Pass) -> None:
    if not job.options.lora:
        return
    program = job.program
    known = set(job.stored.weights)
    matches = {
        pattern: [
            w for w in _matrices(program, pattern) if w in known or w.name == pattern or not weights.is_stored_float(w)
        ]
        for pattern in job.options.lora
    }
    chosen = [w for w in dict.fromkeys(w for found in matches.values() for w in found) if w not in job.frozen]
    adapted = adapt(job.engine, pass_, chosen)
    for pattern, found in matches.items():
        if not any(w in adapted for w in found):
            frozen = " that --freeze leaves" * any(w in job.frozen for w in found)
            names = [*(w.name or "" for w in _stored_matrices(program)), *(n.name or "" for n in program.graph)]
            names += [name for name, _ in former_names(program)]
            hint = suggestion(pattern.strip("*"), set(names) - {pattern}, 3) or "`rewriter inspect` lists the weights"
            if found and not frozen:
                readers = dict.fromkeys(node.op_type for w in found for node, _ in w.uses())
                hint = f"no rule adds an adapter to the weight of {listed(list(readers))}"
            raise OptionError(f"--lora {pattern!r} matches no weight of a MatMul or Gemm{frozen}; {hint}")
    job.report.adapters = {w.name or "": [factor.name or "" for factor in pair] for w, pair in adapted.items()}
    job.frozen.update(known.difference(job.named))


def drop_unreached(job: Job, reached: Collection[ir.Value]) -> None:
    """A weight whose factors get no gradient stays as it is, so the summary must not call it adapted."""
    adapters, names = job.report.adapters, {value.name for value in reached}
    if idle := [weight for weight, factors in adapters.items() if names.isdisjoint(factors)]:
        job.warn(
            "unreached-adapter",
            f"no gradient reaches the adapters of {listed(idle)}, so they learn nothing: there is no path from them "
            "to the loss, or --stop or a rule cuts it",
        )
        job.report.adapters = {weight: factors for weight, factors in adapters.items() if weight not in idle}
        job.report.left_out |= dict.fromkeys(idle, "with no path to the loss")


def adapt(engine: Engine, pass_: Pass, chosen: list[ir.Value]) -> dict[ir.Value, list[ir.Value]]:
    """Returns the factors of each weight that a rule took. The others are left as they were."""
    program, op, graph = engine.program, engine.op, engine.program.graph
    marks = {}
    for w in chosen:
        readers = list(w.uses())
        with op.inside(w.graph, w.name):
            marks[w] = mark = op.append(schemas.MARKER_DOMAIN, "LowRank", [w], [], 1)
        program.learn(mark.outputs[0], program.fact(w)._replace(content=None))
        for reader, index in readers:
            reader.replace_input_with(index, mark.outputs[0])
    worklist.sweep(
        engine, pass_, [node for node in ordering.inner_first(graph) if node.domain != schemas.MARKER_DOMAIN]
    )
    found = {w: [op.states.get(f"{w.name}{suffix}") for suffix in FACTORS] for w in chosen}
    adapted = {w: [factor for factor in pair if factor is not None] for w, pair in found.items() if all(pair)}
    worklist.sweep(engine, pass_, [marks[w] for w in adapted])
    for w, mark in marks.items():
        if mark not in program.retired:
            firing.replace(engine, mark, [w], [])
    ordering.sort(graph)
    return adapted


def _is_matrix(value: ir.Value) -> bool:
    return (tensor := stored_tensor(value)) is not None and len(tensor.shape) > 1


def _stored_matrices(program: Program) -> list[ir.Value]:
    return [v for v in program.names.values() if v.producer() not in program.retired and _is_matrix(v)]


def _matrices(program: Program, pattern: str) -> list[ir.Value]:
    """A pattern may name nodes too, since exporters often leave a weight with no more than a number."""
    stored, nodes = _stored_matrices(program), [node for node in all_nodes(program.graph) if node.name]
    is_exact = pattern in program.names or any(node.name == pattern for node in nodes)

    def fits(name: str | None) -> bool:
        return name == pattern if is_exact else fnmatch.fnmatchcase(name or "", pattern)

    read = (w for node in nodes if fits(node.name) for value in node.inputs for w in _behind(value, _DEEPEST_VIEW))
    renamed = (w for name, w in former_names(program) if fits(name) and _is_matrix(w))
    return list(dict.fromkeys([*(w for w in stored if fits(w.name)), *renamed, *read]))


def _behind(value: ir.Value | None, depth: int) -> Iterator[ir.Value]:
    """The stored matrix that a tensor is, or is made of with no data."""
    if value is None:
        return
    if _is_matrix(value):
        yield value
    elif depth and (node := value.producer()) is not None and node.inputs:
        is_fixed = all(other is None or stored_tensor(other) is not None for other in node.inputs[1:])
        yield from _behind(node.inputs[0] if is_fixed else None, depth - 1)
