"""Rules trust inferred facts, so each is held against what onnxruntime really computes."""

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from random_nodes import SPATIAL, Draw, Node, build, floats, ints, window
from support import SHARED, model, needs_shared, run

from rewriter import RewriterError
from rewriter.io import loading
from rewriter.ir import inference, sizes
from rewriter.lang.library import Library
from rewriter.pipeline.job import new_engine
from rewriter.pipeline.options import Options

FAR = 2**63 - 1


def evaluate(size, arrays):
    if not isinstance(size, sizes.Size):
        return size
    terms = size.terms.items()
    return sum(factor * sizes.product(atom_value(atom, arrays) for atom in monomial) for monomial, factor in terms)


def atom_value(atom, arrays):
    if atom.kind in ("axis", "entry"):
        array, index = arrays[atom.operands[0].name], atom.operands[1]
        return array.shape[index] if atom.kind == "axis" else int(array.ravel()[index])
    first, *others = (evaluate(operand, arrays) for operand in atom.operands)
    if atom.kind == "broadcast":
        return np.broadcast_shapes(first, *others)[0]
    if atom.kind == "length":
        assert first >= 0, f"{atom.key} is negative"
    return first // others[0] if atom.kind == "//" else max(first, 0)


def inferred(proto):
    program = new_engine(loading.load(proto), Library(), Options()).program
    inference.infer_graph(program, program.graph)
    return {value.name: program.fact(value) for node in program.graph for value in node.outputs}


def assert_sound(proto, arrays, label):
    """Returns how many shapes were predicted."""
    predicted = 0
    for name, fact in inferred(proto).items():
        if not isinstance(array := arrays.get(name), np.ndarray):
            continue
        assert fact.dtype.numpy() == array.dtype, f"{name} of {label}"
        if fact.shape is not None:
            assert tuple(evaluate(size, arrays) for size in fact.shape) == array.shape, f"{name} of {label}: {fact}"
            predicted += 1
        for claimed, real in zip(fact.content or (), array.ravel().tolist()):
            assert claimed is None or evaluate(claimed, arrays) == real, f"{name} of {label}: {fact.content}"
    return predicted


def tensor(d, rank=None, low=0):
    return d.data(*(d.pick(low, 1, 2, 3, 4, 5, 6) for _ in range(rank or d.int(1, 3))))


def stretched(d, shape):
    return [d.pick(size, size, 1) for size in shape[d.int(0, len(shape) - 1) :]]


def elementwise(d):
    shape = tensor(d).shape
    return Node(d.pick("Add", "Max", "Less"), [d.data(*stretched(d, shape)), d.data(*stretched(d, shape))], {})


def matmul(d):
    batch, (m, k, n) = tensor(d, low=1).shape, d.ints(3, 1, 3)
    left, right = d.pick([k], [*stretched(d, batch), m, k]), d.pick([k], [*stretched(d, batch), k, n])
    return Node("MatMul", [d.data(*left), d.data(*right)], {})


def einsum(d):
    equation = d.pick("ij,jk->ik", "...ij,...j", "i...,i...->...", "ij,ij->ij", "Ba, aA", "ii->i", "bij,bjk->kb")
    size, batch = {label: d.int(2, 4) for label in "ijkbaAB"}, d.ints(2, 2, 3)
    terms = equation.replace(" ", "").replace("...", ".").split("->")[0].split(",")
    shapes = [[n for label in term for n in (batch if label == "." else [size[label]])] for term in terms]
    return Node("Einsum", [d.data(*(d.pick(n, n, 1) for n in shape)) for shape in shapes], {"equation": equation})


def reshape(d):
    x = tensor(d, 3)
    a, b, c = x.shape
    target = d.pick([0, -1], [-1, c], [a * b, c], [0, 0, -1, 1], [-1], [c, -1, a])
    return Node("Reshape", [x, ints(target)], {"allowzero": 0 if -1 in target else d.int(0, 1)})


def slice_(d):
    x = tensor(d)
    axes = d.axes(x.ndim)
    starts, ends = ([d.pick(d.int(-7, 7), d.int(-3, 3), 0, -1, FAR, -FAR) for _ in axes] for _ in range(2))
    steps = d.pick(None, ints([d.pick(1, 2, 3, -1, -1, -2) for _ in axes]))
    return Node("Slice", [x, ints(starts), ints(ends), ints(axes), steps], {}, d.pick(11, 18))


