import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from mltop.analysis.assembler import Assembler
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.model.process import Owner
from mltop.model.readings import Readings
from tests.analysis.jobs.test_tracker import GROUP, NOW, SPAWNED, process, tf
from tests.pretenders import Pretenders, tell
from tests.running import eventually

REMOTE, LOOPBACK = {"MASTER_ADDR": "node0", "MASTER_PORT": 1}, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}


def torchrun(rank, local_size=4, world_size=8, master=REMOTE):
    local = {"LOCAL_RANK": rank % local_size, "LOCAL_WORLD_SIZE": local_size, "TORCHELASTIC_RUN_ID": "none"}
    return master | local | {"RANK": rank, "WORLD_SIZE": world_size}


def missing(snapshot):
    return [job.missing_ranks for job in snapshot.jobs]


def watch():
    assembler = Assembler(load_ruleset(), Attachment(()))
    return lambda *found: assembler.assemble(Readings(time=NOW, now=0, hostname="node1", processes=found or None))


def rank(pid, number, *ancestors, size=8, master=REMOTE, **options):
    return process(pid, *ancestors, RANK=number, WORLD_SIZE=size, **master, **options)


def test_a_rank_is_missing_from_its_death_until_it_is_replaced(programs, tmp_path):
    pretenders = Pretenders(programs, tmp_path)
    _, second = (pretenders.start(RANK=number, WORLD_SIZE=8, **REMOTE) for number in (2, 3))
    assert missing(pretenders.snapshot()) == [()]
    second.kill()
    eventually(lambda: missing(pretenders.snapshot()) == [(3,)])  # while it is a zombie
    second.wait()
    assert missing(pretenders.snapshot()) == [(3,)]
    pretenders.start(RANK=3, WORLD_SIZE=8, **REMOTE)
    assert missing(pretenders.snapshot()) == [()]


def test_a_rank_that_died_unseen_is_missing_but_one_that_still_imports_is_not(programs, tmp_path):
    pretenders = Pretenders(programs, tmp_path)
    first, slow = pretenders.start(**torchrun(4)), pretenders.start("--later", **torchrun(6))
    assert [(job.pids, job.missing_ranks) for job in pretenders.snapshot().jobs] == [((first.pid,), (5, 7))]
    tell(slow, "load_framework()")
    eventually(lambda: slow.pid in pretenders.snapshot().jobs[0].pids)
    assert missing(pretenders.snapshot()) == [(5, 7)]


def open_mpi(number, local_rank, local_size=3, size=6):
    values = {"RANK": number, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()} | {"PMIX_NAMESPACE": "job"}


@pytest.mark.parametrize(
    ("environments", "expected"),
    [
        pytest.param([REMOTE | {"RANK": 1, "WORLD_SIZE": 4}], (), id="others may be on other hosts"),
        pytest.param([LOOPBACK | {"RANK": 1, "WORLD_SIZE": 4}], (0, 2, 3), id="all on this host"),
        pytest.param([LOOPBACK | {"RANK": 1}], (), id="no world size"),
        pytest.param([LOOPBACK | {"RANK": 0, "WORLD_SIZE": 4, "HOSTNAME": "a-master-0"}], (), id="kubeflow's master"),
        pytest.param([torchrun(1, 2, master=LOOPBACK)], (0,), id="a first node that calls itself localhost"),
        pytest.param([torchrun(1, 2), torchrun(4, 2)], (0, 5), id="two torchruns"),
        pytest.param([torchrun(1, 2, master=LOOPBACK) | {"LOCAL_RANK": 5}], (), id="variables that disagree"),
        pytest.param([open_mpi(3, 0), open_mpi(5, 2)], (4,), id="mpi in a row"),
        pytest.param([open_mpi(0, 0), open_mpi(2, 1)], (), id="mpi dealt in turn"),
        pytest.param([open_mpi(3, 0)], (), id="mpi either way"),
        pytest.param([open_mpi(1, 1, size=3)], (0, 2), id="mpi on one host"),
        pytest.param(
            [{"TF_CONFIG": tf(kind, worker=["localhost:1"] * 2, ps=["localhost:2"] * 3)} for kind in ("worker", "ps")],
            (1,),
            id="servers are numbered apart",
        ),
        pytest.param([LOOPBACK | {"RANK": 0, "WORLD_SIZE": 10**9 - 1}], tuple(range(1, 65)), id="a silly world"),
        pytest.param([torchrun(0, 10**9 - 1, 10**9 - 1)], tuple(range(1, 65)), id="a silly host"),
    ],
)
def test_variables_tell_which_ranks_belong_here(environments, expected):
    assert missing(watch()(*(process(pid, **each) for pid, each in enumerate(environments, 10)))) == [expected]


