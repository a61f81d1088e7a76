"""Finds the processes of each inference server, and gives them one job, their roles and their ranks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from mltop.analysis.jobs.environment import Membership, Memberships, declared_membership, job_id
from mltop.analysis.jobs.memberships import start_order
from mltop.analysis.jobs.server_commands import ServerCommands
from mltop.model.process import Process, ProcessKey
from mltop.model.readings import ProcessReading, Readings
from mltop.model.serving import SERVER_PARTS, Serving

_NOT_ASKED = "Pass --server-metrics to read its requests and tokens."
_NO_FRONTEND = "It has no front end on this host, so there are no metrics to read."


class ServerTracker:
    """Remembers each process's server, since a front end can die before its workers, and a connection can close."""

    def __init__(self, commands: ServerCommands) -> None:
        self._commands = commands
        self._jobs: dict[ProcessKey, str] = {}

    def update(
        self, host: Readings, readings: Mapping[int, ProcessReading], listed: Mapping[int, Process]
    ) -> dict[int, Process]:
        """Return those of the `listed` processes that make up servers, with `server`, `role`, `job` and `serving`."""
        trees = sorted(self._find_trees(readings, listed), key=lambda tree: _seniority(tree[0]))
        jobs: list[str] = []
        servers: defaultdict[str, list[Process]] = defaultdict(list)
        signs = [{(tree[0].server, sign) for sign in _signs(tree, host, readings)} for tree in trees]
        for tree, own in zip(trees, signs, strict=True):
            root = _root(tree, readings)
            seniors = (job for job, theirs in zip(jobs, signs, strict=False) if own & theirs)
            joined = next(seniors, None) or self._jobs.get(tree[0].key)
            jobs.append(joined if joined and tree[0].role != "frontend" else job_id(host.hostname, *root.key))
            servers[jobs[-1]] += tree
        self._jobs = {each.key: job for job, members in servers.items() for each in members}
        return {each.pid: each for job, members in servers.items() for each in self._describe(job, members, readings)}

    def _find_trees(self, readings: Mapping[int, ProcessReading], listed: Mapping[int, Process]) -> list[list[Process]]:
        """Return each server process that has none above it, together with those below it, the most senior first."""
        found: dict[int, Process] = {}
        trees: dict[int, list[Process]] = {}  # by each member
        if not any(self._commands.match(each.command, each.loaded_frameworks) for each in listed.values()):
            return []
        for pid in sorted(listed, key=lambda pid: len(readings[pid].ancestors)):
            process, parent = listed[pid], readings.get(listed[pid].ppid)
            above = next((found[each] for each in readings[pid].ancestors if each in found), None)
            is_fork = parent and parent.process.command == process.command
            match = None if is_fork else self._commands.match(process.command, process.loaded_frameworks)
            may_work = not match and (process.on_gpu or readings[pid].has_group_thread)
            if may_work and above and above.role == "frontend" and above.server in self._commands.distributed:
                match = above.server or "", "worker"  # as MPI starts them, without a title
            if not match:
                continue
            found[pid] = replace(process, server=match[0], framework=match[0], role=match[1])
            above = above if above and above.server == match[0] else None
            if above and above.server not in self._commands.distributed:  # a router, with a server for each model
                trees[above.pid][:], above = [replace(above, role="launcher")], None
            trees[pid] = trees[above.pid] if above else []
            trees[pid].append(found[pid])
        return [sorted(tree, key=_seniority) for pid, tree in trees.items() if tree[0].pid == pid]

    def _describe(self, job: str, members: list[Process], readings: Mapping[int, ProcessReading]) -> Iterator[Process]:
        lead, engine = next((each for each in members if each.role != "launcher"), None), members[0].server or ""
        options = self._commands.options(engine, [readings[each.pid] for each in reversed(members)])
        state, detail = ("off", _NOT_ASKED) if members[0].role == "frontend" else ("unavailable", _NO_FRONTEND)
        serving = Serving(engine=engine, state=state, detail=detail, options=options)
        for each in members:
            each = replace(each, serving=serving) if each is lead else each
            if engine in self._commands.distributed:
                yield replace(each, job=job, role="frontend" if each.role == "helper" else each.role)
            else:
                yield replace(each, role="launcher" if each.role == "launcher" else None)


