"""The outermost blocks, which turn what was built into finished models."""

from __future__ import annotations

import warnings
from typing import Any

import onnx

from rewriter.base.diagnostics import listed, suggestion
from rewriter.compat import graphs, training_model
from rewriter.compat.errors import TrainingError, UnknownName
from rewriter.compat.onnxblock import editing
from rewriter.compat.onnxblock.blocks import Block

Parameters = tuple[list[onnx.TensorProto], list[onnx.TensorProto]]


def _finished(block: Block, results: Any) -> onnx.ModelProto:
    names = [results] if isinstance(results, str) else results
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
        raise TrainingError(f"a block's build returns the name of a tensor, or several names, not {results!r}")
    return graphs.with_outputs(block.base, names)


def _not_built(block: Block) -> TrainingError:
    return TrainingError(f"{type(block).__name__} is not built yet; first call it inside `with onnxblock.base(model):`")


class ForwardBlock(Block):
    """What `build` returns becomes the outputs of a model."""

    _model: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._built(args, kwargs)
        self._model = _finished(self, results)
        self.base.CopyFrom(self._model)
        if any(node.domain == editing.DOMAIN for node in self._model.graph.node):
            lowered = graphs.rewritten(self._model, no_grad=True)
            training_model.pass_on(lowered.report)
            self._model = graphs.pruned(lowered.to_proto(), graphs.names(self._model.graph.input))
        return results

    def to_model_proto(self) -> onnx.ModelProto:
        if self._model is None:
            raise _not_built(self)
        return self._model


class TrainingBlock(Block):
    """The first name that `build` returns is the loss, and its gradient is derived."""

    def __init__(self) -> None:
        super().__init__()
        self._trained: dict[str, bool] = {}
        self._parameters: Parameters | None = None
        self._models: tuple[onnx.ModelProto, onnx.ModelProto] | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """Make an initializer a parameter: a trainable one, or with False a frozen one."""
        self._trained[argument_name] = bool(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._built(args, kwargs)
        model, statistics = training_model.with_own_statistics(_finished(self, results))
        stored = set(graphs.names(model.graph.initializer))
        for name in self._trained:
            if name not in stored:
                hint = suggestion(name, stored) or "only initializers can be parameters"
                raise UnknownName(f"the model has no initializer {name!r}; {hint}")
        if wrong := sorted(name for name in statistics if self._trained.get(name)):
            warnings.warn(f"running statistics get no gradient, so these are frozen: {listed(wrong)}", stacklevel=2)
            self._trained |= dict.fromkeys(wrong, False)
        parameters = [tensor for tensor in model.graph.initializer if tensor.name in self._trained]
        trainable = [tensor for tensor in parameters if self._trained[tensor.name]]
        self._models = training_model.derive(model, parameters, set(graphs.names(trainable)))
        self._parameters = trainable, [tensor for tensor in parameters if not self._trained[tensor.name]]
        self.base.CopyFrom(self._models[0])
        return results

    def parameters(self) -> Parameters:
        """The trainable parameters, and the frozen ones."""
        if self._parameters is None:
            raise _not_built(self)
        return self._parameters

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The training model, and the evaluation model."""
        if self._models is None:
            raise _not_built(self)
        return self._models
