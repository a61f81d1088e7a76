import json

from hypothesis import given
from hypothesis import strategies as st

from mltop.analysis.jobs.environment import NAMES, declared_membership
from tests.properties.generators import altered

LAUNCHERS = [
    ("RANK", "WORLD_SIZE", "MASTER_ADDR", {}),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE", {}),
    ("PMI_RANK", "PMI_SIZE", "PMI_KVSNAME", {}),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_JOB_ID", {"SLURM_STEP_ID": "0"}),
    ("DMLC_WORKER_ID", "DMLC_NUM_WORKER", "DMLC_PS_ROOT_URI", {"DMLC_ROLE": "worker"}),
]
TF_CONFIG = {
    "cluster": {"chief": ["a:1"], "worker": ["b:1"], "ps": {"0": "c:1"}},
    "task": {"type": "worker", "index": 0},
}
values = st.sampled_from(
    ["0", "1", "3", "8", "", "-1", " 2", "²", "٣", "9" * 9, "9" * 5000, "worker", "localhost", "a,b"]
)


@given(st.sampled_from(LAUNCHERS), st.integers(0, 10**5), st.integers(2, 10**5))
def test_ranks_are_read_and_share_a_job_across_hosts_but_not_across_launches(launcher, rank, more):
    rank_name, size_name, job_name, rest = launcher

    def place(rank, job, host):
        return declared_membership({rank_name: str(rank), size_name: str(size), job_name: job} | rest, host)

    size = rank + more
    own = place(rank, "first", "n1")
    assert (own.rank, own.world_size) == (rank, size)
    assert place(rank + 1, "first", "n2").job == own.job != place(rank, "second", "n1").job


@given(st.integers(0, 1), st.integers(1, 6), st.integers(0, 2))
def test_the_chief_and_workers_of_tensorflow_are_numbered_without_a_gap(chiefs, workers, servers):
    counts = {"chief": chiefs, "worker": workers, "ps": servers}
    cluster = {kind: [f"{kind}{index}:1" for index in range(count)] for kind, count in counts.items()}
    tasks = [{"type": kind, "index": index} for kind in ("chief", "worker") for index in range(counts[kind])]
    places = [
        declared_membership({"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}, "n1") for task in tasks
    ]
    assert [each.rank for each in places] == list(range(len(tasks)))
    assert {(each.job, each.world_size) for each in places} == {(places[0].job, len(tasks))}


@given(
    st.dictionaries(st.sampled_from(sorted(NAMES)), values, min_size=8, max_size=20)
    | altered(TF_CONFIG).map(lambda config: {"TF_CONFIG": json.dumps(config)})
)
def test_no_environment_gives_an_impossible_place(variables):
    if (place := declared_membership(variables, "n1")) and place.rank is not None:
        assert 0 <= place.rank < (place.world_size or 2**63)
        assert not (place.local_ranks and place.local_ranks.certain) or place.rank in place.local_ranks.ranks
