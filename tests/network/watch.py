"""The real collectors and analysis on a sysfs tree, with a clock that the test turns."""

from datetime import datetime, timezone

from msgspec.structs import replace

from mltop.analysis.assembler import Assembler
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.collectors.netdev import NetdevCollector
from mltop.collectors.rdma.collector import RdmaCollector
from mltop.model.readings import Readings
from mltop.views.link_tree import link_rows


class Watch:
    def __init__(self, sysfs):
        kinds = {"infiniband": RdmaCollector, "net": NetdevCollector}
        self._collectors = [make(sysfs) for name, make in kinds.items() if (sysfs / "class" / name).exists()]
        self._assembler = Assembler(load_ruleset(), Attachment(()))
        self._now = 0

    def tick(self, seconds=1, **others):
        """The links by name. The whole snapshot is kept as `snapshot`."""
        self._now += seconds
        links = tuple(
            replace(each, read_at=self._now, health_read_at=each.health_read_at and self._now)
            for collector in self._collectors
            for each in collector.read(health_age_s=0)
        )
        readings = Readings(time=datetime.now(timezone.utc), now=self._now, hostname="node", links=links, **others)
        self.snapshot = self._assembler.assemble(readings)
        return {link.name: link for link in self.snapshot.links}

    @property
    def sent(self):
        """The host's totals: RDMA, then IP."""
        return self.snapshot.host.rdma_tx_bytes_per_s, self.snapshot.host.network_tx_bytes_per_s

    @property
    def tree(self):
        return [row.branch + row.link.name for row in link_rows(self.snapshot.links)]


def read(sysfs):
    return Watch(sysfs).tick()


def troubles(link):
    return {each.kind: each.severity for each in link.troubles}
