import json
import random
import zipfile

import pytest

from tools.gpu_kit.archive import Archive
from tools.gpu_kit.privacy import Scrubber

pytestmark = pytest.mark.live

UUID = "GPU-11111111-2222-3333-4444-555555555555"
SCRUBBER = Scrubber(
    {"HF_TOKEN": "opaque-value", "USE_AUTH": "1", "LANG": "C.UTF-8"},
    "node17.lab.example",
    "alice",
    {"/home/alice": "/home/user", "/home/alice/venv": "/python", "/tmp/gpu-kit-1": "/kit", "/usr": "/python"},
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("got opaque-value in C.UTF-8, 1 time", "got *** in C.UTF-8, 1 time"),
        ("login --password hunter2", "login --password ***"),
        ("node17:41:41 NCCL on node17.lab.example, not node170", "host:41:41 NCCL on host, not node170"),
        ("/home/alice/venv/lib /home/alice/x /data/alice/y /usr/lib", "/python/lib /home/user/x /data/user/y /usr/lib"),
        ("eth0:10.1.2.3<0> 127.0.0.1 libcudnn.so.9.1.0.70", "eth0:0.0.0.0<0> 127.0.0.1 libcudnn.so.9.1.0.70"),
    ],
)
def test_a_log_loses_what_is_private_and_keeps_the_rest(text, expected):
    assert SCRUBBER.file("job.log", text) == expected


def test_a_report_of_nvidia_smi_loses_other_peoples_commands_and_serial_numbers():
    report = "<serial>1650</serial><pid>7</pid><process_name>./serve --model\nsecret-plan</process_name>"
    assert SCRUBBER.file("a.xml", report) == "<serial>***</serial><pid>7</pid><process_name>***</process_name>"


def test_a_gpu_has_one_pseudonym_in_all_files():
    pseudonym = json.loads(SCRUBBER.file("a.json", json.dumps(UUID)))
    assert pseudonym != UUID and len(pseudonym) == len(UUID)
    assert SCRUBBER.file("a.xml", f"<uuid>{UUID}</uuid>") == f"<uuid>{pseudonym}</uuid>"


def test_a_snapshot_loses_its_names_and_foreign_commands_and_a_torn_line_is_left_out():
    def snapshot(host, user, job, address, own, other):
        process = {"user": user, "owner": {"slurm_job": job, "pod": None}, "tcp_peers": [{"address": address}]}
        processes = [process | {"command": ["python", own]}, {"command": other}]
        return {"host": {"name": host, "cpu_count": 2}, "findings": [{"host": host}], "processes": processes}

    line = json.dumps(snapshot("n1", "bob", "81234", "fe80::1", "/tmp/gpu-kit-1/train.py", ["python", "plan.py"]))
    (kept,) = SCRUBBER.file("a.jsonl", f"{line}\n{line[:-9]}").splitlines()
    assert json.loads(kept) == snapshot("host", "user", "***", "0.0.0.0", "/kit/train.py", ["***"])


def test_what_does_not_fit_is_named_and_the_results_still_do(tmp_path):
    archive = Archive(tmp_path / "archive.zip", SCRUBBER, most_bytes=100_000)
    for case in ("first", "second"):
        (folder := tmp_path / case).mkdir()
        (folder / "large.txt").write_text(random.Random(0).randbytes(60_000).hex())
        (folder / "job.log").write_text("a line\n" * 10**5 + "the last")
        archive.add_folder(folder)
    archive.add_result("results.txt", "done")

    assert archive.left_out == ["second/large.txt"]
    assert archive.path.stat().st_size <= 100_000
    with zipfile.ZipFile(archive.path) as files:
        assert sorted(files.namelist()) == ["first/job.log", "first/large.txt", "results.txt", "second/job.log"]
        log = files.read("second/job.log")
    assert log.startswith(b"a line") and log.endswith(b"the last") and len(log) <= 2**18
