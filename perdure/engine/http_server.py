"""The HTTP server of the console and of the SWF endpoint. It runs on the caller's event loop."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

import uvicorn

from perdure.shared.errors import SettingsError

LISTEN_BACKLOG = 4_096


def create_listener(
    host: str, port: int, *, has_secret: bool, secret_name: str = "PERDURE_TOKEN"
) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if has_secret or ipaddress.ip_address(address[0]).is_loopback:
            listener = socket.create_server(address, family=family, backlog=LISTEN_BACKLOG)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
            return listener
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot listen on {host} port {port}: {error}") from None
    raise SettingsError(f"--host {host} is not a loopback address, so it needs {secret_name}")


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        return contextlib.nullcontext()  # The command installs its own signal handlers.


@contextlib.asynccontextmanager
async def serve_http(
    app: Callable[..., Any], listener: socket.socket, on_stop: Callable[[], None], **options: Any
) -> AsyncIterator[None]:
    """`on_stop` must end the long polls, since the server waits for open requests when it stops."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=LISTEN_BACKLOG,
        **options,
    )
    server = _Server(config)
    server_task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        on_stop()
        server.should_exit = True
        await server_task
