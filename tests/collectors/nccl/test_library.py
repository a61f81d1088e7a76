import os
import pwd

import pytest

from mltop.collectors.nccl import process as nccl_process
from mltop.collectors.nccl.settings import parse_conf
from tests import needs
from tests.standin import nccl


@pytest.mark.parametrize(
    ("name", "text", "version"),
    [
        ("libnccl.so.2.21.5", "", "2.21.5"),
        ("libnccl.so.2", "NCCL version 2.27.3+cuda12.9", "2.27.3"),
        ("libnccl-0a1b2c3d.so.2", "NCCL version 2.30.7a1+cuda13.0", "2.30.7"),
        ("librccl.so.1.0.60400", "RCCL version : 2.22.3", "2.22.3"),
        ("libnccl.so.2", "NCCL version 2.17.0 is needed for this", None),
    ],
)
async def test_the_version_comes_from_the_name_or_the_content(node, tmp_path, name, text, version):
    rank = node.start(libraries=[nccl.library(tmp_path / "a folder" / name, text)])
    assert (await node.watch(rank).nccl()).version == version


async def test_the_wheel_tells_the_version_unless_the_library_itself_does(node, tmp_path):
    (tmp_path / "nvidia_nccl_cu12-2.26.2.post1.dist-info").mkdir()
    for name, text, version in ("libnccl.so", "", "2.26.2"), ("libnccl.so.2", "NCCL version 2.27.3+cuda12.9", "2.27.3"):
        rank = node.start(libraries=[nccl.library(tmp_path / "nvidia/nccl/lib" / name, text)])
        assert (await node.watch(rank).nccl()).version == version


async def test_an_upgrade_under_a_running_job_is_not_taken_for_its_version(node):
    rank = node.start()
    (rank.folder / "libnccl.so.2").unlink()
    nccl.library(rank.folder / "libnccl.so.2", "NCCL version 2.30.7a1+cuda13.0")
    assert (await node.watch(rank).nccl()).version is None


async def test_of_two_copies_the_older_counts(node, tmp_path):
    rank = node.start(libraries=[nccl.library(tmp_path / f"libnccl.so.{each}") for each in ("2.9.9", "2.29.7")])
    assert (await node.watch(rank).nccl()).version == "2.9.9"


async def test_a_library_that_is_loaded_later_is_found(node, tmp_path):
    rank = node.start(libraries=[])
    watch = node.watch(rank)
    snapshot = await watch.tick()
    assert snapshot.processes[0].nccl is None
    assert [(each.name, each.state, each.detail) for each in snapshot.sources] == [("nccl", "ok", None)]
    rank.run(f"ctypes.CDLL({str(nccl.library(tmp_path / 'libnccl.so.2'))!r})")
    assert (await watch.nccl()).version == "2.29.7"


async def test_the_maps_are_read_again_only_when_code_was_loaded(node, monkeypatch):
    reads, read = [], nccl_process.read_mappings
    monkeypatch.setattr(nccl_process, "read_mappings", lambda pid: reads.append(pid) or read(pid))
    monkeypatch.setattr(nccl_process, "_MAX_INTERVAL_S", 0)
    rank = node.start()
    watch = node.watch(rank)
    for _ in range(3):
        rank.run("loaded.append(bytearray(2**22))")
        await watch.tick()
    assert reads == [rank.pid]


async def test_nccl_inside_pytorch_shows_once_its_log_does(node, tmp_path):
    env = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": tmp_path / "log"}
    rank = node.start(libraries=[nccl.library(tmp_path / "libtorch_cuda.so", "")], env=env)
    watch = node.watch(rank)
    assert (await watch.tick()).processes[0].nccl is None
    (tmp_path / "log").write_text(nccl.info(rank.pid, *nccl.RDMA_START))
    assert (await watch.nccl()).version == "2.29.7"


async def test_a_process_that_has_exited_costs_nothing_else(node):
    gone, alive = node.start(), node.start()
    watch = node.watch(gone, alive)
    await watch.tick()
    gone.child.kill()
    gone.child.wait()
    snapshot = await watch.until(lambda each: not each.processes[0].nccl)
    assert snapshot.processes[1].nccl
    assert snapshot.source("nccl").state == "ok"


