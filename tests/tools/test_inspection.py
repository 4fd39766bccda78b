import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import SHARED, command, model, needs_shared, normal

from rewriter.io import protos
from rewriter.pipeline.options import Options
from rewriter.tools.inspection import inspect_model


def inspected(text, weights=None, **options):
    return inspect_model(model(text, **(weights or {})), Options.of(**options))


def stops(body, **options):
    """The candidates of a loss on two heads, `p` and `q`."""
    text = f"""g (float[4,3] x, float[4,3] t) => (float loss) {{
        one = Constant<value_float=1.0>() two = Constant<value_float=2.0>()
        p = MatMul(x, a) q = MatMul(x, b)
        {body}
    }}"""
    return [stop.name for stop in inspected(text, {"a": normal(3, 3), "b": normal(3, 3, seed=1)}, **options).stops]


def test_weights_come_with_shape_and_layer(tmp_path):
    source = model(
        """g (float[n,3] x) => (float[n,2] y) {
            wt = Transpose(w) [fc1] h = MatMul(x, wt) [fc2] y = Gemm(h, v, bias)
        }""",
        bias=normal(2),
        v=normal(5, 2),
        w=normal(5, 3),
    )
    onnx.save(source, path := tmp_path / "m.onnx")
    outcome = command("inspect", path)
    rows = [line.split() for line in outcome.out.split("weights\n")[-1].splitlines()[:3]]
    assert rows[0] == ["w", "float32[5,", "3]", "weight", "at", "MatMul", "fc1"]
    assert ["bias", "float32[2]", "bias", "at", "Gemm", "fc2"] in rows
    assert "no loss" in outcome.out and "--loss-fn" in outcome.out and not outcome.err
    assert json.loads(command("inspect", path, "--json").out)["parameters"] == 27


def test_the_layer_is_found_in_the_metadata_of_pytorchs_exporter():
    source = model("g (float[1,3] x) => (float[1,2] y) { [node_linear] y = MatMul(x, w) }", w=normal(3, 2))
    source.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'encoder', 'encoder.fc', 'linear']"
    )
    assert "weight at MatMul node_linear in encoder/fc" in inspect_model(source, Options()).text()


def test_losses_are_single_outputs_and_inner_totals_that_depend_on_weights():
    found = inspected(
        """g (float[4,3] x) => (float cost, float[4,3] p) {
            p = MatMul(x, w) part = ReduceMean<keepdims=0>(p) count = ReduceSum<keepdims=0>(x) cost = Add(part, count)
        }""",
        {"w": normal(3, 3)},
    )
    assert [loss.name for loss in found.losses] == ["cost", "part"]


