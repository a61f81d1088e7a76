"""Asks one server for `/metrics`, and for nothing else. No redirect or proxy is followed."""

import contextlib
import http.client
import os
import re
import ssl
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import psutil

from mltop.collectors.http_reply import deadline, read_body
from mltop.collectors.prometheus_text import parse_samples
from mltop.collectors.servers.endpoint import Endpoint, find_endpoint
from mltop.model.metric_rules import MetricRules, Term
from mltop.model.readings import SourceError
from mltop.model.rule_names import listed

KEY_VARIABLE = "MLTOP_SERVER_KEY"
TIMEOUT_S = 3.0
MAX_MIB = 8
_MAX_SERIES = 8192
_REFUSED_REST_S = 30  # each refusal is a line in the server's log


class MetricsClient:
    def __init__(self, rules: MetricRules) -> None:
        self._rules, self._sums = rules, rules.sums()
        names = {term.name for sums in self._sums.values() for terms in sums for term in terms}
        # The parser is slow, and most of a reply is buckets of histograms, so it is given only these lines.
        self._wanted = re.compile(rf"^(?:{'|'.join(names)})[{{ ].{{1,8192}}$", re.MULTILINE)
        self._key = ""  # once the server has asked for it
        self.port: int | None = None
        self.due_at = 0.0

    def read(self, pids: Sequence[int], *, named: bool) -> tuple[float, dict[str, float]]:
        """Return the time of the reply, and its totals. `named` says that the user chose it. Raises SourceError."""
        try:
            found = find_endpoint(pids, self._rules)
            self.port = found.port
            status, read_at, body = self._get(found)
            # Any user can start a program that looks like a server, and wait for the key.
            trusted = named or str(found.uid) in (str(os.getuid()), os.environ.get("SUDO_UID"))
            key = os.environ.get(KEY_VARIABLE, "").strip()
            if status in (401, 403) and trusted and not self._key and re.fullmatch(r"[ -~]+", key):
                self._key = key
                status, read_at, body = self._get(found)
        except TimeoutError:
            cause = f"It did not answer on port {self.port} within {TIMEOUT_S:g} s."
            raise SourceError("stalled", f"{cause} It is stuck, or busy with one long step.") from None
        except (PermissionError, psutil.AccessDenied):
            raise SourceError("denied", "It belongs to another user. Run mltop with sudo.") from None
        except (FileNotFoundError, ProcessLookupError, ConnectionRefusedError, psutil.NoSuchProcess):
            raise SourceError("unavailable", "It has stopped listening.") from None
        except (http.client.HTTPException, OSError, ValueError):
            raise SourceError("failed", f"The reply on port {self.port} is cut short, or is not HTTP.") from None
        if status == 200 and (totals := self._totals(body.decode(errors="replace"))):
            return read_at, totals
        if status in (401, 403, 404, 501):
            self.due_at = read_at + _REFUSED_REST_S
        raise self._explain(status, trusted=trusted)

    def _explain(self, status: int, *, trusted: bool) -> SourceError:
        if status in (401, 403):
            if self._key:
                return SourceError("denied", f"It refuses the key in {KEY_VARIABLE}. Compare that with its API key.")
            also = "" if trusted else ", and name it with --pid, since it belongs to another user"
            return SourceError("denied", f"Its metrics need a key. Put it in {KEY_VARIABLE} where mltop runs{also}.")
        if status in (404, 501):
            return SourceError("unavailable", f"It exports no metrics. {self._rules.turn_on}".strip())
        if status == 200:
            return SourceError("unavailable", f"It exports no metrics of requests yet. {self._rules.turn_on}".strip())
        if status == 503:
            return SourceError("unavailable", "It is not ready (HTTP 503), as while it loads its model.")
        return SourceError("failed", f"It answers /metrics with HTTP {status}. See its log.")

    def _get(self, found: Endpoint) -> tuple[int, float, bytes]:
        headers = {"Accept": "text/plain", "Connection": "close"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        with contextlib.closing(http.client.HTTPConnection(found.address, found.port)) as connection:
            connection.sock = found.make_socket()
            connection.sock.settimeout(TIMEOUT_S)
            with connection.sock.dup() as handle, deadline(handle, TIMEOUT_S):  # TLS takes over the socket itself
                connection.sock.connect((found.address, found.port))
                if found.tls:
                    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the kernel says whose it is
                    connection.sock = context.wrap_socket(connection.sock)
                connection.request("GET", "/metrics", headers=headers)
                with connection.getresponse() as response:
                    read_at = time.monotonic()
                    if (body := read_body(response, MAX_MIB) if response.status == 200 else b"") is None:
                        raise SourceError("failed", f"Its metrics are larger than {MAX_MIB} MiB.")
                    return response.status, read_at, body

    def _totals(self, text: str) -> dict[str, float]:
        lines = [each[0] for each in islice(self._wanted.finditer(text), _MAX_SERIES + 1)]
        if len(lines) > _MAX_SERIES:
            raise SourceError("failed", f"Its metrics of requests have more than {_MAX_SERIES} series.")
        copies = listed(self._rules.copies)
        series: defaultdict[str, dict[frozenset[tuple[str, str]], float]] = defaultdict(dict)
        for sample in parse_samples(lines):
            labels = frozenset(each for each in sample.labels.items() if each[0] not in copies)
            if 0 <= sample.value < 2**63:
                series[sample.name][labels] = max(sample.value, series[sample.name].get(labels, 0))

        def values(term: Term) -> list[float]:
            return [value for key, value in series[term.name].items() if dict(key).get(term.label, "") == term.value]

        totals = {}
        for name, sums in self._sums.items():
            # Without its first term, a sum would be only a part of the figure.
            if terms := next((terms for terms in sums if series[terms[0].name]), None):
                found = [value for term in terms for value in values(term)]
                totals[name] = float(max(found, default=0) if name == "cache_used" else sum(found))
        return totals
