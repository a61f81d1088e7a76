import csv
import io

import pytest
from msgspec.structs import replace

from mltop.model.link import Link
from mltop.outputs.export.metrics_csv import write_csv
from tests.outputs.made import gpu, process, rank, snapshot, training

PROMISED = """
time elapsed_s interval_s simulated host record name cpu_pct memory_used_bytes memory_total_bytes
network_tx_bytes_per_s network_rx_bytes_per_s rdma_tx_bytes_per_s rdma_rx_bytes_per_s state index uuid util_pct
memory_util_pct sm_active_pct sm_occupancy_pct tensor_active_pct dram_active_pct temperature_c power_w power_limit_w
sm_clock_mhz throttle pcie_tx_bytes_per_s pcie_rx_bytes_per_s nvlink_tx_bytes_per_s nvlink_rx_bytes_per_s pid ppid
start_time user framework job rank role rss_bytes disk_read_bytes_per_s tcp_tx_bytes_per_s tcp_rx_bytes_per_s
collective_pct profile_state gpus.index gpus.memory_bytes gpus.sm_util_pct window_s samples margin_pct step_s
steps_per_s step_unit phases.data phases.transfer phases.forward phases.backward phases.compute phases.communication
phases.sync phases.optimizer phases.compile phases.checkpoint phases.evaluation phases.logging phases.idle
phases.other kind counted speed_bits_per_s tx_bytes rx_bytes tx_bytes_per_s rx_bytes_per_s
"""


def table(*snapshots):
    file = io.BytesIO()
    write_csv(zip(snapshots), file.write)
    head, *rows = csv.reader(io.StringIO(file.getvalue().decode()))
    return [dict(zip(head, row, strict=True)) for row in rows]


def test_columns_keep_their_names():
    assert set(PROMISED.split()) <= set(table(snapshot())[0])


def test_rows_follow_processes_that_come_and_go():
    trainer = rank(0, data=30, profile_state="ok", workers=(process(7, role="loader"),))
    first = snapshot(processes=(trainer,), links=(Link(name="eth0", kind="ethernet"),))
    rows = table(first, snapshot(processes=(rank(1, profile_state="denied"), trainer), details_age_s=1))
    assert [(row["record"], row["pid"], row["phases.data"]) for row in rows] == [
        ("host", "", ""),
        ("process", "100", "30"),
        ("process", "7", ""),
        ("link", "", ""),
        ("host", "", ""),
        ("process", "101", ""),
        ("process", "100", "30"),
    ]
    assert rows[0]["time"] == "2026-01-15T00:00:00.000000Z"


def test_a_process_has_its_progress_and_settings():
    diverged = replace(training(0, step=7, loss_finite=False), settings={"num_workers": 0})
    names = "progress.step", "progress.loss", "progress.loss_finite", "settings.num_workers", "settings.batch_size"
    rows = table(snapshot(processes=(diverged, rank(1))))
    assert [[row[name] for name in names] for row in rows[1:]] == [["7", "", "false", "0", ""], [""] * 5]


def test_unknown_is_empty_and_zero_is_zero():
    rows = table(snapshot(gpus=(gpu(0, util_pct=0), gpu(1), gpu(2, util_pct=99, state="stalled"))))
    assert [row["util_pct"] for row in rows[1:]] == ["0", "", ""]


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("\t@SUM(A1)", "' @SUM(A1)"),
        ("a;-1", "a;'-1"),
        ('a,"b"\r\n\x1b[2J', 'a,"b"  \ufffd[2J'),
        ("node-1", "node-1"),
    ],
)
def test_foreign_text_stays_text(text, cell):
    made = snapshot(gpus=(gpu(0, name=text, throttle=(text,)),))
    row = table(replace(made, host=replace(made.host, name=text)))[1]
    assert (row["host"], row["name"], row["throttle"]) == (cell, cell, cell)
