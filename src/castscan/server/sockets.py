"""Socket binding and the uvicorn server."""

import ipaddress
import signal
import socket

import uvicorn
from fastapi import FastAPI

from castscan.errors import CastscanError


def bind_socket(host: str, port: int, token: str | None) -> socket.socket:
    """Call before loading the model, so that an invalid `host`, `port` or `token` is reported immediately."""
    if token and not (token.isascii() and token.isprintable() and token == token.strip()):
        raise CastscanError(
            "The token must be a valid HTTP header value: printable ASCII, with no leading or trailing space."
        )
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not token and not ipaddress.ip_address(address[0]).is_loopback:
            raise CastscanError(
                f"--host {host} is not a loopback address, so it needs a token. Set CASTSCAN_TOKEN or --token."
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise CastscanError(f"Cannot listen on {host!r}, port {port}: {error}. Change --host or --port.") from error
    # Connections inherit TCP_NODELAY. Without it, each keep-alive response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_socket_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, ws="none", server_header=False, proxy_headers=False
    )
    return uvicorn.Server(config)


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in flight."""
    server = create_server(app)
    # uvicorn re-raises the signal after shutdown, which would terminate the process with the database open.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, server.handle_exit)
    server.run([listener])
