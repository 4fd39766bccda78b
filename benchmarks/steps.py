"""The time and memory of training steps, as ratios to a peer in the same run."""

import math
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import activations
import numpy as np
from race import Job, race

import rewriter

NETS = ("mlp", "encoder", "resnet18", "mobilenetv2", "lstm")


def _export(net: str, folder: Path) -> dict[str, np.ndarray]:
    """Write the network with a fixed and with a symbolic batch size, a batch, and its weights."""
    import nets
    import torch

    module, (x, labels) = nets.export(net, str(folder / "model.onnx"))
    weights = nets.weights(str(folder / "model.onnx"))
    np.savez(folder / "batch.npz", x=x.numpy(), labels=labels.numpy())
    np.savez(folder / "weights.npz", **weights)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, (x, labels), str(folder / "any_batch.onnx"), input_names=["x", "labels"], output_names=["loss"],
            dynamo=False, opset_version=17, do_constant_folding=False, training=torch.onnx.TrainingMode.TRAINING,
            dynamic_axes={"x": {0: "batch"}, "labels": {0: "batch"}},
        )  # fmt: skip
    return weights


def _applied(folder: Path, name: str, source: str = "model.onnx", **keywords: object) -> Job:
    rewriter.apply(folder / source, **keywords).save(folder / f"{name}.onnx")
    return {"file": f"{name}.onnx"}


def _agree(net: str, rows: dict[str, dict[str, float]]) -> None:
    for name, row in rows.items():
        if not all(math.isclose(row[key], rows["torch"][key], rel_tol=5e-3) for key in ("loss", "norm")):
            sys.exit(f"{net}: the loss or the gradients of {name} differ from PyTorch's, so its time does not count")


def _measure(net: str, folder: Path, rounds: int) -> float:
    weights = _export(net, folder)
    contenders = {
        "torch": {"contender": "torch"},
        "fixed": _applied(folder, "fixed"),
        "symbolic": _applied(folder, "symbolic", "any_batch.onnx"),
    }
    if net == "encoder":
        contenders["recompute"] = _applied(folder, "recompute", recompute=True)
    rows = race(net, folder, contenders, rounds)
    _agree(net, rows)
    ours, torch = rows["fixed"], rows["torch"]
    print(
        f"{net}\n  step time        {ours['ms'] / torch['ms']:.2f}x PyTorch ({ours['ms']:.1f} ms, {torch['ms']:.1f} ms)"
    )
    print(f"  symbolic batch   {rows['symbolic']['ms'] / ours['ms']:.2f}x the fixed batch")
    print(f"  peak memory      {ours['mb'] / torch['mb']:.2f}x PyTorch ({ours['mb']:.0f} MB, {torch['mb']:.0f} MB)")
    if "recompute" in rows:
        batch, lean = dict(np.load(folder / "batch.npz")), rows["recompute"]
        before, after = (activations.peak_mb(folder / f"{name}.onnx", batch) for name in ("fixed", "recompute"))
        print(f"  --recompute      {lean['ms'] / ours['ms']:.2f}x the time")
        print(f"                   {after / before:.2f}x the live activations ({after:.0f} MB, {before:.0f} MB)")
        print(f"                   {lean['mb'] / ours['mb']:.2f}x the peak memory ({lean['mb']:.0f} MB)")

    head = [name for name in weights if name.rpartition(".")[0] == list(weights)[-1].rpartition(".")[0]]
    rows = race(net, folder, {"head": _applied(folder, "head", wrt=head), "forward": {"file": "model.onnx"}}, rounds)
    print(f"  head alone       {rows['head']['ms'] / rows['forward']['ms']:.2f}x the forward pass")
    if net in ("mlp", "encoder"):
        rows = race(net, folder, {"ours": {"contender": "trainer"}, "torch": {"contender": "torch_adamw"}}, rounds)
        print(f"  AdamW step       {rows['ours']['ms'] / rows['torch']['ms']:.2f}x PyTorch")
    sys.stdout.flush()
    return ours["ms"] / torch["ms"]


def report(nets: list[str], rounds: int) -> None:
    ratios = []
    for net in nets:
        with tempfile.TemporaryDirectory() as folder:
            ratios.append(_measure(net, Path(folder), rounds))
    print(f"step time, geometric mean: {statistics.geometric_mean(ratios):.2f}x PyTorch", flush=True)
