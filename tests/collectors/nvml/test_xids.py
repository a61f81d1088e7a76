from datetime import datetime, timedelta, timezone

import pytest

from tests.standin.driver import GPU_IS_LOST, Fault, Gpu

pytestmark = pytest.mark.slow


def tally(reading):
    return [(xid.code, xid.count, xid.severity) for xid in reading.gpu.xids]


def test_xids_since_the_start_are_counted_on_their_own_gpu(start):
    node = start(Gpu(xids=[48]), Gpu(), Gpu(event_types=None))
    node.read()
    node.driver.gpus[1].xids += [31, 63, 31, 12345]
    node.driver.save()
    node.read()
    earlier, faulty, unsupported = node.read()
    assert (earlier.gpu.xids, unsupported.gpu.xids) == ((), None)
    assert tally(faulty) == [(63, 1, "info"), (31, 2, "warning"), (12345, 1, "warning")]
    assert "address" in faulty.gpu.xids[1].meaning
    assert datetime.now(timezone.utc) - faulty.gpu.xids[1].time < timedelta(minutes=1)


def test_blackwells_xids_are_as_severe_as_nvidias_catalog_has_them(start):
    node = start()
    node.read()
    node.driver.gpus[0].xids += range(143, 151)
    node.driver.save()
    xids = node.read()[0].gpu.xids
    assert [xid.code for xid in xids if xid.severity == "critical"] == [143, 150]
    assert [xid.code for xid in xids if xid.severity == "info"] == [147, 148]
    assert [xid.code for xid in xids if "NVLink" in xid.meaning] == [*range(144, 151)]


def test_a_lost_gpu_still_shows_the_xid_that_explains_it(start):
    node = start()
    node.read()
    node.driver.gpus[0].xids.append(79)
    node.driver.gpus[0].faults["*"] = Fault(GPU_IS_LOST)
    node.driver.save()
    [reading] = node.read()
    assert (reading.gpu.state, tally(reading)) == ("lost", [(79, 1, "critical")])


def test_a_flood_of_xids_is_bounded_and_does_not_push_out_a_critical_one(start):
    node = start()
    node.read()
    node.driver.gpus[0].xids += [48, *range(1000, 1100)]
    node.driver.save()
    codes = [xid.code for xid in node.read()[0].gpu.xids]
    assert codes == [48, *range(1085, 1100)]


def test_xids_outlive_a_crash(start):
    node = start()
    node.read()
    node.driver.gpus[0].xids.append(13)
    node.driver.save()
    node.read()
    node.driver.faults["*PowerUsage"] = Fault(crash=True)
    node.driver.save()
    node.gap()
    assert tally(node.until(lambda readings: readings[0].gpu.state == "ok")[0]) == [(13, 1, "warning")]
