import re

import onnx
import pytest
from support import command, model, normal, rules_file

import rewriter
from rewriter.base.diagnostics import RewriterError, Source
from rewriter.ir import schemas
from rewriter.lang.given import rule_sets
from rewriter.lang.library import Library
from rewriter.tools import catalog, scaffold


def filled(text, *formulas):
    for formula in formulas:
        text = re.sub(r'fail\("[^"]*"\)', formula, text, count=1)
    return text


def test_what_it_writes_parses_for_every_operator(monkeypatch):
    monkeypatch.setattr(scaffold, "_candidates", lambda outline, own: ())  # searching for examples is slow
    library, written = Library(), 0
    for key in catalog.operators(library):
        try:
            text = scaffold.starting_file(schemas.operator_text(*key), library)
        except RewriterError as error:
            assert "needs no rule" in str(error) or key[0] == schemas.MARKER_DOMAIN
            continue
        assert rule_sets([Source("new.rules", text)])[0].rules
        written += 1
    assert written > 150


@pytest.mark.parametrize(
    ("operator", "formulas"),
    [
        ("Asin", ["g / Cos(y)"]),
        ("leakyrelu", ["Where(x > 0, g, g * alpha)"]),
        ("Mul", ["unbroadcast(g * b, a)", "unbroadcast(g * a, b)"]),
    ],
)
def test_filling_in_the_formulas_is_all_that_is_left(operator, formulas, tmp_path):
    text = command("new", operator).out
    assert "\nexample " in text
    assert command("check", rules_file(tmp_path, text)).status == 1, "an unfinished rule must not pass"
    outcome = command("check", rules_file(tmp_path, filled(text, *formulas)))
    assert outcome.status == 0, outcome.out


def test_an_unfinished_rule_gives_no_gradient(tmp_path):
    source = model("g (float[3] x) => (float[3] y) { y = Asin(x) }")
    with pytest.raises(RewriterError, match="not written yet"):
        rewriter.apply(source, rules=rules_file(tmp_path, command("new", "Asin").out))


def test_from_the_node_of_a_custom_operator(tmp_path):
    source = model(
        """g (float[n,100] x) => (float[n,100] y) {
            [first] h = com.acme.Scale<by=2.5, tag="a\\"b", in=1>(x, w)
            [second] y = com.acme.Scale<by=3.0, tag="", in=1>(h, w)
        }
        <domain: "com.acme", opset_import: ["" : 18]>
        Scale<by, tag, in>(a, b) => (c) { k = Constant<value_float: float = @by>() m = Mul(a, b) c = Mul(m, k) }""",
        domains=["com.acme"],
        w=normal(100),
    )
    onnx.save(source, path := tmp_path / "m.onnx")
    file = tmp_path / "scale.rules"
    assert command("new", "Scale", "--model", path, "-o", file).status == 0
    assert (
        "op com.acme::Scale(x0, x1) <by, tag>" in file.read_text() and "normal([2, 4]), normal([4])" in file.read_text()
    )
    file.write_text(filled(file.read_text(), "unbroadcast(g * x1 * by, x0)", "unbroadcast(g * x0 * by, x1)"))
    outcome = command("check", file, "--model", path)
    assert outcome.status == 0, outcome.out
    assert rewriter.apply(path, rules=file).report.rules["my_scale_x1"] == 2
    assert "by=3.0" in command("new", "com.acme::Scale", "--model", path, "--node", "second").out


def test_an_existing_file_is_kept(tmp_path):
    outcome = command("new", "Asin", "-o", file := rules_file(tmp_path, "# my work"))
    assert outcome.status == 1 and file.read_text() == "# my work"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Sofsign"], "'Softsign'"),
        (["Zzz"], "domain::Name"),
        (["ArgMax"], "needs no rule"),
        (["Loop"], "needs no rule"),
        (["my-domain::Op"], "cannot name"),
        (["Asin", "--node", "n"], "--model"),
    ],
)
def test_refusals(arguments, message):
    outcome = command("new", *arguments)
    assert outcome.status == 1 and message in outcome.err
