"""Threads, other runs, signals, forgotten flags, careless names and divergence destroy nothing."""

import concurrent.futures
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file
from support import command, model, normal
from train_command_support import FLAGS, during, interrupted, train
from training_support import WEIGHTS, assert_same, batch, classifier, stored, trainer, whole_state

from rewriter import RewriterError, Trainer

pytestmark = pytest.mark.usefixtures("folder")
needs_hangup = pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="this system has no SIGHUP")
ENDLESS = [sys.executable, "-m", "rewriter", "train", "m.onnx", "--data", "d.npz", "-o", "t.onnx", *FLAGS]
ENDLESS += ["--epochs", "1000000"]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def steps(path):
    return Trainer.load(path).steps


# ---- Threads


def test_each_thread_gets_its_own_answer():
    shared = trainer()

    def ask(seed):
        x = normal(64 + seed, 4, seed=seed)
        wanted = np.tanh(x @ WEIGHTS["w1"] + WEIGHTS["b1"]) @ WEIGHTS["w2"] + WEIGHTS["b2"]
        return max(np.abs(shared.predict({"x": x})["y"] - wanted).max() for _ in range(200))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert max(pool.map(ask, range(4))) < 1e-5


def test_steps_from_threads_equal_as_many_in_turn_and_each_save_is_whole():
    shared, alone = trainer(accumulate=2), trainer(accumulate=2)

    def work(index):
        for _ in range(30):
            shared.step(batch()), shared.gradients(batch(1)), shared.evaluate(batch(2))
        shared.save(f"saved{index}")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    states = {}
    for _ in range(120):
        alone.step(batch())
        states[alone.steps] = whole_state(alone)
    assert_same(whole_state(shared), states[60])
    for loaded in (Trainer.load(f"saved{index}") for index in range(4)):
        assert_same(whole_state(loaded), states[loaded.steps])


# ---- One run to a checkpoint


def test_a_checkpoint_is_its_runs_alone_until_that_dies():
    os.symlink("t.checkpoint", "link")
    with subprocess.Popen(ENDLESS, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        try:
            assert any(line.startswith("epoch") for line in child.stdout)
            for flags in ([], ["--resume"], ["--checkpoint", "link", "-o", "other.onnx"]):
                outcome = train("--epochs", "1", *flags)
                assert outcome.status == 1 and "another run is using the checkpoint" in outcome.err
            with pytest.raises(RewriterError, match="another run is using"):
                trainer().save("t.checkpoint")
            assert steps("t.checkpoint") >= 7 and not os.path.exists("t.checkpoint.previous")
        finally:
            child.kill()
    assert train("--resume", "--epochs", "1").status == 0 and not os.path.exists("t.checkpoint.lock")


def test_no_checkpoint_needs_no_lock():
    assert train("--epochs", "1", "--checkpoint", os.devnull).status == 0


# ---- Signals


@pytest.fixture
def hangup():
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


@needs_hangup
@pytest.mark.parametrize("names", ["SIGTERM", "SIGHUP", "SIGHUP SIGHUP", "SIGTERM SIGHUP", "SIGHUP SIGTERM"])
def test_a_signal_saves_after_the_batch(monkeypatch, hangup, names):
    hangup(lambda *_: pytest.fail("SIGHUP was not deferred"))
    outcome = during(monkeypatch, 3, lambda: [signal.raise_signal(signal.Signals[name]) for name in names.split()])
    assert outcome.status == 130 and steps("t.checkpoint") == 4


@needs_hangup
def test_under_nohup_the_run_goes_on(monkeypatch, hangup):
    hangup(signal.SIG_IGN)
    assert during(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGHUP), "--epochs", "1").status == 0


@needs_hangup
def test_a_run_whose_terminal_has_closed_saves_and_ends_in_order(hangup):
    hangup(signal.SIG_DFL)
    screen, terminal = os.openpty()
    with subprocess.Popen(ENDLESS, stdout=terminal, stderr=terminal) as child:
        try:
            os.close(terminal)
            with open(screen, errors="replace") as stream:
                assert any("epoch 2:" in line for line in stream)
            child.send_signal(signal.SIGHUP)
            assert child.wait(60) == 130
        finally:
            child.kill()
    assert steps("t.checkpoint") >= 14


# ---- Forgetting --resume


def test_the_longest_run_outlives_any_number_of_new_ones(monkeypatch):
    interrupted(monkeypatch, 19)
    assert "kept as t.checkpoint.previous" in interrupted(monkeypatch, 3).err
    assert "kept as t.checkpoint.unfinished" in train("--epochs", "1").err
    assert train("--epochs", "4").err == ""
    assert (steps("t.checkpoint.previous"), steps("t.checkpoint.unfinished"), steps("t.checkpoint")) == (20, 4, 28)
    outcome = train("--epochs", "1")
    assert "finished run; it is kept as t.checkpoint.previous" in outcome.out and steps("t.checkpoint.previous") == 28


def test_a_damaged_checkpoint_does_not_replace_the_kept_run():
    train("--epochs", "1"), train("--epochs", "2")
    whole = Path("t.checkpoint").read_bytes()
    Path("t.checkpoint").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert train("--epochs", "1").status == 0 and steps("t.checkpoint.previous") == 7


# ---- Outputs and inputs


