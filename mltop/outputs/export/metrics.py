"""A round as Prometheus metrics. An unknown figure has no series."""

import functools
import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

from prometheus_client.utils import floatToGoString

from mltop import __version__
from mltop.diagnosis.checks import KINDS
from mltop.model.finding import SEVERITIES
from mltop.model.progress import SETTINGS
from mltop.model.snapshot import Round, Snapshot
from mltop.model.text import printable
from mltop.model.units import ranges
from mltop.outputs.export import metric_table as table

T = TypeVar("T")
Labels = Mapping[str, object]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_ITEMS, _MAX_LABEL_VALUES, _LONGEST_LABEL, _LONGEST_HOST = 256, 64, 96, 255


class _Families:
    """Writes the text format itself. prometheus_client would check and escape every label again for each series."""

    def __init__(self) -> None:
        self._helps: dict[str, str] = {}
        self._series = defaultdict[str, dict[str, float]](dict)  # by name, and then by labels
        self._host: list[str] = []

    def begin_host(self, name: str) -> None:
        """Label all later series with this host. Its name is not cut, since two may differ only at the end."""
        self._host = [_label("host", name, _LONGEST_HOST)]

    def add(self, name: str, help: str, labels: Labels, value: float | None = 1) -> None:
        """Add a series, unless its value is unknown or it has been added already."""
        if value is not None:
            self._helps[name] = help
            self._series[name].setdefault(",".join(self._sorted(labels)), value)

    def add_by(self, name: str, help: str, labels: Labels, by: str, values: Mapping[Any, float | None]) -> None:
        """Add a series for each value of the label `by`."""
        self._add_by(name, help, self._sorted(labels), by, values)

    def add_all(self, prefix: str, metrics: Iterable[table.Metric[T]], thing: T, labels: Labels) -> None:
        texts = self._sorted(labels)
        joined = ",".join(texts)
        for metric in metrics:
            if isinstance(found := metric.figures(thing), dict):
                self._add_by(f"{prefix}_{metric.name}", metric.help, texts, metric.by, found)
            elif found is not None:
                self._helps[name := f"{prefix}_{metric.name}"] = metric.help
                self._series[name].setdefault(joined, found)

    def render(self) -> bytes:
        parts = []
        for short, values in self._series.items():
            name, kind = f"mltop_{short}", "counter" if short.endswith("_total") else "gauge"
            lines = [
                f"{name}{{{labels}}} {_number(value)}\n" if labels else f"{name} {_number(value)}\n"
                for labels, value in values.items()
                if math.isfinite(value)
            ]
            if lines:
                parts.append(f"# HELP {name} {self._helps[short]}\n# TYPE {name} {kind}\n{''.join(lines)}".encode())
        return b"".join(parts)

    def _add_by(self, name: str, help: str, texts: list[str], by: str, values: Mapping[Any, float | None]) -> None:
        at = bisect(texts, f"{by}=")
        before, after = ",".join([*texts[:at], ""]), ",".join(["", *texts[at:]])
        self._helps[name], series = help, self._series[name]
        for key, value in islice(values.items(), _MAX_LABEL_VALUES):
            if value is not None:
                series.setdefault(",".join(texts) if key in (None, "") else f"{before}{_label(by, key)}{after}", value)

    def _sorted(self, labels: Labels) -> list[str]:
        return sorted([_label(key, each) for key, each in labels.items() if each not in (None, "")] + self._host)


def render_metrics(snapshots: Round) -> bytes:
    families = _Families()
    families.add("build_info", "The version of mltop.", {"version": __version__})
    families.add(
        "simulated", "Whether the figures are made up by --demo.", {}, any(each.simulated for each in snapshots)
    )
    for snapshot in snapshots:
        if snapshot.remote:
            families.begin_host(snapshot.host.name)
            families.add("host_up", "Whether the remote host gave figures for this round.", {}, snapshot.reached)
        _add_host(families, snapshot)
    return families.render()


def _add_host(families: _Families, snapshot: Snapshot) -> None:
    families.add("host_info", "The host's name.", {} if snapshot.remote else {"host": snapshot.host.name})
    if snapshot.reached:
        families.add("snapshot_timestamp_seconds", "When the figures were taken.", {}, snapshot.time.timestamp())
        families.add_all("host", table.HOST, snapshot.host, {})
        for add in (_add_gpus, _add_processes, _add_links):
            add(families, snapshot)
    _add_findings(families, snapshot)  # other hosts can report an unreachable host's ranks as lost
    for source in snapshot.sources[:_MAX_ITEMS]:
        if snapshot.reached or source.name == "transport":
            families.add_all("source", table.SOURCE, source, {"source": source.name})


