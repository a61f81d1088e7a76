"""The command against simulated NCCL ranks."""

import json
import socket
import subprocess
import sys

import pytest

from tests.running import free_port, process, run, snapshot, source
from tests.standin import nccl
from tests.standin.nccl_node import Node

pytestmark = pytest.mark.live

# mltop as it runs once the job is a minute old, with its records of queries in a folder of the test.
LATER = (
    "import sys; from mltop.collectors.nccl import ras, ras_rate_limit; "
    "ras.STARTUP_S = 0; ras_rate_limit.FOLDER = sys.argv.pop(1); "
    "from mltop.cli.main import main; main()"
)


@pytest.fixture
def rank(programs, tmp_path):
    port = free_port()
    env = {"RANK": 0, "WORLD_SIZE": 16, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "%p.log", "NCCL_RAS_ADDR": f"localhost:{port}"}
    env |= {"NCCL_INSPECTOR_ENABLE": 1, "NCCL_INSPECTOR_DUMP_DIR": "."}
    return Node(programs, tmp_path).start("--port", port, env=env)


def test_json_holds_what_the_jobs_files_tell_and_the_job_hears_nothing(rank):
    log = nccl.info(rank.pid, *nccl.RDMA_START) + nccl.warning(rank.pid, "NET/IB: Got completion with status=12")
    (rank.folder / f"{rank.pid}.log").write_text(log)
    (rank.folder / f"{socket.gethostname()}-pid{rank.pid}.log").write_text(nccl.recent_records())
    found = snapshot("--pid", rank.pid, "--duration", 0.3, "--no-stacks")
    listed = process(found, rank.pid)
    told = listed["nccl"]
    assert (told["version"], told["transport"], told["settings"]["NCCL_DEBUG"]) == ("2.29.7", "rdma", "INFO")
    assert told["warnings"] == ["NET/IB: Got completion with status=12"]
    assert (told["collectives"][0]["calls"], listed["collective_source"]) == (100, "inspector")
    assert source(found, "nccl")["state"] == "ok"
    assert (found["jobs"][0]["ras"], rank.heard) == (None, [])


def test_ras_says_that_it_talks_to_the_job_and_spares_a_young_one(rank):
    done = run("--json", "--nccl-ras", "--pid", rank.pid, "--duration", 0.3, "--no-stacks")
    assert "talks to the job" in done.stderr
    assert (json.loads(done.stdout)["jobs"][0]["ras"]["state"], rank.heard) == ("pending", [])


def test_one_shot_waits_for_the_report(rank, tmp_path):
    rank.reply(nccl.report(nccl.communicator([rank.pid, 7], [4, 0], missing=[1])))
    arguments = [tmp_path, "--json", "--nccl-ras", "--pid", rank.pid, "--duration", 0.3, "--no-stacks"]
    found = json.loads(subprocess.check_output([sys.executable, "-c", LATER, *map(str, arguments)]))
    (communicator,) = found["jobs"][0]["ras"]["communicators"]
    assert [each["state"] for each in communicator["ranks"]] == ["ok", "missing"]
    assert (source(found, "nccl_ras")["state"], rank.heard.count("STATUS")) == ("ok", 1)


def test_the_demo_has_no_job_to_ask():
    done = run("--demo", "--nccl-ras")
    assert (done.returncode, "--nccl-ras does not go with --demo" in done.stderr) == (2, True)
