import json
import re
from datetime import timedelta

import pytest
from msgspec.structs import replace
from selenium.webdriver import ActionChains, Keys

from mltop.model.profile import StackFrame, TimedStack
from mltop.model.text import printable
from mltop.outputs.html.live import render_live
from mltop.outputs.html.report import render_report
from mltop.recording.account.account import Account
from tests.made_rounds import with_finding
from tests.outputs import made
from tests.recordings import played
from tests.web import hostile


def account_of(snapshots):
    first, *rest = snapshots
    account = Account((first,))
    for snapshot in rest:
        account.add((snapshot,))
    return account


def at(second, **fields):
    return made.snapshot(time=made.NOW + timedelta(seconds=second), **fields)


@pytest.fixture
def show(browser, tmp_path):
    def show(snapshots, losses=(), **window):
        path = tmp_path / "report.html"
        path.write_text(render_report(account_of(snapshots), losses), encoding="utf-8")
        browser.visit(path.as_uri(), **window)
        return browser

    yield show
    assert browser.complaints() == []
    assert browser.requests() == {(tmp_path / "report.html").as_uri()}


def test_it_tells_the_whole_run(show):
    page, run = show(played(), ["Segment 2 is cut off."]), account_of(played()).result()
    text = page.one("main").text
    for expected in ("SIMULATED", "Segment 2 is cut off.", run.findings[0].summary, "GPU-hours", "Energy"):
        assert expected in text
    assert run.jobs[0].ops[0].name in page.texts(".job[open] [data-key=Ops] td")
    budget = page.one(".job[open] .budget")
    productive = budget.find_element("css selector", ".p-productive").rect["width"] / budget.rect["width"]
    assert 100 * productive == pytest.approx(run.jobs[0].budget["productive"], abs=0.5)
    assert len(page.all(".job[open] [data-key=Ranks] .bar")) == 8
    assert page.texts(".job[open] [data-key=Ranks] td:has(.flag)") == ["▲ 3"]
    assert page.one("rect.p-data").value_of_css_property("fill") == "rgb(255, 135, 0)"  # the terminal's 208
    assert len(page.all("#graphs .mark")) == len(page.all("#graphs figure")) == 10


def test_a_hangs_calls_stand_side_by_side(show):
    page = show(played("mismatch", 1))
    assert page.texts(".calls th") == ["Rank 3", "7 ranks: 0-2,4-7"]
    odd, others = page.texts(".calls .differs + tr td")
    assert "train.py:99" in odd and "all_gather" in odd and "pending" in others and "all_reduce" in others


def test_the_flame_graph_zooms_and_finds(show):
    page = show(played())
    whole, phases = page.one(".job[open] .frames").rect["width"], account_of(played()).result().jobs[0].phases
    forward = page.one(".job[open] .frames .phase.p-forward")
    loaders = page.all(".job[open] .frames .phase")[-1]
    assert loaders.text == "loader workers"
    assert 100 * forward.rect["width"] / (whole - loaders.rect["width"]) == pytest.approx(phases["forward"], abs=0.5)
    forward.click()
    assert forward.rect["width"] == pytest.approx(whole, abs=1)
    assert not page.all(".job[open] .frames .p-backward")
    forward.send_keys(Keys.ESCAPE)
    assert forward.rect["width"] < whole / 2
    page.one(".job[open] .flame input").send_keys("Tensor.backward")
    found = float(page.one(".job[open] .flame output").text.partition("%")[0])
    assert found == pytest.approx(phases["backward"], abs=0.5)