@pytest.fixture
def many_inputs():
    onnx.save(classifier(), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.savez("v.npz", **batch(1))
    os.makedirs("mine/deep")
    Path("mine/deep/a.rules").write_text("rule mine: Grad(Tanh(@x), g, y) => g * (1 - y * y);")
    os.symlink("v.npz", "soft"), os.link("m.data", "hard")


@pytest.mark.parametrize("output", ["-o", "--checkpoint", "--log"])
@pytest.mark.parametrize("name", ["m.onnx", "m.data", "d.npz", "v.npz", "mine/deep/a.rules", "soft", "hard"])
def test_no_output_of_train_replaces_an_input(many_inputs, output, name):
    before = contents()
    outcome = train("--rules", "mine", "--validation", "v.npz", output, name)
    assert outcome.status == 1 and "never overwritten" in outcome.err and contents() == before


@pytest.mark.parametrize("output", ["apply -o", "apply --optimizer sgd --state", "explain --html"])
@pytest.mark.parametrize("name", ["m.onnx", "m.data", "mine/deep/a.rules", "hard"])
def test_no_output_of_another_command_replaces_an_input(many_inputs, output, name):
    before = contents()
    outcome = command(*output.split(), name, "m.onnx", "--rules", "mine", "--loss-fn", "cross_entropy")
    assert outcome.status == 1 and "never overwritten" in outcome.err and contents() == before


def test_a_plot_replaces_no_input(many_inputs):
    pytest.importorskip("matplotlib")
    os.symlink("d.npz", "curve.png")
    before = contents()
    assert "never overwritten" in train("--plot", "curve.png").err and contents() == before


def test_the_validation_file_that_only_the_checkpoint_names_is_an_input(many_inputs):
    train("--epochs", "1", "--validation", "v.npz")
    before = contents()
    assert "never overwritten" in train("--resume", "--log", "v.npz").err and contents() == before


@pytest.mark.parametrize("suffix", ["previous", "unfinished", "lock"])
def test_the_files_beside_a_checkpoint_replace_no_input(suffix):
    train("--epochs", "1")
    os.rename("d.npz", name := f"t.checkpoint.{suffix}")
    before = contents()
    assert "name another checkpoint" in train("--data", name).err and contents() == before


@pytest.mark.parametrize("name", ["m.onnx", "m.data", "mine/deep/a.rules", "hard"])
def test_no_output_of_a_trainer_replaces_an_input(many_inputs, folder, name):
    trained, before = trainer("m.onnx", rules="mine"), contents()
    os.chdir("mine")
    for write in (trained.save, trained.export):
        with pytest.raises(RewriterError, match="never overwritten"):
            write(folder / name)
    os.chdir(folder)
    assert contents() == before


def test_a_checkpoint_that_was_read_is_replaced_only_by_a_checkpoint(many_inputs):
    trainer("m.onnx").save("saved")
    loaded, before = Trainer.load("saved"), contents()
    with pytest.raises(RewriterError, match="never overwritten"):
        loaded.export("saved")
    for name in ("saved", "m.onnx", "m.data"):
        assert "never overwritten" in command("export", "m.onnx", "saved", "-o", name).err
    assert contents() == before
    loaded.step(batch()), loaded.save("saved")
    assert steps("saved") == 1


# ---- Divergence


@pytest.fixture
def regression():
    onnx.save(model("g (float[n,4] x) => (float[n,3] y) { y = MatMul(x, w) }", w=np.zeros((4, 3), "f")), "m.onnx")
    np.savez("d.npz", x=30 * normal(64, 4), labels=normal(64, 3))
    return lambda flags: train("--loss-fn", "mse", "--optimizer", "sgd", *flags.split())


@pytest.mark.parametrize("flags", ["--lr 0.01 --epochs 3", "--lr 10 --epochs 1 --batch-size 64", "--lr 1e3 --epochs 3"])
def test_a_diverged_run_says_so(regression, flags):
    """Gradient descent on this loss is stable below a rate of about 1 / 300. One run diverges in its only update."""
    assert regression(flags).err.count("the run has diverged: on the same rows") == 1


@pytest.mark.parametrize("flags", ["--lr 1e-4 --epochs 2", "--lr 1e-4 --epochs 2 --batch-size 1", "--lr 0 --epochs 1"])
def test_a_sound_run_does_not(regression, flags):
    assert regression(flags).err == ""


def test_a_resume_with_fewer_epochs_than_are_done_says_so(regression):
    regression("--lr 1e-4 --epochs 3")
    assert "the checkpoint has 3 already" in regression("--epochs 2 --resume").err


def test_weights_that_are_not_finite_replace_neither_the_checkpoint_nor_the_model(regression):
    regression("--lr 1e-4 --epochs 1")
    before = contents()
    outcome = regression("--lr 1e38 --epochs 2 --resume")
    assert outcome.status == 1 and "the run has diverged: there is NaN or inf in w" in outcome.err
    assert contents() == before


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("name", ["b2", "w1_lora_left"])
def test_weights_that_are_not_finite_are_never_exported(name, value):
    trained = trainer(lora="w1", wrt="b2", rank=2)
    state = trained.weights()
    state[name].flat[1] = value
    trained.assign(state), save_file(state, "state")
    with pytest.raises(RewriterError, match="NaN, infinite"):
        trained.export("t.onnx")
    assert command("export", "m.onnx", "state", "-o", "t.onnx").status == 1 and not os.path.exists("t.onnx")


def test_an_infinity_that_the_model_stores_stays_but_no_other_joins_it():
    onnx.save(classifier(middle="Max(a, floor)", floor=np.float32([-np.inf, 0, 0, 0, 0, 0])), "m.onnx")
    assert train("--epochs", "1", "--wrt", "floor").status == 0
    assert np.isinf(stored("t.onnx")["floor"]).tolist() == [True, False, False, False, False, False]
    save_file({"floor": np.float32([-np.inf, -np.inf, 0, 0, 0, 0])}, "state")
    assert "NaN, infinite" in command("export", "m.onnx", "state").err
