from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from mltop.views.bars import meter, sparkline
from mltop.views.capture.names import op_within, without_middle
from mltop.views.columns import EXTRA, Column, draw_table, lay_out
from mltop.views.lines import fit, plain, spread, text_of, width_of, wrap
from tests.properties.generators import costly, foreign_text, pieces

lines = st.lists(st.tuples(foreign_text, st.sampled_from(["", "dim"])), max_size=3)
widths = st.integers(0, 40)
columns = st.builds(
    Column,
    title=st.sampled_from(["PID", "COMMAND", "漢"]),
    help=st.just(""),
    cell=st.just(lambda row, _: plain(row)),
    width=st.integers(1, 12),
    priority=st.sampled_from([0, 1, EXTRA]),
    right=st.booleans(),
    fit_to=st.sampled_from([0, 20]),
    ideal=st.sampled_from([0, 15]),
    grow_to=st.sampled_from([0, 30, 1000]),
)


def cells(line):
    """As the screen counts them: piece by piece."""
    assert text_of(line).isprintable()
    return sum(cell_len(text) for text, _ in line)


@given(lines, lines, widths)
def test_fitted_and_spread_lines_are_exactly_as_wide_as_asked(left, right, width):
    fitted = fit(left, width)
    assert cells(fitted) == cells(spread(left, right, width)) == width
    assert text_of(fit(fitted, width)) == text_of(fitted)


@given(pieces("a", "word", "漢", "😀", "e\u0301", "-", " ", "\n", most=30), st.integers(2, 20))
def test_wrapping_loses_nothing_but_blanks(text, width):
    wrapped = wrap(text, width)
    assert "".join("".join(map(text_of, wrapped)).split()) == "".join(text.split())
    assert all(cells(line) <= width for line in wrapped)


@given(foreign_text, widths)
def test_a_shortened_name_fits(name, width):
    assert cells(without_middle(name, width)) == min(width_of(plain(name)), width)
    assert width_of(op_within(f"aten::{name}", width)) <= width


@costly
@given(st.lists(columns, min_size=1, max_size=8), st.lists(foreign_text, max_size=3), st.integers(12, 200))
def test_a_table_fits_is_aligned_and_keeps_its_first_priority(table, rows, width):
    (drawn,) = {cells(line) for line in draw_table(table, rows, width)}
    shown = lay_out(table, rows, width).columns
    assert drawn <= width
    assert drawn == width or all(size >= column.grow_to for column, size in shown)
    assert min(column.priority for column, _ in shown) == min(column.priority for column in table)
    assert all(size >= column.width for column, size in shown)


@given(st.lists(st.none() | st.floats(-1e20, 1e20), max_size=6), st.floats(1e-9, 1e20), widths)
def test_graphs_keep_their_width_and_order_and_leave_unknowns_blank(values, limit, width):
    blocks = text_of(sparkline(values, limit, ""))
    assert [block == " " for block in blocks] == [value is None for value in values]
    known = [block for _, block in sorted(pair for pair in zip(values, blocks, strict=True) if pair[0] is not None)]
    assert known == sorted(known)
    assert [cells(meter(value, limit, width, "")) for value in values] == [0 if v is None else width for v in values]
