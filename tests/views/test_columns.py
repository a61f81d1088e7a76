import pytest

from mltop.views.columns import EXTRA, Column, draw_table, lay_out
from mltop.views.lines import plain, text_of, width_of


def column(title, width, priority, **options):
    return Column(title, "", lambda row, _: plain(row), width, priority, **options)


def widths(columns, width, rows=("x",)):
    return {each.title: size for each, size in lay_out(columns, rows, width).columns}


def test_the_least_important_columns_go_first_and_the_rest_keep_their_order():
    columns = [column("C", 5, 2), column("A", 5, 0), column("B", 5, 1)]
    assert [list(widths(columns, width)) for width in (5, 11, 17)] == [["A"], ["A", "B"], ["C", "A", "B"]]


def test_a_column_that_no_row_needs_is_left_out():
    columns = [column("A", 3, 0), column("B", 3, 1, relevant=lambda row: row == "b")]
    assert list(widths(columns, 50, ["a"])) == ["A"]
    assert list(widths(columns, 50, ["a", "b"])) == ["A", "B"]


def test_a_column_widens_to_its_text_up_to_a_limit():
    assert [widths([column("A", 3, 0, fit_to=8)], 50, ["x" * count])["A"] for count in (1, 5, 20)] == [3, 5, 8]


def test_extras_wait_until_the_others_have_their_ideal_width():
    columns = [column("A", 4, 0, ideal=12, grow_to=100), column("B", 5, EXTRA)]
    assert [widths(columns, width) for width in (17, 18, 25)] == [{"A": 17}, {"A": 12, "B": 5}, {"A": 19, "B": 5}]


@pytest.mark.parametrize("width", [9, 20, 44, 45, 300])
def test_all_lines_are_equally_wide_and_within_the_room(width):
    columns = [column("A", 4, 0), column("B", 4, 1, grow_to=1000, right=False), column("C", 6, 2, fit_to=30)]
    assert {width_of(line) for line in draw_table(columns, ["x", "語" * 9], width)} == {width}


def test_a_position_in_the_heading_belongs_to_the_column_drawn_there():
    layout = lay_out([column("A", 4, 0), column("B", 4, 1)], ["x"], 40)
    heading = text_of(layout.heading())
    assert [layout.column_at(heading.index(title)).title for title in "AB"] == ["A", "B"]
    assert layout.column_at(30) is None
