"""Time outside the model, evaluation, and what a slowdown is worth."""

import pytest

from mltop.model.readings import Frame
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import BUSY, Program, alarms, between, counter, line, mix, only, sole, step

COLLECT = line(200, "gc.collect()")
NAP = line(201, "time.sleep(0.1)")
COPY = line(202, "best = copy.deepcopy(model)", Frame("deepcopy", "/usr/lib/python3.12/copy.py", 1))
REBUILD = line(203, "head = nn.Linear(8, 8)", sim.torch("nn/modules/linear.py", "Linear.__init__"))
POST = line(204, "requests.post(url)", Frame("post", "/venv/site-packages/requests/api.py", 1))
TENSORS = line(205, "h = torch.tanh(h.mm(w))")
ARITHMETIC = line(206, "h = h * w + b")
EMPTY_CACHE = line(207, "torch.cuda.empty_cache()", sim.torch("cuda/memory.py", "empty_cache"))
TRAIN = line(210, "trainer.train()", Frame("Trainer.train", "/venv/site-packages/transformers/trainer.py", 1))
INFERENCE = [(sim.FORWARD, 0.05)]


def in_forward(stack):
    return *sim.FORWARD[:3], *stack[1:]


@pytest.mark.parametrize("place", [tuple, in_forward], ids=["in the loop", "in forward"])
@pytest.mark.parametrize(
    ("stack", "call", "advice"),
    [
        (COLLECT, "gc.collect", "once an epoch"),
        (NAP, "sleep", "Remove the sleep"),
        (COPY, "deepcopy", "Copy once"),
        (REBUILD, "Linear.__init__", "Build it once"),
        (POST, "post", "waits for a server"),
    ],
)
def test_a_call_that_no_model_needs_is_named_with_its_line(place, stack, call, advice):
    found = sole(Program(step((place(stack), 0.1))), seconds=6)
    assert (found.kind, found.severity, found.site) == ("overhead", "warning", f"/job/train.py:{stack[1].line}")
    assert (f"in {call} (train.py:" in found.summary, advice in found.advice) == (True, True)


def test_on_a_gpu_overhead_is_worth_no_more_than_the_idle_time():
    loop = step((sim.PYTHON, 0.3))
    assert sole(Program(loop)).speedup == pytest.approx(4, abs=0.6)
    found = sole(Program(loop, mix(0.6)))
    assert (found.kind, found.speedup) == ("overhead", 1.7)
    assert found.summary.endswith(" Up to 1.7 times faster without it.")
    assert sim.why(Program(loop, BUSY)).findings == ()
    found = sole(Program(loop, {"state": "ok"}))
    assert (found.severity, found.speedup) == ("info", None)


def test_emptying_the_cache_counts_beyond_the_gpus_own_work():
    loop = step((EMPTY_CACHE, 0.2))
    assert (sole(Program(loop, mix(0.3))).kind, alarms(Program(loop, mix(0.8)))) == ("overhead", [])


def test_lines_and_phases_add_up():
    summary = sole(Program(step((COPY, 0.035), (COLLECT, 0.025), (NAP, 0.015)))).summary
    assert all(f"train.py:{number}" in summary for number in (200, 201, 202))
    found = sole(Program(step((sim.DATA, 0.055), (sim.PRINT, 0.045), (sim.SAVE, 0.03), (COPY, 0.04))))
    assert (found.kind, "in data loading (train.py:10)" in found.summary) == ("overhead", True)


def test_ranks_that_are_alike_have_overhead_and_one_that_differs_is_a_straggler():
    slow = Program(step((COLLECT, 0.1)))
    assert (sole(slow, slow).kind, sole(slow, Program(step((sim.BACKWARD, 0.1)))).kind) == ("overhead", "straggler")


@pytest.mark.parametrize(
    "loop",
    [
        [(TENSORS, 0.06), (sim.BACKWARD, 0.04)],
        [(ARITHMETIC, 0.05), (sim.BACKWARD, 0.05)],
        step((sim.ENVIRONMENT, 0.5)),
        [(sim.PYTHON, 0.1), (COPY, 0.1)],
        [(sim.SERVE, 0.02), (sim.PYTHON, 0.15), *INFERENCE],
        [(NAP, 0.05), *INFERENCE],
        [(TRAIN, 0.04), ((*TRAIN, *sim.BACKWARD[2:]), 0.03), ((*TRAIN, *sim.FORWARD[2:]), 0.03)],
        [(sim.EVALUATE, 0.5), (sim.ITEM, 0.05)],
    ],
    ids=["tensors", "arithmetic", "environment", "script", "server", "polling", "trainer", "only evaluates"],
)
def test_code_that_may_be_the_jobs_own_work_draws_no_finding(loop):
    assert sim.why(Program(loop)).findings == ()


def test_a_job_that_does_not_train_can_waste_its_time_too():
    for loop in [(COLLECT, 0.1), (ARITHMETIC, 0.1)], [(REBUILD, 0.1), *INFERENCE], [(sim.PYTHON, 0.2), *INFERENCE]:
        assert [each.kind for each in alarms(Program(loop))] == ["overhead"]


