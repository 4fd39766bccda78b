"""No row, column or key is dropped or reassigned by a guess: a file reads as the clean one, or the cause is named."""

import os
import re

import numpy as np
import pytest

from rewriter import RewriterError
from rewriter.data.batches import Bounds, Input
from rewriter.data.datasets import read_for

FLOAT = np.dtype("float32")
PRICE = Input("labels", FLOAT, ("n", 1), True)
CLASS = Input("labels", np.dtype("int64"), ("n",), True, bounds=(Bounds("classes", 0, 2),))
NUMBERS = np.random.default_rng(0).uniform(1, 9, (30, 3)).round(2)


@pytest.fixture
def read(tmp_path):
    def read(lines, label=None, target=PRICE, **widths):
        (path := tmp_path / "d.csv").write_text(lines if isinstance(lines, str) else "\n".join(lines), encoding="utf-8")
        inputs = [Input(name, FLOAT, ("n", width)) for name, width in (widths or {"x": 2}).items()]
        return read_for([*inputs, target] if target else inputs, path, label)

    return read


def refused(message):
    return pytest.raises(RewriterError, match=re.escape(message))


def row(name, numbers, place=0):
    cells = [f"{number:.2f}" for number in numbers]
    return ",".join([*cells[:place], name, *cells[place:]])


def table(names=None, place=0, numbers=NUMBERS):
    header = ["a", "b", "target"]
    header.insert(place, "item")
    return [",".join(header), *(row((names or {}).get(i, f"item {i}"), own, place) for i, own in enumerate(numbers))]


def assert_whole(found, numbers=NUMBERS):
    np.testing.assert_array_equal(np.hstack([found.arrays["x"], found.arrays["labels"]]), np.float32(numbers))


@pytest.mark.parametrize("place", [0, 2, 3])
@pytest.mark.parametrize("later", [None, '"about', '"', '5"', '"quoted, and closed"'])
def test_an_open_quotation_mark_is_named(read, place, later):
    with refused("row 6: a quotation mark is left open"):
        read(table({4: '"approx'} | ({20: later} if later else {}), place))


@pytest.mark.parametrize("names", [{}, {7: '5"'}])
def test_an_open_quotation_mark_in_the_header_is_named(read, names):
    with refused("row 1: a quotation mark is left open"):
        read(['a,b,target,"item', *table(names, 3)[1:]])


@pytest.mark.parametrize("place", [0, 2, 3])
@pytest.mark.parametrize("cell", ['"two\nlines"', '"sizes 1, 2,\n\n3 and 4"', '5" pipe', '"so" it is', '"a ""b"", c"'])
def test_quotations_that_take_in_no_row_are_read(read, place, cell):
    assert_whole(read(table({4: cell, 9: cell}, place)))


def test_a_quotation_that_is_open_in_the_last_cell_loses_nothing(read):
    assert_whole(read([*table({29: '"approx'}, 3), "", ""]))


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        *((name, NUMBERS.sum(0)) for name in ("Total", "GRAND TOTAL:", "Yhteensä", "")),
        ("Summe", NUMBERS.sum(0).round()),
        ("Total", NUMBERS.sum(0) * 1.3),
        ("Total", [*NUMBERS.mean(0)[:2], NUMBERS[:, 2].sum()]),
        ("Average", NUMBERS.mean(0)),
        ("Median", np.median(NUMBERS, 0)),
        ("max", NUMBERS.max(0)),
    ],
)
def test_a_row_that_sums_up_the_others_is_named(read, place, name, numbers):
    with pytest.raises(RewriterError, match=r"row 33 .*is no example: its numbers sum up other rows"):
        read([*table(place=place), "", row(name, numbers, place)])


@pytest.mark.parametrize(("line", "group"), [(1, NUMBERS), (4, NUMBERS[:3]), (21, NUMBERS[:20])])
def test_a_total_at_the_top_or_of_a_group_is_named(read, line, group):
    lines = table()
    lines.insert(line, row("North Total", group.sum(0)))
    with refused(f"row {line + 1} ('North Total') is no example"):
        read(lines)


def test_a_total_is_found_across_the_pieces_of_a_long_file(read):
    numbers = np.tile(NUMBERS, (2000, 1))
    assert_whole(read(lines := table(numbers=numbers)), numbers)
    with refused("row 60002 is no example"):
        read([*lines, row("", numbers.sum(0))])


@pytest.mark.parametrize(
    "names", [{29: "Total"}, {0: "Max"}, {12: "Sum"}, {29: "average"}, dict.fromkeys(range(0, 30, 2), "total loss")]
)
@pytest.mark.parametrize("numbers", [NUMBERS, NUMBERS.round() % 2])
def test_a_name_alone_makes_no_total(read, names, numbers):
    assert_whole(read(table(names, numbers=numbers)), numbers)


@pytest.mark.parametrize("column", [np.arange(30), np.arange(1, 4), 2.0 ** np.arange(20), np.zeros(9)])
def test_a_regular_series_is_no_total(read, column):
    numbers = np.outer(column, [1, 2, 3])
    assert_whole(read(table(numbers=numbers)), numbers)


INDICES = {"counted": range(30), "shuffled": [7 * i % 101 for i in range(30)], "joined": [*range(15), *range(15)]}


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
@pytest.mark.parametrize("name", ["", "Unnamed: 0"])
def test_the_index_of_pandas_is_never_fed(read, name, index):
    lines = [f"{name},a,b,target", *map(row, map(str, index), NUMBERS)]
    assert_whole(read(lines))
    assert_whole(read(lines, x="width"))
    with refused("has no name and looks like pandas' index"):
        read(lines, x=3)


