"""Whether a PID that the driver lists is the process that has it here."""

from pathlib import Path

import pytest

from tests import needs
from tests.running import process
from tests.standin.driver import GIB, Gpu, Proc
from tests.standin.node import Node, client

pytestmark = pytest.mark.live

# A new PID namespace counts from 1, so the first two children of its shell have known PIDs.
BYSTANDER, HOLDER = 2, 3
CONTAINER = """
sleep 600 &
(until [ -e "$0/ready" ]; do sleep 0.02; done; {hold}; : > "$0/held"; exec sleep 600) &
mount -t tmpfs none "$0/dev" && touch "$0/dev/null" && mount --bind /dev/null "$0/dev/null" || exit
mount --rbind "$0/dev" /dev || exit
{devices}
: > "$0/ready"
until [ -e "$0/held" ]; do sleep 0.02; done
rm "$0/ready" "$0/held"
exec "$@"
"""


def container(folder, *, devices):
    """A command prefix. With `devices`, HOLDER holds one. A plain file serves, as only its path is read."""
    needs.namespaces()
    needs.program("mount")
    (folder / "dev").mkdir()
    script = CONTAINER.format(
        hold="exec 3</dev/nvidia0" if devices else ":", devices="touch /dev/nvidiactl /dev/nvidia0" * devices
    )
    return "unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", script, folder


def test_a_pid_that_is_gone_leaves_its_memory_unattributed(tmp_path, programs):
    alive, zombie = client(programs), client(programs)
    zombie.kill()
    gone = int(Path("/proc/sys/kernel/pid_max").read_text())
    listed = [Proc(gone, 4 * GIB), Proc(alive.pid, GIB), Proc(zombie.pid, 2 * GIB)]
    snapshot = Node(tmp_path, Gpu(processes=listed)).snapshot()
    (gpu,) = snapshot["gpus"]
    assert (gpu["pids"], gpu["unresolved_pids"]) == ([alive.pid], [zombie.pid, gone])
    assert gpu["memory_unattributed_bytes"] == 6 * GIB
    assert process(snapshot, zombie.pid) is None


def test_in_a_container_only_a_process_that_holds_a_device_is_believed(tmp_path, programs):
    prefix, outside = container(tmp_path, devices=True), client(programs).pid
    listed = [Proc(HOLDER, GIB), Proc(BYSTANDER, 2 * GIB), Proc(outside, 4 * GIB)]
    snapshot = Node(tmp_path, Gpu(processes=listed)).snapshot(prefix=prefix)
    (gpu,) = snapshot["gpus"]
    assert (gpu["pids"], gpu["unresolved_pids"]) == ([HOLDER], [BYSTANDER, outside])
    assert gpu["memory_unattributed_bytes"] == 6 * GIB
    assert [each["pid"] for each in snapshot["processes"]] == [HOLDER]


def test_where_there_is_no_device_to_hold_a_listed_process_is_believed(tmp_path):
    node = Node(tmp_path, Gpu(processes=[Proc(BYSTANDER, 2 * GIB)]))
    snapshot = node.snapshot(prefix=container(tmp_path, devices=False))
    assert (snapshot["gpus"][0]["pids"], snapshot["gpus"][0]["memory_unattributed_bytes"]) == ([BYSTANDER], 0)
    assert process(snapshot, BYSTANDER)["command"] == ["sleep", "600"]


def test_a_process_shows_the_owners_that_its_cgroup_names(tmp_path, programs):
    needs.namespaces()
    needs.program("mount")
    pid, cgroup = client(programs).pid, tmp_path / "cgroup"
    cgroup.write_text(f"0::/system.slice/slurmstepd.scope/job_4242/step_0/user/task_0/libpod-{'ab' * 32}.scope\n")
    prefix = "unshare", "--mount", "sh", "-c", f'mount --bind "$0" /proc/{pid}/cgroup && exec "$@"', cgroup
    snapshot = Node(tmp_path, Gpu(processes=[Proc(pid)])).snapshot(prefix=prefix)
    assert process(snapshot, pid)["owner"] == {"container": "ab" * 32, "pod": None, "slurm_job": "4242"}
