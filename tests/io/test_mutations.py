"""Valid models, changed at random, end in a result or a `RewriterError`. MUTATION_SEEDS=N tries more of them."""

import os
import random

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor
from support import model, normal

import rewriter

SEEDS = int(os.environ.get("MUTATION_SEEDS", "40"))
NUMBERS = [0, 1, -1, 2, 3, -2, 5, 7, 10, 16, 64, -100, 1000, 2**31 - 1, 2**40, -(2**62)]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == ""})


def half(*shape):
    return normal(*shape).astype(np.float16)


MODELS = {
    "dense": model(
        """g (float[N,3] x) => (float[N,4] y) <float[N,4] h> {
            h = Gemm<alpha=0.5, transB=1>(x, w, b) n = LayerNormalization<axis=-1>(h, b, b) y = Softmax<axis=1>(n) }""",
        w=normal(4, 3),
        b=normal(4),
    ),
    "image": model(
        """g (float[N,2,6,6] x) => (float loss) {
            c = Conv<pads=[1,1,1,1], strides=[1,1], group=1>(x, w) n = BatchNormalization<epsilon=0.01>(c, s, s, m, v)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(n) u = Resize<mode="linear">(p, none, scales)
            f = Flatten<axis=1>(u) loss = ReduceMean<axes=[0,1], keepdims=0>(f) }""",
        opset=12,
        ir_version=7,
        **{"w": normal(2, 2, 3, 3), "s": normal(2), "m": normal(2), "v": np.float32([1, 2])},
        **{"none": np.float32([]), "scales": np.float32([1, 1, 2, 2])},
    ),
    "tokens": model(
        """g (int64[N,T] ids) => (float[N,2,T] y) {
            e = Gather<axis=0>(table, ids) a, b = Split<axis=2, num_outputs=2>(e) c = Concat<axis=-1>(b, a)
            d = Slice(c, starts, ends, axes) size = Shape(d) r = Reshape(d, size) y = Transpose<perm=[0,2,1]>(r) }""",
        **{"table": normal(5, 4), "starts": [1], "ends": [3], "axes": [2]},
    ),
    "control": model(
        """g (float[T,2] x, bool c) => (float[2] y, float[T,2] all) {
            last, all = Scan<num_scan_inputs=1, body = b (float[2] s, float[2] e) => (float[2] t, float[2] o) {
                m = Mul(s, w) t = Add(m, e) o = Tanh(t) }>(w, x)
            z = Loop(n, c, last) <body = l (int64 i, bool go, float[2] v) => (bool on, float[2] next) {
                on = Identity(go) next = Sin(v) }>
            y = If(c) <then_branch = t () => (float[2] p) { p = mine.Scale<by=2.0>(z) },
                       else_branch = e () => (float[2] q) { q = Neg(w) }> }
        <domain: "mine", opset_import: ["" : 18]>
        Scale <by> (a) => (r) { k = Constant<value_float: float = @by>() r = Mul(a, k) }""",
        domains=["mine"],
        w=normal(2),
        n=np.int64(2),
    ),
    "gradient": model(
        """g (float[2] x) => (float[2] y, float[2] d) {
            p = Mul(x, w) y = Exp(p) d = ai.onnx.preview.training.Gradient<xs=["w"], zs=["x"], y="y">(w, x) }""",
        domains=["ai.onnx.preview.training"],
        w=normal(2),
    ),
    "half": model(
        """g (float[N,3] x) => (float16[N,2] y) {
            h = Cast<to=10>(x) k = Constant<value = float16[2] {15360, 14336}>() p = MatMul(h, w) y = Mul(p, k) }""",
        w=half(3, 2),
    ),
}
OPTIONS = [{}, {}, {"loss_fn": "mse"}, {"mode": "train"}, {"loss_fn": "mse", "optimizer": "adam"}, {"jvp": True}]


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from messages(inner)


def scalar(field, names, rng):
    if field.type == FieldDescriptor.TYPE_STRING:
        return rng.choice(OPERATORS if field.name == "op_type" else names)
    if field.type == FieldDescriptor.TYPE_BYTES:
        return rng.choice([b"", rng.randbytes(8), np.int64(rng.choice(NUMBERS)).tobytes(), rng.choice(names).encode()])
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        return rng.choice([0.0, -1.0, 1e30, float("nan"), float("inf")])
    return rng.choice(list(field.enum_type.values_by_number) if field.enum_type else NUMBERS)


def change_a_field(proto, rng):
    everything = list(messages(proto))
    names = ["", "unknown", *(m.name for m in everything if hasattr(m, "name"))]
    names += [name for m in everything if isinstance(m, onnx.NodeProto) for name in m.output]
    message = rng.choice(
        everything + [m for m in everything if isinstance(m, onnx.NodeProto | onnx.AttributeProto)] * 3
    )
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.9 else list(message.DESCRIPTOR.fields))
    value, action = getattr(message, field.name), rng.random()
    if action < 0.1:
        message.ClearField(field.name)
    elif field.is_repeated and value and action < 0.35:
        del value[rng.randrange(len(value))]
    elif field.message_type:
        donor = rng.choice([m for m in everything if m.DESCRIPTOR is field.message_type] or [None])
        content = donor.SerializeToString() if donor else b""
        (value.add() if field.is_repeated else value).ParseFromString(content)
    elif not field.is_repeated:
        setattr(message, field.name, scalar(field, names, rng))
    elif value and action < 0.8:
        value[rng.randrange(len(value))] = scalar(field, names, rng)
    else:
        value.append(scalar(field, names, rng))


def mutated(name, seed):
    """The bytes of a changed model, and the options to apply to it."""
    rng, data = random.Random(f"{name} {seed}"), bytearray(MODELS[name].SerializeToString())
    if seed % 4 == 0:
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        return bytes(data), rng.choice(OPTIONS)
    proto, changes = onnx.ModelProto.FromString(bytes(data)), rng.randint(1, 2)
    while changes:
        try:
            change_a_field(proto, rng)
            changes -= 1
        except ValueError:  # the number does not fit the field
            continue
    return proto.SerializeToString(), rng.choice(OPTIONS)


@pytest.mark.parametrize("name", MODELS)
def test_a_mutant_ends_in_a_result_or_an_error(tmp_path, name):
    onnx.checker.check_model(rewriter.apply(MODELS[name]).to_proto(), full_check=True)
    outcomes = set()
    for seed in range(SEEDS):
        data, options = mutated(name, seed)
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            rewriter.apply(tmp_path / "m.onnx", **options).save(tmp_path / "out.onnx")
            outcomes.add("result")
        except rewriter.RewriterError:
            outcomes.add("error")
        except Exception as error:
            raise AssertionError(f"seed {seed} with {options}") from error
    assert outcomes == {"result", "error"}
