import asyncio
import os
import random
import threading

import psutil
import pytest

from mltop.collectors.job_files import JobFile
from mltop.collectors.nccl.log import DebugLog
from mltop.feeds.live import nccl as feed
from tests import needs
from tests.standin.nccl import HOST, RDMA_START, SOCKET_START, info, warning


@pytest.fixture
def logged(node, tmp_path):
    rank = node.start(env={"NCCL_DEBUG": "info", "NCCL_DEBUG_FILE": tmp_path / "%h.%p.100%%.log"})
    return rank, node.watch(rank), tmp_path / f"{HOST}.{rank.pid}.100%.log"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


LIBFABRIC = "Using network AWS Libfabric", "Channel 00/0 : 0[0] -> 8[0] [receive] via NET/AWS Libfabric/0(3)/GDRDMA"
ONE_RACK = "comm 0x6 rank 0 nRanks 72 nNodes 1 localRanks 72 localRank 0 MNNVL 1"
MERGED = "NET/IB : Using [0]={[0] mlx5_0:1/RoCE, [1] mlx5_1:1:2/RoCE} ; OOB eth0:192.0.2.1<0>", "Using network IBext_v8"


@pytest.mark.parametrize(
    ("messages", "transport", "ports", "gpu_direct"),
    [
        (RDMA_START, "rdma", ("mlx5_0:1", "mlx5_1:1"), True),
        (SOCKET_START, "socket", ("eth0", "ib0.8001"), False),
        (MERGED, "rdma", ("mlx5_0:1", "mlx5_1:1"), None),
        (("NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)", *LIBFABRIC), "efa", (), True),
        (("NET/OFI Selected Provider is tcp;ofi_rxm (found 1 nics)", LIBFABRIC[0]), "socket", (), None),
        (LIBFABRIC, "AWS Libfabric", (), True),
        ((*SOCKET_START[:-1], "comm 0x5 rank 0 nRanks 8 nNodes 1 localRanks 8 localRank 0"), "local", (), None),
        ((*RDMA_START[:4], "comm 0x5 rank 0 nRanks 8 nNodes 1 localRanks 8 localRank 0 MNNVL 0"), "local", (), None),
        ((*RDMA_START[:4], ONE_RACK), "nvlink", (), None),
        ((*RDMA_START[:4], ONE_RACK, ONE_RACK.replace("MNNVL 1", "MNNVL 0")), "nvlink", (), None),
        ((*RDMA_START[:4], ONE_RACK, *RDMA_START[4:]), "rdma", ("mlx5_0:1", "mlx5_1:1"), True),
    ],
)
async def test_the_log_tells_the_transport(logged, messages, transport, ports, gpu_direct):
    rank, watch, log = logged
    log.write_text(info(rank.pid, *messages))
    found = await watch.nccl()
    assert (found.transport, found.transport_source) == (transport, "log")
    assert (found.ports, found.gpu_direct) == (ports, gpu_direct)


def after(*messages):
    log = DebugLog(7, [HOST], 0)
    log.parse(info(7, *messages).encode())
    return log


ABOUT = "comm 0x5 rank 3 nranks 16 cudaDev 3 nvmlDev 3 busId 5d000"
SET_UPS = {
    "2.18": (f"{ABOUT} commId 0x7 - Init START", f"{ABOUT} commId 0x7 - Init COMPLETE"),
    "2.21 split": tuple(
        f"ncclCommSplit {ABOUT} parent 0x4 color 1 key 3 commId 0x7 - Init {stage}" for stage in ("START", "COMPLETE")
    ),
    "2.24 split": tuple(
        f"ncclCommSplit {ABOUT} parent 0x4 splitCount 1 color 1 key 3{end}"
        for end in ("- Init START", " - Init COMPLETE")
    ),
    "2.29": (
        f"[Rank 3] ncclCommInitRankConfig {ABOUT} commId 0x7 - Init START",
        f"ncclCommInitRankConfig {ABOUT} commId 0x7 - Init COMPLETE",
    ),
    "2.29 shrink, aborted": (
        f"ncclCommShrink {ABOUT} parent 0x4 childCount 2 color 0 key 3- Init START",
        "comm 0x5 rank 3 nranks 16 cudaDev 3 busId 5d000 - Abort COMPLETE",
    ),
}


@pytest.mark.parametrize(("start", "end"), SET_UPS.values(), ids=SET_UPS)
def test_set_up_lasts_until_each_communicator_that_began_it_has_ended_it(start, end):
    other = [line.replace("0x5", "0x6") for line in (start, end)]
    assert after(*RDMA_START, start).facts.starting
    assert after(*RDMA_START, start, *other).facts.starting
    assert not after(*RDMA_START, start, *other, end).facts.starting


@pytest.mark.parametrize("start", [RDMA_START, SOCKET_START])
@pytest.mark.parametrize(
    "later",
    [
        "NET/Socket: Using 2 threads and 8 sockets per thread",
        "Bootstrap: Using mlx5_0:1",
        "Bootstrap: Using N/A:-1",
        "NET/IB : Using [RO]; OOB eth0:192.0.2.1<0>",
    ],
)
def test_a_line_that_only_begins_like_another_erases_nothing(start, later):
    assert after(*start, later).facts == after(*start).facts


def test_the_setting_that_chose_the_interface_is_kept_though_it_comes_before_the_first_words():
    earlier_run = (RDMA_START[0], "NCCL_IB_DISABLE set by environment to 0.", *RDMA_START[1:])
    log = after(*earlier_run, "NCCL_SOCKET_IFNAME set by environment to eth0", *SOCKET_START)
    assert log.settings == {"NCCL_SOCKET_IFNAME": "eth0"}


