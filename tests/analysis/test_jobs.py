from datetime import datetime, timezone

from mltop.analysis.assembler import Assembler
from mltop.analysis.attachment import Attachment
from mltop.analysis.rulebook import load_rulebook
from mltop.model.gpu import Gpu
from mltop.model.process import Process
from mltop.model.readings import GpuClient, GpuReading, ProcessReading, Readings

NOW = datetime(2026, 1, 1, tzinfo=timezone.utc)


def process(pid, *ancestors, framework="pytorch", name="python", start=NOW, **environment):
    base = Process(pid=pid, ppid=ancestors[0] if ancestors else 0, start_time=start, framework=framework, name=name)
    variables = {key: str(value) for key, value in environment.items()}
    return ProcessReading(
        process=base, read_at=0, cpu_s=0, ancestors=ancestors, environment=variables, python=name != "sh"
    )


def assemble(*processes, on_gpu=(), host="node1", attachment=None):
    gpu = GpuReading(gpu=Gpu(index=0, vendor="nvidia"), read_at=0, clients=tuple(GpuClient(pid=pid) for pid in on_gpu))
    readings = Readings(time=NOW, now=0, hostname=host, processes=processes, gpus=(gpu,))
    found = Assembler(load_rulebook(), attachment or Attachment(())).assemble(readings).processes
    return {each.pid: each for each in found}


def roles(found):
    return {pid: (each.role, each.rank, [worker.pid for worker in each.workers]) for pid, each in found.items()}


def test_srun_torchrun_has_one_launcher_and_its_own_ranks():
    slurm = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2, "SLURM_JOB_ID": 9, "SLURM_STEP_ID": 0}
    found = assemble(
        process(5, framework=None, name="slurmstepd"),
        process(10, 5, **slurm),
        process(11, 10, 5, RANK=8, WORLD_SIZE=16, MASTER_ADDR="node0", **slurm),
        process(12, 11, 10, 5, RANK=8, WORLD_SIZE=16, MASTER_ADDR="node0", **slurm),
        process(13, 10, 5, RANK=9, WORLD_SIZE=16, MASTER_ADDR="node0", **slurm),
    )
    assert roles(found) == {10: ("launcher", None, []), 11: (None, 8, [12]), 13: (None, 9, [])}
    assert len({each.job for each in found.values()}) == 1


def test_a_torchrun_that_was_itself_given_rank_0_is_still_the_launcher():
    found = assemble(process(10, RANK=0), process(11, 10, RANK=0, LOCAL_RANK=0), process(12, 10, RANK=1, LOCAL_RANK=1))
    assert roles(found) == {10: ("launcher", None, []), 11: (None, 0, []), 12: (None, 1, [])}


def test_a_shell_is_a_launcher_only_of_a_single_job():
    shell = process(10, framework=None, name="sh")
    assert 10 in assemble(shell, process(11, 10, RANK=0, MASTER_PORT=1), process(12, 10, RANK=1, MASTER_PORT=1))
    assert 10 not in assemble(shell, process(11, 10, RANK=0, MASTER_PORT=1), process(12, 10, RANK=0, MASTER_PORT=2))
    assert 10 not in assemble(shell, process(11, 10))


def test_a_job_is_equal_across_hosts_unless_it_is_local():
    def job(host, address):
        return assemble(process(11, RANK=0, MASTER_ADDR=address, MASTER_PORT=29500), host=host)[11].job

    assert job("node1", "node1") == job("node2", "node1")
    assert job("node1", "localhost") != job("node2", "localhost")


def test_an_interactive_slurm_shell_makes_no_ranks():
    assert assemble(process(11, SLURM_PROCID=0, SLURM_STEP_NUM_TASKS=1, SLURM_JOB_ID=9))[11].rank is None


def test_helpers_fold_into_their_trainer_but_other_trainers_do_not():
    found = assemble(process(10), process(11, 10), process(12, 10), process(20), process(21, 20), on_gpu=[10, 12])
    assert roles(found) == {10: (None, None, [11]), 12: (None, None, []), 20: (None, None, []), 21: (None, None, [])}


def test_a_worker_that_is_asked_for_stands_by_itself():
    family = process(10), process(11, 10, name="pt_data_worker")
    assert roles(assemble(*family)) == {10: (None, None, [11])}
    assert roles(assemble(*family, attachment=Attachment([11])))[11] == ("loader", None, [])


def test_ranks_stay_attached_when_their_launcher_dies_but_a_reused_pid_does_not():
    attachment = Attachment([10])
    assemble(process(10, framework=None, name="sh"), process(11, 10), process(30), attachment=attachment)
    assert attachment.members == {11}
    assemble(process(10, start=NOW.replace(hour=1)), process(11), attachment=attachment)
    assert (attachment.members, attachment.ended) == ({11}, False)
    assemble(process(10, start=NOW.replace(hour=1)), attachment=attachment)
    assert attachment.ended