SUM = "loss = ReduceSum<keepdims=0>(terms)"
LOSSES = {
    "soft targets": (f"soft = Softmax(q) logs = LogSoftmax(p) terms = Mul(soft, logs) {SUM}", ["soft"]),
    "target network": (f"error = Sub(p, q) terms = Pow(error, two) {SUM}", ["q", "p"]),
    "weighted error": (f"d = Sub(p, t) e = Abs(d) w = Sigmoid(q) terms = Mul(w, e) {SUM}", ["w"]),
    "focal weight": (f"s = Sigmoid(p) l = Log(s) m = Sub(one, s) w = Pow(m, two) terms = Mul(l, w) {SUM}", ["w"]),
    "straight-through": (f"r = Round(p) step = Sub(r, p) h = Add(p, step) terms = MatMul(h, b) {SUM}", ["step"]),
    "codebook": (f"step = Sub(q, p) h = Add(p, step) terms = MatMul(h, b) {SUM}", ["step"]),
    "one source for target and divisor": (
        """scores = Sigmoid(q) copy = Identity(scores) logs = LogSoftmax(p) terms = Mul(copy, logs)
        total = ReduceSum<keepdims=0>(terms) mass = ReduceSum<keepdims=0>(scores) loss = Div(total, mass)""",
        ["scores"],
    ),
    "plain error": (f"d = Sub(p, t) terms = Mul(d, d) {SUM}", []),
    "entropy": (f"s = Softmax(p) l = Log(s) terms = Mul(s, l) {SUM}", []),
    "gate inside the network": (f"s = Sigmoid(q) h = Mul(p, s) terms = MatMul(h, b) {SUM}", []),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_stop_candidates(kind):
    assert stops(LOSSES[kind][0]) == LOSSES[kind][1]


def test_what_is_stopped_is_no_candidate():
    assert stops(LOSSES["soft targets"][0], stop="soft") == []


@needs_shared
def test_yolos_two_cuts_are_found_whatever_their_names():
    source = onnx.load(SHARED / "cases/first/yolov8n_loss/model.onnx")
    nodes = list(protos.all_nodes(source.graph.node))
    inner = {name for node in source.graph.node for name in node.output} - {"loss"}
    names = {name: f"t{index}" for index, name in enumerate(sorted(inner))}
    for node in nodes:
        node.name = ""
        node.input[:], node.output[:] = ([names.get(n, n) for n in side] for side in (node.input, node.output))
    found = inspect_model(source, Options())
    assert [stop.name for stop in found.stops] == [names["/Mul_77_output_0"], names["/Div_23_output_0"]]
    assert not found.warnings


MERGED = {
    "directly": ("h = Gemm(x, w, b) y = Gemm(h, v, b)", "b is the bias of 2 layers"),
    "through Identity": ("c = Identity(b) h = Gemm(x, w, b) y = Gemm(h, v, c)", "b is the bias of 2 layers"),
    "as Add": ("m = MatMul(x, w) h = Add(m, b) n = MatMul(h, v) y = Add(b, n)", "b is the addend of 2 layers"),
    "as scale": ("h = LayerNormalization(x, b) y = LayerNormalization(h, b)", "b is the scale of 2 layers"),
    "one layer called twice": ("h = Gemm(x, w, b) y = Gemm(h, w, b)", None),
    "one MatMul layer called twice": ("m = MatMul(x, w) h = Add(m, b) n = MatMul(h, w) y = Add(n, b)", None),
    "tied matrices": ("h = MatMul(x, w) y = MatMul(h, w)", None),
}


@pytest.mark.parametrize("kind", MERGED)
def test_merged_initializers(kind, tmp_path):
    body, warning = MERGED[kind]
    weights = {"w": normal(3, 3), "v": normal(3, 3, seed=1), "b": np.zeros(3, np.float32)}
    onnx.save(model(f"g (float[2,3] x) => (float[2,3] y) {{ {body} }}", **weights), path := tmp_path / "m.onnx")
    outcome = command("inspect", path)
    assert outcome.status == 0
    assert (f"warning: {warning}" in outcome.err) if warning else not outcome.err


def test_control_codes_in_names_do_not_reach_the_terminal():
    source = model("g (float[1,3] x) => (float[1,2] y) { y = MatMul(x, w) }", w=normal(3, 2))
    source.graph.node[0].name = "\x1b[2Jfc"
    assert "\\x1b[2Jfc" in inspect_model(source, Options()).text()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads peak memory from /proc, and needs sparse files")
def test_external_weights_are_not_read(tmp_path):
    source = model(
        "g (int64[n] ids) => (float[n,16384] y) { h = Gather(table, ids) m = MatMul(h, w) y = Add(m, offsets) }"
    )
    end = 0
    for name, shape in {"table": (24576, 16384), "w": (16384, 16384), "offsets": (1, 16384)}.items():
        tensor = source.graph.initializer.add(name=name, dims=shape, data_type=1, data_location=1)
        for key, value in {"location": "m.data", "offset": end, "length": 4 * shape[0] * shape[1]}.items():
            tensor.external_data.add(key=key, value=str(value))
        end += 4 * shape[0] * shape[1]
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    with (tmp_path / "m.data").open("wb") as data:
        data.truncate(end)
    script = "import sys, rewriter.cli as c; c.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    out = subprocess.check_output([sys.executable, "-c", script, "inspect", tmp_path / "m.onnx"], text=True)
    assert end > 2.5e9 and "float32[24576, 16384]" in out
    assert int(out.split("VmHWM:")[1].split()[0]) < 500_000
