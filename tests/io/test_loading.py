"""A broken file gets one clear message, and the caller's model is left alone."""

import gzip
import io
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from support import ROOT, command, model, normal, run

import rewriter
from rewriter.io import limits, loading, wire

W = normal(3, 4)
FLOAT = onnx.TensorProto.FLOAT


def layer(body="y = MatMul(x, w)", after="", **keywords):
    return model(f"g (float[N,3] x) => (float[N,4] y) {{ {body} }} {after}", **keywords, w=W)


def refused(path, *words, flags=()):
    before = sorted(os.listdir(path.parent))
    status, out, err = command("apply", path, *flags)
    assert (status, out, err.count("\n"), sorted(os.listdir(path.parent))) == (1, "", 1, before), err
    message = err.replace(str(path.parent), "")
    assert message.startswith("error: ") and all(word in message for word in words), message


def written(folder, content, name="m.onnx"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return folder / name


def zipped(name):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"data")
    return stream.getvalue()


STRANGERS = {
    "empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 90405214\n",
    "PyTorch": zipped("model/data.pkl"),
    "zip": zipped("model.onnx"),
    "pickle": pickle.dumps({"w": 1}),
    "HTML": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "archive": gzip.compress(b"model", mtime=0),
    "safetensors": b'\x08\x01\0\0\0\0\0\0{"w":{}}',
    "Keras": b"\x89HDF\r\n\x1a\n",
    "Entry not found": b"Entry not found",
    ".onnxtxt": onnx.printer.to_text(layer()).encode(),
    "not an ONNX model": bytes(range(255, 0, -1)),
    "no whole ONNX model": numpy_helper.from_array(W).SerializeToString(),
}


@pytest.mark.parametrize("word", STRANGERS)
def test_a_file_of_another_kind(tmp_path, word):
    refused(written(tmp_path, STRANGERS[word]), "m.onnx", word)


def test_a_pytorch_file_is_never_unpickled(tmp_path):
    torch = pytest.importorskip("torch")

    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    for zipfile_format in (True, False):
        torch.save(
            {"w": torch.ones(2), "m": Marker()}, tmp_path / "m.onnx", _use_new_zipfile_serialization=zipfile_format
        )
        refused(tmp_path / "m.onnx", "PyTorch", "torch.onnx.export")


def test_a_file_cut_anywhere(tmp_path):
    whole = layer().SerializeToString()
    for length in range(1, len(whole)):
        refused(written(tmp_path, whole[:length]), "cut short")


@pytest.mark.parametrize("ending", [".onnxtxt", ".textproto", ".json"])
def test_broken_text(tmp_path, ending):
    refused(written(tmp_path, b"{ graph: [", f"m{ending}"), "not an ONNX model", "format")
    refused(written(tmp_path, b"\xff\xfe{}", f"m{ending}"), "not an ONNX model")
    refused(written(tmp_path, b"g () => () { y = If(c) <b = " * 100_000, f"m{ending}"), "nested too deeply")


def test_paths_that_are_no_file(tmp_path):
    (tmp_path / "folder.onnx").mkdir()
    written(tmp_path / "folder.onnx", layer(), "inner.onnx")
    refused(tmp_path / "folder.onnx", "is a folder", "inner.onnx")
    written(tmp_path, layer(), "model.onnx")
    refused(tmp_path / "modle.onnx", "no such file", "did you mean 'model.onnx'")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.onnx")
        refused(tmp_path / "pipe.onnx", "pipe")
    with pytest.raises(rewriter.RewriterError, match=r"a model is a path.*not bytes"):
        rewriter.apply(layer().SerializeToString())


# ---- External data


def external(folder, location="m.data", **entries):
    proto = layer()
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    return written(folder, proto)


def weights_of(source):
    return run(rewriter.apply(source), x=np.eye(3, dtype=np.float32), y_grad=W)["y"]


