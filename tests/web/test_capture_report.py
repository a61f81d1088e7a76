"""A capture's report in a browser. All GPU figures here are synthetic."""

from itertools import combinations

import pytest
from msgspec.structs import replace

from mltop.analysis.capture.summary import merge_captures
from mltop.model.text import printable
from mltop.outputs.html.capture import capture_report
from tests.capture import synthetic
from tests.outputs import captures
from tests.outputs.captures import of, op, point, roofline
from tests.web import hostile

_BOXES = """return [...document.querySelectorAll(arguments[0])].map(e => e.getBoundingClientRect())
    .filter(box => box.width).map(box => [box.left, box.top, box.right, box.bottom])"""


@pytest.fixture
def show(browser, tmp_path):
    path = tmp_path / "capture.html"

    def show(capture, **window):
        path.write_text(capture_report(capture), encoding="utf-8")
        browser.visit(path.as_uri(), **window)
        assert browser.complaints() == []
        assert browser.requests() == {path.as_uri()}
        return browser

    return show


def boxes(page, selector):
    return page.execute_script(_BOXES, selector)


def middle(box):
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def test_it_tells_the_whole_capture(show):
    capture = captures.four_ranks()
    page = show(capture)
    assert page.texts(".callout.warning") == ["synthetic9 PID 77 (rank 3): It does not answer."]
    assert page.texts("#processes .card > .scrolls td:nth-child(4)") == ["ok", "ok", "ok", "stalled"]
    assert len(page.all("#each > details")) == 3
    assert f"MFU {capture.roofline.mfu_pct:.0f}%" in page.one("#roofline").text
    assert f"Counted: {', '.join(capture.roofline.counted_ops)}." in page.one("#roofline").text
    device, bar = capture.processes[0].devices[0], page.one("#devices td .bar")
    nccl = bar.find_element("css selector", ".p-communication").rect["width"] / bar.rect["width"]
    assert nccl == pytest.approx(device.nccl_s / device.window_s, abs=0.005)
    assert page.texts("#device-ops tbody:first-of-type pre") == [each.name for each in capture.ops[0].kernels]
    assert synthetic.FLASH not in page.one("#kernels").text
    next(each for each in page.all("#kernels .kernel > summary") if "flash_fwd" in each.text).click()
    assert synthetic.FLASH in page.one("#kernels").text


def test_thousands_are_all_there_and_folded(show):
    ops = [op(f"op{n}", [f"kernel{n}.{k}" for k in range(2 if n else 9)]) for n in range(1000)]
    capture = of(*ops, op("instant", seconds=0))
    page = show(capture)
    names = [each.name for each in capture.kernels]
    assert page.texts("#kernels pre") == page.texts("#device-ops pre") == names
    assert page.texts("#host-ops td.wide") == [each.name for each in capture.ops]
    assert page.execute_script("return document.body.offsetHeight") < 4000
    assert len(boxes(page, "#device-ops .card > .scrolls tbody:first-of-type .kernel")) == 3
    page.one("#device-ops .fold summary").click()
    assert len(boxes(page, "#device-ops .card > .scrolls tbody:first-of-type .kernel")) == 9


def test_points_and_the_roof_stand_where_the_scales_say(show):
    page = show(of(op("a"), roofline=roofline(point(flops=10**11, moved_bytes=10**9))))
    across = dict(zip(page.texts(".across"), (middle(each)[0] for each in boxes(page, ".across")), strict=True))
    up = dict(zip(page.texts(".up"), (middle(each)[1] for each in boxes(page, ".up")), strict=True))
    assert middle(*boxes(page, ".roofline circle")) == pytest.approx((across["100"], up["10 TFLOP/s"]), abs=2)
    flat, slope = boxes(page, ".roof line")
    assert flat == pytest.approx([across["1,000"], up["1 PFLOP/s"], across["10,000"], up["1 PFLOP/s"]], abs=3)
    assert slope == pytest.approx([across["100"], up["1 PFLOP/s"], across["1,000"], up["100 TFLOP/s"]], abs=3)


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (740, "light"), (1400, "dark")])
def test_it_fits_the_window_and_no_label_covers_another(show, width, scheme):
    page = show(captures.four_ranks(), width=width, scheme=scheme)
    assert page.execute_script("return document.documentElement.scrollWidth") <= width
    labels = boxes(page, ".label")
    assert len(labels) == 8
    for one, other in combinations(labels, 2):
        assert min(min(one[2], other[2]) - max(one[0], other[0]), min(one[3], other[3]) - max(one[1], other[1])) < 3


def test_what_is_unknown_is_not_zero(show):
    page = show(of(op("a"), roofline=roofline(point(), peak=None)))
    assert "MFU\n–\nthe peak is unknown" in page.one("main").text
    text = show(of(op("a"))).one("main").text
    assert "FLOPs and MFU are unknown" in text and "device" not in text.lower()


def test_names_stay_text(show):
    text, long = hostile.TEXT, hostile.TEXT + "x" * 4000
    hostile_point = replace(point(text, shapes=text, dtype=text), kind=text)
    ops = replace(op(text, [long]), kind=text)
    (process,) = of(ops, roofline=roofline(hostile_point), device=text, host=text, trace=text, detail=text).processes
    page = show(merge_captures([process, replace(process, host="other"), replace(captures.HUNG, state=text)]))
    assert not page.all("#evil, img") and len(page.all("script")) == 1
    assert page.texts("#kernels pre") == [printable(long)]


@pytest.mark.parametrize("name", captures.extremes())
def test_extreme_figures_give_a_page(show, name):
    page = show(captures.extremes()[name])
    assert page.one("h1").text.endswith(("PID 1", "(rank 3)"))
    assert len(page.all(".roofline circle")) == {"huge": 2, "no roof": 1, "low roof": 1}.get(name, 0)
