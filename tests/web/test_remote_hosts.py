import json
import subprocess
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mltop.outputs.export.metrics import render_metrics
from mltop.outputs.html.report import render_report
from tests import needs
from tests.made_rounds import DOWN, HOSTS, account, down, during, late, node, rounds, with_finding
from tests.outputs import made
from tests.running import eventually
from tests.web import hostile
from tests.web.serving import fetch, serving


def samples(text):
    return [sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples]


@pytest.mark.slow
def test_metrics_label_every_host_and_have_no_old_figures():
    def lost(snapshot, _):
        return with_finding(late(snapshot), "rank_lost", "critical", hosts=("n3",), ranks=(2,))

    hosts = ("x" * 100 + "1", "x" * 100 + "2", "n3")
    text = render_metrics(rounds(1, hosts, n3=lost)[0])
    found = samples(text)
    assert {each.name for each in found if "host" not in each.labels} == {"mltop_build_info", "mltop_simulated"}
    assert [(each.labels["host"], each.value) for each in found if each.name == "mltop_host_up"] == [
        *zip(hosts, (1, 1, 0), strict=True)
    ]
    silent = [each for each in found if each.labels.get("host") == "n3"]
    assert not [each for each in silent if each.name.startswith(("mltop_gpu", "mltop_process", "mltop_host_cpu"))]
    assert {each.labels["source"] for each in silent if "source" in each.labels} == {"transport"}
    assert [(each.labels["kind"], each.value) for each in silent if each.name == "mltop_findings"] == [("rank_lost", 1)]
    done = subprocess.run([needs.program("promtool"), "check", "metrics"], input=text, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_remote_hosts_are_an_array_even_of_one_and_a_query_chooses_among_them():
    with serving([]) as (url, site):
        site.add(rounds(1, ("me@a+b", "n2"))[0])
        assert [each["host"]["name"] for each in json.loads(fetch(f"{url}snapshot.json").body)] == ["me@a+b", "n2"]
        for name in ("me@a+b", quote("me@a+b")):
            assert json.loads(fetch(f"{url}snapshot.json?host={name}").body)["host"]["name"] == "me@a+b"
        assert {each.labels.get("host") for each in samples(fetch(f"{url}metrics?host=n2").body)} == {None, "n2"}
        assert [fetch(f"{url}{path}?host=n9").status for path in ("", "metrics", "snapshot.json")] == [404] * 3
    for snapshots, shape in ((rounds(1, ("n1",))[0], list), ((made.snapshot(),), dict)):
        with serving([]) as (url, site):
            site.add(snapshots)
            assert isinstance(json.loads(fetch(f"{url}snapshot.json").body), shape)


def test_the_page_has_a_row_for_each_host_which_opens_and_keeps_updating(browser):
    def server(_, second):
        return with_finding(node(hostile.TEXT, second, 0, role="ps"))

    first, second = rounds(2, ("n1", hostile.TEXT, "n3"), n3=during([0], late), **{hostile.TEXT: server})
    with serving([]) as (url, site):
        site.add(first)
        browser.visit(url)
        assert browser.texts("#now-hosts td:nth-child(2)") == ["straggler", "ok", "connecting"]
        assert browser.texts("#now-hosts td:nth-child(3)") == ["ps 0", "0", "–"]
        assert set(browser.texts("#now-hosts tr:nth-child(3) td")[:-1]) == {"n3", "connecting", "–"}
        assert browser.texts("#now .sentence")[0].endswith(": It is straggler.")
        assert browser.all("img, #evil") == []
        browser.all("#now-hosts a")[2].click()
        assert (browser.texts("h1 span")[1], browser.all("#now-gpus")) == ("n3", [])
        site.add(second)
        eventually(lambda: browser.all("#now-gpus"))
        browser.one("header a").click()
        browser.all("#now-hosts a")[0].click()
        assert browser.texts("#now .sentence") == ["It is straggler."]
        assert (browser.all("img, #evil"), browser.complaints()) == ([], [])


def test_the_report_flags_the_rank_on_its_host_and_says_who_was_not_reached(browser, tmp_path):
    changes = {"n2": lambda each, _: with_finding(each, pids=(100,)), "n3": during(range(4, 10), down)}
    (tmp_path / "r.html").write_text(render_report(account(rounds(10, **changes))), encoding="utf-8")
    browser.visit((tmp_path / "r.html").as_uri())
    assert browser.texts("#absences li") == [f"n3 was not reached for 6s. {DOWN}"]
    assert browser.texts("[data-key=Ranks] tr:has(.flag) td:nth-child(2)") == ["n2"]
    assert browser.texts("#hosts td:nth-child(3)") == ["10s", "10s", "4s"]
    assert tuple(browser.texts("#graphs figure:first-child .swatch")) == HOSTS


def test_a_report_of_many_hosts_graphs_their_spread_and_keeps_the_odd_rows():
    hosts = [f"n{number}" for number in range(300)]
    whole = account(rounds(2, hosts, n7=lambda _, second: node("n7", second, 7, util=10), n299=during([1], down)))
    means = whole.buckets.total()
    assert [means.mean((each, "gpus.util_pct")) for each in ("lowest", "highest")] == [10, 100]
    report = render_report(whole)
    assert (">lowest<" in report, "<b>n299</b>" in report, "<b>n298</b>" in report) == (True, True, False)
