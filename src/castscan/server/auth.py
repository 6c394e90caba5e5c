"""Bearer token authentication and, without a token, Host and Origin checks."""

import ipaddress
import secrets
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request


def authorize_request(request: Request, token: str | None) -> None:
    if token:
        scheme, _, client_token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(client_token.strip().encode(), token.encode()):
            message = "the token is missing or invalid; send `Authorization: Bearer TOKEN`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return
    # Any page in the operator's browser can reach loopback, by a cross-site request or by DNS rebinding.
    host = request.headers.get("host", "localhost")
    if not _is_loopback(host):
        raise HTTPException(403, "without a token, the Host header must be localhost or a loopback address")
    if request.headers.get("origin", host).rpartition("://")[2] != host:
        raise HTTPException(403, "without a token, cross-origin requests are rejected")


@lru_cache(16)
def _is_loopback(host: str) -> bool:
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
        return hostname == "localhost" or ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return False
