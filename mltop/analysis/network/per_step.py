"""Estimates the bytes sent and received per step. Traffic comes in bursts, so it is averaged over many steps."""

import math
from collections import deque
from collections.abc import Hashable
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from mltop.model.job import Job
from mltop.model.process import Process
from mltop.model.profile import LIVE_WINDOW_S
from mltop.model.snapshot import Snapshot

_WINDOW_S, _WINDOW_STEPS = 30, 10
_MIN_STEPS = 3
_SAME_SPEED_TOLERANCE = 0.25

_TxRx = tuple[float | None, float | None]


class _Interval(NamedTuple):
    seconds: float
    tx_bytes_per_s: float
    rx_bytes_per_s: float
    step_s: float | None


class StepTraffic:
    def __init__(self) -> None:
        self._recent: dict[Hashable, deque[_Interval]] = {}

    def attach(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with bytes per step for its processes and jobs. It must already have its profiles."""
        earlier, self._recent = self._recent, {}
        steps = {each.pid: each.profile.step_s for each in snapshot.processes if each.profile and each.profile.step_s}

        def per_step(key: Hashable, tx: float | None, rx: float | None, step_s: float | None) -> _TxRx:
            recent = self._recent[key] = earlier.get(key, deque())
            if tx is None or rx is None:
                return None, None
            recent.append(_Interval(snapshot.interval_s, tx, rx, step_s))
            return _bytes_per_step(recent, step_s)

        def of_process(process: Process) -> Process:
            if not process.tcp_peers:
                return process
            tx, rx = per_step(
                process.key, process.tcp_tx_bytes_per_s, process.tcp_rx_bytes_per_s, steps.get(process.pid)
            )
            return replace(process, tcp_tx_bytes_per_step=tx, tcp_rx_bytes_per_step=rx)

        def of_job(job: Job) -> Job:
            known = [steps[pid] for pid in job.pids if pid in steps]
            step_s = round(median(known), 4) if known else None
            tx, rx = per_step(job.key, *_off_host_rates(job), step_s)
            return replace(job, step_s=step_s, tx_bytes_per_step=tx, rx_bytes_per_step=rx)

        return replace(
            snapshot, processes=tuple(map(of_process, snapshot.processes)), jobs=tuple(map(of_job, snapshot.jobs))
        )


def _bytes_per_step(recent: deque[_Interval], step_s: float | None) -> _TxRx:
    """Return the bytes sent and received per step, after dropping intervals that are old or had another step time."""
    seconds = sum(each.seconds for each in recent)
    while True:
        oldest = recent[0]
        same_speed = not step_s or math.isclose(oldest.step_s or 0, step_s, rel_tol=_SAME_SPEED_TOLERANCE)
        window_s, steps = (_WINDOW_S, _WINDOW_STEPS) if same_speed else (LIVE_WINDOW_S, _MIN_STEPS)
        if seconds - oldest.seconds < max(window_s, steps * (step_s or 0)):
            break
        seconds -= recent.popleft().seconds
    if not step_s or seconds < _MIN_STEPS * step_s:
        return None, None
    sent = sum(each.tx_bytes_per_s * each.seconds for each in recent)
    received = sum(each.rx_bytes_per_s * each.seconds for each in recent)
    return round(sent / seconds * step_s), round(received / seconds * step_s)


def _off_host_rates(job: Job) -> _TxRx:
    def both(rdma: float | None, tcp: float | None) -> float | None:
        if tcp is None or (rdma is None and (job.ports or job.rdma_detail)):
            return None
        return tcp + (rdma or 0)

    return (
        both(job.rdma_tx_bytes_per_s, job.remote_tcp_tx_bytes_per_s),
        both(job.rdma_rx_bytes_per_s, job.remote_tcp_rx_bytes_per_s),
    )
