import json
import re
import shlex
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest

from tests import needs
from tests.jobs.truth import marked_site, shares_during, tolerance
from tests.running import JOBS, MLTOP, Programs, eventually, process, run, snapshot, snapshots, source, timestamp, until
from tests.standin.driver import GIB, Driver, Gpu, Proc

pytestmark = pytest.mark.live

SPIN = "import sys\nprint(flush=True)\ndef wait():\n    sys.stdin.readline()\nwait()\n"


class TestATrainingLoop:
    @pytest.fixture(scope="class")
    @classmethod
    def trainer(cls, tmp_path_factory):
        with Programs() as programs:
            timers = tmp_path_factory.mktemp("job") / "timers"
            job = programs.job("train.py", timers)
            job.timers = timers
            yield job

    @pytest.fixture(scope="class")
    @classmethod
    def measured(cls, trainer, tmp_path_factory):
        used = Gpu(util=90, processes=[Proc(trainer.pid, memory=7 * GIB, sm_util=88)])
        driver = Driver(tmp_path_factory.mktemp("driver"), gpus=[Gpu(), used])
        found = snapshot("--pid", trainer.pid, "--duration", 10, env=driver.env)
        time.sleep(1)  # the job writes its timers at the end of a step
        return found

    @pytest.mark.parametrize("phase", ["data", "forward", "backward", "optimizer"])
    def test_phases_agree_with_its_own_timers(self, trainer, measured, phase):
        profile = measured["processes"][0]["profile"]
        true = shares_during(trainer.timers, measured, profile)[phase]
        assert profile["phases"][phase] == pytest.approx(true, abs=tolerance(true, profile["samples"]))
        assert profile["phases"][phase] > 0

    def test_samples_cover_the_window(self, measured):
        profile = measured["processes"][0]["profile"]
        assert 8 < profile["window_s"] < 13
        assert 200 < profile["samples"] < 130 * profile["window_s"]
        assert sum(profile["phases"].values()) == pytest.approx(100)
        assert (profile["thread"], profile["timeline"]) == ("MainThread", None)

    def test_ops_come_with_the_users_line(self, measured):
        ops = {(op["name"], op["phase"], op["site"]) for op in measured["processes"][0]["profile"]["ops"]}
        assert ops >= {
            ("conv2d", "forward", marked_site("train.py", "conv")),
            ("linear", "forward", marked_site("train.py", "linear")),
            ("Tensor.backward", "backward", marked_site("train.py", "backward")),
            ("sleep", "data", marked_site("train.py", "storage")),
        }

    def test_its_gpu_use_is_joined(self, trainer, measured):
        (found,) = measured["processes"]
        (use,) = found["gpus"]
        assert (found["pid"], found["framework"], found["profile_state"]) == (trainer.pid, "pytorch", "ok")
        assert (use["index"], use["memory_bytes"], use["sm_util_pct"]) == (1, 7 * GIB, 88)
        assert 5 < found["cpu_pct"] < 120

    def test_it_is_listed_without_a_gpu_and_without_stacks(self, trainer):
        found = snapshot()
        listed = process(found, trainer.pid)
        assert (listed["framework"], listed["gpus"], listed["profile"]) == ("pytorch", [], None)
        assert listed["command"][1] == str(JOBS / "train.py")
        assert listed["rss_bytes"] > 100 * 2**20
        assert "--duration" in source(found, "stacks")["detail"]

    def test_the_table_shows_its_phases_and_ops(self, trainer):
        lines = run("--once", "--pid", trainer.pid).stdout
        assert re.search(
            rf"backward +Tensor.backward .*{marked_site('train.py', 'backward').rpartition('/')[2]}", lines
        )

    def test_the_timeline_covers_the_time_once(self, trainer):
        spans = []
        for each in snapshots("--pid", trainer.pid, "--count", 5, "--timeline"):
            now = timestamp(each)
            profile = each["processes"][0]["profile"] or {"timeline": []}
            own = (span for span in profile["timeline"] if span["thread"] == "MainThread")
            spans += [(now + span["start_s"], span["duration_s"]) for span in own]
        assert all(later >= start + length - 0.005 for (start, length), (later, _) in pairwise(spans))
        assert sum(length for _, length in spans) > 0.8 * (spans[-1][0] - spans[0][0]) > 1


