import json
import os
import sys

import psutil
import pytest

from tests import needs
from tests.running import JOBS, Programs, eventually, free_port, process, run, snapshot, until

pytestmark = pytest.mark.live

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def start_ranks(programs, way, tmp_path, reports):
    job = programs.start(sys.executable, JOBS / "ranks.py", way, tmp_path / "store", env=LOOPBACK, cwd=tmp_path)
    return job, dict(json.loads(job.stdout.readline()) for _ in range(reports))


def place(found):
    return found["role"], found["rank"], found["world_size"], found["rank_inferred"]


@pytest.mark.parametrize("way", ["spawn", "fork"])
def test_spawned_ranks_are_told_from_a_pool_and_from_loader_workers(programs, tmp_path, way):
    job, truth = start_ranks(programs, way, tmp_path, reports=4)
    found = snapshot("--pid", job.pid, "--no-stacks", "--duration", 0.2)

    launcher = process(found, job.pid)
    assert place(launcher) == ("launcher", None, None, False)
    for pid, rank in truth.items():
        each = process(found, pid)
        if rank == "pool":
            assert (each["job"], each["rank"]) == (None, None)
        else:
            assert place(each) == (None, rank, 2, True)
            assert each["job"] == launcher["job"] is not None
            assert [worker["role"] for worker in each["workers"]] == ["loader"]


def test_spawned_ranks_are_read_from_memory_and_so_one_that_exited_unseen_is_lost(programs):
    job = programs.start(sys.executable, JOBS / "ranks.py", "deserted", free_port(), env=LOOPBACK)
    pids = {rank: pid for pid, rank in (json.loads(job.stdout.readline()) for _ in range(3))}
    eventually(lambda: not psutil.pid_exists(pids[1]))
    watcher = programs.watcher("--pid", job.pid)
    found = until(watcher, lambda found: any(each["kind"] == "rank_lost" for each in found["findings"]))

    assert [each["ranks"] for each in found["findings"] if each["kind"] == "rank_lost"] == [[1]]
    assert [place(process(found, pids[rank])) for rank in (0, 2)] == [(None, 0, 3, False), (None, 2, 3, False)]
    assert process(found, job.pid)["role"] == "launcher"


def test_lightnings_first_process_is_rank_0_and_is_sampled(programs, tmp_path):
    needs.package("lightning")
    job, truth = start_ranks(programs, "lightning", tmp_path, reports=2)
    found = until(
        programs.watcher("--pid", job.pid),
        lambda found: all(each["profile"] and not each["rank_inferred"] for each in found["processes"]),
    )

    assert truth[job.pid] == 0
    assert {each["pid"]: place(each) for each in found["processes"]} == {
        pid: (None, rank, 2, False) for pid, rank in truth.items()
    }
    assert len({each["job"] for each in found["processes"]} - {None}) == 1


def tf_config(kind, index):
    cluster = {"chief": ["c:1"], "worker": [f"worker-{n}.example:2222" for n in range(2000)], "ps": ["p:1", "q:1"]}
    return "TF_CONFIG=" + json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}}).replace(" ", "")


