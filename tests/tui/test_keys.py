import json
import re
import signal
import threading

import pytest
from msgspec.structs import replace

from tests.tui.scripted import LAUNCHER, OTHER_JOB, RANKS, SERVER, SLOW_RANK, using


def listed(user):
    return [int(pid) for pid in re.findall(r"^│[> ][▾ ]+(\d{5}) ", user.text, re.MULTILINE)]


def changed(snapshot, pid, **changes):
    return tuple(replace(each, **changes) if each.pid == pid else each for each in snapshot.processes)


async def test_each_help_key_opens_help_and_closes_it():
    async with using() as user:
        for key in ("question_mark", "h", "f1"):
            await user.press(key)
            assert "Quit mltop, never the job" in user.text
            await user.press("end")
            assert "It never means zero" in user.text
            await user.press(key)
            assert "2 Processes" in user.text


async def test_enter_on_a_job_opens_its_odd_rank_and_focuses_sampling_until_escape():
    async with using() as user:
        await user.press("enter")
        assert f"› {SLOW_RANK}" in user.lines[0]
        assert user.feed.focused == set(RANKS)
        await user.press("escape")
        assert "2 Processes" in user.text
        assert user.feed.focused == set()


async def test_brackets_go_round_the_ranks_and_the_gpus():
    async with using() as user:
        await user.press("enter", "right_square_bracket")
        assert "rank 4/" in user.text
        await user.press(*["left_square_bracket"] * 5)
        assert "rank 7/" in user.text
        await user.press("escape", "tab", "enter")
        assert "› GPU 0" in user.lines[0]
        await user.press("left_square_bracket")
        assert "› GPU 7" in user.lines[0]
        await user.press("right_square_bracket")
        assert "› GPU 0" in user.lines[0]
        await user.press("enter")
        assert f"› {RANKS[0]}" in user.lines[0]


@pytest.mark.parametrize("key", ["slash", "f4"])
async def test_a_filter_takes_letters_that_are_otherwise_commands(key):
    async with using() as user:
        await user.press(key, "q", "k", "backspace", "backspace", *"photos", "enter")
        assert listed(user) == [OTHER_JOB]
        await user.press(key, "z")
        assert "No process matches" in user.text
        await user.press("escape")
        assert LAUNCHER in listed(user)


async def test_u_keeps_the_processes_of_whoever_ran_sudo(monkeypatch):
    monkeypatch.setenv("SUDO_USER", "lin")
    async with using(120, 50) as user:
        await user.press("u")
        assert listed(user) == [OTHER_JOB, *SERVER]
        await user.press("u")
        assert LAUNCHER in listed(user)


async def test_keys_choose_the_sort_column_and_reverse_it():
    async with using(120, 50) as user:
        await user.press("full_stop", "f6")
        assert "by USER" in user.text
        await user.press("comma")
        assert "by PID" in user.text
        assert listed(user) == [LAUNCHER, *RANKS, OTHER_JOB, *SERVER]
        await user.press("I")
        assert listed(user) == [*reversed(SERVER), OTHER_JOB, LAUNCHER, *reversed(RANKS)]


async def test_a_click_on_a_heading_sorts_and_a_second_reverses():
    async with using(200, 50) as user:
        heading = user.place("RSS")
        await user.pilot.click(offset=heading)
        assert "by RSS" in user.text and listed(user)[-1] == OTHER_JOB
        await user.pilot.click(offset=heading)
        assert listed(user)[0] == OTHER_JOB


@pytest.mark.parametrize("key", ["t", "f5"])
async def test_the_tree_lists_every_rank_with_its_workers(key):
    async with using(120, 60) as user:
        workers = {worker.pid for each in user.latest.processes for worker in each.workers}
        assert workers and not workers & set(listed(user))
        await user.press(key)
        assert workers | set(RANKS) <= set(listed(user))


async def test_the_selection_follows_the_process_through_sorting_and_exits():
    async with using(120, 35) as user:
        await user.press("down", "down", "I")
        assert str(RANKS[1]) in user.selected
        await user.next_second(processes=tuple(each for each in user.latest.processes if each.pid != RANKS[5]))
        assert str(RANKS[1]) in user.selected


async def test_the_selected_rank_is_not_folded_away_when_it_becomes_like_the_others():
    async with using() as user:
        await user.press("down")
        usual = next(each for each in user.latest.processes if each.pid == RANKS[0])
        await user.next_second(processes=changed(user.latest, SLOW_RANK, profile=usual.profile, gpus=usual.gpus))
        assert str(SLOW_RANK) in user.selected
        await user.press("up")
        assert "8 alike" in user.text


async def test_the_overview_starts_on_my_own_job(monkeypatch):
    monkeypatch.setenv("SUDO_USER", "lin")
    async with using() as user:
        assert str(OTHER_JOB) in user.selected and "embed.py  step" in user.text