async def test_the_environment_wins_and_only_known_names_are_kept(node, tmp_path):
    (tmp_path / "conf").write_text("# ours\n\nNCCL_ALGO=Tree\nNCCL_PROTO=Simple\n#NCCL_NET=Socket\nHF_TOKEN=x\n")
    env = {"NCCL_CONF_FILE": tmp_path / "conf", "NCCL_ALGO": "Ring", "NCCL_SECRET": "x", "NCCL_IB_HCA": "m" * 5000}
    rank = node.start(env=env | {"NCCL_TOPO_FILE": "https://user:hunter2@example.org/topo"})
    found = await node.watch(rank).nccl()
    assert found.settings_detail is None
    assert found.settings == {
        "NCCL_ALGO": "Ring",
        "NCCL_CONF_FILE": str(tmp_path / "conf"),
        "NCCL_IB_HCA": "m" * 199 + "…",
        "NCCL_PROTO": "Simple",
        "NCCL_TOPO_FILE": "https://user:***@example.org/topo",
    }


async def test_a_container_has_its_own_home_and_system_file(node, tmp_path):
    needs.root()
    rank = node.start(env={"NCCL_CONF_FILE": "", "HOME": "/elsewhere"})
    for name, text in {
        "etc/passwd": f"{pwd.getpwuid(0).pw_name}:x:0:0::/home:/bin/sh\n",
        "etc/nccl.conf": "NCCL_ALGO=Tree\nNCCL_PROTO=LL",
        "home/.nccl.conf": "NCCL_ALGO=Ring",
    }.items():
        (rank.folder / name).parent.mkdir(exist_ok=True)
        (rank.folder / name).write_text(text)
    rank.run("import os; os.chroot('.')")
    found = await node.watch(rank).nccl()
    assert (found.version, found.settings["NCCL_ALGO"], found.settings["NCCL_PROTO"]) == ("2.29.7", "Ring", "LL")


async def test_root_shows_no_conf_file_that_the_owner_may_not_read(node, tmp_path):
    needs.root()
    (tmp_path / "conf").write_text("NCCL_ALGO=Tree\n")
    (tmp_path / "conf").chmod(0o600)
    rank = node.start(env={"NCCL_CONF_FILE": tmp_path / "conf"})
    rank.run("import os; os.setgroups([]); os.setgid(54321); os.setuid(54321)")
    found = await node.watch(rank).nccl()
    assert "NCCL_ALGO" not in found.settings
    assert "may not read" in found.settings_detail


async def test_a_pipe_as_conf_file_is_not_opened(node, tmp_path):
    os.mkfifo(tmp_path / "conf")
    found = await node.watch(node.start(env={"NCCL_CONF_FILE": tmp_path / "conf"})).nccl()
    assert "not a regular file" in found.settings_detail


@pytest.mark.parametrize(
    ("content", "value", "words"),
    [
        (b"NCCL_DEBUG=INFO\r\n", "INFO\r", "carriage return"),
        (b"# ours\rNCCL_DEBUG=INFO\r", None, "ends no line"),
        (b'NCCL_DEBUG="INFO"', '"INFO"', "quotes"),
        (b"NCCL_DEBUG=INFO # for now", "INFO # for now", "comments"),
        (b"NCCL_DEBUG=INFO\nNCCL_DEBUG=WARN", "INFO", "line 2: NCCL keeps the earlier"),
        (b"export NCCL_DEBUG=INFO", None, "ignores it"),
        (b"NCCL_DEBUG = INFO", None, "ignores it"),
        (b"\xef\xbb\xbfNCCL_DEBUG=INFO", None, "byte order mark"),
        ("NCCL_DEBUG=INFO".encode("utf-16"), None, "UTF-16"),
    ],
)
def test_a_conf_file_is_read_as_nccl_reads_it_and_surprises_are_told(content, value, words):
    values, (fault,) = parse_conf(content)
    assert values.get("NCCL_DEBUG") == value
    assert words in fault
