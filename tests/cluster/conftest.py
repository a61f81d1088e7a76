import pytest

from tests.cluster.machines import Machines
from tests.cluster.slurm import Slurm
from tests.cluster.sshd import start_sshd


@pytest.fixture(scope="module")
def nodes():
    """Two machines with sshd."""
    with Machines(2) as machines:
        start_sshd(machines)
        yield machines


@pytest.fixture(scope="module")
def slurm(nodes):
    return Slurm(nodes)
