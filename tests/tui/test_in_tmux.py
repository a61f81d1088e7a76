import json
import re
import signal

import pytest
from rich.cells import cell_len

from tests.outputs.traces import assert_nested, phase_shares
from tests.running import MLTOP, eventually


def is_boxed(screen, width):
    boxed = [line for line in screen.splitlines() if line.startswith(("╭", "│", "╰"))]
    return len(boxed) > 4 and all(cell_len(line) == width and line[-1] in "╮│╯" for line in boxed)


def test_pid_opens_on_a_real_job_and_x_exports_what_the_screen_shows(node, programs, tmp_path):
    job = programs.job("train.py", tmp_path / "timers")
    tmux = node.watch(job, "--pid", job.pid, size=(160, 60))
    tmux.wait_for(r"window, [1-9]\d\d samples", timeout_s=90)
    tmux.press("Space")
    screen = tmux.wait_for("PAUSED")
    assert re.search(r"forward +conv2d +(Conv2d +)?train\.py:\d+", screen)
    assert re.search(r"▾ main .*\n(.*\n)*.*▾ (Convnet\.)?forward +train\.py:\d+", screen)

    tmux.press("x")
    name = re.search(r"Wrote (\S+)\. ", tmux.wait_for("Wrote .*perfetto"))[1]
    events = json.loads((tmux.folder / name).read_text())["traceEvents"]
    assert_nested(events)
    margin = int(re.search(r"margin (\d+)", screen)[1])
    for phase in ("data", "forward", "backward", "optimizer"):
        shown = float(re.search(rf"^│ {phase} +([\d.]+)%", screen, re.MULTILINE)[1])
        assert phase_shares(events, job.pid)[phase] == pytest.approx(shown, abs=margin)


def test_a_screen_that_was_sent_change_by_change_equals_one_that_is_sent_whole(terminal):
    tmux = terminal(160, 45)
    tmux.run(MLTOP, "--demo", "--interval", 0.1)
    tmux.wait_for("2 Processes")
    tmux.press("Down", "Down", "t", ".")
    seen = set()
    eventually(lambda: seen.add(tmux.screen()) or len(seen) > 8)
    tmux.press("Space")
    tmux.wait_for("PAUSED")

    def below_the_clock():
        return tmux.screen(colours=True).splitlines()[2:]

    patched = eventually(lambda: (screen := below_the_clock()) == below_the_clock() and screen)
    tmux.press("?")
    tmux.wait_for("2 Processes.*by", absent=True)
    tmux.press("?")
    eventually(lambda: below_the_clock() == patched, timeout_s=10)


def test_a_signal_is_sent_only_once_it_is_confirmed(node):
    job = node.sleeper()
    tmux = node.watch(job, "--no-stacks")
    tmux.press("k", "Enter")
    tmux.wait_for(f"Send SIGTERM to PID {job.pid}")
    tmux.press("Enter")
    tmux.wait_for("Nothing was done")
    assert job.poll() is None
    tmux.type("k\ry")
    assert job.wait(30) == -signal.SIGTERM


def test_readonly_refuses_signals(node):
    job = node.sleeper()
    tmux = node.watch(job, "--no-stacks", "--readonly")
    tmux.press("k")
    assert "SIGTERM" not in tmux.wait_for("--readonly, and sends no signals")
    tmux.press("Enter", "y", "F9")
    tmux.wait_for(rf"› {job.pid}(.*\n)*.*--readonly, and sends no signals")
    assert job.poll() is None


def test_no_signal_is_sent_to_a_process_that_exited_before_the_confirmation(node):
    job = node.sleeper()
    tmux = node.watch(job, "--no-stacks", "--pid", job.pid)
    tmux.press("k", "Enter")
    tmux.wait_for("Send SIGTERM")
    job.kill()
    job.wait()
    tmux.wait_for("EXITED")
    tmux.press("y")
    tmux.wait_for(f"PID {job.pid} has exited")
    tmux.wait_for("╭─ (Killed|Ended) ")  # its status may be gone before mltop reads it


def test_the_environment_and_the_command_are_shown_with_secrets_masked(node):
    variables = {"AA_API_KEY": "hunter2", "AA_PLAIN": "[b]visible", "AA_URL": "postgres://ada:hunter2@db/runs"}
    tmux = node.watch(node.sleeper("--token", "hunter2", env=variables), "--no-stacks", size=(140, 30))
    assert "sleeper.py --token ***" in tmux.screen()
    tmux.press("e")
    screen = tmux.wait_for(r"AA_API_KEY=\*\*\* .*\n.*AA_PLAIN=\[b\]visible .*\n.*AA_URL=postgres://ada:\*\*\*@db")
    assert "hunter2" not in screen


def test_odd_command_lines_stay_text_and_keep_the_borders_aligned(node):
    shown_as = {
        (b"[/mnt/a]", b"[bold]x"): "[/mnt/a] [bold]x",
        (b"\x1b[2J\x1b]0;owned\x07\nz",): "�[2J�]0;owned� z",
        (b"caf\xe9\xff",): "caf��",
        ("訓練é".encode() * 40,): "訓練é訓練é",
        (b"y" * 100_000,) * 10: "yyyy…",
    }
    tmux = node.terminal(*(node.sleeper(*arguments) for arguments in shown_as), size=(161, 30))
    tmux.run(*node.command("--no-stacks"))
    for text in shown_as.values():
        tmux.wait_for(re.escape(text))
    eventually(lambda: is_boxed(tmux.screen(), 161))
    for text in shown_as.values():
        tmux.press("Enter")
        tmux.wait_for(rf"\A mltop  › .*{re.escape(text)}.* LIVE")
        eventually(lambda: is_boxed(tmux.screen(), 161))
        tmux.press("Escape")
        tmux.wait_for("2 Processes")
        tmux.press("Down")
    assert tmux.state("pane_title") != "owned"


def test_the_screen_follows_a_resize_and_answers_the_mouse(terminal):
    tmux = terminal(80, 24)
    tmux.run(MLTOP, "--demo")
    tmux.wait_for(r"data \d+%")
    for width, height in ((40, 10), (200, 50), (5, 2), (80, 24)):
        tmux.resize(width, height)
        if width >= 40:
            tmux.wait_for(rf"\A(.*\n){{{height - 1}}}.*q quit")
            eventually(lambda width=width: is_boxed(tmux.screen(), width))

    tmux.click(10, 15)
    tmux.wait_for(r"^│> 2 ")
    tmux.click(10, 15, button=65)
    tmux.wait_for(r"^│> 3 ")
    tmux.click(10, 5, button=65)
    tmux.wait_for(r"^│> +48214 ")
    tmux.click(10, 5, button=64)
    tmux.wait_for(r"^│>▾ 48190 ")


@pytest.mark.parametrize(
    ("setting", "present", "absent"),
    [
        ("NO_COLOR=1", "DDDDD", r"\x1b\[([\d;]*;)?(3[0-8]|4[0-8]|9\d)[;m]"),
        ("TERM=xterm", r"\x1b\[33mDDDDD", r"[34]8;[25];"),
        ("LC_ALL=C", r"\+-", r"[^\x00-\x7f]"),
    ],
)
def test_a_plainer_terminal_gets_only_what_it_can_show(terminal, setting, present, absent):
    tmux = terminal(80, 24)
    tmux.run("env", setting, MLTOP, "--demo")
    tmux.wait_for(r"data \d+%(.*\n)*.*q quit")
    screen = tmux.screen(colours=True)
    assert re.search(present, screen)
    assert not re.search(absent, screen)
