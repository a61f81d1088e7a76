"""A link whose error counters grow."""

from collections.abc import Iterator

from mltop.diagnosis.candidate import Result, Skipped
from mltop.diagnosis.context import HostContext
from mltop.diagnosis.kind import Kind, Need
from mltop.diagnosis.signals.link_troubles import DOWN_TROUBLES, SLOW_TROUBLES, report_links


def check(host: HostContext) -> Iterator[Result]:
    yield from report_links(host, KIND, lambda trouble: trouble not in (*DOWN_TROUBLES, *SLOW_TROUBLES))
    if port := next((each for each in host.active_ports if each.error_growth is None), None):
        yield Skipped((KIND.name,), f"{port.name}: {port.detail or 'Its error counters have not been read twice yet.'}")


KIND = Kind(
    name="link_errors",
    order=180,
    when="A link's [error counters](reference/network.md#health) grow.",
    cure="It depends on the counter, and the finding says.",
    needs=(Need.RDMA,),
    check_host=check,
    debounced=False,
    evidence_on="link",
)
