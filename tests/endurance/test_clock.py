import time
from datetime import datetime, timedelta, timezone

from mltop.collectors.nccl.process import NcclProcess


def test_a_clock_that_is_set_back_does_not_make_an_old_process_be_searched_for_nccl_at_every_tick(
    programs, monkeypatch
):
    started = datetime.now(timezone.utc) - timedelta(hours=1)
    process = NcclProcess((programs.sleeper().pid, started))
    monkeypatch.setattr(time, "time", lambda: started.timestamp() - 3600)
    before = time.monotonic()
    process.update(())
    assert process.due_at > before + 10
