import json
from datetime import datetime, timezone

import msgspec
import pytest

from mltop.analysis.logs import events, scanner
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.model.log import Signature
from tests.analysis.logs.scanning import SIGNATURES, prefixed, scan, sole, steps, traceback

NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("[rank3]: ", {"rank": 3}),
        ("[trainer3]:[rank11]: ", {"local_rank": 3, "rank": 11}),
        (" 1: [default3]:[rank11]: ", {"task": 1, "local_rank": 3, "rank": 11}),
        ("[1,3]<stderr>:", {"task": 3}),
        ("node1: [rank3]: ", {"host": "node1", "rank": 3}),
        ("10.0.0.2: ", {"host": "10.0.0.2"}),
        ("[pod/job-worker-1/pytorch] 2026-03-01T12:00:00.000000000Z ", {"host": "job-worker-1", "time": NOON}),
        ("2026-03-01T13:00:00+01:00 stderr F ", {"time": NOON}),
        ("\x1b[36m(RayTrainWorker pid=71, ip=10.0.0.2)\x1b[0m ", {"pid": 71, "host": "10.0.0.2"}),
        ("(VllmWorker rank=1 pid=71) ERROR 03-01 12:00:00 [executor.py:522] ", {"rank": 1, "pid": 71}),
        ("[Rank 3] ", {"rank": 3}),
        ("Some_Tool <12> ", {}),
    ],
)
def test_prefixes_name_the_process(prefix, expected):
    event = sole(traceback(prefix=prefix))
    assert (event.error_type, event.site, event.code) == ("ValueError", "/job/train.py:20", "loss = model(batch)")
    assert {name: getattr(event, name) for name in expected} == expected


def test_dockers_json_lines():
    lines = traceback(prefix="[rank3]: ").splitlines(keepends=True)
    event = sole("\n".join(json.dumps({"log": line, "time": "2026-03-01T12:00:00Z"}) for line in lines))
    assert (event.rank, event.site, event.time) == (3, "/job/train.py:20", NOON)


def test_a_stamp_without_a_year_takes_the_nearest_to_a_dated_event():
    first, _ = scan("[E1231 23:59:59.500000000 a.cpp:1] timed out\n2026-01-01 00:00:05 TIME LIMIT\n").events
    assert first.time == datetime(2025, 12, 31, 23, 59, 59, 500000, timezone.utc)


def test_bars_crlf_nuls_and_invalid_bytes_leave_line_numbers_as_grep_counts_them():
    bars = "".join(f"\r {n}%|#  | {n}/100 [00:10<00:20, 1.2it/s]" for n in range(42))
    log = b"\xff\xfe\n\0\0\0" + (bars + traceback()).replace("\n", "\r\n").encode().rstrip()
    digest = scan(log, first_line=101)
    (event,) = digest.events
    assert (event.line.number, event.line.text, event.step) == (110, "ValueError: bad shape", 41)
    assert (digest.line_count, digest.last_line, digest.total_steps) == (10, event.line, 100)


def test_a_traceback_at_the_end_of_an_endless_line():
    assert sole("x " * 10**6 + "x" + traceback()).line.number == 9


@pytest.mark.parametrize(
    ("line", "step", "total"),
    [
        (" 12%|█▏   | 120/1000 [00:10<06:01, 10.85s/it, loss=0.281]", 120, 1000),
        ("Step 120: loss 0.3", 120, None),
        (" [2026-03-01 10:00:00] iteration      120/    1000 | consumed samples: 3840 |", 120, 1000),
        ("{'loss': 0.3, 'global_step': 120, 'epoch': 0.5}", 120, None),
        ("Epoch 3:  12%|█▏   | 120/1000 [00:10<06:01, 9.8it/s, v_num=0]", 120, None),
        ("Epoch 1/10\nstep 100/100", 100, None),
        ("Epoch 10/10\nstep 100/100", 100, 100),
        ("Epoch 0/0  ━━━━╸     14/30 0:00:01 • 0:00:02 14.26it/s", 14, None),
        ("epoch 2 step 120/1000", 120, None),
        ("120/1000 ━━━━━━━━━━━━━━━━━━━━ 3s 4ms/step - loss: 0.3", 120, None),
        ("Loading checkpoint shards:  50%|█████     | 2/4 [00:10<00:10, 5.0s/it]", None, None),
        ("Map:  50%|█████     | 500/1000 [00:10<00:10, 50.0 examples/s]", None, None),
        ("Validation DataLoader 0:  50%|█████     | 2/4 [00:10<00:10, 5.0it/s]", None, None),
        ("max_steps=1000 warmup_step: 10 time per step: 3 step 0.25", None, None),
        ("slurmstepd: error: *** STEP 81234.0 ON node1 CANCELLED", None, None),
        ("srun: Job step 81234 aborted", None, None),
    ],
)
def test_steps(line, step, total):
    digest = scan(f"{line}\nbye\n")
    assert (digest.step, digest.total_steps) == (step, total)


@pytest.mark.parametrize(("outer", "total"), [(500, 1000), (1000, 50)])
def test_a_bar_inside_an_unfinished_one_is_not_the_runs_end(outer, total):
    bar = "\r 50%|##   | {}/{} [00:10<00:20, 1.2it/s]".format
    assert scan(bar(outer, 1000) + "\n" + "".join(bar(n, 50) for n in range(51))).total_steps == total