def test_the_indices_of_a_table_that_pandas_saved_twice_are_left_out(read):
    assert_whole(read([",Unnamed: 0,a,b,target", *(row(f"{i},{i + 5}", own) for i, own in enumerate(NUMBERS))]))


@pytest.mark.parametrize("name", ["", "index", "Patient ID", "n"])
def test_an_index_does_not_stand_in_for_a_column_of_words(read, name):
    lines = [f"{name},smoker,a,b,target", *(row(f"{i},{'yes' if i % 3 else 'no'}", n) for i, n in enumerate(NUMBERS))]
    with refused("the column 'smoker' holds no numbers"):
        read(lines, x=3)


@pytest.mark.parametrize("widths", [{"x": 2}, {"x": "width", "a": 1}])
def test_a_column_of_words_that_is_named_after_an_input_is_not_left_out(read, widths):
    with refused("the column 'x_1' holds no numbers"):
        read("x_0,x_1,a,target\n1,yes,2,3", **widths)


@pytest.mark.parametrize(
    ("header", "wanted"),
    [
        ("x_10,x_2,x_0", [3, 2, 1]),
        ("X 2,x-3,x_01", [3, 1, 2]),
        ("x_1,x_0,age", [2, 1, 3]),
        ("age,x_0,x_1", [1, 2, 3]),
        ("p_2,p_1,p_0", [1, 2, 3]),
        ("x2,x1,x0", [1, 2, 3]),
    ],
)
def test_columns_go_by_their_number_or_else_from_the_left(read, header, wanted):
    assert read(f"{header},target\n1,2,3,4", x=3).arrays["x"].tolist() == [wanted]


def test_numbered_columns_may_have_another_order_in_another_file(read):
    first, second = (read(f"{header},target\n1,2,3,4", p=2, q=1) for header in ("p_0,p_1,q", "q,p_1,p_0"))
    assert second.arrays["p"].tolist() == [[3, 2]] and first.layout == second.layout
    assert read("a,b,target\n1,2,3").layout != read("b,a,target\n1,2,3").layout


def test_a_column_feeds_only_one_input(read):
    found = read("x1,x,X,target\n1,2,3,4", x="width", x1=1, X=1).arrays
    assert [found[name].tolist() for name in ("x1", "x", "X")] == [[[1]], [[2]], [[3]]]
    with refused("the column 'x10' may belong to the input 'x' or 'x1'"):
        read("x,x1,x10,target\n1,2,3,4", x="width", x1="width")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("x_0,x_00,target\n1,2,3", "2 columns named 'x_0'"),
        ("x_1,age,x_0,target\n1,2,3,4", "it is not clear where column 'age' goes"),
        ("a,target,label\n1,2,3", "'label' and 'target', and either may hold the labels"),
        ("1,2,3\na,b,target\n4,5,6", "row 1 looks like data, but is above the header in row 2"),
        ("a,target\n1,2\n\na,b,target\n4,5,6", "two headers with different columns, in rows 1 and 4"),
        ("# a b target\n1 2 3\n# b a target\n5 4 6", "row 3 is a second header"),
        ("item,a,b,target,note\nx,1,2,3,ok\n# 5,4,5,6,ok", "row 3 begins with '# 5', so it may be data or a comment"),
        ("item,a,b,target,note\n# 1,1,2,3,ok", "row 2 begins with '# 1'"),
        ("item,a,b,target\nx,1,2,3\nTotal,1,2,", "delete the row if 'Total' means that it sums up others"),
        ("\n\n", "is empty"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(read, lines, message):
    with refused(message):
        read(lines)


def test_a_later_row_is_not_taken_for_the_header(read):
    repeated = read("a,b,target,note\n1,2,3,\na,b,target,note\n4,5,6,ok")
    assert_whole(repeated, [[1, 2, 3], [4, 5, 6]])
    words = read("a,b,label,note\n1,2,decoy,\n3,4,target,ok\n5,6,none,ok", target=CLASS)
    assert words.arrays["labels"].tolist() == [0, 2, 1]


def test_the_labels_go_to_the_input_that_no_column_is_named_after(read):
    found = read("size,price\n1,2", "price", None, truth=1, size=1).arrays
    assert (found["size"].tolist(), found["truth"].tolist()) == ([[1]], [[2]])


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["prize"], "no array 'prize', only x, labels, price; did you mean 'price'"), (["price", "x2"], "no array 'x2'")],
)
def test_a_label_that_is_not_there_is_an_error_in_each_format(read, tmp_path, labels, message):
    np.savez(path := tmp_path / "d.npz", x=NUMBERS[:, :2], labels=NUMBERS[:, 0], price=NUMBERS[:, 2])
    inputs = [Input("x", FLOAT, ("n", 2)), PRICE]
    with refused(message):
        read_for(inputs, path, labels)
    with refused(f"no column {labels[-1]!r}"):
        read("a,labels,price\n1,2,3", labels)
    assert_whole(found := read_for(inputs, path, "price"))
    assert found.notes == ["the labels are the array 'price', so the array 'labels' is left out"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_since_its_first_rows_would_be_lost(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with refused("is a pipe"):
        read_for([PRICE], tmp_path / "pipe")
