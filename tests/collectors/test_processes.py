import math
import os
import signal
import time

import psutil
import pytest

from mltop.collectors.processes import collector
from mltop.collectors.processes.descendants import Descendants
from mltop.collectors.processes.stat import read_cpu_wait_s, read_io, read_stat
from mltop.model.units import ranges
from tests.pretenders import Pretenders, tell
from tests.running import eventually

pytestmark = pytest.mark.live

MIB = 2**20
# CPU time, not wall time, so that the amounts hold on a loaded machine.
BURN = "import time\nend = time.process_time() + 0.2\nwhile time.process_time() < end: pass"


def times(ppid, cpu_s, reaped_s):
    return read_stat("/proc/self")._replace(ppid=ppid, cpu_s=cpu_s, reaped_s=reaped_s)


@pytest.fixture
def pretenders(programs, tmp_path):
    return Pretenders(programs, tmp_path)


def amount(pretenders, child, field, action):
    """The least and the most that a rate over the action can add up to."""
    before = time.monotonic()
    pretenders.snapshot()
    began = time.monotonic()
    action()
    ended = time.monotonic()
    rate = getattr(pretenders.process(child), field)
    return rate * (ended - began), rate * (time.monotonic() - before)


def test_rates_are_unknown_at_first_and_then_zero_for_a_process_that_does_nothing(pretenders):
    child = pretenders.start()
    first, second = pretenders.process(child), pretenders.process(child)
    assert (first.children_cpu_pct, first.cpu_wait_pct, first.write_bytes_per_s) == (None, None, None)
    assert (second.children_cpu_pct, second.write_bytes_per_s) == (0, 0)


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run(burner)",
        "kept.append(subprocess.Popen(burner)); os.waitid(os.P_PID, kept[-1].pid, os.WEXITED | os.WNOWAIT)",
        "kept.append(subprocess.Popen(['sh', '-c', '\"$@\"; echo; sleep 600', 'sh', *burner], stdout=-1)); "
        "kept[-1].stdout.readline()",
    ],
    ids=["reaped", "zombie", "reaped by a living child"],
)
def test_a_descendant_that_ran_between_two_ticks_counts_once(pretenders, code):
    child = pretenders.start()
    tell(child, f"import os, subprocess; burner = [sys.executable, '-S', '-c', {BURN!r}]")
    least, most = amount(pretenders, child, "children_cpu_pct", lambda: tell(child, code))

    below = [each.cpu_times() for each in psutil.Process(child.pid).children(recursive=True)]
    true_s = sum(psutil.Process(child.pid).cpu_times()[2:4]) + sum(sum(times[:4]) for times in below)
    assert true_s > 0.15
    assert least / 100 - 0.05 < true_s < most / 100 + 0.05


def test_a_child_that_is_missed_while_it_is_reaped_makes_no_spike():
    descendants, parent, child = Descendants(), os.getpid(), 2**30

    def read(reaped_s, others):
        return descendants.read([parent], {parent: [child]}, {parent: times(1, 0, reaped_s)} | others).get(parent)

    assert [read(0, {child: times(parent, 3600, 0)}), read(0, {}), read(3600, {})] == [3600, None, 3600]


def test_a_reused_pid_is_no_child(programs):
    parent, stranger = programs.sleeper().pid, os.getpid()
    assert Descendants().read([parent], {parent: [stranger]}, {parent: times(stranger, 0, 0)}) == {parent: 0}


def test_a_process_that_shares_its_only_core_waits_for_it(pretenders):
    if read_cpu_wait_s("/proc/self") is None:
        pytest.skip("the kernel keeps no scheduler statistics")
    child, rival, core = pretenders.start(), pretenders.start(), max(os.sched_getaffinity(0))
    assert pretenders.process(child).allowed_cpus == ranges(os.sched_getaffinity(0))
    for each in child, rival:
        os.sched_setaffinity(each.pid, {core})
    tell(child, f"import threading; threading.Thread(target=threading.Event().wait).start(); exec({BURN!r})")
    tell(rival, "import threading; threading.Thread(target=exec, args=('while True: pass', {})).start()")
    pretenders.collector.detailed_pids = {child.pid}
    pretenders.snapshot()
    tell(child, f"exec({BURN!r})")
    found = pretenders.process(child)

    assert (found.allowed_cpus, found.allowed_cpu_count) == (str(core), 1)
    waits = {each.tid: each.cpu_wait_pct for each in found.threads}
    assert 0 < found.cpu_wait_pct <= 100
    assert 0 < waits.pop(child.pid) <= 100
    assert list(waits.values()) == [None]


