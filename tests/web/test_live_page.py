from urllib.parse import quote

from mltop.outputs.html.live import render_live
from mltop.recording.account.account import Account
from tests.golden.harness import page_text
from tests.recordings import played
from tests.running import eventually
from tests.web import hostile
from tests.web.serving import TOKEN, serving


def catch_up(browser, site, snapshots):
    for snapshot in snapshots:
        site.add((snapshot,))
    eventually(lambda: browser.one("main").get_attribute("data-time") == snapshots[-1].time.isoformat())


def test_it_updates_and_keeps_its_place(browser):
    with serving(played()[:10]) as (url, site):
        browser.visit(url)
        assert len(browser.all("#now-gpus tbody tr")) == 8
        assert "48214" in map(str.strip, browser.texts("#now-processes td"))
        assert browser.texts("#now .sentence") == [played()[9].findings[0].summary]
        browser.one("#now .finding summary").click()
        forward = browser.one(".job[open] .frames .phase.p-forward")
        forward.click()
        place = "return arguments[0].getBoundingClientRect().top"
        before, width = browser.execute_script(place, forward), forward.rect["width"]

        catch_up(browser, site, played()[10:])
        assert "20 snapshots" in browser.texts(".tiles span")
        assert browser.execute_script("return scrollY") > 0
        assert abs(browser.execute_script(place, forward) - before) < 2
        assert forward.rect["width"] == width
        assert browser.all("#now .finding[open]")
        assert browser.one("#status").text == "● Live"
        assert (browser.complaints(), browser.requests()) == ([], {url})

        browser.execute_script("const now = Date.now; Date.now = () => now() + 60000")
        eventually(lambda: "no new snapshot" in browser.one("#status").text)
    since = f"{played()[-1].time.astimezone():%F %T %Z}"
    eventually(lambda: browser.one(".stale #status").text == f"Stale since {since}: mltop does not answer")


def test_it_works_with_a_token_and_hostile_text_stays_text(browser):
    first, second = hostile.with_text()
    with serving([first], TOKEN) as (url, site):
        browser.visit(url.replace("//", f"//anyone:{quote(TOKEN)}@"))
        catch_up(browser, site, [second])
        assert "</script><img" in browser.texts("#now-processes td.code")[0]
        assert browser.all("img, #evil") == []
        assert browser.complaints() == []
        assert {each.rpartition("/")[0].rpartition("@")[2].removeprefix("http://") for each in browser.requests()} == {
            url.split("/")[2]
        }


def test_it_waits_for_the_first_snapshot():
    assert "Waiting for the first snapshot." in render_live(None, 1)


def test_it_lists_each_group_of_a_job_once():
    text = page_text(render_live(Account(played(count=1)), 1))
    assert "Collectives of ranks 0-7, 8 data x 2 tensor" in text and text.count("mesh_tp") == 1
    assert "0-1 | 2-3 | 4-5 | 6-7" in text and "train.py:144" in text
