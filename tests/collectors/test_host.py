import psutil
import pytest

from mltop.collectors.host import HostCollector

pytestmark = pytest.mark.live


def test_busy_time_never_falls_on_an_idle_host(monkeypatch):
    start = psutil.cpu_times()._replace(user=1234.56, system=78.91, iowait=3.21)
    readings = []
    for tick in range(200):
        monkeypatch.setattr(psutil, "cpu_times", lambda tick=tick: start._replace(idle=2000 + 0.61 * tick))
        readings.append(HostCollector().read()["cpu_pct"])
    assert len({each.value for each in readings}) == 1
    assert readings[-1].clock_s > readings[0].clock_s