def split(d):
    x, count = tensor(d, 2), d.int(1, 3)
    if d.int(0, 1):
        return Node("Split", [x], {"axis": -1, "num_outputs": count}, 18, count)
    cuts = np.diff([0, *sorted(d.ints(count - 1, 0, len(x))), len(x)])
    return Node("Split", [x, ints(cuts)], {}, 13, count)


def concat(d):
    x = tensor(d)
    axis = d.axes(x.ndim, 1)[0]
    return Node("Concat", [x, np.take(x, [0] * d.int(0, min(x.shape[axis], 2)), axis)], {"axis": axis})


def reduce(d):
    x = tensor(d, low=1)
    settings = {"keepdims": d.int(0, 1), "noop_with_empty_axes": d.int(0, 1)}
    return Node(d.pick("ReduceSum", "ReduceMax"), [x, d.pick(None, ints([]), ints(d.axes(x.ndim)))], settings)


def range_(d):
    if d.int(0, 1):
        return Node("Range", [ints(d.int(-5, 5)), ints(d.int(-5, 9)), ints(d.pick(1, 2, 3, -1, -2))], {})
    step = d.pick(0.1, 0.3, 0.5, 0.7)
    return Node("Range", [floats(0), floats(step * d.int(1, 12)), floats(step)], {})


def conv(d):
    n = d.int(1, 2)
    settings, x = window(d, n), d.image(n, 1, 7)
    return Node("Conv", [x, d.data(2, x.shape[1], *settings["kernel_shape"])], settings)


def conv_transpose(d):
    n = d.int(1, 2)
    settings, x = window(d, n), d.image(n, 1, 4)
    settings["output_padding"] = [d.int(0, stride - 1) for stride in settings["strides"]]
    if d.int(0, 3) == 0:
        settings["output_shape"] = [size * stride for size, stride in zip(x.shape[2:], settings["strides"])]
    return Node("ConvTranspose", [x, d.data(x.shape[1], 2, *settings["kernel_shape"])], settings)


def on_any(operator, more):
    return lambda d: Node(operator, *more(d, tensor(d)))


def old_resize(d):
    operator, opset = d.pick(("Upsample", 9), ("Resize", 10), ("Resize", 13))
    scales = floats([1, 1, d.pick(0.7, 0.9, 1.1, 1.3, 1.9, 2)])
    return Node(operator, [d.data(1, 1, d.pick(5, 10, 20, 30)), *[None] * (opset > 10), scales], {}, opset)


GENERAL = {
    "elementwise": elementwise,
    "MatMul": matmul,
    "Einsum": einsum,
    "Reshape": reshape,
    "Slice": slice_,
    "Split": split,
    "Concat": concat,
    "Reduce": reduce,
    "Range": range_,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "scales": old_resize,
    "Flatten": on_any("Flatten", lambda d, x: ([x], {"axis": d.int(-x.ndim, x.ndim)})),
    "Tile": on_any("Tile", lambda d, x: ([x, ints(d.ints(x.ndim, 0, 2))], {})),
    "Expand": on_any("Expand", lambda d, x: ([d.data(*stretched(d, x.shape)), ints(stretched(d, x.shape))], {})),
    "Unsqueeze": on_any("Unsqueeze", lambda d, x: ([x, ints(d.axes(x.ndim + 1, 1))], {})),
    "Squeeze": on_any("Squeeze", lambda d, x: ([x[None], d.pick(None, ints([0]))], {})),
    "TopK": lambda d: Node("TopK", [tensor(d, 2, 1), ints([d.int(1, 2)])], {"axis": d.int(-2, 1)}, 18, 2),
}
NODES = GENERAL | SPATIAL


def check(kind, seed):
    """Whether a shape was predicted for this draw."""
    node = NODES[kind](Draw(kind, seed))
    try:
        proto, feed, _ = build(node, symbolic=True, fed_settings=True)
        arrays = feed | run(proto, feed)
    except Exception:  # onnxruntime rejects the draw
        return False
    forms = [(symbolic, fed) for symbolic in (False, True) for fed in (False, True)]
    return sum(assert_sound(build(node, *form)[0], arrays, f"{node} {form}") for form in forms) > 0


@pytest.mark.parametrize("kind", NODES)
def test_random_nodes(kind):
    assert sum(check(kind, seed) for seed in range(16)) >= 6


