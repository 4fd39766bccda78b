"""--loss-fn and its settings, against torch.nn.functional."""

import numpy as np
import pytest
import torch
from support import model, normal, rules_file, run
from torch.nn import functional

import rewriter


def ending(shape, nodes="y = Identity(z)", out=None, **stored):
    sizes = ", ".join(["n", *map(str, shape[1:])]) if shape else ""
    declared = f"[{sizes}]" if shape else ""
    return model(f"g (float{declared} z) => (float{out or declared} y) {{ {nodes} }}", **stored)


def compare(source, z, labels, reference, **keywords):
    result = rewriter.apply(source, wrt="z", **keywords)
    got, leaf = run(result, z=z, labels=labels), torch.tensor(z, dtype=torch.float64, requires_grad=True)
    target = torch.tensor(labels)
    (loss := reference(leaf, target.double() if target.is_floating_point() else target)).backward()
    np.testing.assert_allclose(got["loss"], loss.item(), rtol=1e-5)
    np.testing.assert_allclose(got["z_grad"], leaf.grad, rtol=1e-4, atol=1e-6)
    return result


def doubles(values):
    return None if values is None else torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(("kind", "reference"), [("mse", functional.mse_loss), ("l1", functional.l1_loss)])
@pytest.mark.parametrize("shape", [(), (3,), (3, 2, 4)])
def test_distances(kind, reference, shape):
    compare(ending(shape), normal(*shape), normal(*shape, seed=1), reference, loss_fn=kind)


@pytest.mark.parametrize("weight", [None, 2.5, [0.5, 1, 3]])
def test_bce_with_logits(weight):
    def reference(z, t):
        return functional.binary_cross_entropy_with_logits(z, t, pos_weight=doubles(weight))

    labels = np.random.default_rng(0).uniform(size=(4, 3)).astype(np.float32)
    compare(ending((4, 3)), 5 * normal(4, 3), labels, reference, loss_fn="bce_with_logits", pos_weight=weight)


def test_bce_on_probabilities():
    p, labels = np.float32([0.1, 0.5, 0.99, 1e-6]), np.float32([0, 1, 0.3, 1])
    result = compare(ending((4,)), p, labels, functional.binary_cross_entropy, loss_fn="bce")
    assert "does not come from a Sigmoid" in str(result.report)
    assert run(result, z=np.float32([0, 1]), labels=np.float32([1, 0]))["loss"] == 100
    assert np.isnan(run(result, z=np.float32([np.nan]), labels=np.float32([1]))["loss"])


@pytest.mark.parametrize("kind", ["bce", "bce_with_logits"])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Sigmoid(z)",
        "p = Sigmoid(z) q = Flatten<axis=0>(p) r = Reshape(q, sizes) y = Identity(r)",
        "p = Sigmoid(z) q = Transpose(p) r = Cast<to=1>(q) y = Transpose(r)",
    ],
)
def test_a_final_sigmoid_is_applied_once_and_is_finite_at_any_logit(kind, nodes):
    z, labels = np.float32([[-1e4, 1e4], [-120, 30], [0.5, 0]]), np.float32([[1, 0], [1, 0], [0, 1]])
    source = ending((3, 2), nodes, sizes=np.int64([-1, 2]))
    result = compare(source, z, labels, functional.binary_cross_entropy_with_logits, loss_fn=kind)
    assert "y comes from a Sigmoid" in str(result.report)
    np.testing.assert_allclose(run(result, z=z, labels=labels)["y"], torch.tensor(z).sigmoid(), atol=1e-6)


