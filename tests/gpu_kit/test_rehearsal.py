"""The built kit, offline, on PyTorch's CUDA build and a simulated GPU."""

import contextlib
import json
import os
import signal
import subprocess
import time
import zipfile

import psutil
import pytest

from tests import needs
from tests.gpu_kit.rehearsal import build_for, offline_command, simulated_gpu
from tests.running import eventually, run

pytestmark = pytest.mark.live

HOST, TOKEN, PASSWORD, PROJECT = "vault-node-17", "plant3d-t0ken-value", "plant3d-passw0rd", "project-nightjar"
# Makes every job leak into its log what the kit must keep out of the archive.
LEAK = f"import os, socket, sys; print('leaked', socket.gethostname(), {TOKEN!r}, 'SERVICE_TOKEN' in os.environ)"


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    return build_for(needs.cuda_python(), tmp_path_factory.mktemp("dist"))


@pytest.fixture
def machine(kit, programs, tmp_path):
    with simulated_gpu(tmp_path) as node:
        yield Machine(kit, programs, node, tmp_path)


class Machine:
    """Runs the kit with a host name, a home, a temporary folder and a working folder of its own."""

    def __init__(self, kit, programs, node, folder):
        self.kit, self.programs, self.node = kit, programs, node
        self.folders = home, temporary, self.working = [folder / name for name in ("home", "tmp", PROJECT)]
        for each in self.folders:
            each.mkdir()
        self.env = node.job_env | {"HOME": str(home), "TMPDIR": str(temporary), "REHEARSAL": str(folder)}

    def start(self, *arguments, env=None):
        named = "unshare", "--uts", "sh", "-c", f'hostname {HOST} && exec "$@"', "sh"
        command = offline_command(self.kit, "--output", self.working, *arguments)
        return self.programs.start(*named, *command, env=self.env | (env or {}), cwd=self.working)

    def processes(self):
        """The command lines of the kit and of whatever it started."""
        found = []
        for each in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if each.environ().get("REHEARSAL") == self.env["REHEARSAL"]:
                    found.append(" ".join(each.cmdline()))
        return found

    def finish(self, kit):
        """Waits for the kit, which must leave nothing but its archive. Returns that archive's files."""
        kit.communicate()
        assert self.processes() == []
        (path,) = (each for folder in self.folders for each in folder.iterdir())
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name).decode() for name in archive.namelist()}
        path.unlink()
        return files


def states(files):
    return {case["name"]: case["state"] for case in json.loads(files["results.json"])["cases"]}


def test_a_run_leaves_one_archive_that_can_be_replayed_and_holds_no_secret(machine, programs, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LEAK)
    neighbour = "import torch; print(flush=True); input()"
    programs.ready(needs.cuda_python(), "-c", neighbour, "--password", PASSWORD, PROJECT)
    planted = {"SERVICE_TOKEN": TOKEN, "MIRROR": f"https://me:{PASSWORD}@mirror/", "PYTHONPATH": str(tmp_path)}
    cases = ["cuda-start", "load-matmul", "hang", "capture-eager"]

    kit = machine.start("--only", ",".join(cases), env=planted)
    files = machine.finish(kit)

    assert states(files) == dict.fromkeys(["setup", *cases], "passed"), files["results.txt"]
    assert (kit.returncode, json.loads(files["results.json"])["hardware"]) == (0, "simulated")
    assert files["results.txt"].startswith("SIMULATED")
    for case in cases:
        assert json.loads(files[f"{case}/nvml.jsonl"].splitlines()[-1])["processes"][0]["usedGpuMemory"] > 0
        assert "<nvidia_smi_log>" in files[f"{case}/nvidia-smi.xml"]
    (recording := tmp_path / "recording.jsonl").write_text(files["hang/recording.jsonl"])
    assert "stalled" in [each["kind"] for each in json.loads(run("why", recording, "--json").stdout)["findings"]]

    assert "leaked host *** False" in files["hang/job1.log"]
    private = HOST, TOKEN, PASSWORD, PROJECT, str(tmp_path), machine.node.driver.gpus[0].uuid
    assert [(name, word) for name, text in files.items() for word in private if word in text] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_ends_the_case_and_still_leaves_the_archive(machine, number):
    kit = machine.start("--only", "load-spin,hang")
    eventually(lambda: any("load.py" in command for command in machine.processes()), 90)
    kit.send_signal(number)
    files = machine.finish(kit)
    assert states(files) == {"setup": "passed", "load-spin": "interrupted", "hang": "not run"}
    assert "--only load-spin,hang" in files["results.txt"]
    assert kit.returncode == 128 + number


def test_the_time_limit_holds_for_the_whole_run(machine):
    began = time.monotonic()
    kit = machine.start("--time-limit", 26)
    files = machine.finish(kit)
    assert time.monotonic() - began < 26
    assert "The kit's time was up" in files["results.txt"]
    assert kit.returncode != 0


def test_it_leaves_a_busy_gpu_alone_unless_told_otherwise_and_never_fills_it(machine, programs):
    user = "import torch; torch.ones(8, device='cuda'); print(flush=True); input()"
    other = programs.ready(needs.cuda_python(), "-c", user, env=machine.node.job_env)
    eventually(lambda: machine.node.driver.gpus[0].processes)

    files = machine.finish(kit := machine.start())
    assert (kit.returncode, states(files)) == (2, {"setup": "failed"})
    assert "Nobody else uses the GPU: compute processes: 1" in files["results.txt"]

    files = machine.finish(machine.start("--even-if-busy", "--only", "out-of-memory*"))
    assert states(files) == {"setup": "passed", "out-of-memory": "skipped", "out-of-memory-twin": "skipped"}
    assert "Warning: Somebody else uses the GPU" in files["results.txt"]
    assert other.poll() is None


def test_another_python_is_told_how_to_build_its_own_kit(kit, tmp_path):
    done = subprocess.run(
        [needs.python("3.8"), kit], env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert (done.returncode, "--python 3.8" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])