def test_a_launchers_pid_attaches_to_its_ranks_with_their_workers(programs, tmp_path):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [
        *torchrun,
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        JOBS / "train.py",
        tmp_path / "timers",
    ]
    script = programs.ready(
        "sh", "-c", f"{shlex.join(map(str, command))} --workers=1; true", env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    programs.end_descendants(script)

    launcher, *ranks = snapshot("--pid", script.pid)["processes"]

    assert (launcher["role"], launcher["ppid"], launcher["profile"]) == ("launcher", script.pid, None)
    assert sorted((rank["rank"], rank["world_size"], rank["ppid"]) for rank in ranks) == [
        (0, 2, launcher["pid"]),
        (1, 2, launcher["pid"]),
    ]
    for rank in ranks:
        assert rank["job"] == launcher["job"] is not None
        assert [worker["role"] for worker in rank["workers"]] == ["loader"]
        assert rank["profile"]["phases"]["backward"] > 5


def test_the_overview_names_the_workers_line_as_an_attached_screen_does(programs, tmp_path):
    needs.root()
    job = shlex.join(map(str, [sys.executable, JOBS / "train.py", tmp_path / "timers", "--workers=1", "--delay=0.01"]))
    both = f"{job} >/dev/null & exec {MLTOP} --json --watch --duration 90"
    watcher = programs.start("unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", both)
    findings = (each for line in watcher.stdout for each in json.loads(line)["findings"])
    assert any(each["kind"] == "input_bound" and "mark: storage" in (each["code"] or "") for each in findings)


def test_a_shell_script_stands_for_its_python_child(programs):
    script = programs.ready("sh", "-c", f"{sys.executable} -c {shlex.quote(SPIN)}; true")
    (child,) = snapshot("--pid", script.pid, "--duration", 1)["processes"]
    assert child["ppid"] == script.pid
    assert [op["name"] for op in child["profile"]["ops"]] == ["wait"]


def test_several_pids_may_be_repeated_or_listed(programs):
    first, second, third = (programs.sleeper().pid for _ in range(3))
    found = snapshot("-p", f"{first}, {second}", "--pid", third, "--no-stacks", "--duration", 0.2)
    assert {each["pid"] for each in found["processes"]} == {first, second, third}


@pytest.mark.parametrize("pid", [2**22 + 1, 10**18])
def test_a_pid_that_does_not_exist_is_one_line_and_status_1(pid):
    done = run("--json", "--pid", pid)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", f"mltop: there is no process with PID {pid}\n")


def test_a_target_that_is_not_python_keeps_its_other_figures(programs):
    target = programs.start("sleep", 60)
    found = snapshot("--pid", target.pid, "--duration", 0.5)
    (listed,) = found["processes"]
    assert (listed["command"], listed["cpu_pct"], listed["profile"]) == (["sleep", "60"], 0, None)
    assert listed["profile_state"] == source(found, "stacks")["state"] == "unavailable"
    assert "Not a Python process" in listed["profile_detail"]


def test_a_target_that_exits_is_named_and_the_rest_goes_on(programs):
    target = programs.sleeper()
    watcher = programs.watcher("--pid", target.pid)
    until(watcher, lambda found: found["processes"][0]["profile"])
    target.kill()
    after = until(watcher, lambda found: not found["processes"])
    assert f"PID {target.pid} has exited" in source(after, "stacks")["detail"]
    assert after["host"]["memory_total_bytes"] > 0


def test_a_measurement_ends_with_its_target(programs):
    target = programs.sleeper()
    measuring = programs.start(MLTOP, "--json", "--pid", target.pid, "--duration", 3000)
    eventually(lambda: "py-spy" in programs.descendants(measuring).values())
    target.kill()
    assert source(json.loads(measuring.stdout.read()), "stacks")["state"] == "unavailable"
    assert measuring.wait() == 0


def test_a_target_that_execs_python_is_sampled_again(programs):
    script = f"import os, sys; print(flush=True); input(); os.execv(sys.executable, ['python', '-c', {SPIN!r}])"
    target = programs.ready(sys.executable, "-c", script)
    watcher = programs.watcher("--pid", target.pid)
    until(watcher, lambda found: found["processes"][0]["profile"])
    target.stdin.write(b"\n")
    target.stdin.flush()
    until(watcher, lambda found: "wait" in [op["name"] for op in found["processes"][0]["profile"]["ops"]], most=40)


def test_a_target_that_execs_another_program_says_so(programs):
    target = programs.ready(
        sys.executable, "-c", "import os; print(flush=True); input(); os.execlp('sleep', 'sleep', '60')"
    )
    watcher = programs.watcher("--pid", target.pid)
    until(watcher, lambda found: found["processes"][0]["profile"])
    target.stdin.write(b"\n")
    target.stdin.flush()
    found = until(watcher, lambda found: found["processes"][0]["profile_state"] == "unavailable")
    assert "Not a Python process" in found["processes"][0]["profile_detail"]
    until(watcher, lambda found: found["processes"][0]["command"] == ["sleep", "60"])
