import json
import os
import pwd
import threading

import psutil
import pytest

from tests import needs
from tests.running import eventually, process, source
from tests.standin.amd import AmdMachine
from tests.standin.dcgm_exporter import Exporter, metrics, series
from tests.standin.driver import GIB, MIB, Gpm, Gpu, Mig, Proc
from tests.standin.node import Node, a100, client, patiently

pytestmark = pytest.mark.live

ACTIVITY = ("sm_active_pct", "sm_occupancy_pct", "tensor_active_pct", "dram_active_pct")


def activity(part):
    return [part[name] for name in ACTIVITY]


def uses(snapshot, pid):
    return [(use["index"], use["instance"], use["memory_bytes"]) for use in process(snapshot, pid)["gpus"]]


def test_a_plain_one_shot_has_activity_traffic_and_each_process_share(tmp_path, programs):
    pid = client(programs).pid
    gpm = Gpm(sm=12, occupancy=7, tensor=3, dram=41, nvlink_tx_mib_s=2)
    node = Node(tmp_path, Gpu(), Gpu(util=100, gpm=gpm, processes=[Proc(pid, 8 * GIB, sm_util=95)]))
    snapshot = node.snapshot()
    idle, busy = snapshot["gpus"]
    assert (busy["util_pct"], activity(busy), busy["activity_source"]) == (100, [12, 7, 3, 41], "gpm")
    assert (busy["nvlink_tx_bytes_per_s"], busy["pids"], idle["pids"]) == (2 * MIB, [pid], [])
    assert uses(snapshot, pid) == [(1, None, 8 * GIB)]
    assert process(snapshot, pid)["gpus"][0]["sm_util_pct"] == 95

    rows = [line.split() for line in node.table().splitlines()]
    assert any(row[:1] == ["1"] and "100% 12% 7% 3% 41%" in " ".join(row) for row in rows)
    assert any(str(pid) in row and "95%" in row for row in rows)


def test_over_a_duration_shares_are_means_and_levels_are_the_latest(tmp_path):
    gpu = Gpu(util=100, power_mw=600_000, temperature_c=80)
    node = Node(tmp_path, gpu, log_calls=True)

    def go_idle_after_two_reads():
        eventually(lambda: node.driver.calls("nvmlGpmMetricsGet"))
        gpu.util, gpu.power_mw, gpu.temperature_c = 0, 100_000, 40
        node.driver.save()

    change = threading.Thread(target=go_idle_after_two_reads)
    change.start()
    (seen,) = node.snapshot("--duration", "3")["gpus"]
    change.join()
    assert 0 < seen["util_pct"] < 100
    assert seen["power_w"] == pytest.approx(100 + 5 * seen["util_pct"], abs=1)
    assert seen["temperature_c"] == 40


def test_without_gpm_or_dcgm_activity_is_unknown_and_the_table_says_why(tmp_path):
    node = Node(tmp_path, a100(util=100))
    assert activity(node.snapshot()["gpus"][0]) == [None] * 4
    assert "--dcgm URL" in node.table()


def test_dcgm_fills_in_by_uuid_and_instance_only_what_gpm_lacks(tmp_path):
    divided = a100(migs=[Mig(3, gpm=None), Mig(9, gpm=None)])
    gpus = whole, _, hopper, _, blank = a100(), divided, Gpu(gpm=Gpm(sm=55)), a100(), a100()
    node = Node(tmp_path, *gpus)
    body = metrics(
        series(hopper.uuid, sm=0.01),
        series(divided.uuid, instance=9, sm=0.5, occupancy=0.25, tensor=0.125, dram=0.1),
        series(whole.uuid, sm=0.8, occupancy=0.3, tensor=0.4, dram=0.2),
        series(blank.uuid, sm="NaN"),
    )
    with Exporter(body) as exporter:
        whole, divided, hopper, unlisted, blank = node.snapshot("--dcgm", exporter.address)["gpus"]
    assert (activity(whole), whole["activity_source"], whole["activity_detail"]) == ([80, 30, 40, 20], "dcgm", None)
    assert [activity(each) for each in divided["instances"]] == [[None] * 4, [50, 25, 12.5, 10]]
    assert (divided["util_pct"], activity(divided)) == (None, [None] * 4)
    assert (hopper["sm_active_pct"], hopper["activity_source"]) == (55, "gpm")
    assert (unlisted["activity_source"], blank["activity_source"]) == (None, None)
    assert "does not list this GPU" in unlisted["activity_detail"]
    assert "no values for this GPU" in blank["activity_detail"]


