"""How findings show, and where they lead. These are made to order, on the demo's node."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from mltop.model.finding import Evidence, Finding, Unchecked
from mltop.model.snapshot import Source
from tests.tui.scripted import OTHER_JOB, RANKS, SLOW_RANK, START, demo, using


def finding(kind, severity="warning", **fields):
    made = {"summary": f"Summary of {kind}.", "advice": f"Advice on {kind}.", "since": START - timedelta(seconds=75)}
    return Finding(id=kind, kind=kind, severity=severity, host="demo-node", **made | fields)


def node(*findings, **changes):
    return [replace(demo()[-1], **{"findings": findings, "unchecked": (), **changes})]


STRAGGLER = finding("straggler", pids=(SLOW_RANK,), ranks=(3,), evidence=(Evidence("in data loading", 55, "pct"),))
CUT = finding("link_down", "critical", links=("mlx5_4:1",))


@pytest.mark.parametrize("size", [(40, 10), (80, 24), (160, 45)])
async def test_the_top_finding_is_on_every_screen_once(size):
    async with using(*size, node(STRAGGLER)) as user:
        for keys in ["", "1", "2", "3", "4", "2 escape N", "escape enter", "5", "h", "F", "F h escape escape 3 enter"]:
            await user.press(*keys.split())
            assert user.text.count("Summary of straggler.") == 1, user.text
        assert "› GPU" in user.lines[0]


async def test_a_process_shows_its_own_jobs_finding_and_counts_the_rest():
    async with using(snapshots=node(CUT, STRAGGLER, finding("host_bound", pids=(OTHER_JOB,)))) as user:
        assert "link_down" in user.lines[1] and "+2 F" in user.lines[1]
        await user.press("end", "up", "enter")
        assert "host_bound" in user.lines[1] and "+2 F" in user.lines[1]
        await user.press("F")
        assert "host_bound" in user.selected and "Advice on host_bound." in user.text
        await user.press("escape")
        assert f"› {OTHER_JOB}" in user.lines[0]


async def test_a_finding_that_ends_stays_with_its_times_and_keeps_the_selection():
    async with using(snapshots=node(CUT, STRAGGLER)) as user:
        await user.press("1")
        assert "link_down  since 14:00:56, for 1m15s" in user.selected and "Advice on straggler" not in user.text
        await user.next_second(findings=(STRAGGLER,))
        await user.next_second()
        assert "link_down  ended 14:02:12 after 1m16s" in user.selected
        assert user.place("straggler")[1] < user.place("link_down")[1]
        await user.press("up")
        assert "55%  in data loading" in user.text


@pytest.mark.parametrize(
    ("made", "heading", "selected"),
    [
        (replace(STRAGGLER, site="/home/ada/llm/train.py:150"), f"› {SLOW_RANK}", "train.py:150"),
        (replace(STRAGGLER, site="/home/ada/llm/dataset.py:43"), f"› {SLOW_RANK} › worker", "dataset.py:43"),
        (finding("gpu_throttled", pids=(RANKS[6],), gpus=(6,)), "› GPU 6", str(RANKS[6])),
        (finding("idle_allocation", "info", gpus=(1,)), "› GPU 1", str(RANKS[1])),
        (replace(CUT, pids=(RANKS[4],)), "› Network", "mlx5_4:1"),
    ],
)
async def test_enter_leads_to_the_evidence(made, heading, selected):
    async with using(snapshots=node(made)) as user:
        await user.press("F", "enter")
        assert heading in user.lines[0] and selected in user.selected


async def test_a_lost_rank_is_shown_as_it_was_last_seen_and_an_unknown_one_is_not():
    async with using(snapshots=node()) as user:
        left = tuple(each for each in user.latest.processes if each.pid != RANKS[5])
        lost = finding("rank_lost", "critical", ranks=(5,))
        jobs = (replace(user.latest.jobs[0], missing_ranks=(5,)),)
        await user.next_second(processes=left, jobs=jobs, findings=(lost, finding("stalled", pids=(1,))))
        await user.press("1", "enter")
        assert f"› {RANKS[5]}" in user.lines[0] and "EXITED" in user.lines[0]
        await user.press("escape", "down", "enter")
        assert "no longer listed" in user.lines[-1]


async def test_the_arrows_reach_every_line_in_a_small_terminal_and_a_gap_is_said_once():
    denied = Source(name="stacks", state="denied", detail="Use sudo.")
    failed = Source(name="tcp", state="failed", detail="It broke.")
    gaps = {"unchecked": (Unchecked("stalled", "No stacks. Use sudo."),), "sources": (denied, failed)}
    async with using(40, 10, node(STRAGGLER, CUT, **gaps)) as user:
        await user.press("F")
        seen = user.text
        for _ in range(16):
            await user.press("down")
            seen += user.text
    assert all(text in seen for text in ("Advice on straggler", "Advice on link_down", "stalled: No", "tcp: It broke"))
    assert "stacks: Use" not in seen


async def test_a_click_selects_a_finding_where_the_overview_has_room():
    async with using(160, 45, node(CUT, STRAGGLER)) as user:
        assert "Advice on link_down." in user.text
        await user.click("Summary of straggler.")
        assert "Advice on straggler." in user.text
        await user.click("Summary of straggler.")
        assert f"› {SLOW_RANK}" in user.lines[0]


async def test_the_overview_only_counts_the_findings_that_have_ended():
    async with using(160, 45, node(STRAGGLER)) as user:
        await user.next_second(findings=())
        assert "No problem found so far. 1 earlier finding" in user.lines[1] and "straggler" not in user.text
        await user.see("Summary of straggler.", "F")


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_the_overview_has_the_finding_then_the_job_then_the_gpus(size):
    async with using(*size, node(STRAGGLER)) as user:
        rows = [user.place(text)[1] for text in ("Summary of straggler.", "ends in", "TENSOR")]
        assert rows == sorted(rows)


async def test_a_healthy_node_and_a_mere_remark_look_calm():
    async with using(snapshots=node(unchecked=(Unchecked("stalled", "No stacks."),))) as user:
        assert "· Cannot tell if all is well. No stacks." in user.lines[1]
        await user.next_second(unchecked=(Unchecked("rank_lost", "It has ranks elsewhere."),))
        assert "· No problem found so far. 1 skipped check" in user.lines[1]
        await user.next_second(findings=(finding("idle_allocation", "info"),))
        for keys in ((), ("1",)):
            await user.press(*keys)
            roles = {role for line in user.app.screen.paint(80, 24).lines for _, role in line}
            assert "idle_allocation" in user.text and not roles & {"warning", "fault"}
