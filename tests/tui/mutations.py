"""Saved snapshots with values that mltop never writes, and every screen drawn from them."""

import json
import random

from rich.cells import cell_len

from mltop.feeds.feed import FeedOptions
from mltop.feeds.replay.excerpt import Excerpt
from mltop.feeds.replay.feed import ReplayFeed
from mltop.model.codec import encode
from mltop.outputs.text.once import draw_once
from mltop.recording.reader import Recording
from mltop.tui.captures import Captures
from mltop.tui.context import Context
from mltop.tui.replay.playback import Replay
from mltop.tui.screens.evidence import screen_for
from mltop.tui.screens.findings import FindingsScreen
from mltop.tui.screens.gpu import GpuScreen
from mltop.tui.screens.help import HelpScreen
from mltop.tui.screens.network import NetworkScreen
from mltop.tui.screens.overview import OverviewScreen
from mltop.tui.screens.process.screen import ProcessScreen
from mltop.tui.settings import Settings
from mltop.views.palette import Palette

TEXTS = ["", " ", "\x1b]0;x\x07\x1b[2J\x9b", "[/b][red]{0}%s", "語\u202e\n" * 30, "launcher", "loader", "data", "ok"]
TEXTS += ["critical", "stalled", "down", "9" * 30]
INTEGERS = [0, 0, 1, -1, 3, -(10**19), 10**19, 48190, 48214]
FLOATS = [0.0, 0.0, -1.0, 1e-99, 1e19, -1e19, 250.0]
TIMES = ["1970-01-02T00:00:00Z", "2999-01-01T00:00:00+14:00", "2026-01-15T11:00:00Z"]
# The reader refuses a snapshot for most other values of these, and then no screen would see the rest.
CHECKED = {"schema": [1], "interval_s": [0, 1e-99, 9e7], "pct": [0, 101], "start_s": [-9e7, 9e7], "frames": []}
CHECKED |= {"unseen_s": []}
CHECKED |= {"duration_s": [0, 9e7], "phases": [{}, {"data": 0}, {TEXTS[2]: 100}, {"data": 101, "[/]": 101}]}
OPTIONAL = {"profile", "rank", "job", "world_size", "user", "uuid", "nccl", "util_pct", "cpu_pct", "step_s", "site"}
OPTIONAL |= {"progress", "settings", "step", "total_steps", "eta_s", "loss", "loss_finite"}


def mutate(value, chance, rng, key=""):
    hit = rng.random() < chance
    if key in CHECKED:
        if key == "frames" and value and isinstance(value[0], dict):
            return [mutate(each, chance, rng) for each in value]
        return rng.choice(CHECKED[key]) if hit and CHECKED[key] else value
    if isinstance(value, dict):
        optional = (name for name in value if name.endswith(("_per_s", "_bytes", "_w", "_c")) or name in OPTIONAL)
        dropped = {name for name in optional if rng.random() < chance / 2}
        return {name: mutate(each, chance, rng, name) for name, each in value.items() if name not in dropped}
    if isinstance(value, list):
        items = [mutate(each, chance, rng, key) for each in value]
        return rng.choice([[], items[:1], items + items[:2], items[::-1]]) if hit else items
    if not hit or value is None:
        return value
    if isinstance(value, str):
        return rng.choice(TIMES if value.endswith("Z") and value[:2] == "20" else TEXTS)
    return not value if isinstance(value, bool) else rng.choice(INTEGERS if isinstance(value, int) else FLOATS)


def save_mutated(path, snapshots, seed):
    rng = random.Random(seed)
    chance = rng.choice([0.02, 0.1, 0.3])
    lines = [json.loads(encode(each)) for each in snapshots]
    path.write_text("".join(json.dumps(each) + "\n" for each in [lines[0], *(mutate(e, chance, rng) for e in lines)]))
    return path


def draw_everything(path, sizes):
    """Returns the recording's losses."""
    recording = Recording(path)
    feed = ReplayFeed(Excerpt(recording, FeedOptions((48190,), timeline=True, interactive=True)))
    feed.player.seek("share", 1)
    feed.player.advance(0)
    context = Context(feed, Settings(), Replay(feed.player), Palette("256"), Captures())
    snapshot = context.playback.snapshot
    assert all(text.isprintable() for line in draw_once(snapshot, 132, attached=True) for text, _ in line)
    for screen in _screens(context, snapshot):
        for size in sizes:
            draw_exactly(screen, *size)
        for panel in screen.panels:
            screen.zoomed = screen.active = panel
            draw_exactly(screen, *sizes[0])
            panel.move(3)
            draw_exactly(screen, *sizes[0])
    return recording.losses


def _screens(context, snapshot):
    overview, tree = OverviewScreen(context), OverviewScreen(context)
    tree._processes.tree = True
    yield from (overview, tree, FindingsScreen(overview), HelpScreen(context), NetworkScreen(context))
    yield from (GpuScreen(context, gpu.key) for gpu in snapshot.gpus[:1])
    yield ProcessScreen(context, None)
    yield from filter(None, (screen_for(context, each) for each in snapshot.findings[:1]))


def draw_exactly(screen, width, height):
    drawn = screen.paint(width, height).lines
    lines = ["".join(each.text for each in screen.context.palette.segments(line)) for line in drawn]
    assert [cell_len(line) for line in lines] == [width] * height
    assert all(line.isprintable() for line in lines)
