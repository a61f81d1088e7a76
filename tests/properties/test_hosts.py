"""Host lists, host files and Slurm's output."""

import contextlib
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.feeds.cluster.host_list import MOST_HOSTS, read_hosts
from mltop.feeds.cluster.slurm import SlurmJob, find_job, parse_rows, transport_to
from mltop.feeds.feed import FeedError
from mltop.model.hosts import host_ranges
from tests.properties.generators import byte_order_marks, costly, line_ends, pieces

stems = st.sampled_from(["n", "gpu-", "ada@node", "r1.n", "pod/w-"])
names = st.builds("{}{}".format, stems, st.integers(0, 120))


@st.composite
def ranges(draw):
    """As written, and what it stands for."""
    stem, width, ending = draw(stems), draw(st.sampled_from([1, 3, 5])), draw(st.sampled_from(["", "-ib", ".lab"]))
    spans = draw(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 9), st.integers(1, 3)), min_size=1, max_size=3))
    written = ",".join(
        f"{first:0{width}}" + f"-{first + more:0{width}}" * bool(more) + f"/{step}" * (step > 1 and more > 0)
        for first, more, step in spans
    )
    numbers = {number for first, more, step in spans for number in range(first, first + more + 1, step)}
    return f"{stem}[{written}]{ending}", {f"{stem}{number:0{width}}{ending}" for number in numbers}


@costly
@given(st.lists(ranges(), min_size=1, max_size=3), ranges(), st.sampled_from([",", " ", " , "]))
def test_a_list_stands_for_its_ranges_less_those_left_out(wanted, unwanted, gap):
    hosts = read_hosts([gap.join(["head", *(text for text, _ in wanted)]) + f"!{unwanted[0]}"])
    assert sorted(hosts) == sorted({"head"}.union(*(each for _, each in wanted)) - unwanted[1])


@given(st.lists(names, min_size=1, max_size=6))
def test_folded_names_unfold_to_the_same_hosts(hosts):
    folded = host_ranges(hosts)
    assert ", " in folded or set(read_hosts([folded])) == set(hosts)


@given(
    st.lists(names, min_size=1, max_size=5),
    st.sampled_from(
        [
            "{0}",
            "\t{0} # rack 4",
            "{0} slots=8",
            "{0}:8",
            "{0} 8",
            "{0} 8 all.q@x UNDEFINED",
            "{0}\n\n{1}",
            "{0} slots 8",
            "rank 0={0} slot=0",
        ]
    ),
    line_ends,
    byte_order_marks,
)
def test_a_file_gives_the_same_hosts_however_it_was_saved(folder, hosts, form, end, mark):
    text = "\n".join(form.format(host, host.upper()) for host in hosts)
    (folder / "hosts").write_bytes((mark + text.replace("\n", end)).encode())
    assert read_hosts([f"@{folder}/hosts"]) == tuple(dict.fromkeys(hosts))


@given(pieces(*"n[]-,!:/&^*%_ ٣", "1", "07", "999", "n[1-3]", "n[", "]x", "-o", ";", "%s", ":ifhn="))
def test_any_list_is_refused_or_gives_names_that_no_shell_or_ssh_misreads(text):
    with contextlib.suppress(ValueError):
        hosts = read_hosts([text])
        assert 0 < len(hosts) <= MOST_HOSTS
        assert all(re.fullmatch(r"[\w:][\w.:@/+-]*", host, re.ASCII) for host in hosts)


@given(pieces(*'n1 \n\t,;|"=[]#\0\r', "host", "NODELIST", "rank 0=", "slots", "10.0.0.1", "8", "n/a"))
def test_any_table_is_refused_or_gives_names(text):
    with contextlib.suppress(ValueError):
        assert all(re.fullmatch(r"[\w:][\w.:@/+-]*", host, re.ASCII) for host in read_hosts([f"{text}\nn2"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n[1_0-9_999_999_999]", "no range"),
        ("n[+1-+99999999]", "no range"),
        ("n[١-٩٩٩٩٩٩٩٩]", "no range"),
        (f"n[{1:031}-{99999999:031}]", "no range"),
        ("n[0-4096]", "more than 4,096"),
        (f"n[{'1' * 10**5}]", "longer than 100,000"),
        ("n[1-4000]!" * 100 + "a", "past 65,536 names"),
        (" ".join(f"n[1-4000]:{slots}" for slots in range(100, 200)), "past 65,536 names"),
    ],
    ids=lambda text: text[:24],
)
def test_a_huge_list_is_refused_before_it_is_expanded(text, message):
    with pytest.raises(ValueError, match=message):
        read_hosts([text])


def test_the_most_hosts_fit_even_when_scattered():
    assert len(read_hosts([f"nid[{','.join(f'{2 * each:06}' for each in range(MOST_HOSTS))}]"])) == MOST_HOSTS


@given(
    st.lists(st.tuples(st.integers(1, 2**32).map(str), st.just("RUNNING"), names, st.just("ada"), st.just("7+1"))),
    st.sampled_from(["", "CLUSTER: west", "JOBID|STATE|NODELIST|USER|JOBID", "|a|b|c|"]),
    line_ends,
)
def test_the_rows_of_squeue_are_told_from_other_lines(rows, other, end):
    assert parse_rows(end.join([other, *map("|".join, rows), other])) == rows


@pytest.mark.slow
def test_an_squeue_that_never_ends_is_refused(program):
    program("squeue", "exec yes")
    with pytest.raises(FeedError, match="more than 16 MiB"):
        find_job("7")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "word"),
    [
        ("slurm-wlm 21.08.5", "ssh"),
        ("slurm 23.02.7", "--gpus-per-socket=1"),
        ("Welcome to cluster 2.1\nslurm 23.11.0-0rc1", "--external-launcher"),
        ("slurm 25.05.3", "--external-launcher"),
    ],
)
def test_each_release_of_slurm_is_asked_in_its_own_way(program, version, word):
    program("srun", f"echo '{version}'")
    program("scontrol", "echo 'JobId=7 JobName=a   Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:1g.5gb:2(IDX:0,2) Mem=1'")
    assert word in transport_to(SlurmJob("7", {"7": ("n1", "n2")}, str(os.geteuid())), None).command(["n1"])


@pytest.mark.slow
def test_nodes_without_a_gpu_of_the_jobs_get_a_step_that_asks_for_none(program):
    """The array's other task has a GPU on n2."""
    own = (
        "Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)   Nodes=n[2-3] CPU_IDs=0 Mem=0 GRES=gpu:1g.5gb:0(IDX:),nic:1(IDX:0)"
    )
    program("srun", "echo slurm 22.05.8")
    program("scontrol", f"echo 'JobId=7 {own}'; echo 'JobId=8 Nodes=n2 CPU_IDs=1 Mem=0 GRES=gpu:1(IDX:0)'")
    step = transport_to(SlurmJob("7", {"7": ("n1", "n2", "n3")}, str(os.geteuid())), None)
    assert step.groups(["n1", "n2", "n3"]) == [["n1"], ["n2", "n3"]]
    assert "--gpus-per-socket=1" not in step.command(["n2", "n3"])
