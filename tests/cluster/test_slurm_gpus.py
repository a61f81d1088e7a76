"""`--slurm` on a real Slurm that confines each step to its devices. The GPUs behind the device files are stand-ins."""

import pytest

from tests.cluster.machines import Machines
from tests.cluster.slurm import GPU_FILES, Slurm
from tests.cluster.watching import by_host, transports
from tests.running import eventually, snapshots
from tests.standin.driver import Driver, Gpu

pytestmark = pytest.mark.live

ALL = "0123"


@pytest.fixture(scope="module")
def nodes():
    with Machines(2) as machines:
        gpus = [Gpu(uuid=f"GPU-{number}", device_file=file) for number, file in enumerate(GPU_FILES)]
        machines.variables |= Driver(machines.folder, gpus).env
        yield machines


@pytest.fixture(scope="module")
def slurm(nodes):
    return Slurm(nodes, gpus=True)


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ("--ntasks-per-node=3 --gpus-per-task=1", ["012", "012"]),
        ("--ntasks=2 --gpus=6", [ALL, "01"]),
        ("--exclusive", [ALL, ALL]),
        ("--nodes=1 --nodelist=node1 --gpus=small:1 : --nodelist=node2", ["3", ""]),
    ],
)
def test_every_gpu_of_the_job_is_seen_and_no_other(nodes, slurm, options, seen):
    """While a step of the job's own holds them."""
    (running := nodes.home / "running").touch()
    job = slurm.start(f"srun sh -c 'while [ -e {running} ]; do sleep 0.1; done'", "--nodes=2", *options.split())
    try:
        eventually(lambda: "sh" in slurm.steps(job))
        hosts = by_host(snapshots("--no-stacks", "--slurm", job, prefix=nodes["node1"].prefix()))
    finally:
        running.unlink()  # sooner than scancel
        eventually(lambda: not nodes["node1"].run("squeue", "--noheader"))
    assert set(transports(hosts).values()) == {("ok", None)}
    assert ["".join(gpu["uuid"][-1] for gpu in each["gpus"]) for each in hosts.values()] == seen
