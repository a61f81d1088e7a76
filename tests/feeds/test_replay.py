"""The player, on a clock that the test moves."""

import random
from datetime import timedelta

import pytest
from msgspec.structs import replace

from mltop.feeds.feed import FeedError, FeedOptions
from mltop.feeds.replay.excerpt import Excerpt
from mltop.feeds.replay.feed import ReplayFeed
from mltop.feeds.replay.filter import SnapshotFilter
from mltop.feeds.replay.player import Player
from mltop.model.history import MOST_SNAPSHOTS
from mltop.model.snapshot import Host, Snapshot
from mltop.recording.reader import Recording
from mltop.recording.writer import Writer
from tests.recordings import START, played, record, save_lines


def at(second, **fields):
    return Snapshot(time=START + timedelta(seconds=second), interval_s=1, host=Host(name="node", **fields))


def open_player(path, **bounds):
    return Player(Excerpt(Recording(path), FeedOptions(), **bounds))


def seconds(player):
    return [(each.time - START).total_seconds() for each in player.showing.history.snapshots]


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("replay") / "run", map(at, range(1300)))


def test_it_plays_at_its_speed_and_stays_at_the_end(long_run):
    player = open_player(long_run)
    for now, faster, shown in [
        (0, 0, 0),
        (2.5, 0, 2),
        (3, 3, 2),
        (4.05, 0, 12),
        (5, 9, 12),
        (6, 0, 1299),
        (9, 0, 1299),
    ]:
        if faster:
            player.change_speed(faster)
        player.advance(now)
        assert seconds(player)[-1] == shown


def test_any_move_ends_with_the_history_that_leads_up_to_it(long_run):
    player, chance, position = open_player(long_run), random.Random(1), 0
    player.set_paused(paused=True)
    for now in range(60):
        count = chance.choice([1, 2, 25, 59, 61, 280, 700]) * chance.choice([-1, 1])
        position = min(max(position + count, 0), 1299)
        player.seek(chance.choice(["snapshots", "seconds"]), count)
        player.advance(now)
        assert seconds(player) == list(range(position + 1))[-len(seconds(player)) :]
        if chance.random() < 0.5:
            player.advance(now + 0.5)
            assert seconds(player) == list(range(position + 1))[-MOST_SNAPSHOTS:]


def test_a_held_key_costs_one_read(long_run, monkeypatch):
    player, reads, read = open_player(long_run), [], Recording.rounds
    monkeypatch.setattr(Recording, "rounds", lambda *arguments: reads.append(arguments) or read(*arguments))
    for _ in range(100):
        player.seek("seconds", 10)
    player.advance(0)
    assert (seconds(player)[-1], len(reads)) == (1000, 1)


def test_it_keeps_within_since_and_until(long_run):
    player = open_player(long_run, since=at(700).time, until=at(710).time)
    player.seek("seconds", -300)
    player.seek("seconds", 300)
    player.advance(0)
    assert seconds(player) == list(range(700, 711))


def test_at_the_end_it_follows_the_recorder(tmp_path):
    writer = Writer(tmp_path / "run")
    writer.add((at(0),))
    player = open_player(tmp_path / "run")
    for second in range(1, 6):
        writer.add((at(second),))
    player.advance(0)
    assert (seconds(player)[-1], player.showing.growing) == (5, True)
    writer.close()
    player.advance(1)
    assert (player.showing.growing, player.showing.losses) == (False, ())


def test_it_moves_on_past_absurd_numbers_and_a_clock_that_was_set_back(tmp_path):
    absurd = [at(1, cpu_pct=1e300), at(1, cpu_pct=1e-300), at(1, cpu_count=10**30)]
    player = open_player(save_lines(tmp_path / "saved", [at(0), *absurd, at(900), at(2), at(3)]))
    for now in range(4):
        player.seek("seconds", 10)
        player.advance(now)
    assert seconds(player) == [0, 900, 2, 3]
    assert "a number is out of range" in player.showing.losses[0]


def test_the_feed_refuses_whatever_would_reach_a_process(long_run):
    feed, key = ReplayFeed(Excerpt(Recording(long_run), FeedOptions())).commands("node"), (2**22 + 1, START)
    for act in (feed.capture_native, feed.read_environment, lambda key: feed.send_signal(key, 0)):
        with pytest.raises(FeedError):
            act(key)


def test_the_findings_of_a_job_stay_when_the_chosen_rank_exits():
    whole = played(count=6)[-1]
    straggler = next(each for each in whole.findings if each.kind == "straggler")
    pid = next(each.pid for each in whole.processes if each.rank is not None and each.pid not in straggler.pids)
    chosen = SnapshotFilter(FeedOptions((pid,)))
    chosen.apply(whole)
    after = chosen.apply(replace(whole, processes=tuple(each for each in whole.processes if each.pid != pid)))
    assert (after.processes, straggler in after.findings) == ((), True)