MXNET = "DMLC_PS_ROOT_URI=node0 DMLC_PS_ROOT_PORT=9000 DMLC_NUM_WORKER=4 DMLC_NUM_SERVER=2"
# What all processes of a job share, then each one's own variables with its role, rank and world size.
LAUNCHERS = {
    "torchrun and accelerate": (
        "MASTER_ADDR=node0 MASTER_PORT=1 TORCHELASTIC_RUN_ID=none WORLD_SIZE=8 ROLE_NAME=default",
        {"RANK=4 LOCAL_RANK=0": (None, 4, 8), "RANK=5 LOCAL_RANK=1": (None, 5, 8)},
    ),
    "deepspeed": (
        "MASTER_ADDR=node0 MASTER_PORT=2 WORLD_SIZE=4 CROSS_RANK=1 LOCAL_SIZE=2",
        {"RANK=3 LOCAL_RANK=1": (None, 3, 4)},
    ),
    "slurm": ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=4", {"SLURM_PROCID=2": (None, 2, 4)}),
    "open mpi": ("PMIX_NAMESPACE=prterun-node0-1@1 OMPI_COMM_WORLD_SIZE=4", {"OMPI_COMM_WORLD_RANK=1": (None, 1, 4)}),
    "mpich": ("PMI_SIZE=4", {"PMI_RANK=2": (None, 2, 4), "PMI_RANK=3": (None, 3, 4)}),
    "mvapich": ("MV2_COMM_WORLD_SIZE=2 PBS_JOBID=3", {"MV2_COMM_WORLD_RANK=1": (None, 1, 2)}),
    "jax on tpus": ("TPU_WORKER_HOSTNAMES=a,b,c", {"TPU_WORKER_ID=2": (None, 2, 3)}),
    "tensorflow": (
        "",
        {
            tf_config("chief", 0): ("chief", 0, 2001),
            tf_config("worker", 1999): ("worker", 2000, 2001),
            tf_config("ps", 1): ("ps", 1, 2),
            tf_config("evaluator", 0): ("evaluator", 0, None),
        },
    ),
    "mxnet and byteps": (
        MXNET,
        {
            "DMLC_ROLE=scheduler": ("scheduler", None, None),
            "DMLC_ROLE=server": ("server", None, 2),
            "DMLC_ROLE=worker DMLC_WORKER_ID=3": ("worker", 3, 4),
            "DMLC_ROLE=worker DMLC_WORKER_ID=1 BYTEPS_LOCAL_RANK=2 BYTEPS_LOCAL_SIZE=8": ("worker", 10, 32),
        },
    ),
    "xgboost": ("DMLC_TRACKER_URI=node0 DMLC_TRACKER_PORT=9091 DMLC_NUM_WORKER=3", {"DMLC_TASK_ID=2": (None, 2, 3)}),
    "kubernetes": (
        "",
        {
            "JOB_COMPLETION_INDEX=0 HOSTNAME=train-0": (None, 0, None),
            "JOB_COMPLETION_INDEX=11 HOSTNAME=train-11": (None, 11, None),
        },
    ),
}


def start_with(programs, variables, title="sleep"):
    environment = dict(each.split("=", 1) for each in variables.split())
    return programs.start(title, 600, executable=needs.program("sleep"), env=environment).pid


def look_at(pids):
    return snapshot("--pid", ",".join(map(str, pids)), "--no-stacks", "--duration", 0.2)


class TestEachLaunchersEnvironment:
    @pytest.fixture(scope="class")
    @classmethod
    def jobs(cls):
        with Programs() as programs:
            pids = {
                name: [start_with(programs, f"{shared} {own}") for own in members]
                for name, (shared, members) in LAUNCHERS.items()
            }
            found = look_at(pid for each in pids.values() for pid in each)
        return {name: [process(found, pid) for pid in each] for name, each in pids.items()}

    @pytest.mark.parametrize("name", LAUNCHERS)
    def test_it_gives_role_rank_and_size(self, jobs, name):
        assert [place(each) for each in jobs[name]] == [(*wanted, False) for wanted in LAUNCHERS[name][1].values()]

    def test_each_is_one_job_of_its_own(self, jobs):
        names = [{each["job"] for each in members} - {None} for members in jobs.values()]
        assert [len(each) for each in names] == [1] * len(LAUNCHERS)
        assert len(set.union(*names)) == len(LAUNCHERS)


def test_ray_train_workers_are_known_by_their_title(programs):
    titles = ["ray::RayTrainWorker", "ray::_RayTrainWorker__execute.get_next", "ray::IDLE"]
    pids = [start_with(programs, "RAY_JOB_ID=01000000", title) for title in titles]
    found = look_at(pids)
    assert [place(process(found, pid))[1:] for pid in pids] == [(0, None, True), (1, None, True), (None, None, False)]


def test_a_hostile_environment_costs_only_the_rank_and_shows_nowhere(programs):
    values = ["[" * 100_000, '{"secret-word":' * 8000, os.fsdecode(b"\xff\x1b[2Jsecret-word")]
    pids = [start_with(programs, f"TF_CONFIG={each} RANK={each} HF_TOKEN=secret-word") for each in values]
    done = run("--json", "--pid", ",".join(map(str, pids)), "--no-stacks", "--duration", 0.2)
    assert [(each["job"], each["rank"]) for each in json.loads(done.stdout)["processes"]] == [(None, None)] * 3
    assert "secret-word" not in done.stdout
