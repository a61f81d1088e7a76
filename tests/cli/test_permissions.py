"""The kernel really refuses in each case. Root without its capabilities stands for an ordinary user."""

import sys

import pytest

from tests import needs
from tests.running import MLTOP, snapshot, source

pytestmark = pytest.mark.live

AS_ANOTHER_USER = "import os; os.setgid(54321); os.setuid(54321); print(flush=True); input()"


@pytest.fixture
def unprivileged():
    needs.root()
    return [needs.program("setpriv"), "--securebits=+noroot", "--inh-caps=-all"]


def denial(target, prefix):
    found = snapshot("--pid", target.pid, "--duration", 1.5, prefix=prefix)
    (listed,) = found["processes"]
    assert listed["profile_state"] == source(found, "stacks")["state"] == "denied"
    assert listed["profile"] is None
    assert listed["rss_bytes"] > 0
    return listed["profile_detail"]


def test_another_users_process_needs_sudo(programs, unprivileged):
    target = programs.ready(sys.executable, "-c", AS_ANOTHER_USER)
    assert denial(target, unprivileged) == f"It belongs to another user (54321). Run: sudo {MLTOP} --pid {target.pid}"


def test_a_container_needs_the_capability_and_not_sudo(programs, unprivileged):
    target = programs.ready(sys.executable, "-c", AS_ANOTHER_USER)
    detail = denial(target, [unprivileged[0], "--bounding-set=-sys_ptrace", "--inh-caps=-all"])
    assert "--cap-add SYS_PTRACE" in detail
    assert "sudo" not in detail


@pytest.mark.parametrize(("scope", "words"), [(1, "sudo sysctl kernel.yama.ptrace_scope=0"), (3, "next boot")])
def test_yama_is_named_with_its_setting(programs, unprivileged, scope, words):
    """Not every kernel has Yama, so its setting is mounted in, and the target's own privileges cause the refusal."""
    needs.namespaces()
    setting = f'mount -t tmpfs none /proc/sys/kernel && mkdir /proc/sys/kernel/yama && echo {scope} >$0 && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", setting, "/proc/sys/kernel/yama/ptrace_scope", *unprivileged]
    detail = denial(programs.sleeper(), prefix)
    assert detail.startswith("Yama forbids attaching")
    assert words in detail


def test_py_spy_is_found_without_a_path(programs):
    """As under sudo."""
    found = snapshot("--pid", programs.sleeper().pid, "--duration", 1, env={"PATH": "/nonexistent"})
    assert found["processes"][0]["profile"]["samples"] > 0
