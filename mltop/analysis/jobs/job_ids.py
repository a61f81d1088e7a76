"""Gives a job one id where its hosts name its master differently: `localhost` on the first, a name or an address."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec.structs import replace

from mltop.model.job import Master
from mltop.model.process import SERVERS
from mltop.model.snapshot import Round, Snapshot


@dataclass
class _Part:
    """The processes that have one job id, on all hosts."""

    port: str
    ids: list[str]
    masters: set[tuple[str, str | None]] = field(default_factory=set)  # each host, with the address that it was given
    ranks: set[tuple[str | None, int]] = field(default_factory=set)  # with their role, where it is numbered apart
    sizes: dict[str | None, int] = field(default_factory=dict)  # by such a role
    peers: set[tuple[str, str]] = field(default_factory=set)  # each host, with an address that it is connected to

    def absorb(self, other: "_Part") -> bool:
        """Merge `other` into this part and return True, unless a rank is in both or their world sizes differ."""
        if self.ranks & other.ranks or any(self.sizes.get(role, size) != size for role, size in other.sizes.items()):
            return False
        self.ids += other.ids
        self.masters |= other.masters
        self.ranks |= other.ranks
        self.sizes |= other.sizes
        self.peers |= other.peers
        return True


class JobJoiner:
    """Remembers what it has joined, so that a job keeps its id when a host stops answering or its ranks exit."""

    def __init__(self) -> None:
        self._shared_ids: dict[tuple[str, str], str] = {}  # by host, and the id that it gave the job

    def join(self, snapshots: Round, masters: Sequence[Mapping[str, Master]]) -> tuple[Round, list[dict[str, str]]]:
        """Return the round with one id for each job, the one that was shown first, and each host's changed ids."""
        earlier = {own: shared for (_, own), shared in self._shared_ids.items()}
        parts: dict[str, _Part] = {}
        for part in sorted(_find_parts(snapshots, masters), key=lambda each: _precedence(each, earlier)):
            shared = earlier.get(part.ids[0], part.ids[0])
            if shared not in parts:
                parts[shared] = part
            elif not parts[shared].absorb(part):
                parts[part.ids[0]] = part  # one of them has been started anew, as another job
        _merge(parts, snapshots)

        ids = {own: shared for shared, part in parts.items() for own in part.ids}
        silent = {each.host.name for each in snapshots if not each.reached}
        self._shared_ids = {key: shared for key, shared in self._shared_ids.items() if key[0] in silent}
        changed_ids = []
        for snapshot, known in zip(snapshots, masters, strict=True):
            here = {own: ids[own] for own in known if own in ids}
            self._shared_ids.update(((snapshot.host.name, own), shared) for own, shared in here.items())
            changed_ids.append({own: shared for own, shared in here.items() if own != shared})
        return tuple(map(with_job_ids, snapshots, changed_ids)), changed_ids


def _precedence(part: _Part, earlier: Mapping[str, str]) -> tuple[bool, bool, int, bool]:
    """Return a key that sorts first the part whose id to keep. Among new ones, that is the one on most hosts."""
    own = part.ids[0]
    return own not in earlier, earlier.get(own) != own, -len(part.masters), not any(each for _, each in part.masters)


def _find_parts(snapshots: Round, masters: Sequence[Mapping[str, Master]]) -> list[_Part]:
    parts: dict[str, _Part] = {}
    for snapshot, known in zip(snapshots, masters, strict=True):
        for process in snapshot.processes:
            if not (process.job and (master := known.get(process.job))):
                continue
            part = parts.get(process.job) or parts.setdefault(process.job, _Part(master.port, [process.job]))
            role = process.role if process.role in SERVERS else None
            part.masters.add((snapshot.host.name, master.address))
            part.peers.update((snapshot.host.name, each.address) for each in process.tcp_peers or () if not each.local)
            if process.rank is not None:
                part.ranks.add((role, process.rank))
            if process.world_size:
                part.sizes[role] = process.world_size
    return list(parts.values())


def _merge(parts: dict[str, _Part], snapshots: Round) -> None:
    """Merge each part into an earlier one with the same port, if both name one master or are connected."""
    if len({part.port for part in parts.values()}) == len(parts):
        return
    names = _HostNames(snapshots)
    master_hosts: dict[str, set[str]] = {}
    earlier: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)  # by port, and a master's host or a link
    for job, part in list(parts.items()):
        meets_on = {found for host, name in part.masters if (found := names.host_of(name) if name else host)}
        # A name that no host knows itself by, such as a DNS alias, leaves the connections to go by.
        links = sorted({(host, peer) for host, address in part.peers if (peer := names.host_of(address))})
        signs = [*((part.port, host) for host in meets_on), *((part.port, *link) for link in links)]
        mirrored = ((port, *reversed(hosts)) for port, *hosts in signs)
        kept = job
        for other in dict.fromkeys(other for sign in mirrored for other in earlier[sign]):
            if len(master_hosts[other] | meets_on) <= 1 and parts[other].absorb(part):
                kept = other
                del parts[job]
                break
        master_hosts[kept] = master_hosts.get(kept, set()) | meets_on
        for sign in signs:
            earlier[sign].append(kept)


class _HostNames:
    """Tells which watched host a name or an IP address stands for."""

    def __init__(self, snapshots: Round) -> None:
        self._by_name: defaultdict[str, set[str]] = defaultdict(set)
        self._by_prefix: defaultdict[str, set[str]] = defaultdict(set)
        for snapshot in snapshots:
            host, remote = snapshot.host.name, snapshot.remote
            for name in (host.rpartition("@")[2], *((remote.hostname or host, *remote.addresses) if remote else ())):
                self._by_name[name.lower()].add(host)
                for prefix in _prefixes(name.lower()):
                    self._by_prefix[prefix].add(host)

    def host_of(self, name: str) -> str | None:
        """Return the host with this name, with or without a domain. None if several fit, as for Docker's 172.17.0.1."""
        fitting = self._by_prefix.get(name) or {
            each for part in _prefixes(name) for each in self._by_name.get(part, ())
        }
        return next(iter(fitting)) if len(fitting) == 1 else None


def _prefixes(name: str) -> Iterator[str]:
    """Yield `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return accumulate(name.split("."), "{}.{}".format)


def with_job_ids(snapshot: Snapshot, new_ids: Mapping[str, str]) -> Snapshot:
    if not new_ids:
        return snapshot
    processes = (replace(each, job=new_ids.get(each.job or "", each.job)) for each in snapshot.processes)
    jobs = (replace(each, id=new_ids.get(each.id or "", each.id)) for each in snapshot.jobs)
    return replace(snapshot, processes=tuple(processes), jobs=tuple(jobs))
