import numpy as np
import onnx
import onnxruntime
import pytest
from ort_programs import batches_for, generate, linear, network, normalised, opened, train, weights_of
from support import normal, run

from rewriter import compat
from rewriter.compat import api, artifacts
from rewriter.compat.artifacts import LossType, OptimType

X, T = normal(5, 4), normal(5, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """y = x w + b with a frozen b, the mean squared error and SGD."""
    made = tmp_path_factory.mktemp("artifacts")
    artifacts.generate_artifacts(linear(), ["w"], ["b"], LossType.MSELoss, OptimType.SGD, made, nominal_checkpoint=True)
    return made


def gradient(w, b):
    return X.T @ (X @ w + b - T) * 2 / T.size


def test_gradients_add_up_until_the_call_after_a_reset(folder):
    state, module, _ = opened(compat, folder)
    w, expected = state.parameters["w"], gradient(**weights_of(state))
    assert not w.grad.any() and state.parameters["b"].grad is None
    for _ in range(2):
        module(X, T)
    module.lazy_reset_grad()
    module.eval()(X, T)
    np.testing.assert_allclose(w.grad, 2 * expected, atol=1e-6)
    module.train()(X, T)
    np.testing.assert_allclose(w.grad, expected, atol=1e-6)


def test_views_are_live_both_ways(folder):
    state, module, optimizer = opened(compat, folder)
    optimizer.set_learning_rate(0.5)
    row, b, grad = state.parameters["w"].data[1], state.parameters["b"].data, state.parameters["w"].grad
    for _ in range(2):
        row += 1
        b -= 1
        before = weights_of(state)
        module.lazy_reset_grad()
        module(X, T)
        grad *= 0.1
        optimizer.step()
        np.testing.assert_allclose(row, (before["w"] - 0.05 * gradient(**before))[1], atol=1e-6)


def test_two_modules_and_a_late_optimizer_share_a_state(folder):
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    first, second = (api.Module(folder / "training_model.onnx", state) for _ in range(2))
    start = weights_of(state)
    first(X, T)
    state.parameters["b"] = start["b"] + 1
    second(X, T)
    api.Optimizer(folder / "optimizer_model.onnx", first).step()
    moved = start["w"] - 0.001 * (gradient(**start) + gradient(start["w"], start["b"] + 1))
    np.testing.assert_allclose(state.parameters["w"].data, moved, atol=1e-6)
    assert second(X, T) == pytest.approx(np.mean((X @ moved + start["b"] + 1 - T) ** 2), rel=1e-6)


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_batch_with_nan_changes_nothing(tmp_path, is_watched):
    generate(compat, tmp_path, linear(), LossType.MSELoss, OptimType.AdamW)
    state, module, optimizer = opened(compat, tmp_path)
    train(module, optimizer, [(X, T)])
    before, view = weights_of(state), state.parameters["w"].data if is_watched else None
    with pytest.warns(RuntimeWarning, match="NaN"):
        train(module, optimizer, [(X * np.nan, T)])
    np.testing.assert_array_equal(view if is_watched else state.parameters["w"].data, before["w"])


def test_the_scheduler_warms_up_and_then_decays(folder, tmp_path):
    state, _, optimizer = opened(compat, folder)
    scheduler, rates = api.LinearLRScheduler(optimizer, 2, 6, 0.1), []
    for _ in range(8):
        rates.append(optimizer.get_learning_rate())
        optimizer.step()
        scheduler.step()
        scheduler.step()
        if len(rates) == 3:
            state.save_checkpoint(state, tmp_path / "saved", True)
    assert rates == pytest.approx([0, 0.05, 0.1, 0.075, 0.05, 0.025, 0, 0])
    _, _, resumed = opened(compat, folder, tmp_path / "saved")
    assert resumed.get_learning_rate() == pytest.approx(0.1)
    api.LinearLRScheduler(resumed, 2, 6, 0.1)
    assert resumed.get_learning_rate() == pytest.approx(0.075)
    with pytest.raises(ValueError, match="exchange them back"):
        api.LinearLRScheduler(resumed, 6, 2, 0.1)


def test_parameters_and_properties(folder, tmp_path):
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    assert [(name, p.requires_grad) for name, p in state.parameters] == [("b", False), ("w", True)]
    assert repr(state.parameters) == "Parameters(['b', 'w'])" and "w" in state.parameters
    for name, value in {"done": True, "loss": np.array(0.1), "text": "é"}.items():
        state.properties[name] = value
    state.save_checkpoint(state, tmp_path / "saved")
    properties = state.load_checkpoint(tmp_path / "saved").properties
    assert (
        repr(properties)
        == repr(state.properties)
        == "Properties({'done': 1, 'loss': 0.10000000149011612, 'text': 'é'})"
    )
    for mapping in (state.parameters, properties):
        with pytest.raises(KeyError, match="there is no"):
            mapping["other"]
    with pytest.raises(TypeError, match="an int, a float or a str"):
        properties["list"] = [1]
    with pytest.raises(RuntimeError, match=r"float32\[3\], so it cannot take float32\[1\]"):
        state.parameters["b"] = normal(1)


def test_a_nominal_state_is_filled_from_a_buffer(folder):
    state, module, _ = opened(compat, folder)
    assert (module.get_parameters_size(), module.get_parameters_size(False)) == (12, 15)
    buffer, weights = module.get_contiguous_parameters(), weights_of(state)
    np.testing.assert_array_equal(buffer.numpy(), np.append(weights["w"], weights["b"]))
    _, nominal, optimizer = opened(compat, folder, "nominal_checkpoint")
    with pytest.raises(RuntimeError, match="nominal"):
        nominal(X, T)
    with pytest.raises(RuntimeError, match="needs 12 float32 values, but it has 15"):
        nominal.copy_buffer_to_parameters(buffer)
    nominal.copy_buffer_to_parameters(buffer, trainable_only=False)
    first, second = train(nominal, optimizer, [(X, T)] * 2)
    assert second < first == module(X, T)


@pytest.mark.parametrize("mode", [True, False])
def test_inputs_in_both_modes(folder, mode):
    module = opened(compat, folder)[1].train(mode)
    assert module.input_names() == ["x", "target"] and "reducemean_output" in module.output_names()[0]
    result = module(*map(onnxruntime.OrtValue.ortvalue_from_numpy, (X, T)))
    assert isinstance(result, onnxruntime.OrtValue) and result.numpy() == module(X, T)
    with pytest.raises(RuntimeError, match=r"takes 2 inputs \(x, target\), but got 1"):
        module(X)
    with pytest.raises(RuntimeError, match="'x' must have the shape"):
        module(T, T)


def test_files_and_devices_that_do_not_fit(folder, tmp_path):
    state, module, optimizer = opened(compat, folder, evaluates=False)
    training = folder / "training_model.onnx"
    generate(compat, tmp_path, normalised(), LossType.MSELoss, OptimType.AdamW)
    (tmp_path / "cut.onnx").write_bytes(training.read_bytes()[:200])
    edited = onnx.load(training)
    edited.graph.node[0].op_type = "Sum"
    onnx.save(edited, tmp_path / "edited.onnx")
    optimizer.step()
    for message, attempt in {
        "no evaluation model": lambda: module.eval()(X, T),
        "is no training model": lambda: api.Module(folder / "eval_model.onnx", state),
        "another model's": lambda: api.Module(tmp_path / "training_model.onnx", state),
        "cut.onnx is damaged": lambda: api.Module(tmp_path / "cut.onnx", state),
        "was changed": lambda: api.Module(tmp_path / "edited.onnx", state),
        "cpu, cuda or cuda:N": lambda: api.Module(training, state, device="tpu"),
        "not the model of onnxblock.optim": lambda: api.Optimizer(training, module),
        "another optimizer's": lambda: api.Optimizer(tmp_path / "optimizer_model.onnx", module),
        "no tensor 'yy'": lambda: module.export_model_for_inferencing(tmp_path / "out.onnx", ["yy"]),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            attempt()


@pytest.mark.parametrize(("outputs", "mode"), [("h", 0), ("h, m, v", 1)])
def test_batch_normalization_keeps_its_mode(tmp_path, outputs, mode):
    model = normalised(outputs, mode)
    generate(compat, tmp_path, model, LossType.MSELoss, OptimType.SGD)
    state, module, _ = opened(compat, tmp_path)
    before, (x, target) = weights_of(state), batches_for(model, module)[0]
    assert module(x, target) == pytest.approx(np.mean((run(model, x=x)["y"] - target) ** 2), rel=1e-5)
    assert np.array_equal(state.parameters["var"].data, before["var"]) == (mode == 0)

    state.save_checkpoint(state, tmp_path / "saved")
    compat.onnxblock.load_checkpoint_to_model(tmp_path / "saved", expected := normalised("h", 0))
    module.export_model_for_inferencing(tmp_path / "tuned.onnx", ["y"])
    y = run(expected, x=x)["y"]
    np.testing.assert_allclose(run(str(tmp_path / "tuned.onnx"), x=x)["y"], y, atol=1e-6)
    assert module.eval()(x, target) == pytest.approx(np.mean((y - target) ** 2), rel=1e-5)


def test_a_batch_of_one_row_is_normalised_as_onnxruntime_does(tmp_path):
    text = """g (float[n,4] x) => (float[n,3] y) {
        z = MatMul(x, w)
        y, m, v = BatchNormalization <training_mode=1> (z, scale, shift, mean, var)
    }"""
    model = network(text, w=(4, 3), scale=(3,), shift=(3,), mean=(3,), var=(3,))
    generate(compat, tmp_path, model, LossType.MSELoss, OptimType.SGD)
    state, module, _ = opened(compat, tmp_path)
    before = weights_of(state)
    assert module(X[:1], T[:1]) == pytest.approx(np.mean((before["shift"] - T[:1]) ** 2), rel=1e-3)
    np.testing.assert_allclose(state.parameters["var"].data, 0.9 * before["var"], rtol=1e-6)


def test_dropout_is_on_only_in_training(tmp_path):
    text = """g (float[n,4] x) => (float[n,3] y) {
        half = Constant <value=float {0.5}> ()
        on = Constant <value=bool {1}> ()
        z = MatMul(x, w)
        y = Dropout(z, half, on)
    }"""
    generate(compat, tmp_path, network(text, w=(4, 3)), LossType.MSELoss, OptimType.SGD, additional_output_names=["y"])
    state, module, _ = opened(compat, tmp_path)
    masks = [module(X, T)[1] == 0 for _ in range(2)]
    assert masks[0].any() and not np.array_equal(*masks)
    np.testing.assert_allclose(module.eval()(X, T)[1], X @ state.parameters["w"].data, atol=1e-6)


def test_statistics_that_the_exporter_merged_with_weights_stay_put(tmp_path):
    text = """g (float[n,4] x) => (float[n,3] y) <float[3] scale = {1, 1, 1}, float[3] shift = {0, 0, 0}> {
        var = Identity(scale)
        mean = Identity(shift)
        z = MatMul(x, w)
        y = BatchNormalization(z, scale, shift, mean, var)
    }"""
    generate(compat, tmp_path, network(text, w=(4, 3)), LossType.MSELoss, OptimType.SGD)
    state, module, optimizer = opened(compat, tmp_path)
    optimizer.set_learning_rate(0.1)
    train(module, optimizer, [(X, T)] * 2)
    state.save_checkpoint(state, tmp_path / "saved")
    now, resumed = weights_of(state), opened(compat, tmp_path, "saved")[1]
    expected = np.mean((X @ now["w"] * now["scale"] + now["shift"] - T) ** 2)
    assert [module(X, T), resumed(X, T), module.eval()(X, T)] == pytest.approx([expected] * 3, rel=1e-4)


def test_running_statistics_in_requires_grad_are_frozen(tmp_path):
    model = normalised()
    with pytest.warns(UserWarning, match="these are frozen: mean, var"):
        artifacts.generate_artifacts(
            model, [t.name for t in model.graph.initializer], None, LossType.MSELoss, OptimType.SGD, tmp_path
        )
    state, module, optimizer = opened(compat, tmp_path)
    before, mean = weights_of(state), state.parameters["mean"]
    train(module, optimizer, batches_for(model, module, 1))
    assert not mean.requires_grad and not np.array_equal(mean.data, before["mean"])
