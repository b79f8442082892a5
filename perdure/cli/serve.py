"""Serves the console and the HTTP API, for `perdure serve` and for `perdure dev`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec

import click

import perdure
from perdure.cli.base import command, connect, load_settings
from perdure.cli.output import print_notice
from perdure.cli.parameters import LOOPBACK, PORT, host_option
from perdure.cli.signals import logger, wait_for_stop_signal
from perdure.shared.config.settings import Settings
from perdure.shared.errors import SettingsError

DEFAULT_PORT = 8080
MISSING_EXTRA_MESSAGE = "the console needs the web extra: pip install 'perdure[web]'"


def _has_web_extra() -> bool:
    return all(find_spec(name) for name in ("fastapi", "uvicorn"))


@command("serve", log_level="INFO")
@host_option
@click.option("--port", type=PORT, default=DEFAULT_PORT, show_default=True)
async def serve_console(host: str, port: int) -> None:
    """Serve the web console, and the HTTP API under /api.

    Any address but loopback requires PERDURE_TOKEN or PERDURE_TOKENS, a comma-separated list of
    NAME:ROLE:SECRET. ROLE is viewer or operator. If a token is set, every request must send one.
    """
    if not _has_web_extra():
        raise SettingsError(MISSING_EXTRA_MESSAGE)
    from perdure.console.server import format_url, run_server
    from perdure.engine.http_server import create_listener

    settings = load_settings()
    tokens = settings.token, settings.tokens
    with create_listener(host, port, has_secret=any(tokens)) as listener:
        async with connect() as client, run_server(client, listener, settings.namespace, *tokens):
            await wait_for_stop_signal(f"the console is ready at {format_url(listener)}")
    logger.info("stopped")


@asynccontextmanager
async def serve_dev_console(
    client: perdure.Client, settings: Settings, port: int | None
) -> AsyncIterator[None]:
    """Always requires a token: only its owner can open the embedded file, but any user a port."""
    if not _has_web_extra():
        logger.info(MISSING_EXTRA_MESSAGE)
        yield
        return
    from perdure.console.server import format_url, get_or_create_token, run_server
    from perdure.engine.http_server import create_listener

    try:
        port = DEFAULT_PORT if port is None else port
        listener = create_listener(LOOPBACK, port, has_secret=True)
    except SettingsError as error:
        logger.warning("the console falls back to a free port: %s", error)
        listener = create_listener(LOOPBACK, 0, has_secret=True)
    with listener:
        token = settings.token or await get_or_create_token(client.store)
        async with run_server(client, listener, settings.namespace, token, settings.tokens):
            # The token is printed and not logged, since log records may be stored or exported.
            fragment = "" if settings.token else f"#token={token}"
            print_notice(f"Console: {format_url(listener)}{fragment}")
            yield
