"""`mltop watch`. Its jobs are small programs, since what matters here is their process, not their model."""

import json
import os
import re
import resource
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from mltop import hook
from mltop.cli import watch
from mltop.feeds.feed import FeedError
from tests import needs
from tests.running import MLTOP, eventually, run

pytestmark = pytest.mark.live

# It prints each signal that it gets, and exits with the status that it reads.
LISTENER = """
import os, signal, sys
for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), lambda number, _: os.write(1, b"%d\\n" % number))
exec(sys.argv[1])
print(os.getpid(), flush=True)
sys.exit(int(input()))
"""


class Watched:
    def __init__(self, programs, *options, first="", **popen):
        command = MLTOP, "watch", "--no-stacks", *options, "--", sys.executable, "-c", LISTENER, first
        self.mltop = programs.start(*command, **{"stderr": subprocess.PIPE} | popen)
        self.job = psutil.Process(int(self.mltop.stdout.readline()))
        eventually(lambda: len(psutil.Process(self.mltop.pid).children()) == 4)
        programs.end_descendants(self.mltop)
        self.children = sorted(psutil.Process(self.mltop.pid).children(), key=lambda each: each.pid)
        self.watcher = eventually(lambda: next((each for each in self.children if each.num_threads() > 1), None))

    def heard(self):
        return int(self.mltop.stdout.readline())

    def signal_all(self, number):
        """As Slurm does to a step."""
        for pid in (self.mltop.pid, *(each.pid for each in self.children)):
            os.kill(pid, number)

    def end(self, status):
        out, error = self.mltop.communicate(b"%d\n" % status, timeout=60)
        assert (self.mltop.returncode, out) == (status, b"")
        assert b"Traceback" not in (error or b"")
        return (error or b"").decode()


def program(tmp_path, text):
    (path := tmp_path / "notify").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_the_job_starts_as_under_run_and_a_quiet_one_gets_a_short_report(tmp_path):
    look = (
        "grep ^Sig[BI] /proc/self/status; ls /proc/self/fd; env -u MLTOP_ERRORS; cut -d' ' -f5,6 /proc/self/stat; cat"
    )

    def unusual():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    with open(os.devnull) as extra:
        given = {"input": "typed", "text": True, "capture_output": True, "pass_fds": [extra.fileno()]}
        given |= {"preexec_fn": unusual, "env": {"PATH": os.defpath, "TMPDIR": str(tmp_path)}}
        alone, watched = (subprocess.run([MLTOP, each, "bash", "-c", look], **given) for each in ("run", "watch"))
    assert (watched.returncode, watched.stdout) == (0, alone.stdout)
    lines = watched.stderr.splitlines()
    assert len(lines) <= 8 and all(each.startswith("mltop:") for each in lines)
    assert "finished" in watched.stderr and "Could not tell" not in watched.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("into_file", [False, True], ids=["pipe", "file"])
def test_a_job_that_dies_at_once_is_explained_and_notified(tmp_path, into_file):
    (script := tmp_path / "train.py").write_text("print('starting')\nimport no_such_module\n")
    (log := tmp_path / "log").write_text("an earlier run\nSegmentation fault (core dumped)\n")
    notify = program(tmp_path, f"cat >> {tmp_path}/told; echo chatter")
    options = "--json", "--report", tmp_path / "report", "--on-finding", notify, "-o", tmp_path / "run"
    with log.open("a") as file:
        command = [MLTOP, "watch", *options, "--", needs.python("3.8"), script]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=file if into_file else subprocess.PIPE)
    assert (done.returncode, done.stdout) == (1, b"starting\n")
    report = json.loads((tmp_path / "report").read_text())
    (found,) = report["findings"]
    assert (found["kind"], found["site"]) == ("crashed", f"{script}:2")
    assert (found["ending"]["error_type"], found["ending"]["exit_code"]) == ("ModuleNotFoundError", 1)
    assert json.loads((tmp_path / "told").read_text())["id"] == found["id"]
    if into_file:
        assert log.read_text().splitlines()[found["lines"][0]["number"] - 1].startswith("ModuleNotFoundError")
    else:
        recorded = json.loads(run("why", "--json", tmp_path / "run").stdout)
        assert (recorded.keys(), recorded["endings"]) == (report.keys(), report["endings"])


