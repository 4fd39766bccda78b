import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from ort_programs import generate, linear, network, opened, train, weights_of
from support import normal, run, session

from rewriter import RewriterError, compat
from rewriter.compat import api, onnxblock
from rewriter.compat.artifacts import LossType, OptimType, generate_artifacts
from rewriter.compat.onnxblock import blocks, loss, optim

X, T, CLASSES = normal(5, 4), np.abs(normal(5, 3)).clip(0, 1), np.array([0, 2, 1, 1, 2])
WEIGHT = np.array([0.5, 1, 2], np.float32)


def assert_like_torch(folder, reference, x=X, target=T):
    """The module's loss and gradients are those of `reference` on x w + b."""
    state, module, _ = opened(compat, folder)
    w, b = (torch.tensor(state.parameters[name].data.copy(), requires_grad=True) for name in "wb")
    expected = reference(torch.tensor(x) @ w + b, torch.tensor(target))
    expected.sum().backward()
    np.testing.assert_allclose(module(x, target), expected.detach(), rtol=1e-5, atol=1e-6, strict=True)
    np.testing.assert_allclose(module.eval()(x, target), expected.detach(), rtol=1e-5, atol=1e-6, strict=True)
    for name, tensor in {"w": w, "b": b}.items():
        np.testing.assert_allclose(state.parameters[name].grad, tensor.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("block", "function", "settings", "target"),
    [
        (loss.MSELoss, F.mse_loss, {}, T),
        (loss.L1Loss, F.l1_loss, {}, T),
        (loss.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits, {"weight": WEIGHT, "pos_weight": WEIGHT + 1}, T),
        (loss.CrossEntropyLoss, F.cross_entropy, {"weight": WEIGHT, "ignore_index": 1}, CLASSES),
    ],
    ids=["mse", "l1", "bce", "cross_entropy"],
)
def test_losses(tmp_path, block, function, settings, target, reduction):
    generate(compat, tmp_path, linear(), block(reduction=reduction, **settings), OptimType.SGD)
    tensors = {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in settings.items()}
    assert_like_torch(tmp_path, lambda z, t: function(z, t, reduction=reduction, **tensors), target=target)


def test_large_logits_give_a_finite_loss(tmp_path):
    generate(compat, tmp_path, linear(), LossType.BCEWithLogitsLoss, OptimType.SGD)
    assert_like_torch(tmp_path, F.binary_cross_entropy_with_logits, X * 1000)


def test_a_final_sigmoid_is_not_applied_twice(tmp_path):
    with pytest.warns(UserWarning, match="y comes from a Sigmoid"):
        generate(compat, tmp_path, linear("Sigmoid"), LossType.BCEWithLogitsLoss, OptimType.SGD)
    assert_like_torch(tmp_path, F.binary_cross_entropy_with_logits, X * 30)
    opened(compat, tmp_path)[1].export_model_for_inferencing(tmp_path / "tuned.onnx", ["y"])
    np.testing.assert_array_equal(run(str(tmp_path / "tuned.onnx"), x=X)["y"], run(linear("Sigmoid"), x=X)["y"])


def test_a_final_softmax_keeps_the_old_numbers(tmp_path):
    with pytest.warns(UserWarning, match="y comes from a Softmax"):
        generate(compat, tmp_path, linear("Softmax"), LossType.CrossEntropyLoss, OptimType.SGD)
    assert_like_torch(tmp_path, lambda z, t: F.cross_entropy(z.softmax(1), t), target=CLASSES)


@pytest.mark.parametrize(("sizes", "axis"), [((2, 5, 3), 2), ((2, 3, 3), 1), ((2, 4, 5, 3), 1)])
def test_the_axis_of_the_classes(tmp_path, sizes, axis):
    lead = ",".join(map(str, sizes[:-1]))
    text = f"g (float[{lead},4] x) => (float[{lead},3] y) {{ z = MatMul(x, w) y = Add(z, b) }}"
    generate(compat, tmp_path, network(text, w=(4, 3), b=(3,)), LossType.CrossEntropyLoss, OptimType.SGD)
    labels = np.random.default_rng(0).integers(3, size=np.delete(sizes, axis))
    assert_like_torch(tmp_path, lambda z, t: F.cross_entropy(z.movedim(axis, 1), t), normal(*sizes[:-1], 4), labels)


