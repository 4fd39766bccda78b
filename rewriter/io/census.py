"""Which operators a model and its functions use, and how large the model is once its calls are expanded."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx

from rewriter.base.diagnostics import ModelError, listed
from rewriter.io import limits, outlines
from rewriter.io.outlines import Outline
from rewriter.ir import schemas

Operator = tuple[str, str, str]
"""A domain, a name and an overload."""


@dataclass
class Census:
    """What the main graph or one function holds, bodies included."""

    opsets: dict[str, int]
    is_function: bool = False
    depths: dict[Operator, int] = field(default_factory=dict)
    """For each operator, the deepest level of nesting at which it stands."""
    counts: dict[Operator, int] = field(default_factory=dict)
    outlines: dict[Operator, Outline | None] = field(default_factory=dict)
    in_order: bool = True
    parameters: dict[str, int] = field(default_factory=dict)
    """The type that a function's body expects of each of its attributes."""
    arguments: dict[tuple[Operator, str, int], None] = field(default_factory=dict)
    """The name and type of each attribute that is given to an operator without a schema."""


def operator(domain: str, name: str, overload: str) -> Operator:
    return "" if domain == "ai.onnx" else domain, name, overload


def shown(operator: Operator) -> str:
    return schemas.operator_text(*operator[:2])


def import_domains(model: onnx.ModelProto, main: Census) -> None:
    imported = {entry.domain for entry in model.opset_import}
    used = dict.fromkeys(operator(*key)[0] for key in main.counts)
    if "" not in imported:
        if "" in used and model.ir_version not in (1, 2):
            raise ModelError(
                "the model does not say which opset it uses: the file is cut short, or opset_import was left out"
            )
        inner = [entry.version for f in model.functions for entry in f.opset_import if entry.domain == ""]
        model.opset_import.add(domain="", version=1 if "" in used else max(inner, default=schemas.OLDEST_TARGET))
    for domain in used:
        if domain and domain not in imported:
            model.opset_import.add(domain=domain, version=1)


def check_arguments(callers: list[Census], functions: dict[Operator, Census]) -> None:
    for key, name, given in (argument for caller in callers for argument in caller.arguments):
        if key in functions and (wanted := functions[key].parameters.get(name)) and given not in (0, wanted):
            problem = outlines.wrong_type(name, wanted, given)
            raise ModelError(f"the model is not valid: the function {shown(key)} {problem}")


def expansion(
    census: Census, functions: dict[Operator, Census], known: dict[Operator, tuple[int, int, int]], path: list[Operator]
) -> tuple[int, int, int]:
    """The number of nodes, the depth of bodies and the depth of calls, once every call is expanded."""
    nodes = nesting = calls = 0
    for spelt, count in census.counts.items():
        if (key := operator(*spelt)) in path:
            cycle = listed([shown(step) for step in path[path.index(key) :]])
            raise ModelError(f"the function {shown(key)} is recursive: it calls itself, through {cycle}; use a Loop")
        if key in functions and key not in known and len(path) <= limits.DEEPEST_CALLS:
            size, depth, chain = expansion(functions[key], functions, known, [*path, key])
            known[key] = size, depth, chain + 1
        size, depth, chain = known.get(key, (0, 0, 0))
        nodes, nesting = nodes + count * max(size, 1), max(nesting, census.depths[spelt] + depth)
        calls = max(calls, chain)
    if calls + len(path) > limits.DEEPEST_CALLS:
        raise ModelError(
            f"the model's functions are nested too deeply: the limit is {limits.DEEPEST_CALLS} calls; inline some"
        )
    if nesting > limits.DEEPEST_NESTING:
        raise limits.too_deep()
    if nodes > limits.MOST_NODES:
        raise limits.too_many_nodes(through_functions=True)
    return nodes, nesting, calls
