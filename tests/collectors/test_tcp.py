import socket

import psutil
import pytest

from mltop.collectors.tcp import collector
from mltop.collectors.tcp.diag import read_sockets
from tests.pretenders import Pretenders, tell
from tests.running import eventually

pytestmark = pytest.mark.live


def test_the_kernel_is_not_asked_for_sockets_until_a_process_has_one(programs, tmp_path, monkeypatch):
    pretenders, asked = Pretenders(programs, tmp_path), []
    child = pretenders.start()
    key, tcp = pretenders.process(child).key, collector.TcpCollector(tmp_path)
    monkeypatch.setattr(collector, "read_sockets", lambda pid: asked.append(pid) or read_sockets(pid))
    eventually(lambda: psutil.Process(child.pid).status() == "sleeping")
    assert ([tcp.read([key])[key].sockets for _ in range(3)], len(asked)) == ([{}, {}, {}], 1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        tell(child, f"import socket; kept.append(socket.create_connection({server.getsockname()}))")
        found = eventually(lambda: (reading := tcp.read([key])[key]).sockets and reading)
        assert [each.peer_port for each in found.sockets.values()] == [server.getsockname()[1]]
