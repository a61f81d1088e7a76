import pytest

from mltop.model.parallel_layout import job_layout
from mltop.model.process import Process
from mltop.model.process_group import CollectiveRate, ProcessGroup
from mltop.model.rank_ranges import format_ranks
from tests.made_rounds import at

GRADIENTS = CollectiveRate(name="all_reduce", issuer="DDP", carries="gradients")
LOSS = CollectiveRate(name="all_reduce")


def group(description, ranks, *collectives):
    members = {"size": len(ranks), "rank_ranges": format_ranks(ranks)}
    return ProcessGroup(id="", name="", description=description, backend="nccl", collectives=collectives, **members)


def layout(count, *groups, rank=0):
    known = Process(pid=2, start_time=at(0), rank=rank, world_size=count, groups=groups)
    return job_layout([Process(pid=1, start_time=at(0), rank=count - 1, world_size=count), known])


def send(peer):
    return CollectiveRate(name="send", peer=peer)


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("8 data", [group("default_pg", range(8), GRADIENTS, send(1))]),
        ("8 pipeline", [group("default_pg", range(8), send(1))]),
        (
            "4 data x 2 tensor",
            [group("default_pg", range(8), LOSS), group("mesh_tp", [0, 1]), group("mesh_dp", range(0, 8, 2))],
        ),
        (
            "8 data",
            [group("mesh_dp_replicate", [0, 4]), group("mesh_dp_shard", range(4)), group("mesh_dp", range(8))],
        ),
        ("4 data x 2 other", [group("mesh_dim_1", [0, 1], LOSS), group("mesh_dim_0", range(0, 8, 2), GRADIENTS)]),
        (
            "2 pipeline x 2 data x 2 tensor",
            [
                group("DATA_PARALLEL_GROUP_WITH_CP", [0, 2], GRADIENTS),
                group("DATA_PARALLEL_GROUP", [0, 2]),
                group("DATA_PARALLEL_GROUP_GLOO", [0, 2]),
                group("CONTEXT_PARALLEL_GROUP", [0]),
                group("MODEL_PARALLEL_GROUP", [0, 1, 4, 5], LOSS),
                group("TENSOR_MODEL_PARALLEL_GROUP", [0, 1]),
                group("PIPELINE_MODEL_PARALLEL_GROUP", [0, 4]),
                group("TENSOR_AND_DATA_PARALLEL_GROUP", range(4)),
                group("EXPERT_MODEL_PARALLEL_GROUP", [0, 2]),
            ],
        ),
    ],
)
def test_one_rank_tells_the_layout(text, groups):
    assert layout(8, *groups).text == text


def test_gloo_records_no_members_so_it_takes_all_ranks():
    def process(rank):
        names = {"mesh_tp": f"tp{rank // 2}", "mesh_dp": f"dp{rank % 2}"}
        groups = [ProcessGroup(id=name, name=name, description=about, backend="gloo") for about, name in names.items()]
        return Process(pid=rank, start_time=at(0), rank=rank, world_size=6, groups=tuple(groups))

    assert job_layout([process(rank) for rank in range(6)]).text == "3 data x 2 tensor"
    assert job_layout([process(rank) for rank in range(4)]) is None


def test_groups_that_tell_nothing_give_no_layout():
    assert layout(8, group("default_pg", range(8), LOSS), group("undefined", [0, 1], LOSS)) is None
    assert layout(8) is None
    assert job_layout([]) is None


@pytest.mark.parametrize(
    ("groups", "stages"),
    [
        ([group("mesh_pp", [1, 5]), group("mesh_dp", range(4))], [0, 0, 0, 0, 1, 1, 1, 1]),
        ([group("undefined", [0, 1], send(0))], [0, 1] * 4),
        # DeepSpeed sends in the default group.
        ([group("default_pg", range(8), send(3)), group("undefined", [0, 1], GRADIENTS)], [0, 0, 1, 1, 2, 2, 3, 3]),
        ([group("default_pg", range(8), send(2)), group("undefined", range(4), GRADIENTS)], [None] * 8),
        ([group("mesh_pp", [0, 1, 2, 7])], [None] * 8),
        ([group("default_pg", range(8), GRADIENTS)], [0] * 8),
    ],
)
def test_one_rank_tells_the_stages_of_all(groups, stages):
    assert list(map(layout(8, *groups, rank=1).stage, range(8))) == stages
