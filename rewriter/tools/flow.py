"""Marks on a diagram where the gradient went, and says of each tensor why it has one or has none."""

from __future__ import annotations

import collections
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from rewriter.base.diagnostics import listed
from rewriter.ir import ordering, schemas
from rewriter.pipeline.job import Job
from rewriter.tools.diagram import Diagram, Hop, Node, Tensor, connect
from rewriter.transforms.state import CAPTURED, Step, Sweep

_LONGEST_BYPASS = 8
_MOST_OBSTACLES = 8
_WITH_GRADIENT = ("start", "gradient")


class _Obstacle(NamedTuple):
    text: str
    is_deliberate: bool = True
    """A stop or a rule is more likely to be the answer than a side path that only reads the shape."""


def mark_flow(diagram: Diagram, job: Job) -> None:
    program = job.program
    sweeps = job.engine.sweeps[: len(job.requests) + 1]  # the last sweep of --jvp goes through the backward graph
    for sweep in sweeps:
        for value in sweep.wrt:
            if value.producer() is None:
                diagram.tensor(value)
    known = {program.current(value): tensor for value, tensor in diagram.tensors.items()} | diagram.tensors
    starts = [known.get(y) or _added_loss(diagram, job, y, known) for sweep in sweeps for y, _ in sweep.seeds]
    for value in program.stopped:
        if value in known:
            known[value].state, known[value].why = "stopped", "--stop names it"
    for sweep in sweeps:
        for value in sweep.wrt:
            if value in known:
                known[value].is_trained = value in sweep.gradients or bool(job.named)
    _mark_nodes(diagram, job, known)
    hops = _hops(sweeps, known, job)
    _spread([start for start in starts if start.state != "stopped"], hops)
    _explain_the_rest(diagram, job, starts, {known[v] for sweep in sweeps for v in sweep.wrt if v in known})


def _added_loss(diagram: Diagram, job: Job, loss: ir.Value, known: dict[ir.Value, Tensor]) -> Tensor:
    """All that --loss-fn emitted, as one node."""
    read = [v for node in ordering.ancestors(loss.graph, [loss], known) for v in ordering.operands(node)]
    inputs = [known.get(v) or diagram.tensor(v) for v in dict.fromkeys(read) if v in known or v.is_graph_input()]
    known[loss] = diagram.tensor(loss)
    diagram.extra_nodes.append(Node(job.options.loss_fn or "loss", "Loss", [], inputs, [known[loss]]))
    connect(diagram.extra_nodes[-1])
    diagram.by_name.update((tensor.name, tensor) for tensor in (*inputs, known[loss]))
    return known[loss]


def _mark_nodes(diagram: Diagram, job: Job, known: dict[ir.Value, Tensor]) -> None:
    engine, aliases = job.engine, job.program.aliases
    for firing in engine.trace:
        if node := diagram.owner(firing.node):
            node.firings.append(firing)
    for rule, reader, value in engine.cuts:
        tensor = known.get(value) or diagram.by_name.get(aliases.get(value, ""))
        if (node := diagram.owner(reader)) and tensor:
            node.cuts[tensor] = rule
    for blocker in engine.blockers:
        operator = schemas.operator_text(blocker.node.domain, blocker.node.op_type)
        text = f"no gradient for {operator}" + f", input {blocker.edge}" * (blocker.edge != CAPTURED)
        node = diagram.owner(blocker.node)
        while node is not None:
            node.blockers.append(text + f" ({blocker.reason})" * bool(blocker.reason))
            node = node.parent


