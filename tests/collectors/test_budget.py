import pytest

from mltop.collectors.stacks import budget

LIGHT, HEAVY = budget.guess_sample_cost(4), budget.guess_sample_cost(150)


@pytest.mark.parametrize("cores", [0.001, 0.05, 0.25, 2])
@pytest.mark.parametrize("costs", [[LIGHT], [HEAVY] * 8, [LIGHT] * 300, [LIGHT, HEAVY * 20]])
def test_plans_stay_within_the_budget(cores, costs):
    samplers = budget.count_samplers(cores, costs)
    assert 1 <= samplers <= len(costs)
    for cost in costs:
        plan = budget.plan_window(cores / samplers, cost)
        assert budget.MIN_RATE_HZ <= plan.rate_hz <= 100
        assert samplers * plan.cpu_s / (plan.window_s + plan.rest_s) <= cores * 1.0001


def test_one_attached_process_gets_the_full_rate():
    assert budget.plan_window(0.25, LIGHT)[:3] == (100, 1, 0)


def test_the_eight_ranks_of_an_attached_job_are_all_covered():
    assert budget.count_samplers(0.25, [HEAVY] * 8) == 8
    plan = budget.plan_window(0.25 / 8, HEAVY)
    assert (plan.rate_hz, plan.rest_s) == (6, 0)


def test_in_the_overview_they_take_turns():
    assert budget.count_samplers(0.05, [HEAVY] * 8) < 8


def test_spending_meets_the_budget_even_when_costs_are_misjudged():
    account, now, spent = budget.CpuAccount(0.05, 0), 0, 0
    while now < 600:
        plan = budget.plan_window(account.allowance(now), LIGHT)
        account.charge(3 * plan.cpu_s, now)
        now, spent = now + plan.window_s + plan.rest_s, spent + 3 * plan.cpu_s
    assert spent / now == pytest.approx(0.05, rel=0.05)


def test_idle_time_is_not_saved_up_without_end():
    account = budget.CpuAccount(0.05, 0)
    account.charge(1, now=3600)
    assert not account.has_credit(3600)