SETTINGS = [
    {},
    {"ignore_index": 1},
    {"class_weights": [0.5, 2, 1, 0]},
    {"label_smoothing": 0.2},
    {"class_weights": [0.5, 2, 1, 3], "label_smoothing": 0.2, "ignore_index": -1},
]
LAYOUTS = [((6, 4), 1, None), ((2, 5, 4), 2, None), ((2, 4, 5), 1, 1), ((2, 4, 3, 2), 1, None), ((2, 3, 4, 2), 2, -2)]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("shape", "axis", "given"), LAYOUTS)
def test_cross_entropy(settings, shape, axis, given):
    ignored = settings.get("ignore_index", -100)
    labels = np.random.default_rng(1).integers(0, 4, np.delete(shape, axis))
    labels.flat[1] = ignored

    def reference(z, t):
        weights, smoothing = doubles(settings.get("class_weights")), settings.get("label_smoothing", 0.0)
        return functional.cross_entropy(z.movedim(axis, 1), t, weights, ignore_index=ignored, label_smoothing=smoothing)

    compare(ending(shape), 3 * normal(*shape), labels, reference, loss_fn="cross_entropy", class_axis=given, **settings)


@pytest.mark.parametrize(
    ("nodes", "out", "arranged"),
    [
        ("y = Softmax(z)", "[n, 2, 3]", lambda z: z.movedim(2, 1)),
        ("y = Softmax<axis=1>(z)", "[n, 2, 3]", lambda z: z),
        ("y = LogSoftmax<axis=1>(z)", "[n, 2, 3]", lambda z: z),
        ("p = Softmax(z) y = Transpose<perm=[0, 2, 1]>(p)", "[n, 3, 2]", lambda z: z.movedim(2, 1)),
        ("p = Softmax(z) y = Reshape(p, sizes)", "[m, 3]", lambda z: z.reshape(-1, 3)),
    ],
)
def test_a_final_softmax_is_applied_once_and_tells_the_axis(nodes, out, arranged):
    z = 200 * normal(4, 2, 3)
    labels = arranged(torch.tensor(z)).argmin(1).numpy()
    source = ending(z.shape, nodes, out, sizes=np.int64([-1, 3]))
    compare(source, z, labels, lambda z, t: functional.cross_entropy(arranged(z), t), loss_fn="cross_entropy")


def test_a_loss_of_the_user_over_several_outputs(tmp_path):
    source = model("g (float[n, 3] z) => (float[n, 3] scores, float[n, 3] box) { scores = Neg(z) box = Tanh(z) }")
    rules = rules_file(
        tmp_path,
        """rule detection: Loss(scores, box, kind="detection") =>
            SoftmaxCrossEntropyLoss(scores, input("classes", [dim(scores, 0)], int64))
            + 5 * ReduceMean(Abs(box - input("boxes", shape(box), box)), keepdims=0);""",
    )
    z, classes, boxes = torch.tensor(normal(2, 3), requires_grad=True), np.int64([2, 0]), normal(2, 3, seed=1)
    got = run(rewriter.apply(source, loss_fn="detection", rules=rules), z=normal(2, 3), classes=classes, boxes=boxes)
    loss = functional.cross_entropy(-z, torch.tensor(classes)) + 5 * functional.l1_loss(z.tanh(), torch.tensor(boxes))
    np.testing.assert_allclose(got["z_grad"], torch.autograd.grad(loss, z)[0], atol=1e-6)
    with pytest.raises(rewriter.RewriterError, match="choose with --prediction"):
        rewriter.apply(source, loss_fn="mse")


@pytest.mark.parametrize(
    ("shape", "keywords", "message"),
    [
        ((2, 3), {"loss_fn": "cross_entropy", "class_weights": [1, 2]}, "2 numbers, but there are 3 classes"),
        ((2, 3), {"loss_fn": "cross_entropy", "class_axis": 2}, "no axis 2"),
        ((2, 1), {"loss_fn": "cross_entropy"}, "the loss is always 0; use bce_with_logits"),
        ((2, 3), {"loss_fn": "bce", "pos_weight": [1, 2]}, "--pos-weight has 2 numbers"),
        ((2, 3), {"loss_fn": "mse", "label_smoothing": 0.1}, "mse has no setting --label-smoothing"),
        ((2, 3), {"ignore_index": 0}, "--ignore-index is a setting of --loss-fn"),
    ],
)
def test_refusals(shape, keywords, message):
    with pytest.raises(rewriter.RewriterError, match=message):
        rewriter.apply(ending(shape), **keywords)
