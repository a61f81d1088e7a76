import base64
import itertools
import socket
import ssl
import subprocess
import sys
import time

import pytest

from mltop.collectors.dcgm import DcgmCollector, normalize_url
from mltop.model.gpu import Activity
from mltop.model.readings import DcgmReading, SourceError
from tests import needs
from tests.standin.dcgm_exporter import FIELDS, Exporter, metrics, series

ALL = {"sm": 0.825, "occupancy": 0.31, "tensor": 0.0, "dram": 1.0}
ACTIVITY = Activity(sm_active_pct=82.5, sm_occupancy_pct=31.0, tensor_active_pct=0.0, dram_active_pct=100.0)
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
def exporter():
    with Exporter(metrics(series("GPU-a", **ALL))) as running:
        yield running


def read(url):
    return DcgmCollector(url).read()


def gap(url):
    with pytest.raises(SourceError) as raised:
        DcgmCollector(url).read()
    return raised.value.gap


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("node", "http://node:9400/metrics"),
        (" node:9401 ", "http://node:9401/metrics"),
        ("http://node:9400", "http://node:9400/metrics"),
        ("HTTP://node:9400/", "http://node:9400/metrics"),
        ("https://node/gpu/metrics?a=1#top", "https://node/gpu/metrics?a=1"),
        ("node:9400/metrics", "http://node:9400/metrics"),
        ("[::1]", "http://[::1]:9400/metrics"),
        ("me:secret@node", "http://me:secret@node:9400/metrics"),
    ],
)
def test_an_address_becomes_the_url_of_the_metrics(text, url):
    assert normalize_url(text) == normalize_url(url) == url


@pytest.mark.parametrize(
    "text",
    [
        *("", "http://", ":9400", "/tmp/metrics", "file:///tmp/metrics", "file:/tmp/metrics", "ftp://me:secret@node"),
        *(
            "node:secret",
            "node:0",
            "node:99999",
            "[::1",
            "no de",
            "no\nde",
            "a..b",
            "\udcff",
            "http://me:1/secret@node",
        ),
    ],
)
def test_anything_but_http_is_refused_without_being_repeated(text):
    with pytest.raises(ValueError, match=r"^Expected HOST:PORT or an http\(s\) URL") as raised:
        normalize_url(text)
    assert "secret" not in str(raised.value)


def test_ratios_become_percentages(exporter):
    collector = DcgmCollector(exporter.address)
    assert collector.read() == (DcgmReading(uuid="GPU-a", instance=None, activity=ACTIVITY),)


def test_the_newer_names_of_the_fields_work_too(exporter):
    for old, new in zip(FIELDS.values(), ["SM_UTIL", "SM_OCCUPANCY", "TENSOR_UTIL", "DRAM_UTIL"], strict=True):
        exporter.body = exporter.body.replace(old, f"DCGM_FI_PROF_{new}_RATIO")
    assert read(exporter.url)[0].activity == ACTIVITY


def test_gpus_and_mig_instances_are_kept_apart(exporter):
    exporter.body = metrics(
        series("GPU-a", sm=0.1), series("GPU-b", instance=0, sm=0.2), series("GPU-b", instance=13, sm=0.3)
    )
    found = {(each.uuid, each.instance): each.activity.sm_active_pct for each in read(exporter.url)}
    assert found == {("GPU-a", None): 10, ("GPU-b", 0): 20, ("GPU-b", 13): 30}


def test_a_gpu_that_pods_share_is_counted_once(exporter):
    exporter.body = metrics(series("GPU-a", pod="x", sm="NaN"), *(series("GPU-a", pod=pod, **ALL) for pod in "yz"))
    assert [each.activity for each in read(exporter.url)] == [ACTIVITY]


@pytest.mark.parametrize(
    "value", ["NaN", "+Inf", "-0.1", "1.5", "140737488355328.000000", "9223372036854775794", "9" * 30, "N/A", ""]
)
def test_a_value_that_is_no_ratio_is_unknown(exporter, value):
    exporter.body = metrics(series("GPU-a", sm=value, dram=0.5))
    assert read(exporter.url)[0].activity == Activity(dram_active_pct=50)


@pytest.mark.parametrize(
    "rest",
    ["{", '{UUID="GPU-b} 1', "{=} 1", '{gpu="0"} 1', '{UUID="GPU-b",GPU_I_ID="x"} 1', "{" + '"' * 10**6],
    ids=lambda rest: rest[:30],
)
def test_a_broken_line_costs_only_itself(exporter, rest):
    exporter.body = f"{FIELDS['sm']}{rest}\n".encode() + b"\xff\xfe\n" + exporter.body.encode()
    assert [each.activity for each in read(exporter.url)] == [ACTIVITY]


def test_the_default_counters_give_two_figures_and_say_how_to_get_the_others(exporter):
    exporter.body = metrics(series("GPU-a", tensor=0.4, dram=0.2))
    (reading,) = read(exporter.url)
    assert reading.activity == Activity(tensor_active_pct=40, dram_active_pct=20)
    assert "leaves out DCGM_FI_PROF_SM_ACTIVE and DCGM_FI_PROF_SM_OCCUPANCY." in reading.detail
    assert "default-counters.csv" in reading.detail


