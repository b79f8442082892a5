"""Fixtures for tests that need the real servers.

One Redis and one RabbitMQ serve the whole session, and namespaces isolate the tests. A test that
stops or reconfigures a server starts its own, from `tests.support.servers`.
"""

import os
import uuid
from contextlib import nullcontext, suppress

import pytest

from tests.support import servers
from tests.support.postgres_server import PostgresServer, require_postgres_binary
from tests.support.processes import Processes


def pytest_sessionstart():
    # In this hook, an installation's output is not captured and counts against no test's timeout.
    if not {"PERDURE_TEST_REDIS_URL", "PERDURE_TEST_AMQP_URL"} <= os.environ.keys():
        servers.install_missing_binaries()
    with suppress(FileNotFoundError):  # only the tests that need PostgreSQL fail without it
        require_postgres_binary("postgres")


def _open_server(url_variable, start_server):
    url = os.environ.get(url_variable)
    return nullcontext(url) if url else start_server()


@pytest.fixture(scope="session")
def redis_url():
    with _open_server("PERDURE_TEST_REDIS_URL", servers.start_redis) as url:
        yield url


@pytest.fixture(scope="session")
def amqp_url():
    with _open_server("PERDURE_TEST_AMQP_URL", servers.start_rabbit) as url:
        yield url


@pytest.fixture(scope="session")
def postgres_url():
    with PostgresServer() as server:
        yield server.url


@pytest.fixture
def namespace():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def service_env(redis_url, amqp_url, namespace):
    return {
        "PERDURE_REDIS_URL": redis_url,
        "PERDURE_AMQP_URL": amqp_url,
        "PERDURE_NAMESPACE": namespace,
    }


def _build_engine_factory(**backend_settings):
    def open_engine(*sources, queues=("default",), concurrency=None, mocks=None, **overrides):
        from perdure.engine.roles import run_all_roles
        from perdure.shared.config.settings import Settings
        from perdure.shared.definitions.app import App

        settings, app = Settings(**backend_settings | overrides), App(*sources, mocks=mocks)
        return run_all_roles(
            settings,
            app,
            queues=queues,
            concurrency=concurrency,
            drain_timeout_s=0,
            with_sidecar=False,
        )

    open_engine.settings = backend_settings
    return open_engine


@pytest.fixture
def embedded_engine(tmp_path):
    return _build_engine_factory(db=str(tmp_path / "perdure.db"))


@pytest.fixture
def services_engine(redis_url, amqp_url, namespace):
    return _build_engine_factory(redis_url=redis_url, amqp_url=amqp_url, namespace=namespace)


@pytest.fixture(params=["embedded", "services"])
def engine(request):
    """`async with engine(app...) as client` runs every role in this process, on either backend.

    Other keyword arguments are settings. `perdure.connect(**engine.settings)` opens another client.
    """
    return request.getfixturevalue(f"{request.param}_engine")


@pytest.fixture
def processes(service_env):
    with Processes(service_env) as process_group:
        yield process_group
        print(process_group.read_logs())  # pytest shows this only if the test failed.