def test_missing_short_and_misdescribed_data(tmp_path):
    refused(external(tmp_path), "m.data", "missing", "'w'")
    written(tmp_path, W.tobytes()[:-1], "m.data")
    refused(external(tmp_path), "m.data", "too short", "47 bytes")
    written(tmp_path, STRANGERS["git lfs pull"], "m.data")
    refused(external(tmp_path), "m.data", "git-LFS")
    written(tmp_path, W.tobytes(), "m.data")
    refused(external(tmp_path, offset=8), "too short")
    refused(external(tmp_path, length=40), "length 40", "48 bytes")
    refused(external(tmp_path, offset=-4), "offset '-4'")
    refused(external(tmp_path, ""), "names no file")
    refused(external(tmp_path, "."), "not a file")


def test_data_outside_the_folder(tmp_path):
    outside = written(tmp_path, W.tobytes(), "outside.data")
    for location in ("../outside.data", "sub/../../outside.data", outside):
        refused(external(tmp_path / "model", location), "outside the model's folder")
    (tmp_path / "model/link.data").symlink_to(outside)
    refused(external(tmp_path / "model", "link.data"), "outside the model's folder through a link")
    with pytest.raises(rewriter.RewriterError, match="outside the model's folder"):
        rewriter.apply(ir.load(external(tmp_path / "model", "../outside.data")))


def test_data_in_a_subfolder_and_in_a_cache_of_links(tmp_path):
    (tmp_path / "blobs/sub").mkdir(parents=True)
    data = written(tmp_path / "blobs/sub", bytes(4) + W.tobytes(), "1234")
    np.testing.assert_array_equal(weights_of(external(tmp_path / "blobs", "sub/1234", offset=4)), W)
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(external(tmp_path / "blobs", "model.onnx_data", offset=4))
    (tmp_path / "snapshot/model.onnx_data").symlink_to(data)
    np.testing.assert_array_equal(weights_of(tmp_path / "snapshot/model.onnx"), W)


def test_a_message_does_not_know_its_folder_but_an_ir_model_does(tmp_path):
    written(tmp_path, W.tobytes(), "m.data")
    np.testing.assert_array_equal(weights_of(ir.load(external(tmp_path))), W)
    with pytest.raises(rewriter.RewriterError, match="give the model's path"):
        rewriter.apply(onnx.load(tmp_path / "m.onnx", load_external_data=False))


@pytest.mark.parametrize("size", [1024, 4096])
def test_data_that_changes_after_loading(tmp_path, size):
    proto = model("g (float[N] x) => (float[N] y) { y = Mul(x, w) }", w=normal(size))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    result = rewriter.apply(tmp_path / "m.onnx")
    written(tmp_path, bytes(20_000), "m.data")
    with pytest.raises(rewriter.RewriterError, match=r"m\.data has changed"):
        result.save(tmp_path / "out.onnx")
    assert sorted(os.listdir(tmp_path)) == ["m.data", "m.onnx"]


# ---- Graphs


def function(name, body):
    return f'<domain: "mine", opset_import: ["" : 18, "mine" : 1]> {name} (a) => (b) {{ {body} }} '


def calling(*functions):
    return layer("p = MatMul(x, w) y = mine.F0(p)", "".join(functions), domains=["mine"])


def edited(change):
    change(proto := layer())
    return proto


