"""Serves the console on the caller's event loop."""

import secrets
import socket
from contextlib import AbstractAsyncContextManager

from perdure.console.app import create_app
from perdure.console.parameters import OpenWaits
from perdure.console.tokens import parse_tokens
from perdure.engine.http_server import serve_http
from perdure.shared.store import Store
from perdure.starter import Client

SHUTDOWN_TIMEOUT_S = 3
TOKEN_CATALOG = "console"
TOKEN_NAME = "dev-token"


def format_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


async def get_or_create_token(store: Store) -> str:
    """The token is stored to survive a restart. Anyone who can read it has the store already."""
    await store.swap(TOKEN_CATALOG, TOKEN_NAME, None, secrets.token_urlsafe(24).encode())
    return (await store.catalog(TOKEN_CATALOG))[TOKEN_NAME].decode()


def run_server(
    client: Client,
    listener: socket.socket,
    namespace: str,
    token: str | None,
    named_tokens: str | None = None,
) -> AbstractAsyncContextManager[None]:
    open_waits = OpenWaits()
    app = create_app(client, namespace, parse_tokens(token, named_tokens), open_waits)
    return serve_http(
        app, listener, open_waits.end_all, timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S
    )