def test_a_custom_loss_of_every_block(tmp_path):
    class Custom(onnxblock.Block):
        def build(self, y):
            gap = blocks.Sub()(blocks.Sigmoid()(y), blocks.InputLike(y)("wanted"))
            logs = blocks.Neg()(blocks.Log()(blocks.Clip(0.2)(blocks.Abs()(gap))))
            own = onnx.helper.make_node("ReduceMax", [logs], ["worst"], axes=[1])  # the model's opset, not a newer one
            self.base.graph.node.append(own)
            mean = blocks.ReduceMean(False)(blocks.Cast(onnx.TensorProto.FLOAT)(blocks.Pow(3)("worst")))
            penalty = blocks.Div()(blocks.ReduceAllL2()("w", "b"), blocks.Constant(4.0)())
            return blocks.Add()(mean, penalty)

    generate(compat, tmp_path, linear(), Custom(), OptimType.SGD)
    state, module, _ = opened(compat, tmp_path)
    w, b = (torch.tensor(state.parameters[name].data.copy(), requires_grad=True) for name in "wb")
    logs = -((torch.tensor(X) @ w + b).sigmoid() - torch.tensor(T)).abs().clamp(0.2).log()
    expected = (logs.amax(1) ** 3).mean() + torch.cat([w.flatten(), b]).norm() / 4
    expected.backward()
    assert module.input_names() == ["x", "wanted"] and module(X, T) == pytest.approx([expected.item()], rel=1e-5)
    np.testing.assert_allclose(state.parameters["w"].grad, w.grad, atol=1e-5)


