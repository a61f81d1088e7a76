"""The live page holds all parts of the report, so it stands for both."""

import pytest
from msgspec.structs import replace

from mltop.model.snapshot import Source
from mltop.outputs.html.live import render_live
from tests import made_rounds
from tests.outputs import made
from tests.recordings import played
from tests.running import eventually
from tests.web.test_report import account_of

CUT_OFF = """
for (const each of document.querySelectorAll("details")) each.open = true;
const boxes = [...document.querySelectorAll("html, .scrolls")];
return boxes.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.querySelector("tr").innerText);
"""


@pytest.fixture
def show(browser, tmp_path):
    def show(account, width=360):
        path = tmp_path / "page.html"
        path.write_text(render_live(account, 600), encoding="utf-8")
        browser.visit(path.as_uri(), width=width, touch=True)
        return browser

    return show


def visible(page, selector):
    return [each.text for each in page.all(selector) if each.is_displayed()]


def test_the_first_screen_has_the_finding_and_then_the_job(show):
    page = show(account_of(played()), 390)
    tops = [page.one(each).rect["y"] for each in ("#now .finding", "#now-progress", "#now-processes", "#now-gpus")]
    assert tops == sorted(tops) and tops[1] < 500


def test_a_tap_shows_figures_until_the_next(show):
    page = show(account_of(played()))
    for selector, expected in (
        ("#graphs .plot", r"#7"),
        ("#now-processes .bar", "optimizer"),
        ("#graphs .mark", "holds up the job"),
        ("#now-gpus th[title^=Time]", "Time with any kernel running"),
        (".job[open] .frames .phase.p-forward", "%"),
    ):
        page.tap(page.one(selector))
        eventually(lambda expected=expected: expected in page.one("#tip").text, 5)
    page.tap(page.one("h2"))
    eventually(lambda: not page.one("#tip").is_displayed(), 5)


@pytest.mark.parametrize("width", [360, 920])
def test_no_column_is_cut_off(show, width):
    hot = [replace(each, gpus=(replace(each.gpus[0], throttle=("hw_thermal",)),)) for each in played()[:3]]
    for account in (account_of(hot), made_rounds.account(made_rounds.rounds(2))):
        page = show(account, width)
        assert page.execute_script(CUT_OFF) == []
        assert "YOUR LINE" in visible(page, "[data-key=Ops] th")


def test_a_phone_shows_each_hosts_utilization(show):
    page = show(made_rounds.account(made_rounds.rounds(2)))
    assert visible(page, "#now-hosts th") == ["HOST", "STATE", "RANKS", "UTIL", "TIME GOES TO"]


def test_a_job_without_a_gpu_shows_its_phases_and_nothing_about_gpus(show):
    snapshot = made_rounds.node("node", 0, None, cpu_pct=80)
    process = replace(snapshot.processes[0], job=None, gpus=())
    missing = Source(name="nvml", state="unavailable", detail="If there is a GPU, install its driver.")
    page = show(account_of([made.snapshot(processes=(process,), sources=(missing,))]))
    assert visible(page, "#now-processes th") == ["PID", "CPU", "TIME GOES TO", "COMMAND"]
    assert visible(page, "[data-key=Process] th") == ["PID", "TIME GOES TO", "CPU"]
    for table in ("#now-processes", "[data-key=Process]"):
        assert "forward" in page.one(f"{table} .phases").text
    assert "GPU" not in page.texts("main")[0]
