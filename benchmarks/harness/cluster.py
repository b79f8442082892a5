"""Starts Perdure as users deploy it: as services or a node on private servers, or embedded."""

import asyncio
import os
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import perdure
from benchmarks.harness.load import TIMEOUT_S
from benchmarks.harness.usage import UsageMonitor
from tests.support import polling
from tests.support.managed_process import ManagedProcess
from tests.support.postgres_server import PostgresServer
from tests.support.processes import Processes
from tests.support.servers import RabbitServer, RedisServer

MODES = ("services", "embedded")
# Status requests add load to a cluster that is being measured, so they are less frequent than the
# polls of a test.
STATUS_POLL_INTERVAL_S = 0.05


async def wait_for_status(probe: Callable[[], Awaitable[bool]], description: str) -> None:
    """Calls `polling.wait_until`, with the interval extended to STATUS_POLL_INTERVAL_S."""

    async def run_probe() -> bool:
        if not (satisfied := await probe()):
            await asyncio.sleep(STATUS_POLL_INTERVAL_S - polling.POLL_INTERVAL_S)
        return satisfied

    await polling.wait_until(run_probe, description, TIMEOUT_S)


def build_environment(settings: Mapping[str, Any]) -> dict[str, str]:
    return {f"PERDURE_{name.upper()}": value for name, value in settings.items()}


@dataclass
class Engine:
    client: perdure.Client
    settings: dict[str, Any]  # Keyword arguments for `perdure.connect` and `perdure.connect_sync`.
    processes: Processes  # Starts further commands that connect to this engine.

    def get_pids(self) -> dict[str, list[int]]:
        return {"embedded" if "db" in self.settings else "node": [os.getpid()]}

    def monitor_usage(self) -> UsageMonitor:
        return UsageMonitor(self.get_pids)


@dataclass
class Cluster(Engine):
    app: str
    store: RedisServer | PostgresServer
    rabbitmq: RabbitServer
    roles: dict[str, list[ManagedProcess]]

    def start_role(self, role: str, *arguments: object) -> None:
        app = () if role == "coordinator" else (self.app,)
        self.roles[role].append(self.processes.start(role, *app, *arguments))

    async def restart_role(self, role: str) -> None:
        self.roles[role].pop().stop()
        self.start_role(role)
        await self.wait_until_ready()

    async def wait_until_ready(self) -> None:
        await wait_for_status(self._is_ready, "every decider and worker to register")

    async def _is_ready(self) -> bool:
        for role, processes in self.roles.items():
            for process in processes:
                if process.returncode is not None:
                    raise ChildProcessError(f"a {role} exited with status {process.returncode}")
        try:
            members = await self.client.workers()
        except perdure.Unavailable:
            return False
        return len(members) >= len(self.roles["decider"]) + len(self.roles["worker"])

    def get_pids(self) -> dict[str, list[int]]:
        roles = {role: [process.pid for process in self.roles[role]] for role in self.roles}
        servers = {"Redis": [self.store.pid], "RabbitMQ": [self.rabbitmq.pid]}
        return {"client": [os.getpid()], **roles, **servers}

    def read_redis_bytes(self) -> int:
        assert isinstance(self.store, RedisServer)
        with self.store.create_client() as connection:
            return int(connection.info("memory")["used_memory"])


@asynccontextmanager
async def open_cluster(
    app: str,
    *,
    coordinator_count: int = 1,
    decider_count: int = 1,
    worker_count: int = 1,
    worker_arguments: Sequence[object] = (),
    rabbitmq: RabbitServer | None = None,
    postgres: PostgresServer | None = None,
) -> AsyncIterator[Cluster]:
    """Starts the roles on `postgres` or a new Redis. `rabbitmq` saves starting a new broker."""
    async with AsyncExitStack() as stack:
        rabbitmq = rabbitmq or stack.enter_context(RabbitServer())
        store = postgres or stack.enter_context(RedisServer())
        settings: dict[str, Any] = {
            "store_url": store.url,
            "amqp_url": rabbitmq.url,
            # Every Redis key contains the namespace, so it has the same length as "default".
            "namespace": uuid.uuid4().hex[:7],
        }
        processes = stack.enter_context(Processes(build_environment(settings)))
        client = await stack.enter_async_context(perdure.connect(**settings))
        counts = {
            "coordinator": coordinator_count,
            "decider": decider_count,
            "worker": worker_count,
        }
        roles: dict[str, list[ManagedProcess]] = {role: [] for role in counts}
        cluster = Cluster(client, settings, processes, app, store, rabbitmq, roles)
        for role, count in counts.items():
            for _ in range(count):
                cluster.start_role(role, *(worker_arguments if role == "worker" else ()))
        await cluster.wait_until_ready()
        yield cluster


@asynccontextmanager
async def open_embedded(app: str, concurrency: int | None = None) -> AsyncIterator[Engine]:
    with tempfile.TemporaryDirectory(prefix="perdure-bench-") as directory:
        settings: dict[str, Any] = {"db": str(Path(directory, "perdure.db"))}
        with Processes(build_environment(settings)) as processes:
            async with perdure.embedded(app, concurrency=concurrency, **settings) as client:
                yield Engine(client, settings, processes)


@asynccontextmanager
async def open_node(app: str, concurrency: int | None = None) -> AsyncIterator[Engine]:
    """Runs every role in this process, on a new Redis and RabbitMQ."""
    with RabbitServer() as rabbitmq, RedisServer() as redis:
        settings: dict[str, Any] = {"store_url": redis.url, "amqp_url": rabbitmq.url}
        with Processes(build_environment(settings)) as processes:
            async with perdure.run_node(app, concurrency=concurrency, **settings) as client:
                yield Engine(client, settings, processes)


def open_engine(mode: str, app: str) -> AbstractAsyncContextManager[Engine]:
    if mode == "services":
        return open_cluster(app)
    return open_node(app) if mode == "node" else open_embedded(app)
