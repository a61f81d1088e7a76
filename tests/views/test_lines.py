from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from mltop.views.lines import dim, fit, head, join, join_fitting, plain, spread, tail, text_of, wrap

TEXT = st.text("ab [/]\x1b\n\té\u0301語😀❤\ufe0f\u200d\udcff", max_size=12)
LINES = st.lists(st.tuples(TEXT, st.sampled_from(["", "dim"])), max_size=4)


def cells(line):
    return sum(cell_len(text) for text, _ in line)


@given(LINES, st.integers(0, 30), st.booleans())
def test_a_fitted_line_is_printable_and_exactly_as_wide_as_asked(line, width, right):
    fitted = fit(line, width, right=right)
    assert cells(fitted) == width
    assert text_of(fitted).isprintable()


@given(LINES, st.integers(0, 20))
def test_head_and_tail_divide_the_cells_even_through_a_wide_character(line, at):
    fitted = fit(line, 20)
    assert (cells(head(fitted, at)), cells(tail(fitted, at))) == (at, 20 - at)


def test_a_tail_keeps_whole_characters():
    assert [text_of(tail(plain("a語❤\ufe0fb"), at)) for at in range(6)] == ["a語❤️b", "語❤️b", " ❤️b", "❤️b", " b", "b"]


@given(TEXT, st.integers(2, 9))
def test_wrapped_lines_fit(text, width):
    assert all(cells(line) <= width and text_of(line).isprintable() for line in wrap(text, width))


def test_a_long_word_is_not_broken_between_a_letter_and_its_accent():
    assert list(map(text_of, wrap("😀e\u0301", 2))) == ["😀", "e\u0301"]


def test_a_cut_is_marked_and_keeps_the_roles():
    assert fit(plain("ab") + dim("cdef"), 4) == [("ab", ""), ("c", "dim"), ("…", "dim")]
    assert text_of(fit(plain("ab"), 4, right=True)) == "  ab"


def test_joining_skips_empty_parts_and_stops_at_the_first_that_does_not_fit():
    assert text_of(join([plain("a"), [], plain("b")])) == "a  b"
    assert text_of(join_fitting(map(plain, ["one", "two", "much longer", "x"]), 12)) == "one  two"


def test_the_left_of_a_spread_line_gives_way():
    assert text_of(spread(plain("a long title"), plain("12:00"), 12)) == "a lon… 12:00"