BRANCH = (
    "If(c) <then_branch = t () => (float[N,4] r) {{ r = {} }}, else_branch = e () => (float[N,4] s) {{ s = Neg(p) }}>"
)
INVALID = {
    "cycle, through": layer("p = MatMul(x, w) a = Add(p, y) y = Neg(a)"),
    "has a cycle": layer("y = MatMul(x, w) idle = Neg(idle)"),
    "may not have one": layer(f"p = MatMul(x, w) y = {BRANCH.format('Neg(y)')}", c=True),
    "reads 'ghost', which is undefined": layer("y = MatMul(x, ghost)"),
    "reads 's', which is undefined": layer(f"p = MatMul(x, w) y = {BRANCH.format('Neg(s)')}", c=True),
    "reads 'p', which is undefined": calling(function("F0", "b = Add(a, p)")),
    "include 'y', which is undefined": layer("z = MatMul(x, w)"),
    "tensor 'y' is defined twice": layer("y = MatMul(x, w) y = MatMul(x, w)"),
    "initializer 'w' is defined twice": edited(lambda m: m.graph.initializer.append(m.graph.initializer[0])),
    "mine::F0 is recursive": calling(function("F0", "b = mine.F0(a)")),
    "through mine::F0, mine::F1": calling(function("F0", "b = mine.F1(a)"), function("F1", "b = mine.F0(a)")),
    "function mine::F0 twice": calling(function("F0", "b = Neg(a)") * 2),
    "opset 99, but the newest known": layer(opset=99),
    "opset 0": layer(opset=0),
    "IR version 99": layer(ir_version=99),
    "needs 60 bytes": edited(lambda m: m.graph.initializer[0].dims.__setitem__(1, 5)),
    "impossible shape": edited(lambda m: m.graph.initializer[0].dims.__setitem__(1, -4)),
    "element type 77": edited(lambda m: setattr(m.graph.initializer[0], "data_type", 77)),
    "'x' has no element type": edited(lambda m: m.graph.input[0].ClearField("type")),
    "no outputs": edited(lambda m: m.graph.ClearField("output")),
    "not valid at node 'y'": layer("y = MatMul(w, x, w)"),
    "SequenceMap lacks its attribute body": layer("y = SequenceMap(x, w)", opset=13),
    "takes the attribute axis as INT, not as FLOAT": layer("p = MatMul(x, w) y = Softmax<axis=1.0>(p)"),
    "keepdims as 0 or 1": layer("p = MatMul(x, w) y = ReduceSum<keepdims=2>(p)"),
    "not UTF-8": layer("abc = MatMul(x, w) y = Neg(abc)").SerializeToString().replace(b"abc", b"a\xffc"),
    "zipmap=False": model("g (float[N,3] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap(x) }"),
    "'loss' is int64": model("g (float[3] x) => (int64 loss) { loss = ArgMax<keepdims=0>(x) }"),
}


@pytest.mark.parametrize("words", INVALID)
def test_an_invalid_model(tmp_path, words):
    refused(written(tmp_path, INVALID[words]), words)


def test_an_integer_loss_by_name(tmp_path):
    path = written(tmp_path, layer("y = MatMul(x, w) best = ArgMax(y)"))
    refused(path, "'best' is int64", "float", flags=["--loss", "best"])


def with_sparse(indices, shape):
    proto = model("g (float[N,3] x) => (float[N,4] y) { y = MatMul(x, w) }")
    values = numpy_helper.from_array(np.ones(len(indices), np.float32), "w")
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)
    )
    return proto


def test_broken_sparse_tensors(tmp_path):
    refused(written(tmp_path, with_sparse([12], [3, 4])), "do not fit")
    refused(written(tmp_path, with_sparse([[0, 4]], [3, 4])), "do not fit")
    refused(written(tmp_path, with_sparse([1, 1], [3, 4])), "repeats an index")


# ---- Limits


def nested(depth):
    inner = "Neg(p)"
    for level in range(depth):
        branches = f"then_branch = t () => (float[N,4] r{level}) {{ r{level} = {inner} }}"
        inner = f"If(c) <{branches}, else_branch = e () => (float[N,4] s{level}) {{ s{level} = Abs(p) }}>"
    return layer(f"p = MatMul(x, w) y = {inner}", c=True)


def chain(length, calls):
    bodies = {1: "b = mine.F{0}(a)", 2: "c = mine.F{0}(a) b = mine.F{0}(c)"}
    steps = (function(f"F{i}", bodies[calls].format(i + 1)) for i in range(length - 1))
    return calling(*steps, function(f"F{length - 1}", "b = Neg(a)"))


@pytest.mark.parametrize("build", [lambda: nested(limits.DEEPEST_NESTING), lambda: chain(limits.DEEPEST_CALLS, 1)])
def test_a_model_at_the_limit_works(build):
    found = run(rewriter.apply(build()), x=np.eye(3, dtype=np.float32), y_grad=W)
    np.testing.assert_array_equal(found["w_grad"], -W)


