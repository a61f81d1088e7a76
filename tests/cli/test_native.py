import asyncio
import contextlib
import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from mltop.collectors.stacks.native_guard import read_status
from mltop.feeds.demo.feed import DemoFeed
from mltop.feeds.feed import FeedError, FeedOptions
from mltop.feeds.local import open_local_feed
from mltop.model.native import NATIVE_WARNING
from tests import needs
from tests.jobs.truth import marked_site
from tests.running import JOBS, MLTOP, Programs, eventually, process, run, until
from tests.standin.cuda import SimulatedNode

pytestmark = pytest.mark.live


def capture(pid, duration_s, **options):
    done = run("--json", "--native", "--pid", pid, "--duration", duration_s, **options)
    assert done.returncode == 0
    return json.loads(done.stdout), done.stderr


def share(profile, **wanted):
    return sum(op["pct"] for op in profile["ops"] if wanted.items() <= op.items())


def gone(child):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    with Programs() as programs:
        timers = tmp_path_factory.mktemp("job") / "timers"
        job = programs.job("train.py", timers)
        job.timers = timers
        yield job


def test_it_opens_up_backward(trainer):
    found, messages = capture(trainer.pid, 5)
    (listed,) = found["processes"]
    profile, site = listed["profile"], marked_site("train.py", "backward")
    assert messages == f"mltop: {NATIVE_WARNING}\nmltop: Capturing PID {trainer.pid} for 5 s.\n"
    assert (listed["native"]["state"], listed["native"]["profile"]) == ("ok", profile)
    assert listed["native"]["paused_s"] > 0
    assert share(profile, phase="backward", source="native", site=site) > profile["phases"]["backward"] / 2
    assert any((op["module"] or "").endswith("Backward0") for op in profile["ops"])
    assert sum(profile["phases"].values()) == pytest.approx(100)


def test_a_device_thread_refines_the_training_threads_backward(programs, tmp_path):
    with SimulatedNode(tmp_path, matmul=1e-4) as node:
        (fault := tmp_path / "fault").write_text("slow-backward 0")
        (pid,) = node.start(programs, "cuda_train.py", "single", env={"FAULT": fault})
        profile = capture(pid, 3)[0]["processes"][0]["profile"]
    assert profile["thread"] == "MainThread"
    assert share(profile, phase="backward", site=marked_site("cuda_train.py", "slow-backward")) > 70


def test_a_launchers_pid_takes_the_first_rank_and_shows_its_waits(programs, tmp_path):
    rank = shlex.join([sys.executable, str(JOBS / "late_peer.py"), str(tmp_path / "store")])
    script = programs.ready(
        "sh", "-c", f"RANK=1 {rank} & RANK=0 {rank}; true", env={"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    )
    found, messages = capture(script.pid, 4)
    (taken,) = (each for each in found["processes"] if each["native"])
    assert taken["rank"] == 0
    assert f"PID {taken['pid']} (rank 0)" in messages
    smallest_first = reversed(taken["profile"]["ops"])  # a line's largest op is the one that stays
    waits = {op["site"]: op["name"] for op in smallest_first if op["phase"] == "communication"}
    assert waits[marked_site("late_peer.py", "gradients")] == "all_reduce"
    assert marked_site("late_peer.py", "loss") in waits


class TestTheJobIsNeverLeftFrozen:
    """Each blow falls while the sampler holds the job still, which it does for long when it loads symbols."""

    @pytest.fixture
    def holding(self, trainer):
        def start(duration_s=60):
            command = [MLTOP, "--json", "--native", f"--pid={trainer.pid}", f"--duration={duration_s}"]
            # A group of its own in our session, as a shell gives it. The kernel drops Ctrl-Z for any other.
            mltop = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=os.setpgrp)
            cleanup.enter_context(mltop)
            cleanup.callback(mltop.kill)
            sampler = psutil.Process(eventually(lambda: int(read_status(trainer.pid)["TracerPid"])))
            return mltop, sampler.parent(), sampler

        with contextlib.ExitStack() as cleanup:
            yield start
        eventually(lambda: read_status(trainer.pid)["TracerPid"] == "0")

    def assert_released(self, trainer, *children, within_s=10):
        eventually(lambda: all(map(gone, children)), within_s)
        written = trainer.timers.stat().st_size
        eventually(lambda: trainer.timers.stat().st_size > written)

    def outcome(self, mltop):
        return json.loads(mltop.stdout.read())["processes"][0]["native"]

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
    def test_when_mltop_ends(self, trainer, holding, number):
        mltop, guard, sampler = holding()
        mltop.send_signal(number)
        self.assert_released(trainer, guard, sampler)

    @pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGSTOP], ids=["Ctrl-Z", "SIGSTOP"])
    def test_when_mltops_group_is_stopped_the_capture_still_ends(self, trainer, holding, number):
        mltop, guard, sampler = holding(duration_s=1.5)
        os.killpg(mltop.pid, number)
        self.assert_released(trainer, guard, sampler, within_s=40)
        assert psutil.Process(mltop.pid).status() == psutil.STATUS_STOPPED
        mltop.send_signal(signal.SIGCONT)
        assert self.outcome(mltop)["state"] == "ok"

    def test_when_the_sampler_is_stopped_while_mltop_is_too(self, trainer, holding):
        mltop, guard, sampler = holding()
        mltop.send_signal(signal.SIGSTOP)
        sampler.suspend()
        self.assert_released(trainer, guard, sampler)
        mltop.send_signal(signal.SIGCONT)
        outcome = self.outcome(mltop)
        assert (outcome["state"], outcome["profile"]) == ("failed", None)
        assert "The sampler was suspended" in outcome["detail"]

    def test_when_its_guard_is_stopped_as_well(self, trainer, holding):
        mltop, guard, sampler = holding()
        mltop.send_signal(signal.SIGSTOP)
        guard.suspend()
        sampler.suspend()
        self.assert_released(trainer, guard, sampler)
        mltop.send_signal(signal.SIGCONT)
        assert "guard was suspended" in self.outcome(mltop)["detail"]

    def test_when_nobody_reads_the_output(self, trainer, programs):
        watcher = programs.watcher("--native", "--pid", trainer.pid, "--duration", 4, stderr=subprocess.DEVNULL)
        fcntl.fcntl(watcher.stdout, fcntl.F_SETPIPE_SZ, 4096)
        sampler = psutil.Process(eventually(lambda: int(read_status(trainer.pid)["TracerPid"])))
        self.assert_released(trainer, sampler, within_s=40)
        assert watcher.poll() is None
        until(watcher, lambda found: found["processes"][0]["native"]["state"] == "ok")

    def test_but_it_stays_stopped_when_its_owner_stops_it(self, trainer, holding):
        mltop, guard, sampler = holding()
        trainer.send_signal(signal.SIGSTOP)
        try:
            assert "the job was stopped" in self.outcome(mltop)["detail"]
            assert gone(guard) and gone(sampler)
            assert psutil.Process(trainer.pid).status() == psutil.STATUS_STOPPED
        finally:
            trainer.send_signal(signal.SIGCONT)
        self.assert_released(trainer)


