"""Slices, gathers and the other operators that pick elements."""

import numpy as np
import onnxruntime
import pytest
import torch
from support import model, normal, run
from torch_reference import SIZES, agree, ints, real, with_sizes

import rewriter

LOWEST, HIGHEST = -(2**63), 2**63 - 1
each_size = pytest.mark.parametrize("sizes", SIZES)


def sliced(x, starts, ends, axes, steps):
    for start, end, axis, step in zip(starts, ends, axes, steps):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:end:step], dtype=torch.int64))
    return x


SLICES = [
    ([1, -3], [3, HIGHEST], [0, -1], [1, 1]),
    ([-9], [-1], [1], [1]),
    ([3], [1], [0], [1]),
    ([HIGHEST], [HIGHEST], [0], [1]),
    ([-1], [LOWEST], [1], [-1]),
    ([HIGHEST, 1], [0, 5], [1, 0], [-2, 2]),
    ([2, 1], [LOWEST, 3], [-1, 0], [-1, 1]),
]


@with_sizes("settings", SLICES)
def test_slice(settings, sizes):
    constants = dict(zip("abcd", map(ints, settings)))
    agree("y = Slice (x, a, b, c, d)", lambda x: sliced(x, *settings), {"x": real(4, 5)}, constants, sizes=sizes)


@pytest.mark.parametrize("fed", ["ab", "abd", "abcd"])
@with_sizes("settings", [SLICES[0], SLICES[2], SLICES[5]])
def test_slice_with_settings_that_are_fed(settings, fed, sizes):
    arrays = dict(zip("abcd", map(ints, settings)))
    feed = {"x": real(4, 5), **{name: arrays.pop(name) for name in fed}}
    agree("y = Slice (x, a, b, c, d)", lambda x, *_: sliced(x, *settings), feed, arrays, sizes=sizes)


def test_slice_with_int32_settings_and_no_axes():
    feed = {"x": real(4, 5), "a": np.int32([1, -2])}
    agree("y = Slice (x, a, b)", lambda x, _: x[1:3, -2:], feed, {"b": np.int32([3, 2**31 - 1])})