def test_dcgms_zeros_are_believed_only_of_a_gpu_that_is_known_to_be_idle(tmp_path):
    gpus = busy, idle, divided, resumed = a100(util=100), a100(), a100(migs=[Mig(3, gpm=None)]), a100(util=100)
    node, zeros = Node(tmp_path, *gpus), dict.fromkeys(("sm", "occupancy", "tensor", "dram"), 0)
    body = metrics(
        series(busy.uuid, engine=0, **zeros),
        series(idle.uuid, **zeros),
        series(divided.uuid, instance=3, **zeros),
        series(resumed.uuid, engine=0.2, sm=0.15),
    )
    with Exporter(body) as exporter:
        busy, idle, divided, resumed = node.snapshot("--dcgm", exporter.address)["gpus"]
    assert activity(busy) == activity(divided["instances"][0]) == [None] * 4
    assert "only zeros" in busy["activity_detail"]
    assert (activity(idle), idle["activity_util_pct"], idle["activity_detail"]) == ([0] * 4, 0, None)
    assert (resumed["sm_active_pct"], resumed["activity_util_pct"]) == (15, 20)


@pytest.mark.parametrize(("status", "state"), [(401, "denied"), (500, "failed"), (None, "stalled")])
def test_an_exporter_that_fails_costs_only_activity_and_its_login_is_not_shown(tmp_path, status, state):
    with Exporter(status=status) as exporter:
        if status is None:
            exporter.raw = lambda: [b""] * exporter.closing.wait(120)
        url = f"http://ann:hunter2@{exporter.address}"
        snapshot = Node(tmp_path, a100(util=70)).snapshot("--dcgm", url, stalled=[] if status else ["dcgm"])
    (gpu,) = snapshot["gpus"]
    assert (gpu["state"], gpu["util_pct"], activity(gpu)) == ("ok", 70, [None] * 4)
    assert source(snapshot, "dcgm")["state"] == state
    assert gpu["activity_detail"] == source(snapshot, "dcgm")["detail"]
    assert "hunter2" not in json.dumps(snapshot)


def test_amd_cards_alone_are_numbered_from_zero(tmp_path, programs):
    machine, pid = AmdMachine(tmp_path), client(programs).pid
    machine.add_mi300().add_compute(pid, GIB, compute_units=152)
    snapshot = Node(tmp_path).snapshot("--sysfs", machine.sysfs)
    (gpu,) = snapshot["gpus"]
    assert (gpu["index"], gpu["vendor"], gpu["util_pct"], gpu["memory_unattributed_bytes"]) == (0, "amd", 87, GIB)
    assert uses(snapshot, pid) == [(0, None, GIB)]
    assert process(snapshot, pid)["gpus"][0]["occupancy_pct"] == 50


def test_amd_cards_follow_nvidia_cards_in_every_place_that_has_an_index(tmp_path, programs):
    machine, pid = AmdMachine(tmp_path), client(programs).pid
    radeon, broken = machine.add_radeon(), machine.add_mi210()
    radeon.add_compute(pid, GIB)
    broken.fail_sensors()
    snapshot = Node(tmp_path, Gpu(processes=[Proc(pid, 3 * GIB)])).snapshot("--sysfs", machine.sysfs)
    assert [(gpu["index"], gpu["vendor"]) for gpu in snapshot["gpus"]] == [(0, "nvidia"), (1, "amd"), (2, "amd")]
    assert uses(snapshot, pid) == [(0, None, 3 * GIB), (1, None, GIB)]
    assert source(snapshot, "amdgpu")["detail"].startswith("GPU 2: ")


