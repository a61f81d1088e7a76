import json
import os
import random
import re
import signal
import threading
from pathlib import Path

import msgspec
import psutil
import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from mltop.feeds.cluster.summary import summarize
from mltop.feeds.feed import FeedError
from mltop.model.codec import encode
from mltop.model.profile import Op
from mltop.model.snapshot import Remote, Snapshot
from mltop.outputs.text.cluster import draw_cluster_once
from mltop.recording.checks import check_snapshot
from mltop.tui.captures import Captures
from mltop.tui.cluster.screen import ClusterScreen
from mltop.tui.context import Context
from mltop.tui.playback import Arrival, Playback
from mltop.tui.settings import Settings
from mltop.views.cluster.heat_cells import GPU_METRICS, RANK_METRICS
from mltop.views.cluster.summary import summarize_cluster
from mltop.views.lines import text_of
from mltop.views.palette import Palette
from tests.outputs import captures, made
from tests.recordings import record_rounds
from tests.running import MLTOP
from tests.tui.cluster import (
    REFUSED,
    ScriptedCluster,
    cluster,
    later,
    operating,
    troubled,
    with_servers,
    with_transport,
)
from tests.tui.mutations import draw_exactly, mutate
from tests.tui.scripted import SLOW_RANK
from tests.tui.test_replay import replaying
from tests.tui.test_sizes import SIZES, TOO_SMALL

SCREENS = {
    "cluster-80x24": (cluster, ()),
    "cluster-ascii-80x24": (lambda: cluster(128, 77), ()),
    "cluster-troubles-160x50": (troubled, ()),
    "cluster-roles-100x30": (with_servers, ("m", "m")),
}
HOSTILE = ["[/b][red]x", "\x1b]0;x\x07\x1b[2J", "語" * 40, "a\nb", "-", "n" * 300]


def assert_as_recorded(name, text):
    golden = Path(__file__).with_name("golden") / f"{name}.txt"
    if os.environ.get("MLTOP_UPDATE_GOLDEN"):
        golden.write_text(text, encoding="utf-8")
    assert text == golden.read_text(encoding="utf-8")


def changing(snapshots, field, change):
    return tuple(replace(each, **{field: tuple(map(change, getattr(each, field)))}) for each in snapshots)


def once(snapshots, width=110):
    return "".join(f"{text_of(line)}\n" for line in draw_cluster_once(snapshots, width))


@pytest.mark.parametrize("name", SCREENS)
async def test_it_looks_as_recorded(name):
    make, keys = SCREENS[name]
    async with operating(make(), *map(int, name.rpartition("-")[2].split("x")), ascii_only="ascii" in name) as user:
        await user.press(*keys)
        assert_as_recorded(name, user.text)


def test_once_prints_one_table_for_all_hosts():
    assert_as_recorded("cluster-once", once(troubled()))


def test_ranks_that_stand_still_are_grouped_by_where_they_stand():
    def stuck(process):
        if process.rank is None or process.profile is None:
            return process
        name = "read" if process.rank == 20 else "all_reduce"
        op = replace(process.profile.ops[0], name=name, phase="other", site="/a/io.py:7")
        return replace(process, profile=replace(process.profile, current_op=op, unchanged_s=45))

    assert re.search(
        r"rank 20 +in read io.py:7 +for 45s +node3 .*\n +ranks 0-19,21-31 +in all_reduce io.py:7",
        once(changing(cluster(), "processes", stuck)),
    )


def test_sampling_error_does_not_split_like_ranks():
    def swapped(process):
        if process.rank != 5:
            return process
        first, second = process.profile.ops[:2]
        ops = replace(second, pct=41), replace(first, pct=40)
        return replace(process, profile=replace(process.profile, ops=ops))

    assert re.search(r"ranks 0-10,12-31 +in Tensor.item", once(changing(cluster(), "processes", swapped)))


async def test_enter_opens_a_host_and_only_then_asks_for_its_details():
    async with operating(cluster()) as user:
        assert user.feed.looked_at is None
        await user.press("enter", "enter")
        assert f"node2 › {SLOW_RANK}" in user.lines[0] and user.feed.looked_at == "node2"
        assert SLOW_RANK in user.feed.hosts["node2"].focused
        await user.press("e")
        await user.see(f"PID={SLOW_RANK}")
        await user.press("escape", "escape", "escape")
        assert "4 Hosts" in user.text and user.feed.looked_at is None


def test_on_cpus_the_map_counts_sleep_in_backward_as_waiting():
    def rank(number, cpu_pct):
        op = Op(name="Tensor.backward", phase="backward", pct=80, source="rule")
        profile = replace(made.rank(0).profile, phases={"backward": 80, "forward": 20}, ops=(op,))
        return made.process(100 + number, job="j", rank=number, world_size=2, cpu_pct=cpu_pct, profile=profile)

    host = made.snapshot(remote=Remote(round=1, host_count=1), processes=(rank(0, 30), rank(1, 100)))
    assert [cell.values[0] for cell in summarize_cluster((host,)).ranks[0].blocks[0]] == [70, 0]


