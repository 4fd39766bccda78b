"""Export gives the original model, with the new weights wherever it kept the old ones."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file
from support import command, model, normal, run
from training_support import WEIGHTS, assert_same, batch, classifier, nodes, normalised_classifier, stored, trainer

import rewriter


def exported(source, folder, **keywords):
    trained = trainer(source, lr=0.05, **keywords)
    for step in range(3):
        trained.step(dict(zip(trained.inputs, batch(step).values())))
    trained.export(path := folder / "tuned.onnx")
    onnx.checker.check_model(tuned := onnx.load(path), full_check=True)
    for part in ("input", "output"):
        assert getattr(tuned.graph, part) == getattr(source.graph, part)
    assert (tuned.opset_import, tuned.metadata_props) == (source.opset_import, source.metadata_props)
    x = batch()["x"].astype(onnx.helper.tensor_dtype_to_np_dtype(source.graph.input[0].type.tensor_type.elem_type))
    got = run(tuned, x=x)["y"]
    np.testing.assert_allclose(got, trained.predict({"x": x})["y"], atol=1e-2 if x.dtype == np.float16 else 1e-5)
    assert np.abs(got - run(source, x=x)["y"]).max() > 0.05
    return trained, path


def test_an_old_opset_keeps_its_nodes_and_metadata(tmp_path):
    source = classifier(opset=9)
    onnx.helper.set_model_props(source, {"classes": "a,b,c"})
    trained, path = exported(source, tmp_path, freeze="b1")
    assert nodes(onnx.load(path)) == nodes(source)
    assert_same(stored(path), WEIGHTS | trained.weights())


def test_running_statistics(tmp_path):
    trained, path = exported(normalised_classifier(), tmp_path, mode="train")
    assert_same(stored(path), trained.weights() | trained.statistics())


@pytest.mark.parametrize("second", ["mean, var", "copy, var", "copy, scale"])
def test_statistics_that_the_exporter_merged(tmp_path, second):
    source = model(
        f"""g (float[n, 4] x) => (float[n, 4] y) {{ copy = Identity(mean)
            a = BatchNormalization(x, scale, shift, mean, var) b = Exp(a)
            y = BatchNormalization(b, scale2, shift, {second}) }}""",
        **{name: np.ones(4, np.float32) for name in ("scale", "scale2", "var")},
        **{name: np.zeros(4, np.float32) for name in ("shift", "mean")},
    )
    assert len(exported(source, tmp_path, mode="train")[0].statistics()) == 4


def test_half_precision_trains_on_float32_masters(tmp_path):
    trained, path = exported(classifier(dtype="float16"), tmp_path)
    assert trained.weights()["w1"].dtype == np.float32
    assert_same(stored(path), {name: array.astype(np.float16) for name, array in trained.weights().items()})


def test_weights_in_constant_nodes(tmp_path):
    source = classifier()
    for tensor in source.graph.initializer:
        source.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    source.graph.ClearField("initializer")
    assert len(exported(source, tmp_path)[0].weights()) == 4


def test_every_initializer_listed_as_an_input(tmp_path):
    for version in (3, 7):
        source = classifier(opset=9)
        source.ir_version = version
        source.graph.input.extend(onnx.helper.make_tensor_value_info(n, 1, w.shape) for n, w in WEIGHTS.items())
        assert exported(source, tmp_path, freeze="b1")[0].inputs == ["x", "labels"]


def test_weights_inside_a_branch(tmp_path):
    source = model(
        """g (float[n, 4] x) => (float[n, 3] y) { yes = Constant<value=bool {1}>()
            y = If(yes) <then_branch = a () => (float[n, 3] p) { p = MatMul(x, w) },
                         else_branch = b () => (float[n, 3] q) { q = MatMul(x, w) }> }"""
    )
    for seed, branch in enumerate(source.graph.node[1].attribute):
        branch.g.initializer.append(onnx.numpy_helper.from_array(normal(4, 3, seed=seed), "w"))
    exported(source, tmp_path)


@pytest.mark.parametrize("name", ["labels", "loss", "step", "learning_rate"])
def test_a_weight_named_like_a_tensor_of_the_step(tmp_path, name):
    source = model(f"g (float[n, 4] x) => (float[n, 3] y) {{ y = MatMul(x, {name}) }}", **{name: normal(4, 3)})
    exported(source, tmp_path)


def test_the_input_is_never_overwritten(tmp_path):
    onnx.save(classifier(), path := tmp_path / "m.onnx")
    for write in (trainer(path).export, trainer(path).save):
        with pytest.raises(rewriter.RewriterError, match="never overwritten"):
            write(path)


@pytest.mark.parametrize(
    ("state", "status", "message"),
    [
        ({"b2": normal(3), "b2_moment": normal(3), "step": np.array(1), "learning_rate": normal()}, 0, ""),
        ({"b2": normal(3), "b3": normal(3)}, 0, "the model stores no b3"),
        ({"b3": normal(3)}, 1, "of another model: this one stores none of b3"),
        ({"b2": normal(4)}, 1, "has 'b2' as float32[4], not as float32[3]"),
        ({"b2": np.float32([1, np.nan, 1])}, 1, "values in 'b2' that are NaN"),
        ({"w1_lora_left": normal(4, 2)}, 1, "an adapter needs both"),
    ],
)
def test_a_plain_state_file(tmp_path, state, status, message):
    onnx.save(classifier(), tmp_path / "m.onnx")
    save_file(state, tmp_path / "s.safetensors")
    outcome = command("export", tmp_path / "m.onnx", tmp_path / "s.safetensors")
    assert (outcome.status, (tmp_path / "m.tuned.onnx").exists()) == (status, not status)
    assert message in outcome.err and bool(message) == bool(outcome.err)
    if not status:
        assert_same(stored(tmp_path / "m.tuned.onnx"), WEIGHTS | {"b2": state["b2"]})
