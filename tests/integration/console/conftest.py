import subprocess
from contextlib import asynccontextmanager

import httpx
import pytest

from perdure.console.server import format_url, run_server
from perdure.engine.http_server import create_listener
from tests.integration.console import app
from tests.support import server_binaries
from tests.support.managed_process import LOOPBACK

TOKEN = "a-long-secret"


@asynccontextmanager
async def serve_console(client, token=None, named_tokens=None):
    """Serves a console on a free port, and yields an HTTP client for it."""
    with create_listener(LOOPBACK, 0, has_secret=bool(token)) as listener:
        async with (
            run_server(client, listener, "test", token, named_tokens),
            httpx.AsyncClient(base_url=format_url(listener), trust_env=False, timeout=60) as http,
        ):
            yield http


@pytest.fixture
async def client(engine):
    app.declined_cards.clear()
    async with engine(app) as client:
        yield client


@pytest.fixture
async def http(client):
    async with serve_console(client) as http:
        yield http


@pytest.fixture(scope="session")
def chromium():
    try:
        return server_binaries.require_binary("chromium")
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        pytest.skip(f"Chromium is not on PATH and could not be installed: {error}")
