"""Which processes are ranks of one job, which launched them, and which only work for another."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from mltop.analysis.jobs.identity import start_order
from mltop.analysis.jobs.launchers import Place
from mltop.model.process import SERVERS, Process
from mltop.model.readings import ProcessReading

# These start ranks on behalf of their own parent, which only waits.
_GO_BETWEENS = ("deepspeed.launcher.launch", "from multiprocessing.forkserver import")
_BUSY_PCT = 50


def arrange(
    readings: Mapping[int, ProcessReading],
    listed: Mapping[int, Process],
    places: Mapping[int, Place | None],
    pinned: Collection[int],
    loader_names: Collection[str],
    earlier: Collection[Process] = (),
) -> tuple[Process, ...]:
    """Gives the `listed` processes their ranks, adds their launchers, and folds workers that are not `pinned`.

    `earlier` is the previous result.
    """
    trainers: dict[int, Process] = {}
    workers: defaultdict[int, list[Process]] = defaultdict(list)
    for pid in sorted(listed, key=lambda pid: len(readings[pid].ancestors)):
        process = listed[pid]
        parent = next((trainers[above] for above in readings[pid].ancestors if above in trainers), None)
        loader = process.name in loader_names
        inherits = parent and places[pid] == places[parent.pid] and (places[pid] or parent.on_gpu)
        if parent and not process.on_gpu and pid not in pinned and (loader or inherits):
            workers[parent.pid].append(replace(process, role="loader" if loader else "subprocess"))
        else:
            trainers[pid] = replace(process, role="loader") if loader else process

    launchers = _bereft(earlier, readings, trainers, places) | _find_launchers(readings, trainers, places)
    numbered = _number_the_rest((each for pid, each in trainers.items() if pid not in launchers), places)
    arranged = {}
    for pid, process in trainers.items():
        if place := numbered.get(pid, places[pid]):
            process = replace(
                process,
                job=place.job,
                rank=place.rank,
                rank_inferred=place.inferred,
                world_size=place.world_size,
                role=process.role or place.role,
            )
        arranged[pid] = replace(process, workers=tuple(sorted(workers[pid], key=lambda worker: worker.pid)))
    for pid, job in launchers.items():
        launcher = arranged.get(pid, readings[pid].process)
        arranged[pid] = replace(launcher, role="launcher", job=job, rank=None, rank_inferred=False, world_size=None)
    return tuple(arranged[pid] for pid in sorted(arranged))


def rank_order(process: Process) -> tuple[int, int]:
    return process.rank or 0, process.pid


def _bereft(
    earlier: Collection[Process],
    readings: Mapping[int, ProcessReading],
    trainers: Mapping[int, Process],
    places: Mapping[int, Place | None],
) -> dict[int, str]:
    """A torchrun that srun started has a rank's variables, and would pass for one once its own ranks have ended."""
    return {
        each.pid: each.job
        for each in earlier
        if each.role == "launcher" and each.job and (now := trainers.get(each.pid)) and now.key == each.key
        if places[each.pid] and not (now.on_gpu or readings[each.pid].has_group_thread)
        if (now.cpu_pct or 0) < _BUSY_PCT
    }


def _find_launchers(
    readings: Mapping[int, ProcessReading], trainers: Mapping[int, Process], places: Mapping[int, Place | None]
) -> dict[int, str]:
    """With their jobs. A launcher is not sampled, so any sign that a process works rules it out."""

    def only_waits(pid: int, job: str) -> bool:
        if pid not in trainers:
            return pid != 1 and not readings[pid].has_group_thread
        place = places[pid]
        takes_part = place and (place.inferred or (place.role and place.job == job))
        return not (takes_part or trainers[pid].on_gpu or readings[pid].has_group_thread)

    started: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for pid, process in trainers.items():
        if (place := places[pid]) and process.ppid in readings and places[process.ppid] != place and not process.role:
            started[process.ppid][pid] = place.job

    launchers = {}
    for pid, children in started.items():
        job, *others = set(children.values())
        if others or all(child in started for child in children) or not only_waits(pid, job):
            continue
        # A trainer may start its own parameter server.
        if pid in trainers and all(place and place.role in SERVERS for place in map(places.get, children)):
            continue
        launchers[pid] = job
        process = readings[pid].process
        go_between = any(argument.startswith(_GO_BETWEENS) for argument in process.command[:6])
        if go_between and process.ppid in trainers and only_waits(process.ppid, job):
            launchers[process.ppid] = job
    return launchers


def _number_the_rest(trainers: Iterable[Process], places: Mapping[int, Place | None]) -> dict[int, Place]:
    """Members without a number get one by their start, where all of them are on this host."""
    peers: defaultdict[tuple[str, str | None], list[tuple[int, Place]]] = defaultdict(list)
    for process in sorted(trainers, key=start_order):
        if (place := places[process.pid]) and not process.role:
            peers[place.job, place.role].append((process.pid, place))
    return {
        pid: place._replace(rank=rank, inferred=True)
        for members in peers.values()
        if all(place.rank is None for _, place in members)
        for rank, (pid, place) in enumerate(members)
        if len(members) == place.world_size or (place.one_host and len(members) > 1)
    }