def too_many_nodes():
    nodes = onnx.GraphProto(node=[onnx.NodeProto()]).SerializeToString() * 10 * limits.MOST_NODES
    return b"".join(wire.spliced(layer(), wire.GRAPH, [[nodes]]))


def nested_beyond_protobuf():
    def wrapped(number, inner):
        return b"".join(wire.spliced(onnx.GraphProto(), number, [[inner]]))

    graph = b""
    for _ in range(1000):
        graph = wrapped(1, wrapped(5, wrapped(6, graph)))
    return b"\x08\x0a" + wrapped(7, graph)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_models_beyond_the_limits_are_refused_under_a_memory_cap(tmp_path):
    models = [
        ("the model has too many nodes", too_many_nodes()),
        ("functions expand to too many nodes", chain(60, 2)),
        ("functions are nested too deeply", chain(3000, 1)),
        ("subgraphs are nested too deeply", nested(limits.DEEPEST_NESTING + 1)),
        ("subgraphs are nested too deeply", nested_beyond_protobuf()),
        ("sparse tensors are too large", with_sparse([0], [10**6, 10**6])),
    ]
    paths = [written(tmp_path, content, f"{index}.onnx") for index, (_, content) in enumerate(models)]
    script = (
        "import resource, sys; from rewriter.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (700 << 20, 700 << 20))\n"
        "print([main(['apply', path]) for path in sys.argv[1:]])"
    )
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, env=environment)
    assert done.stdout.strip() == str([1] * len(models)), done.stderr
    for (words, _), line in zip(models, done.stderr.splitlines(), strict=True):
        assert words in line and "the limit is" in line


def test_nodes_in_bodies_count(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 400)
    body = " ".join(f"n{i} = Neg(p)" for i in range(400))
    with pytest.raises(rewriter.RewriterError, match="the model has too many nodes"):
        loading.load(layer(f"p = MatMul(x, w) y = {BRANCH.format(f'Neg(p) {body}')}", c=True))


def test_the_manual_states_the_limits():
    text = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    for stated in (
        f"{limits.MOST_NODES:,}",
        limits.DEEPEST_NESTING,
        limits.DEEPEST_CALLS,
        f"{limits.LARGEST_DENSE >> 30} GB",
    ):
        assert f"| {stated} |" in text


# ---- The caller's model


def test_a_message_is_neither_changed_nor_relied_on():
    proto = layer("labels = Add(w, w) y = MatMul(x, labels)", opset=11)
    before = proto.SerializeToString()
    result = rewriter.apply(proto, loss_fn="mse")
    expected = result.to_proto()
    assert proto.SerializeToString() == before
    proto.graph.initializer[0].raw_data = bytes(W.nbytes)
    assert result.to_proto() == expected


def test_an_ir_model_is_not_changed(tmp_path):
    proto = layer(
        "k = Constant<value = float[4] {1, 2, 3, 4}>() p = MatMul(x, w) q = Mul(p, k) y = Add(q, loss)", loss=W[0]
    )
    given = ir.from_proto(proto)
    given.graph.initializers["w"].const_value = tensor = ir.Tensor(W, name="another name")
    result = rewriter.apply(given, loss_fn="mse", wrt=["w", "k"])
    result.save(tmp_path / "out.onnx")
    assert given.graph.initializers["w"].const_value is tensor and tensor.name == "another name"
    assert ir.to_proto(given) == ir.to_proto(ir.from_proto(proto))
    assert result.to_proto() == rewriter.apply(proto, loss_fn="mse", wrt=["w", "k"]).to_proto()


def test_the_weights_of_an_ir_model_are_not_read_by_loading():
    def never():
        raise AssertionError("the weight was read")

    given = ir.from_proto(layer())
    given.graph.initializers["w"].const_value = ir.LazyTensor(never, ir.DataType.FLOAT, ir.Shape([3, 4]))
    assert loading.load(given).graph.initializers["w"].const_value.shape == [3, 4]