def test_a_job_that_sleeps_in_unknown_code_gets_no_all_clear():
    last = sim.why(Program([(POST, 0.5), (ARITHMETIC, 0.05)], cpu_pct=9))
    assert [(each.kind, each.severity, each.site) for each in last.findings] == [
        ("overhead", "info", "/job/train.py:204")
    ]
    assert not sim.was_assessed(last)


@pytest.mark.parametrize("stack", [sim.PYTHON, sim.DATA, sim.SAVE, sim.PRINT, sim.EVALUATE])
@pytest.mark.parametrize(("start", "severity"), [(0.5, "info"), (5, "warning")])
def test_a_line_that_takes_nine_of_ten_seconds_is_named(stack, start, severity):
    last = sim.why(Program(between(start - 0.5, start + 0.5, step(scale=10), only(stack))))
    assert [(each.severity, each.site) for each in last.findings] == [(severity, f"/job/train.py:{stack[1].line}")]
    assert severity == "warning" or not sim.was_assessed(last)


@pytest.mark.parametrize("start_up_s", [4, 20])
@pytest.mark.parametrize(("loop", "kinds"), [(step(), set()), (step((REBUILD, 0.2)), {"overhead"})])
def test_a_stream_does_not_take_the_start_up_for_the_loop(start_up_s, loop, kinds):
    start_up = [(REBUILD, 1.47), (sim.OPTIMIZER, 0.04)]  # building an optimizer runs some of its code
    program = Program(between(0, start_up_s, start_up, loop))
    found = [each for snapshot in sim.play(program, seconds=start_up_s + 16, steady=True) for each in snapshot.findings]
    assert {each.kind for each in found if each.severity != "info"} == kinds


def test_a_long_window_of_sparse_samples_does_not_backdate_a_finding():
    program = Program(between(0, 90, step(), step((REBUILD, 0.3))))
    rounds = sim.play(program, seconds=160, steady=True, rate_hz=3)
    first, found = next((one, each) for one in rounds for each in one.findings if each.kind == "overhead")
    assert first.processes[0].profile.window_s > 30
    assert (first.time - found.since).total_seconds() < 15


@pytest.mark.parametrize("gpu", [None, BUSY])
def test_evaluation_that_keeps_returning_counts_on_a_busy_gpu_too(gpu):
    fields = {"settings": {"eval_steps": 10}, "progress": counter(0.25, source="lightning")}
    found = sole(Program([*step() * 10, (sim.EVALUATE, 1.5)], gpu, **fields))
    assert (found.kind, found.severity, found.speedup) == ("evaluation_bound", "warning", pytest.approx(2.5, abs=0.2))
    assert found.advice.startswith("`val_check_interval=10`: try 500.")


def test_a_short_evaluation_may_only_wait_for_the_training_before_it():
    assert alarms(Program(step((sim.EVALUATE, 0.2)), BUSY)) == []


@pytest.mark.parametrize(("eval_steps", "severity"), [(40, "warning"), (5000, "info")])
def test_the_settings_tell_whether_one_evaluation_comes_back_soon(eval_steps, severity):
    program = Program(between(4, 11, only(sim.EVALUATE), step()), settings={"eval_steps": eval_steps})
    assert sole(program).severity == severity


def test_under_a_trainer_the_callback_or_the_module_is_named():
    hook = line(220, "score = bleu(words)", function="Bleu.on_step_end")[1]
    layer = Frame("GPT2MLP.forward", "/venv/site-packages/transformers/models/gpt2/modeling_gpt2.py", 310)
    forward, backward = (*TRAIN, sim.FORWARD[2], layer, *sim.FORWARD[2:]), (*TRAIN, *sim.BACKWARD[2:])
    loop = [(forward, 0.05), (backward, 0.05)]
    assert "(Bleu.on_step_end, train.py:220)" in sole(Program([*loop, ((*TRAIN, hook), 0.1)])).summary
    assert "(GPT2MLP, modeling_gpt2.py:310)" in sole(Program(loop, mix(0.3))).summary


def test_the_costlier_slowdown_comes_first_and_near_equals_do_not_swap():
    assert [each.kind for each in alarms(Program(step((sim.DATA, 0.2), (COLLECT, 0.3))))] == ["overhead", "input_bound"]
    seen = list(sim.play(Program(step((sim.DATA, 0.15), (COLLECT, 0.15))), seconds=50, steady=True, rate_hz=40))
    assert len({tuple(each.kind for each in snapshot.findings) for snapshot in seen[12:]}) == 1


def test_a_lower_clock_and_a_missing_core_have_their_worth():
    hot = BUSY | {"throttle": ("hw_thermal",), "sm_clock_mhz": 950, "sm_clock_max_mhz": 1900}
    assert sole(Program(step((sim.ITEM, 0.3)), hot)).speedup == 2
    assert sole(Program(step(), cpu_pct=40, cpu_wait_pct=60)).speedup == 2.5
