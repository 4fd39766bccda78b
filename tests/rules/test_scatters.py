"""Operators that write into a copy of a tensor."""

import numpy as np
import onnxruntime
import pytest
import torch
from support import model, run
from torch_reference import agree, ints, real, run_on_reference, with_sizes

import rewriter

COMBINE = {"none": lambda old, new: new, "add": torch.add, "mul": torch.mul, "max": torch.maximum, "min": torch.minimum}


def written(x, writes, reduction):
    """The loop by which the specification defines both scatters."""
    y = x.clone()
    for place, update in writes:
        y[place] = COMBINE[reduction](y[place].clone(), update)
    return y


@with_sizes("reduction", COMBINE)
def test_scatter_elements(reduction, sizes):
    def formula(x, i, u):
        return written(x, [((row, i[row, k]), u[row, k]) for row, k in np.ndindex(i.shape)], reduction)

    feed = {"x": real(3, 3), "i": ints([[0, -3, 1, 0], [2, 1, -1, 0]]), "u": real(2, 4)}
    agree(f'y = ScatterElements <axis = -1, reduction = "{reduction}"> (x, i, u)', formula, feed, sizes=sizes)


@with_sizes("reduction", COMBINE)
@pytest.mark.parametrize("indices", [[[0, -1], [1, 0], [0, 2]], [[1], [-1], [1]]])
def test_scatter_nd(indices, reduction, sizes):
    def formula(x, i, u):
        return written(x, zip(map(tuple, indices), u), reduction)

    feed = {"x": real(2, 3, 2), "i": ints(indices), "u": real(3, *(2, 3, 2)[len(indices[0]) :])}
    agree(f'y = ScatterND <reduction = "{reduction}"> (x, i, u)', formula, feed, sizes=sizes)


@pytest.mark.parametrize("reduction", ["none", "mul"])
def test_scatter_nd_of_nothing(reduction):
    feed = {"x": real(2, 3), "i": np.zeros((0, 1), np.int64), "u": real(0, 3)}
    agree(f'y = ScatterND <reduction = "{reduction}"> (x, i, u)', lambda x, i, u: x + u.sum(), feed)


def test_scatter_product_with_zeros():
    feed = {"x": [2.0, 0.0, 3.0], "i": ints([0, 0, 1, 2, 2, 2]), "u": [0.0, 1.5, 2.0, 0.0, 0.0, 0.5]}
    agree('y = ScatterElements <reduction = "mul"> (x, i, u)', lambda x, i, u: written(x, zip(i, u), "mul"), feed)


@pytest.mark.parametrize(("reduction", "name", "opset"), [("max", "amax", 18), ("mean", "mean", 29)])
def test_scatter_ties_and_means(reduction, name, opset):
    feed = {"x": [2.0, 0.0, 3.0], "i": ints([0, 0, 1, 1, 0]), "u": [2.0, 2.0, 1.0, 1.0, -1.0]}
    nodes = f'y = ScatterElements <reduction = "{reduction}"> (x, i, u)'
    agree(nodes, lambda x, i, u: x.scatter_reduce(0, i, u, name), feed, opset=opset, evaluate=run_on_reference)


@pytest.mark.parametrize(("operator", "indices"), [("ScatterElements", [0, 0]), ("ScatterND", [[0], [0]])])
def test_a_mean_before_opset_29_is_a_mean_on_onnxruntime_too(operator, indices):
    def formula(x, _, u):
        return torch.stack([(x[0] + u.sum()) / 3, x[1]])

    feed = {"x": real(2), "i": ints(indices), "u": real(2, seed=1)}
    agree(f'y = {operator} <reduction = "mean"> (x, i, u)', formula, feed, opset=24)


def test_scatter_of_opset_9():
    feed = {"x": real(2, 3), "i": ints([[2], [0]]), "u": real(2, 1)}
    agree("y = Scatter <axis = 1> (x, i, u)", lambda x, i, u: x.scatter(1, i, u), feed, opset=9)


def test_of_equal_writes_to_one_row_only_one_gets_the_gradient():
    source = model(
        "g (float[2, 2] x, float[2, 2] u) => (float[2, 2] y) { y = ScatterND (x, i, u) }", i=ints([[1], [1]])
    )
    ones = np.ones((2, 2), np.float32)
    np.testing.assert_array_equal(run(rewriter.apply(source), x=ones, u=ones, y_grad=ones)["u_grad"], [[0, 0], [1, 1]])


def test_gather_nd_keeps_every_repeat_on_four_threads():
    source = model("g (float[8, 256] x, int64[n, 1] i) => (float[n, 256] y) { y = GatherND (x, i) }")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(rewriter.apply(source).to_proto().SerializeToString(), options)
    feed = {"x": np.ones((8, 256), "f"), "i": np.arange(4096)[:, None] % 8, "y_grad": np.ones((4096, 256), "f")}
    for _ in range(10):
        assert (session.run(["x_grad"], feed)[0] == 512).all()


@with_sizes(("mode", "starts"), [("linear", [2, 0]), ("circular", [3, 5]), ("linear", None)])
def test_tensor_scatter(mode, starts, sizes):
    def formula(x, u, *_):
        places = [((b, slice(None), ((starts or [0, 0])[b] + k) % 4), u[b, :, k]) for b, k in np.ndindex(2, 2)]
        return written(x, places, "none")

    feed = {"x": real(2, 3, 4, 2), "u": real(2, 3, 2, 2), **({"i": ints(starts)} if starts else {})}
    agree(f'y = TensorScatter <mode = "{mode}"> ({", ".join(feed)})', formula, feed, opset=24, sizes=sizes)