@pytest.mark.parametrize(("text", "wait_s"), [("7 1500000000 3", 1.5), ("7 0 1", 0), ("0 0 0", None), (None, None)])
def test_a_wait_is_unknown_where_the_kernel_does_not_count_it(tmp_path, text, wait_s):
    if text:
        (tmp_path / "schedstat").write_text(text)
    assert read_cpu_wait_s(str(tmp_path)) == wait_s


def test_writes_count_though_they_reach_no_disk(pretenders):
    child, code = pretenders.start(), f"open('/dev/null', 'wb', buffering=0).write(bytes({MIB}))"
    least, most = amount(pretenders, child, "write_bytes_per_s", lambda: tell(child, code))
    assert least < MIB + 100 and most > MIB - 100


def test_anonymous_memory_leaves_out_what_is_shared(pretenders):
    child = pretenders.start()
    before = pretenders.process(child)
    tell(child, f"kept += [b'x' * {32 * MIB}, mmap.mmap(-1, {32 * MIB})]; kept[-1].write(kept[-2])")
    after = pretenders.process(child)
    assert after.rss_bytes - before.rss_bytes == pytest.approx(64 * MIB, abs=8 * MIB)
    assert after.anonymous_bytes - before.anonymous_bytes == pytest.approx(32 * MIB, abs=8 * MIB)


def test_what_can_leak_in_an_attached_job_and_its_forked_worker(pretenders):
    child = pretenders.start()
    pretenders.collector.detailed_pids = [child.pid]
    tell(child, "import os, time; data = bytearray(b'x') * 2**26; pipe = os.pipe(); shared = mmap.mmap(-1, 2**24)")
    tell(child, "os.fork() or (os.read(pipe[0], 1), data.reverse(), time.sleep(600))")

    def read():
        found = [each.process for each in pretenders.collector.read((), ())]
        return [next(each for each in found if getattr(each, key) == child.pid) for key in ("pid", "ppid")]

    trainer, worker = read()
    assert worker.private_bytes < 16 * MIB < 64 * MIB < worker.anonymous_bytes
    tell(child, "shared.write(bytes(2**24)); kept += [os.dup(0), mmap.mmap(-1, 2**28, mmap.MAP_PRIVATE)]")
    tell(child, "os.write(pipe[1], b'x')")
    eventually(lambda: read()[1].private_bytes >= 64 * MIB)
    after, _ = read()
    assert after.open_files == trainer.open_files + 1 < after.open_files_limit
    assert after.shared_bytes - trainer.shared_bytes >= 15 * MIB
    assert after.allocated_bytes - trainer.allocated_bytes >= 256 * MIB


def fall_asleep(pretenders, pid):
    """Returns once a snapshot has seen it sleep, and the next would reuse that reading."""
    eventually(lambda: psutil.Process(pid).status() == "sleeping")
    pretenders.snapshot()
    pretenders.collector._tracked[pid].examine_at = math.inf  # an old process is examined only every 10 s
    pretenders.snapshot()


def test_a_sleeping_process_is_not_read_again_until_it_runs(pretenders, monkeypatch):
    child, read = pretenders.start(), []
    fall_asleep(pretenders, child.pid)
    monkeypatch.setattr(collector, "read_io", lambda folder: read.append(folder) or read_io(folder))
    asleep = pretenders.process(child)
    assert (asleep.cpu_pct, asleep.state, f"/proc/{child.pid}" in read) == (0, "sleeping", False)

    tell(child, f"kept.append(b'x' * {32 * MIB})")
    assert pretenders.process(child).anonymous_bytes - asleep.anonymous_bytes > 30 * MIB
    assert f"/proc/{child.pid}" in read


def test_a_sleeping_process_shows_at_once_that_it_is_stopped_or_gone(pretenders):
    child = pretenders.start()
    fall_asleep(pretenders, child.pid)
    child.send_signal(signal.SIGSTOP)
    eventually(lambda: psutil.Process(child.pid).status() == "stopped")
    assert pretenders.process(child).state == "stopped"

    child.send_signal(signal.SIGCONT)
    fall_asleep(pretenders, child.pid)
    child.kill()
    eventually(lambda: psutil.Process(child.pid).status() == "zombie")
    assert not pretenders.snapshot().processes


def test_a_sleeping_orphan_gets_its_new_parent_at_once(pretenders):
    child = pretenders.start()
    tell(child, "import os, time; os.fork() or (time.sleep(60), os._exit(0))")
    (orphan,) = psutil.Process(child.pid).children()
    try:
        fall_asleep(pretenders, orphan.pid)
        child.kill()
        eventually(lambda: orphan.ppid() != child.pid)
        assert pretenders.process(orphan).ppid == orphan.ppid()
    finally:
        orphan.kill()
