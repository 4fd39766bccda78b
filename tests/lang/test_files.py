"""A rule file reads the same however it was saved."""

import codecs

import pytest

from rewriter import RewriterError
from rewriter.base.diagnostics import RuleError
from rewriter.lang import tree
from rewriter.lang.files import LARGEST_FILE, decode, read_sources
from rewriter.lang.parser import parse

TEXT = '# Größe\nrule r inexact "déjà vu":\n    Grad(Sin(@x), g) => g * Cos(x); # last\n'


def outline(data):
    parts = (part for item in parse(decode("a.rules", data)) for part in tree.walk(item))
    return [(type(p).__name__, p.span.line, getattr(p, "name", None), getattr(p, "inexact", None)) for p in parts]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        2 * codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("    ", "\t").encode(),
        TEXT.replace("    ", "\u00a0\u3000").encode(),
        TEXT.rstrip().encode(),
        TEXT.encode() + b"\x1a",
        *(TEXT.replace("\n", "\r\n").encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode().replace("Größe".encode(), "Größe".encode("cp1252")),
    ],
)
def test_spellings_of_one_file(data):
    assert outline(data) == outline(TEXT.encode())


@pytest.mark.parametrize("text", [TEXT, TEXT.replace("déjà", "#déjà")])
def test_a_legacy_code_page_outside_comments_is_not_guessed(text):
    with pytest.raises(RuleError, match=r"a.rules:2:\d+: this is not UTF-8"):
        decode("a.rules", text.encode("cp1252"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1251", "shift_jis"])
@pytest.mark.parametrize("padding", ["", " "])
def test_comments_may_be_in_any_script_and_code_page(encoding, padding):
    code = "rule r: Grad(Sin(@x), g) => g * Cos(x);"
    comment = "# производная — はい、そう ═══".encode(encoding, "ignore").decode(encoding)
    assert outline(f"{comment}{padding}\n{code}".encode(encoding)) == outline(f"\n{code}".encode())


def test_folders_are_searched_and_each_file_is_read_once(tmp_path):
    (tmp_path / "inner.rules").mkdir()
    for name in ("b.rules", "inner.rules/a.RULES", "._b.rules", "notes.txt"):
        (tmp_path / name).write_text(f"# {name}")
    found = read_sources([tmp_path, tmp_path / "b.rules"])
    assert [source.text for source in found] == ["# b.rules", "# inner.rules/a.RULES"]


def test_what_cannot_be_read_is_named(tmp_path):
    with pytest.raises(RewriterError, match=r"holds no \.rules file"):
        read_sources([tmp_path])
    with pytest.raises(RewriterError, match=r"cannot read the rule file .*absent"):
        read_sources([tmp_path / "absent.rules"])
    (tmp_path / "big.rules").write_bytes(b" " * (LARGEST_FILE + 1))
    with pytest.raises(RewriterError, match="limit of 1 MiB"):
        read_sources([tmp_path / "big.rules"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_an_empty_file_may_have_a_byte_order_mark(encoding):
    assert decode("a.rules", "".encode(encoding)).text == ""
