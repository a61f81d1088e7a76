"""However mltop ends, it leaves the terminal as it was, no child behind, and the job running."""

import contextlib
import signal

import psutil
import pytest

from tests.running import eventually
from tests.standin.driver import Fault


def find_mltop(tmux):
    (mltop,) = psutil.Process(int(tmux.state("pane_pid"))).children()
    return mltop


def living(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def children_while_sampling(mltop):
    with contextlib.suppress(psutil.NoSuchProcess):
        children = mltop.children(recursive=True)
        if {child.name() == "py-spy" for child in children} == {True, False}:
            return children
    return None


def modes(tmux):
    return [tmux.state(name) for name in ("alternate_on", "cursor_flag", "mouse_any_flag", "wrap_flag")]


def line_settings(tmux, label):
    tmux.run("sh", "-c", f"echo {label}=$(stty -g | cksum)")
    return tmux.wait_for(rf"^{label}=\d").partition(f"{label}=")[2].split()[0]


def test_eight_gpus_and_their_job_fit_80x24_enter_attaches_and_q_restores_the_terminal(node):
    ranks = [node.sleeper(env={"RANK": str(n), "WORLD_SIZE": "8", "MASTER_PORT": "29517"}) for n in range(8)]
    tmux = node.terminal(*ranks)
    before = line_settings(tmux, "before"), modes(tmux)
    tmux.run(*node.command("--no-stacks"))
    tmux.wait_for(r"Processes.*\n.*\n│>▾ .* 0-7 +0-7 .*\n.*8 alike(.*\n)+(^│ +[0-7] +97% .*\n){8}")
    assert modes(tmux) != before[1]

    tmux.press("Enter")
    tmux.wait_for(rf"› {ranks[0].pid} (.*\n)+ rank 0/8")
    tmux.press("q")
    tmux.wait_for("^status=0")
    assert (line_settings(tmux, "after"), modes(tmux)) == before


@pytest.mark.parametrize(
    ("how", "status"),
    [("C-c", 0), ("F10", 0), ("SIGTERM", 143), ("SIGHUP", 129), ("SIGKILL", None), ("closed", None)],
)
def test_mltop_ends_with_all_its_children_and_the_job_runs_on(node, how, status):
    job = node.sleeper()
    tmux = node.watch(job, "--pid", job.pid)
    mltop = find_mltop(tmux)
    children = eventually(lambda: children_while_sampling(mltop))

    if how.startswith("SIG"):
        mltop.send_signal(signal.Signals[how])
    elif how == "closed":
        tmux.close()
    else:
        tmux.press(how)

    eventually(lambda: not any(map(living, [mltop, *children])), timeout_s=15)
    assert job.poll() is None and psutil.Process(job.pid).status() != psutil.STATUS_STOPPED
    if status is not None:
        assert "Traceback" not in tmux.wait_for(f"status={status}$")
        assert modes(tmux) == ["0", "1", "0", "1"]


def test_a_hung_driver_leaves_the_keys_working_recovers_and_does_not_hold_up_exit(node):
    def hang(faults):
        node.driver.faults = faults
        node.driver.save()

    tmux = node.watch(node.sleeper(), "--no-stacks")
    children = find_mltop(tmux).children(recursive=True)
    hang({"*": Fault(hang=True)})
    tmux.wait_for("stalled")
    tmux.press("?")
    tmux.wait_for("never the job")
    tmux.press("?")
    tmux.wait_for("stalled")
    hang({})
    tmux.wait_for("stalled", absent=True)
    hang({"*": Fault(hang=True)})
    tmux.wait_for("stalled")
    tmux.press("q")
    tmux.wait_for("^status=0", timeout_s=10)
    eventually(lambda: not any(map(living, children)), timeout_s=15)


def test_ctrl_z_gives_the_terminal_back_and_fg_takes_it_again(node):
    job = node.sleeper()
    tmux = node.watch(job, "--no-stacks")
    mltop = find_mltop(tmux)
    tmux.press("Space")  # so that no change of figures repaints the screen by luck
    tmux.wait_for("PAUSED")
    tmux.press("C-z")
    eventually(lambda: mltop.status() == psutil.STATUS_STOPPED)
    tmux.wait_for(r"^\$$")
    assert modes(tmux) == ["0", "1", "0", "1"]

    tmux.run("fg")
    tmux.wait_for(rf"│> +{job.pid} (.*\n)*.*q quit")
    tmux.press("?")
    tmux.wait_for("never the job")
    tmux.press("q")
    tmux.wait_for("^status=0")
