"""Holds the gradient, second derivative and JVP of a few nodes against the same formula in PyTorch."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import model, normal, run

import rewriter

SIZES = ("static", "symbolic", "unranked")
"""How much a model says about its inputs' shapes."""


def with_sizes(names, cases):
    """Parametrise over `cases`, and give them each of `SIZES` in turn as `sizes`. Each of both comes up."""
    names, cases = (names, list(cases)) if isinstance(names, tuple) else ((names,), [(case,) for case in cases])
    turns = zip(range(max(len(cases), len(SIZES))), itertools.cycle(cases), itertools.cycle(SIZES))
    return pytest.mark.parametrize((*names, "sizes"), [(*case, sizes) for _, case, sizes in turns])


def tensor_type(array, sizes="static", name=""):
    dims = array.shape if sizes == "static" else [f"{name}_{axis}" for axis in range(array.ndim)]
    kind = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    return f"{kind}[{', '.join(map(str, dims))}]" if array.ndim else kind


def with_forward_scans(graph):
    """onnx.reference scans only forwards, so what a Scan reads or writes backwards is flipped outside it."""

    def flip(source, target):
        settings = {f"{target}/{i}": value for i, value in enumerate([-1, -(2**63), 0, -1])}
        nodes = [helper.make_node("Constant", [], [name], value_ints=[value]) for name, value in settings.items()]
        return [*nodes, helper.make_node("Slice", [source, *settings], [target])]

    nodes = []
    for node in graph.node:
        before, after = [], []
        for attribute in list(node.attribute):
            if attribute.HasField("g"):
                attribute.g.CopyFrom(with_forward_scans(attribute.g))
            elif attribute.name in ("scan_input_directions", "scan_output_directions"):
                names = node.input if "input" in attribute.name else node.output
                for index in (i for i in range(-len(attribute.ints), 0) if attribute.ints[i]):
                    old, names[index] = names[index], f"{names[index]}/flipped for {node.name}{index}"
                    if "input" in attribute.name:
                        before += flip(old, names[index])
                    else:
                        after += flip(names[index], old)
                node.attribute.remove(attribute)
        nodes += [*before, node, *after]
    return helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)


def run_on_reference(result, feed):
    """For operators that onnxruntime lacks."""
    proto = result.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    proto.graph.CopyFrom(with_forward_scans(proto.graph))
    with np.errstate(all="ignore"):
        return dict(zip([output.name for output in proto.graph.output], ReferenceEvaluator(proto).run(None, feed)))


def build(nodes, feed, constants, weight, opset, sizes):
    """`nodes` make `y`. The loss is curved in `y`, so that the gradient that arrives depends on the inputs too."""
    declared, hidden, given = [], [], {}
    for name, array in feed.items():
        if sizes == "unranked" and array.dtype.kind == "f":  # a shape of unknown length hides the rank
            declared += [f"{tensor_type(array)} {name}_in", f"int64[{name}_rank] {name}_shape"]
            hidden.append(f"{name} = Reshape <allowzero = 1> ({name}_in, {name}_shape)")
            given |= {f"{name}_in": array, f"{name}_shape": np.array(array.shape, np.int64)}
        else:
            declared.append(f"{tensor_type(array, sizes, name)} {name}")
            given[name] = array
    loss = """size = Shape (y)  weight = Reshape (loss_weight, size)  bent = Sin (y)  terms = Mul (bent, weight)
              loss = ReduceSum <keepdims = 0> (terms)"""
    if opset >= 14:
        loss = loss.replace("Reshape", "Reshape <allowzero = 1>")
    text = f"g ({', '.join(declared)}) => ({tensor_type(weight.sum())} loss) {{ {' '.join(hidden)} {nodes} {loss} }}"
    return model(text, opset, loss_weight=weight, **constants), given


def with_slope(result, directions):
    """The model of `result`, with the slope of its loss along `directions` as the output `slope`."""
    proto = result.to_proto()
    graph = proto.graph
    for name, direction in directions.items():
        graph.initializer.append(numpy_helper.from_array(direction, f"{name}_direction"))
        graph.node.append(helper.make_node("Mul", [f"{name}_grad", f"{name}_direction"], [f"{name}_along"]))
        graph.node.append(helper.make_node("ReduceSum", [f"{name}_along"], [f"{name}_slope"], keepdims=0))
    graph.node.append(helper.make_node("Sum", [f"{name}_slope" for name in directions], ["slope"]))
    graph.output.append(helper.make_tensor_value_info("slope", graph.output[0].type.tensor_type.elem_type, []))
    return proto


def gradients(scalar, tensors):
    if not scalar.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return torch.autograd.grad(scalar, tensors, create_graph=True, materialize_grads=True)


def assert_close(found, expected, what):
    expected = expected.detach().numpy()
    assert np.isfinite(expected).all(), f"{what}: the reference is not finite"
    assert found.shape == expected.shape, what
    tolerance = {"float64": 1e-8, "float32": 2e-4, "float16": 2e-2}[found.dtype.name]
    scale = max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale, err_msg=what)


def agree(nodes, formula, feed, constants=None, *, opset=18, sizes="static", second=True, evaluate=run):
    """Differentiate in every float of `feed`. `formula` takes the tensors of `feed`, in order, and gives `y`."""
    feed = {name: np.asarray(array) for name, array in feed.items()}
    floats = [name for name, array in feed.items() if array.dtype.kind == "f"]
    dtype = feed[floats[0]].dtype
    tensors = {name: torch.tensor(array) for name, array in feed.items()}
    tensors |= {name: tensors[name].double().requires_grad_() for name in floats}
    free, y = [tensors[name] for name in floats], formula(*tensors.values())
    weight = normal(*y.shape, seed=99, dtype=dtype)
    loss = (y.sin() * torch.tensor(weight)).sum()
    source, given = build(nodes, feed, constants or {}, weight, opset, sizes)
    wrt = [f"{name}_in" if sizes == "unranked" else name for name in floats]

    result = rewriter.apply(source, wrt=wrt)
    found, expected = evaluate(result, given), gradients(loss, free)
    assert_close(found["loss"], loss, "loss")
    for name, gradient in zip(wrt, expected):
        assert_close(found[f"{name}_grad"], gradient, f"gradient of {name}")

    directions = {name: normal(*given[name].shape, seed=50 + i, dtype=dtype) for i, name in enumerate(wrt)}
    slope = sum((gradient * torch.tensor(v)).sum() for gradient, v in zip(expected, directions.values()))
    tangents = {f"{name}_tangent": direction for name, direction in directions.items()}
    found = evaluate(rewriter.apply(source, wrt=wrt, jvp=True), given | tangents)
    assert_close(found["loss_tangent"], slope, "JVP")
    if second:
        found = evaluate(rewriter.apply(with_slope(result, directions), loss="slope", wrt=wrt), given)
        for name, gradient in zip(wrt, gradients(slope, free)):
            assert_close(found[f"{name}_grad2"], gradient, f"second derivative in {name}")


def real(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float64)


def ints(values):
    return np.array(values, np.int64)
