"""Programs that are awkward to sample."""

import os
import sys
import textwrap

import pytest

from tests import needs
from tests.recordings import read
from tests.running import run, snapshot, until

pytestmark = pytest.mark.live

LOOP = """
import time

def 読み込み():
    time.sleep(0.03)  # wait

def rest():
    time.sleep(0.01)

print(flush=True)
while True:
    読み込み()
    rest()
"""


def script(folder, text, name="übung.py"):
    (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return folder / name


def profile(pid, *arguments, **options):
    (found,) = snapshot("--pid", pid, "--duration", 2, *arguments, **options)["processes"]
    assert found["profile"], found["profile_detail"]
    return found["profile"]


def check_loop(found, path):
    top = found["ops"][0]
    assert (top["name"], top["site"], top["code"]) == ("sleep", f"{path}:5", "time.sleep(0.03)  # wait")
    assert "読み込み" in [frame["name"] for frame in found["frames"]]


@pytest.mark.parametrize("version", ["3.8", "3.14"])
def test_old_and_new_pythons_with_names_beyond_ascii(programs, tmp_path, version):
    path = script(tmp_path, LOOP)
    check_loop(profile(programs.ready(needs.python(version), path).pid), path)


def test_a_target_in_other_mount_and_pid_namespaces(programs, tmp_path):
    needs.namespaces()
    (tmp_path / "inside").mkdir()
    steps = 'mount -t tmpfs none inside && cp -p übung.py inside && exec "$0" "$PWD/inside/übung.py"'
    script(tmp_path, LOOP)
    command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", steps, sys.executable]
    check_loop(profile(programs.ready(*command, cwd=tmp_path).pid), tmp_path / "inside/übung.py")


@pytest.mark.parametrize("damage", ["edited", "removed", "a pipe"])
def test_source_that_cannot_be_trusted_costs_only_the_op_name(programs, tmp_path, damage):
    path = script(tmp_path, LOOP)
    job = programs.ready(sys.executable, path)
    path.unlink()
    if damage == "edited":
        path.write_text("loss.item()\n" * 20)
        os.utime(path, (2**32, 2**32))
    elif damage == "a pipe":
        os.mkfifo(path)
    found = profile(job.pid)
    top = found["ops"][0]
    assert found["unread_files"] == [str(path)]
    assert (top["name"], top["source"], top["site"], top["code"]) == ("読み込み", "frame", f"{path}:5", None)


def test_very_deep_recursion(programs, tmp_path):
    text = """
    import sys
    sys.setrecursionlimit(5000)
    def down(depth):
        return down(depth - 1) if depth else (print(flush=True), sys.stdin.read())
    down(3000)
    """
    found = profile(programs.ready(sys.executable, script(tmp_path, text)).pid)
    assert len(found["stacks"][0]["frames"]) == 3002
    assert len(found["frames"]) == 2


def test_the_work_is_found_on_another_thread(programs, tmp_path):
    text = """
    import threading, time
    def serve():
        while True:
            time.sleep(0.02)
            sum(range(300_000))
    for number in range(5):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    server = threading.Thread(target=serve, name="server")
    server.start()
    print(flush=True)
    server.join()
    """
    found = profile(programs.ready(sys.executable, script(tmp_path, text)).pid)
    assert (found["thread"], found["ops"][0]["name"], len(found["threads"])) == ("server", "sleep", 7)
    assert next(each for each in found["threads"] if each["name"] == "MainThread")["phases"] == {"idle": 100}


def test_ones_own_rules_name_the_phase(programs, tmp_path):
    rules = script(tmp_path, '[[rules]]\nfunction = "読み込み"\nphase = "data"\nop = "shards"', "mine.toml")
    top = profile(programs.ready(sys.executable, script(tmp_path, LOOP)).pid, "--rules", rules)["ops"][0]
    assert (top["name"], top["phase"], top["rule"]) == ("shards", "data", "mine/1")


def test_a_wrong_rules_file_is_a_usage_error(tmp_path):
    done = run("--json", "--rules", script(tmp_path, '[[rules]]\nid = "x"\nphase = 3', "mine.toml"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "mine.toml: rule 1 (x): " in done.stderr


def test_without_stacks_proc_still_tells_of_threads_and_reads(programs, tmp_path):
    text = """
    import threading, time
    def read():
        with open("/dev/zero", "rb", buffering=0) as zeros:
            while zeros.read(2**20):
                pass
    threading.Thread(target=read, daemon=True).start()
    print(flush=True)
    time.sleep(600)
    """
    job = programs.ready(sys.executable, script(tmp_path, text))
    watcher = programs.watcher("--pid", job.pid, "--no-stacks", "--interval", 0.5)
    (found,) = until(watcher, lambda found: (found["processes"][0]["read_bytes_per_s"] or 0) > 1e7)["processes"]
    main, reader = sorted(found["threads"], key=lambda thread: thread["tid"] != job.pid)
    assert (main["state"], main["cpu_pct"]) == ("sleeping", 0)
    assert reader["cpu_pct"] > 0
    assert found["disk_read_bytes_per_s"] < found["read_bytes_per_s"]


LEAKY = """
import time

print(flush=True)
while True:
    body = f'''to the tracker,
        swordfish {time.sleep(0.01)}'''
    dict(auth=(
        "swordfish", time.sleep(0.01)))
    time.sleep(0.01), "tQ7vXk2LmZp9RwB4"  # the password was swordfish
"""
LEAKY_RULE = """
[[rules]]
line = '"(?P<word>tQ.*)"'
phase = "logging"
op = "send {word}"
"""


def test_no_secret_of_a_running_script_reaches_the_snapshot(programs, tmp_path):
    path, rules = script(tmp_path, LEAKY), script(tmp_path, LEAKY_RULE, "rules.toml")
    target = programs.ready(sys.executable, path, "--db-pw", "swordfish", "-x", "tQ7vXk2LmZp9RwB4")
    found = snapshot("--pid", target.pid, "--duration", 1, "--rules", rules)
    assert "swordfish" not in str(found) and "tQ7v" not in str(found)
    assert {(op["name"], op["code"]) for op in found["processes"][0]["profile"]["ops"]} >= {
        ("sleep", "f'''***{time.sleep(0.01)}'''"),
        ("sleep", '"***", time.sleep(0.01)))'),
        ("send ***", 'time.sleep(0.01), "***"  # ***'),
    }


def test_a_rule_that_backtracks_does_not_hold_up_a_recording(programs, tmp_path):
    path = script(tmp_path, f"import time\nprint(flush=True)\nwhile True:\n    {'a' * 80} = time.sleep(0.01)")
    rules = script(tmp_path, "[[rules]]\nline = '(a+)+$'\nphase = 'data'", "slow.toml")
    target = programs.ready(sys.executable, path)
    done = run("record", "--pid", target.pid, "--duration", 2, "--rules", rules, "-o", tmp_path / "run", timeout=60)
    last = read(tmp_path / "run")[0][-1]
    assert (done.returncode, last.processes[0].profile.ops[0].name) == (0, "sleep")
    assert last.source("rules").detail.startswith("Rule slow/1 is turned off")
    assert "Rule slow/1 is turned off" in run("why", tmp_path / "run").stdout
