"""Marks on a diagram where the gradient went, and says of each tensor why it has one or has none."""

from __future__ import annotations

import collections
import shlex
from collections.abc import Sequence

import onnx_ir as ir

from rewriter.base.diagnostics import listed
from rewriter.engine.state import CAPTURED, Step, Sweep
from rewriter.ir import ordering, schemas
from rewriter.pipeline.job import Job
from rewriter.tools.diagram import Diagram, Hop, Node, Tensor, connect

_LONGEST_BYPASS = 8
_WITH_GRADIENT = ("start", "gradient")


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
    """Against the flow, each tensor inherits the obstacles that lie between it and the start."""
    nodes = [node for node in diagram.all_nodes() if node.parent is None]
    varied, behind_frozen = set(wanted), {t for t in diagram.tensors.values() if t.kind == "weight"} - wanted
    for node in nodes:
        for marked in (varied, behind_frozen):
            if any(t in marked and t not in node.cuts for t in node.inputs):
                marked.update(tensor for tensor in node.outputs if tensor.fact.is_float)
    # An empty entry means that some path is open.
    obstacles: dict[Tensor, dict[str, None]] = {start: {} for start in starts}
    for node in reversed(nodes):
        for output in (tensor for tensor in node.outputs if tensor in obstacles):
            for tensor in node.inputs:
                here = _obstacle(node, tensor, output)
                found = {here: None} if here else obstacles[output]
                if not found or obstacles.get(tensor) == {}:
                    obstacles[tensor] = {}
                elif len(known := obstacles.setdefault(tensor, {})) < 8:
                    known.update(found)
    goal = listed([start.name for start in starts]) or "any start"
    reasons = {diagram.tensors[v]: why for v, why in job.stored.others.items() if v in diagram.tensors}
    frozen = {diagram.tensors[value] for value in job.frozen if value in diagram.tensors}
    for tensor in diagram.tensors.values():
        if tensor.state != "none":
            continue
        ask = f"to get its gradient, pass --wrt {shlex.quote(tensor.name)}"
        inside = next((n.parent for n in ([tensor.maker] if tensor.maker else []) if n.parent), None)
        if not tensor.fact.is_float:
            tensor.why = "only float tensors have a gradient"
        elif not starts:
            tensor.why = "--no-grad asks for no gradient"
        elif inside is not None:
            tensor.why = f"it lies in a body of {inside.name}, where its gradient exists only while that body runs"
        elif tensor in frozen:
            tensor.state, tensor.why = "frozen", "--freeze names it"
        elif tensor not in obstacles:
            tensor.why = f"{goal} does not depend on it"
        elif obstacles[tensor]:
            # A stop or a rule is more likely to be the answer than a side path that only reads the shape.
            ways = sorted(obstacles[tensor], key=lambda text: "no float" in text)
            tensor.why = f"every path to {goal} is cut: {'; '.join(ways[:3])}" + "; and others" * (len(ways) > 3)
        elif tensor in varied:
            tensor.why = f"the rules on its paths to {goal} give zero, or rewrote those paths without it"
        elif tensor in reasons:
            tensor.why = f"{reasons[tensor]} are not trained by default; {ask}"
        elif tensor.kind == "weight":
            tensor.state, tensor.why = "frozen", f"it is not among the tensors that are trained; {ask}"
        else:
            tensor.state = "frozen" if tensor in behind_frozen and tensor.kind == "inner" else "none"
            what = "is not differentiated" if tensor.maker is None else "depends on nothing that is differentiated"
            tensor.why = f"it {what}, so no gradient is needed; {ask}"


def _obstacle(node: Node, tensor: Tensor, output: Tensor) -> str:
    if output.state == "stopped":
        return f"by --stop {output.name}"
    if rule := node.cuts.get(tensor):
        return f"at {node.name}, rule {rule.name} {'stops the gradient' if rule.cut == 'stop' else 'gives zero'}"
    return "" if output.fact.is_float or not tensor.fact.is_float else f"{node.name} makes no float tensor of it"


def path_to(tensor: Tensor) -> list[tuple[Tensor, Hop]]:
    """From the start to the tensor."""
    path: dict[Tensor, Hop] = {}
    while tensor.hop is not None and tensor not in path:
        path[tensor] = tensor.hop
        tensor = tensor.hop.source
    return list(path.items())[::-1]
