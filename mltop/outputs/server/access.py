"""The checks that decide which clients are answered."""

import base64
import hashlib
import hmac
import ipaddress
import os
import re
import socket

from mltop.collectors.tcp.diag import read_peer_uid

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([0-9a-z.]+))(?::[0-9]{1,5})?")
_UNMAPPED_UID = 65534  # in a user namespace, every user from outside has it


def comes_from_owner(connection: socket.socket) -> bool:
    """Return True if the client is the user that mltop runs as, or the one who started it through sudo.

    sshd opens a tunnel's connections as the user who logged in. Root is not let in as such: its proxies relay anyone.
    """
    uid = read_peer_uid(connection)
    return uid not in (None, _UNMAPPED_UID) and (uid == os.geteuid() or str(uid) == os.environ.get("SUDO_UID"))


def names_loopback(host: str) -> bool:
    """Return True if a Host header names loopback, on any port. Refusing other names stops DNS rebinding."""
    if not (found := _HOST.fullmatch(host.strip().lower())):
        return False
    try:
        return found[2] in ("localhost", "localhost.") or ipaddress.ip_address(found[1] or found[2]).is_loopback
    except ValueError:
        return False


def holds_token(authorization: str, token: str) -> bool:
    """Return True if an Authorization header has the token, as a bearer token or as a Basic password."""
    scheme, _, credentials = authorization.strip().partition(" ")
    offered = credentials.strip().encode()
    if scheme.lower() == "basic":
        try:
            offered = base64.b64decode(offered, validate=True).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != "bearer":
        return False
    # Comparing digests also hides the token's length from a timing attack.
    return hmac.compare_digest(hashlib.sha256(offered).digest(), hashlib.sha256(token.encode()).digest())