def test_a_fatal_signal_is_raised_again_without_a_second_core(tmp_path):
    def with_cores():
        resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    command = [MLTOP, "watch", "--json", "sh", "-c", "ulimit -c 0; kill -SEGV $$"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=tmp_path, preexec_fn=with_cores) as child:
        (ending,) = json.loads(child.stderr.read())["endings"]
        ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert (ended.si_code, ended.si_status) == (os.CLD_KILLED, signal.SIGSEGV)
    assert (ending["outcome"], ending["signal"]) == ("crashed", "SIGSEGV")


def test_a_missing_command_ends_as_in_a_shell():
    done = run("watch", "--", "no-such-program")
    assert (done.returncode, done.stdout) == (127, "")
    assert done.stderr.startswith("mltop: cannot run no-such-program: No such file or directory\n")


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--report", "missing/report", "-o", "run"], 1, "cannot write missing/report"),
        (["-o", "/proc/run"], 1, "cannot write to /proc/run"),
        (["--on-finding", "echo hello"], 2, "without arguments"),
        (["--fail-on", "warning"], 2, "--fail-on does not go with a command"),
    ],
)
def test_what_cannot_work_is_refused_before_the_job_starts(tmp_path, monkeypatch, options, status, words):
    monkeypatch.chdir(tmp_path)
    done = run("watch", *options, "--", "touch", "started")
    assert (done.returncode, words in done.stderr, list(tmp_path.iterdir())) == (status, True, [])


@pytest.mark.parametrize("first", ["", "os.setsid()"], ids=["in the group", "apart"])
def test_each_signal_reaches_the_job_once(programs, first):
    watched = Watched(programs, first=first)
    pid = watched.mltop.pid
    senders = {
        signal.SIGINT: lambda number: os.killpg(pid, number),
        signal.SIGHUP: lambda number: os.kill(pid, number),
        signal.SIGUSR1: watched.signal_all,
    }
    for number, send in senders.items():
        send(number)
        assert watched.heard() == number
        os.kill(pid, signal.SIGUSR2)  # it is passed on after any duplicate would be
        assert watched.heard() == signal.SIGUSR2
    assert "status 7" in watched.end(7)


def test_slurms_sigterm_brings_the_report_while_the_job_still_runs(programs, tmp_path):
    log, report = tmp_path / "slurm-7.out", tmp_path / "report"
    with log.open("a") as file:
        options = "--json", "--report", report, "--on-finding", program(tmp_path, f"cat >> {tmp_path}/told")
        watched = Watched(programs, "-i", 60, *options, stderr=file)
        print("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-01T04:00:00 DUE TO TIME LIMIT ***", file=file)
    watched.signal_all(signal.SIGTERM)
    assert watched.heard() == signal.SIGTERM
    eventually(lambda: report.read_text().endswith("\n"))
    (ending,) = json.loads(report.read_text())["endings"]
    assert (ending["outcome"], ending["cause"], ending["running"]) == ("killed", "time_limit", True)
    watched.end(0)
    (ending,) = json.loads(report.read_text())["endings"]
    assert (ending["cause"], ending["running"]) == ("time_limit", False)
    assert json.loads((tmp_path / "told").read_text())["kind"] == "killed"


def test_the_job_and_its_status_outlive_the_watcher(programs):
    watched = Watched(programs)
    watched.watcher.kill()
    assert b"the job goes on" in watched.mltop.stderr.readline()
    watched.mltop.send_signal(signal.SIGUSR1)
    assert watched.heard() == signal.SIGUSR1
    assert watched.end(3) == ""


def test_the_job_and_the_report_outlive_the_supervisor(programs, tmp_path):
    watched = Watched(programs, "--json", "-i", 0.2, env={"TMPDIR": str(tmp_path)})
    watched.mltop.kill()
    watched.mltop.wait()
    watched.job.send_signal(signal.SIGUSR1)
    assert watched.heard() == signal.SIGUSR1
    watched.mltop.stdin.write(b"0\n")
    watched.mltop.stdin.flush()
    assert "run" in json.loads(watched.mltop.stderr.read())
    assert not list(tmp_path.iterdir())