def arithmetic(d):
    """A chain of the operators with which exporters compute sizes."""
    lines = ["v0 = Shape(x)", "v1 = Gather(v0, swap)", "v2 = Identity(small)", "v3 = Identity(signed)"]
    for i in range(4, 14):
        a, b, c = (f"v{d.int(0, i - 1)}" for _ in range(3))
        lines.append(
            d.pick(
                f"v{i} = {d.pick('Add', 'Sub', 'Mul', 'Max', 'Min')}({a}, {b})",
                f"v{i} = {d.pick('Div', 'Mod', 'Mod<fmod=1>')}({a}, {d.pick('small', 'signed')})",
                f"c{i} = {d.pick('Equal', 'Less', 'Greater')}({a}, {b})\n v{i} = Where(c{i}, {b}, {c})",
                f"f{i} = Cast<to=1>({a})\n m{i} = {d.pick('Mul', 'Div')}(f{i}, ratio)\n"
                f"r{i} = {d.pick('Floor', 'Ceil', 'Identity')}(m{i})\n v{i} = Cast<to=7>(r{i})",
            )
        )
    return "\n".join(lines)


def with_all_outputs(proto):
    named = {value.name for value in proto.graph.output}
    made = (name for node in proto.graph.node for name in node.output if name and name not in named)
    opened = onnx.ModelProto.FromString(proto.SerializeToString())
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    return opened


@pytest.mark.parametrize("seed", range(40))
def test_contents(seed):
    d = Draw("contents", seed)
    x = d.data(*d.ints(2, 0, 10))
    shape = "N, M" if seed % 2 else ", ".join(map(str, x.shape))
    stored = {"swap": [1, 0], "small": [2, 3], "signed": [-3, 2], "ratio": np.float32([0.7, 1.1])}
    proto = model(f"g (float[{shape}] x) => (int64[2] v13) {{ {arithmetic(d)} }}", **stored)
    assert assert_sound(proto, {"x": x} | run(with_all_outputs(proto), x=x), f"seed {seed}") >= 14
    assert seed % 2 or inferred(proto)["v1"].is_static


@needs_shared
@pytest.mark.parametrize("folder", sorted(SHARED.glob("cases/*/*/")), ids=lambda folder: folder.name)
def test_real_models(folder):
    proto = onnx.load(folder / "model.onnx")
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    with np.load(folder / "reference.npz") as reference:
        feed = {name.removeprefix("input/"): reference[name] for name in reference if name.startswith("input/")}
    feed = {value.name: feed[value.name] for value in proto.graph.input if value.name in feed}
    assert assert_sound(proto, stored | feed | run(with_all_outputs(proto), feed), folder.name) > 0


def published_forms(case):
    """One of ONNX's operator tests with symbolic sizes: as it is, and with its small integer inputs stored."""
    given, wanted = (
        [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in arrays]
        for arrays in case.data_sets[0]
    )
    graph = case.model.graph
    arrays = {value.name: array for value, array in zip([*graph.input, *graph.output], given + wanted)}
    if not all(isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf" for array in arrays.values()):
        return
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    for store in (False, True):
        proto = onnx.ModelProto.FromString(case.model.SerializeToString())
        for value in list(proto.graph.input):
            is_setting = arrays[value.name].dtype == np.int64 and arrays[value.name].size <= 8
            if is_setting and store:
                proto.graph.input.remove(value)
                proto.graph.initializer.append(onnx.numpy_helper.from_array(arrays[value.name], value.name))
            for axis, size in enumerate(() if is_setting else value.type.tensor_type.shape.dim):
                size.dim_param = f"{value.name}_{axis}"
        yield proto, arrays


@pytest.mark.filterwarnings("ignore")
def test_onnx_operator_tests_with_symbolic_sizes():
    cases = [case for case in collect_testcases() if len(case.model.graph.node) == 1]
    predicted, faults = 0, []
    for case in cases:
        for proto, arrays in published_forms(case):
            try:
                predicted += assert_sound(proto, arrays, case.name)
            except (AssertionError, RewriterError) as fault:
                faults.append(f"{case.name}: {fault}")
    assert not faults
    assert predicted > 1000


def test_full_reduction_of_an_unknown_rank_is_a_scalar():
    proto = model("g (float[N] x, int64[R] sizes) => (float y) { t = Reshape(x, sizes) y = ReduceSum<keepdims=0>(t) }")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    facts = inferred(proto)
    assert (facts["t"].shape, facts["y"].shape) == (None, ())