async def test_a_hosts_overview_starts_on_the_cause_even_where_no_rank_looks_odd():
    first, second = cluster(2)
    (finding,) = second.findings
    second = replace(second, findings=(replace(finding, pids=(SLOW_RANK + 2,)),))
    async with operating((first, second), 160, 60) as user:
        await user.press("enter", "enter")
        assert f"node2 › {SLOW_RANK + 2}" in user.lines[0]


async def test_a_host_that_only_waits_shows_the_cause_and_leads_to_it():
    async with operating(cluster()) as user:
        await user.press("down", "enter")
        assert " node1 " in user.lines[0] and "Rank 11 on node2 holds up" in user.text
        await user.press("F", "enter")
        assert f"node2 › {SLOW_RANK}" in user.lines[0] and user.feed.looked_at == "node2"
        await user.press("escape", "escape")  # from its loader worker
        assert user.feed.looked_at == "node1"


async def test_each_panel_opens_what_its_row_is_about():
    async with operating(cluster()) as user:
        for keys, heading in (
            ("3 enter", "node2 › GPU 3"),
            ("right down enter", "node3 › GPU 4"),
            ("r enter", f"node2 › {SLOW_RANK}"),
            ("2 down enter", f"node2 › {SLOW_RANK}"),
            ("N end enter", "node4 › Network"),
            ("1 enter", f"node2 › {SLOW_RANK}"),
        ):
            await user.press(*keys.split())
            assert heading in user.lines[0], keys
            await user.press("escape")


async def test_hosts_are_filtered_and_sorted_and_a_failed_one_tells_why():
    async with operating(troubled(), 120, 45) as user:

        def order():
            return "".join(line[4] for line in user.panel("4 Hosts")[1:] if line)

        assert order() == "324156"
        await user.press("enter")
        assert REFUSED in user.lines[-1] and user.feed.looked_at is None
        await user.press("full_stop", "I")
        assert order() == "654321"
        await user.press("slash", *"banner", "enter")
        assert order() == "5"
        await user.press("escape")
        await user.click("UTIL    SM")
        assert order()[-3:] == "234"


async def test_keys_answer_while_a_remote_command_waits():
    answer, sent = threading.Event(), []

    def send_signal(process, number):
        sent.append((process[0], number, answer.wait(10)))
        raise FeedError("node2 has not answered.")

    async with operating(cluster()) as user:
        user.feed.hosts["node2"].send_signal = send_signal
        await user.see(f"Send SIGTERM to PID {SLOW_RANK} on node2?", "enter", "enter", "k", "enter")
        await user.see("Asking node2", "y")
        await user.see("4 Hosts", "escape", "escape")
        answer.set()
        await user.see("node2 has not answered.")
        assert sent == [(SLOW_RANK, signal.SIGTERM, True)]


async def test_hosts_far_down_a_long_list_keep_their_whole_names():
    async with operating(cluster(128, 77)) as user:
        await user.press("end")
        assert user.selected.startswith("node128 ")


async def test_a_remote_capture_points_to_a_command_for_its_own_host():
    async with operating(tuple(replace(each, simulated=False) for each in cluster())) as user:
        user.feed.hosts["node2"].capture_ops = lambda process: captures.one_rank()
        await user.see(f"Capture the ops of PID {SLOW_RANK}", "enter", "enter", "c")
        await user.see(f"on node2: mltop capture --pid {SLOW_RANK}", "y")


async def test_a_host_that_drops_out_keeps_its_figures_and_says_why():
    async with operating(cluster()) as user:
        await user.press("enter", "enter")
        await user.deliver("NO ANSWER", with_transport(later(cluster(), 1), "node2", "failed", REFUSED))
        assert REFUSED in user.text and "EXITED" not in user.text and "DataLoader" in user.text
        await user.deliver("00:00:03", later(cluster(), 2))
        assert "NO ANSWER" not in user.text


async def test_the_last_summarize_cluster_a_job_stays_when_it_ends():
    dying = tuple(replace(each, processes=each.processes[:2], findings=()) for each in later(cluster(), 1))
    exited = tuple(replace(each, processes=()) for each in later(dying, 1))
    async with operating(cluster()) as user:
        await user.deliver("4 ranks", dying)
        await user.deliver("The job has ended", exited, with_transport(later(exited, 1), "node1", "failed", "x"), None)
        assert "ENDED" in user.lines[0] and "32 ranks" in user.lines[0] and "Rank 11 on node2" in user.text
        await user.press("enter")
        assert "ENDED" in user.lines[0] and str(SLOW_RANK) in user.text


async def test_a_pause_holds_the_summary_and_steps_back():
    async with operating(cluster(slow=0)) as user:
        await user.deliver("Rank 11 ", later(cluster(slow=1), 1))
        await user.press("space")
        await user.deliver("PAUSED -1s", later(cluster(slow=2), 2))
        assert "lowest node2" in user.text
        await user.see("lowest node1", "left", "left")
        await user.see("lowest node3", "space")