def test_a_full_disk_and_closed_streams_leave_the_status_alone():
    done = run("watch", "--report", "/dev/full", "--", "sh", "-c", "exit 5")
    assert done.returncode == 5 and "No space left" in done.stderr and "status 5" in done.stderr
    closed = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh"]
    assert run("watch", "sh", "-c", "test -e /proc/$$/fd/2 || exit 5", prefix=closed).returncode == 5


def test_a_job_keeps_its_terminal(terminal):
    shell = terminal(100, 50)
    script = (
        "import pdb, sys; pdb.Pdb(nosigint=True).set_trace()\nwhile True: print('got', sys.stdin.readline().upper())"
    )
    (path := shell.folder / "train.py").write_text(script)
    shell.type(f"{MLTOP} watch --no-stacks -- {sys.executable} {path}\n")
    shell.wait_for(r"^\(Pdb\)")
    shell.type("print('py' + 'thon')\n")
    shell.wait_for("^python\n\\(Pdb")
    shell.type("continue\none\n")
    shell.wait_for("got ONE")
    shell.press("C-z")
    shell.wait_for("Stopped")
    shell.type("fg\ntwo\n")
    shell.wait_for("got TWO")
    shell.press("C-c")
    shell.wait_for(r"^mltop: .*killed[\s\S]*^\$$")
    shell.type("echo status=$?\n")
    shell.wait_for("status=130")


def test_an_interrupted_watch_of_a_pid_reports_and_records(programs, tmp_path):
    job = programs.sleeper()
    watch = programs.start(MLTOP, "watch", "--pid", job.pid, "--json", "-i", 0.2, "-o", tmp_path / "run", "--no-stacks")
    eventually(lambda: any(each.stat().st_size for each in tmp_path.glob("run/*")))
    watch.send_signal(signal.SIGINT)
    report = json.loads(watch.stdout.read())
    assert (watch.wait(), job.poll()) == (130, None)
    assert [member["pid"] for each in report["run"]["jobs"] for member in each["members"]] == [job.pid]
    assert json.loads(run("why", "--json", tmp_path / "run").stdout)["run"]["end"] == report["run"]["end"]


@pytest.mark.parametrize("version", ["3.8", "3.14"])
def test_the_hook_saves_only_an_uncaught_exception_and_changes_nothing(tmp_path, version):
    caught = "import code; code.InteractiveInterpreter().runsource('1 / 0')"

    def ends(script, folder):
        hooked = {"PYTHONPATH": os.path.dirname(hook.__file__), "MLTOP_ERRORS": str(folder)} if folder else {}
        done = subprocess.run([needs.python(version), "-c", script], env=hooked, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    for script in (
        caught,
        "raise KeyboardInterrupt",
        "raise SystemExit(3)",
        "import sys; sys.excepthook = lambda *_: print('own'); {}[7]",
    ):
        assert ends(script, None) == ends(script, tmp_path) == ends(script, tmp_path / "gone")
    (saved,) = (each.read_text() for each in tmp_path.iterdir())
    assert saved.startswith("Traceback (most recent call last):\n") and saved.endswith("KeyError: 7\n")


def test_a_watch_of_a_pid_ends_with_its_job_and_fails_on_its_crash(programs, tmp_path):
    with (tmp_path / "log").open("w") as log:
        job = programs.sleeper(stderr=log)
    options = "--fail-on", "critical", "-i", 0.2, "-o", tmp_path / "run", "--no-stacks"
    watch = programs.start(MLTOP, "watch", "--pid", job.pid, *options)
    eventually(lambda: any(each.stat().st_size for each in tmp_path.glob("run/*")))
    job.stdin.close()
    lines = watch.stdout.read().decode().splitlines()
    assert watch.wait() == 3
    assert any(re.match(r"[-\d]+ [:\d]+  CRITICAL  crashed: .* raised EOFError", each) for each in lines)
    assert "CRITICAL  crashed" in lines


@pytest.mark.parametrize(
    ("options", "quiet"), [((), (5, 1)), (("-i", "1"), (None, 1)), (("--sample-budget", "25"), (5, None))]
)
def test_an_option_that_is_given_holds_in_quiet_mode_too(monkeypatch, options, quiet):
    def open_feed(target):
        raise FeedError(target.quiet_interval_s, target.quiet_budget_pct)

    monkeypatch.setattr(watch, "open_feed", open_feed)
    assert CliRunner().invoke(watch.watch, options).exception.args == quiet
