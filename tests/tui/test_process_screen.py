from msgspec.structs import replace

from mltop.model.native import NativeCapture
from mltop.model.process import OsThread
from mltop.model.profile import Op
from mltop.model.progress import Progress
from mltop.model.wait import Wait
from tests.tui.scripted import SLOW_RANK, demo, using


def with_slow_rank(snapshot, **changes):
    return tuple(replace(each, **changes) if each.pid == SLOW_RANK else each for each in snapshot.processes)


async def test_waiting_for_data_leads_on_to_the_slow_line_in_a_worker():
    async with using(160, 45) as user:
        await user.press("enter")
        assert "for batch in loader:" in user.text
        assert "% in decompress() at dataset.py:41" in user.text
        await user.press("enter")
        assert f"{SLOW_RANK} › worker" in user.lines[0]
        assert "text = zstd.decompress(record)" in user.text
        await user.press("escape")
        assert "worker" not in user.lines[0]
        assert f"› {SLOW_RANK}" in user.lines[0]


async def test_a_worker_that_ends_gives_way_to_its_trainer():
    async with using(160, 45) as user:
        await user.press("enter", "enter")
        await user.next_second(processes=with_slow_rank(user.latest, workers=()))
        assert "worker" not in user.lines[0]
        assert "EXITED" not in user.lines[0]


async def test_the_flame_graph_zooms_by_key_and_by_mouse():
    def width_of_block(user, name):
        return len(next(word for line in user.lines for word in line.strip("│ ").split() if word.startswith(name)))

    async with using(120, 30) as user:
        await user.press("enter", "5", "down", "down", "down")
        assert 55 < width_of_block(user, "DataLoader.__next__") < 75, "it is as wide as its share, 56%"
        await user.press("enter")
        assert width_of_block(user, "DataLoader.__next__") == 115
        assert "Tensor.backward" not in user.text
        await user.press("escape")
        await user.click("Transformer.")
        assert "Transformer.forward  train.py:147" in user.text
        await user.click("Transformer.")
        assert width_of_block(user, "Block.forward") > 30
        await user.press("escape", "left")
        assert "Transformer.forward  train.py:147" not in user.text


async def test_the_graph_of_the_loss_shows_its_gaps_and_a_nan():
    def with_loss(snapshot, **figures):
        return replace(snapshot, processes=with_slow_rank(snapshot, progress=Progress(source="loop", **figures)))

    losses = [{"loss": 2.0}, {"loss": 1.99}, {}, {"loss": -2.0}, {"loss_finite": False}]
    async with using(
        120, 45, [with_loss(each, **loss) for each, loss in zip(demo()[-5:], losses, strict=True)]
    ) as user:
        await user.press("enter")
        x, y = user.place("╭─ LOSS NaN/inf")
        assert [line[x + 23 : x + 28] for line in user.lines[y + 1 : y + 5]] == ["██  !"] * 3 + ["██ ▁!"]


async def test_settings_and_the_reason_for_no_progress_are_reached_in_a_small_terminal():
    known = {"settings": {"num_workers": 0}, "setting_sites": {"num_workers": "/job/train.py:31"}}
    processes = with_slow_rank(demo()[-1], progress=None, progress_detail="Python 3.8 is unknown.", **known)
    async with using(80, 24, [replace(demo()[-1], processes=processes)]) as user:
        await user.press("enter")
        assert user.lines[4].strip() == "Progress is unknown. Python 3.8 is unknown."
        await user.press("S")
        assert "num_workers 0 train.py:31" in " ".join(user.text.split())
        await user.press("escape")
        assert "Operations" in user.text


async def test_a_lasting_wait_is_shown_as_text():
    wait = Wait(kind="file", action="read", target="/data/[b]\x1b.tar", mount="/data", filesystem="lustre", lasted_s=12)
    async with using(120, 30, [replace(demo()[-1], processes=with_slow_rank(demo()[-1], wait=wait))]) as user:
        await user.press("enter")
        assert "For 12s now, it waits to read /data/[b]\ufffd.tar on the Lustre mount /data." in user.text


async def test_the_window_can_be_chosen():
    async with using(120, 40) as user:
        await user.press("enter")
        strip = next(y for y, line in enumerate(user.lines) if "Phases over time" in line)
        assert "DDDD" in user.lines[strip + 2] and "BB" in user.lines[strip + 2]
        await user.press("w")
        assert (user.feed.window_s, "last 30s" in user.lines[strip]) == (30, True)
        assert user.lines[strip + 2].startswith("│" + " " * 40), "time without samples stays blank"
        await user.press("escape")
        assert user.feed.window_s == 10


async def test_a_native_capture_is_announced_confirmed_and_shown():
    async with using(120, 40, [replace(each, simulated=False) for each in demo()]) as user:
        await user.press("enter", "n")
        assert "freeze" in user.text
        await user.press("enter")
        assert user.feed.captures == []
        await user.press("n", "y")
        assert user.feed.captures == [SLOW_RANK]

        live = next(each for each in user.latest.processes if each.pid == SLOW_RANK).profile
        profile = replace(live, ops=(Op(name="convolution_backward", phase="backward", pct=40, source="native"),))
        await user.next_second(processes=with_slow_rank(user.latest, native=NativeCapture(state="ok", profile=profile)))
        assert "NATIVE" in user.lines[0] and "convolution_backward" in user.text
        assert "LIVE" not in user.lines[0]
        await user.press("n")
        assert "convolution_backward" not in user.text and "LIVE" in user.lines[0]


async def test_the_native_option_asks_first_and_readonly_refuses():
    async with using(pids=(SLOW_RANK,), native=True) as user:
        await user.press()
        assert f"native stacks of PID {SLOW_RANK}?" in user.text
        assert user.feed.captures == []
    async with using(readonly=True) as user:
        await user.press("enter", "n", "y")
        assert user.feed.captures == []


async def test_without_the_right_to_attach_it_shows_what_proc_tells():
    threads = [OsThread(tid=SLOW_RANK, name="python", state="disk-sleep", cpu_pct=2, waits_in="rpc_wait_bit")]
    threads += [OsThread(tid=9 + n, name=f"pt_autograd_{n}", state="sleeping", cpu_pct=1) for n in range(8)]
    denied = {"profile": None, "profile_state": "denied", "profile_detail": "Yama forbids it. Run: sudo mltop"}
    snapshot = replace(demo()[-1], processes=with_slow_rank(demo()[-1], threads=tuple(threads), **denied))
    async with using(snapshots=[snapshot], pids=(SLOW_RANK,)) as user:
        words = " ".join(user.text.split())
        assert "Run: sudo mltop" in words
        assert "python (main) 2% blocked in rpc_wait_bit" in words
        assert "pt_autograd_* ×8 8% 8 sleeping" in words
        assert "48406 loader" in words and "11.0 MB/s" in words
