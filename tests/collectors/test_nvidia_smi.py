import psutil
import pytest

from mltop.collectors import nvidia_smi
from mltop.collectors.nvidia_smi import parse_report, read_nvidia_smi
from mltop.model.readings import SourceError
from tests.running import eventually
from tests.standin import cards
from tests.standin.driver import MIB
from tests.standin.nvidia_smi import install


def gap():
    with pytest.raises(SourceError) as raised:
        read_nvidia_smi()
    return raised.value.gap


@pytest.mark.parametrize("path", cards.captures(), ids=lambda path: path.stem)
def test_the_reports_of_old_and_new_drivers_are_read(path):
    (figures,), card = parse_report(path.read_bytes()).values(), cards.load(path)
    assert (figures["memory_total_bytes"], figures["util_pct"]) == (card.memory_total, card.util)
    assert figures["power_w"] == (card.power_mw and card.power_mw / 1000)


def test_the_power_of_a_whole_module_is_not_taken_for_the_gpus():
    (figures,) = parse_report(
        b"<nvidia_smi_log><gpu><gpu_power_readings><instant_power_draw>90.5 W</instant_power_draw></gpu_power_readings>"
        b"<module_power_readings><power_draw>300 W</power_draw></module_power_readings>"
        b"<fb_memory_usage><total>16 MiB</total><used>Insufficient Permissions</used></fb_memory_usage>"
        b"</gpu></nvidia_smi_log>"
    ).values()
    assert (figures["power_w"], figures["memory_total_bytes"], figures["memory_used_bytes"]) == (90.5, 16 * MIB, None)


def test_gpus_without_a_uuid_are_counted_apart():
    assert len(parse_report(b"<nvidia_smi_log>" + b"<gpu><uuid>N/A</uuid></gpu>" * 2 + b"</nvidia_smi_log>")) == 2


@pytest.mark.live
@pytest.mark.parametrize(
    "output",
    ["", "Failed to initialize NVML", "<nvidia_smi_log><gpu>", "<html/>", '<?xml version="1.0" encoding="x"?><a/>'],
)
def test_anything_but_a_report_is_a_failure_with_the_exit_status(tmp_path, monkeypatch, output):
    monkeypatch.setenv("PATH", install(tmp_path, output, then="exit 9")["PATH"])
    assert (gap().state, "status 9" in gap().detail) == ("failed", True)


def test_without_the_program_there_is_nothing_to_compare(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gap().state == "unavailable"


@pytest.mark.live
def test_a_program_that_hangs_is_stalled_and_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install(tmp_path, then="exec sleep 600")["PATH"])
    monkeypatch.setattr(nvidia_smi, "TIMEOUT_S", 0.2)
    before = set(psutil.Process().children())
    assert gap().state == "stalled"
    eventually(lambda: all(each.status() == "zombie" for each in set(psutil.Process().children()) - before))
