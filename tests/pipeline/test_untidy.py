"""An untidy file gives the same gradients as a clean one, and a result that is valid."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from support import command, model, normal, run, session

import rewriter

X, W, B = normal(5, 3), normal(3, 4) * (normal(3, 4, seed=1) > 0), normal(4)
H = np.tanh(X @ W + B)
EXPECTED = {"w": X.T @ (2 * H * (1 - H * H)), "b": (2 * H * (1 - H * H)).sum(0)}
BODY = "p = MatMul(x, w) s = Add(p, b) h = Tanh(s) q = Mul(h, h) loss = ReduceSum<keepdims=0>(q)"


def clean(**keywords):
    return model(f"g (float[N,3] x) => (float loss) {{ {BODY} }}", **keywords, w=W, b=B)


def check(source, x="x", w="w", b="b", **options):
    result = rewriter.apply(source, **options)
    found = run(result, {x: X})
    assert sorted(result.report.wrt) == sorted([w, b])
    for name, expected in ((w, EXPECTED["w"]), (b, EXPECTED["b"])):
        np.testing.assert_allclose(found[result.report.gradients[name]], expected, rtol=1e-4, atol=1e-5)
    return result


def renamed(proto, **names):
    for item in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        item.name = names.get(item.name, item.name)
    for node in proto.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return proto


def declared(name, shape, dtype=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def shapes(values):
    return {v.name: [d.dim_param or d.dim_value or None for d in v.type.tensor_type.shape.dim] for v in values}


def list_initializers(proto):
    proto.graph.input.extend(declared(t.name, t.dims, t.data_type) for t in proto.graph.initializer)
    return proto


def sparse(array, name, coordinates):
    indices = np.argwhere(array) if coordinates else np.flatnonzero(array)
    values = numpy_helper.from_array(array[array != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), array.shape)


@pytest.mark.parametrize("seed", range(4))
def test_nodes_out_of_order(seed):
    proto = clean()
    nodes = [proto.graph.node[i] for i in np.random.default_rng(seed).permutation(5)]
    proto.graph.CopyFrom(helper.make_graph(nodes, "", proto.graph.input, proto.graph.output, proto.graph.initializer))
    check(proto)
    check(ir.from_proto(proto))


def test_a_body_and_a_function_out_of_order():
    text = """g (float[N,3] x) => (float loss) {
        loss = If(yes) <then_branch = a () => (float r) { r = ReduceSum<keepdims=0>(q) q = mine.Square(h) },
                        else_branch = c () => (float zero) {}>
        h = Tanh(s) s = Add(p, b) p = MatMul(x, w)
    }
    <domain: "mine", opset_import: ["" : 18]> Square (v) => (r) { r = Mul(c, v) c = Identity(v) }"""
    check(model(text, domains=["mine"], w=W, b=B, yes=True, zero=np.float32(0)))


@pytest.mark.parametrize("name", ["", "layer"])
def test_unnamed_and_repeated_node_names(name):
    proto = clean()
    for node in proto.graph.node:
        node.name = name
    check(proto)


def test_inner_tensors_give_way_to_the_names_of_the_contract():
    assert check(renamed(clean(), p="w_grad", h="b_grad")).report.gradients == {"w": "w_grad", "b": "b_grad"}
    text = "g (float[N,3] x) => (float[N,4] y) { labels = MatMul(x, w) loss = Add(labels, b) y = Tanh(loss) }"
    found = run(rewriter.apply(model(text, w=W, b=B), loss_fn="mse"), x=X, labels=np.zeros_like(H))
    np.testing.assert_allclose(found["loss"], (H * H).mean(), rtol=1e-5)
    np.testing.assert_allclose(found["w_grad"] * H.size, EXPECTED["w"], rtol=1e-4, atol=1e-5)


def test_a_weight_keeps_its_name_even_if_the_contract_wants_it():
    assert check(renamed(clean(), b="w_grad"), b="w_grad").report.gradients["w"] == "w_grad2"
    text = "g (float[N,3] x) => (float[N,4] y) { y = MatMul(x, labels) }"
    report = rewriter.apply(model(text, labels=W), loss_fn="mse").report
    assert (report.gradients, report.added_inputs) == ({"labels": "labels_grad"}, ["labels2"])


@pytest.mark.parametrize("name", ["a weight", "w[0]", "w*", "*", "[", "重み", "вес/kernel:0", 'w"\\\n', "w?"])
def test_odd_names(name):
    proto = renamed(clean(), w=name, b=f"{name} b", x=f"{name} x", h=f"{name} h")
    check(proto, f"{name} x", name, f"{name} b")
    assert rewriter.apply(proto, wrt=name).report.wrt == [name]
    assert rewriter.apply(proto, freeze=name).report.wrt == [f"{name} b"]


def test_brackets_in_a_glob_stand_for_themselves_where_that_matches():
    proto = renamed(clean(), w="blocks[0].w", b="blocks0.b")
    assert rewriter.apply(proto, wrt="blocks[0].*").report.wrt == ["blocks[0].w"]
    assert rewriter.apply(proto, wrt="blocks[0-3].*").report.wrt == ["blocks0.b"]


def test_ir_3_lists_every_initializer():
    proto = list_initializers(clean(opset=8, ir_version=3))
    check(proto)
    assert [v.name for v in rewriter.apply(proto, freeze="b").to_proto().graph.input] == ["x", "w"]


def test_initializers_that_are_inputs_stay_overridable():
    text = (
        "g (float[N,3] x) => (float loss) { p = MatMul(x, w) s = Add(p, b) h = Tanh(s) r = Reshape(h, shape) "
        "q = Pow(r, power) loss = ReduceSum<keepdims=0>(q) }"
    )
    proto = list_initializers(model(text, w=W, b=B, shape=np.array([-1, 2]), power=np.float32(2)))
    result = check(proto)
    assert [v.name for v in result.to_proto().graph.input] == [v.name for v in proto.graph.input]
    found = run(result, x=X, power=np.float32(4), shape=np.array([4, -1]))
    np.testing.assert_allclose(found["b_grad"], (4 * H**3 * (1 - H * H)).sum(0), rtol=1e-4)


@pytest.mark.parametrize("opset", [11, 17])
def test_a_model_exported_with_its_initializers_as_inputs(opset):
    text = """g (float[N,3] x) => (float loss) {
        p = MatMul(x, w) s = Add(p, b) u = Reshape(s, image) big = Resize<mode="nearest">(u, roi, scales)
        wide = Pad(big, pads) cut = Slice(wide, starts, ends, axes, steps) h = Tanh(cut)
        q = Mul(h, h) loss = ReduceSum<keepdims=0>(q) }"""
    settings = {"image": [-1, 1, 2, 2], "pads": [0, 0, 1, 1] * 2, "starts": [1, 1], "ends": [5, 5], "axes": [2, 3]}
    floats = {"roi": np.zeros(0, np.float32), "scales": np.float32([1, 1, 2, 2])}
    check(list_initializers(model(text, opset, 7, w=W, b=B, steps=[2, 2], **settings, **floats)))


def test_an_overridable_setting_is_fixed_only_if_a_rule_needs_its_value(tmp_path):
    (tmp_path / "a.rules").write_text("rule scale: Grad(mine::Scale(@x, k), g) when value(k) == 2 => 2 * g;")
    text = "g (float[3] x) => (float[3] y) { y = mine.Scale(x, k) }"
    result = rewriter.apply(list_initializers(model(text, domains=["mine"], k=np.int64(2))), rules=tmp_path)
    assert [v.name for v in result.to_proto().graph.input] == ["x", "y_grad"]
    assert result.report.warnings == ["the gradient needs fixed values, so these initializers are no longer inputs: k"]


def test_a_rank_that_depends_on_an_overridable_setting():
    text = "g (float[N,3] x) => (float loss) { p = MatMul(x, w) s = Squeeze(p, axes) loss = ReduceSum<keepdims=0>(s) }"
    result = rewriter.apply(list_initializers(model(text, w=W[:, :1], axes=[1])), wrt="s")
    np.testing.assert_array_equal(run(result, x=X)["s_grad"], np.ones(5))


def test_an_input_of_unknown_rank_gets_a_warning():
    result = rewriter.apply(model("g (float[] x) => (float loss) { q = Mul(x, x) loss = ReduceSum<keepdims=0>(q) }"))
    assert "the rank of x_grad is not known" in result.report.warnings[0]
    np.testing.assert_allclose(run(result.to_proto(), x=X)["x_grad"], 2 * X)


@pytest.mark.parametrize("moved", [{"w", "b"}, {"w"}])
def test_weights_in_constant_nodes(moved):
    proto = model(f"g (float[N,3] x) => (float loss) {{ {BODY} }}")
    for name, array in (("w", W), ("b", B)):
        if name in moved:
            proto.graph.node.insert(0, helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        else:
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
    result = check(proto)
    assert {t.name for t in result.to_proto().graph.initializer} == {"w", "b"}
    assert run(result, x=X, w=0 * W, b=0 * B)["loss"] == 0


@pytest.mark.parametrize("coordinates", [False, True])
@pytest.mark.parametrize("in_node", [False, True])
def test_sparse_weights(coordinates, in_node):
    proto = model(f"g (float[N,3] x) => (float loss) {{ {BODY} }}", b=B)
    if in_node:
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse(W, "", coordinates)))
    else:
        proto.graph.sparse_initializer.append(sparse(W, "w", coordinates))
    check(proto)


def test_weights_in_typed_fields():
    proto = clean()
    proto.graph.initializer[0].CopyFrom(helper.make_tensor("w", onnx.TensorProto.FLOAT, W.shape, W.ravel()))
    check(proto)


def test_outputs_that_are_inputs_weights_or_repeated():
    proto = model(f"g (float[N,3] x) => (float[N,3] x, float[3,4] w, float loss, float loss) {{ {BODY} }}", w=W, b=B)
    result = check(proto)
    assert [v.name for v in result.to_proto().graph.output] == ["x", "w", "loss", "loss", "w_grad", "b_grad"]
    assert result.report.ignored_outputs == ["x", "w"]
    np.testing.assert_array_equal(run(result, x=X)["w"], W)


def test_such_outputs_seed_the_gradient_where_there_is_no_loss():
    text = "g (float[N,3] x) => (float[N,4] y, float[3,4] w, float[N,4] y) { y = MatMul(x, w) }"
    result = rewriter.apply(model(text, w=W))
    assert (result.report.seeds, result.report.gradients) == ({"y": "y_grad", "w": "w_grad"}, {"w": "w_grad2"})
    np.testing.assert_allclose(run(result, x=X, y_grad=H, w_grad=W)["w_grad2"], X.T @ H + W, rtol=1e-5)
    passing = rewriter.apply(model("g (float[N,3] x) => (float[N,3] x) {}"))
    np.testing.assert_array_equal(run(passing, x=X, x_grad=2 * X)["x_grad2"], 2 * X)


@pytest.mark.parametrize("shape", [[1, 4], [7, 9], [4], ["N", 1], [], None, [-1, -1]])
def test_stale_value_info(shape):
    proto = clean()
    proto.graph.value_info.extend(declared(name, shape) for name in ("p", "s", "h", "b", "gone"))
    proto.graph.value_info.append(declared("q", shape, onnx.TensorProto.INT64))
    check(proto)


@pytest.mark.parametrize(
    ("stale", "mended"),
    [([1, 4], ["N", 4]), (["N", 9], ["N", 4]), ([4], ["N", 4]), (None, ["N", 4]), (["rows", "C"], ["rows", "C"])],
)
def test_stale_output_shapes(stale, mended):
    proto = model("g (float[N,3] x) => (float[N,4] h) { p = MatMul(x, w) s = Add(p, b) h = Tanh(s) }", w=W, b=B)
    proto.graph.output[0].CopyFrom(declared("h", stale))
    result = rewriter.apply(proto)
    graph = result.to_proto().graph
    assert shapes(graph.output)["h"] == shapes(graph.input)["h_grad"] == mended
    np.testing.assert_allclose(run(result, x=X, h_grad=2 * H)["w_grad"], EXPECTED["w"], rtol=1e-4, atol=1e-5)


def test_stale_declarations_in_a_body():
    text = """g (float[N,3] x) => (float loss) { p = MatMul(x, w) s = Add(p, b)
        h = If(yes) <then_branch = a () => (float[1,9] t) { t = Tanh(s) },
                     else_branch = c () => (float[2] e) { e = Neg(s) }>
        q = Mul(h, h) loss = ReduceSum<keepdims=0>(q) }"""
    check(model(text, w=W, b=B, yes=True))


def test_sizes_written_as_minus_one():
    proto = clean()
    proto.graph.input[0].CopyFrom(declared("x", [-1, -1]))
    proto.graph.output.append(declared("h", [-1, 4]))
    assert shapes(check(proto).to_proto().graph.output)["h"] == [None, 4]
    assert run(rewriter.apply(proto, wrt="x"), x=X)["x_grad"].shape == X.shape


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("ending", [".onnx", ".onnxtxt", ".textproto", ".json", ".pbtxt", ""])
def test_text_formats_and_odd_paths(tmp_path, ending):
    path = tmp_path / "mes modèles" / f"réseau 1{ending}"
    path.parent.mkdir()
    onnx.save(clean(), path)
    result = check(path)
    assert command("apply", path).status == 0
    assert onnx.load(path.with_name("réseau 1.grad.onnx")) == result.to_proto()
    result.save(tmp_path / f"out{ending}")
    np.testing.assert_allclose(run(onnx.load(tmp_path / f"out{ending}"), x=X)["w_grad"], EXPECTED["w"], atol=1e-4)


def test_the_long_name_of_the_default_domain():
    proto = clean()
    proto.opset_import[0].domain = proto.graph.node[0].domain = "ai.onnx"
    check(proto)


def test_attributes_without_a_type():
    proto = clean()
    proto.graph.node[-1].attribute[0].ClearField("type")
    check(proto)


def test_float64_keeps_its_precision():
    x, w, b = (normal(*a.shape, dtype=np.float64) for a in (X, W, B))
    found = run(rewriter.apply(model(f"g (double[N,3] x) => (double loss) {{ {BODY} }}", w=w, b=b)), x=x)
    h = np.tanh(x @ w + b)
    np.testing.assert_allclose(found["w_grad"], x.T @ (2 * h * (1 - h * h)), rtol=1e-12)


@pytest.mark.parametrize("layer", ["p = MatMul(x, w) s = Add(p, b)", "s = Gemm(x, w, b)"])
def test_the_default_opset_of_onnx_is_lowered_to_one_that_loads(layer):
    text = f"g (float[N,3] x) => (float loss) {{ {layer} h = Tanh(s) q = Mul(h, h) loss = ReduceSum<keepdims=0>(q) }}"
    report = check(model(text, 29, onnx.IR_VERSION, w=W, b=B)).report
    assert 22 <= report.opset < 29 and f"lowered the opset from 29 to {report.opset}" in str(report)
    with pytest.raises(Exception, match="opset"):
        session(model(text, report.opset + 1, w=W, b=B))


def test_an_operator_that_needs_the_newest_opset_gets_a_warning():
    text = f"g (float[N,3] x) => (float loss, float[N,3] other) {{ other = Log1p(x) {BODY} }}"
    result = rewriter.apply(model(text, 29, onnx.IR_VERSION, w=W, b=B))
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert result.report.opset == 29 and "Log1p" in result.report.warnings[0]


@pytest.mark.parametrize("flag", ["w_int8", "w_*"])
def test_an_integer_weight_points_to_lora(flag):
    text = "g (float[N,3] x) => (float[N,4] y) { w = DequantizeLinear(w_int8, w_scale) p = MatMul(x, w) y = Add(p, b) }"
    proto = model(text, w_int8=np.ones((3, 4), np.int8), w_scale=np.float32(0.5), b=B)
    session(rewriter.apply(proto))
    with pytest.raises(rewriter.RewriterError, match=r"w_int8.* int8\[3, 4\].*LoRA.*--lora"):
        rewriter.apply(proto, wrt=[flag, "b"])
