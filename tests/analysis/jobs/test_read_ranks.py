from mltop.analysis.assembler import Assembler
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.model.readings import DefaultGroup, Readings
from tests.analysis.jobs.test_missing_ranks import missing, torchrun
from tests.analysis.jobs.test_tracker import GROUP, NOW, SPAWNED, process

LOOPBACK, REMOTE = ({"MASTER_ADDR": address, "MASTER_PORT": "1"} for address in ("localhost", "node0"))
PARENT = process(10)


def spawned(pid, **options):
    return process(pid, 10, command=SPAWNED, **GROUP | options)


def watch(host="node1"):
    """Returns a function of the processes, and of the rank, size and master that are read of each PID."""
    assembler = Assembler(load_ruleset(), Attachment(()))

    def look(found, read):
        groups = {(pid, NOW): DefaultGroup(*each) for pid, each in read.items()}
        return assembler.assemble(Readings(time=NOW, now=0, hostname=host, processes=tuple(found)), groups)

    return look


def places(snapshot):
    ranks = (each for each in snapshot.processes if each.rank is not None)
    return {each.pid: (each.rank, each.world_size, each.rank_inferred) for each in ranks}


def test_a_guess_gives_way_to_what_is_read_and_the_job_keeps_its_id_to_its_last_rank():
    look, helper = watch(), process(13, 12, 10, command=SPAWNED)
    family = PARENT, spawned(11), spawned(12), helper
    guessed = look(family, {})
    assert (places(guessed), missing(guessed)) == ({11: (0, 2, True), 12: (1, 2, True)}, [()])
    read = look(family, {11: (1, 3, LOOPBACK), 12: (2, 3, LOOPBACK), 13: (2, 3, LOOPBACK)})
    assert (places(read), missing(read)) == ({11: (1, 3, False), 12: (2, 3, False)}, [(0,)])
    assert [worker.pid for each in read.processes for worker in each.workers] == [13]
    last = look((PARENT, spawned(11)), {})
    assert (places(last), missing(last)) == ({11: (1, 3, False)}, [(0, 2)])
    assert guessed.jobs[0].id == read.jobs[0].id == last.jobs[0].id


def test_the_one_rank_that_is_left_misses_its_peer_unless_that_may_still_be_starting():
    read = {11: (1, 2, LOOPBACK)}
    tracker = process(9, 10, framework=None, command="python -c resource_tracker")
    assert missing(watch()((PARENT, tracker, spawned(11)), read)) == [(0,)]
    assert not any(missing(watch()((PARENT, spawned(11), spawned(12, group=False)), read)))
    assert missing(watch()((PARENT, spawned(11)), {11: (1, 2, REMOTE)})) == [()]


def test_ranks_started_by_hand_form_a_job_and_one_that_is_not_read_is_not_missing():
    look, ranks = watch(), [process(pid, command=f"python train.py --rank {pid}", **GROUP) for pid in (20, 21)]
    assert not any(missing(look(ranks, {20: (0, 2, LOOPBACK)})))
    assert [job.pids for job in look(ranks, {21: (1, 2, LOOPBACK)}).jobs] == [(20, 21)]
    assert missing(look(ranks[:1], {})) == [(1,)]


def test_spawned_ranks_that_name_their_master_in_code_are_one_job_across_hosts():
    family = PARENT, spawned(11), spawned(12)
    first, second = (watch(f"node{n}")(family, {11: (n, 4, REMOTE), 12: (n + 1, 4, REMOTE)}) for n in (0, 2))
    assert (first.jobs[0].id, places(second)) == (second.jobs[0].id, {11: (2, 4, False), 12: (3, 4, False)})


def test_a_launchers_ranks_yield_only_to_a_group_of_the_jobs_size():
    ranks = [process(20 + number, **GROUP, **torchrun(number, 2, 8)) for number in range(2)]
    assert places(watch()(ranks, {20: (1, 2), 21: (0, 2)})) == {20: (0, 8, False), 21: (1, 8, False)}
    found = watch()(ranks, {20: (5, 8), 21: (4, 8)})
    assert (places(found), missing(found)) == ({20: (5, 8, False), 21: (4, 8, False)}, [()])
