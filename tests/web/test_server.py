import base64
import contextlib
import gzip
import json
import socket
import threading
from urllib.parse import urlsplit

import pytest

from mltop.model.codec import encode
from mltop.outputs.server.listener import MOST_CLIENTS
from tests.recordings import played
from tests.running import eventually, run
from tests.web.serving import TOKEN, fetch, serving

PATHS = ("", "snapshot.json", "metrics")


@pytest.fixture
def url():
    with serving(played()[:2]) as (url, _):
        yield url


def connect(url):
    return socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), timeout=60)


def rest_of(connection):
    with contextlib.suppress(ConnectionResetError), connection.makefile("rb") as stream:
        return stream.read()
    return b""


def test_the_snapshot_is_the_latest_without_its_timeline(url):
    expected = json.loads(encode(played()[1]))
    for process in expected["processes"]:
        for each in filter(lambda each: each["profile"], (process, *process["workers"])):
            each["profile"]["timeline"] = None
    answer = fetch(f"{url}snapshot.json?x=1")
    assert (answer.headers["Content-Type"], json.loads(answer.body)) == ("application/json", expected)
    assert gzip.decompress(fetch(f"{url}snapshot.json", Accept_Encoding="br, gzip").body) == answer.body
    assert fetch(f"{url}snapshot.json", Accept_Encoding="gzip;q=0").body == answer.body


def test_it_only_reads(url):
    for path in PATHS:
        with connect(url) as connection:
            connection.sendall(f"HEAD /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            head = rest_of(connection)
        assert head.endswith(b"\r\n\r\n")
        assert b"Content-Length: %d\r\n" % len(fetch(url + path).body) in head
    assert {fetch(url, method).status for method in ("POST", "PUT", "DELETE", "OPTIONS")} == {405}
    assert {fetch(url + path).status for path in ("../../etc/passwd", "assets/page.css", "metrics/x")} == {404}


def test_only_loopback_names_are_answered(url):
    for host in ("localhost", "LOCALHOST:8080", "127.0.0.1:9", "127.0.0.2", "[::1]:9"):
        assert fetch(f"{url}metrics", Host=host).status == 200
    for host in ("a.test", "localhost.a.test", "127.0.0.1.a.test:80", "localhost@a.test", "localhost:1@a.test", ""):
        assert {fetch(url + path, Host=host).status for path in PATHS} == {403}


def test_a_token_guards_every_route():
    def basic(text):
        return f"Basic {base64.b64encode(text.encode()).decode()}"

    with serving(played()[:1], TOKEN) as (url, _):
        for right in (f"Bearer {TOKEN}", f"bearer {TOKEN}", basic(f":{TOKEN}"), basic(f"me:{TOKEN}")):
            assert fetch(f"{url}metrics", Authorization=right, Host="node7.test").status == 200
        for wrong in ("", "Bearer", TOKEN, f"Bearer {TOKEN}x", "Bearer é", "Basic é", basic(TOKEN), basic("me:")):
            assert {fetch(url + path, Authorization=wrong).status for path in (*PATHS, "other")} == {401}


def test_bad_requests_do_no_harm(url, capfd):
    endless = b"GET / HTTP/1.1\r\nHost: localhost\r\n" + (b"A: " + b"a" * 40000 + b"\r\n") * 2 + b"\r\n"
    for request in (b"\x16\x03\x01\n", b"GET /\r\n\r\n", b"GET / HTTP/1.1\r\n\r\n", b"GET / HTTP/9.9\r\n\r\n", endless):
        with connect(url) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(request)
            assert b" 200 " not in rest_of(connection)
    assert fetch(url).status == 200
    assert capfd.readouterr().err == ""


def test_idle_clients_neither_block_others_nor_pile_up():
    with serving(played()[:1]) as (url, site), contextlib.ExitStack() as idle:
        before = threading.active_count()
        for number in range(3 * MOST_CLIENTS):
            idle.enter_context(connect(url)).sendall(b"GET / HT" * (number % 2))
        site.add((played()[1],))
        assert json.loads(fetch(f"{url}snapshot.json").body)["time"] == json.loads(encode(played()[1].time))
        eventually(lambda: threading.active_count() <= before + MOST_CLIENTS, 10)


def test_a_client_that_trickles_is_hung_up_on(monkeypatch):
    monkeypatch.setattr("mltop.outputs.server.listener._LONGEST_S", 0.1)
    with serving(played()[:1]) as (url, _), connect(url) as connection, pytest.raises(ConnectionError):
        eventually(lambda: connection.sendall(b"x"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "env", "complaint"),
    [
        (["--bind", "0.0.0.0"], {}, "set MLTOP_TOKEN"),
        (["--token", ""], {}, "'--token': it must be ASCII without blanks, and not empty"),
        ([], {"MLTOP_TOKEN": ""}, "MLTOP_TOKEN: it must be ASCII without blanks, and not empty"),
        (["--bind", "a.test"], {}, "no IP address"),
    ],
)
def test_wrong_usage(arguments, env, complaint, monkeypatch):
    monkeypatch.delenv("MLTOP_TOKEN", raising=False)
    # The simulated node has no PID 1, so that even without its guard the command would end before it listens.
    done = run("serve", "--demo", "--pid", 1, *arguments, env=env)
    assert (done.returncode, complaint in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_port_in_use_is_a_clear_error(url):
    done = run("serve", "--demo", "--port", urlsplit(url).port)
    assert (done.returncode, "the port is in use" in done.stderr) == (1, True)
