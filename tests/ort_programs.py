"""Programs of the old API that the compat tests share. Each takes the implementation as `training`.

Run as a script, this file is the side of the real onnxruntime-training."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper


def opened(training, folder, checkpoint="checkpoint", prefix="", evaluates=True):
    folder = Path(folder)
    state = training.api.CheckpointState.load_checkpoint(folder / checkpoint)
    evaluation = folder / f"{prefix}eval_model.onnx" if evaluates else None
    module = training.api.Module(folder / f"{prefix}training_model.onnx", state, evaluation)
    return state, module, training.api.Optimizer(folder / f"{prefix}optimizer_model.onnx", module)


def train(module, optimizer, batches):
    losses = []
    for batch in batches:
        losses.append(float(module(*batch)))
        optimizer.step()
        module.lazy_reset_grad()
    return losses


def weights_of(state):
    return {name: parameter.data.copy() for name, parameter in state.parameters}


def network(text, opset=17, **shapes):
    """Weights are random; those that are named `var` are positive."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]>\n{text}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.uniform(0.5, 1.5, shape) if name == "var" else random.normal(0, 0.5, shape)
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return model


def linear(last="Identity"):
    text = f"g (float[n,4] x) => (float[n,3] y) {{ z = Gemm(x, w, b) y = {last}(z) }}"
    return network(text, w=(4, 3), b=(3,))


def normalised(outputs="h, m, v", mode=1):
    text = f"""g (float[n,2,4,4] x) => (float[n,3] y) {{
        c = Conv(x, k)
        {outputs} = BatchNormalization <training_mode={mode}> (c, scale, shift, mean, var)
        r = Relu(h)
        p = MaxPool <kernel_shape=[2,2]> (r)
        f = Flatten(p)
        y = MatMul(f, w)
    }}"""
    return network(text, k=(2, 2, 2, 2), scale=(2,), shift=(2,), mean=(2,), var=(2,), w=(8, 3))


def recurrent(gates, call):
    text = f"""g (float[2,5,4] x) => (float[5,3] y) {{
        zero = Constant <value=float[1,5,3] {{{",".join(["0"] * 15)}}}> ()
        {call}
        y = ReduceMean <axes=[0,1], keepdims=0> (all)
    }}"""
    return network(text, w=(1, gates * 3, 4), r=(1, gates * 3, 3), b=(1, gates * 6))


def fused():
    """The old tool turns these into operators of its own."""
    text = """g (float[n,4] x) => (float[n,3] y) {
        two = Constant <value=float {2}> ()
        tiny = Constant <value=float {0.00001}> ()
        h = MatMul(x, w)
        s = Sigmoid(h)
        swish = Mul(h, s)
        squares = Pow(h, two)
        mean = ReduceMean <axes=[-1]> (squares)
        lifted = Add(mean, tiny)
        root = Sqrt(lifted)
        unit = Div(h, root)
        rms = Mul(unit, gain)
        layer, centre, spread = LayerNormalization(h, gain, shift)
        joined = Concat <axis=1> (swish, rms, layer)
        y = MatMul(joined, out)
    }"""
    return network(text, w=(4, 4), gain=(4,), shift=(4,), out=(12, 3))


def scenarios(training):
    """For each name: a model, a loss and an optimizer."""
    block, kinds = training.onnxblock, training.artifacts.LossType
    adamw, sgd, clip = block.optim.AdamW, block.optim.SGD, block.optim.ClipGradNorm
    vector = np.array([0.5, 1, 2], np.float32)
    lstm = "all, h, c = LSTM <hidden_size=3> (x, w, r, b, , zero, zero)"
    gru = "all, h = GRU <hidden_size=3, linear_before_reset=1> (x, w, r, b, , zero)"

    class Mixed(block.Block):
        def build(self, y):
            first = block.blocks.Mul()(block.blocks.Constant(0.25)(), block.loss.MSELoss()(y))
            return block.blocks.ReduceSum(False)(block.blocks.Add()(first, block.loss.L1Loss("sum")(y)))

    return {
        "mse": (linear(), kinds.MSELoss, adamw(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.3)),
        "l1": (linear(), kinds.L1Loss, adamw(bias_correction=False, clip_grad=clip(0.1))),
        "bce": (linear(), kinds.BCEWithLogitsLoss, sgd(clip(0.2))),
        "weighted_bce": (linear(), block.loss.BCEWithLogitsLoss(vector, "sum", vector[::-1].copy()), sgd()),
        "ignoring_labels": (linear(), block.loss.CrossEntropyLoss(reduction="sum", ignore_index=1), adamw()),
        "custom": (linear(), Mixed(), sgd()),
        "batch_norm": (normalised(), kinds.MSELoss, sgd()),
        "lstm": (recurrent(4, lstm), kinds.MSELoss, sgd()),
        "gru": (recurrent(3, gru), kinds.MSELoss, sgd()),
        "fused": (fused(), kinds.MSELoss, sgd()),
        "fault_stored_statistics": (normalised("h", 0), kinds.MSELoss, sgd()),
        "fault_final_sigmoid": (linear("Sigmoid"), kinds.BCEWithLogitsLoss, sgd()),
    }


def generate(training, folder, model, loss, optimizer, **more):
    Path(folder).mkdir(parents=True, exist_ok=True)
    names = [tensor.name for tensor in model.graph.initializer]
    frozen = [name for name in names if name in ("mean", "var")]
    trainable = [name for name in names if name not in frozen]
    training.artifacts.generate_artifacts(model, trainable, frozen, loss, optimizer, folder, **more)


def batches_for(model, module, count=4):
    random = np.random.default_rng(1)
    shape = [dim.dim_value or 5 for dim in model.graph.input[0].type.tensor_type.shape.dim]
    classes = module.input_names()[1] == "labels"
    targets = [random.integers(3, size=5) if classes else random.random((5, 3), np.float32) for _ in range(count)]
    return [(random.normal(size=shape).astype(np.float32), target) for target in targets]


def outcome(training, folder, model):
    state, module, optimizer = opened(training, folder, evaluates=False)  # the old tool refuses some of its own
    optimizer.set_learning_rate(0.05)
    losses = train(module, optimizer, batches_for(model, module))
    return {"losses": np.array(losses), **weights_of(state)}


def main(job, folder, artifacts):
    """Run every scenario in `folder`, or go on from each checkpoint there with the recorded run's artifacts."""
    import onnxruntime.training.api
    import onnxruntime.training.artifacts

    training, folder = onnxruntime.training, Path(folder)
    for name, (model, loss, optimizer) in scenarios(training).items() if job == "scenarios" else ():
        generate(training, folder / name, model, loss, optimizer)
        np.savez(folder / name / "outcome.npz", **outcome(training, folder / name, model))
    for path in folder.glob("*.checkpoint"):
        run = np.load(Path(artifacts) / "run.npz")
        state, module, optimizer = opened(training, artifacts, path)
        optimizer.set_learning_rate(run["learning_rate"])  # the old tool reads no rate from a checkpoint
        losses = train(module, optimizer, zip(run["x"][3:], run["labels"][3:]))
        properties = json.dumps(dict(iter(state.properties)))
        np.savez(path.with_suffix(".npz"), losses=losses, properties=properties, **weights_of(state))


if __name__ == "__main__":
    main(*sys.argv[1:])