def _hops(sweeps: Sequence[Sweep], known: dict[ir.Value, Tensor], job: Job) -> dict[Tensor, dict[Tensor, Hop]]:
    """From each of the model's tensors to the next ones, across the tensors that rules put between them."""
    steps: dict[ir.Value, list[Step]] = collections.defaultdict(list)
    for step in (step for sweep in sweeps for step in sweep.steps):
        for value, gradient in zip(step.node.outputs, step.gradients):
            if gradient is not None:
                steps[value].append(step)
    hops: dict[Tensor, dict[Tensor, Hop]] = collections.defaultdict(dict)
    for output in [value for value in steps if value in known]:
        source, pending, seen = known[output], [output], {output}
        for value in pending:
            for step in steps.get(value, ()):
                for target, _ in step.terms:
                    if known.get(target, source) is not source:
                        hops[source].setdefault(known[target], Hop(source, _rule_names(step, target, job)))
                    elif target not in seen:
                        seen.add(target)
                        pending.append(target)
    return hops


def _rule_names(step: Step, target: ir.Value, job: Job) -> tuple[str, ...]:
    origin = job.engine.origins.get(step.node)
    own = [f for f in step.firings if f.node is step.node]
    chosen = [f for f in own if f.tensor is target] or [f for f in own if f.tensor is None]
    return tuple(dict.fromkeys(f.name for f in (*([origin] if origin and origin.rule else []), *chosen)))


def _spread(starts: list[Tensor], hops: dict[Tensor, dict[Tensor, Hop]]) -> None:
    """Breadth first, so that paths are short. All that lies behind a blocker is blocked, even if it has other paths."""
    for start in starts:
        start.state, start.why = "start", "the gradient starts here"
    reached = list(dict.fromkeys(starts))
    for source in reached:
        for target, hop in hops.get(source, {}).items():
            _draw(source, target, hop)
            if target.state not in _WITH_GRADIENT:
                target.state, target.hop, target.why = "gradient", hop, "it gets a gradient"
                reached.append(target)
    blocked = [(t, t.maker) for t in reached if t.maker and t.maker.blockers]
    for source, culprit in blocked:
        for target, hop in hops.get(source, {}).items():
            if target.state != "blocked" and not (source.maker is culprit and hop.rules and not _is_nested(culprit)):
                target.state, target.hop = "blocked", hop
                target.why = f"its gradient is blocked at {culprit.name}: {culprit.blockers[0]}"
                blocked.append((target, culprit))


def _is_nested(node: Node) -> bool:
    """Whether the blocker lies in what a forward rule made of the node."""
    return any(firing.tensor is None for firing in node.firings)


def _draw(source: Tensor, target: Tensor, hop: Hop) -> None:
    """Mark the edges that a hop covers. A rule of several nodes leaps over the tensors between them."""
    assert source.maker is not None
    paths, seen = [[source]], {source}
    for path in paths:
        if (maker := path[-1].maker) is None or len(path) > _LONGEST_BYPASS:
            continue
        if target in maker.inputs:
            for later, earlier in zip(path, [*path[1:], target]):
                assert later.maker is not None
                later.maker.flows.add(earlier)
                if later.state == "none":
                    later.state, later.hop = "bypassed", hop
                    later.why = (
                        f"it has no gradient of its own: by {listed(hop.rules) or 'a rule'}, "
                        f"that of {source.name} goes straight to {target.name}"
                    )
            return
        paths += [[*path, tensor] for tensor in maker.inputs if tensor not in seen]
        seen.update(maker.inputs)
    source.maker.flows.add(target)
    source.maker.inputs.append(target)
    target.readers.append(source.maker)


def _explain_the_rest(diagram: Diagram, job: Job, starts: list[Tensor], wanted: set[Tensor]) -> None:
    """Say why each tensor that the gradient did not reach has none. The first reason that holds is given."""
    nodes = [node for node in diagram.all_nodes() if node.parent is None]
    varied, obstacles = _downstream(nodes, wanted), _obstacles(nodes, starts)
    behind_frozen = _downstream(nodes, {t for t in diagram.tensors.values() if t.kind == "weight"} - wanted)
    goal = listed([start.name for start in starts]) or "any start"
    for value, tensor in diagram.tensors.items():
        if tensor.state != "none":
            continue
        if why := _why_impossible(tensor, starts):
            tensor.why = why
        elif value in job.frozen:
            tensor.state, tensor.why = "frozen", "--freeze names it"
        elif why := _why_cut_off(obstacles.get(tensor), tensor in varied, goal):
            tensor.why = why
        else:
            _explain_unwanted(tensor, job.stored.others.get(value), tensor in behind_frozen)