def test_the_last_step_is_found_before_megabytes_of_other_lines():
    digest = scan(steps(1, 50_000) + "uploading\n" * 100_000)
    assert digest.step == 50_000


def test_the_line_before_an_event_is_its_ranks_own():
    log = "[rank 1] reading shard 7\n[rank 0] saving\n" + traceback(prefix="[rank1]: ")
    assert sole(log).before.text == "[rank 1] reading shard 7"


def test_groups_fill_the_event_and_the_first_signature_wins():
    memory, timeout, exit, odd = scan(
        "out of memory, timed out: tried to allocate 1.50 GiB\ntimed out after 2500 ms\n"
        "rank 3 ended with -9\nrank 4 ended with nothing\ntimed out, will retry\n"
    ).events
    assert (memory.what, memory.figures) == ("gpu_memory", {"asked_bytes": 1.5 * 2**30})
    assert timeout.figures == {"timeout_s": 2.5}
    assert [(each.rank, each.signal, each.exit_code) for each in (exit, odd)] == [(3, 9, None), (4, None, None)]


@pytest.mark.slow
def test_a_users_signature_wins_over_the_built_in_ones(tmp_path):
    (path := tmp_path / "ours.toml").write_text(
        '[[signatures]]\nwhat = "node_failure"\ntext = "by peer"\nline = \'peer (?P<host>\\w+)\'\nadvice = "Call us."'
    )
    (event,) = scan("Connection closed by peer node7\n", load_ruleset((path,)).signatures).events
    assert (event.what, event.host, event.advice) == ("node_failure", "node7", "Call us.")


@pytest.mark.slow
def test_a_users_pattern_that_backtracks_is_turned_off_and_named():
    slow = Signature(id="ours/slow", what="cancel", text=("aaa",), line="(a+)+$", own=True)
    digest = scan("a" * 60 + "!\ntimed out\n", (slow, *SIGNATURES))
    assert [each.what for each in digest.events] == ["timeout"] and "ours/slow is turned off" in digest.damage


def test_secrets_are_masked_before_a_line_is_cut_and_error_text_stays():
    key = "hf_" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dF3h"
    message = f"NoCredentialsError: Unable to log in with password=tiger {'and ' * 107}{key}"
    digest = scan(f"step 1 token={key}\n" + traceback(message, code=f'login("{key}")'))
    stored = msgspec.json.encode(digest).decode()
    assert "hf_" not in stored and "tiger" not in stored
    assert digest.events[0].line.text.startswith("NoCredentialsError: Unable to log in with password=***")


def test_repeats_are_counted_but_not_across_a_restart_or_further_steps():
    failure = traceback(prefix="[rank1]: ")
    found = scan(2 * failure + "restarting\n" + failure + steps(1, 9) + failure).events
    expected = [("exception", 2, True), ("restart", 1, True), ("exception", 1, True), ("exception", 1, False)]
    assert [(each.what, each.count, each.outlived) for each in found] == expected


def test_a_cause_among_timeouts_is_kept_with_all_the_ranks_that_timed_out():
    timeouts = [f"[rank{n % 1000}]: timed out after {n} ms\n" for n in range(4000) if n % 1000 != 77]
    found = scan("".join([*timeouts[:2000], traceback(prefix="[rank77]: "), *timeouts[2000:]])).events
    (cause,) = (each for each in found if each.what != "timeout")
    assert cause.rank == 77 and len(found) == events.FIRST + events.LAST + 1
    assert {rank for each in found for rank in (each.rank, *each.more_ranks)} == set(range(1000))
    assert sum(each.count for each in found) == len(timeouts) + 1


def test_a_fatal_exception_outlasts_any_number_of_kinds_of_caught_ones():
    caught = [traceback(top="load", line=line) for line in range(300)]
    found = scan("".join([*caught[:150], traceback(), *caught[150:]])).events
    assert len(found) == events.MAX_KINDS and sum(bool(each.uncaught) for each in found) == 1


@pytest.mark.parametrize("cause", [traceback(), traceback("ValueError: other words", top="close"), "out of memory\n"])
def test_past_the_budget_repeats_are_passed_over_and_a_cause_among_them_is_found(monkeypatch, cause):
    monkeypatch.setattr(scanner, "BUDGET_LINES", 0)
    flood = ("Exception ignored in: <Loader>\n" + traceback(top="close") + "closed by peer\n") * 3000
    digest = scan(flood + cause + flood)
    (found,) = (each for each in digest.events if each.what != "peer_lost")
    assert found.line.number == (flood + cause).count("\n")
    assert digest.events[0].count < 6000 and digest.line_count == (flood + cause + flood).count("\n")


def test_past_the_budget_every_rank_that_timed_out_is_still_named(monkeypatch):
    monkeypatch.setattr(scanner, "BUDGET_LINES", 0)
    timeouts = "".join(f"[rank{rank}]: timed out{' and waited' * 50}\n" for rank in range(1000, 3000))
    found = scan("upload will retry\n" * 30_000 + timeouts).events
    assert {rank for each in found for rank in (each.rank, *each.more_ranks)} == set(range(1000, 3000))


def test_ranks_and_the_world_size():
    digest = scan("world_size=4\n" + prefixed("[rank2]: ", "hello\n") + "[rank0]: hello\n")
    assert (digest.ranks, digest.world_size) == ((0, 2), 4)
