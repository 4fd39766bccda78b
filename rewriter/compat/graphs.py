"""Small edits of a ModelProto: the old API hands models around in that form, with the weights as inputs."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rewriter import api
from rewriter.base.diagnostics import Source, suggestion
from rewriter.compat.errors import TrainingError, UnknownName, as_training_error
from rewriter.io import protos, saving, slots
from rewriter.lang.checks import checked
from rewriter.lang.folders import rule_files
from rewriter.lang.given import Packs
from rewriter.lang.rulesets import PACK, RuleSet
from rewriter.pipeline.options import Options
from rewriter.pipeline.passes import APPLY
from rewriter.pipeline.result import Result

_SOURCES = [Source(path, file.read_text("utf-8")) for path, file in rule_files(resources.files(__package__), "compat")]
RULES = checked(RuleSet("compat", _SOURCES, PACK, Packs()))
_RECIPE = "rewriter.compat"
_LARGE = 1024


def load(path: str | os.PathLike[str], weights: bool = True) -> onnx.ModelProto:
    """Without `weights`, external data is left where it is."""
    if os.fspath(path).endswith(".ort"):
        source = Path(path).with_suffix(".onnx")
        if not source.exists():
            raise TrainingError(f"{path} is compiled for one runtime and cannot be rewritten; put {source} beside it")
        path = source
    try:
        model = onnx.load(os.fspath(path), format="protobuf", load_external_data=weights)
    except OSError as error:
        raise TrainingError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except Exception as error:
        raise TrainingError(f"{path} is damaged, or is no ONNX model: {error}") from None
    if not (model.graph.output and model.opset_import):
        raise TrainingError(f"{path} is damaged, or is no ONNX model: it has no outputs or no opset")
    return model


def files_of(path: str | os.PathLike[str]) -> list[str]:
    """The files that `load` reads."""
    stored = (slot.tensor for slot in slots.all_slots(ir.from_proto(load(path, weights=False))))
    beside = {os.fspath(tensor.location) for tensor in stored if isinstance(tensor, ir.ExternalTensor)}
    own = [path, Path(path).with_suffix(".onnx")] if os.fspath(path).endswith(".ort") else [path]
    return [os.path.abspath(file) for file in (*own, *(Path(path).parent / name for name in beside))]


def save(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    with as_training_error():
        saving.save(ir.from_proto(model), path)


def rewritten(model: onnx.ModelProto, **keywords: Any) -> Result:
    """`apply`, with the rules of this package."""
    with as_training_error():
        return api.run(ir.from_proto(model), Options.of(rules=RULES, **keywords), APPLY.without("browsers"))


def names(items: Iterable[Any]) -> list[str]:
    return [item.name for item in items]


def data_inputs(model: onnx.ModelProto, parameters: Collection[str] = ()) -> list[str]:
    stored = set(names(model.graph.initializer))
    return [name for name in names(model.graph.input) if name not in stored and name not in parameters]


def tensor_names(model: onnx.ModelProto) -> set[str]:
    made = (name for node in model.graph.node for name in node.output if name)
    return {*names(model.graph.input), *names(model.graph.initializer), *made}


def like(tensor: onnx.TensorProto) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)


def _copy(model: onnx.ModelProto, **parts: Iterable[Any]) -> onnx.ModelProto:
    """A copy whose graph has these lists instead of its own, which are not copied first."""
    result = onnx.ModelProto(**{field.name: value for field, value in model.ListFields() if field.name != "graph"})
    own = {field.name: value for field, value in model.graph.ListFields()}
    for name, value in (own | parts).items():
        if isinstance(value, str):
            setattr(result.graph, name, value)
        else:
            getattr(result.graph, name).extend(value)
    return result


def with_inputs(model: onnx.ModelProto, parameters: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
    """A copy in which the parameters are the last inputs, and have no stored values."""
    moved, graph = set(names(parameters)), model.graph
    return _copy(
        model,
        input=[*(value for value in graph.input if value.name not in moved), *parameters],
        initializer=[tensor for tensor in graph.initializer if tensor.name not in moved],
        value_info=[value for value in graph.value_info if value.name not in moved],
    )


def with_weights(model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """A copy in which the inputs that `weights` names are initializers."""
    graph = model.graph
    stored = (onnx.numpy_helper.from_array(weights[name], name) for name in names(graph.input) if name in weights)
    return _copy(
        model,
        input=[value for value in graph.input if value.name not in weights],
        initializer=[*(tensor for tensor in graph.initializer if tensor.name not in weights), *stored],
    )


def with_stored(model: onnx.ModelProto, values: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """A copy in which these values are initializers, in place of the nodes that computed them."""
    stored = (onnx.numpy_helper.from_array(value, name) for name, value in values.items())
    nodes = [node for node in model.graph.node if values.keys().isdisjoint(node.output)]
    return _copy(model, node=nodes, initializer=[*model.graph.initializer, *stored])


def skeleton(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model less its large tensors: enough for the checker and for inference, and never near protobuf's limit."""
    return with_inputs(model, [like(t) for t in model.graph.initializer if np.prod(t.dims) > _LARGE])