def test_unified_memory_is_the_hosts_and_is_marked_as_shared(tmp_path, programs):
    pid = client(programs).pid
    node = Node(tmp_path, Gpu(name="NVIDIA GB10", memory_total=None, processes=[Proc(pid, 64 * MIB)]))
    snapshot = node.snapshot()
    (gpu,) = snapshot["gpus"]
    assert (gpu["memory_unified"], gpu["memory_unattributed_bytes"]) == (True, None)
    assert gpu["memory_total_bytes"] == snapshot["host"]["memory_total_bytes"] == psutil.virtual_memory().total
    assert gpu["memory_used_bytes"] == snapshot["host"]["memory_used_bytes"]
    assert uses(snapshot, pid) == [(0, None, 64 * MIB)]
    assert "shared" in node.table()


def test_unattributed_memory_is_what_processes_leave_and_unknown_where_theirs_is(tmp_path, programs):
    pid = client(programs).pid
    gpus = [Gpu(memory_used=30 * GIB, processes=[Proc(pid, held)]) for held in (10 * GIB, 31 * GIB, None)]
    snapshot = Node(tmp_path, *gpus, Gpu(memory_used=GIB, processes=None), Gpu(memory_total=None)).snapshot()
    assert [gpu["memory_unattributed_bytes"] for gpu in snapshot["gpus"]] == [20 * GIB, 0, None, None, None]
    assert not any(gpu["memory_unified"] for gpu in snapshot["gpus"])


def test_gpus_are_chosen_by_index_uuid_or_mig_uuid_and_bring_their_processes(tmp_path, programs):
    pids = [client(programs).pid for _ in range(4)]
    mig = Mig(5, processes=[Proc(pids[3])])
    gpus = [*(Gpu(processes=[Proc(pid)]) for pid in pids[:3]), Gpu(migs=[mig])]
    node = Node(tmp_path, *gpus)
    snapshot = node.snapshot("--gpu", f"1,{gpus[2].uuid[:12].upper()}", "--gpu", mig.uuid)
    assert [gpu["index"] for gpu in snapshot["gpus"]] == [1, 2, 3]
    assert {each["pid"] for each in snapshot["processes"] if each["gpus"]} == set(pids[1:])
    assert uses(snapshot, pids[3]) == [(3, 5, GIB)]


@pytest.mark.parametrize("wrong", ["1", "GPU-", "GPU-0000"])
def test_a_gpu_that_does_not_exist_is_an_error_that_names_it(tmp_path, wrong):
    node = Node(tmp_path, Gpu())
    done = patiently(lambda: node.run("--json", "--gpu", wrong), lambda done: done.returncode)
    assert (done.returncode, done.stdout) == (1, "")
    assert wrong in done.stderr


def test_a_uid_without_a_name_is_shown_and_chosen_by_number_and_hides_no_memory(tmp_path, programs):
    needs.root()
    uid = max(entry.pw_uid for entry in pwd.getpwall() if entry.pw_uid < 60000) + 4321
    own = client(programs).pid
    script = "[ -e /dev/nvidiactl ] && exec 3</dev/nvidiactl; echo; read line"
    other = programs.ready("/bin/sh", "-c", script, user=uid, cwd="/").pid
    node = Node(tmp_path, Gpu(processes=[Proc(own), Proc(other)]))

    theirs = node.snapshot("--user", uid)
    assert [(each["pid"], each["user"]) for each in theirs["processes"]] == [(other, str(uid))]
    assert theirs["gpus"][0]["memory_unattributed_bytes"] == 0
    ours = node.snapshot("--user", pwd.getpwuid(os.getuid()).pw_name)
    assert process(ours, own) and not process(ours, other)
