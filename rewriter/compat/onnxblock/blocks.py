"""`Block`, and the blocks that add one operator."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from rewriter.compat import graphs
from rewriter.compat.errors import TrainingError, WrongType
from rewriter.compat.onnxblock import editing, model_accessor
from rewriter.compat.onnxblock.editing import add_node, add_stored


class Block(abc.ABC):
    """A subclass writes `build`, which edits `self.base` and returns the names of its results."""

    base: onnx.ModelProto

    def __init__(self, temp_file_name: str = "temp.onnx") -> None:
        """No temporary file is written, whatever the model's size."""
        self.base = None  # type: ignore[assignment]

    @abc.abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._built(args, kwargs)
        onnx.checker.check_model(graphs.skeleton(self.base), full_check=True)
        return results

    def infer_shapes_on_base(self) -> onnx.ModelProto:
        """A copy of the model, with `value_info` for each tensor that inference reaches."""
        model = onnx.ModelProto()
        model.CopyFrom(model_accessor.current())
        inferred = onnx.shape_inference.infer_shapes(graphs.skeleton(model)).graph
        for part in ("value_info", "output"):
            model.graph.ClearField(part)
            getattr(model.graph, part).extend(getattr(inferred, part))
        return model

    def _built(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.base = model_accessor.current()
        try:
            inspect.signature(self.build).bind(*args, **kwargs)
        except TypeError as error:
            raise WrongType(
                f"{type(self).__name__}.build does not take {list(args)}: {error}; "
                "a loss gets all the model's outputs unless loss_input_names chooses among them"
            ) from None
        return self.build(*args, **kwargs)


class _Binary(Block):
    _operator: str

    def build(self, input_name1: str, input_name2: str) -> str:
        return add_node(self.base, self._operator, [input_name1, input_name2])


class _Unary(Block):
    _operator: str

    def build(self, input_name: str) -> str:
        return add_node(self.base, self._operator, [input_name])


class _Reduction(_Unary):
    def __init__(self, keepdims: bool = True) -> None:
        super().__init__()
        self._keepdims = int(keepdims)

    def build(self, input_name: str) -> str:
        return add_node(self.base, self._operator, [input_name], keepdims=self._keepdims)


class Add(_Binary):
    _operator = "Add"


class Sub(_Binary):
    _operator = "Sub"


class Mul(_Binary):
    _operator = "Mul"


class Div(_Binary):
    _operator = "Div"


class Sigmoid(_Unary):
    _operator = "Sigmoid"


class Log(_Unary):
    _operator = "Log"


class Neg(_Unary):
    _operator = "Neg"


class Abs(_Unary):
    _operator = "Abs"


class ReduceMean(_Reduction):
    _operator = "ReduceMean"


class ReduceSum(_Reduction):
    _operator = "ReduceSum"


class Pow(Block):
    def __init__(self, exponent: float) -> None:
        super().__init__()
        self._exponent = exponent

    def build(self, pow_input_name: str) -> str:
        return add_node(self.base, "Pow", [pow_input_name, add_stored(self.base, "pow_exponent", [self._exponent])])


class Clip(Block):
    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        super().__init__()
        self._bounds = {"clip_min": clip_min, "clip_max": clip_max}

    def build(self, clip_input_name: str) -> str:
        bounds = [add_stored(self.base, stem, bound) for stem, bound in self._bounds.items()]
        return add_node(self.base, "Clip", [clip_input_name, *bounds])


class Cast(Block):
    def __init__(self, to: int) -> None:
        super().__init__()
        self._to = to

    def build(self, cast_input_name: str) -> str:
        return add_node(self.base, "Cast", [cast_input_name], "cast.output", to=self._to)


class Constant(Block):
    """A float32 tensor of shape [1]."""

    def __init__(self, value_float: float) -> None:
        super().__init__()
        self._value = value_float

    def build(self) -> str:
        return add_stored(self.base, "initializer", [self._value])


class SequenceConstruct(Block):
    def build(self, *sequence_input_names: str) -> str:
        return add_node(self.base, "SequenceConstruct", sequence_input_names)


class ReduceAllL2(Block):
    """The Euclidean norm of all the tensors together, of shape [1]."""

    def build(self, *reduce_node_input_names: str) -> str:
        dtype = editing.declaration(self.base, reduce_node_input_names[0]).type.tensor_type.elem_type
        norm = add_node(self.base, "ReduceAllL2", reduce_node_input_names, domain=editing.DOMAIN)
        self.base.graph.value_info.append(onnx.helper.make_tensor_value_info(norm, dtype, [1]))
        return norm


class PassThrough(Block):
    def build(self, *input_names: str) -> tuple[str, ...]:
        return input_names


class InputLike(Block):
    """A new input with the type and shape of the tensor `like`."""

    def __init__(self, like: str) -> None:
        super().__init__()
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        name = input_name or editing.fresh_name(self.base, "input")
        if name in graphs.tensor_names(self.base):
            raise TrainingError(f"the model has a tensor {name!r} already; give the new input another name")
        self.base.graph.input.append(editing.renamed(editing.declaration(self.base, self._like), name))
        return name


class Linear(Block):
    """A Gemm with new weights of shape [in, out], drawn from numpy's global standard normal."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        super().__init__()
        self._shapes = {"linear.weight": [in_features, out_features]}
        if bias:
            self._shapes["linear.bias"] = [out_features]
        self._factors = float(alpha), float(beta)

    def build(self, linear_input_name: str) -> str:
        stored = [add_stored(self.base, stem, np.random.standard_normal(shape)) for stem, shape in self._shapes.items()]
        alpha, beta = self._factors
        return add_node(self.base, "Gemm", [linear_input_name, *stored], "linear.output", alpha=alpha, beta=beta)


class LabelEncoder(Block):
    def __init__(
        self,
        default_float: float = 0.0,
        default_int64: int = -1,
        default_string: str = "_Unused",
        keys_floats: Sequence[float] | None = None,
        keys_int64s: Sequence[int] | None = None,
        keys_strings: Sequence[str] | None = None,
        values_floats: Sequence[float] | None = None,
        values_int64s: Sequence[int] | None = None,
        values_strings: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self._attributes: dict[str, Any] = {
            "default_float": float(default_float),
            "default_int64": default_int64,
            "default_string": default_string,
            "keys_floats": None if keys_floats is None else [float(key) for key in keys_floats],
            "keys_int64s": keys_int64s,
            "keys_strings": keys_strings,
            "values_floats": None if values_floats is None else [float(value) for value in values_floats],
            "values_int64s": values_int64s,
            "values_strings": values_strings,
        }

    def build(self, label_encoder_input_name: str) -> str:
        inputs = [label_encoder_input_name]
        return add_node(self.base, "LabelEncoder", inputs, "label_encoder.output", "ai.onnx.ml", **self._attributes)