async def test_lines_of_other_ranks_hosts_and_runs_are_left_out(logged):
    rank, watch, log = logged
    earlier = info(rank.pid, *RDMA_START) + warning(rank.pid, "of an earlier run")
    own = "".join(f"[1,0]<stdout>:{line}\r\n" for line in info(rank.pid, *SOCKET_START).splitlines())
    others = info(rank.pid * 10, *RDMA_START) + info(rank.pid, *RDMA_START, host=f"gpu{HOST}")
    log.write_text(earlier + own + others + warning(rank.pid + 1, "of another rank"))
    found = await watch.nccl()
    assert (found.transport, found.gpu_direct, found.warnings) == ("socket", False, ())
    assert "no RDMA device" in found.transport_detail


async def test_a_file_older_than_the_process_is_not_its_log(logged):
    rank, watch, log = logged
    log.write_text(info(rank.pid, *SOCKET_START))
    os.utime(log, (1e9, 1e9))
    assert (await watch.nccl()).transport is None
    log.write_text(info(rank.pid, *RDMA_START))
    assert (await watch.nccl(lambda found: found.transport)).ports == ("mlx5_0:1", "mlx5_1:1")


async def test_warnings_are_followed_through_half_lines_truncation_and_rotation(logged):
    rank, watch, log = logged
    log.write_text(info(rank.pid, *RDMA_START) + warning(rank.pid, "first half").removesuffix(" half\n"))
    assert (await watch.nccl()).warnings == ()
    append(log, " half\n")
    await watch.nccl(lambda found: found.warnings == ("first half",))
    log.write_text(warning(rank.pid, "truncated"))
    await watch.nccl(lambda found: found.warnings == ("first half", "truncated"))
    log.rename(log.with_suffix(".1"))
    log.write_text("".join(warning(rank.pid, f"number {number % 7} token=abc") for number in range(700)))
    found = await watch.nccl(lambda found: len(found.warnings) > 2)
    assert found.warnings == tuple(f"number {number} token=***" for number in range(2, 7))
    assert found.transport == "rdma"


async def test_an_open_log_is_found_after_a_change_of_folder(node):
    rank = node.start(env={"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "nccl.log"})
    rank.run("import os; log = open('nccl.log', 'w'); os.chdir('/')")
    (rank.folder / "nccl.log").write_text(info(rank.pid, *RDMA_START))
    assert (await node.watch(rank).nccl()).transport == "rdma"


async def test_of_a_huge_binary_log_the_start_and_the_end_are_read(logged):
    rank, watch, log = logged
    log.write_bytes(random.Random(0).randbytes(2**20) + b"\n" + info(rank.pid, *RDMA_START).encode())
    os.truncate(log, 2**40)
    append(log, warning(rank.pid, "at the end"))
    found = await watch.nccl(lambda found: found.warnings)
    assert (found.transport, found.warnings) == ("rdma", ("at the end",))


async def test_stdout_is_read_where_it_is_a_file_with_settings_that_the_program_made(node):
    rank = node.start()
    rank.run("import os; sys.__stdout__ = os.fdopen(os.dup(1), 'w'); os.dup2(os.open('out', os.O_CREAT | 1), 1)")
    (rank.folder / "out").write_text(info(rank.pid, *SOCKET_START, "NCCL_IB_DISABLE set by environment to 1."))
    found = await node.watch(rank).nccl()
    assert (found.transport, found.settings["NCCL_IB_DISABLE"]) == ("socket", "1")


@pytest.mark.parametrize("env", [{}, {"NCCL_DEBUG_FILE": "/dev/stdout"}])
async def test_a_pipe_keeps_its_output(node, env):
    rank = node.start(env={"NCCL_DEBUG": "INFO"} | env)
    line = info(rank.pid, "Using network IB")
    rank.child.stdin.write(f"print({line!r}, flush=True); open('printed', 'w')\n".encode())
    rank.child.stdin.flush()
    found = await node.watch(rank).nccl(lambda _: (rank.folder / "printed").exists())
    assert found.transport is None
    assert "not a regular file" in found.transport_detail
    assert rank.child.stdout.readline().decode() == line


async def test_a_container_logs_under_its_own_pid_and_host_name(node, tmp_path):
    needs.namespaces()
    env = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": tmp_path / "%h-%p", "HOSTNAME": "pod-0.example"}
    rank = node.start(env=env, prefix=["unshare", "--uts", "--pid", "--fork"])
    (inner,) = psutil.Process(rank.pid).children()
    rank.process = type(rank.process)(pid=inner.pid, start_time=rank.process.start_time)
    (tmp_path / "pod-0-1").write_text(info(1, *RDMA_START, host="pod-0") + info(1, *SOCKET_START, host="pod-1"))
    assert (await node.watch(rank).nccl()).transport == "rdma"


async def test_a_hung_file_system_stalls_only_this_source(logged, monkeypatch):
    rank, watch, log = logged
    log.write_text(info(rank.pid, *RDMA_START))
    snapshot, mended, read = await watch.tick(), threading.Event(), JobFile.read
    monkeypatch.setattr(JobFile, "read", lambda *arguments: mended.wait() and read(*arguments))
    monkeypatch.setattr(feed, "_FINISH_FILES_S", 0.05)
    append(log, warning(rank.pid, "late"))
    while (stalled := watch.attach(snapshot, 0)).sources[-1].state != "stalled":
        await watch.collect(snapshot, 0.01, last=True)
        await asyncio.sleep(0.05)
    assert stalled.processes[0].nccl.transport == "rdma"
    mended.set()
    await watch.nccl(lambda found: found.warnings)
