"""What the tests of layers share: one-node models, and their derivatives held against the model's own evaluation."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import normal, run, session

import rewriter


def one_node(operator, inputs, outputs=1, opset=18, symbolic=False, **attributes):
    """A model and its feed. Float arrays are inputs, the others initializers; None leaves an input out."""
    domain, _, name = operator.rpartition("::")
    arrays = {f"i{index}": np.asarray(array) for index, array in enumerate(inputs) if array is not None}
    feed = {key: array for key, array in arrays.items() if array.dtype in (np.float32, np.float64)}
    results = [f"o{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    operands = [f"i{index}" * (array is not None) for index, array in enumerate(inputs)]
    kind = helper.np_dtype_to_tensor_dtype(next(iter(feed.values())).dtype)
    declared = [
        helper.make_tensor_value_info(key, kind, [f"{key}_{i}" if symbolic else n for i, n in enumerate(array.shape)])
        for key, array in feed.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(name, operands, results, domain=domain, **attributes)],
        "one",
        declared,
        [helper.make_tensor_value_info(result, kind, None) for result in results if result],
        [numpy_helper.from_array(array, key) for key, array in arrays.items() if key not in feed],
    )
    imports = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feed


def evaluator(model, reference=False):
    opened = ReferenceEvaluator(model) if reference else session(model)
    names = [output.name for output in model.graph.output]
    return lambda feed: dict(zip(names, opened.run(names, feed)))


def backward(model, feed, values, wrt=None):
    """Run the differentiated model on random seeds, shaped like `values`. Returns its outputs and the seeds."""
    seeds = {name: normal(*y.shape, seed=i + 50, dtype=y.dtype) for i, (name, y) in enumerate(values.items())}
    result = rewriter.apply(model, wrt=wrt or list(feed))
    return run(result, feed, **{f"{name}_grad": seed for name, seed in seeds.items()}), seeds


def slope(evaluate, feed, seeds, name, direction, step):
    up, down = (
        evaluate({**feed, name: np.asarray(feed[name] + s * direction, feed[name].dtype)}) for s in (step, -step)
    )
    return sum((seed * (np.float64(up[key]) - down[key])).sum() for key, seed in seeds.items()) / (2 * step)


def assert_right(model, feed, wrt=None, reference=False, step=2e-3):
    """The result keeps the model's values, and its gradients agree with central differences of the model."""
    evaluate = evaluator(model, reference)
    values = evaluate(feed)
    found, seeds = backward(model, feed, values, wrt)
    for name, value in values.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)
    for name in wrt or feed:
        direction = normal(*feed[name].shape, seed=99)
        wanted = slope(evaluate, feed, seeds, name, direction, step)
        assert found[f"{name}_grad"].shape == feed[name].shape
        np.testing.assert_allclose(
            (found[f"{name}_grad"] * direction).sum(), wanted, rtol=1e-2, atol=3e-3, err_msg=name
        )
    return found


def assert_higher_orders(model, feed, wrt=None):
    """Forward mode is the transpose of reverse mode, and the differentiated model can be differentiated again."""
    wrt = wrt or list(feed)
    found, seeds = backward(model, feed, evaluator(model)(feed), wrt)
    directions = {name: normal(*feed[name].shape, seed=7) for name in wrt}
    tangents = run(rewriter.apply(model, wrt=wrt, jvp=True), feed, **{f"{k}_tangent": v for k, v in directions.items()})
    np.testing.assert_allclose(
        sum((tangents[f"{name}_tangent"] * seed).sum() for name, seed in seeds.items()),
        sum((found[f"{name}_grad"] * direction).sum() for name, direction in directions.items()),
        rtol=1e-3,
    )
    once = rewriter.apply(model, wrt=wrt).to_proto()
    given = [value for value in once.graph.input if value.name.removesuffix("_grad") in seeds]
    for value in given:
        once.graph.input.remove(value)
        once.graph.initializer.append(numpy_helper.from_array(seeds[value.name.removesuffix("_grad")], value.name))
    gradients = [value for value in once.graph.output if value.name not in seeds]
    del once.graph.output[:]
    once.graph.output.extend(gradients)
    evaluate = evaluator(once)
    second_seeds = {name: normal(*y.shape, seed=8) for name, y in evaluate(feed).items()}
    twice = rewriter.apply(once, wrt=wrt)
    found = run(twice, feed, **{twice.report.seeds[name]: seed for name, seed in second_seeds.items()})
    for name, direction in directions.items():
        wanted = slope(evaluate, feed, second_seeds, name, direction, 2e-3)
        np.testing.assert_allclose(
            (found[twice.report.gradients[name]] * direction).sum(), wanted, rtol=2e-2, atol=1e-2
        )


def operators(model):
    proto = model if isinstance(model, onnx.ModelProto) else model.to_proto()
    return {node.op_type for node in proto.graph.node}
