"""A table reads the same in each encoding, and a large one takes little memory."""

import tracemalloc

import numpy as np
import onnx
import pytest
from support import command
from training_support import classifier, stored

from rewriter import RewriterError
from rewriter.data.batches import Bounds, Input
from rewriter.data.datasets import read_for

INPUTS = [
    Input("x", np.dtype("float32"), ("n", 4)),
    Input("labels", np.dtype("int64"), ("n",), True, bounds=(Bounds("classes", 0, 2),)),
]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
WESTERN = ["año niño señal", "e é ñ", "m² °c µm", "grün öl über"]
OTHERS = ["łódź ślub żółć", "кот лис пёс", "犬 猫 鳥", "✓ 😀 😎"]


def table(words, rows=30):
    return "a;b;c;d;label\r\n" + "".join(f"{i % 7};1,5;2;3;{words[i % 3]}\r\n" for i in range(rows))


def read(folder, data, **keywords):
    (path := folder / "d.csv").write_bytes(data)
    return read_for(INPUTS, path, **keywords)


@pytest.mark.parametrize("rows", [3, 30, 9000])
@pytest.mark.parametrize("words", WESTERN + OTHERS)
def test_unicode_and_cp1252_need_no_flag(tmp_path, words, rows):
    wanted = [word.replace("²", "2").replace("µ", "μ") for word in words.split()]  # as NFKC has them
    for encoding in UNICODE + ["cp1252"] * (words in WESTERN):
        found = read(tmp_path, table(words.split(), rows).encode(encoding))
        assert found.classes == {"label": wanted}, encoding
        assert found.arrays["labels"].tolist() == [0, 1, 2] * (rows // 3)
        named = [note for note in found.notes if "is read as" in note]
        assert not named if encoding.startswith("utf-8") else f"is read as {encoding}" in named[0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    text = table(["a", "b", "a"], 9000) + "1;2;3;4;niño"
    assert read(tmp_path, text.encode(encoding)).classes == {"label": ["a", "b", "niño"]}


def test_another_code_page_is_harmless_in_remarks_and_is_named_in_labels(tmp_path):
    remarks = "a,b,c,d,label,note\n1,2,3,4,0,はい、そう\n5,6,7,8,2,いいえ。\n"
    for padding in ("", "\n"):  # UTF-16 fits only an even length
        assert read(tmp_path, (remarks + padding).encode("shift_jis")).arrays["labels"].tolist() == [0, 2]
    data = table(words := ["、あ", "。い", "う"]).encode("shift_jis")
    with pytest.raises(RewriterError, match=r"row 2, column 'label' is not cp1252 text; .* --encoding"):
        read(tmp_path, data)
    assert read(tmp_path, data, encoding="Shift-JIS").classes == {"label": words}


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf8", "row 2 is not utf-8"), ("utf-16", "is not utf-16"), ("ansi?", "not known"), ("hex", "not known")],
)
def test_a_wrong_encoding_is_named(tmp_path, encoding, message):
    with pytest.raises(RewriterError, match=message):
        read(tmp_path, table(["año", "b", "c"]).encode("cp1252"), encoding=encoding)


def test_the_flag_reaches_both_files_the_summary_and_a_resumed_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "m.onnx")
    for encoding in ("utf-8", "koi8-r"):  # whose letters are not in alphabetical order
        (tmp_path / encoding).write_bytes(table(["волк", "гусь", "цапля"]).encode(encoding))

    def train(name, *flags):
        files = ("--data", name, "--validation", name, "-o", f"{name}.onnx")
        outcome = command("train", "m.onnx", "--loss-fn", "cross_entropy", "--threads", "1", *files, *flags)
        assert outcome.status == 0, outcome.err
        return outcome.out

    assert "is read as" not in train("utf-8", "--epochs", "2")
    assert "is read as koi8-r" in train("koi8-r", "--epochs", "1", "--encoding", "KOI8-R")
    assert "0 = волк, 1 = гусь, 2 = цапля" in train("koi8-r", "--epochs", "2", "--resume")
    np.testing.assert_equal(stored("koi8-r.onnx"), stored("utf-8.onnx"))


def test_each_further_row_takes_less_than_three_times_its_size(tmp_path):
    def sizes(rows):
        lines = (f"item {i},{i % 9}.234567,-2.345678,3.456789,{i % 7}.567891,{'猫犬鳥'[i % 3]}\n" for i in range(rows))
        (path := tmp_path / "d.csv").write_text("name,a,b,c,d,label\n" + "".join(lines), encoding="utf-8")
        tracemalloc.start()
        try:
            assert read_for(INPUTS, path).rows == rows
            return np.array([tracemalloc.get_traced_memory()[1], path.stat().st_size])
        finally:
            tracemalloc.stop()

    memory, file = sizes(80_000) - sizes(40_000)
    assert memory < 3 * file


@pytest.mark.parametrize("last", ["255", "256", "-1", "-0", "0.5"])
def test_small_whole_numbers_may_be_followed_by_any(tmp_path, last):
    text = "a,b,c,d,label\n" + "0,7,200,255,1\n" * 9000 + f"1,2,3,{last},2"
    wanted = np.float32([[0, 7, 200, 255]] * 9000 + [[1, 2, 3, float(last)]])
    assert read(tmp_path, text.encode()).arrays["x"].tobytes() == wanted.tobytes()


def test_a_class_may_have_a_number_above_255(tmp_path):
    (path := tmp_path / "d.csv").write_text("a,b,c,d,label\n1,2,3,4,w299\n")
    labels = Input("labels", np.dtype("int64"), ("n",), True, bounds=(Bounds("classes", 0, 299),))
    found = read_for([INPUTS[0], labels], path, classes={"": [f"w{i}" for i in range(300)]})
    assert found.arrays["labels"].tolist() == [299]