@pytest.mark.parametrize(
    ("body", "state", "words"),
    [
        (metrics(series("GPU-a")), "unavailable", "SYS_ADMIN and add DCGM_FI_PROF_SM_ACTIVE"),
        (metrics(series("GPU-a", sm="NaN")), "unavailable", "hold no values"),
        ("", "unavailable", "no metrics yet"),
        ("<html><body>GPU Exporter</body></html>", "failed", "not dcgm-exporter's"),
        ("node_load1 0.5\n", "failed", "not dcgm-exporter's"),
        (bytes(range(256)), "failed", "not dcgm-exporter's"),
    ],
    ids=["no profiling", "blank", "empty", "html", "another exporter", "binary"],
)
def test_a_reply_without_figures_is_explained(exporter, body, state, words):
    exporter.body = body
    found = gap(exporter.url)
    assert found.state == state
    assert words in found.detail


@pytest.mark.parametrize(("status", "state"), [(401, "denied"), (403, "denied"), (404, "failed"), (500, "failed")])
def test_an_error_status_is_named_and_is_not_remembered(exporter, status, state):
    collector, exporter.status = DcgmCollector(exporter.url), status
    with pytest.raises(SourceError, match=f"HTTP {status}") as raised:
        collector.read()
    assert raised.value.gap.state == state
    exporter.status = 200
    assert collector.read()[0].activity == ACTIVITY


def test_a_refused_connection_is_unavailable():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        found = gap(f"127.0.0.1:{reserved.getsockname()[1]}")
    assert found.state == "unavailable"
    assert "Connection refused" in found.detail


def test_neither_a_proxy_nor_a_redirect_is_followed(exporter, monkeypatch):
    with Exporter() as other:
        monkeypatch.setenv("http_proxy", f"http://{other.address}")
        monkeypatch.setenv("no_proxy", "")
        exporter.status, exporter.headers = 302, {"Location": other.url}
        assert "HTTP 302" in gap(exporter.url).detail
    assert other.requests == []


def test_a_login_is_sent_but_never_shown(exporter):
    exporter.status = 401
    detail = gap(f"http://alice:hunter%402@{exporter.address}/metrics?token=xyzzy").detail
    ((path, headers),) = exporter.requests
    assert path == "/metrics?token=xyzzy"
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")) == b"alice:hunter@2"
    assert detail.startswith(f"{exporter.url} answers")
    assert not any(word in detail for word in ("alice", "hunter", "xyzzy"))


@pytest.mark.parametrize(
    "pieces",
    [
        [],
        [b"SSH-2.0-OpenSSH\r\n"],
        [OK, b"Content-Length: 999\r\n\r\n", metrics(series("GPU-a", sm=0.5)).encode()],
        [OK, b"Transfer-Encoding: chunked\r\n\r\nnonsense\r\n"],
    ],
    ids=["nothing", "another protocol", "cut short", "bad chunk"],
)
def test_a_reply_that_is_not_whole_http_fails(exporter, pieces):
    exporter.raw = lambda: pieces
    found = gap(exporter.url)
    assert found.state == "failed"
    assert "cut short, or is not HTTP" in found.detail


def test_a_chunked_reply_is_read(exporter):
    body = exporter.body.encode()
    exporter.raw = lambda: [OK, b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)]
    assert read(exporter.url)[0].activity == ACTIVITY


def test_an_endless_reply_is_refused_at_the_limit(exporter, monkeypatch):
    exporter.raw = lambda: itertools.chain([OK, b"\r\n"], itertools.repeat(b"x" * 2**16))
    monkeypatch.setattr("mltop.collectors.dcgm.TIMEOUT_S", 30)
    assert "larger than 8 MiB" in gap(exporter.url).detail


def test_a_reply_that_announces_too_much_is_not_read(exporter):
    exporter.headers = {"Content-Length": 2**40}
    assert "larger than 8 MiB" in gap(exporter.url).detail


@pytest.mark.parametrize(
    ("start", "drop"), [(b"", b""), (OK + b"Server: ", b"x"), (OK + b"\r\n", b"#")], ids=["silent", "headers", "body"]
)
def test_a_reply_that_trickles_is_given_up(exporter, monkeypatch, start, drop):
    def trickle():
        yield start
        while not exporter.closing.wait(0.01):
            yield drop

    exporter.raw, started = trickle, time.monotonic()
    monkeypatch.setattr("mltop.collectors.dcgm.TIMEOUT_S", 0.15)
    assert gap(exporter.url).state == "stalled"
    assert time.monotonic() - started < 5


@pytest.mark.slow
def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    needs.program("openssl")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    )
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with Exporter(metrics(series("GPU-a", **ALL)), tls=tls) as exporter:
        assert "SSL_CERT_FILE" in gap(exporter.url).detail
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert read(exporter.url)[0].activity == ACTIVITY


@pytest.mark.slow
def test_start_up_does_not_pay_for_http_or_the_parser():
    code = "import sys, mltop.collectors.dcgm; print({'http.client', 'ssl', 'prometheus_client'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
