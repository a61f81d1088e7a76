"""A round from the snapshots that could be read."""

from collections.abc import Mapping, Sequence

from mltop.model.snapshot import Host, Remote, Round, Snapshot, Source

_MISSING = Source(name="transport", state="failed", detail="The recording lacks its snapshot.")


def seat(found: Mapping[str, Snapshot], hosts: Sequence[str]) -> Round:
    """`found` has at least one of the `hosts`. The others count as not reached."""
    some = next(iter(found.values()))
    if some.remote is None:
        return (some,)
    place = Remote(round=some.remote.round, host_count=some.remote.host_count)

    def of(name: str) -> Snapshot:
        if (snapshot := found.get(name)) is None:
            host, simulated = Host(name=name), some.simulated
            return Snapshot(
                time=some.time, interval_s=0, simulated=simulated, host=host, remote=place, sources=(_MISSING,)
            )
        return snapshot

    return tuple(map(of, hosts))
