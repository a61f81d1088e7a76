import pytest
from msgspec.structs import replace

from mltop.feeds.feed import FeedOptions
from mltop.feeds.replay.excerpt import Excerpt
from mltop.feeds.replay.feed import ReplayFeed
from mltop.recording import text_file, writer
from mltop.recording.limits import RecordingError
from mltop.recording.reader import Recording
from mltop.recording.segment import Segment
from mltop.recording.zstd import zstd
from tests.made_rounds import HOSTS, at, down, during, late, rounds, with_finding
from tests.outputs import made
from tests.recordings import read, record_rounds, save_lines


def flat(written):
    return [each for snapshots in written for each in snapshots]


def read_rounds(path):
    return [snapshots for _, snapshots in Recording(path).rounds()]


def lines_of(folder):
    return [line + b"\n" for path in sorted(folder.iterdir()) for line in Segment(path).lines()]


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(writer, "_SEGMENT_LINES", 10)
    monkeypatch.setattr(text_file, "_PAGE_ROUNDS", 2)


def test_any_round_opens_whole_from_segments_and_from_what_zstd_prints(tmp_path, short_segments):
    written = rounds(11, n1=during(range(7), down), n2=during([5], late))
    folder = record_rounds(tmp_path / "run", written)
    assert [len(Recording(each)) for each in sorted(folder.iterdir())] == [4, 4, 3]
    (tmp_path / "packed").write_bytes(b"".join(lines_of(folder)))
    for path in (folder, tmp_path / "packed", save_lines(tmp_path / "saved", flat(written))):
        recording = Recording(path)
        assert (recording.hosts, read(path)) == (HOSTS, (flat(written), []))
        for position, snapshots in enumerate(written):
            assert recording.position_at(at(position - 0.5)) == position
            assert list(recording.rounds(position, position + 1)) == [(position, snapshots)]


def test_chosen_hosts_make_rounds_of_their_own(tmp_path):
    recording = Recording(record_rounds(tmp_path / "run", rounds(3)))
    chosen = [each for _, each in Excerpt(recording, FeedOptions(timeline=True), hosts=("n2", "n3")).rounds()]
    assert [each.processes for each in flat(chosen)] == [each.processes for own in rounds(3) for each in own[1:]]
    assert read(save_lines(tmp_path / "saved", flat(chosen))) == (flat(chosen), [])


@pytest.mark.parametrize("store", [bytes, zstd.compress])
def test_a_torn_last_round_is_left_out_and_other_missing_lines_count_as_not_reached(tmp_path, store):
    lines = save_lines(tmp_path / "a", flat(rounds(4))).read_bytes().splitlines(keepends=True)
    (tmp_path / "a").write_bytes(store(b"".join(lines[2:7] + lines[8:11])))
    reached = [[each.host.name for each in snapshots if each.reached] for snapshots in read_rounds(tmp_path / "a")]
    assert reached == [["n3"], ["n1", "n2", "n3"], ["n1", "n3"]]
    snapshots, losses = read(tmp_path / "a")
    assert (snapshots[0].host.name, snapshots[0].interval_s, snapshots[0].gpus) == ("n1", 0, ())
    assert losses == ["The last round lacks the lines of some hosts, and is left out."]
    (tmp_path / "a").write_bytes(store(lines[0]))
    with pytest.raises(RecordingError, match="no complete round"):
        Recording(tmp_path / "a")


def test_a_round_that_is_being_written_appears_once_it_is_whole(tmp_path):
    written = flat(rounds(2))
    recording = Recording(save_lines(tmp_path / "a", written[:4]))
    assert len(recording) == 1
    save_lines(tmp_path / "a", written)
    recording.refresh()
    assert ([each for _, each in recording.rounds()], recording.losses) == (rounds(2), [])


def test_lines_of_another_run_are_not_taken_for_these_hosts(tmp_path):
    others = [*flat(rounds(1, ("a", "b"))), made.snapshot()]
    snapshots, losses = read(save_lines(tmp_path / "a", [*flat(rounds(2)), *others]))
    assert (snapshots, "other hosts" in losses[0]) == (flat(rounds(2)), True)


def test_the_outline_has_any_hosts_findings_and_no_old_figures(tmp_path):
    def idle(snapshot, _):
        return replace(snapshot, gpus=(made.gpu(0, util_pct=0),))

    written = rounds(3, ("n1", "n2"), n1=idle, n2=lambda each, second: [each, with_finding(each), late(each)][second])
    recording = Recording(record_rounds(tmp_path / "run", written))
    assert (recording.levels, recording.alarms) == ("440", " W ")


def test_a_host_that_is_back_gets_its_details_at_once(tmp_path):
    def crowded(snapshot, second):
        snapshot = replace(snapshot, processes=(*snapshot.processes, made.process(7), made.process(8)))
        return late(snapshot) if second == 12 else snapshot

    ages = [each[0].details_age_s for each in read_rounds(record_rounds(tmp_path / "run", rounds(15, n1=crowded)))]
    assert ages[13:] == [0, 1]


def test_a_round_that_no_reader_would_take_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_ROUND_BYTES", 1000)
    with pytest.raises(RecordingError, match="fewer hosts"):
        record_rounds(tmp_path / "run", rounds(1))


def test_a_replay_shows_whole_rounds_and_the_past_of_the_host_that_is_looked_at(tmp_path, short_segments):
    written = rounds(30)
    feed = ReplayFeed(Excerpt(Recording(record_rounds(tmp_path / "run", written)), FeedOptions(timeline=True)))
    player, position = feed.player, 0
    player.set_paused(paused=True)
    for now, (host, count) in enumerate([("n2", 20), ("n2", 1), ("n2", -3), ("n3", 0), (None, 5), ("n1", -22)]):
        feed.look_at(host)
        player.seek("snapshots", count)
        player.advance(now)
        position += count
        assert player.showing.snapshots == written[position]
        player.advance(now + 0.5)
        for seat, name in enumerate(HOSTS):
            past = written[0 if name == host else position : position + 1]
            assert list(player.showing.history_of(name).snapshots) == [each[seat] for each in past]
