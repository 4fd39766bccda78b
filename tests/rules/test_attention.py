"""Attention, RotaryEmbedding, LinearAttention and CausalConvWithState."""

import numpy as np
import pytest
import torch
from layer_support import assert_higher_orders, assert_right, backward, one_node
from support import normal

both_sizes = pytest.mark.parametrize("symbolic", [False, True])


def arrays(*shapes):
    return [0.7 * normal(*shape, seed=i) if isinstance(shape, tuple) else shape for i, shape in enumerate(shapes)]


Q, K, V = (2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 6)
SOME = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
HEADS = {"q_num_heads": 4, "kv_num_heads": 2}
ATTENTION = {
    "grouped": ([Q, K, V], {"scale": 0.3}),
    "one key head": ([Q, (2, 1, 5, 4), (2, 1, 5, 6)], {"is_causal": 1}),
    "packed": ([(2, 3, 16), (2, 5, 8), (2, 5, 12), (2, 1, 3, 5)], {**HEADS, "softcap": 1.5}),
    "masked row": ([Q, K, V, SOME], {}),
    "cache": (
        [Q, K, V, (3, 7), (2, 2, 2, 4), (2, 2, 2, 6)],
        {"is_causal": 1, "outputs": 4, "qk_matmul_output_mode": 3},
    ),
    "raw scores": ([Q, K, V], {"softcap": 1.0, "outputs": ["o0", "", "", "o3"]}),
    "lengths": ([Q, K, V, None, None, None, np.int64([2, 4])], {"is_causal": 1, "opset": 24}),
    "short mask": ([Q, K, V, (3, 4), None, None, np.int64([2, 4])], {"opset": 24, "reference": True}),
    "window": ([Q, K, V], {"left_window_size": 1, "right_window_size": 1, "opset": 25, "reference": True}),
}


@both_sizes
@pytest.mark.parametrize("form", ATTENTION)
def test_attention(form, symbolic):
    shapes, settings = ATTENTION[form]
    settings = {"opset": 23, **settings}
    reference = settings.pop("reference", False)
    assert_right(*one_node("Attention", arrays(*shapes), symbolic=symbolic, **settings), reference=reference)


@pytest.mark.parametrize("mask", [SOME, np.where(SOME, normal(3, 5), np.float32("-inf"))], ids=["bool", "float"])
def test_a_fully_masked_row_gives_pytorchs_gradients(mask):
    model, feed = one_node("Attention", arrays(Q, K, V, mask), opset=23)
    found, seeds = backward(model, feed, {"o0": normal(2, 4, 3, 6)})
    given = {name: torch.tensor(array, requires_grad=True) for name, array in feed.items()}
    operands = {"i3": torch.tensor(mask), **given}
    y = torch.nn.functional.scaled_dot_product_attention(*map(operands.get, sorted(operands)), enable_gqa=True)
    y.backward(torch.tensor(seeds["o0"]))
    for name, tensor in given.items():
        np.testing.assert_allclose(found[f"{name}_grad"], tensor.grad, atol=1e-5, equal_nan=False)


PLACES = np.int64([[0, 2, 2], [4, 1, 0]])
OTHERS = {
    "rotary": ("RotaryEmbedding", [(2, 2, 3, 4), (5, 2), (5, 2), PLACES], {"opset": 23}),
    "rotary, packed": (
        "RotaryEmbedding",
        [(2, 3, 12), (2, 3, 2), (2, 3, 2)],
        {"opset": 23, "num_heads": 2, "interleaved": 1, "rotary_embedding_dim": 4},
    ),
    "delta": (
        "LinearAttention",
        [(2, 3, 8), (2, 3, 4), (2, 3, 6), (2, 2, 2, 3), (2, 3, 4), (2, 3, 1)],
        {"opset": 27, "outputs": 2, **HEADS},
    ),
    "gated": (
        "LinearAttention",
        [(2, 3, 8), (2, 3, 4), (2, 3, 6), None, (2, 3, 2)],
        {"opset": 27, "outputs": 2, "update_rule": "gated", **HEADS},
    ),
    "conv": ("CausalConvWithState", [(2, 3, 4), (3, 1, 3), (3,), (2, 3, 2)], {"opset": 27, "outputs": 2}),
    "conv, short": ("CausalConvWithState", [(2, 3, 1), (3, 1, 4)], {"opset": 27, "outputs": 2, "activation": "silu"}),
}


@both_sizes
@pytest.mark.parametrize("form", OTHERS)
def test_companions(form, symbolic):
    operator, shapes, settings = OTHERS[form]
    assert_right(*one_node(operator, arrays(*shapes), symbolic=symbolic, **settings), reference=True)


def test_higher_orders_of_attention():
    assert_higher_orders(*one_node("Attention", arrays(Q, K, V, SOME), opset=23, softcap=2.0))


@pytest.mark.parametrize("form", ["rotary", "delta", "conv"])
def test_higher_orders_of_the_companions(form):
    operator, shapes, settings = OTHERS[form]
    assert_higher_orders(*one_node(operator, arrays(*shapes), **settings))