def _add_gpus(families: _Families, snapshot: Snapshot) -> None:
    for gpu in snapshot.gpus[:_MAX_ITEMS]:
        labels = {"gpu": gpu.index}
        facts = {"uuid": gpu.uuid, "name": gpu.name, "vendor": gpu.vendor, "driver": gpu.driver_version}
        families.add("gpu_info", "What the GPU is.", {**labels, **facts})
        families.add_all("gpu", table.GPU_STATE, gpu, labels)
        if gpu.state == "ok":  # otherwise its figures are stale
            families.add_all("gpu", table.GPU, gpu, labels)
            families.add_all("gpu", table.GPU_PART, gpu, labels)
            for instance in gpu.instances[:_MAX_LABEL_VALUES]:
                families.add_all("mig", table.GPU_PART, instance, labels | {"mig": instance.id})


def _add_processes(families: _Families, snapshot: Snapshot) -> None:
    for process in sorted(snapshot.processes, key=lambda each: not each.on_gpu)[:_MAX_ITEMS]:
        # Prometheus keeps `job` and `instance` for itself.
        labels = {"pid": process.pid, "job_id": process.job, "rank": process.rank}
        facts = {"user": process.user, "framework": process.framework, "role": process.role}
        families.add("process_info", "Whose and what the process is.", labels | facts)
        families.add_all("process", table.PROCESS, process, labels)
        if process.profile and process.profile_state == "ok":
            families.add_all("process", table.PROFILE, process.profile, labels)
        if process.progress:
            families.add_all("process", table.PROGRESS, process.progress, labels)
        if process.serving:
            families.add_all("server", table.SERVING, process.serving, labels)
        if process.settings:
            settings = {name: str(value).lower() for name, value in process.settings.items() if name in SETTINGS}
            families.add("process_settings_info", "Its known settings, each as a label.", labels | settings)


def _add_links(families: _Families, snapshot: Snapshot) -> None:
    # Each container brings a veth with a new name.
    stable = [link for link in snapshot.links if link.counted or link.virtual != "veth"]
    for link in stable[:_MAX_ITEMS]:
        labels = {"link": link.name}
        families.add("link_info", "What the link is.", {**labels, "kind": link.kind, "virtual": link.virtual})
        families.add_all("link", table.LINK, link, labels)


def _add_findings(families: _Families, snapshot: Snapshot) -> None:
    findings = snapshot.findings[:_MAX_ITEMS]
    unchecked = {each.kind for each in snapshot.unchecked} if snapshot.reached else set(KINDS)
    none_found = {kind: 0 for kind in KINDS if kind not in unchecked}
    for seriousness, severity in enumerate(SEVERITIES):
        counts = Counter(each.kind for each in findings if each.seriousness == seriousness)
        families.add_by("findings", "Current findings.", {"severity": severity}, "kind", none_found | counts)
    help = "Whether this kind could not be looked for, in some process or in all."
    families.add_by("finding_unchecked", help, {}, "kind", {kind: kind in unchecked for kind in KINDS})
    for each in sorted(findings, key=lambda each: each.since):
        causes: dict[str, Sequence[int]] = {"pids": each.pids, "ranks": each.ranks, "gpus": each.gpus}
        labels = {"kind": each.kind, "severity": SEVERITIES[each.seriousness], "links": ",".join(each.links)}
        labels |= {name: ranges(numbers) for name, numbers in causes.items()}
        help = "The earliest sign of a current finding. The labels name its cause."
        families.add("finding_start_time_seconds", help, labels, each.since.timestamp())
    for end in reversed(snapshot.endings[-_MAX_ITEMS:]):
        ending = {"outcome": end.outcome, "cause": end.cause, "job_id": end.job, "pid": end.pid, "rank": end.rank}
        help = "When a job ended. The labels say how, and who went first."
        families.add("ending_time_seconds", help, ending, end.time.timestamp() if end.time else None)


@functools.lru_cache(maxsize=4096, typed=True)
def _label(key: str, value: object, longest: int = _LONGEST_LABEL) -> str:
    text = printable(str(value)[:longest]).replace("\\", "\\\\").replace("\n", "\\n").replace('"', '\\"')
    return f'{key}="{text}"'


@functools.lru_cache(maxsize=4096)
def _number(value: float) -> str:
    return floatToGoString(round(value, 9) if abs(value) >= 1 else float(f"{value:.9g}"))  # type: ignore[no-untyped-call,no-any-return]
