"""Plans the rate, the window and the number of samplers, within a share of the CPU."""

from typing import NamedTuple

MAX_RATE_HZ = 100
# py-spy's intervals are random. Below this rate a window may be empty, and an orphan may outlive its limit.
MIN_RATE_HZ = 5
USEFUL_RATE_HZ = 20
MIN_WINDOW_S = 1.0
MAX_WINDOW_S = 4.0
MAX_SAMPLERS = 16
ATTACH_CPU_S = 0.02
_ATTACH_SHARE = 0.25  # the most of a sampler's CPU time that should go to starting it

# A process's first window is short and fast, so that it has a breakdown at once. It may overdraw the budget.
FIRST_WINDOW_S = 0.35
_FIRST_WINDOW_CPU_S = 0.04
_CREDIT_S = 10
_REPAY_S = 20


class Plan(NamedTuple):
    rate_hz: int
    window_s: float
    rest_s: float
    cpu_s: float


def guess_sample_cost(thread_count: int) -> float:
    """Return a first guess at a sample's CPU seconds. py-spy reads every thread's state for each one."""
    return 0.0005 + 0.000022 * thread_count


def measure_sample_cost(cpu_s: float, samples: int) -> float:
    return max(cpu_s - ATTACH_CPU_S, cpu_s / 4) / max(samples, 1)


def count_samplers(cores: float, sample_costs: list[float]) -> int:
    """Return how many samplers to run at once. If there are more processes, they are sampled in rotation."""
    if not sample_costs:
        return 0
    mean_cost = sum(sample_costs) / len(sample_costs)
    least = max(ATTACH_CPU_S / MAX_WINDOW_S / _ATTACH_SHARE, MIN_RATE_HZ * mean_cost / (1 - _ATTACH_SHARE))
    return max(1, min(int(cores / least), len(sample_costs), MAX_SAMPLERS))


def plan_window(cores: float, sample_cost: float) -> Plan:
    window_s = min(max(ATTACH_CPU_S / _ATTACH_SHARE / cores, MIN_WINDOW_S), MAX_WINDOW_S)
    rate_hz = _rate(cores * window_s - ATTACH_CPU_S, window_s, sample_cost)
    cpu_s = ATTACH_CPU_S + rate_hz * window_s * sample_cost
    return Plan(rate_hz, window_s, max(cpu_s / cores - window_s, 0), cpu_s)


def plan_first_window(sample_cost: float) -> Plan:
    rate_hz = max(_rate(_FIRST_WINDOW_CPU_S, FIRST_WINDOW_S, sample_cost), USEFUL_RATE_HZ)
    return Plan(rate_hz, FIRST_WINDOW_S, 0, ATTACH_CPU_S + rate_hz * FIRST_WINDOW_S * sample_cost)


def _rate(cpu_s: float, window_s: float, sample_cost: float) -> int:
    return min(max(int(cpu_s / window_s / sample_cost), MIN_RATE_HZ), MAX_RATE_HZ)


class CpuAccount:
    """The balance of CPU time budgeted and spent. A deficit lowers the plans until it is made up."""

    def __init__(self, cores: float, now: float) -> None:
        self.cores = cores
        self._balance_s = 0.0
        self._updated_at = now

    def charge(self, cpu_s: float, now: float) -> None:
        self._balance_s = self._balance(now) - cpu_s
        self._updated_at = now

    def allowance(self, now: float) -> float:
        """Return the cores to plan with, which are fewer while there is a deficit."""
        return self.cores * min(max(1 + self._balance(now) / (_REPAY_S * self.cores), 0.1), 1)

    def has_credit(self, now: float) -> bool:
        return self._balance(now) > -_CREDIT_S * self.cores

    def _balance(self, now: float) -> float:
        return min(self._balance_s + (now - self._updated_at) * self.cores, MAX_WINDOW_S * self.cores)
