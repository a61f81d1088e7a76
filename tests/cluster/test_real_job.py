"""A real DDP job on two nodes, diagnosed from the first by a user without privileges, through ssh and through Slurm."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mltop.collectors.stacks.pyspy import find_pyspy
from tests.cluster.watching import Hub, by_host
from tests.jobs.truth import marked_site
from tests.running import JOBS, MLTOP, Programs, eventually

pytestmark = pytest.mark.live

WAYS = ("ssh", "slurm")
each_way = pytest.mark.parametrize("way", WAYS)


def target(way, job):
    return {"ssh": ("--hosts", "node[1-2]"), "slurm": ("--slurm", job)}[way]


def diagnose(nodes, job, *variants):
    """All at once, since each takes as long as it watches."""
    options = {"stacks": ("--sample-budget", 15), "no stacks": ("--no-stacks",)}
    why = *nodes["node1"].prefix(), MLTOP, "why", "--json", "--duration", 8
    with Programs() as programs:
        hubs = {
            (way, each): programs.start(*why, *target(way, job), *options[each]) for way in WAYS for each in variants
        }
        return {key: json.load(hub.stdout) for key, hub in hubs.items()}


@pytest.fixture(scope="module")
def seen(nodes, slurm):
    """The last rank is slow, then hangs, and then is killed."""
    fault, before = nodes.home / "fault", {machine: set(machine.processes()) for machine in nodes.all}
    fault.write_text("slow")
    script = f"MASTER_ADDR=node1 MASTER_PORT=29500 srun {sys.executable} {JOBS / 'cluster_ddp.py'} {fault}"
    job = slurm.start(script, "--nodes=2", "--ntasks-per-node=2")
    eventually(lambda: "step" in slurm.output(job), timeout_s=120)
    (last,) = (
        process
        for process, command in nodes["node2"].processes().items()
        if "cluster_ddp" in command and process.environ()["SLURM_PROCID"] == "3"
    )
    seen = SimpleNamespace(job=job, pid=int(last.environ()["SLURM_TASK_PID"]))
    seen.before = {machine: before[machine] | set(machine.processes()) for machine in nodes.all}

    seen.slow = diagnose(nodes, job, "stacks", "no stacks")
    steps = slurm.output(job).count("step")
    eventually(lambda: slurm.output(job).count("step") > steps)  # it has come to no harm

    fault.write_text("hang")
    eventually(lambda: "hanging" in slurm.output(job))
    seen.hung = diagnose(nodes, job, "stacks", "no stacks")

    with ThreadPoolExecutor() as pool, Programs() as programs:
        hubs = [Hub(programs, nodes["node1"], *target(way, job), "--sample-budget", 10) for way in WAYS]
        list(pool.map(lambda hub: hub.until(lambda hosts: "node2" in hosts_of(hosts, 3)), hubs))
        last.kill()
        watching = pool.map(lambda hub: {"findings": losses(hub.until(losses))}, hubs)
        seen.after_kill = diagnose(nodes, job, "stacks")
        seen.during_kill = dict(zip(WAYS, watching, strict=True))
    return seen


def hosts_of(hosts, rank):
    return [name for name in hosts if any(each["rank"] == rank for each in hosts[name]["processes"])]


def losses(hosts):
    return [each for snapshot in hosts.values() for each in snapshot["findings"] if each["kind"] == "rank_lost"]


def cause(report):
    first = next(each for each in report["findings"] if each["kind"] != "cpu_starved")  # the nodes share our cores
    return first["kind"], first["host"], first["ranks"], first["pids"], first["site"]


@each_way
def test_a_straggler_is_named_with_its_host_rank_and_line(seen, way):
    line = marked_site("cluster_ddp.py", "slow")
    assert cause(seen.slow[way, "stacks"]) == ("straggler", "node2", [3], [seen.pid], line)


@each_way
def test_a_hang_is_named_with_its_host_rank_and_line(seen, way):
    line = marked_site("cluster_ddp.py", "hang")
    assert cause(seen.hung[way, "stacks"]) == ("stalled", "node2", [3], [seen.pid], line)


@each_way
def test_without_stacks_the_odd_rank_is_still_named(seen, way):
    assert cause(seen.slow[way, "no stacks"]) == ("straggler", "node2", [3], [seen.pid], None)
    assert cause(seen.hung[way, "no stacks"]) == ("stalled", "node2", [3], [seen.pid], None)


@each_way
def test_a_rank_that_is_killed_is_lost(seen, way):
    assert cause(seen.during_kill[way])[:3] == ("rank_lost", "node2", [3])


def test_only_slurm_can_tell_afterwards_that_it_is_not_on_another_host(seen):
    assert cause(seen.after_kill["slurm", "stacks"])[:3] == ("rank_lost", "node2", [3])
    assert "Rank 3 went unseen" in seen.after_kill["ssh", "stacks"]["findings"][0]["advice"]


@each_way
def test_each_host_has_its_own_ranks_and_their_traffic_to_the_other(seen, nodes, way):
    hosts = by_host(seen.slow[way, "no stacks"]["snapshots"])
    ranks = {name: [each for each in hosts[name]["processes"] if each["rank"] is not None] for name in hosts}
    assert {name: [each["rank"] for each in ranks[name]] for name in hosts} == {"node1": [0, 1], "node2": [2, 3]}
    assert len({each["job"] for name in hosts for each in ranks[name]}) == 1
    for name, other in (("node1", "node2"), ("node2", "node1")):
        peers = (peer for each in ranks[name] for peer in each["tcp_peers"] if not peer["local"])
        assert {peer["address"] for peer in peers if peer["tx_bytes_per_s"]} == {nodes[other].address}
        assert hosts[other]["remote"]["addresses"] == [nodes[other].address]


def test_nothing_but_the_job_is_left(seen, nodes, slurm):
    def left():
        return [found for each in nodes.all for found in each.processes().items() if found[0] not in seen.before[each]]

    with contextlib.suppress(AssertionError):
        eventually(lambda: not left())
    for process, command in (survivors := left()):
        print(process, command, flush=True)
        subprocess.run([find_pyspy(), "dump", "--nonblocking", f"--pid={process.pid}"])
    assert survivors == []
    eventually(lambda: "mltop" not in slurm.steps(seen.job))
    assert slurm.state(seen.job) == "RUNNING"