async def test_an_unknown_figure_is_a_dash_and_a_lost_gpu_a_fault():
    changes = {0: {"util_pct": None}, 1: {"util_pct": 0}, 2: {"state": "lost"}}
    snapshots = changing(cluster(40), "gpus", lambda gpu: replace(gpu, **changes.get(gpu.index, {"util_pct": 55})))
    async with operating(snapshots) as user:
        await user.press("3")
        assert "\n".join(user.panel("3 GPUs")).count("-0!55555") == 40


@pytest.mark.parametrize(("count", "cells"), [(128, 1024), (1280, 1280)])
async def test_the_one_slow_gpu_shows_among_thousands_in_80x24(count, cells):
    async with operating(cluster(count, 77)) as user:
        assert "".join(line.partition(" ")[2] for line in user.panel("3 GPUs")).count("4") == 1
        await user.press("3")
        digits = re.sub(r"node\d+|\s", "", "\n".join(user.panel("3 GPUs")))
        assert (len(digits), digits.count("4")) == (cells, 1)
        await user.see("node78 › GPU 3", "enter")


async def test_it_fills_every_terminal_exactly_whatever_hosts_send():
    def odd(process):
        role, command = HOSTILE[process.pid % 3], tuple(HOSTILE)
        ops = process.profile and tuple(replace(op, name=HOSTILE[1], site=HOSTILE[2]) for op in process.profile.ops)
        return replace(process, role=role, command=command, profile=ops and replace(process.profile, ops=ops))

    snapshots = with_transport(changing(cluster(6, names=HOSTILE), "processes", odd), "-", "failed", "".join(HOSTILE))
    assert all(line.isprintable() and cell_len(line) <= 60 for line in once(snapshots, 60).split("\n"))
    async with operating(snapshots) as user:
        for keys in ("", "3", "r", "M", "1", "2", "4", "5", "escape", "h", "h F", "enter"):
            await user.press(*keys.split())
            screen = user.app.screen
            for width, height in TOO_SMALL + SIZES:
                draw_exactly(screen, width, height)
            screen.redraw()


@pytest.mark.parametrize("seed", range(4))
def test_no_panel_fails_on_values_that_mltop_never_writes(seed):
    rng, snapshots = random.Random(seed), []
    for each in cluster(6):
        text = json.dumps(mutate(json.loads(encode(summarize(each))), rng.choice([0.02, 0.1, 0.3]), rng))
        check_snapshot(snapshot := msgspec.json.decode(text, type=Snapshot))
        snapshots.append(replace(snapshot, host=replace(snapshot.host, name=each.host.name), remote=each.remote))
    playback = Playback()
    playback.receive([Arrival(tuple(snapshots), summarize_cluster(tuple(snapshots)))])
    screen = ClusterScreen(Context(ScriptedCluster(), Settings(remote=True), playback, Palette("256"), Captures()))
    for panel in (None, *screen.panels):
        screen.zoomed = panel
        draw_exactly(screen, 200, 50)
    screen.zoomed = screen.active = heat_map = screen.panels[2]
    for _ in range(len(GPU_METRICS) + len(RANK_METRICS)):
        heat_map.next_figure(1)
        draw_exactly(screen, 120, 12)


async def test_a_recording_of_many_hosts_plays_in_the_same_screens(tmp_path):
    path = record_rounds(tmp_path / "run", [later(cluster(3, slow=second // 2), second) for second in range(4)])
    async with replaying(path) as user:
        await user.see("lowest node1 GPU 3")
        await user.see("lowest node2 GPU 3", "dollar_sign")
        await user.see(f"node2 › {SLOW_RANK}", "enter", "enter")
        await user.see("Rank 3 on node1 holds up", "0")
        await user.see("lowest node1 GPU 3", "escape", "escape")


@pytest.mark.slow
def test_the_demo_cluster_runs_in_a_terminal_and_leaves_nothing_behind(terminal):
    tmux = terminal(100, 30)
    tmux.run(MLTOP, "--demo", "cluster")
    tmux.wait_for(r"4 hosts  32 GPUs(.*\n)*.*rank 11 +in DataLoader(.*\n)*│>demo2 +straggler", timeout_s=90)
    tmux.press("Enter", "Enter")
    tmux.wait_for(rf"demo2 › {SLOW_RANK}(.*\n)*.*▾ main")
    started = psutil.Process(int(tmux.state("pane_pid"))).children(recursive=True)
    tmux.press("q")
    tmux.wait_for("^status=0")
    assert len(started) > 4 and not any(each.is_running() for each in started)


def test_a_host_that_still_connects_is_no_all_clear():
    calm = tuple(replace(each, findings=(), unchecked=()) for each in cluster(2))
    assert "No problem found" in once(calm, 80)
    assert "Cannot tell" in once(with_transport(calm, "node2", "stalled", "Starting."), 80)