@with_sizes("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [[[0, -1], [2, 0]], -2, []])
def test_gather(indices, axis, sizes):
    def formula(x, i):
        return x[(slice(None),) * (axis % 3) + (i,)]

    agree(f"y = Gather <axis = {axis}> (x, i)", formula, {"x": real(3, 4, 3), "i": ints(indices)}, sizes=sizes)


def test_gather_of_one_index_scatters_nothing():
    source = model("g (float[n, t, 8] x) => (float[n, 8] y) { y = Gather <axis = 1> (x, i) }", i=ints(-1))
    operators = {node.op_type for node in rewriter.apply(source).to_proto().graph.node}
    assert "Pad" in operators
    assert not any(operator.startswith("Scatter") for operator in operators)


def test_gather_in_half_precision():
    agree("y = Gather (x, i)", lambda x, i: x[i], {"x": normal(4, 3, dtype=np.float16), "i": np.int32([1, 1, -1])})


def embedding(rows, width, index_type="int64"):
    text = (
        f"g (float[{rows}, {width}] table, {index_type}[n] ids) => (float[n, {width}] y) {{ y = Gather (table, ids) }}"
    )
    return rewriter.apply(model(text), wrt="table")


@pytest.mark.parametrize("width", [2, 256])
def test_a_bad_row_of_an_embedding_spoils_no_other(width):
    ids, g = ints([3, 1, 1, 5, 7, 7, 0]), normal(7, width)
    g[1], g[3], g[0] = np.inf, np.nan, 1e30
    expected = np.zeros((600, width), np.float32)
    np.add.at(expected, ids, g)
    found = run(embedding(600, width), table=np.zeros_like(expected), ids=ids, y_grad=g)["table_grad"]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("count", [0, 1, 4096])
def test_an_embedding_keeps_every_repeat_on_four_threads(count):
    rng = np.random.default_rng(0)
    ids = (rng.zipf(1.3, count) % 1000 - 500).astype(np.int32)
    g, expected = rng.integers(-3, 4, (count, 128)).astype(np.float32), np.zeros((500, 128), np.float32)
    np.add.at(expected, ids, g)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(embedding(500, 128, "int32").to_proto().SerializeToString(), options)
    for _ in range(10):
        (found,) = session.run(["table_grad"], {"table": expected, "ids": ids, "y_grad": g})
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("sizes", ["static", "symbolic"])
def test_a_large_embedding_to_second_order(sizes):
    feed = {"x": real(600, 128), "i": np.random.default_rng(0).zipf(1.5, (2, 80)) % 900 - 300}
    agree("y = Gather (x, i)", lambda x, i: x[i], feed, sizes=sizes)


@with_sizes("axis", [0, -1])
def test_gather_elements(axis, sizes):
    feed = {"x": real(3, 3), "i": ints([[0, -1, 0], [0, 2, 1]])}
    agree(f"y = GatherElements <axis = {axis}> (x, i)", lambda x, i: x.gather(axis, i % 3), feed, sizes=sizes)


@with_sizes(
    ("batch_dims", "indices", "formula"),
    [
        (0, [[0, -1], [1, 0], [0, 2]], lambda x, i: x[i[:, 0], i[:, 1]]),
        (0, [1, 2, -1], lambda x, i: x[1, 2, -1]),
        (1, [[[1], [-2]], [[0], [2]]], lambda x, i: x[torch.arange(2)[:, None], i[..., 0]]),
        (2, [[[1], [0], [3]], [[0], [2], [-1]]], lambda x, i: x.gather(2, i % 4)[..., 0]),
    ],
)
def test_gather_nd(batch_dims, indices, formula, sizes):
    feed = {"x": real(2, 3, 4), "i": ints(indices)}
    agree(f"y = GatherND <batch_dims = {batch_dims}> (x, i)", formula, feed, sizes=sizes)


@with_sizes(
    ("axis", "keep", "formula"),
    [
        ("<axis = -1>", [1, 0, 1], lambda x, _: x[:, [0, 2]]),
        ("<axis = 0>", [0, 0, 0], lambda x, _: x[:0]),
        ("", [0, 1, 0, 0, 1], lambda x, _: x.flatten()[[1, 4]]),
    ],
)
def test_compress(axis, keep, formula, sizes):
    agree(f"y = Compress {axis} (x, keep)", formula, {"x": real(3, 4), "keep": np.bool_(keep)}, sizes=sizes)


@with_sizes(("axis", "largest"), [(-1, 1), (0, 0)])
def test_top_k(axis, largest, sizes):
    nodes = f"y, where = TopK <axis = {axis}, largest = {largest}> (x, k)"
    agree(nodes, lambda x: x.topk(2, axis, bool(largest))[0], {"x": real(3, 4)}, {"k": ints([2])}, sizes=sizes)


@each_size
def test_unique_shares_among_equal_elements(sizes):
    def formula(x):
        return torch.stack([(x[0, 0] + x[1, 0]) / 2, x[0, 1], x[1, 1]])

    agree("y = Unique <sorted = 0> (x)", formula, {"x": [[2.0, 1.0], [2.0, 3.0]]}, sizes=sizes)


@with_sizes("axis", [1, -2])
def test_unique_along_an_axis(axis, sizes):
    def formula(x):
        return torch.stack([x[:, 1], (x[:, 0] + x[:, 2]) / 2], 1)

    agree(f"y = Unique <axis = {axis}> (x)", formula, {"x": [[[2.0, 1.0], [0.0, 3.0], [2.0, 1.0]]]}, sizes=sizes)


@each_size
def test_reverse_sequence(sizes):
    def formula(x, _):
        return torch.stack([x[[1, 0, 2], 0], x[[2, 1, 0], 1]], 1)

    agree("y = ReverseSequence (x, n)", formula, {"x": real(3, 2, 2), "n": ints([2, 3])}, sizes=sizes)


@each_size
def test_one_hot(sizes):
    def formula(values, _):
        return values[torch.tensor([[1, 0, 0], [0, 0, 0], [0, 1, 0]])]

    feed = {"values": normal(2), "i": ints([0, -1, 7])}
    agree("y = OneHot <axis = 0> (i, depth, values)", formula, feed, {"depth": ints(3)}, sizes=sizes)


@pytest.mark.parametrize(("limit", "count"), [(3.3, 4), (0.0, 0)])
def test_range(limit, count):
    feed = {"start": 0.5, "limit": limit, "delta": 0.8}
    agree("y = Range (start, limit, delta)", lambda start, _, delta: start + delta * torch.arange(count), feed)
