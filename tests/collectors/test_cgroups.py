import pytest

from mltop.collectors.processes.cgroups import parse_owner
from mltop.model.process import Owner

ID, OUTER = "3f9a" * 16, "77c0" * 16
POD = "0b1c2d3e-4f50-4a6b-8c7d-9e0f1a2b3c4d"
SLICE = f"kubepods-burstable-pod{POD.replace('-', '_')}.slice"
BURSTABLE = f"/kubepods.slice/kubepods-burstable.slice/{SLICE}"


@pytest.fixture(params=["0::{0}", "12:rdma:/\n7:cpu,cpuacct:{0}\n4:devices:{0}\n1:name=systemd:/init.scope\n0::/\n"])
def owner(request):
    """In the texts of cgroup v2 and v1."""
    return lambda path: parse_owner(request.param.format(path))


@pytest.mark.parametrize(
    "path",
    [
        f"/docker/{ID}",
        f"/system.slice/docker-{ID}.scope",
        f"/../docker-{ID}.scope",
        f"/docker/{OUTER}/docker/{ID}",
        f"/default/{ID}",
        f"/system.slice/nerdctl-{ID}.scope",
        f"/machine.slice/libpod-{ID}.scope/container",
        f"/libpod_parent/libpod-{ID}",
        f"/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-{ID}.scope",
    ],
)
def test_docker_containerd_and_podman_give_a_container(owner, path):
    assert owner(path) == Owner(container=ID)


@pytest.mark.parametrize(
    "path",
    [
        f"/kubepods/pod{POD}/{ID}",
        f"/kubepods/besteffort/pod{POD}/crio-{ID}",
        f"{BURSTABLE}/cri-containerd-{ID}.scope",
        f"{BURSTABLE}/crio-{ID}.scope/container",
        f"{BURSTABLE}/docker-{ID}.scope",
        f"/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
        f"/kubepods/pod{POD.replace('0', '1')}/{OUTER}/kubepods/burstable/pod{POD}/{ID}",
    ],
)
def test_kubernetes_gives_the_innermost_pod_and_container(owner, path):
    assert owner(path) == Owner(container=ID, pod=POD)


@pytest.mark.parametrize(
    ("path", "job"),
    [
        ("/slurm/uid_1000/job_4242/step_0/task_0", "4242"),
        ("/slurm_node07/uid_1000/job_4242/step_batch", "4242"),
        ("/system.slice/slurmstepd.scope/job_4242/step_extern/user/task_0", "4242"),
        ("/system.slice/node07_slurmstepd.scope/job_4242/step_0/user/task_3", "4242"),
        ("/system.slice/slurmstepd.scope/s8FQ2M0ZC41T00/step_batch/user/task_0", "s8FQ2M0ZC41T00"),
    ],
)
def test_slurm_gives_a_job(owner, path, job):
    assert owner(path) == Owner(slurm_job=job)


@pytest.mark.parametrize("path", ["/lxc/trainer", "/lxc.payload.trainer/system.slice/ssh.service"])
def test_lxc_gives_the_containers_name(owner, path):
    assert owner(path) == Owner(container="trainer")


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/user.slice/user-1000.slice/session-3.scope",
        "/system.slice/docker.service",
        "/system.slice/slurmstepd.scope/system",
        "/batch/job_7",
        f"/user.slice/vte-spawn-{POD}.scope",
    ],
)
def test_other_groups_give_no_owner(owner, path):
    assert owner(path) == Owner()
