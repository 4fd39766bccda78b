"""`--set`, and the settings that rule files declare."""

import json

import numpy as np
import onnx
import pytest
from support import command, model, normal, rules_file, run

import rewriter
from rewriter import RewriterError, RuleSet

LINE = model("g (float[N, 3] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=normal(3, 3))
X, W = normal(4, 3), normal(3, 3)
TEXT = """
setting power of Loss: integer >= 1 "the exponent";
rule powers: Loss(p, kind="powers", power=n, scale=scale?, how=how?) =>
    ReduceSum((if how == "absolute" then Abs(p) else p) ** n * (scale ?? 1), keepdims=0);
rule clipped: Optimizer(w, g, lr, kind="clipped", limit=limit?) => w - lr * Clip(g, -(limit ?? 1), limit ?? 1);
example normal([2, 3]) * 2 with loss_fn="powers", power=2;
example MatMul(normal([2, 3]), normal([3, 2])) with loss_fn="mse", optimizer="clipped", limit=0.5;
"""
RULES = RuleSet.parse(TEXT)


def test_each_setting_reaches_its_rule_from_python_and_from_the_command(tmp_path):
    settings = {"power": np.int64(3), "scale": [1, 0.5, 2], "how": "absolute", "limit": 0.25}
    result = rewriter.apply(LINE, loss_fn="powers", optimizer="clipped", lr=1, rules=RULES, settings=settings)
    found, y = run(result, x=X), X @ W
    np.testing.assert_allclose(found["loss"], (np.abs(y) ** 3 * [1, 0.5, 2]).sum(), rtol=1e-5)
    np.testing.assert_allclose(
        found["w_next"], W - np.clip(X.T @ (3 * y * np.abs(y) * [1, 0.5, 2]), -0.25, 0.25), atol=1e-6
    )
    onnx.save(LINE, path := tmp_path / "line.onnx")
    flags = "--loss-fn powers --optimizer clipped --lr 1 --set power=3 --set scale=1,0.5,2 --set how=absolute"
    assert (
        command("apply", path, *flags.split(), "--set", "limit = .25", "--rules", rules_file(tmp_path, TEXT)).status
        == 0
    )
    assert (tmp_path / "line.grad.onnx").read_bytes() == result.to_proto().SerializeToString()


def test_a_bundled_setting_is_the_same_by_either_way():
    def made(**keywords):
        return rewriter.apply(LINE, loss_fn="cross_entropy", optimizer="adam", **keywords).to_proto()

    by_keyword = made(label_smoothing=0.1, betas=(0.5, 0.6))
    assert made(settings={"label-smoothing": 0.1, "betas": "0.5,0.6"}) == by_keyword != made()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"settings": {"pover": 2}}, "has no such setting; did you mean 'power'"),
        ({"settings": {"power": 0}}, "--set power takes an integer of 1 or more, not 0"),
        ({"settings": {"power": 2, "scale": {}}}, "takes a number, a text or a list"),
        ({"settings": {"power": 2, "kind": "mse"}}, "has no such setting"),
        ({"settings": "power=2"}, "settings takes a dict"),
        ({}, "--loss-fn powers needs --set power=VALUE"),
        ({"settings": {"power": 2}, "loss_fn": None}, "give one of those too"),
        (
            {"settings": {"power": 2, "epsilon": 1}, "optimizer": "adam", "epsilon": 2},
            "--epsilon and --set epsilon differ",
        ),
    ],
)
def test_a_wrong_setting_is_named(keywords, message):
    with pytest.raises(RewriterError, match=message) as raised:
        rewriter.apply(LINE, **{"loss_fn": "powers", "rules": RULES, **keywords})
    assert raised.value.code == ("option" if keywords else "missing-setting")


def test_a_key_that_both_rules_take_goes_to_the_users():
    rules = RuleSet.parse('rule r: Loss(p, kind="r", epsilon=e) => ReduceSum(p * 0, keepdims=0) + e;')
    result = rewriter.apply(LINE, loss_fn="r", optimizer="adam", rules=rules, settings={"epsilon": 0.5})
    assert run(result, x=X)["loss"] == 0.5 and "epsilon 1e-08" in result.report.optimizer


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="gamma"):
        rewriter.apply(LINE, gamma=2)


def test_a_checkpoint_keeps_the_settings(tmp_path):
    onnx.save(LINE, path := tmp_path / "line.onnx")
    np.savez(data := tmp_path / "data.npz", x=X)
    flags = "train", path, "--data", data, "--loss-fn", "powers", "--rules", rules_file(tmp_path, TEXT)
    assert command(*flags, "--set", "power=4", "--set", "scale=2", "--epochs", 1).status == 0
    assert "begun with --set power=4 --set scale=2" in command(*flags, "--set", "power=2", "--resume").err
    assert command(*flags, "--set", "power=+4", "--epochs", 2, "--resume").status == 0
    trainer = rewriter.Trainer.load(tmp_path / "line.tuned.checkpoint")
    np.testing.assert_allclose(trainer.evaluate({"x": X}), ((X @ trainer.weights()["w"]) ** 4).sum() * 2, rtol=1e-5)


def test_an_example_can_give_a_setting(tmp_path):
    outcome = command("check", rules_file(tmp_path, TEXT), "--json")
    assert outcome.status == 0 and [v["status"] for v in json.loads(outcome.out)["verdicts"]] == ["ran", "ran"]