def test_a_job_that_is_already_stopped_is_left_alone(programs):
    job = psutil.Process(programs.sleeper().pid)
    job.suspend()
    eventually(lambda: job.status() == psutil.STATUS_STOPPED)
    time.sleep(0.2)
    switches = job.num_ctx_switches()
    found, messages = capture(job.pid, 20)
    assert found["processes"][0]["native"]["state"] == "unavailable"
    assert f"kill -CONT {job.pid}" in messages
    assert (job.status(), job.num_ctx_switches()) == (psutil.STATUS_STOPPED, switches)


def test_another_pid_namespace_gets_its_remedy(programs):
    needs.namespaces()
    outer = programs.ready("unshare", "--pid", "--fork", sys.executable, "-c", "print(flush=True); input()")
    (inner,) = programs.descendants(outer)
    native = process(capture(inner.pid, 20)[0], inner.pid)["native"]
    assert native["state"] == "unavailable"
    assert native["detail"].endswith("mltop --pid 1 --native")


def test_another_users_process_needs_sudo(programs):
    needs.root()
    target = programs.ready(sys.executable, "-c", "import os; os.setuid(54321); print(flush=True); input()")
    unprivileged = [needs.program("setpriv"), "--securebits=+noroot", "--inh-caps=-all"]
    native = capture(target.pid, 20, prefix=unprivileged)[0]["processes"][0]["native"]
    assert native["state"] == "denied"
    assert "Run: sudo" in native["detail"]


def test_a_target_that_is_not_python_says_so(programs):
    assert "No native capture: Not a Python process" in capture(programs.start("sleep", 60).pid, 20)[1]


async def test_a_feed_runs_one_capture_at_a_time_and_keeps_the_result(programs):
    options = FeedOptions(pids=(programs.sleeper().pid,), interval_s=0.1, native_s=1.5)
    feed = open_local_feed(options)
    async with contextlib.aclosing(feed.rounds()) as rounds:

        async def latest():
            return (await anext(rounds))[0].processes[0]

        key = (await latest()).key
        await asyncio.to_thread(feed.capture_native, key)
        with pytest.raises(FeedError, match="already running"):
            feed.capture_native(key)
        while (native := (await latest()).native).state == "running":
            assert 0 <= native.remaining_s < 5
        assert (native.state, native.remaining_s) == ("ok", None)
        assert (await latest()).native.profile.age_s > native.profile.age_s
        feed.capture_native(key)
        assert (await latest()).native.state == "running"


def test_the_demo_has_nothing_to_capture():
    feed = DemoFeed(FeedOptions())
    with pytest.raises(FeedError, match="simulated"):
        feed.capture_native((1, None))


@pytest.mark.parametrize("options", [None, "--no-stacks", "--demo", "--format=gpustat", "--duration=121"])
def test_wrong_usage(programs, options):
    done = run("--json", "--native", *([options, "--pid", programs.sleeper().pid] if options else []))
    assert (done.returncode, done.stdout) == (2, "")
    assert "native" in done.stderr and NATIVE_WARNING not in done.stderr
