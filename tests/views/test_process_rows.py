import pytest

from mltop.views.process_rows import process_rows, short_command
from tests.outputs.made import process, rank

LAUNCHER = process(50, job="job", role="launcher")


def outline(processes, **options):
    rows = process_rows(processes, **options)
    return [f"{len(row.members)} alike" if row.kind == "alike" else row.process.pid for row in rows]


def test_ranks_stand_under_their_launcher_and_gpu_users_come_first():
    assert outline([process(7), rank(1), rank(0), LAUNCHER]) == [50, 100, 101, 7]
    assert outline([process(7), rank(1), rank(0), LAUNCHER], reverse=True) == [7, 50, 101, 100]


def test_ranks_fold_only_when_room_is_short():
    job = [LAUNCHER, *map(rank, range(4))]
    assert outline(job, room=5) == [50, 100, 101, 102, 103]
    assert outline(job, room=4) == [50, "4 alike"]


@pytest.mark.parametrize("oddity", [{"data": 60}, {"util": 40}, {"state": "stopped"}])
def test_the_odd_rank_is_never_folded(oddity):
    assert outline([LAUNCHER, *map(rank, range(3)), rank(3, **oddity)], room=2) == [50, 103, "3 alike"]


def test_a_difference_within_the_sampling_error_is_not_odd():
    assert outline([LAUNCHER, *map(rank, range(3)), rank(3, data=35, margin=25)], room=2) == [50, "4 alike"]


def test_a_job_shows_the_sum_of_its_ranks_and_a_fold_their_mean():
    job, alike = process_rows([rank(0, data=10), rank(1, data=20)], room=1)
    assert (job.gpu_memory_bytes, alike.gpu_memory_bytes, alike.phases["data"]) == (200, 100, 15)
    assert job.combine(lambda each: each.cpu_pct) is None
    assert not job.own_process and not alike.own_process


def test_workers_appear_only_in_the_tree():
    trainer = process(7, workers=(process(8),))
    assert (outline([trainer]), outline([trainer], workers=True)) == ([7], [7, 8])


@pytest.mark.parametrize(
    ("command", "short"),
    [
        ("/env/bin/python3.12 -u /home/ada/train.py --data /mnt/a", "python3.12 -u train.py --data /mnt/a"),
        ("/env/bin/python /env/bin/torchrun train.py", "torchrun train.py"),
        ("python -m vllm.serve /models/a", "python -m vllm.serve /models/a"),
        ("", "[name]"),
    ],
)
def test_a_command_loses_only_the_folders_of_its_program(command, short):
    assert short_command(process(1, name="name", command=tuple(command.split()))) == short