def declarations(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """The type and shape of each tensor for which the model states or implies them."""
    graph = onnx.shape_inference.infer_shapes(skeleton(model)).graph
    values = (*map(like, graph.initializer), *graph.value_info, *graph.input, *graph.output)
    return {value.name: value for value in values}


def with_outputs(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """A copy with these outputs, and all its nodes."""
    existing = tensor_names(model)
    for name in outputs:
        if name not in existing:
            raise UnknownName(f"the model has no tensor {name!r}; {suggestion(name, existing)}".rstrip("; "))
    known = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
    if not all(name in known for name in outputs):
        known = declarations(model)
    return _copy(
        model,
        output=[known.get(name) or onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs)],
        value_info=[value for value in model.graph.value_info if value.name not in outputs],
    )


def pruned(model: onnx.ModelProto, kept_inputs: Collection[str] = ()) -> onnx.ModelProto:
    """A copy with only what its outputs need. The nodes are in dependency order, as the standard asks."""
    graph = model.graph
    nodes = protos.needed(graph.node, names(graph.output))
    needed = {*names(graph.output), *(name for node in nodes for name in protos.reads(node))}
    result = _copy(
        model,
        node=nodes,
        input=[value for value in graph.input if value.name in needed or value.name in kept_inputs],
        initializer=[tensor for tensor in graph.initializer if tensor.name in needed],
        value_info=[value for value in graph.value_info if value.name in needed],
    )
    called = (node for function in model.functions for node in function.node)
    domains = {"", "ai.onnx", *(node.domain for node in protos.all_nodes([*nodes, *called]))}
    del result.opset_import[:]
    result.opset_import.extend(entry for entry in model.opset_import if entry.domain in domains)
    return result


def _wiring(model: onnx.ModelProto) -> str:
    rows = [[node.op_type, *filter(None, node.input), *filter(None, node.output)] for node in model.graph.node]
    return hashlib.sha256(json.dumps([rows, names(model.graph.output)]).encode()).hexdigest()


def set_recipe(model: onnx.ModelProto, **recipe: Any) -> None:
    """Record in the model what it was derived from, which is what a Trainer starts with."""
    others = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, others | {_RECIPE: json.dumps({**recipe, "wiring": _wiring(model)})})


def recipe(model: onnx.ModelProto, source: object) -> dict[str, Any] | None:
    """What `set_recipe` recorded; None for a model from elsewhere."""
    text = next((entry.value for entry in model.metadata_props if entry.key == _RECIPE), None)
    if text is None:
        return None
    try:
        found: dict[str, Any] = json.loads(text)
        if found.pop("wiring") == _wiring(model):
            return found
    except (ValueError, KeyError, AttributeError):
        pass
    raise TrainingError(
        f"{source} was changed or damaged after it was generated, and the change would have no effect; "
        "make it in the forward model and generate the artifacts again"
    )