def with_server_memberships(
    servers: Mapping[int, Process], readings: Mapping[int, ProcessReading], memberships: Memberships
) -> dict[int, Membership | None]:
    """Return the memberships, with the job of each server for its processes and for whatever they have started."""
    if not servers:
        return dict(memberships)
    peers: defaultdict[tuple[str, str | None], list[Process]] = defaultdict(list)
    for each in servers.values():
        if each.job:
            peers[each.job, each.role].append(each)
    # An engine inherits the rank of a trainer that starts it. Only a launcher's is meant for its children.
    launchers = {pid for pid, each in servers.items() if each.role == "launcher"}
    declared = {
        pid: memberships[pid]
        for pid, each in servers.items()
        if each.ppid in launchers or memberships[pid] != memberships.get(each.ppid)
    }
    own: dict[int, Membership] = {}
    for (job, role), members in peers.items():
        own |= {each.pid: Membership(job, role=role) for each in members}
        # An engine that has workers only schedules.
        if role == "worker" or (role == "engine" and (job, "worker") not in peers):
            own |= _number(members, Membership(job, role=role), declared)
    nearest = {pid: next(filter(servers.__contains__, (pid, *each.ancestors)), 0) for pid, each in readings.items()}
    return {**memberships, **{pid: own.get(above) for pid, above in nearest.items() if above}}


def _number(members: Sequence[Process], base: Membership, declared: Memberships) -> dict[int, Membership]:
    """Return the ranks that they declare, or else those in their titles, or else ranks in the order of the titles."""
    known = {each.pid: its for each in members if (its := declared.get(each.pid)) and its.rank is not None}
    if len({each.rank for each in known.values()}) == len(members):
        return {
            pid: base._replace(rank=each.rank, world_size=each.world_size, inferred=each.inferred)
            for pid, each in known.items()
        }
    titles = {each.pid: list(map(int, re.findall(r"[CDEPT]P(\d{1,6})", "".join(each.command[:1])))) for each in members}
    pids = [each.pid for each in sorted(members, key=lambda each: (titles[each.pid], start_order(each)))]
    columns = (each for each in zip(*map(titles.__getitem__, pids), strict=False) if len(set(each)) == len(pids))
    ranks = next(columns, range(len(pids)) if len(pids) > 1 else ())
    return {pid: base._replace(rank=rank, inferred=True) for pid, rank in zip(pids, ranks, strict=False)}


def _signs(tree: Sequence[Process], host: Readings, readings: Mapping[int, ProcessReading]) -> Iterator[object]:
    """Yield what two trees of one server have in common: a script that started both, an MPI job, or a connection."""
    root = _root(tree, readings)
    if root.role != "frontend" and (parent := readings.get(root.ppid)):
        declared = declared_membership(readings[root.pid].environment, "")
        if declared and declared.named and declared != declared_membership(parent.environment, ""):
            yield declared.job
        elif parent.python and root.role != "launcher":  # a title that comes again is the script's next server
            twins = (each.process for each in readings.values() if each.process.ppid == root.ppid)
            yield (
                root.ppid,
                sum(x.command[:1] == root.command[:1] and start_order(x) < start_order(root) for x in twins),
            )
    for each in tree:
        tcp = host.connections.get(each.key)
        sockets = tcp.sockets.values() if tcp and tcp.sockets else ()
        yield from (frozenset((one.own_port, one.peer_port)) for one in sockets if one.local)


def _root(tree: Sequence[Process], readings: Mapping[int, ProcessReading]) -> Process:
    return min(tree, key=lambda each: len(readings[each.pid].ancestors))


def _seniority(process: Process) -> tuple[object, ...]:
    return SERVER_PARTS.index(process.role or ""), start_order(process)
