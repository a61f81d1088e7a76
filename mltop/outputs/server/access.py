"""Who may read."""

import base64
import hashlib
import hmac
import ipaddress
import re

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([0-9a-z.]+))(?::[0-9]{1,5})?")


def names_loopback(host: str) -> bool:
    """Of a Host header. Any other name can be made to lead here by a foreign page. A tunnel may change the port."""
    if not (found := _HOST.fullmatch(host.strip().lower())):
        return False
    try:
        return found[2] in ("localhost", "localhost.") or ipaddress.ip_address(found[1] or found[2]).is_loopback
    except ValueError:
        return False


def holds_token(authorization: str, token: str) -> bool:
    """As a bearer token, or as the password that a browser asks for."""
    scheme, _, credentials = authorization.strip().partition(" ")
    offered = credentials.strip().encode()
    if scheme.lower() == "basic":
        try:
            offered = base64.b64decode(offered, validate=True).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != "bearer":
        return False
    # Digests, so that the time does not tell the token's length either.
    return hmac.compare_digest(hashlib.sha256(offered).digest(), hashlib.sha256(token.encode()).digest())