async def test_a_click_selects_and_a_second_opens():
    async with using() as user:
        await user.click(str(OTHER_JOB))
        assert str(OTHER_JOB) in user.selected
        await user.click(str(OTHER_JOB))
        assert f"› {OTHER_JOB}" in user.lines[0]


async def test_a_click_on_a_rank_shows_that_rank():
    async with using(160, 45, pids=(SLOW_RANK,)) as user:
        await user.click(str(RANKS[4]))
        assert f"› {RANKS[4]}" in user.lines[0]


async def test_digits_zoom_a_panel_and_tab_moves_the_zoom():
    names = ["Findings", "Processes", "GPUs", "Network"]
    async with using() as user:
        for key, name in [*zip("1234", names, strict=True), ("tab", "Findings")]:
            await user.press(key)
            assert re.findall(r"╭─ \d (\w+)", user.text) == [name]
        await user.press("escape")
        assert re.findall(r"╭─ \d (\w+)", user.text) == names[1:3]


async def test_a_pause_holds_the_screen_and_arrows_step_through_history():
    def clock():
        return user.lines[0].split()[-1]

    async with using() as user:
        paused_at, before = clock(), f"{user.app.screen.context.playback.live.snapshots[-3].time:%X}"
        await user.press("left")
        assert clock() == paused_at
        await user.press("space")
        await user.next_second()
        assert clock() == paused_at and "PAUSED -1s" in user.lines[0]
        await user.press("left", "left")
        assert clock() == before
        await user.press(*["right"] * 5)
        assert clock() == paused_at
        await user.press("space")
        assert clock() == f"{user.latest.time:%X}"


async def test_the_stack_tree_unfolds_framework_frames_and_closes_branches():
    async with using(120, 50, pids=(SLOW_RANK,)) as user:
        await user.press("4")
        assert "dataloader.py" not in user.text
        await user.press("f")
        assert "dataloader.py" in user.text
        await user.press("enter")
        assert "▸ <module>" in user.text and "train_epoch" not in user.text


@pytest.mark.parametrize("key", ["k", "f9"])
async def test_only_a_y_sends_the_chosen_signal(key):
    async with using() as user:
        for refusal in ("enter", "escape", "n", "q"):
            await user.press(key, "y", "enter", refusal)
            assert "Nothing was done" in user.text
        assert user.feed.signals == []
        await user.press("down", key, "down", "enter", "y", "y")
        assert user.feed.signals == [(SLOW_RANK, signal.SIGINT)]


async def test_a_click_chooses_a_signal_but_never_sends_it():
    async with using() as user:
        await user.press("k")
        await user.click("SIGKILL")
        await user.click(f"Send SIGKILL to PID {LAUNCHER}?")
        assert "Send SIGKILL" in user.text and user.feed.signals == []


async def test_a_row_of_several_ranks_cannot_be_signalled():
    async with using() as user:
        await user.press("down", "down", "k")
        assert "Select a single process" in user.text


async def test_a_process_that_exits_keeps_its_last_figures_and_says_so():
    async with using(pids=(OTHER_JOB,)) as user:
        await user.next_second(processes=())
        assert "EXITED" in user.lines[0] and "forward" in user.text


async def test_a_long_command_is_cut_and_not_left_out_of_the_heading():
    async with using(pids=(OTHER_JOB,)) as user:
        await user.next_second(processes=changed(user.latest, OTHER_JOB, command=("serve", "x" * 200)))
        assert re.search("serve x+…", user.lines[0])


async def test_exports_in_quick_succession_each_get_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with using() as user:
        await user.press("x", "x", "x")
    assert [bool(json.loads(path.read_text())["traceEvents"]) for path in tmp_path.iterdir()] == [True] * 3


async def test_an_export_that_cannot_be_written_says_why(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with using() as user:
        tmp_path.rmdir()
        await user.press("x")
        assert "Cannot write a trace in this folder: No such file" in user.text


async def test_an_environment_that_arrives_after_its_screen_has_closed_is_dropped():
    closed, readers = threading.Event(), []

    def read_environment(process):
        readers.append(threading.current_thread())
        closed.wait(30)
        return {"LATE": "1"}

    async with using() as user:
        user.feed.read_environment = read_environment
        await user.see("reading…", "enter", "e")
        await user.see("Operations", "escape")
        closed.set()
        readers[0].join(30)
        await user.see("2 Processes", "escape")


async def test_a_command_that_fails_unexpectedly_becomes_a_message():
    def fail(*_):
        raise KeyError("gone")

    async with using() as user:
        user.feed.read_environment = user.feed.send_signal = fail
        await user.see("Unexpected KeyError('gone')", "down", "e")
        await user.see("Send SIGTERM", "escape", "k", "enter")
        await user.see("Unexpected KeyError('gone')", "y")
