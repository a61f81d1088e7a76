"""`mltop run`. Not every kernel has Yama, so strace shows what each process asks of it."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from mltop.collectors.relaunch import relaunch_line, was_started_by_run
from tests import needs
from tests.running import MLTOP, run

pytestmark = pytest.mark.live

FAMILY = """
import multiprocessing, os, subprocess, sys
if __name__ == "__main__":
    workers = [multiprocessing.get_context(way).Process(target=int) for way in ("fork", "spawn")]
    for worker in workers:
        worker.start()
        worker.join()
    print(os.getpid(), *(worker.pid for worker in workers))
"""


@pytest.fixture(params=["3.8", "3.14"])
def python(request):
    """Neither has mltop installed."""
    return needs.python(request.param)


def consenting(tmp_path, *command):
    """What the command prints, and the processes that let any other attach."""
    log = tmp_path / "calls"
    done = run("run", "--", *command, prefix=[needs.program("strace"), "-f", "-o", log, "-e", "trace=prctl"])
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout, set(re.findall(r"^(\d+) +prctl\(PR_SET_PTRACER, PR_SET_PTRACER_ANY", log.read_text(), re.M))


def test_every_python_process_consents_forked_workers_too(python, tmp_path):
    (script := tmp_path / "family.py").write_text(FAMILY)
    output, pids = consenting(tmp_path, "sh", "-c", '"$@"; exit', "sh", python, script)
    assert len(pids.intersection(output.split())) == 3


def test_the_command_itself_consents_even_if_it_ignores_the_hook(tmp_path):
    output, pids = consenting(tmp_path, sys.executable, "-I", "-c", "import os; print(os.getpid())")
    assert pids == {output.strip()}


def test_the_job_finds_all_but_the_path_and_sigurg_as_it_would_have(python):
    look = (
        "import sys; before = set(sys.modules) - {'_ctypes', 'sitecustomize'}; import os, signal\n"
        "print(sorted(before), [each for each in sys.path if not each.endswith('/mltop/hook')])\n"
        "print([signal.getsignal(each) for each in signal.valid_signals() - {signal.SIGURG}])\n"
        "print(os.listdir('/proc/self/task')[1:], os.listdir('/proc/self/fd'))"
    )
    alone = subprocess.run([python, "-c", look], capture_output=True, text=True)
    done = run("run", python, "-c", look)
    assert (done.stdout, done.stderr) == (alone.stdout, "")


@pytest.mark.parametrize("own", ["mark = 'theirs'", "import missing", "1 / 0"])
def test_an_existing_sitecustomize_works_or_fails_as_it_would_have(python, tmp_path, own):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nif sys.prefix != {sys.prefix!r}: print('ran'); {own}")
    command = python, "-c", "import sys; print(getattr(sys.modules.get('sitecustomize'), 'mark', None))"
    env = {"PYTHONPATH": str(tmp_path)}
    alone = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    done = run("run", "--", MLTOP, "run", "--", *command, env=env)
    assert (done.returncode, done.stdout, done.stderr) == (0, alone.stdout, alone.stderr)
    assert done.stdout.startswith("ran\n")


def test_a_python_without_ctypes_runs_the_job_all_the_same(tmp_path):
    (tmp_path / "_ctypes.py").write_text("print('tried'); raise OSError('libffi is missing')")
    script = 'PYTHONPATH="$PYTHONPATH:$0" "$1" -c "print(1)"'
    done = run("run", "sh", "-c", script, tmp_path, needs.python("3.8"))
    assert (done.stdout, done.stderr) == ("tried\n1\n", "")


def test_the_process_its_signals_and_its_environment_are_the_commands_own():
    script = 'grep ^Sig[BI] /proc/self/status; env -u PYTHONPATH; printf "%s\\n" "$@"'
    command = ["sh", "-c", script, "sh", "--help", "--", b"\xff"]
    bare = {"env": {"PATH": os.defpath}, "capture_output": True}
    assert subprocess.run([MLTOP, "run", *command], **bare).stdout == subprocess.run(command, **bare).stdout
    with subprocess.Popen([MLTOP, "run", "sh", "-c", "echo $$; kill $$"], stdout=subprocess.PIPE) as child:
        assert (int(child.stdout.read()), child.wait()) == (child.pid, -signal.SIGTERM)


def test_the_exit_status_is_what_a_shell_would_give(tmp_path):
    (script := tmp_path / "no-interpreter-line").write_text("exit 7")
    refused, missing = run("run", script), run("run", "no-such-program")
    assert (refused.returncode, refused.stderr) == (126, f"mltop: cannot run {script}: Permission denied\n")
    assert (missing.returncode, run("run", "").returncode, run("run").returncode) == (127, 127, 2)
    script.chmod(0o755)
    assert run("run", script).returncode == 7


def launched(programs, tmp_path, *command):
    """A rank under a launcher that is not below us, since mltop leaves its own children's commands out."""
    (launcher := tmp_path / "launch.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'import os; print(os.getpid(), flush=True); input()'])"
    )
    shell = programs.start(
        "sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", *command[:-1], sys.executable, launcher, command[-1]
    )
    rank = psutil.Process(int(shell.stdout.readline()))
    shell.wait()
    return rank


@pytest.mark.parametrize("argument", ["x" * 500, "two\nlines"], ids=["long", "lines"])
def test_the_suggested_line_has_the_launchers_command_as_far_as_it_can_be_shown(programs, tmp_path, argument):
    rank = launched(programs, tmp_path, argument)
    assert re.fullmatch(rf"\S+ -m mltop run -- \S+ {tmp_path}/launch.py \.\.\.", relaunch_line(rank))


def test_a_job_that_has_the_hook_is_told_from_one_without(programs, tmp_path):
    assert not was_started_by_run(launched(programs, tmp_path, "argument"))
    assert was_started_by_run(launched(programs, tmp_path, MLTOP, "run", "argument"))


def test_the_suggested_line_names_no_program_for_mltops_own_trial(programs):
    assert relaunch_line(psutil.Process(programs.sleeper().pid)).endswith(" mltop run -- COMMAND")
