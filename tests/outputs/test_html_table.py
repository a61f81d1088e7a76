"""Tables of `mltop.views` as HTML. How they look in a browser is tested in tests/web."""

import re

from mltop.outputs.html.live import render_live
from mltop.outputs.html.markup import markup
from mltop.outputs.html.parts import DASH
from mltop.outputs.html.table import CELL_WIDTH, Table, keep_notable, styled
from mltop.outputs.text.once import draw_once
from mltop.views.bars import labelled_phase_bar, meter
from mltop.views.capture.names import without_middle
from mltop.views.columns import Column, draw_table, number_column, text_column
from mltop.views.gpu_table import gpu_columns
from mltop.views.lines import plain, text_of
from tests import made_rounds
from tests.recordings import played


def titles(html):
    return re.findall(r"<th\b[^>]*>([^<]*)", html)


def test_text_and_roles_never_become_markup():
    html = markup(styled([("<i>", "dim"), ("&", 'phase."><i>'), ("x", "<i>")]))
    assert "<i>" not in html and "&lt;i&gt;" in html and "&amp;" in html


def test_bars_and_meters_keep_their_shares():
    bar = markup(styled(labelled_phase_bar({"data": 25, "forward": 75}, CELL_WIDTH)))
    assert re.findall(r"<title>(.*?)</title>", bar) == ["data 25%", "forward 75%"]
    assert 'width="12.50%"' in markup(styled(meter(1, 8, CELL_WIDTH, "memory")))


def test_an_unknown_value_is_a_dash_and_a_column_of_them_is_left_out():
    columns = [
        number_column("SOME", "", lambda row: row, str, 4, 0),
        number_column("NONE", "", lambda _: None, str, 4, 0, always=True),
        text_column("NAME", "", str, 4, 0),
    ]
    html = Table(columns, [7, None]).draw()
    assert (titles(html), html.count(DASH)) == (["SOME", "NAME"], 1)


def test_a_column_of_lower_priority_needs_a_wider_page():
    columns = [Column(name, "", lambda row, _: plain(row), 20, int(name)) for name in "0312"]
    html = Table(columns, ["x" * 24]).draw()
    needs = {name: int(need) for need, name in re.findall(r'<th class="[^"]*w(\d+)">(\d)', html)}
    assert sorted(needs, key=needs.get) == ["1", "2", "3"]


def test_a_page_only_column_is_not_in_the_terminal():
    columns = [text_column("BOTH", "", str, 4, 0), text_column("PAGE", "", str, 4, 0, page_only=True)]
    assert text_of(draw_table(columns, ["x"], 80)[0]).split() == ["BOTH"]
    assert titles(Table(columns, ["x"]).draw()) == ["BOTH", "PAGE"]


def test_the_page_has_the_terminals_gpu_columns_with_their_help():
    snapshot = played(count=1)[0]
    heading = next(text for text in map(text_of, draw_once(snapshot, 300, attached=False)) if "MEM GiB" in text)
    table = re.search(r'id="now-gpus".*?</thead>', render_live(made_rounds.account([(snapshot,)]), 1))[0]
    assert " ".join(titles(table)).split() == heading.split()
    assert next(each.help for each in gpu_columns(snapshot.gpus) if each.title == "TENSOR") in table


def test_a_long_text_is_shortened_by_its_cell_and_is_whole_in_the_tooltip():
    path = f"/{'long/' * 20}run-1.json"
    columns = [Column("TRACE", "", without_middle, 5, 0), text_column("REST", "", lambda _: "x", 4, 0)]
    assert re.search(rf'title="{path}">/long/.*…</span>[^<]*run-1.json</td>', Table(columns, [path]).draw())


def test_notable_rows_are_the_last_to_be_left_out():
    assert keep_notable(range(9), lambda row: row == 7, 3) == [0, 1, 7]
