"""The exact text of errors. After a deliberate change, run this with UPDATE=1 and read the diff of diagnostics.txt."""

import os
from pathlib import Path

import pytest
from support import model

import rewriter
from rewriter.base.diagnostics import Source
from rewriter.prove.checking import check_sources

GOLDEN = Path(__file__).with_name("diagnostics.txt")
MODEL = model("g (float[N, 3] x, float[3] b) => (float[N, 3] y) { t = Add (x, b)  y = Tanh (t) }")
CASES = [block.split("\n---\n") for block in GOLDEN.read_text(encoding="utf-8").split("=== ")[1:]]


def message(case):
    command, _, text = case.partition("\n")
    source = Source("mine.rules", text)
    if command == "check":
        findings = check_sources([source])
        return "\n".join([*map(str, findings.verdicts), *findings.warnings, *findings.errors])
    with pytest.raises(rewriter.RewriterError) as raised:
        rewriter.apply(MODEL, rules=[source])
    return str(raised.value)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:60])
def test_message(case):
    if os.environ.get("UPDATE"):
        case[1] = message(case[0]) + "\n\n"
        GOLDEN.write_text("".join(f"=== {given}\n---\n{shown}" for given, shown in CASES), encoding="utf-8")
    assert message(case[0]) == case[1].rstrip("\n")
