"""Perdure with default settings, through its public client."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import perdure
from benchmarks.apps import plain
from benchmarks.harness.cluster import Cluster, Engine, open_cluster, open_engine
from benchmarks.harness.load import Call
from benchmarks.harness.workloads import WORKLOADS, Runner, Shape
from benchmarks.systems import create_postgres_server
from tests.support.postgres_server import PostgresServer


def build_runner(client: perdure.Client) -> Runner:
    async def run_workflow(shape: Shape, value: Any, step_count: int) -> Any:
        if isinstance(value, dict):
            return await client.run(plain.document_chain, value, step_count)
        if step_count == 1:
            return await client.run(plain.step, value)
        definition = plain.chain if shape == "chain" else plain.fan_out
        return await client.run(definition, value, step_count)

    return run_workflow


def build_call(client: perdure.Client, workload: str = "latency") -> Call:
    return WORKLOADS[workload].build_call(build_runner(client))


@asynccontextmanager
async def open_system(variant: str, _directory: Path) -> AsyncIterator[tuple[Runner, str]]:
    async with AsyncExitStack() as stack:
        if variant == "postgres":
            postgres = stack.enter_context(create_postgres_server())
            context = open_cluster(plain.__name__, postgres=postgres)
        else:
            context = open_engine(variant, plain.__name__)
        engine = await stack.enter_async_context(context)
        description = f"{version('perdure')}, default settings; {describe_topology(engine)}."
        yield build_runner(engine.client), description


def describe_topology(engine: Engine) -> str:
    if not isinstance(engine, Cluster):
        backend = "SQLite" if "db" in engine.settings else "RabbitMQ and Redis (appendfsync always)"
        return f"every role in the caller's process, on {backend}"
    if isinstance(engine.store, PostgresServer):
        store = f"PostgreSQL {engine.store.run_sql('SHOW server_version').split()[0]}"
    else:
        with engine.store.create_client() as connection:
            store = f"Redis {connection.info()['redis_version']} (appendfsync always)"
    return f"a process per role, RabbitMQ, {store}"