def test_the_flame_graph_keeps_the_focus_when_its_button_goes(show):
    def span(name, seconds, *outer):
        return TimedStack(thread="t", start_s=-1, duration_s=seconds, frames=outer, phase="data", op=name)

    rank, frames = made.rank(0), (StackFrame(name="small", file="a.py", line=1, library=True),)
    timeline = span("big", 0.95), span("usual", 0.0495, 0), span("tiny", 0.0005, 0)
    profile = replace(rank.profile, thread="t", frames=frames, timeline=timeline)
    page = show([at(0, processes=(replace(rank, profile=profile),))])

    def click(text):
        page.find_element("xpath", f"//button[text()='{text}']").click()

    whole = page.texts(".frames button")
    click("small"), click("tiny")
    ActionChains(page).send_keys(Keys.ESCAPE).perform()
    assert page.texts(":focus") == ["small"]
    click("small"), click("Reset zoom")
    assert page.texts(":focus") == ["all"]
    assert page.texts(".frames button") == whole  # which is the order of Tab


def test_findings_have_named_rows_below_a_graph(show):
    kinds = ("straggler", "stalled", "link_down", "gpu_fault")
    snapshots = [at(second, gpus=(made.gpu(0, util_pct=50),)) for second in range(8)]
    for number, kind in enumerate(kinds):
        severity = "critical" if kind == "gpu_fault" else "warning"
        snapshots[4:] = (with_finding(each, kind, severity, since=number) for each in snapshots[4:])
    page = show(snapshots)
    names = page.texts(".mark text")
    assert (names[0], names[2:], len(page.all(".mark rect"))) == ("▲ gpu_fault", ["▲ other findings"], 4)
    assert page.one(".mark").rect["y"] >= page.one(".ticks").rect["y"] + page.one(".ticks").rect["height"]
    assert "1 critical, 3 warnings" in page.texts(".tiles span")


def test_gaps_stay_gaps_and_the_scale_is_fixed(show):
    gpus = {second: (made.gpu(0, util_pct=None if second == 5 else 50),) for second in (*range(10), *range(60, 70))}
    page = show([at(second, gpus=each) for second, each in gpus.items()])
    assert page.texts("figcaption") == ["GPU utilization"]
    pieces = page.one(".line").get_attribute("d").split("M")[1:]
    assert [float(each.split()[0]) for each in pieces] == [0, 86, 857]
    assert {y for each in pieces for y in each.partition("H")[0].split()[1::2]} == {"50"}
    ActionChains(page, duration=0).move_to_element_with_offset(plot := page.one(".plot"), -130, 0).perform()
    assert page.texts("#tip b") == ["", "50%"]
    ActionChains(page, duration=0).move_to_element(plot).perform()
    assert not page.one("#tip").is_displayed()


def test_the_graph_of_the_loss_reaches_below_zero_and_marks_a_nan():
    losses = [{"loss": 1.0}, {"loss": -1.0}, {}, {"loss_finite": False}]
    account = account_of([at(second, processes=(made.training(0, **each),)) for second, each in enumerate(losses)])
    graph = render_report(account).partition("<figcaption>Loss")[2].partition("</figure>")[0]
    assert re.findall("<span>([^<]*)", graph) == ["1.20", "0", "-1.20"]
    band, line = re.findall(r'<path d="([^"]*)"', graph)
    assert (band, line) == ("M750.0 100V0H1000.0V100H750.0Z", "M0 8.3 125 8.3 375 91.7H500")
    assert "loss </span>" in (now := render_live(account, 1).partition('id="now-progress"')[2]) and "NaN/inf" in now


def test_a_gap_inside_a_bucket_is_not_bridged():
    seconds = (*range(1001), *range(3000, 4000))
    report = render_report(account_of([at(second, gpus=(made.gpu(0, util_pct=50),)) for second in seconds]))
    (path,) = re.findall(r'<path d="([^"]*)"', report)
    assert not [x for x in map(float, re.split("[ MH]", path)[1:]) if 255 < x < 745]


