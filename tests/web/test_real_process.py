import json
import re
import signal
import socket
from urllib.parse import urlsplit

import psutil

from tests.running import eventually
from tests.web.serving import fetch, start


def test_it_serves_a_real_process_and_ends_on_a_signal(programs):
    sleeper = programs.sleeper()
    server, url = start(programs, "--pid", sleeper.pid)
    assert url.startswith("http://127.0.0.1:")
    eventually(lambda: b'mltop_process_phase_ratio{phase="data",pid="%d"}' % sleeper.pid in fetch(f"{url}metrics").body)
    assert [each["pid"] for each in json.loads(fetch(f"{url}snapshot.json").body)["processes"]] == [sleeper.pid]
    assert re.search(rb">\s*%d\s*<" % sleeper.pid, fetch(url).body.partition(b'id="now-processes"')[2])

    children = list(programs.descendants(server))
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)):
        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 128 + signal.SIGTERM
    assert server.stderr.read() == b""
    assert psutil.wait_procs(children, 30)[1] == []
