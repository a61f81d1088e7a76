from datetime import datetime, timezone

import pytest
from msgspec.structs import replace

from mltop.analysis.network.nccl.collectives import collective_share
from mltop.analysis.network.nccl.transport import Transport, TransportDebouncer, from_evidence
from mltop.model.job import Job
from mltop.model.link import Link
from mltop.model.process import GpuUse, Process, TcpPeer
from mltop.model.profile import Profile, StackFrame

RANK = Process(pid=1, start_time=datetime.now(timezone.utc), job="job", rank=0, world_size=16)
PEER = TcpPeer(address="192.0.2.2", local=False, connections=4, tx_bytes_per_s=5e7, rx_bytes_per_s=5e7)


def transport(tcp=(0, 0), port=(0, 0), *, holds=True, sole=True, kind="infiniband", settings=None, **fields):
    rank = replace(
        RANK,
        remote_tcp_tx_bytes_per_s=tcp[0],
        remote_tcp_rx_bytes_per_s=tcp[1],
        rdma_devices=("mlx5_0",) * holds,
        **fields,
    )
    link = Link(name="mlx5_0:1", kind=kind, rdma=True, tx_bytes_per_s=port[0], rx_bytes_per_s=port[1])
    job = Job(pids=(1,), ports=(link.name,) * holds, rdma_tx_bytes_per_s=port[0] if sole and holds else None)
    return from_evidence(rank, settings or {}, job, [rank], [link]).name


CASES = {
    "RDMA beside data over TCP": ({"tcp": (1e5, 9e9), "port": (1e9, 1e9)}, "rdma"),
    "EFA": ({"port": (1e9, 1e9), "kind": "efa"}, "efa"),
    "ports shared with a file system": ({"port": (1e9, 2e9), "sole": False}, "rdma"),
    "a file system that only reads": ({"port": (1e4, 2e9), "sole": False}, None),
    "shared ports and heavy TCP": ({"tcp": (1e8, 1e8), "port": (1e9, 1e9), "sole": False}, None),
    "TCP beside idle ports": ({"tcp": (1e8, 1e8)}, "socket"),
    "TCP over IPoIB": ({"tcp": (1e9, 1e9), "port": (1.03e9, 1.03e9)}, "socket"),
    "TCP beside ports without counters": ({"tcp": (1e8, 1e8), "port": (None, None)}, None),
    "only data": ({"tcp": (2e6, 9e8), "holds": False}, None),
    "only a checkpoint": ({"tcp": (9e8, 2e6), "holds": False}, None),
    "one peer both ways beside data": ({"tcp": (5e7, 9e8), "holds": False, "tcp_peers": (PEER,)}, "socket"),
    "a server that is no rank": ({"tcp": (1e8, 1e8), "holds": False, "job": None}, None),
    "nothing known": ({"tcp": (None, None), "port": (None, None)}, None),
    "NCCL_NET": ({"settings": {"NCCL_NET": "Socket"}}, "socket"),
    "NCCL_IB_DISABLE": ({"settings": {"NCCL_IB_DISABLE": "1"}, "holds": False}, "socket"),
    "NCCL_IB_DISABLE with a plugin's device": ({"settings": {"NCCL_IB_DISABLE": "1"}}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_evidence(case):
    options, expected = CASES[case]
    assert transport(**options) == expected


def test_a_verdict_outlasts_quiet_ticks_and_short_bursts():
    debouncer = TransportDebouncer()
    seen = [None, "rdma", None, "socket", "socket", "rdma", "socket", "socket", "socket"]
    assert [debouncer.update(Transport(name, None, "")).name for name in seen] == [None, *["rdma"] * 7, "socket"]


async def test_ranks_that_are_all_here_need_no_network(node):
    ranks = [node.start(job="job", rank=number, world_size=2) for number in range(2)]
    found = await node.watch(*ranks).nccl()
    assert (found.transport, found.transport_source) == ("local", "evidence")
    assert (await node.watch(ranks[0]).nccl()).transport is None


def sampled(file="train.py", **phases):
    frames = (StackFrame(name="forward", file=file, line=1, library=False),)
    phases = {"communication": 30.0} | phases
    profile = Profile(window_s=3, thread="main", samples=99, lost_pct=0, margin_pct=9, phases=phases, frames=frames)
    return replace(RANK, profile=profile)


def test_samples_give_the_share_of_a_rank_without_a_gpu():
    assert collective_share(sampled())[:2] == (30, "samples")
    assert collective_share(replace(sampled(), rank=None)) == (None, None, None)


@pytest.mark.parametrize(
    ("process", "on_gpu", "words"),
    [
        (replace(sampled(), gpus=(GpuUse(index=0),)), False, "Inspector"),
        (sampled(), True, "Inspector"),
        (sampled("/venv/torch/nn/parallel/distributed.py"), False, "DDP"),
        (sampled(backward=100, communication=0), False, "DDP"),
        (sampled(compute=60), False, "compiled"),
        (RANK, False, "samples"),
    ],
)
def test_a_share_that_would_mislead_is_unknown(process, on_gpu, words):
    share = collective_share(process, on_gpu=on_gpu)
    assert (share.pct, share.source, words in share.detail) == (None, None, True)
