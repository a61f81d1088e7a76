"""What the commands make of the demo. Unlike a stored recording, it goes through the analysis and the diagnosis."""

import functools

import pytest
from msgspec.structs import replace

from mltop.feeds.cluster.hub_diagnosis import HubDiagnosis
from mltop.feeds.demo.feed import DemoFeed
from mltop.feeds.demo.network import address_of
from mltop.feeds.demo.scenes import SCENES
from mltop.feeds.demo.script import NodeRank
from mltop.feeds.feed import FeedOptions
from mltop.model.snapshot import Remote, Source
from tests.golden.harness import check, digest, json_outline, mltop
from tests.recordings import START, record_rounds


def slow_except(scenes, quick):
    """Mark most scenes as slow: each takes two seconds of CPU for each host."""
    return [pytest.param(scene, marks=() if scene in quick else pytest.mark.slow) for scene in scenes]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def recorded():
    """Return a function that records a scene once, and returns its path."""

    @functools.cache
    def record(scene):
        assert mltop("record", "--demo", scene, "--duration", 4, "-o", scene) == ""
        return scene

    return record


def outputs_of(recording):
    return {
        "why": mltop("why", recording),
        "why --json": json_outline(mltop("why", recording, "--json"), digested=["snapshots", "run"]),
        "replay": mltop("replay", recording),
        "replay --json": digest(mltop("replay", recording, "--json", "--timeline")),
    }


@pytest.mark.parametrize("scene", slow_except(SCENES, ["straggler", "healthy", "input_bound", "stalled"]))
def test_a_recorded_scene(scene, recorded):
    check(f"demo-{scene}", outputs_of(recorded(scene)))


def test_diff_of_two_scenes(recorded):
    a, b = recorded("healthy"), recorded("input_bound")
    check("demo-diff", {"diff": mltop("diff", a, b), "diff --json": digest(mltop("diff", a, b, "--json"))})


def test_why():
    sections = {
        "why": mltop("why", "--demo", "--fail-on", "warning"),
        "why --json": json_outline(mltop("why", "--demo", "stalled", "--json"), digested=["snapshots"]),
    }
    check("demo-why", sections)


def test_one_measurement():
    sections = {
        "--once": mltop("--demo", "--once"),
        "gpustat": json_outline(mltop("--demo", "--json", "--format", "gpustat")),
    }
    check("demo-once", sections)


def cluster_rounds(scene, count=12):
    """Yield the diagnosed rounds of two hosts, as the cluster feed would. The second host has the fault."""
    feeds = [DemoFeed(FeedOptions(timeline=True, joined=True), START, scene, NodeRank(at, 2, 1)) for at in range(2)]
    for feed in feeds:
        feed.warm_up()
    diagnosis = HubDiagnosis(10, covers_all_hosts=False)
    for number in range(1, count + 1):
        snapshots = []
        for at, feed in enumerate(feeds):
            snapshot, name = feed.play(1), f"node{at + 1}"
            snapshots.append(
                replace(
                    snapshot,
                    host=replace(snapshot.host, name=name),
                    remote=Remote(round=number, host_count=2, addresses=(address_of(at),), clock_offset_s=0),
                    sources=(*snapshot.sources, Source(name="transport", state="ok", age_s=0)),
                )
            )
        yield diagnosis.attach(tuple(snapshots), [feed.facts for feed in feeds])


@pytest.mark.parametrize("scene", slow_except(["straggler", "stalled", "rank_lost"], ["straggler"]))
def test_a_scene_on_two_hosts(scene, folder):
    recording = record_rounds(folder / f"cluster-{scene}", list(cluster_rounds(scene))[-3:]).name
    check(recording, outputs_of(recording))
