"""Imports a compiled module, and runs its functions both ways that onnxscript offers."""

import importlib.util
import inspect
import sys

import numpy as np
import onnx
from onnx import helper
from support import session


def imported(path):
    spec = importlib.util.spec_from_file_location(name := f"compiled_{len(sys.modules)}", path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def in_a_model(function, *arguments, runtime=session, **named):
    """The results of the ONNX function that onnxscript makes, called by a model; by default on stock onnxruntime."""
    proto = function.to_function_proto()
    given = inspect.signature(function.function).bind(*arguments, **named).arguments
    feed = {name: given.pop(name, None) for name in proto.input}
    outputs = [f"result {index}" for index in range(len(proto.output))]
    node = helper.make_node(
        proto.name, [name * (feed[name] is not None) for name in feed], outputs, domain=proto.domain
    )
    kinds = {attribute.name: int(attribute.type) for attribute in function.function_ir.attrs}
    node.attribute.extend(helper.make_attribute(name, value, attr_type=kinds[name]) for name, value in given.items())
    feed = {name: value for name, value in feed.items() if value is not None}
    inputs = [helper.make_value_info(name, _type_of(value)) for name, value in feed.items()]
    graph = helper.make_graph([node], "call", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    opsets = [*proto.opset_import, helper.make_opsetid(proto.domain, 1)]
    found = runtime(helper.make_model(graph, opset_imports=opsets, functions=[proto], ir_version=10)).run(None, feed)
    return found[0] if len(found) == 1 else tuple(found)


def eagerly(function, *arguments, **named):
    return function(*arguments, **named)


def _type_of(value):
    if isinstance(value, list):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(_element_type(value[0]), None))
    return helper.make_tensor_type_proto(_element_type(value), value.shape)


def _element_type(array):
    return helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype)