def _downstream(nodes: list[Node], sources: set[Tensor]) -> set[Tensor]:
    """The sources, and the float tensors that depend on them along edges that no rule cuts."""
    reached = set(sources)
    for node in nodes:
        if any(tensor in reached and tensor not in node.cuts for tensor in node.inputs):
            reached.update(tensor for tensor in node.outputs if tensor.fact.is_float)
    return reached


def _obstacles(nodes: list[Node], starts: list[Tensor]) -> dict[Tensor, dict[_Obstacle, None]]:
    """For each tensor that a start depends on, what lies between the two: nothing, if some path is open."""
    obstacles: dict[Tensor, dict[_Obstacle, None]] = {start: {} for start in starts}
    for node in reversed(nodes):
        for output in (tensor for tensor in node.outputs if tensor in obstacles):
            for tensor in node.inputs:
                here = _obstacle(node, tensor, output)
                found = {here: None} if here else obstacles[output]
                if not found or obstacles.get(tensor) == {}:
                    obstacles[tensor] = {}
                elif len(known := obstacles.setdefault(tensor, {})) < _MOST_OBSTACLES:
                    known.update(found)
    return obstacles


def _obstacle(node: Node, tensor: Tensor, output: Tensor) -> _Obstacle | None:
    if output.state == "stopped":
        return _Obstacle(f"by --stop {output.name}")
    if rule := node.cuts.get(tensor):
        effect = "stops the gradient" if rule.cut == "stop" else "gives zero"
        return _Obstacle(f"at {node.name}, rule {rule.name} {effect}")
    if tensor.fact.is_float and not output.fact.is_float:
        return _Obstacle(f"{node.name} makes no float tensor of it", is_deliberate=False)
    return None


def _why_impossible(tensor: Tensor, starts: list[Tensor]) -> str:
    if not tensor.fact.is_float:
        return "only float tensors have a gradient"
    if not starts:
        return "--no-grad asks for no gradient"
    if tensor.maker and (owner := tensor.maker.parent):
        return f"it lies in a body of {owner.name}, where its gradient exists only while that body runs"
    return ""


def _why_cut_off(obstacles: dict[_Obstacle, None] | None, is_varied: bool, goal: str) -> str:
    if obstacles is None:
        return f"{goal} does not depend on it"
    if obstacles:
        ways = [way.text for way in sorted(obstacles, key=lambda way: not way.is_deliberate)]
        return f"every path to {goal} is cut: {'; '.join(ways[:3])}" + "; and others" * (len(ways) > 3)
    return f"the rules on its paths to {goal} give zero, or rewrote those paths without it" if is_varied else ""


def _explain_unwanted(tensor: Tensor, untrained_kind: str | None, is_behind_frozen: bool) -> None:
    """A gradient could reach the tensor, but nothing asks for one."""
    if untrained_kind is not None:
        why = f"{untrained_kind} are not trained by default"
    elif tensor.kind == "weight":
        tensor.state, why = "frozen", "it is not among the tensors that are trained"
    else:
        tensor.state = "frozen" if is_behind_frozen and tensor.kind == "inner" else "none"
        what = "is not differentiated" if tensor.maker is None else "depends on nothing that is differentiated"
        why = f"it {what}, so no gradient is needed"
    tensor.why = f"{why}; to get its gradient, pass --wrt {shlex.quote(tensor.name)}"


def path_to(tensor: Tensor) -> list[tuple[Tensor, Hop]]:
    """From the start to the tensor."""
    path: dict[Tensor, Hop] = {}
    while tensor.hop is not None and tensor not in path:
        path[tensor] = tensor.hop
        tensor = tensor.hop.source
    return list(path.items())[::-1]
