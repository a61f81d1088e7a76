"""`mltop replay`."""

import json
import subprocess

import pytest

from mltop.recording.writer import Writer
from tests.recordings import decode, played, read, record, save_lines
from tests.running import MLTOP, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return record(tmp_path_factory.mktemp("replay") / "run", played())


def test_json_prints_whole_snapshots_with_timelines_on_request(recording):
    lines = run("replay", recording, "--json", "--timeline").stdout.splitlines()
    assert list(map(decode, lines)) == read(recording)[0]

    done = run("replay", recording, "--json", "--since", "5s", "--until", "7s", "--pid", 48190, "--gpu", 3)
    found = list(map(decode, done.stdout.splitlines()))
    assert [each.time for each in found] == [each.time for each in played()[5:8]]
    (rank,) = (each for each in found[0].processes if each.profile)
    assert (rank.rank, rank.profile.timeline, found[0].findings[0].kind) == (3, None, "straggler")


def test_without_a_terminal_it_prints_the_last_snapshot_and_the_losses(tmp_path):
    path = save_lines(tmp_path / "saved", played()[:3])
    path.write_bytes(path.read_bytes()[:-100])
    done = run("replay", path, "--user", "lin", env={"TZ": "UTC"})
    assert done.returncode == 0 and "cut off" in done.stderr
    assert f"{played()[1].time:%H:%M:%S}" in done.stdout and "51002" in done.stdout and "Rank 3" not in done.stdout


@pytest.mark.parametrize(
    ("options", "said"), [(("--since", "1h"), "no snapshot in that time"), (("--pid", 7), "no process with PID 7")]
)
def test_what_is_not_in_the_recording_is_refused(recording, options, said):
    done = run("replay", recording, *options)
    assert done.returncode == 1 and said in done.stderr


def test_head_is_no_error(recording):
    script = 'set -o pipefail; "$0" replay "$1" --json | head -1'
    done = subprocess.run(["bash", "-c", script, MLTOP, recording], capture_output=True)
    assert (done.returncode, done.stderr, json.loads(done.stdout)["schema"]) == (0, b"", 1)


def test_watch_follows_until_the_recording_ends(tmp_path, programs):
    writer = Writer(tmp_path / "run")
    writer.add((played()[0],))
    watcher = programs.start(MLTOP, "replay", tmp_path / "run", "--json", "--watch")
    assert decode(watcher.stdout.readline()).time == played()[0].time
    writer.add((played()[1],))
    writer.close()
    assert [decode(line).time for line in watcher.stdout] == [played()[1].time]
    assert watcher.wait(30) == 0


def test_in_a_terminal_it_follows_and_goes_to_a_typed_time(tmp_path, terminal):
    writer = Writer(tmp_path / "run")
    writer.add((played()[0],))
    tmux = terminal(env={"TZ": "UTC", "NO_COLOR": "1"})
    tmux.run(MLTOP, "replay", tmp_path / "run")
    tmux.wait_for("REPLAY  following")
    for snapshot in played()[1:]:
        writer.add((snapshot,))
    writer.close()
    tmux.wait_for(f"REPLAY  end Jan 15 {played()[-1].time:%H:%M:%S}")
    tmux.type(" gquit\r")
    tmux.wait_for("That is no time")
    tmux.type("\x15-5s\r")
    tmux.wait_for(f"paused Jan 15 {played()[-6].time:%H:%M:%S}")
    tmux.press("q")
    tmux.wait_for("status=0")