def test_ranks_in_a_neighbouring_container_are_not_missing():
    def contained(number):
        reading = rank(10 + number, number, size=3, master=LOOPBACK)
        return replace(reading, process=replace(reading.process, owner=Owner(container=str(number))))

    assert missing(watch()(contained(0), contained(1))) == [(2,), (2,)]


def test_what_a_rank_leaves_behind_does_not_replace_it():
    tick, wrapper = watch(), rank(20, 1, framework=None, name="sh")
    tick(rank(10, 0), wrapper, rank(21, 1, 20), rank(22, 1, 21, 20, name="pt_data_worker"), rank(23, 1, 21, 20))
    for _ in range(2):
        assert missing(tick(rank(10, 0), wrapper, rank(22, 1, name="pt_data_worker"), rank(23, 1))) == [(1,)]


def test_a_rank_is_not_missing_while_one_of_its_two_processes_runs():
    tick = watch()
    tick(rank(10, 0), rank(11, 1), rank(12, 1))
    assert missing(tick(rank(10, 0), rank(11, 1))) == [()]


def test_a_rank_that_wipes_its_environment_is_not_missing():
    tick = watch()
    tick(process(10, **torchrun(0, 2)), process(11, **torchrun(1, 2)))
    assert missing(tick(process(10, **torchrun(0, 2)), process(11))) == [()]


def test_a_job_that_ended_or_restarted_with_other_ranks_is_forgotten():
    tick = watch()
    tick(rank(10, 0), rank(11, 1))
    assert missing(tick(rank(20, 4), rank(21, 5))) == [()]
    assert missing(tick(process(99))) == []
    assert missing(tick(rank(30, 4))) == [()]


def test_a_failed_process_source_neither_loses_ranks_nor_forgets_them():
    tick = watch()
    tick(rank(10, 0), rank(11, 1))
    assert missing(tick()) == []
    assert missing(tick(rank(10, 0))) == [(1,)]


def spawned(*pids):
    ranks = (process(pid, 10, command=SPAWNED, **LOOPBACK, **GROUP) for pid in pids)
    return process(10), *ranks, *(process(pid + 100, pid, 10, **LOOPBACK) for pid in pids)


def numbers(snapshot):
    return {each.pid: (each.rank, each.world_size) for each in snapshot.processes if each.role != "launcher"}


def test_spawned_ranks_keep_their_numbers_when_others_end():
    tick = watch()
    tick(*spawned(12, 13))
    assert missing(tick(*spawned(11, 12, 13))) == [()]
    after = tick(*spawned(12, 13))
    assert (numbers(after), missing(after)) == ({12: (1, 3), 13: (2, 3)}, [(0,)])
    after = tick(*spawned(13))
    assert (numbers(after), missing(after)) == ({13: (2, 3)}, [(0, 1)])


def test_spawned_ranks_are_counted_afresh_when_one_joins():
    tick = watch()
    tick(*spawned(11, 12, 13, 14))
    after = tick(*spawned(13, 14, 15))
    assert (numbers(after), missing(after)) == ({13: (0, 3), 14: (1, 3), 15: (2, 3)}, [()])


def test_a_spawned_rank_that_died_unseen_is_not_guessed_at():
    ranks = (process(pid, 10, command=SPAWNED, WORLD_SIZE=4, **LOOPBACK, **GROUP) for pid in (11, 13))
    assert missing(watch()(process(10), *ranks)) == [()]


@given(st.lists(st.sets(st.integers(11, 16)), max_size=6))
def test_a_spawned_rank_is_never_both_running_and_missing(ticks):
    tick = watch()
    for pids in ticks:
        found = tick(*spawned(*pids))
        ranks = [each.rank for each in found.processes if each.rank is not None] + list(sum(missing(found), ()))
        assert sorted(ranks) == list(range(len(ranks)))