@pytest.mark.parametrize("window_s", [1.05, 1.7, 4])
def test_phases_are_drawn_when_they_happened_and_only_unsampled_time_is_blank(window_s):
    """Samples arrive when their window ends. The job loads until 20 s, and nobody samples it from 30 s to 40 s."""
    starts = [each * window_s for each in range(60) if not 30 <= (each + 0.5) * window_s < 40]

    def arriving(second):
        timeline = tuple(
            TimedStack(thread="t", start_s=left - second, duration_s=right - left, frames=(), phase=phase, op="op")
            for start in starts
            if second - 1 < (end := start + window_s) <= second
            for left, right, phase in ((start, min(end, 20), "data"), (max(start, 20), end, "forward"))
            if left < right
        )
        rank = made.rank(0, profile_state="ok")
        return at(second, processes=(replace(rank, profile=replace(rank.profile, thread="t", timeline=timeline)),))

    report = render_report(account_of(map(arriving, range(1, 61))))
    series = json.loads(re.search(r'data-series="([^"]*)"', report)[1].replace("&quot;", '"'))
    data, forward = (values.split("|") for *_, values in series)
    assert data[:28] == ["100%"] * 20 + ["0%"] * 8
    assert set(forward[33:39]) == {"–"}
    assert set(forward[41:56]) == {"100%"}


def test_unknown_is_a_dash(show):
    page = show([at(0, gpus=(made.gpu(0),), processes=(made.process(7),))])
    assert page.texts("[data-key=Process] td") == ["7", "–"]
    assert page.texts(".tiles b")[2:] == ["–", "–", "<0.001", "–"]
    assert "SIMULATED" not in page.page_source


def test_hostile_text_stays_text(show):
    page = show(hostile.with_text(), [hostile.TEXT])
    assert page.all("img, #evil") == []
    assert len(page.all("script")) == 1
    assert page.texts("#losses li") == [printable(hostile.TEXT)]
    for selector in ("h1", ".sentence", ".job code", "[data-key=Ops] td.code", ".frames .own"):
        assert "</script><img" in page.texts(selector)[0]
    assert not set(page.page_source) & set("\x1b\x00\u202e")


def test_the_policy_would_stop_what_got_through(show):
    page = show(played()[:1])
    page.execute_script(
        "document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = true'}))"
    )
    assert page.execute_script("return window.ran") is None
    assert "Content Security Policy" in page.complaints()[0]


@pytest.mark.parametrize("number", [1.7e308, -1.7e308, 9e17, 5e-324, 0.0, -1.0])
def test_odd_numbers_do_not_reach_the_page(number):
    account = account_of(hostile.with_number(number))
    for page in (render_report(account), render_live(account, 1)):
        assert not re.search(r"\b(nan|inf)\b|\d{25}", page.partition("</style>")[2].partition("<script>")[0], re.I)


@pytest.mark.parametrize("seconds", [[0], [0, 0, 0], [50, 51, 10, 11], [0, 10**10]])
def test_odd_times_are_drawn(seconds):
    snapshots = [at(second, interval_s=0, gpus=(made.gpu(0, util_pct=5),)) for second in seconds]
    assert "GPU utilization" in render_report(account_of(snapshots))


@pytest.mark.parametrize(("scheme", "light"), [("light", True), ("dark", False)])
def test_it_fits_a_narrow_window_in_both_schemes(show, scheme, light):
    page = show(played(), width=360, scheme=scheme)
    assert page.execute_script("const e = document.documentElement; return e.scrollWidth - e.clientWidth") == 0
    red = int(re.findall(r"\d+", page.one("body").value_of_css_property("background-color"))[0])
    assert (red > 128) == light


@pytest.mark.slow
def test_its_size_does_not_follow_the_run():
    def busy(second):
        frames = tuple(StackFrame(name=f"f{second}_{n}", file="a.py", line=n, library=False) for n in range(5))
        span = TimedStack(thread="t", start_s=-1, duration_s=1, frames=tuple(range(5)), phase="data", op=f"op{second}")
        rank = made.rank(0, profile_state="ok")
        process = replace(rank, profile=replace(rank.profile, thread="t", frames=frames, timeline=(span,)))
        return at(second, gpus=(made.gpu(0, util_pct=second % 100),), processes=(process,))

    short, long = (render_report(account_of(map(busy, range(count)))) for count in (400, 3200))
    assert len(long) < 1.2 * len(short)
    frames = re.search(r'data-frames="([^"]*)"', long)[1]
    assert len(json.loads(frames.replace("&quot;", '"'))) == 1500
