"""Runs as root in the guest. It drives real RDMA traffic and faults, and saves what mltop says at each stage."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MLTOP = str(Path(sys.executable).with_name("mltop"))
MESSAGE_BYTES, MESSAGES = 65536, 6000
UNPRIVILEGED = ["setpriv", "--reuid", "1234", "--regid", "1234", "--clear-groups"]
# As in NCCL, a thread other than the main one sets the device up.
HOLD_DEVICE = """
import ctypes, threading
verbs = ctypes.CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = ctypes.c_void_p
def hold():
    devices = verbs.ibv_get_device_list(None)
    for number in range(2):
        assert verbs.ibv_alloc_pd(ctypes.c_void_p(verbs.ibv_open_device(ctypes.c_void_p(devices[number]))))
    print(flush=True)
    input()
threading.Thread(target=hold).start()
"""


def shell(command):
    subprocess.run(command, shell=True, check=True)


def benchmark(device, messages, *peer):
    command = ["ib_write_bw", "-F", "-x", "1", "-t", "8", "-s", str(MESSAGE_BYTES), "-n", str(messages), "-d", device]
    return subprocess.Popen([*command, *peer], stdout=subprocess.DEVNULL)


def listening(messages):
    server = benchmark("rxe1", messages)
    while not subprocess.check_output(["ss", "-Hltn", "sport = :18515"]):
        time.sleep(0.1)
    return server


def port(snapshot, name):
    return next((link for link in snapshot["links"] if link["name"] == name), None)


def follow(watcher, done, after=0):
    """Snapshots until the condition holds, or it is plain that it will not."""
    found, deadline = [json.loads(watcher.stdout.readline())], time.monotonic() + 120
    while not done(found[-1]) and time.monotonic() < deadline:
        found.append(json.loads(watcher.stdout.readline()))
    return found + [json.loads(watcher.stdout.readline()) for _ in range(after)]


def is_ready(snapshot):
    """Under emulation a source can be late for several ticks."""
    host, read = snapshot["host"], [each["rdma_devices"] for each in snapshot["processes"]]
    return any(read) and host["rdma_tx_bytes_per_s"] == 0 and host["network_tx_bytes_per_s"] is not None


def is_refused(snapshot):
    states = {source["name"]: source["state"] for source in snapshot["sources"]}
    return states["stacks"] == "denied" and port(snapshot, "rxe1:1") and holders(snapshot)


def holders(snapshot):
    return [user["pid"] for user in port(snapshot, "rxe1:1")["users"] or ()]


def main():
    # This changes the guest's overlay only.
    for folder in {*Path(sys.executable).resolve().parents, *Path(sys.executable).parents, *Path(__file__).parents}:
        folder.chmod(folder.stat().st_mode | 0o005)
    shell("echo 1 >/proc/sys/kernel/yama/ptrace_scope && chmod a+rw /dev/infiniband/* && modprobe sch_netem")

    server = listening(MESSAGES)
    options = ["--json", "--watch", "--no-stacks", "--pid", str(server.pid)]
    watcher = subprocess.Popen([MLTOP, *options], stdout=subprocess.PIPE)
    seen = {"server": server.pid}
    before = follow(watcher, is_ready)
    client = benchmark("rxe0", MESSAGES, "127.0.0.1")
    seen |= {"client": client.pid, "traffic": [before[-1], *follow(watcher, lambda _: client.poll() is not None, 3)]}
    server.wait()

    shell("tc qdisc add dev veth0 root netem loss 2%")
    listening(50)
    benchmark("rxe0", 50, "127.0.0.1").wait()
    shell("tc qdisc del dev veth0 root")
    seen["loss"] = follow(watcher, lambda found: "out_of_seq_request" in (port(found, "rxe1:1")["error_growth"] or ()))[
        -1
    ]

    holder = subprocess.Popen(
        [*UNPRIVILEGED, sys.executable, "-c", HOLD_DEVICE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    holder.stdout.readline()
    seen["holder"] = holder.pid
    seen["held"] = follow(watcher, lambda found: holders(found) == [holder.pid])[-1]

    shell("ip netns add container")
    options = ["--json", "--watch", "--pid", str(holder.pid)]
    contained = ["ip", "netns", "exec", "container", *UNPRIVILEGED, MLTOP]
    with subprocess.Popen([*contained, *options], stdout=subprocess.PIPE) as second:
        seen["unprivileged"] = follow(second, is_refused)[-1]
        second.kill()

    shell("ip link set veth1 down")
    seen["down"] = follow(watcher, lambda found: port(found, "rxe1:1")["state"] == "down", 1)[-1]

    holder.kill()  # a device cannot be removed while it is open
    shell(
        "modprobe -a bonding 8021q dummy && ip link add bond7 type bond && "
        "for n in 7 8; do ip link add member$n type dummy && ip link set member$n master bond7; done && "
        "ip link add link bond7 name bond7.120 type vlan id 120 && ip link set bond7 up && "
        "rdma link add rxe7 type rxe netdev bond7 && rdma link delete rxe0"
    )
    seen["changed"] = follow(watcher, lambda found: port(found, "rxe7:1") and not port(found, "rxe0:1"), 2)[-1]
    watcher.kill()
    Path(os.environ["OUT"], "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