def test_a_training_block_with_a_new_head(tmp_path):
    class Head(onnxblock.TrainingBlock):
        def build(self, y):
            scores = blocks.Linear(3, 2)(y)
            for tensor in self.base.graph.initializer:
                self.requires_grad(tensor.name, "linear" in tensor.name)
            shifted = blocks.LabelEncoder(keys_int64s=[10, 20], values_int64s=[0, 1])("codes")
            return loss.CrossEntropyLoss()(scores, shifted), scores

    model, block, optimizer = linear(), Head(), optim.AdamW()
    model.graph.input.append(onnx.helper.make_tensor_value_info("codes", onnx.TensorProto.INT64, ["n"]))
    original = model.SerializeToString()
    with onnxblock.base(model):
        block("y")
    with onnxblock.empty_base():
        optimizer(block.parameters())
    for name, made in zip(("training", "eval", "optimizer"), (*block.to_model_proto(), optimizer.to_model_proto())):
        onnx.save(made, tmp_path / f"{name}_model.onnx")
    onnxblock.save_checkpoint(block.parameters(), tmp_path / "checkpoint")
    assert model.SerializeToString() == original and [t.name for t in block.parameters()[1]] == ["w", "b"]
    _, module, adamw = opened(compat, tmp_path)
    codes = np.array([10, 20, 20, 10, 20])
    first, scores = module(X, codes)
    assert first == pytest.approx(F.cross_entropy(torch.tensor(scores), torch.tensor(codes // 20)).item(), rel=1e-5)
    adamw.step()
    assert module(X, codes)[0] < first


def test_a_forward_block_gives_a_standard_model():
    class Scored(onnxblock.ForwardBlock):
        def build(self, y):
            return loss.L1Loss()(y), y

    block = Scored()
    with pytest.raises(RuntimeError, match="not built yet"):
        block.to_model_proto()
    with pytest.raises(RuntimeError, match=r"inside `with onnxblock\.base"):
        block("y")
    with onnxblock.base(linear()):
        name, _ = block("y")
        with pytest.raises(RuntimeError, match="cannot be nested"), onnxblock.empty_base():
            pass
    outputs = run(block.to_model_proto(), x=X, target=T)
    assert outputs[name] == pytest.approx(np.abs(outputs["y"] - T).mean())


def test_the_artifacts_train_on_stock_onnxruntime_alone(tmp_path):
    generate(compat, tmp_path, linear(), LossType.MSELoss, optim.AdamW(weight_decay=0.1), prefix="a_", ort_format=True)
    state, module, optimizer = opened(compat, tmp_path, "a_checkpoint", "a_")
    weights = weights_of(state)
    (first,) = train(module, optimizer, [(X, T)])
    for stem in ("training", "eval", "optimizer"):
        onnx.checker.check_model(model := onnx.load(tmp_path / f"a_{stem}_model.onnx"), full_check=True)
        assert {node.domain for node in model.graph.node} == {""}
        assert (tmp_path / f"a_{stem}_model.required_operators.config").exists()
    for suffix in ("onnx", "ort"):
        backward = session(str(tmp_path / f"a_training_model.{suffix}"))
        assert [value.name for value in backward.get_inputs()] == ["x", "target", "w", "b"]
        value, w_grad, b_grad = backward.run(None, {"x": X, "target": T, **weights})
        zeros = {f"{name}_momentum{index}": 0 * array for name, array in weights.items() for index in (0, 1)}
        rest = {"w_grad": w_grad, "b_grad": b_grad, "step": 0, "learning_rate": np.float32(0.001)}
        updated = run(str(tmp_path / f"a_optimizer_model.{suffix}"), weights | zeros | rest)
        assert value == pytest.approx(first)
        np.testing.assert_allclose(updated["w_next"], state.parameters["w"].data, atol=1e-7)
    assert api.Module(tmp_path / "a_training_model.ort", state)(X, T) < first


def test_inner_tensors_and_unlisted_weights(tmp_path, monkeypatch):
    """The model is a path with external data, and the artifacts go to the current directory."""
    text = "g (float[n,4] x) => (float[n,3] y, float[n,400] h) { h = MatMul(x, big) z = MatMul(h, w) y = Tanh(z) }"
    model, home = network(text, big=(4, 400), w=(400, 3)), tmp_path / "home"
    big, w = map(onnx.numpy_helper.to_array, model.graph.initializer)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    home.mkdir()
    monkeypatch.chdir(home)
    more = {"loss_input_names": ["z"], "additional_output_names": ["h", "y"]}
    generate_artifacts(str(tmp_path / "model.onnx"), ["w"], loss=LossType.MSELoss, **more)
    assert sorted(path.name for path in home.iterdir()) == ["checkpoint", "eval_model.onnx", "training_model.onnx"]
    assert (home / "training_model.onnx").stat().st_size < 2 * big.nbytes
    state = api.CheckpointState.load_checkpoint("checkpoint")
    value, h, _ = api.Module("training_model.onnx", state)(X, T)
    assert list(weights_of(state)) == ["w"] and value == pytest.approx(np.mean((X @ big @ w - T) ** 2), rel=1e-5)
    np.testing.assert_allclose(h, X @ big, atol=1e-5)


def test_a_model_with_its_own_loss_and_frozen_settings(tmp_path):
    text = """g (float[n,4] x) => (float total, float[n,3] y) <int64[2] axes = {0, 1}> {
        y = MatMul(x, w)
        total = ReduceSum <keepdims=0> (y, axes)
    }"""
    generate_artifacts(network(text, w=(4, 3)), ["w"], ["axes"], artifact_directory=tmp_path / "made")
    state = api.CheckpointState.load_checkpoint(tmp_path / "made" / "checkpoint")
    module = api.Module(tmp_path / "made" / "training_model.onnx", state, tmp_path / "made" / "eval_model.onnx")
    total, y = module(X)
    assert total == pytest.approx(y.sum(), abs=1e-5) == module.eval()(X)[0]
    np.testing.assert_allclose(state.parameters["w"].grad, np.tile(X.sum(0)[:, None], 3), atol=1e-6)


class Unknown(onnxblock.ForwardBlock):
    def build(self, parameters):
        return blocks.Neg()(blocks.Constant(1.0)())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": 3}, RuntimeError, "ModelProto or a path"),
        ({"frozen_params": ["w"]}, RuntimeError, "both requires_grad and frozen_params name w"),
        ({"requires_grad": ["W"]}, RuntimeError, "no initializer 'W'; did you mean 'w'"),
        ({"requires_grad": "w"}, RuntimeError, "is a list of names"),
        ({"requires_grad": []}, IndexError, "needs a trainable parameter"),
        ({"loss": "mse"}, RuntimeError, "loss is a LossType"),
        ({"loss": loss.CrossEntropyLoss(WEIGHT[:2])}, RuntimeError, "there are 3 classes"),
        ({"loss_input_names": ["y", "z", "x"]}, TypeError, "loss_input_names"),
        ({"optimizer": "sgd"}, TypeError, "optimizer is an OptimType"),
        ({"optimizer": Unknown()}, RuntimeError, "write another optimizer as a rule"),
        ({"additional_output_names": ["q"]}, LookupError, "no tensor 'q'"),
        ({"custom_op_library": "absent.so"}, RuntimeError, "no such file"),
        ({"custom_op_library": __file__}, RuntimeError, "is not a custom-op library"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, changes, error, message):
    arguments = {"model": linear(), "requires_grad": ["w"], "loss": LossType.MSELoss, "optimizer": OptimType.SGD}
    with pytest.raises(error, match=message) as caught:
        generate_artifacts(**arguments | changes, artifact_directory=tmp_path)
    assert isinstance(caught.value, RewriterError) and not list(tmp_path.iterdir())
