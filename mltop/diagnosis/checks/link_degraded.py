"""A link that is slower than its siblings, or than the same port on the job's other hosts."""

from collections import defaultdict
from collections.abc import Iterator

from mltop.diagnosis.candidate import Candidate
from mltop.diagnosis.job import JobContext
from mltop.diagnosis.kind import Kind, Need, Symptom
from mltop.diagnosis.signals.link_troubles import SLOW_TROUBLES, report_links
from mltop.diagnosis.signals.odd_hardware import FEWEST_COMPARED, Property, report_odd_parts
from mltop.model.link import Link
from mltop.model.units import bit_rate, byte_rate

_CARRYING_BYTES_PER_S, _UNUSED_SHARE = 100e6, 0.02
_PROPERTIES: tuple[Property[Link], ...] = (
    Property(
        "line speed",
        "bits_per_s",
        lambda link: link.speed_bits_per_s if link.state == "up" else None,
        bit_rate,
        "Collectives go at the pace of the slowest link. Have its cable and its port checked.",
    ),
    Property(
        "send rate",
        "bytes_per_s",
        lambda link: link.tx_bytes_per_s if link.rdma else None,
        byte_rate,
        "The job does not use it on that host. Check its state, and NCCL_IB_HCA there.",
        is_odd=lambda own, usual: usual >= _CARRYING_BYTES_PER_S and own < _UNUSED_SHARE * usual,
    ),
)


def compare_hosts(job: JobContext) -> Iterator[Candidate]:
    if len(job.hosts) < FEWEST_COMPARED:
        return
    named = {(each.host, link) for each in job.findings for link in each.links}  # these need no second finding
    models: defaultdict[object, list[tuple[str, Link]]] = defaultdict(list)
    for host in job.hosts:
        links = job.round.snapshots[host].links
        # Where a job has RDMA, its Ethernet carries little of it.
        rdma = any(link.rdma and link.state == "up" for link in links)
        for link in links:
            if link.rdma == rdma and link.counted and (host, link.name) not in named:
                models[link.name, link.model].append((host, link))
    for prop in _PROPERTIES:
        yield from report_odd_parts(job, KIND, prop, models.values())


KIND: Kind = Kind(
    name="link_degraded",
    order=140,
    when="A link is slower than its siblings, or than the same port on the job's other hosts. Or it is idle while "
    f"those send {byte_rate(_CARRYING_BYTES_PER_S)}.",
    cure="Reseat or replace the cable.",
    needs=(Need.RDMA,),
    check_host=lambda host: report_links(host, KIND, lambda trouble: trouble in SLOW_TROUBLES),
    check_job=compare_hosts,
    explains=(Symptom.WAITING,),
    debounced=False,
    evidence_on="link",
)
