"""Models that runtimes accept, though their declarations or their form are awkward."""

import numpy as np
import pytest
import torch
from support import model, normal, rules_file, run

import rewriter


@pytest.mark.parametrize("parts", [2, 5, 12])
def test_chunks_of_a_symbolic_axis(parts):
    nodes = ["size = Shape <start=3> (x)  padded = Add(size, spare)  width = Div(padded, parts)  e0 = Sub(size, size)"]
    for i in range(parts):
        nodes.append(f"e{i + 1} = Add(e{i}, width)  c{i} = Slice(x, e{i}, e{i + 1}, last)")
    backwards = ", ".join(f"c{i}" for i in reversed(range(parts)))
    text = f"g (float[N,C,H,W] x) => (float[N,C,H,?] y) {{ {' '.join(nodes)} y = Concat <axis=3> ({backwards}) }}"
    result = rewriter.apply(model(text, spare=np.int64([parts - 1]), parts=np.int64([parts]), last=np.int64([-1])))
    for width in (2 * parts, 3 * parts - 1):
        x, seed = torch.zeros(2, 1, 2, width, requires_grad=True), normal(2, 1, 2, width)
        torch.cat(x.chunk(parts, -1)[::-1], -1).backward(torch.tensor(seed))
        np.testing.assert_array_equal(run(result, x=seed, y_grad=seed)["x_grad"], x.grad)


@pytest.mark.parametrize(
    "guard",
    [
        "fold(fn(a, _) { a * a }, dim(x, 0), range(99)) >= 0",
        "fold(fn(a, _) { a // 2 + a % 3 + 1 }, dim(x, 0), range(99)) >= 0",
        "all([true for _ in range(9999) for _ in range(9999) when false])",
    ],
)
def test_a_simplification_whose_guard_is_too_hard_does_not_fire(guard, tmp_path):
    rules = rules_file(tmp_path, f"phase finish; rule hard: Sin(x) when {guard} => x;")
    result = rewriter.apply(model("g (float[N] x) => (float[N] y) { y = Sin(x) }"), rules=rules)
    np.testing.assert_allclose(run(result, x=normal(2), y_grad=normal(2))["y"], np.sin(normal(2)), rtol=1e-6)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    "fixed",
    [
        "# = Constant <value = bool {1}> ()",
        "#a = Constant <value_float = 1.0> ()  #b = Sin(#a)  # = Less(#b, #a)",
    ],
    ids=["stated", "foldable"],
)
def test_ifs_with_fixed_conditions_around_a_live_one(fixed, live):
    def branch(level, condition, nodes):
        taken = f"t{level} () => (float[2] r{level + 1}) {{ {nodes} }}"
        other = f"e{level} () => (float[2] n{level}) {{ n{level} = Neg(x) }}"
        return f"r{level} = If({condition}) <then_branch = {taken}, else_branch = {other}>"

    nodes = branch(4, "live", "r5 = Mul(x, x)") + " r3 = Tanh(r4)"
    for level in (2, 1):
        nodes = fixed.replace("#", f"c{level}") + " " + branch(level, f"c{level}", nodes)
    source = model(f"g (float[2] x, bool live, bool go) => (float[2] r0) {{ {branch(0, 'go', nodes)} }}")
    x = normal(2)
    found = run(rewriter.apply(source), x=x, live=live, go=True, r0_grad=np.ones_like(x))
    np.testing.assert_allclose(
        found["x_grad"], 2 * x / np.cosh(x * x) ** 2 if live else -1 / np.cosh(x) ** 2, rtol=1e-5
    )


@pytest.mark.parametrize("opset", [18, 20])
def test_the_withdrawn_form_of_group_normalization(opset):
    text = "g (float[N,6,L] x) => (float[N,6,L] y) { y = GroupNormalization <num_groups=2, epsilon=0.1> (x, s, b) }"
    arrays, seed = {"x": normal(2, 6, 3), "s": normal(2), "b": normal(2, seed=1)}, normal(2, 6, 3, seed=1)
    result = rewriter.apply(model(text, opset, s=arrays["s"], b=arrays["b"]), wrt=list(arrays))
    found = run(result, x=arrays["x"], y_grad=seed)
    x, s, b = tensors = [torch.tensor(array, requires_grad=True) for array in arrays.values()]
    y = torch.nn.functional.group_norm(x, 2, s.repeat_interleave(3), b.repeat_interleave(3), 0.1)
    y.backward(torch.tensor(seed))
    np.testing.assert_allclose(found["y"], y.detach(), atol=1e-5)
    for name, tensor in zip(arrays, tensors):
        np.testing.assert_allclose(found[f"{name}_grad"], tensor.grad, atol=1e-5)


def test_a_seed_takes_no_unproved_size_from_the_output():
    text = "g (float[4] x, bool[4] keep) => (float[4] y) { kept = Compress(x, keep)  y = Tanh(kept) }"
    found = run(rewriter.apply(model(text)), x=np.zeros(4, "f"), keep=np.bool_([0, 1, 0, 1]), y_grad=np.float32([7, 8]))
    assert found["x_grad"].tolist() == [0, 7, 0, 8]


def test_a_sequence_map_whose_body_states_no_types(caplog):
    text = """g (float[2] a, float[2] b) => (float[4] y) { both = SequenceConstruct(a, b)
        mapped = SequenceMap(both) <body = each (item) => (out) { out = Mul(item, a) }>
        y = ConcatFromSequence <axis=0> (mapped) }"""
    found = run(rewriter.apply(model(text)), a=np.float32([1, 2]), b=np.float32([3, 5]), y_grad=np.ones(4, "f"))
    assert (found["a_grad"].tolist(), found["b_grad"].tolist()) == ([5, 9], [1, 2])
    assert not caplog.records


def test_an_optional_input_gets_an_optional_gradient():
    text = """g (optional(float[3]) o) => (float loss) {
        x = OptionalGetElement(o) loss = ReduceSumSquare <keepdims=0> (x) }"""
    np.testing.assert_array_equal(run(rewriter.apply(model(text)), o=normal(3))["o_grad"], 2 * normal(3), strict=True)
