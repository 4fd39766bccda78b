"""The editors' grammar, held against the parser's and the bundled files."""

import json
import re

import pytest
from support import ROOT

from rewriter.lang import builtins, bundle

PATTERNS = json.loads((ROOT / "grammar/rules.tmLanguage.json").read_text(encoding="utf-8"))["patterns"]
MATCHES = [p.get("match") or f"{p['begin']}(?:{p['patterns'][0]['match']}|.)*?(?:{p['end']})" for p in PATTERNS]
SCANNER = re.compile("|".join(f"(?P<p{i}>{match})" for i, match in enumerate(MATCHES)))


def scopes(text):
    return [PATTERNS[int(found.lastgroup[1:])].get("name", "storage").split(".")[0] for found in SCANNER.finditer(text)]


def test_every_keyword_and_constant_is_coloured_as_one():
    keywords = set(re.findall(r'"([a-z]+)"', (ROOT / "grammar/rules.lark").read_text(encoding="utf-8")))
    assert len(keywords) > 20
    for word in keywords | set(builtins.CONSTANTS):
        assert scopes(word) in (["keyword"], ["storage"], ["constant"]), word


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("com.acme::fused_op", ["support"]),
        ('"a # b" # c', ["string", "comment"]),
        ("@x", ["variable"]),
        ("1e-8", ["constant"]),
    ],
)
def test_tokens(text, expected):
    assert scopes(text) == expected


def test_nothing_in_the_bundled_files_is_left_without_a_scope():
    for source in bundle.bundled_sources():
        assert SCANNER.sub("", source.text).split() == [], source.path
