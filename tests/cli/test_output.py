import json
import subprocess
import sys
import time

import jsonschema
import pytest

from tests.running import process, run, snapshot, snapshots, source, timestamp
from tools.reference import build_schema

pytestmark = pytest.mark.live

# What scripts may rely on. Fields can be added, but none of these may go.
CONTRACT = {
    "snapshot": "schema time interval_s host gpus processes links findings unchecked sources",
    "host": "name cpu_pct memory_used_bytes memory_total_bytes network_tx_bytes_per_s network_rx_bytes_per_s "
    "rdma_tx_bytes_per_s rdma_rx_bytes_per_s",
    "gpu": "index uuid name vendor state util_pct memory_util_pct sm_active_pct sm_occupancy_pct tensor_active_pct "
    "dram_active_pct memory_used_bytes memory_total_bytes temperature_c power_w power_limit_w throttle "
    "pcie_tx_bytes_per_s pcie_rx_bytes_per_s nvlink_tx_bytes_per_s nvlink_rx_bytes_per_s instances",
    "process": "pid ppid start_time user command cpu_pct rss_bytes framework job rank world_size role workers "
    "tcp_tx_bytes_per_s tcp_rx_bytes_per_s gpus profile",
    "use": "index instance memory_bytes sm_util_pct",
    "profile": "window_s thread samples lost_pct margin_pct phases ops stacks step_s steps_per_s step_unit "
    "step_source timeline",
    "op": "name phase pct site source",
    "link": "name kind state speed_bits_per_s tx_bytes rx_bytes tx_bytes_per_s rx_bytes_per_s errors",
    "source": "name state age_s detail",
}


@pytest.fixture(scope="module")
def demo():
    return snapshot("--demo", "--timeline")


def test_every_field_of_the_contract_is_present(demo):
    rank = demo["processes"][1]
    found = {
        "snapshot": demo,
        "host": demo["host"],
        "gpu": demo["gpus"][0],
        "process": rank,
        "use": rank["gpus"][0],
        "profile": rank["profile"],
        "op": rank["profile"]["ops"][0],
        "link": demo["links"][0],
        "source": demo["sources"][0],
    }
    assert [(name, key) for name, keys in CONTRACT.items() for key in keys.split() if key not in found[name]] == []


def test_output_follows_the_schema(demo):
    for found in (demo, snapshot()):
        jsonschema.validate(found, build_schema())


def test_a_machine_without_hardware_says_why_and_shows_the_rest(tmp_path):
    found = snapshot("--sysfs", tmp_path)
    assert 0 < time.time() - timestamp(found) < 60
    assert (found["schema"], found["simulated"], found["links"]) == (1, False, [])
    assert found["host"]["rdma_tx_bytes_per_s"] is found["host"]["network_tx_bytes_per_s"] is None
    assert 0 <= found["host"]["cpu_pct"] <= 100
    assert (source(found, "rdma")["state"], source(found, "host")["state"]) == ("unavailable", "ok")
    assert "--sysfs" in source(found, "rdma")["detail"]


def test_count_implies_watch_and_each_line_has_rates():
    lines = snapshots("--count", 3, "--interval", 0.3, "--no-stacks")
    assert len(lines) == 3
    assert all(each["interval_s"] > 0.1 and each["host"]["cpu_pct"] is not None for each in lines)
    assert [each["time"] for each in lines] == sorted({each["time"] for each in lines})


def test_duration_ends_a_watch():
    assert len(snapshots("--demo", "--watch", "--interval", 0.1, "--duration", 0.3)) == 3


def test_without_a_terminal_it_prints_the_table_once():
    done = run("--demo")
    assert done.returncode == 0
    assert "SIMULATED" in done.stdout
    assert "\x1b" not in done.stdout
    assert done.stdout.count("H100 80GB HBM3") >= 1
    assert done.stdout.count("71.2/79.6") == 8


def test_the_demo_is_labelled_seeded_and_analysed(demo):
    again = snapshot("--demo", "--timeline")
    assert demo["simulated"]
    assert [each["profile"] for each in again["processes"]] == [each["profile"] for each in demo["processes"]]
    assert again["gpus"] == demo["gpus"]
    slow = next(each for each in demo["processes"] if each["rank"] == 3)
    top = slow["profile"]["ops"][0]
    assert (top["name"], top["phase"], top["rule"]) == ("DataLoader.__next__", "data", "pytorch/dataloader-next")
    assert len(slow["workers"]) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        "--watch",
        "--once --json --count 2",
        "--timeline",
        "--format gpustat",
        "--json --count 0",
        "--pid python",
        "--pid ,",
        "--pid -1",
        "--interval 0",
        "--interval nan",
        "--json --duration inf",
        "--json --duration 3601",
        "--sysfs /nonexistent",
        "doctor --sysfs /nonexistent",
        "--dcgm ftp://localhost",
        "--json doctor",
    ],
)
def test_wrong_usage_is_status_2(arguments):
    done = run(*arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert "Error:" in done.stderr


@pytest.mark.parametrize("redirection", ["--json >/dev/full", "--once >/dev/full", "--json --watch >/dev/full", ">&-"])
def test_output_that_cannot_be_written_is_one_line_and_status_1(redirection):
    done = run(prefix=["sh", "-c", f'"$0" --demo {redirection}'])
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("mltop: cannot write the output")


def test_a_bare_pid_is_pointed_to_the_option():
    done = run(1234)
    assert (done.returncode, done.stderr) == (2, "mltop: to attach to a process, run: mltop --pid 1234\n")


def test_hostile_arguments_stay_text_and_secrets_are_masked(programs):
    arguments = [
        "[/mnt/a]",
        "\x1b]0;title\x07\u009b2J",
        b"\xff\xfe",
        "模型",
        "--hf-token",
        "hunter2",
        "--filler",
        *["x" * 10**5] * 10,
    ]
    target = programs.sleeper(*arguments)
    options = ["--pid", target.pid, "--no-stacks", "--duration", 0.1]
    as_json, as_table = run("--json", *options).stdout, run("--once", *options, env={"COLUMNS": "300"}).stdout

    command = process(json.loads(as_json), target.pid)["command"]
    assert command[3:9] == ["[/mnt/a]", "\x1b]0;title\x07\u009b2J", "\ufffd\ufffd", "模型", "--hf-token", "***"]
    assert len(" ".join(command)) == 8192
    assert "[/mnt/a]" in as_table
    for output in (as_json, as_table):
        assert not {"\x1b", "\x07", "\u009b"} & set(output)
        assert "hunter2" not in output


@pytest.mark.parametrize("arguments", ["--json", "--once", "doctor"])
def test_textual_is_loaded_only_to_draw(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mltop", arguments]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "mltop.feeds.live.feed" in imported
    assert "textual" not in imported


def test_the_shell_completes_options_and_values():
    def complete(line):
        env = {"_MLTOP_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return [each.removeprefix("plain,") for each in run(env=env).stdout.split()]

    assert complete("mltop --rea") == ["--readonly"]
    assert complete("mltop do") == ["doctor"]
    assert "root" in complete("mltop --user ro")
